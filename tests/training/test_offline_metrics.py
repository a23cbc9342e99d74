"""What SFT and DPO log and show, against the tiny model in NumPy."""

import numpy as np
import pytest
import tiny
from observing import change
from pairs import PAIRS, prompt, reply, total

import jaxrl_llm as jr

pytestmark = pytest.mark.slow


def greedy(weights, row, count=8):
    ids = prompt(row)
    while len(ids) < len(prompt(row)) + count and ids[-1] != tiny.EOS:
        ids.append(int(tiny.logits(weights, ids)[-1].argmax()))
    return "".join(tiny.VOCAB[token] for token in ids[len(prompt(row)) :] if token > 4)


def test_dpo_logs_both_responses_log_probs_and_implicit_rewards(offline, folder, tmp_path):
    other = tiny.write_model(tmp_path / "other", seed=1)
    offline |= {"reference": other, "data": offline["data"] | {"eval": PAIRS}, "eval": {"batch_size": 4}}
    before, first = jr.train(**offline, checkpoint={"best": "eval/score/chosen"}).metrics
    for side in ("chosen", "rejected"):
        logp, ref_logp = (np.array([total(tiny.read(f), row, row[side]) for row in PAIRS]) for f in (folder, other))
        for name, values in {"logp": logp, "score": 0.1 * (logp - ref_logp)}.items():
            assert first[f"{name}/{side}"] == pytest.approx(values[:4].mean(), rel=1e-4)
            assert before[f"eval/{name}/{side}"] == pytest.approx(values.mean(), rel=1e-4)
            assert before[f"eval/{name}/{side}:low"] < values.mean() < before[f"eval/{name}/{side}:high"]


def test_the_chosen_response_is_the_better_one_wherever_it_stands_and_ties_are_left_out():
    logp = -np.arange(1.0, 7).reshape(3, 2, 1)
    rewards = np.array([[1.0, 0], [0, 1], [1, 1]])
    _, metrics = jr.methods.rpo(beta=1).loss(logp, mask=logp < 0, ref_logp=2 * logp, rewards=rewards)
    assert [metrics[f"logp/{side}"] for side in ("chosen", "rejected")] == [-(1 + 4) / 2, -(2 + 3) / 2]
    assert [metrics[f"score/{side}"] for side in ("chosen", "rejected")] == [(1 + 4) / 2, (2 + 3) / 2]


@pytest.mark.parametrize("in_one_pass", [False, True])
def test_sft_logs_the_share_of_its_tokens_that_are_the_likeliest(offline, folder, request, in_one_pass):
    if in_one_pass:
        request.getfixturevalue("one_pass")
    weights = tiny.read(folder)
    # The model's own words make some tokens right. The last rows are long, so that the head works in chunks.
    rows = [
        {"prompt": row["prompt"], "completion": greedy(weights, row, 3) + "x y " * 12 * (n > 1) + "z"}
        for n, row in enumerate(PAIRS)
    ]
    right = [
        tiny.distributions(weights, prompt(row), reply(row["completion"])).argmax(-1) == reply(row["completion"])
        for row in rows
    ]
    data = {"train": rows, "shuffle": False} | ({} if in_one_pass else {"eval": rows})
    run = jr.train(**offline | {"method": "sft", "data": data} | ({} if in_one_pass else {"eval": {"batch_size": 4}}))
    assert 0 < run.metrics[-1]["token_accuracy"] == pytest.approx(np.concatenate(right[:4]).mean())
    if not in_one_pass:
        assert run.metrics[0]["eval/token_accuracy"] == pytest.approx(np.concatenate(right).mean())


def test_greedy_generations_are_shown_and_kept_and_change_no_weight(offline, folder, tmp_path, capsys, fed):
    offline |= {"data": offline["data"] | {"eval": [PAIRS[0], *PAIRS[:3]]}}
    unseen = jr.train(**offline)
    jr.train(**offline | {"log": {}}, eval={"generations": 0})
    assert not fed
    assert "response:" not in capsys.readouterr().out

    shown = jr.train(**offline | {"log": {}}, output=tmp_path)
    assert not change(unseen, shown).any()
    screen = capsys.readouterr().out
    results = tiny.lines(tmp_path / "evaluations.jsonl")
    for step, weights in enumerate(map(tiny.read, (folder, tmp_path / "model"))):
        first, second = (greedy(weights, row) for row in PAIRS[:2])
        assert [row.get("generation") for row in results if row["step"] == step] == [first, None, second, None]
        assert f"  prompt: 'say 1?\\n'\n  response: {second!r}\n" in screen


def test_a_run_with_a_reward_shows_the_responses_that_it_scored_and_both_models_scores(
    offline, folder, tmp_path, capsys
):
    def lengths(responses):
        return [len(response) for response in responses]

    rival = tiny.write_model(tmp_path / "rival", seed=1)
    offline |= {"data": offline["data"] | {"eval": PAIRS[:4]}, "reward": [tiny.vowels, lengths], "log": {}}
    before = jr.train(**offline, eval={"against": rival}).metrics[0]
    theirs = [greedy(tiny.read(rival), row) for row in PAIRS[:4]]
    expected = {"vowels": np.mean(tiny.vowels(theirs)), "lengths": np.mean(lengths(theirs))}
    assert {name: before[f"eval/rival_reward/{name}"] for name in expected} == pytest.approx(expected)
    screen = capsys.readouterr().out
    assert f"rival's reward {sum(expected.values()):.4g}" in screen
    assert f"  response: {greedy(tiny.read(folder), PAIRS[0])!r}\n" in screen


def test_a_reward_model_has_scores_but_no_log_probs_and_writes_nothing(offline, fed):
    offline |= {"method": "reward_model", "data": offline["data"] | {"eval": PAIRS[:4]}, "log": {}}
    metrics = jr.train(**offline).metrics[-1]
    assert metrics["eval/score/chosen"] - metrics["eval/score/rejected"] == pytest.approx(metrics["eval/margin"])
    assert not fed
    assert not any("logp" in name for name in metrics)
