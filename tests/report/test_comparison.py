import math
import shutil
from pathlib import Path

import numpy as np
import pytest
from reports import RECORD, lines, write_run, write_scored

import jaxrl_llm as jr
from jaxrl_llm.config.resume import MAY_CHANGE
from jaxrl_llm.report.comparison import compare, comparison_text
from jaxrl_llm.report.discovery import find_runs
from jaxrl_llm.report.seed_groups import NO_EFFECT, group_by_seed, is_under, read_runs

DAPO = {"name": "dapo", "clip_high": 0.28}
ROWS = np.linspace(0, 0.5, 20)
T_1, T_2, T_3 = 12.7062, 4.30265, 3.18245  # Student's 97.5% quantiles, by the degrees of freedom.


@pytest.fixture(autouse=True)
def _inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def sweep(name, scores, seeds=None, **config):
    pairs = zip(seeds or range(len(scores)), scores, strict=True)
    return [write_scored(Path(f"{name}{seed}").resolve(), rows, seed=seed, **config) for seed, rows in pairs]


def groups(*folders):
    return group_by_seed(read_runs(find_runs(list(map(str, folders or sorted(Path().iterdir()))))))


def compared():
    return compare(groups())


def reach(difference):
    return difference.interval[1] - difference.value


def test_the_interval_adds_the_noise_of_seeds_and_of_rows():
    sweep("a", np.zeros((3, 4)))
    sweep("b", np.add.outer([1, 2, 3], [0, 0, 2, 2]), method=DAPO)
    (difference,) = compared().differences
    assert difference[:5] == ("method.name=grpo", "method.name=dapo", "eval/reward", (0, 3), 3)
    assert reach(difference) == pytest.approx(math.sqrt(T_2**2 / 3 + T_3**2 * (4 / 3) / 4), rel=1e-5)
    assert difference.verdict == "within the noise"
    assert difference.basis == "3 paired seeds at step 40, over 4 paired held-out prompts."


def test_pairing_removes_what_the_groups_share_and_other_seeds_are_not_paired():
    scores = np.add.outer([0, 0.1, 0.2], ROWS)
    first = sweep("a", scores)
    (paired,) = compare(groups(*first, *sweep("b", scores - 0.01, method=DAPO))).differences
    assert (paired.verdict, reach(paired)) == ("worse", pytest.approx(0, abs=1e-9))
    (of_two,) = compare(groups(*first[:2], "b0", "b1")).differences
    assert "confirm this with a third" in of_two.basis
    (apart,) = compare(groups(*first, *sweep("c", scores[:2], seeds=[2, 7], method=DAPO))).differences
    assert reach(apart) == pytest.approx(math.sqrt(T_2**2 * 0.01 / 3 + T_1**2 * 0.005 / 2), rel=1e-5)
    assert apart.basis.startswith("2 against 3 unpaired seeds")


def test_one_seed_is_never_called_different_and_a_repeat_is_no_second_seed():
    runs = sweep("a", [ROWS]) + sweep("b", [ROWS + 0.5], method=DAPO) + sweep("c", [ROWS], log={"quiet": True})
    text = comparison_text([*runs, Path("unstarted").resolve()])
    assert "eval/reward +0.5 (+0.5 to +0.5): undecided" in text
    assert "seed noise cannot be estimated" in text
    assert "c0 repeats seed 0" in text
    assert comparison_text([Path("unstarted").resolve()]).startswith("No run has started")


def test_many_comparisons_share_the_error_rate():
    for number, name in enumerate("abc"):
        sweep(name, np.add.outer([0, number], ROWS), batch_size=number)
    differences, notes = compared()
    assert [each.value for each in differences] == pytest.approx([0.5, 1, 0.5])
    assert reach(differences[0]) == pytest.approx(0.5 / math.tan(math.pi * 0.025 / 3))  # t with 1 degree is Cauchy.
    assert "all 3 hold at once" in notes[0]
    for number, name in enumerate("de", 3):
        sweep(name, [ROWS, ROWS], batch_size=number)
    assert [each.first for each in compared().differences] == ["batch_size=0"] * 4


def test_unfinished_runs_are_left_out_or_compared_at_a_step_that_all_reached():
    sweep("a", [ROWS, ROWS])
    sweep("b", [ROWS], method=DAPO)
    sweep("b", [ROWS + 9], seeds=[1], step=10, method=DAPO)
    (difference,), notes = compared()
    assert difference.value == 0
    assert "b1 has only reached step 10, so it is left out." in notes
    shutil.rmtree("b0")
    assert "were not evaluated at the same step" in compared().notes[0]
    (early,) = compare(groups(*sweep("c", [ROWS], step=10), "b1")).differences
    assert (early.value, early.basis[:19]) == (pytest.approx(9), "One seed at step 10")


def test_without_results_the_runs_own_intervals_stand_for_the_rows():
    for name, method, mean in [("a", "grpo", 0.5), ("b", "dapo", 0.6)]:
        for seed in (0, 1):
            ends = {"eval/reward:low": mean - 0.196, "eval/reward:high": mean + 0.196, "eval/count": 4}
            write_run(Path(f"{name}{seed}"), [{"step": 40, "eval/reward": mean} | ends], seed=seed, method=method)
    (difference,) = compared().differences
    assert reach(difference) == pytest.approx(T_3 * math.sqrt(2 * 0.1**2), rel=1e-4)
    assert "no usable results in evaluations.jsonl" in difference.basis


