"""The generated code's side. Nothing here is trusted once that code has run."""

import builtins
import functools
import importlib
import itertools
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

from .ending import LIMITS, Ending, cause, end
from .wire import decode, encode

_OPERATIONS: dict[str, Callable[..., Any]] = {
    "call": operator.call,
    "next": lambda iterator: list(itertools.islice(iterator, 1)),
    **{function.__name__: function for function in (getattr, setattr, bool, len, iter, str)},
    **{function.__name__: function for function in (operator.getitem, operator.setitem)},
}


def run(readings: list[str]) -> None:
    """As a script. The interpreter then exits as usual: it waits for threads and flushes what was written."""
    _load("__main__", readings, "")


def serve(link: int, readings: list[str], preamble: str) -> None:
    """As a module, which does what the tests ask until they hang up."""
    names, objects = _load("solution", readings, preamble), {}

    def refer(value: Any) -> int:
        objects[id(value)] = value
        return id(value)

    def look_up(key: int | str) -> Any:
        if isinstance(key, int):
            return objects[key]
        if key.startswith("builtins."):
            return getattr(builtins, key.removeprefix("builtins."))
        return names[key] if key in names else getattr(names["Solution"](), key)

    with open(link, "rb") as requests, open(link, "wb", closefd=False) as replies:
        for line in requests:
            operation, arguments, keywords = decode(line, look_up)
            try:
                result = _OPERATIONS[operation](*arguments, **keywords)
                edited = [*arguments[1:], *keywords.values()] if operation == "call" and result is None else []
                reply = encode((None, result, edited), refer)
            except Exception as error:
                if cause(error) in LIMITS:
                    raise
                kind = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
                reply = encode((kind.__name__, str(error), []), refer)
            replies.write(reply)
            replies.flush()
    end(Ending.ok)


def allow_deep_memoisation() -> None:
    """Use the standard library's Python version of `functools.lru_cache`, in place of its C version.

    Since Python 3.12, recursion through C stops after a few hundred calls, whatever `sys.setrecursionlimit` says.
    A right solution that recurses through `functools.cache` would fail.
    """
    accelerator = functools.reduce.__module__
    loaded = {name: sys.modules.pop(name) for name in ("functools", accelerator)}
    sys.modules[accelerator] = None  # type: ignore[assignment]  # which makes its import fail
    plain = importlib.import_module("functools")
    sys.modules.update(loaded)
    vars(functools).update(lru_cache=plain.lru_cache, cache=plain.cache)


def _load(name: str, readings: list[str], preamble: str) -> dict[str, Any]:
    """Runs the first reading that compiles."""
    module = sys.modules[name] = types.ModuleType(name)
    for source in readings:
        try:
            code = compile(source, "solution.py", "exec", dont_inherit=True)
        except (SyntaxError, ValueError):
            continue
        exec(preamble, vars(module))
        exec(code, vars(module))
        return vars(module)
    end(Ending.syntax)
