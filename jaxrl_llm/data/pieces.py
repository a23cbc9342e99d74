"""Tokenising a text in pieces, so that no token spans a place where generation would start or stop."""

import bisect
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from jaxrl_llm.data.markers import BREAK, anchor_of, marker_pattern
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
