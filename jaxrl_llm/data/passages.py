"""Tokenising a text in pieces, so that no token spans a place where generation would start or stop.

A text with the spans of it that are trained on, and its tokens.
"""

import bisect
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxrl_llm.data.assistant_turns import Conversation
from jaxrl_llm.data.chat_templates import BREAK, Renderer, anchor_of, marker_pattern
from jaxrl_llm.data.conversations import Message
from jaxrl_llm.data.limits import TURNS
from jaxrl_llm.data.row_formats import Record
from jaxrl_llm.errors import ConfigError

_LONGEST_MARKER = 64  # Characters within which a piece's context starts at a special token.
_CONTEXT = 8  # Characters of context where there is no such token.
_STRETCH = 50_000  # Characters that are tokenised at a time to find that a text is too long.
_SLACK = 16  # Tokens by which cutting out such a stretch may raise its count.


class Piece(NamedTuple):
    """Text that is tokenised apart from what precedes it."""

    start: int  # Its place in the passage.
    text: str
    context: str  # It is tokenised after this, so that its first word is spelled as it would be in the whole.


class Encodings:
    """The tokenizer's results, by text. Those that are foreseen take one call, which it spreads over the cores."""

    def __init__(self, tokenizer: Any, pieces: Iterable[Piece]) -> None:
        self.tokenizer = tokenizer
        self.ids: dict[str, list[int]] = {"": []}
        self.offsets: dict[str, Any] = {}
        self._add(text for piece in pieces for text in (piece.context, piece.context + piece.text))

    def joined(self, pieces: list[Piece], places: list[int]) -> tuple[list[int], dict[int, int]]:
        """Return the ids of a text's pieces, and how many of them end at or before each of the sorted `places`."""
        ids: list[int] = []
        tokens_before = {0: 0}
        for piece in pieces:
            context = self._context(piece)
            lead = len(self.ids[context])
            stop = piece.start + len(piece.text)
            tokens_before[piece.start] = len(ids)
            for place in places[bisect.bisect_right(places, piece.start) : bisect.bisect_left(places, stop)]:
                inside = self._tokens_before(context + piece.text, len(context) + place - piece.start)
                tokens_before[place] = len(ids) + inside - lead
            ids += self.ids[context + piece.text][lead:]
            tokens_before[stop] = tokens_before[stop + 1] = len(ids)  # The second is for a break that follows.
        return ids, tokens_before

    def _add(self, texts: Iterable[str]) -> None:
        if new := [text for text in dict.fromkeys(texts) if text not in self.ids]:
            encoded = self.tokenizer(new, add_special_tokens=False, return_attention_mask=False, verbose=False)
            self.ids.update(zip(new, encoded["input_ids"], strict=True))
            self.offsets.update(zip(new, encoded.encodings or (), strict=False))

    def _context(self, piece: Piece) -> str:
        """Return the piece's context or, if a token would span the two, one that keeps them apart."""
        for context in (piece.context, anchor_of(self.tokenizer)):
            self._add([context, context + piece.text])
            if self.ids[context + piece.text][: len(self.ids[context])] == self.ids[context]:
                return context
        self._add([piece.text])
        return ""

    def _tokens_before(self, text: str, character: int) -> int:
        """Return how many of a text's tokens end at or before a character."""
        if text not in self.offsets:
            raise ConfigError(
                "The tokenizer gives no offsets, so a response cannot be found. Save it as tokenizer.json."
            )
        encoding = self.offsets[text]
        return bisect.bisect(range(len(encoding)), character, key=lambda token: encoding.token_to_chars(token)[1])


def is_surely_over(tokenizer: Any, text: str, tokens: int) -> bool:
    """Return whether a text has more than `tokens`, if that shows without tokenising all of it."""
    counted = 0
    for start in range(0, len(text) - _STRETCH, _STRETCH):
        stretch = text[start : start + _STRETCH].replace(BREAK, " ")
        counted += len(tokenizer.encode(stretch, add_special_tokens=False, verbose=False)) - _SLACK
        if counted > tokens:
            return True
    return False


def cut_into_pieces(tokenizer: Any, text: str, spans: Sequence[tuple[int, int]]) -> list[Piece]:
    """Return the text cut at each `BREAK`, and at both ends of each span."""
    breaks = {found.end() for found in re.finditer(BREAK, text)}
    pieces = []
    for start, stop in itertools.pairwise(sorted({0, *breaks, *itertools.chain(*spans), len(text)})):
        context = anchor_of(tokenizer) if start in breaks else _context(tokenizer, text, start)
        pieces.append(Piece(start, text[start:stop].removesuffix(BREAK), context))
    return pieces


def _context(tokenizer: Any, text: str, start: int) -> str:
    """Return the end of what precedes `start`, from its last special token if that is near. Few rows differ there."""
    near = text[max(start - _LONGEST_MARKER, 0) : start].rpartition(BREAK)[2]
    markers = [found.start() for found in marker_pattern(tokenizer).finditer(near)]
    return near[markers[-1] :] if markers else near[-_CONTEXT:]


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
