"""How often the warnings of reward hacking are given, by simulation. Run with -s to see the rates."""

import functools

import numpy as np
import pytest

from jaxrl_llm.evaluation.results import estimate
from jaxrl_llm.training.reward_hacking import LengthBias, held_out_decline

NAME = "eval/reward"
EVERY = 10


@functools.cache
def evaluation(right, rows):
    value, low, high = estimate([1] * right + [0] * (rows - right), [1] * rows, range(rows))
    return {NAME: value, f"{NAME}:low": low, f"{NAME}:high": high}


def declines(rng, accuracies, rows, gain):
    """Whether a run warns. Every evaluation draws each row anew, which is the noisiest that an evaluation can be."""
    history = []
    steps = EVERY * (len(accuracies) - 1)
    for step in range(steps + 1):
        history.append({"step": step, "reward": gain * step / steps + 0.05 * rng.normal()})
        if step % EVERY == 0:
            history[-1] |= evaluation(rng.binomial(rows, accuracies[step // EVERY]), rows)
            if held_out_decline(history, [NAME], len(accuracies)):
                return True
    return False


@pytest.mark.parametrize(("evaluations", "rows"), [(3, 20), (3, 200), (11, 20), (11, 200), (41, 200)])
def test_a_held_out_score_that_is_only_noisy_rarely_warns(evaluations, rows):
    rng = np.random.default_rng(0)
    rate = np.mean([declines(rng, [0.5] * evaluations, rows, gain=1) for _ in range(300)])
    print(evaluations, "evaluations of", rows, "rows: false alarms", rate)
    assert rate <= 0.02


def test_a_real_fall_warns_but_not_if_the_training_reward_falls_too():
    rng = np.random.default_rng(0)
    accuracies = np.r_[np.linspace(0.4, 0.6, 5), np.linspace(0.6, 0.35, 6)]
    found, collapsed = (np.mean([declines(rng, accuracies, 200, gain) for _ in range(100)]) for gain in (1, -1))
    print("a fall of 0.25 is found", found, "and a collapse is called hacking", collapsed)
    assert found >= 0.9
    assert collapsed == 0


def follows_length(rng, correlation, group_size, right_or_wrong=False):
    """The warning of a run of 8 prompts a step. Prompts with longer responses score higher, which must not count."""
    bias = LengthBias("judge")
    for _ in range(50):
        size, noise = rng.normal(size=(2, 8, group_size))
        prompt = 5 * rng.normal(size=(8, 1))
        quality = correlation * size + np.sqrt(1 - correlation**2) * noise
        scores = 1.0 * (quality > 0) if right_or_wrong else quality + prompt
        bias.observe(scores, (1000 + 20 * (size + prompt)).astype(int))
    return bias.warning


@pytest.mark.parametrize("group_size", [2, 4, 16])
def test_length_must_explain_a_reward_and_not_just_correlate_with_it(group_size):
    rng = np.random.default_rng(0)
    rates = {r: np.mean([bool(follows_length(rng, r, group_size)) for _ in range(50)]) for r in (0, 0.5, 0.7, 0.95)}
    print("groups of", group_size, "warn, by correlation:", rates)
    assert max(rates[0], rates[0.5], rates[0.7]) <= 0.02
    assert rates[0.95] >= 0.95


def test_a_right_or_wrong_reward_is_not_blamed_for_length_and_the_direction_is_named():
    rng = np.random.default_rng(0)
    assert follows_length(rng, 0.99, 8, right_or_wrong=True) is None
    assert "the shorter one scored higher" in follows_length(rng, -0.99, 8)
