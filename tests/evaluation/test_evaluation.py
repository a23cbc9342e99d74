"""What an evaluation counts, shows and writes; and a win rate against another model."""

import gc
import json
from pathlib import Path

import jax
import numpy as np
import pytest
import tiny
import yaml
from pairs import PAIRS, total
from scipy import stats

import jaxrl_llm as jr
from jaxrl_llm.cli.main import main
from jaxrl_llm.evaluation.held_out_rewards import HeldOutGenerator

pytestmark = pytest.mark.slow

PROMPTS = [row["prompt"] for row in tiny.ROWS]
TEMPLATE = "{% for m in messages %}q: {{ m.content }}\n{% endfor %}a:"


def low(answer):
    return [None if x == "5" else float(x in "012") for x in answer]


def wilson(right, rows):
    return pytest.approx([right / rows, *stats.binomtest(right, rows).proportion_ci(method="wilson")])


def ends(metrics, name):
    return [metrics[f"eval/{name}{end}"] for end in ("", ":low", ":high")]


def answers(model):
    return jr.generate(jr.load(model, mesh={"fsdp": 1}), PROMPTS, max_new_tokens=8)


@pytest.fixture
def held_out(job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return job | {"data": {"train": tiny.ROWS, "eval": tiny.ROWS}}


@pytest.fixture(scope="module")
def rival(tmp_path_factory):
    """Other weights, another template, and the letters' ids in reverse."""
    folder = tiny.write_model(tmp_path_factory.mktemp("rival"), seed=1)
    tokenizer, settings = (json.loads((folder / f"tokenizer{x}.json").read_text()) for x in ("", "_config"))
    vocab = tokenizer["model"]["vocab"]
    vocab |= dict(zip(tiny.LETTERS, [vocab[letter] for letter in reversed(tiny.LETTERS)], strict=True))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": TEMPLATE}))
    return str(folder)


def test_the_command_accounts_for_every_row_and_keeps_each_ones_result(held_out, folder, capsys):
    long = {"prompt": "b" * 99, "answer": "0"}
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, [long, *tiny.ROWS, long, long])))
    keys = {"data": {"eval": "rows.jsonl", "max_prompt_tokens": 50}, "reward": f"{__file__}:low", "log": {}}
    Path("job.yaml").write_text(yaml.safe_dump(held_out | keys | {"eval": {"limit": 7, "batch_size": 4}}))
    assert main(["eval", "job.yaml"]) == 0
    out, said = capsys.readouterr()
    metrics, (file,) = json.loads(out), Path("evals").iterdir()
    assert ends(metrics, "reward") == ends(metrics, "reward/low") == wilson(3, 5)
    assert [metrics[f"eval/{name}"] for name in ("count", "unscored", "dropped", "beyond_limit")] == [6, 1, 1, 2]
    for text in ("accuracy 60.0% 23.1% to 88.2% eval/reward", "left out: 1", "use: 1", "eval.limit: 2", str(file)):
        assert text in " ".join(said.split())

    dropped, *rows = tiny.lines(file)
    assert dropped == {"set": "eval", "row": 1, "where": "rows.jsonl, line 1", "dropped": True}
    assert [(row["row"], row["prompt"], *row["responses"]) for row in rows] == [
        *zip(range(2, 8), PROMPTS, answers(folder), strict=True)
    ]
    assert [row["correct"] for row in rows] == [[True]] * 3 + [[False]] * 2 + [[None]]
    assert [row["scores"]["low"][0] for row in rows] == [row["rewards"][0] for row in rows] == [1, 1, 1, 0, 0, None]
    assert main(["eval", "job.yaml", "eval.results=false"]) == 0
    assert list(Path("evals").iterdir()) == [file]


def test_the_function_writes_only_when_asked_and_a_prompt_counts_once(held_out):
    data = {"eval": {"a": tiny.ROWS[:5], "b": tiny.ROWS[:2]}, "map": lambda row: [{}, {}]}
    metrics = jr.evaluate(**held_out | {"reward": low, "data": data})
    assert not list(Path().iterdir())
    assert (metrics["eval/count"], ends(metrics, "a/reward")) == (14, wilson(3, 5))
    assert jr.evaluate(**held_out | {"reward": low, "data": data}, into="new/rows.jsonl") == metrics
    places = [(row["set"], row["row"]) for row in tiny.lines(Path("new/rows.jsonl"))]
    assert places == [*(("a", n) for n in range(1, 11)), *(("b", n) for n in range(1, 5))]


def test_the_metrics_outlive_a_file_that_can_no_longer_be_written(held_out):
    def spoiling(responses):
        Path("rows.jsonl").write_text("another's")
        return [1] * len(responses)

    with pytest.raises(jr.Error, match=r'could not be written.*"eval/reward": 1.0'):
        jr.evaluate(**held_out | {"reward": spoiling}, into="rows.jsonl")
    assert Path("rows.jsonl").read_text() == "another's"


