"""Fitting ScaleRL's sigmoid of reward against compute (Khatri et al. 2025, arXiv:2510.13786, eq. 1 and appendix A.5).

    R(C) = R0 + (A - R0) / (1 + (C_mid / C)^B)

As in the paper, the fit is least squares over a grid. R is linear in R0 and A, so our grid is over B and C_mid, and
needs no range for the reward. An interval holds every value with which some curve fits about as well as the best (a
profile likelihood). Unlike a standard error, such an interval opens up on one side when the ceiling is out of sight.

Axes: N logged points, K points of the grid.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, fdtri, stdtrit

FEWEST_POINTS = 8

_MOST_POINTS = 200
_COLLAPSE_BLOCKS = 20  # The test for a collapse compares the means of this many blocks of points.
_GRID_SIZE = 48  # Points along each of the grid's two axes.
_ZOOMS = 8  # How many times the grid is narrowed to the curves that fit well.
_EXPONENTS = (0.1, 50.0)  # The range of B.
_MIDPOINT_REACH = 100.0  # C_mid may lie this many times beyond the data, on either side.
_NO_RISE = "No rise beyond the noise: a flat line explains the reward as well as a rising curve."


class Unsupported(Exception):
    """The data cannot support a fit. The message says why, in a sentence or two."""


class Estimate(NamedTuple):
    """A fitted value, with the ends of its 95% interval."""

    value: float
    low: float
    high: float


class Fit(NamedTuple):
    """The sigmoid's parameters."""

    start: float  # R0
    ceiling: Estimate  # A
    exponent: Estimate  # B
    middle: Estimate  # C_mid


class _Grid(NamedTuple):
    """The best R0 and A at each point of a grid over B and C_mid. Every field is [K]."""

    exponent: np.ndarray
    middle: np.ndarray
    start: np.ndarray
    ceiling: np.ndarray
    error: np.ndarray  # The sum of squared residuals.
    leverage: np.ndarray  # The variance of the ceiling, divided by that of the noise.


def pooled(values: np.ndarray) -> np.ndarray:
    """Return the values, or the means of neighbouring values if there are more than a fit needs."""
    if len(values) <= _MOST_POINTS:
        return values
    return np.array([block.mean() for block in np.array_split(values, _MOST_POINTS)])


def fit(compute: np.ndarray, reward: np.ndarray) -> Fit:
    """Return the sigmoid that fits `reward` [N] against `compute` [N], which rises from 0 or more.

    Raises:
        Unsupported: Unless the points rise, stay up and bend.
    """
    _check_points(compute, reward)
    count = len(reward)
    degrees_of_freedom = count - 4
    noise_floor = 1e-3 * np.ptp(reward)
    midpoints = (compute[compute > 0].min() / _MIDPOINT_REACH, compute.max() * _MIDPOINT_REACH)
    bounds = np.log([_EXPONENTS, midpoints])  # [2, 2] the lowest and highest of log B and of log C_mid

    box = bounds
    for _ in range(_ZOOMS):
        grid = _search(compute, reward, box)
        best = int(grid.error.argmin())
        share = _share_of_gain(compute, grid.exponent[best], grid.middle[best])
        gain = grid.ceiling[best] - grid.start[best]
        variance = _noise_variance(reward - grid.start[best] - gain * share, degrees_of_freedom, noise_floor)
        # This is 0 or more at the points of the grid that lie within the 95% interval.
        slack = grid.error[best] + variance * stdtrit(degrees_of_freedom, 0.975) ** 2 - grid.error
        near = np.log([grid.exponent, grid.middle])[:, (slack >= 0) | (grid.error <= np.quantile(grid.error, 0.05))]
        margin = 2 * (box[:, 1] - box[:, 0]) / _GRID_SIZE
        box = np.stack([near.min(1) - margin, near.max(1) + margin], 1).clip(bounds[:, :1], bounds[:, 1:])

    rise = gain * (share[-1] - share[0])
    explained = reward.var() * count - grid.error[best]
    if rise <= 0 or explained < 3 * variance * fdtri(3, degrees_of_freedom, 0.99):  # An F-test against a flat line.
        raise Unsupported(_NO_RISE)

    plausible = slack >= 0
    reach = np.sqrt(slack[plausible] * grid.leverage[plausible])
    ceiling = _estimate(grid.ceiling[best], np.r_[grid.ceiling[plausible] - reach, grid.ceiling[plausible] + reach])
    exponent = _estimate(grid.exponent[best], grid.exponent[plausible])
    middle = _estimate(grid.middle[best], grid.middle[plausible])
    if middle.high > compute[-1] or share[-1] < 0.75 or ceiling.high - ceiling.low > rise:
        raise Unsupported(
            "No clear bend: the reward rises, but curves with very different ceilings fit it equally well, so the "
            "ceiling is not identified. Train for longer."
        )
    if exponent.high > 0.99 * _EXPONENTS[1] or middle.low < 1.01 * np.exp(bounds[1, 0]):
        raise Unsupported(
            f"The reward levels off near {ceiling.value:.3g}, but too few points lie on the rise to give its shape. "
            "Evaluate more often, or on more rows."
        )
    return Fit(float(grid.start[best]), ceiling, exponent, middle)


