"""Saying what became of a response, beside its score.

What a reward reports beside its scores: by TRL's `log_metric` and `log_extra`, or in results that are dicts.
"""

import collections
import json
import reprlib
import statistics
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from jaxrl_llm.errors import RewardError

Score = tuple[float | None, str]  # and its note


class Noted(list[float | None]):
    """A reward's scores, made of (score, note) pairs. A run counts each note that is not empty.

    A bare None means that the reward does not apply, and leaves the others to score the response. None with a note
    means that it should have and could not. A run then gives the response that reward's worst score, so that breaking
    the scorer never pays. If a service was at fault, use the note "failed" or "rate_limited": the response is left out.

    >>> scores = Noted([(1.0, ""), (None, "timeout")])
    >>> scores, scores.notes
    ([1.0, None], ['', 'timeout'])
    """

    def __init__(self, results: Iterable[Score] = ()) -> None:
        pairs = list(results)
        super().__init__(score for score, _ in pairs)
        self.notes = [str(note or "") for _, note in pairs]


_SCORE_KEYS = ("score", "reward")


class Logbook:
    """Collects what one call of the reward `name` reports about `count` completions."""

    def __init__(self, name: str, count: int) -> None:
        self.name = name
        self.count = count
        self.metrics: dict[str, list[float]] = collections.defaultdict(list)
        self.columns: dict[str, list[Any]] = collections.defaultdict(list)

    def log_metric(self, name: str, value: float) -> None:
        """Report a number about the whole call. Several under one name are averaged."""
        self.metrics[str(name)].append(float(value))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        """Report a value for each completion. Several lists under one name are joined."""
        self.columns[str(column)].extend(values)

    def scores_of(self, result: Any) -> Any:
        """Return the scores in a dict of lists or a list of dicts, and keep the other keys. Other results pass."""
        if isinstance(result, Mapping):
            key = self._score_key(result)
            for name, value in result.items():
                if name != key:
                    values = value.tolist() if hasattr(value, "tolist") else value
                    self.log_extra(name, values if isinstance(values, list | tuple) else [values] * self.count)
            return result[key]
        if not isinstance(result, list | tuple) or not any(isinstance(item, Mapping) for item in result):
            return result
        rows = [dict(item) if isinstance(item, Mapping) else {"score": item} for item in result]
        scores = [row.pop(self._score_key(row)) for row in rows]
        for name in dict.fromkeys(name for row in rows for name in row):
            self.log_extra(name, [row.get(name) for row in rows])
        return scores

    def by_completion(self) -> list[dict[str, Any]]:
        """Return everything that was reported, as plain JSON values for each completion."""
        for name, values in self.columns.items():
            if len(values) != self.count:
                raise RewardError(
                    f"Reward {self.name} logged {len(values)} values of {name!r} for {self.count} completions. "
                    "It must log one for each."
                )
        means = {name: statistics.fmean(values) for name, values in self.metrics.items()}
        rows = [means | {name: values[n] for name, values in self.columns.items()} for n in range(self.count)]
        plain: list[dict[str, Any]] = json.loads(json.dumps(rows, default=_plain, skipkeys=True))
        return plain

    def _score_key(self, result: Mapping[Any, Any]) -> str:
        for key in _SCORE_KEYS:
            if key in result:
                return key
        raise RewardError(
            f"Reward {self.name} returned {reprlib.repr(result)}, which has no key 'score'. Put the score under that."
        )


def numeric_means(rows: Iterable[Mapping[str, Any]]) -> dict[str, float]:
    """Return the mean of the finite numbers under each name that has any. True counts as 1.

    >>> numeric_means([{"right": True, "guess": "4"}, {"right": False}, {"right": None}])
    {'right': 0.5}
    """
    numbers = collections.defaultdict(list)
    for row in rows:
        for name, value in row.items():
            if isinstance(value, int | float) and abs(value) <= sys.float_info.max:  # false for NaN
                numbers[name].append(value)
    return {name: statistics.fmean(values) for name, values in numbers.items()}


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
