"""What a reward can report besides its scores.

`Noted` attaches a short note, such as "timeout", to each score. `RewardLog` collects the values that a reward logs
through TRL's `log_metric` and `log_extra`, or returns in dicts next to its scores.
"""

import collections
import json
import reprlib
import statistics
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from jaxrl_llm.errors import RewardError

Score = tuple[float | None, str]  # A score and its note.
Logged = dict[str, Any]  # The JSON values that a reward reported about one response, by name.

_SCORE_KEYS = ("score", "reward")  # The keys under which a dict may hold its score, in order of preference.


class Noted(list[float | None]):
    """A reward's list of scores, built from (score, note) pairs. A run counts each note that is not empty.

    A bare None means that the reward does not apply, and leaves the other rewards to score the response. None with a
    note means that the reward should have scored the response and could not. A run then gives the response that
    reward's worst score, so that breaking the reward never pays. If a service was at fault, use the note "failed" or
    "rate_limited", and the run leaves the response out.

    >>> scores = Noted([(1.0, ""), (None, "timeout")])
    >>> scores, scores.notes
    ([1.0, None], ['', 'timeout'])
    """

    def __init__(self, results: Iterable[Score] = ()) -> None:
        pairs = list(results)
        super().__init__(score for score, _ in pairs)
        self.notes = [str(note or "") for _, note in pairs]


class RewardLog:
    """The values that one call of the reward `name` reports about `count` completions."""

    def __init__(self, name: str, count: int) -> None:
        self.name = name
        self.count = count
        self.metrics: dict[str, list[float]] = collections.defaultdict(list)
        self.columns: dict[str, list[object]] = collections.defaultdict(list)

    def log_metric(self, name: str, value: float) -> None:
        """Report a number about the whole call. Several numbers under one name are averaged."""
        self.metrics[str(name)].append(float(value))

    def log_extra(self, column: str, values: Iterable[object]) -> None:
        """Report a value for each completion. Several lists under one name are concatenated."""
        self.columns[str(column)].extend(values)

    def extract_scores(self, returned: object) -> object:
        """Return the scores in a dict of lists or a list of dicts, and log the other keys.

        Anything else that a reward returned passes through unchanged.
        """
        if isinstance(returned, Mapping):
            score_key = self._score_key(returned)
            for name, value in returned.items():
                if name != score_key:
                    values = as_builtin(value)
                    self.log_extra(name, values if isinstance(values, list | tuple) else [values] * self.count)
            return returned[score_key]
        if not isinstance(returned, list | tuple) or not any(isinstance(item, Mapping) for item in returned):
            return returned
        rows = [dict(item) if isinstance(item, Mapping) else {"score": item} for item in returned]
        scores = [row.pop(self._score_key(row)) for row in rows]
        for name in dict.fromkeys(name for row in rows for name in row):
            self.log_extra(name, [row.get(name) for row in rows])
        return scores

    def by_completion(self) -> list[Logged]:
        """Return everything that was reported, as plain JSON values for each completion."""
        for name, values in self.columns.items():
            if len(values) != self.count:
                raise RewardError(
                    f"Reward {self.name} logged {len(values)} values of {name!r} for {self.count} completions. "
                    "It must log one value for each completion."
                )
        means = {name: statistics.fmean(values) for name, values in self.metrics.items()}
        rows = []
        for index in range(self.count):
            rows.append(means | {name: values[index] for name, values in self.columns.items()})
        as_json: list[Logged] = json.loads(json.dumps(rows, default=_json_fallback, skipkeys=True))
        return as_json

    def _score_key(self, returned: Mapping[str, object]) -> str:
        for key in _SCORE_KEYS:
            if key in returned:
                return key
        raise RewardError(
            f"Reward {self.name} returned {reprlib.repr(returned)}, which has no key 'score'. "
            "Put the score under the key 'score'."
        )


def numeric_means(rows: Iterable[Mapping[str, object]]) -> dict[str, float]:
    """Return the mean of the finite numbers under each name that has any. True counts as 1.

    >>> numeric_means([{"right": True, "guess": "4"}, {"right": False}, {"right": None}])
    {'right': 0.5}
    """
    numbers = collections.defaultdict(list)
    for row in rows:
        for name, value in row.items():
            if isinstance(value, int | float) and abs(value) <= sys.float_info.max:  # NaN fails the comparison too.
                numbers[name].append(value)
    return {name: statistics.fmean(values) for name, values in numbers.items()}


def as_builtin(value: object) -> object:
    """Return an array or an array's scalar as Python's own lists and numbers, and any other value unchanged."""
    return value.tolist() if hasattr(value, "tolist") else value


def _json_fallback(value: object) -> object:
    return value.tolist() if hasattr(value, "tolist") else str(value)
