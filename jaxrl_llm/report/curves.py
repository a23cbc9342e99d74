"""ScaleRL's sigmoid of reward against compute (Khatri et al. 2025, arXiv:2510.13786, eq. 1 and appendix A.5).

    R(C) = R0 + (A - R0) / (1 + (C_mid / C)^B)

As there, the fit is least squares over a grid. R is linear in R0 and A, so our grid is over B and C_mid, and needs no
range for the reward. An interval holds every value with which some curve fits about as well as the best (a profile
likelihood): unlike a standard error, it opens up on one side when the ceiling is out of sight.

A run's metrics: read by column, thinned for drawing, summed by phase, and handed to the fit.
"""

import math
from array import array
from collections import defaultdict
from typing import IO, Any, NamedTuple

import numpy as np
from scipy.special import expit, fdtri, stdtrit

from jaxrl_llm.report.run_logs import number, record, shown
from jaxrl_llm.runs.folder import ENDS

FEWEST_POINTS = 8
_MOST_POINTS, _BLOCKS, _GRID, _ZOOMS = 200, 20, 48, 8
_EXPONENTS, _REACH = (0.1, 50.0), 100.0  # B's range, and how many times beyond the data C_mid may lie


class Unsupported(Exception):
    """Why the data cannot support a fit, in a sentence or two."""


class Estimate(NamedTuple):
    value: float
    low: float  # of a 95% interval
    high: float


class Fit(NamedTuple):
    start: float  # R0
    ceiling: Estimate  # A
    exponent: Estimate  # B
    middle: Estimate  # C_mid


class _Grid(NamedTuple):
    """The best line at each point of a grid. All are [points]."""

    exponent: np.ndarray
    middle: np.ndarray
    start: np.ndarray
    ceiling: np.ndarray
    error: np.ndarray  # the sum of squares
    leverage: np.ndarray  # the ceiling's variance, over the noise's


def pooled(values: np.ndarray) -> np.ndarray:
    """Means of neighbours, if there are more than a fit needs."""
    if len(values) <= _MOST_POINTS:
        return values
    return np.array([part.mean() for part in np.array_split(values, _MOST_POINTS)])


def fit(compute: np.ndarray, reward: np.ndarray) -> Fit:
    """Raises `Unsupported` unless the points rise, stay up and bend. `compute` rises from 0 or more."""
    if (count := len(reward)) < FEWEST_POINTS:
        raise Unsupported(f"Too few points: a fit needs {FEWEST_POINTS}, and there {_are(count)}. Train for longer.")
    if len(np.unique(compute)) < FEWEST_POINTS:
        raise Unsupported("The steps' times were not logged, so the compute is unknown.")
    no_rise = Unsupported("No rise beyond the noise: a flat line explains the reward as well as a rising curve.")
    if (span := np.ptp(reward)) <= 1e-9 * np.abs(reward).max():
        raise no_rise
    _check_for_collapse(reward)

    bounds = np.log([_EXPONENTS, (compute[compute > 0].min() / _REACH, compute.max() * _REACH)])
    box, free = bounds, count - 4
    for _ in range(_ZOOMS):
        grid = _search(compute, reward, box)
        best = int(grid.error.argmin())
        share = _share(compute, grid.exponent[best], grid.middle[best])
        gain = grid.ceiling[best] - grid.start[best]
        variance = _variance(reward - grid.start[best] - gain * share, free, floor=1e-3 * span)
        slack = grid.error[best] + variance * stdtrit(free, 0.975) ** 2 - grid.error
        near = np.log([grid.exponent, grid.middle])[:, (slack >= 0) | (grid.error <= np.quantile(grid.error, 0.05))]
        margin = 2 * (box[:, 1] - box[:, 0]) / _GRID
        box = np.stack([near.min(1) - margin, near.max(1) + margin], 1).clip(bounds[:, :1], bounds[:, 1:])

    rise, explained = gain * (share[-1] - share[0]), reward.var() * count - grid.error[best]
    if rise <= 0 or explained < 3 * variance * fdtri(3, free, 0.99):
        raise no_rise
    good = slack >= 0
    reach = np.sqrt(slack[good] * grid.leverage[good])
    ceiling = _estimate(grid.ceiling[best], np.r_[grid.ceiling[good] - reach, grid.ceiling[good] + reach])
    exponent, middle = (_estimate(values[best], values[good]) for values in (grid.exponent, grid.middle))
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


