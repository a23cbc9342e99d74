"""Methods that sample and then compare: by a reward, or by a function that judges two responses."""

import numpy as np
import pytest
import tiny
from observing import observed

import jaxrl_llm as jr
from jaxrl_llm.rewards.calling import RewardResult
from jaxrl_llm.rewards.scoring import win_rates

pytestmark = pytest.mark.slow


def biased(responses, rivals):
    """Prefers the alphabetically later, but gives whichever it sees first 0.2 more."""
    return [0.2 + 0.8 * (a > b) for a, b in zip(responses, rivals, strict=True)]


def test_a_judge_sees_both_orders_once_and_what_it_cannot_judge_is_left_out():
    asked = []

    def duel(_, responses, rivals):
        asked.extend(zip(responses, rivals, strict=True))
        return list(map(RewardResult, np.where([("x" in pair) for pair in asked], np.nan, biased(responses, rivals))))

    group = ["a", "b", "b", "x"]
    rates = [verdict.score for verdict in win_rates("judge", duel, [group], [group])]
    np.testing.assert_allclose(rates, [0.7 / 3, 1.9 / 3, 1.9 / 3, np.nan])
    assert len(asked) == len(set(asked)) == 6
    with pytest.raises(jr.RewardError, match="returned 2"):
        win_rates("judge", lambda *_: [RewardResult(2.0), RewardResult(0.0)], [["a"]], [["b"]])


def test_online_dpo_trains_on_the_best_and_worst_that_a_judge_finds(job, folder, tmp_path):
    other = tiny.write_model(tmp_path, seed=1)
    run, (batch,) = observed(job, jr.methods.online_dpo(), reward=biased, reference=str(other))
    losses = []
    for p, texts in enumerate(batch.responses):
        wins = [np.mean([0.5 if a == b else 0.1 + 0.8 * (a > b) for b in texts]) for a in texts]
        np.testing.assert_allclose(batch.win_rate[p], wins, rtol=1e-6)
        pair = [batch.tokens[p, g, : batch.lengths[p, g]] for g in (np.argmax(wins), np.argmin(wins))]
        d = [[tiny.logp(tiny.read(f), batch.examples[p].ids, own).sum() for own in pair] for f in (folder, other)]
        losses.append(np.logaddexp(0, -0.1 * np.subtract(*np.subtract(*d))))
    assert run.metrics[0]["loss"] == pytest.approx(np.mean(losses), abs=1e-5)


def test_nash_md_draws_its_rivals_from_the_geometric_mixture(job, folder, tmp_path):
    other, seen = tiny.write_model(tmp_path, seed=1), []

    def rollout(actor, examples, reference):
        seen.append(actor.generate(examples, sampler=actor.sampler.blended(reference.sampler, 0.25)))
        return jr.rollouts.against_blend(actor, examples, reference, mix=0.25)

    def noted(responses):
        seen.append(np.reshape(tiny.vowels(responses), (2, 4)))
        return seen[-1].ravel()

    _, (batch,) = observed(job, jr.methods.nash_md().replace(rollout=rollout), reference=str(other), reward=noted)
    drawn, own, rivals = seen
    start, tokens = drawn.examples[0].ids, drawn.tokens[0, 0, : drawn.lengths[0, 0]]
    mixed = sum(share * tiny.distributions(tiny.read(f), start, tokens) for share, f in ((0.75, folder), (0.25, other)))
    expected = mixed[np.arange(len(tokens)), tokens] - np.log(np.exp(mixed).sum(-1))
    np.testing.assert_allclose(drawn.sampler_logp[0, 0, : len(tokens)], expected, atol=1e-4)
    np.testing.assert_allclose(batch.win_rate, (1 / (1 + np.exp(rivals[:, None] - own[..., None]))).mean(-1), rtol=1e-5)


def test_a_held_out_response_is_judged_against_its_rows_own(job, no_weights):
    with pytest.raises(jr.ConfigError, match="no 'completion' or 'chosen' to compare it with"):
        jr.train(**job | {"reward": biased, "data": {"train": tiny.ROWS, "eval": tiny.ROWS}})


def test_a_judge_evaluates_against_the_rows_answer(job):
    rows = [{"question": row["prompt"], "chosen": "~ \t", "rejected": "~ b"} for row in tiny.ROWS]  # ~ sorts last
    assert jr.evaluate(**job | {"reward": biased, "data": {"eval": rows, "prompt": "question"}})[
        "eval/reward"
    ] == pytest.approx(0.1)


def test_margins_that_no_pair_reaches_are_reported(job, caplog):
    jr.train(**job | {"method": {"name": "dno", "teacher": False, "margin": 9.0}, "steps": 5})
    assert "No gradient in the first 5 steps" in caplog.text
