"""The intervals of an evaluation: their values beside SciPy's, and their coverage by simulation."""

import numpy as np
import pytest
from scipy import stats

from jaxrl_llm.evaluation.results import estimate

pytestmark = pytest.mark.quick
Z2 = 1.959964**2


def of(values, units=None):
    return estimate(list(values), [1] * len(values), range(len(values)) if units is None else units)


@pytest.mark.parametrize(("right", "rows"), [(0, 1), (1, 1), (0, 20), (1, 29), (15, 148), (81, 263), (128, 128)])
def test_zeros_and_ones_get_wilsons_interval(right, rows):
    expected = stats.binomtest(right, rows).proportion_ci(method="wilson")
    assert of([1] * right + [0] * (rows - right)) == pytest.approx((right / rows, *expected), abs=1e-12)


def test_values_beyond_zero_and_one_get_students():
    values = [-3.0, 0.5, 2.0, 7.0, 1.5]
    assert of(values) == pytest.approx((1.6, *stats.ttest_1samp(values, 0).confidence_interval()))


def test_rows_that_all_tie_still_leave_room_for_what_was_not_seen():
    reach = 0.5 * Z2 / (100 + Z2)  # half of Wilson's bound on the share of rows that would not tie
    assert of([0.5] * 100) == pytest.approx((0.5, 0.5 - reach, 0.5 + reach))


def test_copies_of_a_prompt_and_more_samples_of_a_sure_one_add_nothing():
    values = [1, 0, 1, 1, 0]
    assert of(values * 6, list("abcde") * 6) == pytest.approx(of(values))
    assert estimate([8 * x for x in values], [8] * 5, range(5)) == pytest.approx(of(values))


def test_what_the_rows_cannot_tell_is_nan():
    assert np.isnan(estimate([0], [0], [0])).all()
    for values in ([5.0], [2.1] * 7, [1, np.inf]):
        assert np.isnan(of(values)).tolist() == [False, True, True]


def samples(a, b):
    return lambda random, n: (random.binomial(8, random.beta(a, b, n)), [8] * n, range(n))


def pairs_of_few_prompts(random, n):
    prompts = np.repeat(np.arange(n), random.integers(1, 11, n))
    right = random.random(len(prompts)) < random.beta(1.4, 0.6, n)[prompts]
    return right.tolist(), [1] * len(prompts), prompts.tolist()


def drawn(values, chances):
    return lambda random, n: (random.choice(values, n, p=chances), [1] * n, range(n))


@pytest.mark.parametrize("prompts", [16, 128])
@pytest.mark.parametrize(
    ("draw", "truth"),
    [
        (samples(0.5, 0.5), 0.5),
        (samples(0.1, 4.9), 0.02),  # most prompts are never solved
        (pairs_of_few_prompts, 0.7),
        (drawn([0, 0.5, 1], [0.02, 0.9, 0.08]), 0.53),  # duels, mostly tied
        (drawn([0, 0.125, 1], [0.88, 0.1, 0.02]), 0.0325),  # the mean is owed to rows that are seldom seen
        (lambda random, n: (random.normal(3, 2, n), [1] * n, range(n)), 3.0),
    ],
)
def test_the_interval_covers_the_truth_and_is_not_needlessly_wide(draw, truth, prompts):
    random = np.random.default_rng(0)
    means, lows, highs = np.transpose([estimate(*draw(random, prompts)) for _ in range(1000)])
    assert ((lows <= truth) & (truth <= highs)).mean() > 0.93  # three standard errors below 95%
    assert truth > 1 or 0 <= lows.min() <= highs.max() <= 1
    assert prompts < 100 or (highs - lows).mean() < 2 * (2 * 1.96 * means.std())
