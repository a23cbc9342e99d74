"""This module drives loading: it turns all the rows of a source into examples, and reports the rows that it drops.

Rows are handled in chunks. A background thread tokenises one chunk while the main thread renders the next.
"""

import concurrent.futures
import contextlib
import gc
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jaxrl_llm.data.cells import is_blank
from jaxrl_llm.data.dropped_rows import DropReason, RowTally
from jaxrl_llm.data.encoding import Draft, Encoder, read
from jaxrl_llm.data.examples import Example
from jaxrl_llm.data.passages import Tokenised, is_surely_over, tokenise
from jaxrl_llm.data.readers import Located, Row
from jaxrl_llm.data.row_formats import Unusable
from jaxrl_llm.errors import ConfigError

_ROWS_AT_ONCE = 512


class _TokenisedRow(NamedTuple):
    """A rendered row with its location and the tokens of each of its passages."""

    where: str
    draft: Draft
    sequences: list[Tokenised]


ColumnTypes = set[tuple[str, str]]  # Each pair is a column's name, and "text" or "number".


def check_first_row(rows: Located, form: str, column: str) -> None:
    """Raise `ConfigError` if the first row is unusable with any chat template. This check needs no tokenizer.

    The error is the one that `build_examples` would raise later.
    """
    # Read a whole chunk, as `build_examples` does, because an error in the file itself is the better explanation.
    chunk = list(itertools.islice(rows, _ROWS_AT_ONCE))
    if not chunk:
        return
    where, row = chunk[0]
    errors = []
    for chat in (True, False):
        try:
            read(row, form, column, chat)
        except Unusable:
            pass
        except ConfigError as error:
            errors.append(str(located(where, error)))
    if len(errors) == 2 and errors[0] == errors[1]:
        raise ConfigError(errors[0])


@contextlib.contextmanager
def _garbage_collection_paused() -> Iterator[None]:
    """Pause the garbage collector, which would spend a quarter of the loading time rescanning finished examples."""
    running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if running:
            gc.enable()


@_garbage_collection_paused()
def build_examples(
    rows: Located, key: str, encoder: Encoder, prompt_limit: int, first: int = 0, left_out: RowTally | None = None
) -> list[Example]:
    """Return the examples of a source, numbered from `first`, and warn of the rows that were dropped.

    `key` is the setting that names the source. `left_out` counts the rows that `data.map` drops as `rows` is read.
    """
    tally = RowTally()
    examples = list(encode_rows(rows, encoder, prompt_limit, tally, first))
    tally.add(left_out or RowTally())
    if not examples:
        raise tally.no_examples_error(key, encoder.unit)
    tally.warn(key, encoder.unit, encoder.limit)
    text_columns = mixed_columns(column_types(examples))
    for example in examples:
        example.row.update(numbers_as_text(example.row, text_columns))
    return examples


def encode_rows(
    rows: Located, encoder: Encoder, prompt_limit: int, tally: RowTally, first: int = 0
) -> Iterator[Example]:
    """Yield the examples of some rows, numbered from `first`, and count in `tally` what becomes of each row.

    A row over a token limit is dropped and counted, because truncation would remove role markers or the row's end.
    """
    index = first
    for size, chunk in _tokenised_chunks(rows, encoder, prompt_limit, tally):
        tally.rows += size
        if not gc.isenabled():
            gc.collect(0)  # Free the reference cycles that the chat template or data.map has left.
        for where, draft, sequences in chunk:
            try:
                pieces = list(encoder.encode(draft, sequences))
            except Unusable as reason:
                tally.drop(DropReason(str(reason)), where)
                continue
            except ConfigError as error:
                raise ConfigError(f"{where} {error}") from None
            if len(pieces) > 1:
                tally.split += 1
            record = draft.record
            for ids, responses in pieces:
                example = Example(index, record.prompt or "", ids, record.row, where, responses, draft.margin)
                if len(ids) > prompt_limit:
                    tally.drop(_long_prompt(encoder, prompt_limit), where)
                elif example.length > encoder.limit:
                    tally.drop(_long_row(encoder), where)
                else:
                    index += 1
                    yield example


def _long_prompt(encoder: Encoder, limit: int) -> DropReason:
    subject = "being" if encoder.form == "prompts" else "having a prompt"
    advice = "Raise data.max_prompt_tokens, or lower rollout.max_new_tokens if the model's context is the limit."
    return DropReason(f"{subject} over {limit} tokens", advice)


