"""How often the interval calls two sweeps different, by simulation. Run with -s to see the rates."""

import itertools

import numpy as np
import pytest
from scipy import stats

from jaxrl_llm.report.paired_interval import half_width, row_noise, seed_noise

TRIALS = 1000
# The standard deviations of a seed's effect and of a row's effect on one method, beside noise of 1 in each score.
MIXES = [(0, 0), (0.1, 0), (0.3, 0.1), (1, 0), (0, 1), (0.1, 1), (1, 1)]


def sweeps(rng, seeds, rows, mix, binary, gain=0.0):
    """Two sweeps' scores [trials, 2, S, R]. They share each row's difficulty, and the second is better by `gain`."""
    scores = rng.normal(size=(TRIALS, 1, 1, rows)) + rng.normal(size=(TRIALS, 2, seeds, rows))
    scores += mix[0] * rng.normal(size=(TRIALS, 2, seeds, 1)) + mix[1] * rng.normal(size=(TRIALS, 2, 1, rows))
    scores[:, 1] += gain
    return (scores > 0.5).astype(float) if binary else scores


def called_different(trials, paired):
    def differs(first, second):
        noises = [*seed_noise(first.mean(1), second.mean(1), paired), row_noise(first, second)]
        return abs(second.mean() - first.mean()) > half_width(noises, 0.05)

    return np.mean([differs(*trial) for trial in trials])


@pytest.mark.parametrize("seeds", [2, 3, 5])
def test_two_sweeps_of_one_method_are_called_different_no_more_often_than_the_level_allows(seeds):
    rng = np.random.default_rng(seeds)
    rates = {}
    for mix, binary in itertools.product(MIXES, (False, True)):
        trials = sweeps(rng, seeds, 50, mix, binary)
        for paired in (False, True):
            rates[mix, binary, paired] = called_different(trials, paired)
    print(seeds, "seeds: mean", np.mean(list(rates.values())), "highest", max(rates.values()))
    assert max(rates.values()) <= stats.binom.ppf(0.999, TRIALS, 0.05) / TRIALS
    assert np.mean(list(rates.values())) <= 0.05


@pytest.mark.parametrize(("seeds", "gain", "least"), [(2, 1.5, 0.6), (3, 0.6, 0.75), (5, 0.35, 0.85)])
def test_a_real_difference_is_found(seeds, gain, least):
    trials = sweeps(np.random.default_rng(0), seeds, 200, (0.05, 0.1), binary=True, gain=gain)
    power = called_different(trials, paired=True)
    print(seeds, "seeds: accuracy", trials.mean((0, 2, 3)), "power", power)
    assert power >= least


def test_with_one_source_of_noise_the_interval_is_the_paired_t_interval():
    first, second = np.random.default_rng(0).normal(size=(2, 4))
    low, high = stats.ttest_rel(second, first).confidence_interval(0.95)
    assert half_width(seed_noise(first, second, paired=True), 0.05) == pytest.approx((high - low) / 2)
    assert half_width([row_noise(first[None], second[None])], 0.05) == pytest.approx((high - low) / 2)
