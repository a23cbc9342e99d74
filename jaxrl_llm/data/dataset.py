"""This module drives loading: it turns all the rows of a source into examples, and reports the rows that it drops.

Rows are handled in chunks. A background thread tokenises one chunk while the main thread renders the next.
"""

import collections
import concurrent.futures
import contextlib
import gc
import itertools
import logging
from collections.abc import Iterator
from typing import NamedTuple

from jaxrl_llm.data.cells import is_blank
from jaxrl_llm.data.encoding import Draft, Encoder, read
from jaxrl_llm.data.examples import Example
from jaxrl_llm.data.passages import Tokenised, is_surely_over, tokenise
from jaxrl_llm.data.readers import Located, Row
from jaxrl_llm.data.row_formats import Unusable
from jaxrl_llm.errors import ConfigError

_ROWS_AT_ONCE = 512


class _DropReason(NamedTuple):
    """Why a row is dropped, and what the user can change to keep it."""

    phrase: str  # It completes "Dropped 3 rows for ...", so it starts with "being" or "having".
    advice: str = ""


class _TokenisedRow(NamedTuple):
    """A rendered row with its location and the tokens of each of its passages."""

    where: str
    draft: Draft
    sequences: list[Tokenised]


_Dropped = dict[_DropReason, list[str]]  # The values are the locations of the dropped rows.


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
            errors.append(str(_located(where, error)))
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
def build_examples(rows: Located, key: str, encoder: Encoder, prompt_limit: int, first: int = 0) -> list[Example]:
    """Return the examples of a source, numbered from `first`. `key` is the setting that names the source.

    A row over a token limit is dropped and counted, because truncation would remove role markers or the row's end.
    """
    examples: list[Example] = []
    dropped: _Dropped = collections.defaultdict(list)
    total_rows = 0
    split_rows = 0
    for size, chunk in _tokenised_chunks(rows, encoder, prompt_limit, dropped):
        total_rows += size
        gc.collect(0)  # Free the reference cycles that the chat template or data.map has left.
        for where, draft, sequences in chunk:
            try:
                pieces = list(encoder.encode(draft, sequences))
            except Unusable as reason:
                dropped[_DropReason(str(reason))].append(where)
                continue
            except ConfigError as error:
                raise ConfigError(f"{where} {error}") from None
            if len(pieces) > 1:
                split_rows += 1
            record = draft.record
            for ids, responses in pieces:
                index = first + len(examples)
                example = Example(index, record.prompt or "", ids, record.row, where, responses, draft.margin)
                if len(ids) > prompt_limit:
                    dropped[_long_prompt(encoder, prompt_limit)].append(where)
                elif example.length > encoder.limit:
                    dropped[_long_row(encoder)].append(where)
                else:
                    examples.append(example)

    unit = "prompt" if encoder.form == "prompts" else "row"
    if not examples:
        raise _no_examples_error(key, unit, dropped)
    log = logging.getLogger(__name__)
    for (phrase, advice), locations in dropped.items():
        count = f"Dropped {len(locations)} of the {total_rows} {unit}s of {key}"
        log.warning("%s", f"{count} for {phrase}; the first is {locations[0]}. {advice}".strip())
    if split_rows:
        message = "%d of the %d texts of %s are over %d tokens, and were split."
        log.warning(message, split_rows, total_rows, key, encoder.limit)
    _unify_types(examples)
    return examples


def _no_examples_error(key: str, unit: str, dropped: _Dropped) -> ConfigError:
    """Return the error for a source that is empty, or whose rows were all dropped."""
    if not dropped:
        return ConfigError(f"{key} has no rows. Give a source with at least one row.")
    reasons = " or ".join(reason.phrase.replace("being", "is").replace("having", "has") for reason in dropped)
    advice = " ".join(reason.advice for reason in dropped if reason.advice)
    return ConfigError(f"Every {unit} of {key} {reasons}. {advice}".strip())


def _long_prompt(encoder: Encoder, limit: int) -> _DropReason:
    subject = "being" if encoder.form == "prompts" else "having a prompt"
    advice = "Raise data.max_prompt_tokens, or lower rollout.max_new_tokens if the model's context is the limit."
    return _DropReason(f"{subject} over {limit} tokens", advice)


def _long_row(encoder: Encoder) -> _DropReason:
    return _DropReason(f"being over {encoder.limit} tokens", "Raise data.max_tokens, if the model's context allows.")


def _far_too_long(draft: Draft, encoder: Encoder, prompt_limit: int) -> _DropReason | None:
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
    rows: Located, encoder: Encoder, prompt_limit: int, dropped: _Dropped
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
            drafts = _drafts(chunk, encoder, prompt_limit, dropped)
            pending.append(thread.submit(tokenise_chunk, len(chunk), drafts))
            if len(pending) > 1:
                yield pending.pop(0).result()
        for future in pending:
            yield future.result()


def _drafts(
    chunk: list[tuple[str, Row]], encoder: Encoder, prompt_limit: int, dropped: _Dropped
) -> list[tuple[str, Draft]]:
    """Return the rendered rows of a chunk with their locations, and add the rows that are left out to `dropped`."""
    drafts = []
    for where, row in chunk:
        try:
            draft = encoder.draft(row)
            for passage in draft.passages:
                for branch in (passage, *passage.branches):
                    branch.text.encode()  # This finds an unpaired surrogate while the row's location is known.
        except Unusable as reason:
            dropped[_DropReason(str(reason))].append(where)
            continue
        except UnicodeEncodeError as error:
            raise ConfigError(f"{where} cannot be tokenised: {error}. Remove that character.") from None
        except ConfigError as error:
            raise _located(where, error) from None
        too_long = _far_too_long(draft, encoder, prompt_limit)
        if too_long:
            dropped[too_long].append(where)
        else:
            drafts.append((where, draft))
    return drafts


def _located(where: str, error: ConfigError) -> ConfigError:
    """Return the error with the row's location first. A message that starts in lower case continues that sentence."""
    return ConfigError(f"{where}{' ' if str(error)[0].islower() else ' cannot be used. '}{error}")


def _unify_types(examples: list[Example]) -> None:
    """Convert numbers to text in any column that holds both, so that a reward sees one type. NaN becomes None."""
    column_types = {(name, type(value)) for example in examples for name, value in example.row.items()}
    mixed = {name for name, kind in column_types if kind in (int, float) and (name, str) in column_types}
    for name in mixed:
        for example in examples:
            value = example.row.get(name)
            if type(value) in (int, float):
                example.row[name] = None if is_blank(value) else str(value)
