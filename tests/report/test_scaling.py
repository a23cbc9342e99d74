import numpy as np
import pytest
from reports import sigmoid
from scipy.optimize import curve_fit

from jaxrl_llm.report.scaling_fit import Unsupported, fit

COMPUTE = np.linspace(0, 16_000, 41)
TRUTH = (0.3, 0.61, 1.92, 2500)  # R0, A, B, C_mid


def noisy(values, seed, size=0.01):
    return values + size * np.random.default_rng(seed).standard_normal(len(values))


@pytest.mark.parametrize("truth", [TRUTH, (-120, -35, 1.0, 900), (0, 1, 6, 8000), (1e-6, 3e-6, 3, 1000)])
def test_exact_points_give_back_their_parameters(truth):
    start, *estimates = fit(COMPUTE, sigmoid(COMPUTE, *truth))
    np.testing.assert_allclose([estimate.value for estimate in estimates], truth[1:], rtol=2e-3)
    assert start == pytest.approx(truth[0], abs=2e-3 * (truth[1] - truth[0]))


def test_the_best_curve_is_the_one_that_scipy_finds():
    reward = noisy(sigmoid(COMPUTE, *TRUTH), 0)
    start, *estimates = fit(COMPUTE, reward)
    expected = curve_fit(sigmoid, COMPUTE, reward, TRUTH)[0]
    np.testing.assert_allclose([start, *(estimate.value for estimate in estimates)], expected, rtol=5e-3)


def test_intervals_hold_the_truth_about_95_times_in_100_and_are_no_wider_than_they_need_be():
    found = np.array([fit(COMPUTE, noisy(sigmoid(COMPUTE, *TRUTH), seed))[1:] for seed in range(100)])
    value, low, high = found.transpose(2, 0, 1)
    assert (((low <= TRUTH[1:]) & (high >= TRUTH[1:])).mean(0) >= 0.88).all()
    np.testing.assert_allclose((high - low).mean(0), 2 * 1.96 * value.std(0), rtol=0.3)


@pytest.mark.parametrize(
    ("reward", "reason"),
    [
        (sigmoid(COMPUTE[:7], *TRUTH), "Too few points: a fit needs 8, and there are 7"),
        (np.full(41, 0.5), "No rise beyond the noise"),
        (np.where(COMPUTE < 12_000, sigmoid(COMPUTE, *TRUTH), 0.05), "A collapse: the reward fell from 0.[56]"),
        (np.r_[sigmoid(COMPUTE[:-1], *TRUTH), 0.1], "A collapse"),
        (np.where(abs(COMPUTE - 9000) < 1500, 0.1, sigmoid(COMPUTE, *TRUTH)), "A collapse"),  # and a recovery
        (0.2 + COMPUTE / 40_000, "No clear bend"),
        (0.2 + (COMPUTE / 25_000) ** 2, "No clear bend"),
        (0.2 + np.sqrt(COMPUTE) / 300, "No clear bend"),
        (sigmoid(COMPUTE, 0.2, 0.9, 2, 20_000), "No clear bend"),
        (np.where(COMPUTE > 0, 0.9, 0.2), "levels off near 0.[89].*too few points lie on the rise"),
    ],
)
def test_data_that_cannot_support_the_fit_is_refused_with_the_reason(reward, reason):
    for seed, size in enumerate([0, *[0.01] * 5]):
        with pytest.raises(Unsupported, match=reason):
            fit(COMPUTE[: len(reward)], noisy(reward, seed, size))


@pytest.mark.parametrize("count", [9, 41])
def test_noise_alone_is_rarely_called_anything_else(count):
    reasons = []
    for seed in range(20):
        with pytest.raises(Unsupported) as refusal:
            fit(COMPUTE[:count], noisy(np.zeros(count), seed))
        reasons.append(str(refusal.value))
    assert sum(reason.startswith("No rise") for reason in reasons) >= 18


@pytest.mark.parametrize("dip", [5, 40])
def test_one_row_fewer_in_a_flat_count_is_no_collapse(dip):
    with pytest.raises(Unsupported, match="No rise"):
        fit(COMPUTE, np.where(np.arange(41) == dip, 39, 40) / 128)
