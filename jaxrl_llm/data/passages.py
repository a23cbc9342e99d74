"""This module tokenises rendered text, and converts spans of characters to spans of tokens.

A `Passage` is a text with the spans that are trained on. It is tokenised in pieces, so that no token crosses a point
where generation would start or stop. In shapes, `T` is the number of tokens.
"""

import bisect
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxrl_llm.data.assistant_turns import Conversation
from jaxrl_llm.data.chat_templates import Renderer, continuation_anchor, encode_after, marker_pattern
from jaxrl_llm.data.conversations import BREAK, Message
from jaxrl_llm.data.image_tokens import id_array, marked_ids
from jaxrl_llm.data.limits import TURNS
from jaxrl_llm.data.readers import Tokenizer
from jaxrl_llm.data.row_formats import Record
from jaxrl_llm.errors import ConfigError

_MARKER_SEARCH_CHARS = 64  # A piece's context starts at a special token if there is one within this distance.
_CONTEXT_CHARS = 8  # Otherwise the context has this many characters.
_CHUNK_CHARS = 50_000  # `is_surely_over` tokenises this many characters at a time.
_CHUNK_SLACK = 16  # Cutting a chunk out of its text may add up to this many tokens.


class Piece(NamedTuple):
    """A part of a passage that is tokenised separately from the text before it."""

    start: int  # This is the index of the piece's first character in its passage.
    text: str
    context: str  # The piece is tokenised after this text, so that its first word gets the usual tokens.


class Encodings:
    """A cache of tokenised texts. The expected `pieces` are tokenised in one batch, which runs on all the cores."""

    def __init__(self, tokenizer: Tokenizer, pieces: Iterable[Piece]) -> None:
        self.tokenizer = tokenizer
        self.ids: dict[str, list[int]] = {"": []}
        self.offsets: dict[str, Any] = {}
        self._add(text for piece in pieces for text in (piece.context, piece.context + piece.text))

    def joined(self, pieces: list[Piece], positions: list[int]) -> tuple[list[int], dict[int, int]]:
        """Return the ids of a text's pieces, and how many of them end at or before each of the sorted `positions`."""
        ids: list[int] = []
        tokens_before = {0: 0}
        anchor = continuation_anchor(self.tokenizer)
        for piece in pieces:
            context, piece_ids = encode_after(self._encode, (piece.context, anchor), piece.text)
            piece_ids = marked_ids(piece.text) or piece_ids
            stop = piece.start + len(piece.text)
            tokens_before[piece.start] = len(ids)
            for position in positions[
                bisect.bisect_right(positions, piece.start) : bisect.bisect_left(positions, stop)
            ]:
                inside = self._tokens_before(context + piece.text, len(context) + position - piece.start)
                tokens_before[position] = len(ids) + inside - len(self.ids[context])
            ids += piece_ids
            tokens_before[stop] = len(ids)
            tokens_before[stop + 1] = len(ids)  # A `BREAK` may follow the piece, and it adds no token.
        return ids, tokens_before

    def _add(self, texts: Iterable[str]) -> None:
        """Tokenise, in one batch, the texts that are not yet in the cache."""
        new = [text for text in dict.fromkeys(texts) if text not in self.ids]
        if new:
            encoded = self.tokenizer(new, add_special_tokens=False, return_attention_mask=False, verbose=False)
            self.ids.update(zip(new, encoded["input_ids"], strict=True))
            self.offsets.update(zip(new, encoded.encodings or (), strict=False))

    def _encode(self, text: str) -> list[int]:
        """Return a text's ids, from the cache if possible."""
        if text not in self.ids:
            self._add([text])
        return self.ids[text]

    def _tokens_before(self, text: str, character: int) -> int:
        """Return how many of a text's tokens end at or before a character."""
        if text not in self.offsets:
            raise ConfigError(
                "The tokenizer gives no offsets, so a response cannot be match. Save it as tokenizer.json."
            )
        encoding = self.offsets[text]
        return bisect.bisect(range(len(encoding)), character, key=lambda token: encoding.token_to_chars(token)[1])


def is_surely_over(tokenizer: Tokenizer, text: str, tokens: int) -> bool:
    """Return True if a long text certainly has more than `tokens` tokens, without tokenising all of the text."""
    counted = 0
    for start in range(0, len(text) - _CHUNK_CHARS, _CHUNK_CHARS):
        chunk = text[start : start + _CHUNK_CHARS].replace(BREAK, " ")
        counted += len(tokenizer.encode(chunk, add_special_tokens=False, verbose=False)) - _CHUNK_SLACK
        if counted > tokens:
            return True
    return False


def cut_into_pieces(tokenizer: Tokenizer, text: str, spans: Sequence[tuple[int, int]]) -> list[Piece]:
    """Return the text cut at each `BREAK`, and at both ends of each span."""
    breaks = {match.end() for match in re.finditer(BREAK, text)}
    pieces = []
    for start, stop in itertools.pairwise(sorted({0, *breaks, *itertools.chain(*spans), len(text)})):
        context = continuation_anchor(tokenizer) if start in breaks else _context(tokenizer, text, start)
        pieces.append(Piece(start, text[start:stop].removesuffix(BREAK), context))
    return pieces


