"""The columns of other trainers' files, under the names that we read. A row keeps its own columns too.

A row's columns, under the names that the rest reads: renamed, mapped by the user's function, and in one case.
"""

import dataclasses
import functools
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from jaxrl_llm.data.cells import is_blank, parsed
from jaxrl_llm.data.conversations import as_content
from jaxrl_llm.data.limits import check_row
from jaxrl_llm.data.readers import Located, Row, folded
from jaxrl_llm.errors import ConfigError, suggest, summary

_PROMPT_COLUMNS = {"prompt", "instruction", "input", "messages", "conversations", "conversation", "text"}


def with_usual_columns(row: Row) -> Row:
    """Return the row with any of our columns that it has in OpenAI's, ms-swift's or LLaMA-Factory's spelling."""
    row = row | _openai(row)
    row = row | _swift(row)
    if "kto_tag" in row and "label" not in row:  # LLaMA-Factory
        row["label"] = row["kto_tag"]
    return row


def _openai(row: Row) -> Row:
    """Return the columns of a preference file, and the tools of a file from before they were called so."""
    found: Row = {}
    if row.get("functions") and "messages" in row and not row.get("tools"):
        found["tools"] = row["functions"]
    request = row.get("input")
    if isinstance(request, Mapping) and "messages" in request and "preferred_output" in row:
        found |= {"prompt": request["messages"], "tools": request.get("tools")}
        found |= {"chosen": row["preferred_output"], "rejected": row.get("non_preferred_output")}
    return found


def _swift(row: Row) -> Row:
    """Return the columns of its query and response, its exchanges, its plain text and its pairs."""
    found: Row = {}
    if "query" in row and "response" in row and not row.keys() & _PROMPT_COLUMNS:
        found["instruction"] = row["query"]
    exchanges = row.get("conversation")
    if _is_list_with(exchanges, "human") and "messages" not in row:
        found["messages"] = [
            {"role": role, "content": exchange[key]}
            for exchange in exchanges  # type: ignore[union-attr]
            for key, role in (("human", "user"), ("assistant", "assistant"))
            if key in exchange
        ]
    messages = row.get("messages")
    if isinstance(messages, list) and len(messages) == 1 and _is_list_with(messages, "role", "assistant"):
        return {"text": messages[0].get("content"), "messages": None}
    if row.get("chosen") is None and not all(is_blank(row.get(f"rejected_{n}")) for n in ("response", "messages")):
        found |= _swift_pair(row | found)
    return found


def _swift_pair(row: Row) -> Row:
    """Return `chosen` and `rejected`, where the row's own response is the chosen one."""
    if is_blank(row.get("messages")):
        return {"chosen": row.get("response"), "rejected": row.get("rejected_response")}
    if not is_blank(row.get("rejected_messages")):
        return {"chosen": row["messages"], "rejected": row["rejected_messages"]}
    messages = parsed(row["messages"])
    if not _is_list_with(messages, "role"):
        return {}
    asked = max((turn for turn, message in enumerate(messages) if message["role"] == "user"), default=0) + 1
    rejected = as_content(row["rejected_response"], "rejected_response")
    turns = [{"role": "assistant", "content": rejected}] if isinstance(rejected, str) else rejected
    return {"chosen": messages, "rejected": [*messages[:asked], *turns]}


def _is_list_with(value: Any, key: str, wanted: str | None = None) -> bool:
    """Return whether it is a list of mappings that all have `key`, with the `wanted` value if one is given."""
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(item, Mapping) and key in item and wanted in (None, item[key]) for item in value)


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
