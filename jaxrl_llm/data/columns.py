"""A row's columns, under the names that the rest reads: renamed, mapped by the user's function, and in one case."""

import dataclasses
import functools
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from jaxrl_llm.data.dialects import with_usual_columns
from jaxrl_llm.data.files import Located, Row, folded
from jaxrl_llm.data.limits import check_row
from jaxrl_llm.errors import ConfigError, suggest, summary


@dataclasses.dataclass(frozen=True)
class Columns:
    known: tuple[str, ...]  # names that a column takes on if it differs from one only in case; the earlier wins
    rename: Mapping[str, str]
    function: Callable[[Row], Any] | None = None

    def __call__(self, rows: Located) -> Located:
        for number, (where, row) in enumerate(rows):
            if not isinstance(row, Mapping):
                raise ConfigError(
                    f"{where} is {reprlib.repr(row)}. Each row must be an object, such as {{'prompt': ...}}."
                )
            row = self._renamed(row, where, first=number == 0) if self.rename else row
            for each in self._mapped(self.function, row, where) if self.function else (row,):
                yield where, _usual(_respelled(each, self.known, where), where)

    def _renamed(self, row: Mapping[str, Any], where: str, first: bool) -> Row:
        row = _respelled(row, tuple(self.rename), where)
        for old, new in self.rename.items():
            if first and old not in row:
                raise ConfigError(f"{where} has no column {old!r}, which data.rename names. {suggest(old, row)}")
            if old in row and new in row and new not in self.rename:
                raise ConfigError(
                    f"data.rename turns {old!r} into {new!r}, which {where} has already. Rename that too."
                )
        return {self.rename.get(name, name): value for name, value in row.items()}

    @staticmethod
    def _mapped(function: Callable[[Row], Any], row: Mapping[str, Any], where: str) -> Iterator[Row]:
        """What it returns is added to the row, as in `datasets`. None drops the row, and several make as many."""
        try:
            result = function(dict(row))
            several = isinstance(result, Iterable) and not isinstance(result, Mapping | str)
            results = list(result) if several else [] if result is None else [result]
        except Exception as error:  # the user's code
            raise ConfigError(f"data.map raised {summary(error)} on {where}. Fix either.") from error
        for each in results:
            if not isinstance(each, Mapping):
                raise ConfigError(
                    f"data.map returned {reprlib.repr(each)} for {where}. Return a dict, several, or None."
                )
            check_row(each, f"What data.map returned for {where}")
            yield {**row, **each}


def _usual(row: Row, where: str) -> Row:
    try:
        return with_usual_columns(row)
    except ConfigError as error:
        raise ConfigError(f"{where} {error}") from None


def _respelled(row: Mapping[str, Any], known: tuple[str, ...], where: str) -> Row:
    if len(set(names := _spellings(tuple(row), known))) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise ConfigError(f"{where} has two columns that could be {twice!r}. Spell one so, with data.rename.")
    return dict(zip(names, row.values(), strict=True))


@functools.lru_cache(maxsize=256)
def _spellings(names: tuple[str, ...], known: tuple[str, ...]) -> tuple[str, ...]:
    absent = {folded(name): name for name in reversed(known) if name not in names}
    return tuple(str(name) if name in known else absent.get(folded(str(name)), str(name)) for name in names)
