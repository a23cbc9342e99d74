"""One value of a row, as people save it. An error's message follows the row's place in its file."""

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

UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, kana and Han, of which a character counts as a word
# Of any other script. The ranges are of combining accents and the Indic scripts, whose vowels are not \w.
SPACED_WORD = rf"(?:[^\W{UNSPACED}]|[\u0300-\u036f\u0900-\u0963\u0966-\u0dff])++"
WORD = re.compile(rf"{SPACED_WORD}|\S")  # or a punctuation mark
_LABELS = dict.fromkeys(("true", "t", "yes", "y", "good", "1", "1.0"), True)
_LABELS |= dict.fromkeys(("false", "f", "no", "n", "bad", "0", "0.0"), False)
_PLAIN = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}((\.\d{3})+,\d+|(\s\d{3})+(,\d+)?)")  # as in Germany or France


def wrong(value: Any, column: str, advice: str) -> ConfigError:
    if is_blank(value):
        return ConfigError(f"has an empty cell in column {column!r}. {advice}")
    return ConfigError(f"has {reprlib.repr(value)} in column {column!r}. {advice}")


def common_length(a: Sequence[Any], b: Sequence[Any]) -> int:
    """Return the length of what both start with."""
    return bisect.bisect(range(1, min(len(a), len(b)) + 1), False, key=lambda length: a[:length] != b[:length])


def is_blank(value: Any) -> bool:
    """Null, an empty cell, or the NaN that pandas puts in its place."""
    return value is None or (
        not value.strip() if isinstance(value, str) else isinstance(value, float) and value != value
    )


def as_text(value: Any, column: str) -> str:
    """A number or a boolean is spelled as JSON does."""
    if isinstance(value, str):
        return value
    if isinstance(value, numbers.Real) and not is_blank(value):
        return json.dumps(value) if isinstance(value, bool) else str(value)
    raise wrong(value, column, "It must be text, or a list of messages with 'role' and 'content'.")


def as_label(value: Any, column: str) -> bool:
    if (label := _LABELS.get(str(value).strip().lower())) is None:
        raise wrong(
            value, column, "A label is true, yes or 1, or false, no or 0. Other numbers go in a column 'score'."
        )
    return label


def as_number(value: Any, column: str) -> float:
    """
    >>> [as_number(text, "score") for text in ("007", "0,5", "1,000.5", "1.000,5", "\N{MINUS SIGN}1 000", "yes")]
    [7.0, 0.5, 1000.5, 1000.5, -1000.0, 1.0]
    """
    text = str(value).strip().lower().replace("\N{MINUS SIGN}", "-")
    if _GROUPED.fullmatch(text):
        text = re.sub(r"[.\s]", "", text).replace(",", ".")
    if _THOUSANDS.fullmatch(text) and _DECIMAL_COMMA.fullmatch(text):
        both = f"{text.replace(',', '')} or {text.replace(',', '.')}"
        raise wrong(value, column, f"That could be {both}. Write it so.")
    if _THOUSANDS.fullmatch(text) or _DECIMAL_COMMA.fullmatch(text):
        text = text.replace(",", "" if _THOUSANDS.fullmatch(text) else ".")
    number = float(text) if _PLAIN.fullmatch(text) else float(_LABELS.get(text, math.nan))
    if not abs(number) < 1e30:
        raise wrong(value, column, "It must be a finite number.")
    return number


def parsed(value: Any) -> Any:
    """A list that a CSV holds as text, in JSON or as Python prints it. Anything else is returned as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval)[: 1 + (len(value) <= TEXT)]:  # a syntax tree takes far more room
            with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                return parse(value.strip())
    return value.tolist() if hasattr(value, "tolist") else value


def as_list(value: Any, column: str) -> list[Any]:
    if not isinstance(items := parsed(value), list | tuple):
        raise wrong(value, column, "It must be a list.")
    return list(items)
