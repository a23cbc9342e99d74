"""This module normalises a row's column names, between reading the row and finding its prompt and responses.

It applies `data.rename` and `data.map`, corrects the case of known names, and translates the layouts of OpenAI,
ms-swift and LLaMA-Factory. Translation adds columns, so rewards can still read the original ones.
"""

import dataclasses
import functools
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping

from jaxrl_llm.data.cells import is_blank, parsed
from jaxrl_llm.data.conversations import as_content
from jaxrl_llm.data.dropped_rows import DropReason, RowTally
from jaxrl_llm.data.limits import check_row
from jaxrl_llm.data.readers import Located, Row, normalised_name
from jaxrl_llm.errors import ConfigError, suggest, summary

_PROMPT_COLUMNS = {"prompt", "instruction", "input", "messages", "conversations", "conversation", "text"}
_LEFT_OUT = DropReason("being left out by data.map")


def with_usual_columns(row: Row) -> Row:
    """Return the row with standard columns added for those in OpenAI's, ms-swift's or LLaMA-Factory's layout."""
    row = row | _openai_columns(row)
    row = row | _swift_columns(row)
    if "kto_tag" in row and "label" not in row:  # This is LLaMA-Factory's name for the label.
        row["label"] = row["kto_tag"]
    return row


def _openai_columns(row: Row) -> Row:
    """Return standard columns for OpenAI's preference format, and for `functions`, its older name for `tools`."""
    columns: Row = {}
    if row.get("functions") and "messages" in row and not row.get("tools"):
        columns["tools"] = row["functions"]
    request = row.get("input")
    if isinstance(request, Mapping) and "messages" in request and "preferred_output" in row:
        columns |= {"prompt": request["messages"], "tools": request.get("tools")}
        columns |= {"chosen": row["preferred_output"], "rejected": row.get("non_preferred_output")}
    return columns


def _swift_columns(row: Row) -> Row:
    """Return standard columns for ms-swift's four layouts: query and response, exchanges, plain text and pairs."""
    columns: Row = {}
    if "query" in row and "response" in row and not row.keys() & _PROMPT_COLUMNS:
        columns["instruction"] = row["query"]
    exchanges = row.get("conversation")
    if _is_list_with(exchanges, "human") and "messages" not in row:
        columns["messages"] = [
            {"role": role, "content": exchange[key]}
            for exchange in exchanges  # type: ignore[union-attr]
            for key, role in (("human", "user"), ("assistant", "assistant"))
            if key in exchange
        ]
    messages = row.get("messages")
    if isinstance(messages, list) and len(messages) == 1 and _is_list_with(messages, "role", "assistant"):
        return {"text": messages[0].get("content"), "messages": None}
    has_rejected = not is_blank(row.get("rejected_response")) or not is_blank(row.get("rejected_messages"))
    if has_rejected and row.get("chosen") is None:
        columns |= _swift_pair(row | columns)
    return columns


def _swift_pair(row: Row) -> Row:
    """Return `chosen` and `rejected`, where the row's own response is the chosen one."""
    if is_blank(row.get("messages")):
        return {"chosen": row.get("response"), "rejected": row.get("rejected_response")}
    if not is_blank(row.get("rejected_messages")):
        return {"chosen": row["messages"], "rejected": row["rejected_messages"]}
    messages = parsed(row["messages"])
    if not _is_list_with(messages, "role"):
        return {}
    prompt_turns = max((turn for turn, message in enumerate(messages) if message["role"] == "user"), default=0) + 1
    rejected = as_content(row["rejected_response"], "rejected_response")
    turns = [{"role": "assistant", "content": rejected}] if isinstance(rejected, str) else rejected
    return {"chosen": messages, "rejected": [*messages[:prompt_turns], *turns]}


def _is_list_with(value: object, key: str, wanted: str | None = None) -> bool:
    """Return whether `value` is a list of mappings that all have `key`, with the `wanted` value if one is given."""
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(item, Mapping) and key in item and wanted in (None, item[key]) for item in value)