def _share(compute: np.ndarray, exponent: np.ndarray, middle: np.ndarray) -> np.ndarray:
    """Of the whole gain, A - R0."""
    with np.errstate(divide="ignore"):
        return expit(exponent * (np.log(compute) - np.log(middle)))


def _search(compute: np.ndarray, reward: np.ndarray, box: np.ndarray) -> _Grid:
    axes = np.exp(np.linspace(box[:, 0], box[:, 1], _GRID, axis=1))
    exponent, middle = (axis.ravel() for axis in np.meshgrid(*axes))
    share = _share(compute, exponent[:, None], middle[:, None])
    mean = share.mean(1)
    centred, deviation = share - mean[:, None], reward - reward.mean()
    spread = np.maximum((centred**2).sum(1), 1e-30)
    gain = centred @ deviation / spread
    error = ((deviation - gain[:, None] * centred) ** 2).sum(1)
    start = reward.mean() - gain * mean
    return _Grid(exponent, middle, start, start + gain, error, 1 / len(reward) + (1 - mean) ** 2 / spread)


def _variance(residuals: np.ndarray, free: int, floor: float) -> float:
    """Of the noise, raised by (1 + r) / (1 - r) where neighbours correlate, since they then say less."""
    total = max(residuals @ residuals, free * floor**2)
    alike = np.clip(residuals[1:] @ residuals[:-1] / total, 0, 0.95)
    return float(total / free * (1 + alike) / (1 - alike))


def _check_for_collapse(reward: np.ndarray) -> None:
    """A fall of a third of the range and five standard errors, between means of stretches or to the last point."""
    noise = 1.4826 * np.median(np.abs(np.diff(reward, 2))) / np.sqrt(6)  # second differences cancel the trend
    if noise < 1e-9 * np.ptp(reward):  # a count that seldom changes: it is no surer than its smallest step
        noise = max(np.diff(reward, 2).std() / np.sqrt(6), np.diff(np.unique(reward)).min() / np.sqrt(12))
    blocks = [*np.array_split(reward, min(_BLOCKS, len(reward))), reward[-1:]]
    levels, variances = np.array([(block.mean(), noise**2 / len(block)) for block in blocks]).T
    falls = np.triu(levels[:, None] - levels)
    falls *= falls > np.maximum(5 * np.sqrt(variances[:, None] + variances), np.ptp(levels) / 3)
    if falls.any():
        high, low = levels[list(np.unravel_index(falls.argmax(), falls.shape))]
        raise Unsupported(f"A collapse: the reward fell from {high:.3g} to {low:.3g}, and the sigmoid can only rise.")


def _estimate(value: float, plausible: np.ndarray) -> Estimate:
    return Estimate(float(value), float(plausible.min()), float(plausible.max()))


def _are(count: int) -> str:
    return "is 1" if count == 1 else f"are {count}"


MOST_POINTS = 1000  # of a curve
PHASES = ("generate", "score", "update")


