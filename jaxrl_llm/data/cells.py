"""This module converts one cell of a row to text, a label, a number or a list, accepting the usual spellings.

Error messages here start in mid-sentence ("has ... in column ..."), because the caller puts the row's location first.
"""

import ast
import bisect
import contextlib
import json
import math
import numbers
import re
import reprlib
from collections.abc import Sequence
from typing import Any

from jaxrl_llm.data.limits import TEXT
from jaxrl_llm.errors import ConfigError

# These ranges are Thai, Lao, kana and Han. They are written without spaces, so each character counts as a word.
UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
# This matches a word in any other script. The ranges add combining accents and Indic scripts, whose vowels \w misses.
SPACED_WORD = rf"(?:[^\W{UNSPACED}]|[\u0300-\u036f\u0900-\u0963\u0966-\u0dff])++"
WORD = re.compile(rf"{SPACED_WORD}|\S")  # A punctuation mark also counts as a word.

_LABELS = dict.fromkeys(("true", "t", "yes", "y", "good", "1", "1.0"), True)
_LABELS |= dict.fromkeys(("false", "f", "no", "n", "bad", "0", "0.0"), False)
_PARSE_ERRORS = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)
_PLAIN = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}((\.\d{3})+,\d+|(\s\d{3})+(,\d+)?)")  # German and French use these.


def cell_error(value: object, column: str, advice: str) -> ConfigError:
    """Return the error for a cell that cannot be used, with `advice` on what the cell should hold."""
    if is_blank(value):
        return ConfigError(f"has an empty cell in column {column!r}. {advice}")
    return ConfigError(f"has {reprlib.repr(value)} in column {column!r}. {advice}")


def common_prefix_length(a: Sequence[object], b: Sequence[object]) -> int:
    """Return the length of the longest common prefix of two sequences."""
    return bisect.bisect(range(1, min(len(a), len(b)) + 1), False, key=lambda length: a[:length] != b[:length])


def is_blank(value: object) -> bool:
    """Return whether a cell is None, whitespace, or the NaN that pandas writes for a missing value."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_text(value: object, column: str) -> str:
    """Return a cell as text. A number is converted, and a boolean becomes `true` or `false`, as in JSON."""
    if isinstance(value, str):
        return value
    if isinstance(value, numbers.Real) and not is_blank(value):
        return json.dumps(value) if isinstance(value, bool) else str(value)
    raise cell_error(value, column, "It must be text, or a list of messages with 'role' and 'content'.")


def as_label(value: object, column: str) -> bool:
    """Return a cell as a binary label."""
    label = _LABELS.get(str(value).strip().lower())
    if label is None:
        advice = "A label is true, yes or 1, or false, no or 0. Other numbers go in a column 'score'."
        raise cell_error(value, column, advice)
    return label


def as_number(value: object, column: str) -> float:
    """Return a cell as a finite number, accepting thousands separators, decimal commas and labels.

    >>> [as_number(text, "score") for text in ("007", "0,5", "1,000.5", "1.000,5", "\N{MINUS SIGN}1 000", "yes")]
    [7.0, 0.5, 1000.5, 1000.5, -1000.0, 1.0]
    """
    text = str(value).strip().lower().replace("\N{MINUS SIGN}", "-")
    if _GROUPED.fullmatch(text):
        text = re.sub(r"[.\s]", "", text).replace(",", ".")
    if _THOUSANDS.fullmatch(text) and _DECIMAL_COMMA.fullmatch(text):
        readings = f"{text.replace(',', '')} or {text.replace(',', '.')}"
        raise cell_error(value, column, f"That could be {readings}. Write the number that you mean without a comma.")
    if _THOUSANDS.fullmatch(text) or _DECIMAL_COMMA.fullmatch(text):
        text = text.replace(",", "" if _THOUSANDS.fullmatch(text) else ".")
    number = float(text) if _PLAIN.fullmatch(text) else float(_LABELS.get(text, math.nan))
    if not abs(number) < 1e30:
        raise cell_error(value, column, "It must be a finite number.")
    return number


def parsed(value: object) -> Any:
    """Return the list or dict that a cell spells in JSON or Python syntax, as a CSV cell may.

    An array becomes a list, and any other value is returned unchanged.
    """
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with contextlib.suppress(*_PARSE_ERRORS):
            return json.loads(value.strip())
        if len(value) <= TEXT:  # A Python syntax tree takes far more memory than its text.
            with contextlib.suppress(*_PARSE_ERRORS):
                return ast.literal_eval(value.strip())
    return value.tolist() if hasattr(value, "tolist") else value


def as_list(value: object, column: str) -> list[object]:
    """Return a cell as a list, parsing the cell first if it is text."""
    items = parsed(value)
    if not isinstance(items, list | tuple):
        raise cell_error(value, column, "It must be a list.")
    return list(items)