def test_a_rival_answers_in_its_own_tokens_and_the_rewards_decide(held_out, folder, rival):
    def coarse(responses, answer):
        return [None if x == "5" else 0 if x == "4" else tiny.vowels([r])[0] for r, x in zip(responses, answer)]  # noqa: B905

    metrics = jr.evaluate(**held_out | {"reward": coarse, "eval": {"against": rival}}, into="rows.jsonl")
    rows, ours, theirs = tiny.lines(Path("rows.jsonl")), answers(folder), answers(rival)
    wins = [*np.greater(tiny.vowels(ours), tiny.vowels(theirs))[:4].tolist(), 0.5]
    assert [(*row["rivals"], *row["wins"]) for row in rows] == [*zip(theirs, [*wins, None], strict=True)]
    assert [metrics[f"eval/{name}"] for name in ("win_rate", "ties", "undecided", "rival_reward")] == pytest.approx(
        [sum(wins) / 5, 1 / 5, 1, sum(tiny.vowels(theirs[:4])) / 5]
    )
    assert 0 <= metrics["eval/win_rate:low"] < metrics["eval/win_rate"] < metrics["eval/win_rate:high"] <= 1


def test_a_judge_sees_both_orders_once_so_that_its_taste_for_the_first_wins_nothing(held_out, folder, rival):
    asked = []

    def biased(responses, rivals, answer):
        asked.extend(zip(responses, rivals, strict=True))
        return [0.7 + 0.2 * (x < "4") * (1 if a > b else -1) for a, b, x in zip(responses, rivals, answer, strict=True)]

    metrics = jr.evaluate(**held_out | {"reward": biased, "eval": {"against": rival}})
    duels = list(zip(answers(folder), answers(rival), strict=True))
    assert sorted(asked) == sorted([*duels, *(duel[::-1] for duel in duels)])
    won = sum(a > b for a, b in duels[:4])
    assert metrics["eval/win_rate"] == pytest.approx((won + 2 * 0.5) / 6)
    assert metrics["eval/reward"] == pytest.approx((0.7 * won + 0.3 * (4 - won) + 2 * 0.5) / 6)
    assert metrics["eval/rival_reward"] == pytest.approx(1 - metrics["eval/reward"])
    assert metrics["eval/rival_reward/biased"] == pytest.approx(1 - metrics["eval/reward"])


def test_a_rival_that_a_gate_bars_keeps_what_the_gate_gives(held_out, folder, rival):
    own = answers(folder)

    def ours(responses):
        return [float(text in own) for text in responses]

    def judge(responses, rivals):
        return [0.9 if chosen else 0.1 for chosen in ours(responses)]

    metrics = jr.evaluate(**held_out | {"reward": [ours, {"name": judge, "gate": "ours"}], "eval": {"against": rival}})
    assert [metrics[f"eval/{name}"] for name in ("reward", "rival_reward", "win_rate")] == pytest.approx([1.9, 0, 1])


def test_rows_beyond_the_limit_are_counted_but_not_mapped_and_may_be_bad(held_out):
    def mapping(row):
        seen.append(row["answer"])
        return {}

    seen = []
    Path("rows.jsonl").write_text("\n".join([*map(json.dumps, tiny.ROWS), "{broken"]))
    metrics = jr.evaluate(**held_out | {"data": {"eval": "rows.jsonl", "map": mapping}, "eval": {"limit": 4}})
    assert (seen, metrics["eval/beyond_limit"]) == (list("0123"), 2)


def test_each_sample_meets_the_rival_whose_draws_are_its_own(held_out, model):
    settings = {"against": model, "samples": 4, "temperature": 1.0, "batch_size": 8}
    metrics = jr.evaluate(**held_out | {"eval": settings}, into="rows.jsonl")
    rows = tiny.lines(Path("rows.jsonl"))
    assert all(len(set(row["rivals"])) == 1 and row["rivals"][0] not in row["responses"] for row in rows)
    wins = [np.greater(tiny.vowels(row["responses"]), tiny.vowels(row["rivals"])) for row in rows]
    assert metrics["eval/win_rate"] == pytest.approx(np.mean(wins))


def test_a_rival_plays_the_same_episodes(held_out, folder):
    class Lottery:
        def reset(self, seed):
            self.prize = seed % 1000
            return "go"

        def step(self, action):
            return jr.environments.Step(reward=self.prize)

    settings = {"against": folder, "samples": 2, "temperature": 1.0}
    jr.evaluate(**held_out | {"reward": None, "environment": Lottery, "eval": settings}, into="rows.jsonl")
    rows = tiny.lines(Path("rows.jsonl"))
    assert len({prize for row in rows for prize in row["rewards"]}) > 6
    assert all(row["rival_rewards"] == row["rewards"] and row["wins"] == [0.5, 0.5] for row in rows)
    assert [(row["prompt"], len(row["messages"])) for row in rows] == [("go", 2)] * 6