@dataclasses.dataclass(frozen=True)
class Columns:
    """The transformations that give each row its final columns.

    Attributes:
        known: The standard column names. A column that differs from one of them only in case or spacing takes that
            name. If several match, the earliest wins.
        rename: The setting `data.rename`, from old names to new names.
        function: The setting `data.map`.
        finish: A last change to each row, for a run whose rows need no prompt.
    """

    known: tuple[str, ...]
    rename: Mapping[str, str]
    function: Callable[[Row], object] | None = None
    finish: Callable[[Row], Row] | None = None

    def __call__(self, rows: Located, left_out: RowTally) -> Located:
        """Yield each row with its location, after renaming, mapping and translating its columns.

        The rows that `data.map` drops are counted in `left_out`.
        """
        for number, (where, row) in enumerate(rows):
            if not isinstance(row, Mapping):
                raise ConfigError(
                    f"{where} is {reprlib.repr(row)}. Each row must be an object, such as {{'prompt': ...}}."
                )
            if self.rename:
                row = self._renamed(row, where, first=number == 0)
            mapped_rows = list(_mapped(self.function, row, where)) if self.function else [row]
            if not mapped_rows:
                left_out.rows += 1
                left_out.drop(_LEFT_OUT, where)
            for mapped in mapped_rows:
                respelled = _with_known_spellings(mapped, self.known, where)
                try:
                    translated = with_usual_columns(respelled)
                except ConfigError as error:
                    raise ConfigError(f"{where} {error}") from None
                yield where, self.finish(translated) if self.finish else translated

    def _renamed(self, row: Mapping[str, object], where: str, first: bool) -> Row:
        """Return the row after `data.rename`. Only the `first` row must have every column that is renamed."""
        row = _with_known_spellings(row, tuple(self.rename), where)
        for old, new in self.rename.items():
            if first and old not in row:
                raise ConfigError(f"{where} has no column {old!r}, which data.rename names. {suggest(old, row)}")
            if old in row and new in row and new not in self.rename:
                raise ConfigError(
                    f"data.rename turns {old!r} into {new!r}, which {where} has already. Rename the existing "
                    f"column {new!r} too."
                )
        return {self.rename.get(name, name): value for name, value in row.items()}


def _mapped(function: Callable[[Row], object], row: Mapping[str, object], where: str) -> Iterator[Row]:
    """Yield the rows that `data.map` makes from one row.

    A returned dict is merged into the row, as in `datasets`. None drops the row, and several dicts make several rows.
    """
    try:
        result = function(dict(row))
        if isinstance(result, Iterable) and not isinstance(result, Mapping | str):
            updates = list(result)
        else:
            updates = [] if result is None else [result]
    except Exception as error:  # The user's function may raise anything.
        raise ConfigError(f"data.map raised {summary(error)} on {where}. Fix the function or that row.") from error
    for update in updates:
        if not isinstance(update, Mapping):
            raise ConfigError(
                f"data.map returned {reprlib.repr(update)} for {where}. Return a dict, several dicts, or None."
            )
        check_row(update, f"What data.map returned for {where}")
        yield {**row, **update}


def _with_known_spellings(row: Mapping[str, object], known: tuple[str, ...], where: str) -> Row:
    """Return the row with each column renamed to the `known` name that it matches, ignoring case and spacing."""
    names = _spellings(tuple(row), known)
    if len(set(names)) < len(names):
        repeated = next(name for name in names if names.count(name) > 1)
        raise ConfigError(
            f"{where} has two columns that could be {repeated!r}. Use data.rename to give one of them that exact name."
        )
    return dict(zip(names, row.values(), strict=True))


@functools.lru_cache(maxsize=256)
def _spellings(names: tuple[str, ...], known: tuple[str, ...]) -> tuple[str, ...]:
    """Return the new name of each column. The result is cached, because most rows have the same columns."""
    absent = {normalised_name(name): name for name in reversed(known) if name not in names}
    return tuple(str(name) if name in known else absent.get(normalised_name(str(name)), str(name)) for name in names)