class Metrics:
    """`columns` has, for each name, the lines that hold it and its values there. A null is NaN."""

    def __init__(self, log: IO[bytes]) -> None:
        steps, self.damaged = list[int](), 0
        self.edits: list[tuple[int, str]] = []  # each step that was the first with edited code, and whose code
        columns = defaultdict[str, tuple[array, array]](lambda: (array("q"), array("d")))
        for line in log:
            found = record(line)
            if found is None or (steps and found["step"] <= steps[-1]):
                self.damaged += line.endswith(b"\n") and bool(line.strip())  # without its end, it is being written
                continue
            steps.append(found.pop("step"))
            if isinstance(found.get("edited"), list):
                self.edits.append((steps[-1], shown(" and ".join(map(str, found["edited"])), 200)))
            for name, value in found.items():
                if value is None or isinstance(value, int | float):
                    lines, values = columns[name]
                    lines.append(len(steps) - 1)
                    values.append(value if value is not None and abs(value) < 1e100 else math.nan)
        self.steps = np.array(steps, np.int64)
        self.columns = {name: (np.array(lines), np.array(values)) for name, (lines, values) in columns.items()}
        self.seconds = self._spent("time/step")
        self.compute = self._spent("time/compute" if "time/compute" in columns else "time/step")

    def curves(self) -> dict[str, Any]:
        """Metrics that are logged on the same lines share an entry of `axes`."""
        axes: dict[bytes, tuple[int, dict[str, Any]]] = {}
        curves, clock = [], self.seconds.cumsum()
        for name, (lines, values) in self.columns.items():
            if name.endswith(ENDS) and name.rpartition(":")[0] in self.columns:
                continue
            starts = np.arange(0, len(lines), math.ceil(len(lines) / MOST_POINTS))
            if (key := lines.tobytes()) not in axes:
                first, last = lines[starts], lines[np.r_[starts[1:], len(lines)] - 1]
                axis = {"step": self.steps[last].tolist(), "time": _numbers(clock[last])}
                axes[key] = len(axes), axis | ({"from": self.steps[first].tolist()} if starts.size < lines.size else {})
            curve = {"name": shown(name, 200), "axis": axes[key][0], "y": _numbers(_means(values, starts))}
            if len(starts) < len(lines):
                curve["min"], curve["max"] = (_numbers(pick.reduceat(values, starts)) for pick in (np.fmin, np.fmax))
            if all(name + end in self.columns for end in ENDS):
                curve["low"], curve["high"] = (_numbers(_means(self._all(name + end)[lines], starts)) for end in ENDS)
            curves.append(curve | {"nulls": np.flatnonzero(np.add.reduceat(np.isnan(values), starts)).tolist()})
        return {"curves": curves, "axes": [axis for _, axis in axes.values()]}

    def times(self) -> dict[str, Any] | None:
        """Seconds in all, by phase. With a lag the phases overlap, and add up to more than the steps."""
        if not (timed := self.seconds[self.seconds > 0]).size:
            return None
        phases = {phase: float(self._spent(f"time/{phase}").sum()) for phase in PHASES}
        total, summed = float(timed.sum()), sum(phases.values())
        return {
            "phases": phases | {"other": max(total - summed, 0.0)},
            "overlap": summed > 1.01 * total,
            "total": total,
            "steps": len(timed),
            "first": float(timed[0]),
            "median": float(np.median(timed)),
        }

    def scaling(self) -> dict[str, Any]:
        """The fit of held-out reward or, with too little of that, of training reward; or why there is none."""
        spent = self.compute.cumsum()
        series = {}
        for name, compute in (("eval/reward", spent), ("reward", spent - self.compute)):  # sampled before its update
            if (known := ~np.isnan(values := self._all(name))).any():
                series[name] = compute[known], values[known]
        if not series:
            return {"refusal": "It has logged no reward."}
        enough = (name for name, (_, values) in series.items() if len(values) >= FEWEST_POINTS)
        name = next(enough, max(series, key=lambda name: len(series[name][1])))
        compute, reward = map(pooled, series[name])
        result = {"series": name, "count": len(series[name][1]), "x": _numbers(compute), "y": _numbers(reward)}
        try:
            return result | {"fit": fit(compute, reward)._asdict()}
        except Unsupported as refusal:
            return result | {"refusal": str(refusal)}

    def _all(self, name: str) -> np.ndarray:
        """On every line."""
        values = np.full(len(self.steps), np.nan)
        if name in self.columns:
            values[self.columns[name][0]] = self.columns[name][1]
        return values

    def _spent(self, name: str) -> np.ndarray:
        return np.fmax(self._all(name), 0)


def _means(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.add.reduceat(np.nan_to_num(values), starts) / np.add.reduceat(~np.isnan(values), starts)


def _numbers(values: np.ndarray) -> list[float | None]:
    return [number(value) for value in values.tolist()]