def _long_row(encoder: Encoder) -> DropReason:
    return DropReason(f"being over {encoder.limit} tokens", "Raise data.max_tokens, if the model's context allows.")


def _far_too_long(draft: Draft, encoder: Encoder, prompt_limit: int) -> DropReason | None:
    """Return why a huge row is dropped, or None. Tokenising such a row would take hundreds of bytes a character."""
    if encoder.splits(draft):
        return None
    for passage in draft.passages:
        prompt = passage.text[: passage.spans[0][0]] if passage.spans else passage.text
        if is_surely_over(encoder.render.tokenizer, prompt, prompt_limit):
            return _long_prompt(encoder, prompt_limit)
        if encoder.form == "steps":  # Steps after the last label are cut off later, so the row may still fit.
            continue
        for branch in (passage, *passage.branches):
            if is_surely_over(encoder.render.tokenizer, branch.text, encoder.limit):
                return _long_row(encoder)
    return None


def _tokenised_chunks(
    rows: Located, encoder: Encoder, prompt_limit: int, tally: RowTally
) -> Iterator[tuple[int, list[_TokenisedRow]]]:
    """Yield the number of rows read for each chunk, and those of its rows that were not dropped.

    The tokenizer releases the GIL, so it can work on one chunk while the next chunk is rendered.
    """

    def tokenise_chunk(size: int, drafts: list[tuple[str, Draft]]) -> tuple[int, list[_TokenisedRow]]:
        sequences = tokenise(encoder.render, [passage for _, draft in drafts for passage in draft.passages])
        return size, [
            _TokenisedRow(where, draft, list(itertools.islice(sequences, len(draft.passages))))
            for where, draft in drafts
        ]

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        pending = []
        while chunk := list(itertools.islice(rows, _ROWS_AT_ONCE)):
            drafts = _drafts(chunk, encoder, prompt_limit, tally)
            pending.append(thread.submit(tokenise_chunk, len(chunk), drafts))
            if len(pending) > 1:
                yield pending.pop(0).result()
        for future in pending:
            yield future.result()


def _drafts(
    chunk: list[tuple[str, Row]], encoder: Encoder, prompt_limit: int, tally: RowTally
) -> list[tuple[str, Draft]]:
    """Return the rendered rows of a chunk with their locations, and count the rows that are left out in `tally`."""
    drafts = []
    for where, row in chunk:
        try:
            draft = encoder.draft(row)
            for passage in draft.passages:
                for branch in (passage, *passage.branches):
                    branch.text.encode()  # This finds an unpaired surrogate while the row's location is known.
        except Unusable as reason:
            tally.drop(DropReason(str(reason)), where)
            continue
        except UnicodeEncodeError as error:
            raise ConfigError(f"{where} cannot be tokenised: {error}. Remove that character.") from None
        except ConfigError as error:
            raise located(where, error) from None
        too_long = _far_too_long(draft, encoder, prompt_limit)
        if too_long:
            tally.drop(too_long, where)
        else:
            drafts.append((where, draft))
    return drafts


def located(where: str, error: ConfigError) -> ConfigError:
    """Return the error with the row's location first. A message that starts in lower case continues that sentence."""
    return ConfigError(f"{where}{' ' if str(error)[0].islower() else ' cannot be used. '}{error}")


def column_types(examples: Iterable[Example]) -> ColumnTypes:
    """Return which columns hold text, and which hold numbers, in any of the examples."""
    types = {(name, type(value)) for example in examples for name, value in example.row.items()}
    return {(name, "text" if kind is str else "number") for name, kind in types if kind in (str, int, float)}


def mixed_columns(types: ColumnTypes) -> frozenset[str]:
    """Return the columns that hold both text and numbers. They are read as text, so that a reward sees one type."""
    return frozenset(name for name, kind in types if kind == "number" and (name, "text") in types)


def numbers_as_text(row: Row, columns: frozenset[str]) -> Row:
    """Return those of the `columns` in which the row has a number, each with that number as text. NaN becomes None."""
    numbers = {name: row[name] for name in columns if type(row.get(name)) in (int, float)}
    return {name: None if is_blank(value) else str(value) for name, value in numbers.items()}