def _check_points(compute: np.ndarray, reward: np.ndarray) -> None:
    """Raise `Unsupported` if there are too few points, or if the reward is flat or collapses."""
    if len(reward) < FEWEST_POINTS:
        there_are = "there is 1" if len(reward) == 1 else f"there are {len(reward)}"
        raise Unsupported(f"Too few points: a fit needs {FEWEST_POINTS}, and {there_are}. Train for longer.")
    if len(np.unique(compute)) < FEWEST_POINTS:
        raise Unsupported("The steps' times were not logged, so the compute is unknown.")
    if np.ptp(reward) <= 1e-9 * np.abs(reward).max():
        raise Unsupported(_NO_RISE)
    _check_for_collapse(reward)


def _check_for_collapse(reward: np.ndarray) -> None:
    """Raise `Unsupported` if the reward falls by a third of its range and by five standard errors.

    The fall is measured between the means of blocks of points, and from those to the last point.
    """
    noise = 1.4826 * np.median(np.abs(np.diff(reward, 2))) / np.sqrt(6)  # Second differences cancel the trend.
    if noise < 1e-9 * np.ptp(reward):  # A count that seldom changes is no surer than its smallest step.
        noise = max(np.diff(reward, 2).std() / np.sqrt(6), np.diff(np.unique(reward)).min() / np.sqrt(12))
    blocks = [*np.array_split(reward, min(_COLLAPSE_BLOCKS, len(reward))), reward[-1:]]
    levels = np.array([block.mean() for block in blocks])
    variances = np.array([noise**2 / len(block) for block in blocks])
    falls = np.triu(levels[:, None] - levels)  # From each block to each later block.
    falls *= falls > np.maximum(5 * np.sqrt(variances[:, None] + variances), np.ptp(levels) / 3)
    if falls.any():
        high, low = levels[list(np.unravel_index(falls.argmax(), falls.shape))]
        raise Unsupported(f"A collapse: the reward fell from {high:.3g} to {low:.3g}, and the sigmoid can only rise.")


def _search(compute: np.ndarray, reward: np.ndarray, box: np.ndarray) -> _Grid:
    """Fit R0 and A by linear regression at each point of a grid that spans `box`."""
    axes = np.exp(np.linspace(box[:, 0], box[:, 1], _GRID_SIZE, axis=1))
    exponent, middle = (axis.ravel() for axis in np.meshgrid(*axes))
    share = _share_of_gain(compute, exponent[:, None], middle[:, None])  # [K, N]
    mean_share = share.mean(1)
    centred_share = share - mean_share[:, None]
    centred_reward = reward - reward.mean()
    spread = np.maximum((centred_share**2).sum(1), 1e-30)
    gain = centred_share @ centred_reward / spread
    error = ((centred_reward - gain[:, None] * centred_share) ** 2).sum(1)
    start = reward.mean() - gain * mean_share
    return _Grid(exponent, middle, start, start + gain, error, 1 / len(reward) + (1 - mean_share) ** 2 / spread)


def _share_of_gain(compute: np.ndarray, exponent: np.ndarray, middle: np.ndarray) -> np.ndarray:
    """Return the share of the whole gain, A - R0, that the sigmoid has reached at `compute`."""
    with np.errstate(divide="ignore"):
        return expit(exponent * (np.log(compute) - np.log(middle)))


def _noise_variance(residuals: np.ndarray, degrees_of_freedom: int, floor: float) -> float:
    """Return the noise's variance, times (1 + r) / (1 - r) since neighbours that correlate by r say less."""
    total = max(residuals @ residuals, degrees_of_freedom * floor**2)
    correlation = np.clip(residuals[1:] @ residuals[:-1] / total, 0, 0.95)
    return float(total / degrees_of_freedom * (1 + correlation) / (1 - correlation))


def _estimate(value: float, plausible: np.ndarray) -> Estimate:
    return Estimate(float(value), float(plausible.min()), float(plausible.max()))
