"""Turns each held-out row's result into an evaluation's metrics, which are means with 95% confidence intervals."""

import math
import statistics
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxrl_llm.data.examples import Example
from jaxrl_llm.evaluation.task import Task
from jaxrl_llm.runs.folder import INTERVAL_SUFFIXES, JsonObject

_Z = statistics.NormalDist().inv_cdf(0.975)
# A held-out loss gives these metrics for each row, so with intervals.
_UNBOUNDED_METRICS = ("score", "margin", "score/chosen", "score/rejected", "logp/chosen", "logp/rejected")
_PER_ROW_LOSS_METRICS = ("accuracy", "token_accuracy", *_UNBOUNDED_METRICS)


class Result(NamedTuple):
    """The result of evaluating one example."""

    example: Example
    record: JsonObject  # The example's fields in the results file.
    tallies: dict[str, tuple[float, float]]  # For each metric, the sum of the example's values and their number.
    apart: bool = False  # Whether the result is independent even of other rows that have the same prompt.


class Generation(NamedTuple):
    """A response to a held-out prompt, for a person to read."""

    prompt: str  # The text that the model was given, without special tokens.
    response: str


class Evaluation(NamedTuple):
    """The outcome of one evaluation, over all the held-out sets."""

    metrics: dict[str, float]
    rows: list[JsonObject]  # The lines of the results file.
    accuracies: frozenset[str] = frozenset()  # The reward metrics whose every value was 0 or 1.
    generations: tuple[Generation, ...] = ()


def tally(values: np.ndarray) -> tuple[float, float]:
    """Return the sum and the number of the values that are not NaN. `values` may have any shape."""
    return float(np.nansum(values, dtype=np.float64)), int(np.sum(~np.isnan(values)))


def prefixes(sets: Sequence[str]) -> dict[str, list[str]]:
    """Return the sets that each metric prefix covers: `eval/` for all and, if there are several, `eval/NAME/` each."""
    if not sets:
        return {}
    sets_by_prefix = {"eval/": list(sets)}
    if len(sets) > 1:
        sets_by_prefix |= {f"eval/{name}/": [name] for name in sets}
    return sets_by_prefix


def held_out_names(task: Task, of_loss: Sequence[str]) -> list[str]:
    """Return the metrics that an evaluation is known in advance to give. `of_loss` names those of a held-out loss."""
    if task.scorer.rewards:
        with_interval = ["reward", *(f"reward/{reward.name}" for reward in task.scorer.rewards)]
        with_interval += task.settings.eval.choices
        without_interval = ["unscored", "completion_length", "truncated"]
        if task.rival:
            with_interval += ["win_rate", "rival_reward"]
            with_interval += [f"rival_reward/{reward.name}" for reward in task.scorer.rewards]
            without_interval += ["ties", "undecided"]
    else:
        with_interval = [name for name in of_loss if name in _PER_ROW_LOSS_METRICS]
        without_interval = [name for name in of_loss if name not in _PER_ROW_LOSS_METRICS]
    names = [name + end for name in with_interval for end in ("", *INTERVAL_SUFFIXES)] + without_interval
    return [prefix + name for prefix in prefixes(list(task.eval_sets)) for name in names]


def summarised(
    task: Task, results: Mapping[str, list[Result]], plain: Callable[[list[str]], dict[str, float]]
) -> Evaluation:
    """Return the evaluation that each set's results add up to.

    `plain` takes the names of some sets, and returns the metrics over those sets that have no interval.
    """
    metrics: dict[str, float] = {}
    for prefix, names in prefixes(list(results)).items():
        rows = [result for name in names for result in results[name]]
        units = [_unit(name, task, result) for name in names for result in results[name]]
        unprefixed: dict[str, float] = {}
        for metric in dict.fromkeys(metric for row in rows for metric in row.tallies):
            totals, counts = zip(*(row.tallies.get(metric, (0, 0)) for row in rows), strict=True)
            figures = estimate(totals, counts, units, unbounded=metric in _UNBOUNDED_METRICS)
            unprefixed |= dict(zip((metric + end for end in ("", *INTERVAL_SUFFIXES)), figures, strict=True))
        unprefixed |= {metric: value for metric, value in plain(names).items() if metric not in unprefixed}
        unprefixed["count"] = len(rows)
        unprefixed["dropped"] = sum(len(task.census[name].dropped) for name in names)
        unprefixed["beyond_limit"] = sum(task.census[name].beyond_limit for name in names)
        metrics |= {prefix + metric: value for metric, value in unprefixed.items()}
    lines = [line for name in results for line in _result_lines(name, task, results[name])]
    return Evaluation(metrics, lines)


