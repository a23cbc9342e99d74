"""A run's metrics: read by column, thinned for drawing, summed by phase, and handed to the fit."""

import math
from array import array
from collections import defaultdict
from typing import IO, Any

import numpy as np

from jaxrl_llm.report import scaling
from jaxrl_llm.report.text import number, record, shown
from jaxrl_llm.train.folder import ENDS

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
        enough = (name for name, (_, values) in series.items() if len(values) >= scaling.FEWEST_POINTS)
        name = next(enough, max(series, key=lambda name: len(series[name][1])))
        compute, reward = map(scaling.pooled, series[name])
        result = {"series": name, "count": len(series[name][1]), "x": _numbers(compute), "y": _numbers(reward)}
        try:
            return result | {"fit": scaling.fit(compute, reward)._asdict()}
        except scaling.Unsupported as refusal:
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