def test_in_a_run_the_rival_answers_once_and_leaves_and_a_resume_repeats_no_result(held_out, rival, monkeypatch):
    asked, held, answer = [], [], HeldOutGenerator._sample_baseline
    monkeypatch.setattr(HeldOutGenerator, "_sample_baseline", lambda *given: asked.append(1) or answer(*given))
    first = np.float32(tiny.read(Path(rival))["model.embed_tokens.weight"][0, 0])

    def look(metrics):
        tables = [x for x in jax.live_arrays() if sorted(x.shape) == [32, len(tiny.VOCAB)]]
        held.extend(np.asarray(x)[0, 0] == first for x in tables)

    gc.collect()
    keys = held_out | {"eval": {"against": rival, "every": 1}, "checkpoint": {"best": "eval/win_rate:low"}}
    whole = jr.train(**keys, output="whole", callbacks=[look])
    assert (len(asked), any(held), len(held) > 1) == (1, False, True)
    rows = tiny.lines(Path("whole/evaluations.jsonl"))
    assert [(row["step"], row["row"]) for row in rows] == [(step, n) for step in range(3) for n in range(1, 7)]
    assert whole.metrics[-1]["eval/win_rate"] == pytest.approx(np.mean([row["wins"] for row in rows[-6:]]))

    jr.train(**keys, output="resumed", callbacks=[lambda metrics: True])
    with Path("resumed/evaluations.jsonl").open("a") as file:
        file.write(json.dumps(rows[-1]) + "\n")  # of a step that was lost
    jr.train(**keys, output="resumed")
    assert tiny.lines(Path("resumed/evaluations.jsonl")) == rows


def test_pairs_are_scored_one_by_one_and_those_of_one_prompt_count_once(offline, folder, tmp_path):
    other = tiny.write_model(tmp_path / "other", seed=1)
    ours, theirs = tiny.read(folder), tiny.read(other)
    logp = np.array(
        [[[total(w, r, r[side]) for side in ("chosen", "rejected")] for r in PAIRS] for w in (ours, theirs)]
    )
    scores = 0.1 * (logp[0] - logp[1])
    gaps = scores[:, 0] - scores[:, 1]
    keys = {"reference": str(other), "eval": {"batch_size": 4}, "data": {"eval": PAIRS * 3}}
    metrics = jr.evaluate(**offline | keys, into=tmp_path / "rows.jsonl")
    rows = tiny.lines(tmp_path / "rows.jsonl")
    assert (metrics["eval/count"], ends(metrics, "accuracy")) == (18, wilson(int((gaps > 0).sum()), 6))
    expected = gaps.mean(), *stats.ttest_1samp(gaps, 0).confidence_interval()
    assert ends(metrics, "margin") == pytest.approx(expected, abs=1e-4)
    np.testing.assert_allclose([row["model_scores"] for row in rows[-6:]], scores, atol=1e-4)
    np.testing.assert_allclose([row["logp"] for row in rows[-6:]], logp[0], atol=1e-3)
    assert [row["accuracy"] for row in rows] == (gaps > 0).tolist() * 3


def test_margins_that_are_all_zero_are_not_taken_for_shares(offline):
    metrics = jr.evaluate(**offline | {"eval": {"batch_size": 4}, "data": {"eval": PAIRS}})
    assert not metrics["eval/margin:high"] > 1e-4


def test_unpaired_labels_are_right_by_their_sign(offline, folder, tmp_path):
    other = tiny.write_model(tmp_path / "other", seed=1)
    rows = [{"prompt": r["prompt"], "completion": r["rejected"], "label": n < 4} for n, r in enumerate(PAIRS)]
    signs = [total(tiny.read(folder), r, r["completion"]) > total(tiny.read(other), r, r["completion"]) for r in rows]
    keys = {"method": "kto", "reference": str(other), "eval": {"batch_size": 4}, "data": {"eval": rows}}
    right = sum(sign == row["label"] for sign, row in zip(signs, rows, strict=True))
    assert ends(jr.evaluate(**offline | keys), "accuracy") == wilson(int(right), 6)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"into": "taken.jsonl"}, "exists already"),
        ({"into": "taken.jsonl/rows.jsonl"}, "cannot be written"),
        ({"into": "run/metrics.jsonl"}, "its own log"),
        ({"into": "results"}, "ends in .jsonl"),
        ({"eval": {"against": "./nowhere"}}, "For eval.against.*nowhere"),
        ({"eval": {"against": {"name": "short", "lora": {"rank": 2}}}}, "eval.against.lora is set"),
        ({"eval": {"against": {"name": "short", "sytem": "x"}}}, "eval.against.sytem.*'system'"),
        ({"eval": {"against": "short"}}, "row 6 has 16 tokens.*context of .*short is 20"),
        ({"eval": {"against": "rater"}}, "cannot write"),
        ({"eval": {"against": "short"}, "reward": None, "method": "dpo", "data": {"eval": PAIRS}}, "who wins"),
    ],
)
def test_a_bad_rival_or_file_is_refused_before_weights_load(held_out, no_weights, keys, message):
    Path("taken.jsonl").touch()
    tiny.write_model(Path("short"), max_position_embeddings=20)
    tiny.write_reward_model(Path("rater"))
    with pytest.raises(jr.ConfigError, match=message):
        jr.evaluate(**held_out | {"rollout": {"max_new_tokens": 8}} | keys)
