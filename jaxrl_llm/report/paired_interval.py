"""A confidence interval for the difference in held-out score between two groups of seeds.

Every seed is scored on the same rows, so seeds and rows are crossed, and each is a source of noise. The variance of the
mean difference is `seeds / S + rows / R + rest / (S * R)`. The scatter of the seeds' means estimates the first and the
last term, and the scatter of the rows' means estimates the second and the last. The last term is left counted twice.
That widens the interval a little, and keeps it open when two seeds tie, as they often do on right-or-wrong scores.

The sources are combined by Banerjee's rule, in which each has the t quantile of its own degrees of freedom. For normal
noise, that covers the truth at least as often as the level says, with any number of seeds. Satterthwaite's pooled
degrees of freedom would give a narrower interval, but one that misses too often with 2 or 3 seeds.

Axes: S seeds, R held-out rows.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit


class Noise(NamedTuple):
    """One source's estimated share of the variance of a mean."""

    variance: float
    degrees_of_freedom: int

    @classmethod
    def of_mean(cls, values: np.ndarray) -> "Noise":
        """Return the noise in the mean of two or more independent values."""
        return cls(float(values.var(ddof=1)) / len(values), len(values) - 1)


def seed_noise(first: np.ndarray, second: np.ndarray, paired: bool) -> list[Noise]:
    """Return the noise that seeds add to the difference between two groups. It is empty if a group has one seed.

    Args:
        first: [S] the score of each seed of one group.
        second: [S] the same for the other group, whose S may differ unless the groups are `paired`.
        paired: Whether both groups have the same seeds, in the same order.
    """
    if min(len(first), len(second)) < 2:
        return []
    if paired:
        return [Noise.of_mean(second - first)]
    return [Noise.of_mean(first), Noise.of_mean(second)]


def row_noise(first: np.ndarray, second: np.ndarray) -> Noise:
    """Return the noise that the choice of rows adds to the difference between two groups' scores, each [S, R]."""
    return Noise.of_mean(second.mean(0) - first.mean(0))


def half_width(noises: Iterable[Noise], error_rate: float) -> float:
    """Return the half-width of an interval that misses the truth with a chance of at most `error_rate`.

    >>> round(half_width([Noise(variance=1.0, degrees_of_freedom=2)], 0.05), 3)
    4.303
    """
    quantile = 1 - error_rate / 2
    return math.sqrt(sum(stdtrit(noise.degrees_of_freedom, quantile) ** 2 * noise.variance for noise in noises))
