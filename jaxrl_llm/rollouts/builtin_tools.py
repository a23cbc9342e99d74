"""This module holds the built-in tools: a calculator, a sandboxed Python interpreter and BM25 search.

The model reads the docstrings and results of `calculator`, `python` and `search`, so rewording them changes what a run
trains on. The calculator evaluates a syntax tree in exact fractions, and bounds the size of every intermediate number.
"""

import ast
import decimal
import logging
import math
import operator
import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from typing import Any

import numpy as np

from jaxrl_llm.data.cells import SPACED_WORD, UNSPACED, is_blank
from jaxrl_llm.data.sources import read_rows
from jaxrl_llm.errors import ConfigError, suggest
from jaxrl_llm.parts import traits
from jaxrl_llm.rewards.response_text import normalize_unicode
from jaxrl_llm.rewards.sandbox.box import Limits, checked_limits, run_all
from jaxrl_llm.rewards.sandbox.inside.ending import LIMITS

_MAX_CHARACTERS = 1000
_MAX_DIGITS = 300
_TOO_LARGE = 10**_MAX_DIGITS
_SIGNS = str.maketrans({"\u00d7": "*", "\u00f7": "/", "\u2212": "-", "^": "**", "$": ""})
_NUMBER = re.compile(r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?", re.ASCII)
_THOUSANDS = re.compile(r"(?<![\d.,])\d{1,3}(?:,\d{3})+(?![\d,])")
_ALLOWED = "use numbers, brackets, + - * / // % ** and sqrt, abs, round, floor, ceil"

# This runs code as the interactive prompt does: it prints a final expression, and hides its own frame in tracebacks.
_SESSION = """
def session(source, names=globals()):
    import ast, linecache, sys, traceback
    del names["session"]
    sys.stdout.reconfigure(line_buffering=True, errors="replace")
    sys.stderr = sys.stdout
    linecache.cache["<code>"] = len(source), None, source.splitlines(True), "<code>"
    try:
        body = compile(source, "<code>", "exec", ast.PyCF_ONLY_AST).body
        last = [body.pop()] if body and isinstance(body[-1], ast.Expr) else []
        exec(compile(ast.Module(body, []), "<code>", "exec"), names)
        if last:
            exec(compile(ast.Interactive(last), "<code>", "single"), names)
    except Exception as error:
        traceback.print_exception(type(error), error, error.__traceback__.tb_next)
session({!r})
"""

_WORD = re.compile(f"{SPACED_WORD}|[{UNSPACED}]")
_MAX_QUERY_WORDS = 256
_SOURCE_KEYS = ("name", "split", "subset")
_indexes: dict[object, "_Index"] = {}  # Each index keeps its corpus alive, so the `id` in a key is never reused.
_indexes_lock = threading.Lock()


def _check_calculator(*, digits: int = 12) -> None:
    if not 1 <= digits <= _MAX_DIGITS:
        raise ConfigError(f"calculator's digits is {digits}. Set it from 1 to {_MAX_DIGITS}.")


@traits(check=_check_calculator)
def calculator(expression: str, *, digits: int = 12) -> str:
    """Compute an arithmetic expression.

    Args:
        expression: Such as (12 + 3.5) * 4
    """
    text = str(expression)
    if len(text) > _MAX_CHARACTERS:
        return f"Error: the expression is over {_MAX_CHARACTERS} characters"
    text = " ".join(text.translate(_SIGNS).split()).removesuffix("=")
    if "round" not in text:  # In a call of `round`, a comma separates the arguments.
        text = _THOUSANDS.sub(lambda match: match[0].replace(",", ""), text)
    try:
        # Python would read 0.1 as a float and refuse 07, so the nth number is parsed apart and replaced with `_[n]`.
        numbers = [_parse_number(literal) for literal in _NUMBER.findall(text)]
        indices = iter(range(len(numbers)))
        source = _NUMBER.sub(lambda _: f" _[{next(indices)}] ", text).strip()
        value = _evaluate(ast.parse(source, mode="eval").body, numbers)
    except ZeroDivisionError:
        return "Error: division by zero"
    except (OverflowError, MemoryError, RecursionError):
        return "Error: too large"
    except ArithmeticError:
        return "Error: not a real number"
    except (SyntaxError, TypeError, ValueError):
        return f"Error: {_ALLOWED}"
    return _format_number(value, digits)


def _parse_number(text: str) -> Fraction:
    if abs(int(text.lower().partition("e")[2] or 0)) > _MAX_DIGITS:
        raise OverflowError
    return _bounded(Fraction(text))


def _bounded(value: Fraction) -> Fraction:
    """Raise `OverflowError` if a value is too large, and round it to a float if its denominator is too large."""
    if abs(value) >= _TOO_LARGE:
        raise OverflowError
    return value if value.denominator < _TOO_LARGE else Fraction(float(value))


def _power(base: Fraction, exponent: Fraction) -> Fraction:
    """Return a power, which is exact if the exponent is whole and the result is not too long."""
    if exponent.denominator == 1 and abs(exponent) * math.log10(max(map(abs, base.as_integer_ratio()))) < _MAX_DIGITS:
        return base**exponent.numerator
    value = float(base) ** float(exponent)
    if isinstance(value, complex):
        raise ArithmeticError
    return Fraction(value)


def _round(value: Fraction, places: Fraction = Fraction(0)) -> Fraction:
    """Round to `places` decimal places, with halves rounded away from zero."""
    scale = _parse_number(f"1e{places}")
    return math.floor(abs(value) * scale + Fraction(1, 2)) / scale * (-1 if value < 0 else 1)


_OPERATIONS: dict[type | str, Callable[..., Fraction | int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
    "sqrt": lambda value: _power(value, Fraction(1, 2)),
    "abs": abs,
    "round": _round,
    "floor": math.floor,
    "ceil": math.ceil,
}


def _evaluate(node: ast.expr, numbers: list[Fraction]) -> Fraction:
    """Return the value of a syntax tree in which `_[n]` is `numbers[n]`. Raise `SyntaxError` for other syntax."""
    match node:
        case ast.Subscript(ast.Name("_"), ast.Constant(position)) if type(position) is int:
            return numbers[position]
        case ast.BinOp(left, sign, right):
            operation = _OPERATIONS.get(type(sign))
            operands = [left, right]
        case ast.UnaryOp(prefix, operand):
            operation = _OPERATIONS.get(type(prefix))
            operands = [operand]
        case ast.Call(ast.Name(name), operands, []):
            operation = _OPERATIONS.get(name)
        case _:
            operation = None
    if operation is None:
        raise SyntaxError
    return _bounded(Fraction(operation(*(_evaluate(operand, numbers) for operand in operands))))


def _format_number(value: Fraction, digits: int) -> str:
    """Return a number with `digits` significant figures, or with more if its whole part is longer."""
    context = decimal.Context(prec=max(digits, len(str(abs(int(value))))), rounding=decimal.ROUND_HALF_UP)
    return f"{context.divide(value.numerator, value.denominator).normalize(context):f}"


def _sandbox_limits(
    *,
    timeout: float = 4.0,
    memory: int = 1024,
    max_chars: int = 2000,
    packages: tuple[str, ...] = (),
    sandbox: str = "bubblewrap",
) -> Limits:
    """Validate the settings of the tool `python`, and return the limits of its sandbox."""
    if max_chars < 1:
        raise ConfigError(f"The python tool's max_chars is {max_chars}. Set it to 1 or more.")
    return checked_limits("the python tool", timeout, memory, packages, sandbox)


@traits(check=_sandbox_limits)
def python(
    code: str,
    *,
    timeout: float = 4.0,
    memory: int = 1024,
    max_chars: int = 2000,
    packages: tuple[str, ...] = (),
    sandbox: str = "bubblewrap",
) -> str:
    """Run a Python program, and return what it prints. Nothing is kept between calls.

    Args:
        code: The program.
    """
    limits = _sandbox_limits(timeout=timeout, memory=memory, max_chars=max_chars, packages=packages, sandbox=sandbox)
    ((ending, printed, _),) = run_all(limits, [_SESSION.format(str(code))])
    text = printed.decode(errors="replace").rstrip()
    excess = len(text) - max_chars
    if excess > 0:  # The middle is cut, because the end has the result or the error.
        text = f"{text[: max_chars // 2]}\n[{excess} characters left out]\n{text[max_chars // 2 + excess :]}"
    if ending:
        cause = f"went over its limit ({ending.name})" if ending in LIMITS else "ended with a failure"
        text = f"{text}\nError: the program {cause}".lstrip("\n")
    return text or "(no output)"


def _search_index(
    *, corpus: object = None, columns: tuple[str, ...] = ("text",), top: int = 3, max_chars: int = 600
) -> "_Index":
    """Validate the settings of the tool `search`, and return its index, which is built once per version of a file."""
    if corpus is None:
        raise ConfigError("search has no corpus. Set its corpus to a file, a hub name, a Dataset or a list of texts.")
    for name, value in (("top", top), ("max_chars", max_chars)):
        if value < 1:
            raise ConfigError(f"search's {name} is {value}. Set it to 1 or more.")
    columns = (columns,) if isinstance(columns, str) else tuple(columns)
    key = _cache_key(corpus), columns
    with _indexes_lock:
        if key not in _indexes:
            _indexes[key] = _Index(corpus, columns)
        return _indexes[key]


@traits(check=_search_index)
def search(
    query: str, *, corpus: object = None, columns: tuple[str, ...] = ("text",), top: int = 3, max_chars: int = 600
) -> str:
    """Search for passages. Each comes with a number to cite it by, such as [12].

    Args:
        query: The words to look for.
    """
    index = _search_index(corpus=corpus, columns=columns, top=top, max_chars=max_chars)
    lines = [
        f"[{position + 1}] {_truncate(index.passages[position], max_chars)}" for position in index.best(str(query), top)
    ]
    return "\n".join(lines) or "No passage has any of those words."


class _Index:
    """A BM25 index of a corpus. A passage is cited by its row number from 1, which is the same in every search."""

    def __init__(self, corpus: object, columns: tuple[str, ...]) -> None:
        import bm25s

        logging.getLogger("bm25s").setLevel(logging.WARNING)  # The library sets its own level to DEBUG.
        self.corpus = corpus
        self.passages = list(_passages(corpus, columns))
        self.vocabulary: dict[str, int] = {}
        ids = []
        for passage in self.passages:
            ids.append([self.vocabulary.setdefault(word, len(self.vocabulary)) for word in _words(passage)])
        if not self.vocabulary:
            raise ConfigError("search's corpus has no words, so nothing could be found. Give it rows of text.")
        self.scorer = bm25s.BM25(k1=1.5, b=0.75, method="lucene")
        self.scorer.index((ids, dict(self.vocabulary)), show_progress=False)

    def best(self, query: str, count: int) -> list[int]:
        """Return the indices of the best passages that share a word with the query. The earlier row wins a tie."""
        ids = [self.vocabulary[word] for word in _words(query) if word in self.vocabulary][:_MAX_QUERY_WORDS]
        if not ids:
            return []
        scores = self.scorer.get_scores_from_ids(ids)
        cutoff = np.partition(scores, -min(count, len(scores)))[-count:][0]
        matches = np.flatnonzero((scores > 0) & (scores >= cutoff))
        return matches[np.argsort(-scores[matches], kind="stable")[:count]].tolist()


def _cache_key(source: object) -> object:
    """Return a key for a corpus: a file's path and modification time, a hub name, or an object's `id`."""
    if isinstance(source, Mapping) and "name" in source:
        return tuple((key, _cache_key(value)) for key, value in source.items())
    if not isinstance(source, str | os.PathLike):
        return id(source)
    path = os.path.abspath(os.path.expanduser(source))
    return (path, os.stat(path).st_mtime_ns) if os.path.exists(path) else source


def _passages(corpus: object, columns: tuple[str, ...]) -> Iterator[str]:
    """Yield each row of a corpus as one line of text, with its `columns` joined by colons."""
    source: Mapping[str, Any] = corpus if isinstance(corpus, Mapping) and "name" in corpus else {"name": corpus}
    for key in source:
        if key not in _SOURCE_KEYS:
            raise ConfigError(f"search's corpus has no setting {key!r}. {suggest(key, _SOURCE_KEYS)}")
    rows = read_rows(source["name"], "search's corpus", columns, source.get("split", "train"), source.get("subset"))
    for where, row in rows:
        if not isinstance(row, str | Mapping):
            raise ConfigError(f"{where} is not a passage. Give text, or an object with the column text.")
        cells = [row]
        if not isinstance(row, str):
            for name in columns:
                if name not in row:
                    raise ConfigError(f"{where} has no column {name!r}. Set search's columns. {suggest(name, row)}")
            cells = [row[name] for name in columns]
        yield ": ".join(" ".join(str(cell).split()) for cell in cells if not is_blank(cell))


def _words(text: str) -> list[str]:
    return _WORD.findall(normalize_unicode(text).casefold())


def _truncate(text: str, limit: int) -> str:
    """Cut text to `limit` characters, at the end of a word if the text has spaces."""
    return text if len(text) <= limit else f"{text[: limit + 1].rpartition(' ')[0] or text[:limit]} ..."