def test_each_set_is_compared_and_rows_that_share_a_prompt_count_once():
    for name, gain in [("a", 0), ("b", 1)]:
        means = {"eval/reward": gain * 0.4, "eval/x/reward": gain * 2 / 3, "eval/y/reward": 0}
        folder = write_run(Path(name), [{"step": 40, "eval/x/count": 4, "eval/y/count": 2} | means], batch_size=gain)
        rows = [("x", "p", gain), ("x", "p", gain), ("x", "q", 0), ("x", "r", None), ("y", "s", 0), ("y", "t", 0)]
        records = [
            {"step": 40, "set": held_out, "row": number, "prompt": prompt, "rewards": [score]}
            for number, (held_out, prompt, score) in enumerate(rows)
        ]
        (folder / "evaluations.jsonl").write_text(lines(records) + '{"step": 40, "damaged\n')
    whole, x, y = compared().differences
    assert [(each.metric, each.value) for each in (whole, x, y)] == [
        ("eval/reward", pytest.approx(0.4)),
        ("eval/x/reward", pytest.approx(2 / 3)),
        ("eval/y/reward", 0),
    ]
    assert "over 3 paired held-out prompts" in x.basis


@pytest.mark.parametrize(
    ("scores", "config", "reason"),
    [
        (ROWS, {"data": {"eval": "other.jsonl"}}, "their held-out rows differ"),
        (ROWS, {"batch_size": 3, "record": RECORD | {"held_out": {"eval": "1"}}}, "their held-out rows differ"),
        (ROWS, {"reward": [{"name": "other"}]}, "they have no reward in common"),
        (ROWS * np.nan, {"method": DAPO}, "b0 has no finite eval/reward"),
    ],
)
def test_scores_that_mean_different_things_are_not_compared(scores, config, reason):
    sweep("a", [ROWS])
    sweep("b", [scores], **config)
    differences, (note,) = compared()
    assert differences == []
    assert note.endswith(f"because {reason}.")


def test_groups_are_named_by_what_differs_and_the_text_is_safe_to_print():
    for number, method in enumerate([{"name": "grpo", "clip_high": 0.2}, DAPO]):
        for rate in (1, 2):
            sweep(f"{number}{rate}", [ROWS, ROWS], method=method, rate=rate, mesh={"data": rate + number})
    assert [(group.name, len(group.runs)) for group in groups()] == [
        (f"method.name={name} rate={rate}", 2) for name in ("grpo", "dapo") for rate in (1, 2)
    ]
    edited = sweep("e", [ROWS], record=RECORD | {"code": {"reward f": "1"}})
    assert [group.name for group in groups(*sweep("d", [ROWS]), *edited)][1] == "record.code.reward f=1"
    assert "note=\\x1b[2J a" in comparison_text(edited + sweep("f", [ROWS], note="\x1b[2J\na"))
    assert all(is_under(key, MAY_CHANGE) for key in NO_EFFECT)


def test_forks_are_alike_only_if_their_parents_are():
    parents = sweep("a", [ROWS, ROWS], rate=1) + sweep("b", [ROWS], rate=2)
    for parent, seed in zip(parents, (0, 1, 0), strict=True):
        record = RECORD | {"parent": {"run": f"/moved/{parent.name}", "step": 20}}
        sweep(f"fork-{parent.name[0]}", [ROWS], seeds=[seed], rate=2, record=record)
    named = [(group.name, len(group.runs)) for group in groups()]
    assert named == [("rate=1", 2), ("rate=2", 1), ("rate=2 fork=a0@20", 2), ("rate=2 fork=b0@20", 1)]


def test_the_rows_of_a_released_run_are_paired():
    for name in "ab":
        shutil.copytree(Path(__file__).parents[1] / "fixtures/format-1/full", name)
    config = Path("b/config.yaml")
    config.write_text(config.read_text().replace("learning_rate: 0.1", "learning_rate: 0.2"))
    (difference,) = compared().differences
    assert difference.scores == pytest.approx((0.0711, 0.0711))
    assert difference.basis.startswith("One seed at step 2, over 2 paired held-out prompts.")


@pytest.mark.slow
@pytest.mark.parametrize(("method", "metric"), [("dpo", "accuracy"), ("sft", "loss")])
def test_the_rows_of_real_runs_are_paired(method, metric, offline):
    keys = offline | {"method": method}
    rows = keys["data"]["train"]
    if method == "sft":
        rows = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in rows]
    keys |= {"data": {"train": rows, "eval": rows[:4]}, "checkpoint": {"export": False}}
    runs = [jr.train(**keys | {"steps": steps}, output=f"run{steps}") for steps in (1, 2)]
    (difference,) = compared().differences
    assert difference[:3] == ("steps=1", "steps=2", f"eval/{metric}")
    assert difference.scores == pytest.approx([run.metrics[-1][f"eval/{metric}"] for run in runs], rel=1e-4)
    assert "at step 2 against step 1, over 4 paired held-out prompts" in difference.basis
