"""A run's metrics.jsonl, as the report draws it: thinned curves, held-out scores, times and a scaling fit.

The dicts that are returned go into the page as JSON, and the scripts in `assets/` read their keys.
"""

import math
from array import array
from collections import defaultdict
from typing import IO, NamedTuple

import numpy as np

from jaxrl_llm.report.run_logs import parse_line, rounded, shown
from jaxrl_llm.report.scaling_fit import FEWEST_POINTS, Unsupported, fit, pooled
from jaxrl_llm.runs.folder import INTERVAL_SUFFIXES

MOST_POINTS = 1000  # A longer curve is drawn as the means of neighbouring steps.
PHASES = ("generate", "score", "update")
_SLOW = 3  # In a log that does not count compilations, a step of this many times the median probably compiled.
_SCORES = ("eval/reward", "eval/accuracy", "eval/loss")  # A run's held-out score is the first of these that it logs.


class Column(NamedTuple):
    """One metric, on the lines of the log that have it."""

    lines: np.ndarray  # Indices into `MetricsLog.steps`.
    values: np.ndarray  # A null in the log is NaN.


class MetricsLog:
    """A run's metrics, read by column. A fork's lines up to step `forked_at` are its parent's.

    Attributes:
        steps: The step of each line.
        columns: Each metric, by its name.
        damaged: The number of lines that could not be read.
        edits: Each step that was the first to run with edited code, with the names of the edited functions.
        score_name: The metric that is the run's held-out score. It is empty if the run has no such score.
        evaluated_steps: The steps at which that score was logged.
        compiled: Whether each line's step compiled a program.
        seconds: The duration of each line's step, without compilation.
        compute: The device-seconds of each line's step, without compilation.
    """

    def __init__(self, log: IO[bytes], forked_at: int = -1) -> None:
        self.forked_at = forked_at
        self.damaged = 0
        self.edits: list[tuple[int, str]] = []
        steps: list[int] = []
        # A log may have millions of values, and typed arrays hold them in far less memory than lists would.
        columns = defaultdict[str, tuple[array, array]](lambda: (array("q"), array("d")))
        for line in log:
            metrics = parse_line(line)
            if metrics is None or (steps and metrics["step"] <= steps[-1]):
                if line.endswith(b"\n") and line.strip():  # A line without its end is still being written.
                    self.damaged += 1
                continue
            steps.append(metrics.pop("step"))
            if isinstance(metrics.get("edited"), list):
                self.edits.append((steps[-1], shown(" and ".join(map(str, metrics["edited"])), 200)))
            for name, value in metrics.items():
                if value is None or isinstance(value, int | float):
                    lines, values = columns[name]
                    lines.append(len(steps) - 1)
                    values.append(value if value is not None and abs(value) < 1e100 else math.nan)

        self.steps = np.array(steps, np.int64)
        self.columns = {name: Column(np.array(lines), np.array(values)) for name, (lines, values) in columns.items()}
        scores = [name for name in _SCORES if name in self.columns]
        # A fork may be evaluated in another way than its parent was, so the latest evaluation decides.
        self.score_name = max(scores, key=lambda name: self.columns[name].lines[-1], default="")
        self.evaluated_steps: list[int] = []
        if self.score_name:
            self.evaluated_steps = self.steps[self.columns[self.score_name].lines].tolist()
        logged_seconds = self._durations("time/step")
        self.compiled = self._steps_that_compiled(logged_seconds)
        self.seconds = _without_compilation(logged_seconds, self.compiled)
        self.compute = self._durations("time/compute" if "time/compute" in columns else "time/step")
        self.compute[self.compiled] *= self.seconds[self.compiled] / logged_seconds[self.compiled]

    def at(self, step: int, name: str) -> float:
        """Return a metric at a step that was logged, or NaN if that step's line lacks it."""
        return float(self._on_every_line(name)[self.steps.searchsorted(step)])

    def curves(self) -> dict[str, object]:
        """Return each metric's curve, and the x axes. Metrics that are logged on the same lines share an axis."""
        axis_numbers: dict[bytes, int] = {}
        axes: list[dict[str, object]] = []
        curves = []
        for name, (lines, _) in self.columns.items():
            if name.endswith(INTERVAL_SUFFIXES) and name.rpartition(":")[0] in self.columns:
                continue  # It is an end of another metric's interval, and is drawn with that metric.
            starts = np.arange(0, len(lines), math.ceil(len(lines) / MOST_POINTS))
            key = lines.tobytes()
            if key not in axis_numbers:
                axis_numbers[key] = len(axes)
                axes.append(self._axis(lines, starts))
            curves.append(self._curve(name, axis_numbers[key], starts))
        return {"curves": curves, "axes": axes}

    def scores(self) -> dict[str, object] | None:
        """Return the first, the final and the best held-out score. A fork's first is the last one before the fork."""
        name = self.score_name
        if not name:
            return None
        lines, values = self.columns[name]
        steps = self.steps[lines]
        is_own = steps > self.forked_at
        merit = np.where(is_own, -values if name == "eval/loss" else values, np.nan)

        def score(index: int) -> dict[str, object]:
            step = int(steps[index])
            low, high = (rounded(self.at(step, name + end)) for end in INTERVAL_SUFFIXES)
            return {"step": step, "value": rounded(self.at(step, name)), "low": low, "high": high}

        return {
            "metric": name,
            "first": score(max(int((~is_own).sum()) - 1, 0)),
            "final": score(-1) if is_own.any() else None,
            "best": None if np.isnan(merit).all() else score(int(np.nanargmax(merit))),
        }

    def times(self) -> dict[str, object] | None:
        """Return an ordinary step's seconds by phase, and the seconds spent compiling, over the run's own steps.

        With a lag the phases overlap, and add up to more than the step.
        """
        logged = self._durations("time/step")
        own = (logged > 0) & (self.steps > self.forked_at)
        if not own.any():
            return None
        some_are_ordinary = (own & ~self.compiled).any()
        ordinary = own & ~self.compiled if some_are_ordinary else own
        phases = {phase: self._durations(f"time/{phase}")[ordinary] for phase in PHASES}
        in_phases = np.sum(list(phases.values()), 0)
        phases["other"] = np.fmax(logged[ordinary] - in_phases, 0)
        return {
            "phases": {phase: float(np.median(seconds)) for phase, seconds in phases.items()},
            "overlap": bool(in_phases.sum() > 1.01 * logged[ordinary].sum()),
            "median": float(np.median(logged[ordinary])),
            "compilation": float((logged - self.seconds)[own].sum()) if some_are_ordinary else None,
            "compiled": int(self.compiled[own].sum()),
            "guessed": bool(np.isnan(self._on_every_line("compilations")[own]).any()),
            "total": float(logged[own].sum()),
            "steps": int(own.sum()),
        }

    def scaling(self) -> dict[str, object]:
        """Return the fit of held-out reward, or of training reward if there is too little of that, or why none fits."""
        after_step = self.compute.cumsum()
        before_step = after_step - self.compute  # Training's responses are sampled before the step's update.
        series = {}
        for name, compute in (("eval/reward", after_step), ("reward", before_step)):
            values = self._on_every_line(name)
            is_logged = ~np.isnan(values)
            if is_logged.any():
                series[name] = (compute[is_logged], values[is_logged])
        if not series:
            return {"refusal": "It has logged no reward."}

        counts = {name: len(values) for name, (_, values) in series.items()}
        long_enough = [name for name in series if counts[name] >= FEWEST_POINTS]
        name = long_enough[0] if long_enough else max(series, key=lambda name: counts[name])
        compute, reward = map(pooled, series[name])
        points: dict[str, object] = {"series": name, "count": counts[name], "x": _listed(compute), "y": _listed(reward)}
        try:
            return points | {"fit": fit(compute, reward)._asdict()}
        except Unsupported as refusal:
            return points | {"refusal": str(refusal)}

    def _steps_that_compiled(self, seconds: np.ndarray) -> np.ndarray:
        """Return a mask of the timed lines whose step compiled. A launch's first step always counts."""
        timed = np.flatnonzero(seconds > 0)
        compiled = np.zeros(len(seconds), bool)
        if timed.size:
            counts = self._on_every_line("compilations")[timed]  # They start again at each launch, so they may fall.
            is_slow = seconds[timed] > _SLOW * np.median(seconds[timed])
            compiled[timed] = np.where(np.isnan(counts), is_slow, np.diff(counts, prepend=np.nan) != 0)
            compiled[timed[0]] = True
            compiled[timed[self.steps[timed] == self.forked_at + 1]] = True
        return compiled

    def _axis(self, lines: np.ndarray, starts: np.ndarray) -> dict[str, object]:
        """Return the step and the time of each point, where a point covers the `lines` from one of `starts` on."""
        last = lines[np.r_[starts[1:], len(lines)] - 1]
        axis: dict[str, object] = {"step": self.steps[last].tolist(), "time": _listed(self.seconds.cumsum()[last])}
        if len(starts) < len(lines):
            axis["from"] = self.steps[lines[starts]].tolist()
        return axis

    def _curve(self, name: str, axis: int, starts: np.ndarray) -> dict[str, object]:
        """Return a metric's mean at each point, with its range if points are pooled, and its interval if it has one."""
        lines, values = self.columns[name]
        curve: dict[str, object] = {"name": shown(name, 200), "axis": axis, "y": _listed(_means(values, starts))}
        if len(starts) < len(lines):
            curve["min"] = _listed(np.fmin.reduceat(values, starts))
            curve["max"] = _listed(np.fmax.reduceat(values, starts))
        if all(name + end in self.columns for end in INTERVAL_SUFFIXES):
            for key, end in zip(("low", "high"), INTERVAL_SUFFIXES, strict=True):
                curve[key] = _listed(_means(self._on_every_line(name + end)[lines], starts))
        curve["nulls"] = np.flatnonzero(np.add.reduceat(np.isnan(values), starts)).tolist()
        return curve

    def _on_every_line(self, name: str) -> np.ndarray:
        """Return a metric's value on every line of the log, with NaN where the line lacks it."""
        values = np.full(len(self.steps), np.nan)
        if name in self.columns:
            values[self.columns[name].lines] = self.columns[name].values
        return values

    def _durations(self, name: str) -> np.ndarray:
        """Return a timing on every line of the log, with 0 where the line lacks it."""
        return np.fmax(self._on_every_line(name), 0)


def _without_compilation(seconds: np.ndarray, compiled: np.ndarray) -> np.ndarray:
    """Return each step's seconds, where a step that compiled takes no longer than the ordinary steps around it."""
    ordinary = np.flatnonzero((seconds > 0) & ~compiled)
    if not ordinary.size:
        return seconds
    steps = np.arange(len(seconds))
    usual_seconds = np.interp(steps, ordinary, seconds[ordinary])
    return np.minimum(seconds, usual_seconds)


def _means(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return the mean of the values from each of `starts` to the next, leaving out NaN."""
    with np.errstate(invalid="ignore"):
        return np.add.reduceat(np.nan_to_num(values), starts) / np.add.reduceat(~np.isnan(values), starts)


def _listed(values: np.ndarray) -> list[float | None]:
    return [rounded(value) for value in values.tolist()]
