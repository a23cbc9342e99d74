"""This module finds JSON inside a model's text, in time that is linear in the text's length."""

import json
from collections.abc import Iterator
from typing import Any

type JsonObject = dict[str, Any]

_DECODER = json.JSONDecoder(strict=False)
_FIRST_WINDOW = 256  # In characters.
_LONGEST_LITERAL = 16  # An error this close to a window's end may come from a literal or an escape that the end cuts.
_MAX_REREADS = 16  # Failed attempts may together read the text this many times.


def object_at(text: str, start: int) -> tuple[JsonObject | None, int]:
    """Return the JSON object that starts at `start` and its end, or None and the position that the attempt reached.

    The decoder is given windows that double in size, because each of its errors counts all the lines before it.

    >>> object_at('a {"b": 1} c', 2), object_at('a {"b": ?} c', 2)
    (({'b': 1}, 10), (None, 8))
    """
    if not text.startswith("{", start):
        return None, start
    size = _FIRST_WINDOW
    while True:
        window = text[start : start + size]
        try:
            parsed, end = _DECODER.raw_decode(window)
        except json.JSONDecodeError as error:
            reached = len(window) if error.msg.startswith("Unterminated") else error.pos
            if len(window) < size or reached < size - _LONGEST_LITERAL:
                return None, start + reached
        except (ValueError, RecursionError):  # An integer has too many digits, or the nesting is too deep.
            return None, start + len(window)
        else:
            return parsed, start + end
        size *= 2


def json_objects(text: str) -> Iterator[tuple[int, int, JsonObject | None]]:
    """Yield the start, end and value of each outermost JSON object. The value is None if a brace opens no object."""
    rereading_budget = _MAX_REREADS * len(text)
    start = text.find("{")
    while start >= 0:
        parsed, end = object_at(text, start)
        if parsed is None and rereading_budget > 0:  # A broken object may hold a whole one.
            rereading_budget -= end - start
            end = start + 1
        yield start, end, parsed
        start = text.find("{", end)
