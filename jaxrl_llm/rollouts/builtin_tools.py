"""A calculator in exact fractions. It walks the syntax tree, and bounds every number on the way.

Python in the sandbox.

BM25 search over a user's corpus, by bm25s.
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
from jaxrl_llm.rewards.response_text import composed
from jaxrl_llm.rewards.sandbox.box import Limits, checked_limits, run_all
from jaxrl_llm.rewards.sandbox.inside.ending import LIMITS

_MOST_CHARACTERS, _MOST_DIGITS = 1000, 300
_TOO_LARGE = 10**_MOST_DIGITS
_SIGNS = str.maketrans({"\u00d7": "*", "\u00f7": "/", "\u2212": "-", "^": "**", "$": ""})
_NUMBER = re.compile(r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?", re.ASCII)
_THOUSANDS = re.compile(r"(?<![\d.,])\d{1,3}(?:,\d{3})+(?![\d,])")
_ALLOWED = "use numbers, brackets, + - * / // % ** and sqrt, abs, round, floor, ceil"


def _check_arithmetic(*, digits: int = 12) -> None:
    if not 1 <= digits <= _MOST_DIGITS:
        raise ConfigError(f"calculator's digits is {digits}. Set it from 1 to {_MOST_DIGITS}.")


@traits(check=_check_arithmetic)
def calculator(expression: str, *, digits: int = 12) -> str:
    """Compute an arithmetic expression.

    Args:
        expression: Such as (12 + 3.5) * 4
    """
    if len(text := str(expression)) > _MOST_CHARACTERS:
        return f"Error: the expression is over {_MOST_CHARACTERS} characters"
    text = " ".join(text.translate(_SIGNS).split()).removesuffix("=")
    if "round" not in text:  # whose comma parts two arguments
        text = _THOUSANDS.sub(lambda found: found[0].replace(",", ""), text)
    try:
        numbers = [_number(found) for found in _NUMBER.findall(text)]
        places = iter(range(len(numbers)))  # Python would read 0.1 as a float, and refuse 07
        value = _value(
            ast.parse(_NUMBER.sub(lambda _: f" _[{next(places)}] ", text).strip(), mode="eval").body, numbers
        )
    except ZeroDivisionError:
        return "Error: division by zero"
    except (OverflowError, MemoryError, RecursionError):
        return "Error: too large"
    except ArithmeticError:
        return "Error: not a real number"
    except (SyntaxError, TypeError, ValueError):
        return f"Error: {_ALLOWED}"
    return _written(value, digits)


def _number(text: str) -> Fraction:
    if abs(int(text.lower().partition("e")[2] or 0)) > _MOST_DIGITS:
        raise OverflowError
    return _bounded(Fraction(text))


def _bounded(value: Fraction) -> Fraction:
    if abs(value) >= _TOO_LARGE:
        raise OverflowError
    return value if value.denominator < _TOO_LARGE else Fraction(float(value))


def _power(base: Fraction, exponent: Fraction) -> Fraction:
    if exponent.denominator == 1 and abs(exponent) * math.log10(max(map(abs, base.as_integer_ratio()))) < _MOST_DIGITS:
        return base**exponent.numerator
    if isinstance(value := float(base) ** float(exponent), complex):
        raise ArithmeticError
    return Fraction(value)


def _round(value: Fraction, places: Fraction = Fraction(0)) -> Fraction:
    """Halves go away from zero, as at school."""
    scale = _number(f"1e{places}")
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


def _value(node: ast.expr, numbers: list[Fraction]) -> Fraction:
    match node:
        case ast.Subscript(ast.Name("_"), ast.Constant(place)) if type(place) is int:
            return numbers[place]
        case ast.BinOp(left, sign, right):
            operation, operands = _OPERATIONS.get(type(sign)), [left, right]
        case ast.UnaryOp(prefix, operand):
            operation, operands = _OPERATIONS.get(type(prefix)), [operand]
        case ast.Call(ast.Name(name), operands, []):
            operation = _OPERATIONS.get(name)
        case _:
            operation = None
    if operation is None:
        raise SyntaxError
    return _bounded(Fraction(operation(*(_value(each, numbers) for each in operands))))


def _written(value: Fraction, digits: int) -> str:
    """A whole number in full, and any other to `digits` significant figures, with all of its whole part."""
    context = decimal.Context(prec=max(digits, len(str(abs(int(value))))), rounding=decimal.ROUND_HALF_UP)
    return f"{context.divide(value.numerator, value.denominator).normalize(context):f}"


# As at a prompt: a closing expression is shown, and a traceback has only the code's own frames.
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


def _check_interpreter(
    *,
    timeout: float = 4.0,
    memory: int = 1024,
    max_chars: int = 2000,
    packages: tuple[str, ...] = (),
    sandbox: str = "bubblewrap",
) -> Limits:
    if max_chars < 1:
        raise ConfigError(f"The python tool's max_chars is {max_chars}. Set it to 1 or more.")
    return checked_limits("the python tool", timeout, memory, packages, sandbox)


@traits(check=_check_interpreter)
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
    limits = _check_interpreter(timeout=timeout, memory=memory, max_chars=max_chars, packages=packages, sandbox=sandbox)
    ((ending, printed, _),) = run_all(limits, [_SESSION.format(str(code))])
    text = printed.decode(errors="replace").rstrip()
    if (over := len(text) - max_chars) > 0:  # the end has the result, or the error
        text = f"{text[: max_chars // 2]}\n[{over} characters left out]\n{text[max_chars // 2 + over :]}"
    if ending:
        cause = f"went over its limit ({ending.name})" if ending in LIMITS else "ended with a failure"
        text = f"{text}\nError: the program {cause}".lstrip("\n")
    return text or "(no output)"


_WORD = re.compile(f"{SPACED_WORD}|[{UNSPACED}]")
_MOST_WORDS = 256  # of a query
_SOURCE_KEYS = ("name", "split", "subset")


def _check_retrieval(
    *, corpus: Any = None, columns: tuple[str, ...] = ("text",), top: int = 3, max_chars: int = 600
) -> "_Index":
    """Builds the index, once for each version of a file."""
    if corpus is None:
        raise ConfigError("search has no corpus. Set its corpus to a file, a hub name, a Dataset or a list of texts.")
    for name, value in (("top", top), ("max_chars", max_chars)):
        if value < 1:
            raise ConfigError(f"search's {name} is {value}. Set it to 1 or more.")
    columns = (columns,) if isinstance(columns, str) else tuple(columns)
    key = _identity(corpus), columns
    with _building:
        if key not in _indexes:
            _indexes[key] = _Index(corpus, columns)
        return _indexes[key]


@traits(check=_check_retrieval)
def search(
    query: str, *, corpus: Any = None, columns: tuple[str, ...] = ("text",), top: int = 3, max_chars: int = 600
) -> str:
    """Search for passages. Each comes with a number to cite it by, such as [12].

    Args:
        query: The words to look for.
    """
    index = _check_retrieval(corpus=corpus, columns=columns, top=top, max_chars=max_chars)
    lines = [f"[{place + 1}] {_cut(index.passages[place], max_chars)}" for place in index.best(str(query), top)]
    return "\n".join(lines) or "No passage has any of those words."


class _Index:
    """A passage's number is its row's, from 1, so it is the same in every search."""

    def __init__(self, corpus: Any, columns: tuple[str, ...]) -> None:
        import bm25s

        logging.getLogger("bm25s").setLevel(logging.WARNING)  # it sets itself to DEBUG
        self.corpus, self.passages = corpus, list(_passages(corpus, columns))
        self.vocabulary: dict[str, int] = {}
        ids = [[self.vocabulary.setdefault(w, len(self.vocabulary)) for w in _words(text)] for text in self.passages]
        if not self.vocabulary:
            raise ConfigError("search's corpus has no words. Give it rows of text.")
        self.scorer = bm25s.BM25(k1=1.5, b=0.75, method="lucene")
        self.scorer.index((ids, dict(self.vocabulary)), show_progress=False)

    def best(self, query: str, count: int) -> list[int]:
        """Of those that share a word with it. The earlier row wins a tie."""
        ids = [self.vocabulary[word] for word in _words(query) if word in self.vocabulary][:_MOST_WORDS]
        if not ids:
            return []
        scores = self.scorer.get_scores_from_ids(ids)
        found = np.flatnonzero((scores > 0) & (scores >= np.partition(scores, -min(count, len(scores)))[-count:][0]))
        return found[np.argsort(-scores[found], kind="stable")[:count]].tolist()


_indexes: dict[Any, _Index] = {}  # each holds its corpus, so no id is used again
_building = threading.Lock()


def _identity(source: Any) -> Any:
    if isinstance(source, Mapping) and "name" in source:
        return tuple((key, _identity(value)) for key, value in source.items())
    if not isinstance(source, str | os.PathLike):
        return id(source)
    path = os.path.abspath(os.path.expanduser(source))
    return (path, os.stat(path).st_mtime_ns) if os.path.exists(path) else source


def _passages(corpus: Any, columns: tuple[str, ...]) -> Iterator[str]:
    given = corpus if isinstance(corpus, Mapping) and "name" in corpus else {"name": corpus}
    for key in given:
        if key not in _SOURCE_KEYS:
            raise ConfigError(f"search's corpus has no setting {key!r}. {suggest(key, _SOURCE_KEYS)}")
    rows = read_rows(given["name"], "search's corpus", columns, given.get("split", "train"), given.get("subset"))
    for where, row in rows:
        if not isinstance(row, str | Mapping):
            raise ConfigError(f"{where} is not a passage. Give text, or an object with the column text.")
        for name in () if isinstance(row, str) else columns:
            if name not in row:
                raise ConfigError(f"{where} has no column {name!r}. Set search's columns. {suggest(name, row)}")
        cells = [row] if isinstance(row, str) else [row[name] for name in columns]
        yield ": ".join(" ".join(str(cell).split()) for cell in cells if not is_blank(cell))


def _words(text: str) -> list[str]:
    return _WORD.findall(composed(text).casefold())


def _cut(text: str, limit: int) -> str:
    """After a whole word, where it has spaces."""
    return text if len(text) <= limit else f"{text[: limit + 1].rpartition(' ')[0] or text[:limit]} ..."
