"""Stop tokens and stop strings, compiled to an automaton over token ids that the decode loop steps on the device.

Axes: V vocabulary.
"""

import functools
import json
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

STOPPED = -1  # This is the automaton's state once the response has ended.


@functools.lru_cache(maxsize=8)
def stop_table(
    tokenizer: "PreTrainedTokenizerBase", vocab: int, ids: tuple[int, ...], strings: tuple[str, ...]
) -> np.ndarray:
    """Return the automaton's table [states, V] of the state after each token. A response starts in state 0.

    A state stands for the longest prefix of a stop string that the text ends with. A stop string is therefore found
    however it is split into tokens, and wherever in a token it ends.
    """
    table = _string_table(_token_bytes(tokenizer, vocab), strings) if strings else np.zeros((1, vocab), np.int32)
    table[:, [i for i in ids if 0 <= i < vocab]] = STOPPED
    return table


def _string_table(pieces: list[bytes], strings: tuple[str, ...]) -> np.ndarray:
    """Return the table [states, V] for stop strings, by running a byte automaton over each token's bytes."""
    stops = tuple(string.encode() for string in strings)
    prefixes = sorted({stop[:length] for stop in stops for length in range(len(stop))})
    states = {prefix: state for state, prefix in enumerate(prefixes)}

    def state_after(text: bytes) -> int:
        if text.endswith(stops):
            return STOPPED
        return next(states[text[cut:]] for cut in range(len(text) + 1) if text[cut:] in states)

    # STOPPED indexes the last row, which keeps a stopped automaton stopped.
    rows = [[state_after(prefix + bytes([byte])) for byte in range(256)] for prefix in prefixes]
    by_byte = np.array([*rows, [STOPPED] * 256])
    table = np.tile(np.arange(len(prefixes), dtype=np.int32)[:, None], (1, len(pieces)))
    sizes = np.array([len(piece) for piece in pieces])
    flat = np.frombuffer(b"".join(pieces), np.uint8)
    offsets = sizes.cumsum() - sizes
    for depth in range(sizes.max()):
        longer = np.flatnonzero(sizes > depth)
        table[:, longer] = by_byte[table[:, longer], flat[offsets[longer] + depth]]
    return table


def _token_bytes(tokenizer: "PreTrainedTokenizerBase", vocab: int) -> list[bytes]:
    """Return the bytes that each token id adds to a text. A token may hold only part of a character."""
    names = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
    added = tokenizer.get_added_vocab()
    if "ByteLevel" in json.dumps(json.loads(tokenizer.backend_tokenizer.to_str())["decoder"]):
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        byte = {character: value for value, character in bytes_to_unicode().items()}

        def spell(name: str) -> bytes:
            return bytes(byte[character] for character in name) if set(name) <= byte.keys() else name.encode()
    else:

        def spell(name: str) -> bytes:
            if re.fullmatch("<0x[0-9A-F]{2}>", name):
                return bytes([int(name[3:5], 16)])
            # A token that is decoded alone would lose its leading space.
            return tokenizer.convert_tokens_to_string(["a", name])[1:].encode()

    def piece(name: str | None) -> bytes:
        if name is None:
            return b""
        return name.encode() if name in added else spell(name)

    pieces = [piece(name) for name in names]
    return pieces[:vocab] + [b""] * (vocab - len(pieces))


class StopFinder:
    """Finds stop strings on the host, for a completion whose strings are not in the device's table.

    `drawn` are the tokens that the completion has already.
    """

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", strings: Sequence[str], drawn: Sequence[int] = ()) -> None:
        self.tokenizer = tokenizer
        self.strings = strings
        self.reach = max(len(string.encode()) for string in strings) + 1  # A token has at least one byte.
        self.recent = list(drawn[-self.reach :])

    def __call__(self, tokens: list[int]) -> int | None:
        """Return how many of the next `tokens` it takes to complete a stop string, or None if they complete none."""
        before = self.recent
        self.recent = (before + tokens)[-self.reach :]
        if not self._has_stop(before + tokens):
            return None
        return next(count for count in range(1, len(tokens) + 1) if self._has_stop(before + tokens[:count]))

    def _has_stop(self, tokens: list[int]) -> bool:
        text = self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
        return any(string in text for string in self.strings)
