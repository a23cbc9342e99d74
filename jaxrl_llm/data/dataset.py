"""From rows to examples, with a count of each kind of row that is left out."""

import collections
import concurrent.futures
import contextlib
import gc
import itertools
import logging
from collections.abc import Iterator

from jaxrl_llm.data.encoding import Draft, Encoder, read
from jaxrl_llm.data.examples import Example
from jaxrl_llm.data.passages import Tokenised, is_surely_over, tokenise
from jaxrl_llm.data.readers import Located
from jaxrl_llm.data.row_formats import Unusable
from jaxrl_llm.errors import ConfigError

_Dropped = dict[tuple[str, str], list[str]]  # places, by reason and advice
_Ready = tuple[str, Draft, list[Tokenised]]
_ROWS_AT_ONCE = 512
_ADVICE = {
    "prompt": "Raise data.max_prompt_tokens, or lower rollout.max_new_tokens if the model's context is the limit.",
    "row": "Raise data.max_tokens, if the model's context allows.",
}


def check_first(rows: Located, form: str, column: str) -> None:
    """Refuse the first row with no tokenizer, if `build_examples` would in the same words whatever the template."""
    first, faults = list(itertools.islice(rows, _ROWS_AT_ONCE))[:1], []  # a broken file is the better explanation
    for (where, row), chat in itertools.product(first, (True, False)):
        try:
            read(row, form, column, chat)
        except Unusable:
            pass
        except ConfigError as error:
            faults.append(str(_located(where, error)))
    if len(faults) == 2 and faults[0] == faults[1]:
        raise ConfigError(faults[0])


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """It would spend a quarter of the time going through the examples so far, again and again."""
    running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if running:
            gc.enable()


@_collector_paused()
def build_examples(rows: Located, key: str, encoder: Encoder, prompt_limit: int, first: int = 0) -> list[Example]:
    """Numbered from `first`. A row over a limit is dropped and counted: a cut would lose role markers, or the end."""
    examples: list[Example] = []
    dropped: _Dropped = collections.defaultdict(list)
    unit, total, split = "prompt" if encoder.form == "prompts" else "row", 0, 0
    for size, chunk in _tokenised(rows, encoder, prompt_limit, dropped):
        total += size
        gc.collect(0)  # the cycles that a template or data.map has left
        for where, draft, sequences in chunk:
            try:
                pieces = list(encoder.encode(draft, sequences))
            except Unusable as why:
                dropped[str(why), ""].append(where)
                continue
            except ConfigError as error:
                raise ConfigError(f"{where} {error}") from None
            split, record = split + (len(pieces) > 1), draft.record
            for ids, given in pieces:
                example = Example(
                    first + len(examples), record.prompt or "", ids, record.row, where, given, draft.margin
                )
                if len(ids) > prompt_limit:
                    dropped[_long_prompt(encoder, prompt_limit)].append(where)
                elif example.length > encoder.limit:
                    dropped[_long_row(encoder)].append(where)
                else:
                    examples.append(example)
    if not examples:
        reasons = " or ".join(reason.replace("being", "is").replace("having", "has") for reason, _ in dropped)
        every = f"Every {unit} of {key} {reasons}. {' '.join(advice for _, advice in dropped if advice)}"
        raise ConfigError(every.strip() if dropped else f"{key} has no rows.")
    log = logging.getLogger(__name__)
    for (reason, advice), places in dropped.items():
        count = f"Dropped {len(places)} of the {total} {unit}s of {key}"
        log.warning("%s", f"{count} for {reason}; the first is {places[0]}. {advice}".strip())
    if split:
        log.warning("%d of the %d texts of %s are over %d tokens, and were split.", split, total, key, encoder.limit)
    _unify_types(examples)
    return examples


def _long_prompt(encoder: Encoder, limit: int) -> tuple[str, str]:
    return f"{'being' if encoder.form == 'prompts' else 'having a prompt'} over {limit} tokens", _ADVICE["prompt"]


def _long_row(encoder: Encoder) -> tuple[str, str]:
    return f"being over {encoder.limit} tokens", _ADVICE["row"]


def _far_too_long(draft: Draft, encoder: Encoder, prompt_limit: int) -> tuple[str, str] | None:
    """Return why a huge row is dropped. Tokenising all of it would take hundreds of bytes a character."""
    if encoder.splits(draft):
        return None
    for passage in draft.passages:
        prompt = passage.text[: passage.spans[0][0]] if passage.spans else passage.text
        if is_surely_over(encoder.render.tokenizer, prompt, prompt_limit):
            return _long_prompt(encoder, prompt_limit)
        for branch in () if encoder.form == "steps" else (passage, *passage.branches):
            if is_surely_over(encoder.render.tokenizer, branch.text, encoder.limit):
                return _long_row(encoder)
    return None


def _tokenised(
    rows: Located, encoder: Encoder, prompt_limit: int, dropped: _Dropped
) -> Iterator[tuple[int, list[_Ready]]]:
    """Chunks, with how many rows each had. The tokenizer needs no GIL, so it does one while the next is rendered."""

    def finish(size: int, drafts: list[tuple[str, Draft]]) -> tuple[int, list[_Ready]]:
        sequences = tokenise(encoder.render, [passage for _, draft in drafts for passage in draft.passages])
        return size, [(where, draft, list(itertools.islice(sequences, len(draft.passages)))) for where, draft in drafts]

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        waiting = []
        while chunk := list(itertools.islice(rows, _ROWS_AT_ONCE)):
            waiting.append(thread.submit(finish, len(chunk), _drafts(chunk, encoder, prompt_limit, dropped)))
            if len(waiting) > 1:
                yield waiting.pop(0).result()
        yield from (last.result() for last in waiting)


def _drafts(
    chunk: list[tuple[str, dict]], encoder: Encoder, prompt_limit: int, dropped: _Dropped
) -> list[tuple[str, Draft]]:
    drafts = []
    for where, row in chunk:
        try:
            draft = encoder.draft(row)
            for passage in draft.passages:
                for each in (passage, *passage.branches):
                    each.text.encode()
        except Unusable as why:
            dropped[str(why), ""].append(where)
        except UnicodeEncodeError as error:  # half a surrogate pair
            raise ConfigError(f"{where} cannot be tokenised: {error}") from None
        except ConfigError as error:
            raise _located(where, error) from None
        else:
            if reason := _far_too_long(draft, encoder, prompt_limit):
                dropped[reason].append(where)
            else:
                drafts.append((where, draft))
    return drafts


def _located(where: str, error: ConfigError) -> ConfigError:
    return ConfigError(f"{where}{' ' if str(error)[0].islower() else ' cannot be used. '}{error}")


def _unify_types(examples: list[Example]) -> None:
    """Where a column has numbers in some rows and text in others, rewards get text in all."""
    kinds = {(name, type(value)) for example in examples for name, value in example.row.items()}
    for name in {name for name, kind in kinds if kind in (int, float) and (name, str) in kinds}:
        for row in (example.row for example in examples if type(example.row.get(name)) in (int, float)):
            row[name] = str(row[name]) if row[name] == row[name] else None
