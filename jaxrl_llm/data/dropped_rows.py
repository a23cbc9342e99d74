"""This module counts the rows of a source that are dropped or split, and reports them."""

import dataclasses
import logging
from typing import NamedTuple

from jaxrl_llm.errors import ConfigError


class DropReason(NamedTuple):
    """Why a row is dropped, and what the user can change to keep it."""

    phrase: str  # It completes "Dropped 3 rows for ...", so it starts with "being" or "having".
    advice: str = ""


class _Dropped(NamedTuple):
    """The rows that were dropped for one reason."""

    rows: int
    first: str  # The location of the first of them.


@dataclasses.dataclass
class RowTally:
    """What has become of the rows of one source.

    Attributes:
        rows: The number of rows, including the dropped ones.
        split: The number of long texts that were split into several examples.
        dropped: The dropped rows, by reason.
    """

    rows: int = 0
    split: int = 0
    dropped: dict[DropReason, _Dropped] = dataclasses.field(default_factory=dict)

    def drop(self, reason: DropReason, where: str, rows: int = 1) -> None:
        """Count so many dropped rows, the first of which is at `where`."""
        before = self.dropped.get(reason, _Dropped(0, where))
        self.dropped[reason] = before._replace(rows=before.rows + rows)

    def add(self, later: "RowTally") -> None:
        """Add the counts of some later rows of the same source."""
        self.rows += later.rows
        self.split += later.split
        for reason, dropped in later.dropped.items():
            self.drop(reason, dropped.first, dropped.rows)

    def warn(self, key: str, unit: str, limit: int) -> None:
        """Warn of the dropped rows, and of the texts that were split at `limit` tokens. `key` names the source."""
        log = logging.getLogger(__name__)
        for (phrase, advice), dropped in self.dropped.items():
            count = f"Dropped {dropped.rows} of the {self.rows} {unit}s of {key}"
            log.warning("%s", f"{count} for {phrase}; the first is {dropped.first}. {advice}".strip())
        if self.split:
            message = "%d of the %d texts of %s are over %d tokens, and were split."
            log.warning(message, self.split, self.rows, key, limit)

    def no_examples_error(self, key: str, unit: str) -> ConfigError:
        """Return the error for a source that is empty, or whose rows were all dropped."""
        if not self.dropped:
            return ConfigError(f"{key} has no rows. Give a source with at least one row.")
        reasons = " or ".join(reason.phrase.replace("being", "is").replace("having", "has") for reason in self.dropped)
        advice = " ".join(reason.advice for reason in self.dropped if reason.advice)
        return ConfigError(f"Every {unit} of {key} {reasons}. {advice}".strip())
