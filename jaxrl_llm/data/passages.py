"""A text with the spans of it that are trained on, and its tokens."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxrl_llm.data.chat import Renderer
from jaxrl_llm.data.conversations import Message
from jaxrl_llm.data.limits import TURNS
from jaxrl_llm.data.pieces import Encodings, Piece, cut_into_pieces
from jaxrl_llm.data.records import Record
from jaxrl_llm.data.turns import Conversation
from jaxrl_llm.errors import ConfigError


class Passage(NamedTuple):
    """One text to tokenise.

    Attributes:
        text: It may hold `markers.BREAK`.
        spans: Of characters: the response's, each of its turns', or each of its steps'.
        plain: Whether no template wrote it.
        apart: Whether no token may cross the edge of a span, as none can in generation. Otherwise a token that crosses
            the start of a span belongs to it.
        branches: The response's later turns, each behind its own prompt.
        offset: Of a branch: how many characters of the whole text before it precede its own `text`.
    """

    text: str
    spans: Sequence[tuple[int, int]]
    plain: bool
    apart: bool = False
    branches: tuple["Passage", ...] = ()
    offset: int = 0


class Tokenised(NamedTuple):
    ids: np.ndarray
    spans: list[tuple[int, int]]  # of tokens
    branches: tuple["Tokenised", ...] = ()
    offset: int = 0  # of a branch: the tokens of the whole sequence before it that precede its own


def prompt_passage(render: Renderer, record: Record) -> Passage:
    if record.prompt is None or record.plain or render.is_plain(record.prompt):
        return Passage(str(record.prompt or ""), (), True)
    conversation = conversation_of(render, record, [])
    text = render.text(conversation.messages, arguments=record.template_args)
    conversation.check_shown(len(conversation.messages), opening=conversation.messages[-1]["role"] != "assistant")
    return Passage(text, (), False)


def step_passage(render: Renderer, record: Record, steps: Sequence[str], separator: str) -> Passage:
    """Return a prompt and steps. Each step is followed by `separator`, and the last by nothing more."""
    start, written = prompt_passage(render, record), [step + separator for step in steps]
    ends = itertools.accumulate(map(len, written), initial=len(start.text))
    return Passage(start.text + "".join(written), list(itertools.pairwise(ends)), start.plain)


def conversation_of(render: Renderer, record: Record, reply: list[Message]) -> Conversation:
    """Return a row's prompt with the turns of a `reply` after it."""
    prompt = record.prompt or ""
    before = render.messages(prompt, record.system)
    if reply and len(before) + len(reply) > TURNS:  # Each turn's prompt is rendered on its own.
        raise ConfigError(f"has over {TURNS:,} turns. Split it, or leave it out.")
    added = len(before) - (1 if isinstance(prompt, str) else len(prompt))
    return Conversation(render, render.escaped([*before, *reply]), record.template_args, added)


def prompt_ids(render: Renderer, record: Record) -> np.ndarray:
    return next(tokenise(render, [prompt_passage(render, record)])).ids


def tokenise(render: Renderer, passages: Sequence[Passage]) -> Iterator[Tokenised]:
    """Yield the ids of each passage and of its branches."""
    texts = [text for passage in passages for text in (passage, *passage.branches)]
    pieces = [cut_into_pieces(render.tokenizer, each.text, each.spans if each.apart else ()) for each in texts]
    encodings = Encodings(render.tokenizer, itertools.chain(*pieces))
    remaining = iter(pieces)
    for passage in passages:
        yield _tokenised(render, encodings, [passage, *passage.branches], remaining)


def _tokenised(
    render: Renderer, encodings: Encodings, texts: list[Passage], pieces: Iterator[list[Piece]]
) -> Tokenised:
    """Return a passage and its branches, given `pieces` that go on with theirs."""
    offsets = sorted({text.offset for text in texts})
    tokens_at = {0: 0}  # For each offset, in the newest text that reaches it.
    results = []
    for text in texts:
        reached = offsets[bisect.bisect(offsets, text.offset) : bisect.bisect(offsets, text.offset + len(text.text))]
        places = {*itertools.chain(*text.spans), *(offset - text.offset for offset in reached)}
        ids, tokens_before = encodings.joined(next(pieces), sorted(places))
        bos = render.bos if text.plain and ids[:1] != render.bos else []
        spans = [(len(bos) + tokens_before[start], len(bos) + tokens_before[stop]) for start, stop in text.spans]
        shared = tokens_at[text.offset]
        tokens_at |= {offset: shared + tokens_before[offset - text.offset] for offset in reached}
        results.append(Tokenised(np.array(bos + ids, np.int32), spans, offset=shared))
    return results[0]._replace(branches=tuple(results[1:]))
