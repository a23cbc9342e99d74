"""When a response ends, as an automaton over token ids that the decode loop steps on the device."""

import functools
import json
import re
from typing import Any

import numpy as np

STOPPED = -1


@functools.lru_cache(maxsize=8)
def stop_table(tokenizer: Any, vocab: int, ids: tuple[int, ...], strings: tuple[str, ...]) -> np.ndarray:
    """[states, vocab]: the state after each token, from state 0, or STOPPED.

    A state is the longest start of a stop string that the text ends with, so a string is found however it is
    split into tokens, and wherever in a token it ends.
    """
    table = _string_table(_token_bytes(tokenizer, vocab), strings) if strings else np.zeros((1, vocab), np.int32)
    table[:, [i for i in ids if 0 <= i < vocab]] = STOPPED
    return table


def _string_table(pieces: list[bytes], strings: tuple[str, ...]) -> np.ndarray:
    stops = tuple(string.encode() for string in strings)
    starts = sorted({stop[:length] for stop in stops for length in range(len(stop))})
    states = {start: state for state, start in enumerate(starts)}

    def after(text: bytes) -> int:
        if text.endswith(stops):
            return STOPPED
        return next(states[text[cut:]] for cut in range(len(text) + 1) if text[cut:] in states)

    # The last row, which STOPPED indexes, never leaves.
    by_byte = np.array([[after(start + bytes([b])) for b in range(256)] for start in starts] + [[STOPPED] * 256])
    table = np.tile(np.arange(len(starts), dtype=np.int32)[:, None], (1, len(pieces)))
    sizes = np.array([len(piece) for piece in pieces])
    flat, offsets = np.frombuffer(b"".join(pieces), np.uint8), sizes.cumsum() - sizes
    for depth in range(sizes.max()):
        longer = np.flatnonzero(sizes > depth)
        table[:, longer] = by_byte[table[:, longer], flat[offsets[longer] + depth]]
    return table


def _token_bytes(tokenizer: Any, vocab: int) -> list[bytes]:
    """What each id adds to a text. Bytes, because a token may hold part of a character."""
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
            return tokenizer.convert_tokens_to_string(["a", name])[1:].encode()  # alone it would lose its space

    pieces = [b"" if name is None else name.encode() if name in added else spell(name) for name in names]
    return pieces[:vocab] + [b""] * (vocab - len(pieces))
