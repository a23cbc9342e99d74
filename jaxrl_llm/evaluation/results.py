"""A mean over rows, with its 95% interval.

From each row's result to an evaluation's metrics.
"""

import math
import statistics
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxrl_llm.data.examples import Example
from jaxrl_llm.evaluation.task import Task
from jaxrl_llm.runs.folder import ENDS

_Z = statistics.NormalDist().inv_cdf(0.975)


def estimate(
    totals: Sequence[float], counts: Sequence[float], units: Sequence[Hashable], unbounded: bool = False
) -> tuple[float, float, float]:
    """The mean of all the values, and the two ends of its interval. NaN stands for what the rows cannot tell.

    The interval is Wilson's if each row's mean is from 0 to 1, and else Student's.

    Args:
        totals: The sum of each row's values.
        counts: How many values each has.
        units: Rows with the same unit are not independent, and count as one.
        unbounded: Whether values could be any number, even if these are from 0 to 1.

    >>> [round(x, 4) for x in estimate([1] * 81 + [0] * 182, [1] * 263, range(263))]
    [0.308, 0.2553, 0.3662]
    """
    rows = [row for row in zip(totals, counts, units, strict=True) if row[1]]
    if not rows:
        return math.nan, math.nan, math.nan
    numbers: dict[Hashable, int] = {}
    places = [numbers.setdefault(unit, len(numbers)) for _, _, unit in rows]
    sums, sizes = (np.bincount(places, column) for column in np.array([row[:2] for row in rows], float).T)
    if not math.isfinite(mean := float(sums.sum() / sizes.sum())):
        return mean, math.nan, math.nan
    n = float(sizes.sum() ** 2 / np.square(sizes).sum())  # units of one size that would be worth as much
    variance = n * float(np.square((sums - mean * sizes) / sizes.sum()).sum())
    if not unbounded and all(0 <= total <= count for total, count, _ in rows):
        return mean, mean - _wilson(mean, variance, n), mean + _wilson(1 - mean, variance, n)
    if len(numbers) == 1 or variance <= (1e-12 * mean) ** 2:
        return mean, math.nan, math.nan
    from scipy.special import stdtrit

    reach = float(stdtrit(n - 1, 0.975)) * math.sqrt(variance / (n - 1))
    return mean, mean - reach, mean + reach


def _wilson(room: float, variance: float, n: float) -> float:
    """How far the interval reaches towards a bound that is `room` from the mean.

    Wilson's ends where the distance is z standard errors, taking the variance that would hold there. We take that of
    the rows with a share t of them moved to the bound, which for zeros and ones is exactly his:

        (t * room)^2 = z^2 / n * (1 - t) * (variance + t * room^2)
    """
    if room <= 0:
        return 0.0
    k = _Z**2 / n
    half = k * (room - variance / room) / 2
    return min((half + math.sqrt(half**2 + (1 + k) * k * variance)) / (1 + k), room)


_OF_LOSS = ("score", "accuracy", "margin")  # those that each row has a value of


class Result(NamedTuple):
    """Of one example."""

    example: Example
    record: dict[str, Any]  # what is written of it
    tallies: dict[str, tuple[float, float]]  # by metric, the sum of its values and how many there are
    apart: bool = False  # whether it is independent even of the rows with its prompt


class Evaluation(NamedTuple):
    metrics: dict[str, float]
    rows: list[dict[str, Any]]  # the lines of the file of results
    accuracies: frozenset[str] = frozenset()  # the rewards' metrics of which every value was 0 or 1


def tally(values: Any) -> tuple[float, float]:
    """Of those that are not NaN."""
    return float(np.nansum(values, dtype=np.float64)), int(np.sum(~np.isnan(values)))


def prefixes(sets: Sequence[str]) -> dict[str, list[str]]:
    """`eval/` for all the sets together and, if there are several, `eval/NAME/` for each."""
    return {"eval/": list(sets)} | {f"eval/{name}/": [name] for name in sets if len(sets) > 1} if sets else {}


def held_out_names(task: Task, of_loss: Sequence[str]) -> list[str]:
    """The metrics that an evaluation is known beforehand to give."""
    if task.scorer.rewards:
        estimated = ["reward", *(f"reward/{reward.name}" for reward in task.scorer.rewards)]
        estimated += [*task.settings.eval.choices, *["win_rate", "rival_reward"] * bool(task.rival)]
        plain = ["unscored", "completion_length", "truncated", *["ties", "undecided"] * bool(task.rival)]
    else:
        estimated, plain = [name for name in of_loss if name in _OF_LOSS], [n for n in of_loss if n not in _OF_LOSS]
    names = [*(name + end for name in estimated for end in ("", *ENDS)), *plain]
    return [prefix + name for prefix in prefixes(list(task.eval_sets)) for name in names]


def summarised(
    task: Task, results: Mapping[str, list[Result]], plain: Callable[[list[str]], dict[str, float]]
) -> Evaluation:
    """`plain` gives the metrics that have no interval, over the sets that it is told."""
    metrics: dict[str, float] = {}
    for prefix, names in prefixes(list(results)).items():
        rows = [result for name in names for result in results[name]]
        units = [_unit(name, task, result) for name in names for result in results[name]]
        found: dict[str, float] = {}
        for metric in dict.fromkeys(metric for row in rows for metric in row.tallies):
            totals, counts = zip(*(row.tallies.get(metric, (0, 0)) for row in rows), strict=True)
            figures = estimate(totals, counts, units, unbounded=metric in ("score", "margin"))
            found |= dict(zip((metric + end for end in ("", *ENDS)), figures, strict=True))
        found |= {metric: value for metric, value in plain(names).items() if metric not in found}
        found["count"] = len(rows)
        found["dropped"] = sum(len(task.census[name].dropped) for name in names)
        found["beyond_limit"] = sum(task.census[name].beyond_limit for name in names)
        metrics |= {prefix + metric: value for metric, value in found.items()}
    return Evaluation(metrics, [line for name, each in results.items() for line in _lines(name, task, each)])


def _unit(name: str, task: Task, result: Result) -> Hashable:
    example = result.example
    return str(example.prompt) if example.prompt and not result.apart else (name, task.census[name].rows[example.index])


def _lines(name: str, task: Task, results: list[Result]) -> list[dict[str, Any]]:
    """In the set's order, with the rows that were dropped."""
    census = task.census[name]
    lines = [(row, {"where": where, "dropped": True}) for row, where in census.dropped.items()]
    for example, record, *_ in results:
        lines.append((census.rows[example.index], {"where": example.where, "prompt": example.prompt} | record))
    return [{"set": name, "row": row} | line for row, line in sorted(lines, key=lambda line: line[0])]