def _context(tokenizer: Tokenizer, text: str, start: int) -> str:
    """Return the text just before `start`, from its last special token if one is near.

    Most rows have the same text there, so the context is usually in the cache.
    """
    near = text[max(start - _MARKER_SEARCH_CHARS, 0) : start].rpartition(BREAK)[2]
    markers = [match.start() for match in marker_pattern(tokenizer).finditer(near)]
    return near[markers[-1] :] if markers else near[-_CONTEXT_CHARS:]


class Passage(NamedTuple):
    """A text to tokenise, with the spans that are trained on.

    Attributes:
        text: The text, which may contain `BREAK`.
        spans: The character ranges of the response, of each of its turns, or of each of its steps.
        plain: Whether the text was built without a chat template.
        apart: Whether tokens are kept from crossing the edge of a span, as in generation. Otherwise a token that
            crosses the start of a span belongs to the span.
        branches: The response's later turns, each after its own prompt.
        offset: For a branch, the number of characters of the previous branch's full text that precede `text`.
    """

    text: str
    spans: Sequence[tuple[int, int]]
    plain: bool
    apart: bool = False
    branches: tuple["Passage", ...] = ()
    offset: int = 0


class Tokenised(NamedTuple):
    """A tokenised `Passage`. Its `spans` and `offset` count tokens, where those of the passage count characters."""

    ids: np.ndarray  # [T]
    spans: list[tuple[int, int]]
    branches: tuple["Tokenised", ...] = ()
    offset: int = 0


def prompt_passage(render: Renderer, record: Record) -> Passage:
    """Return a row's rendered prompt, as a passage with no trained span."""
    if record.prompt is None or record.plain or render.is_plain(record.prompt):
        return Passage(str(record.prompt or ""), (), plain=True)
    conversation = conversation_of(render, record, [])
    text = render.text(conversation.messages, arguments=record.template_args)
    conversation.check_shown(len(conversation.messages), opening=conversation.messages[-1]["role"] != "assistant")
    return Passage(text, (), plain=False)


def step_passage(render: Renderer, record: Record, steps: Sequence[str], separator: str) -> Passage:
    """Return a prompt followed by steps, with one span for each step and its trailing `separator`."""
    prompt = prompt_passage(render, record)
    written = [step + separator for step in steps]
    ends = itertools.accumulate(map(len, written), initial=len(prompt.text))
    return Passage(prompt.text + "".join(written), list(itertools.pairwise(ends)), prompt.plain)


def conversation_of(render: Renderer, record: Record, reply: list[Message]) -> Conversation:
    """Return the conversation that consists of a row's prompt followed by the turns of `reply`."""
    prompt = record.prompt or ""
    before = render.messages(prompt, record.system)
    if reply and len(before) + len(reply) > TURNS:  # Each turn's prompt is rendered on its own.
        raise ConfigError(f"has over {TURNS:,} turns. Split it, or leave it out.")
    added = len(before) - (1 if isinstance(prompt, str) else len(prompt))
    return Conversation(render, render.escaped([*before, *reply]), record.template_args, added)


def prompt_ids(render: Renderer, record: Record) -> np.ndarray:
    """Return the [T] token ids of a row's rendered prompt."""
    return next(tokenise(render, [prompt_passage(render, record)])).ids


def tokenise(render: Renderer, passages: Sequence[Passage]) -> Iterator[Tokenised]:
    """Yield the ids of text passage and of its branches."""
    texts = [text for passage in passages for text in (passage, *passage.branches)]
    pieces = [cut_into_pieces(render.tokenizer, text.text, text.spans if text.apart else ()) for text in texts]
    encodings = Encodings(render.tokenizer, itertools.chain(*pieces))
    remaining = iter(pieces)
    for passage in passages:
        yield _tokenise_branches(render, encodings, [passage, *passage.branches], remaining)


def _tokenise_branches(
    render: Renderer, encodings: Encodings, texts: list[Passage], pieces: Iterator[list[Piece]]
) -> Tokenised:
    """Return the tokens of a passage and its branches, which are `texts`, taking one item of `pieces` for each."""
    offsets = sorted({text.offset for text in texts})
    tokens_at = {0: 0}  # This maps a character offset to a token offset, in the latest text that reaches it.
    results = []
    for text in texts:
        reached = offsets[bisect.bisect(offsets, text.offset) : bisect.bisect(offsets, text.offset + len(text.text))]
        positions = {*itertools.chain(*text.spans), *(offset - text.offset for offset in reached)}
        ids, tokens_before = encodings.joined(next(pieces), sorted(positions))
        bos = render.bos if text.plain and ids[:1] != render.bos else []
        spans = [(len(bos) + tokens_before[start], len(bos) + tokens_before[stop]) for start, stop in text.spans]
        shared = tokens_at[text.offset]
        tokens_at |= {offset: shared + tokens_before[offset - text.offset] for offset in reached}
        results.append(Tokenised(id_array(bos + ids), spans, offset=shared))
    return results[0]._replace(branches=tuple(results[1:]))