def _unit(name: str, task: Task, result: Result) -> Hashable:
    """Return a result's cluster for `estimate`: its prompt, or its own row if the result is independent."""
    example = result.example
    if example.prompt and not result.apart:
        return str(example.prompt)
    return name, task.census[name].rows[example.index]


def _result_lines(name: str, task: Task, results: list[Result]) -> list[JsonObject]:
    """Return a set's lines of the results file in row order, including the rows that were dropped."""
    census = task.census[name]
    lines = [(row, {"where": where, "dropped": True}) for row, where in census.dropped.items()]
    for example, record, *_ in results:
        lines.append((census.rows[example.index], {"where": example.where, "prompt": example.prompt} | record))
    return [{"set": name, "row": row} | line for row, line in sorted(lines, key=lambda line: line[0])]


def estimate(
    totals: Sequence[float], counts: Sequence[float], units: Sequence[Hashable], unbounded: bool = False
) -> tuple[float, float, float]:
    """Return the mean of all the values, and the low and high ends of its 95% interval.

    The interval is Wilson's if each row's mean is from 0 to 1, and otherwise Student's. A figure that the rows cannot
    determine is NaN.

    Args:
        totals: The sum of each row's values.
        counts: The number of values in each row.
        units: Each row's cluster. Rows of the same cluster are not independent, and count as one observation.
        unbounded: Whether values could be any number, even if these are from 0 to 1.

    >>> [round(x, 4) for x in estimate([1] * 81 + [0] * 182, [1] * 263, range(263))]
    [0.308, 0.2553, 0.3662]
    """
    rows = [row for row in zip(totals, counts, units, strict=True) if row[1]]
    if not rows:
        return math.nan, math.nan, math.nan
    index_of_unit: dict[Hashable, int] = {}
    indices = [index_of_unit.setdefault(unit, len(index_of_unit)) for _, _, unit in rows]
    sums = np.bincount(indices, np.array([total for total, _, _ in rows], float))
    sizes = np.bincount(indices, np.array([count for _, count, _ in rows], float))
    mean = float(sums.sum() / sizes.sum())
    if not math.isfinite(mean):
        return mean, math.nan, math.nan
    n = float(sizes.sum() ** 2 / np.square(sizes).sum())  # The effective number of units, had they all the same size.
    variance = n * float(np.square((sums - mean * sizes) / sizes.sum()).sum())
    if not unbounded and all(0 <= total <= count for total, count, _ in rows):
        return mean, mean - _wilson(mean, variance, n), mean + _wilson(1 - mean, variance, n)
    if len(index_of_unit) == 1 or variance <= (1e-12 * mean) ** 2:
        return mean, math.nan, math.nan
    from scipy.special import stdtrit

    half_width = float(stdtrit(n - 1, 0.975)) * math.sqrt(variance / (n - 1))
    return mean, mean - half_width, mean + half_width


def _wilson(room: float, variance: float, n: float) -> float:
    """Return how far Wilson's interval extends towards a bound (0 or 1) that is `room` away from the mean.

    Wilson's interval ends where the distance from the mean is z standard errors, using the variance that would hold at
    that end. For values between 0 and 1, we use the variance of the rows after a share t of them has moved to the
    bound. For zeros and ones, this gives exactly Wilson's interval:

        (t * room)^2 = z^2 / n * (1 - t) * (variance + t * room^2)
    """
    if room <= 0:
        return 0.0
    k = _Z**2 / n
    half = k * (room - variance / room) / 2
    return min((half + math.sqrt(half**2 + (1 + k) * k * variance)) / (1 + k), room)
