"""Running the candidate, which is the generated code, either as a script or as a module that the tests call.

The candidate shares this process and can change anything in it, so nothing here is trusted once the candidate has run.
"""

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

# The operations that a test can ask for through `tester.Remote`.
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "call": operator.call,
    "next": lambda iterator: list(itertools.islice(iterator, 1)),
    **{function.__name__: function for function in (getattr, setattr, bool, len, iter, str)},
    **{function.__name__: function for function in (operator.getitem, operator.setitem)},
}


def run(sources: list[str]) -> None:
    """Run the candidate as a script. The interpreter then exits as usual: it waits for threads and flushes output."""
    _load("__main__", sources, "")


def serve(link: int, sources: list[str], preamble: str) -> None:
    """Import the candidate as a module, and answer the tests' requests on the socket `link` until the tests hang up.

    A reply holds the name of the exception that was raised or None, the result or the exception's message, and the
    arguments of a call that returned None, since such a call may have changed its arguments in place.
    """
    names = _load("solution", sources, preamble)
    objects: dict[int, object] = {}  # The objects that cannot travel by value, by id.

    def refer(value: object) -> int:
        objects[id(value)] = value
        return id(value)

    def look_up(key: int | str) -> object:
        if isinstance(key, int):
            return objects[key]
        if key.startswith("builtins."):
            return getattr(builtins, key.removeprefix("builtins."))
        if key in names:
            return names[key]
        return getattr(names["Solution"](), key)  # LeetCode's solutions are methods of this class.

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
                builtin_type = next(base for base in type(error).__mro__ if base.__module__ == "builtins")
                reply = encode((builtin_type.__name__, str(error), []), refer)
            replies.write(reply)
            replies.flush()
    end(Ending.ok)


def allow_deep_memoisation() -> None:
    """Use the standard library's Python version of `functools.lru_cache`, in place of its C version.

    Since Python 3.12, recursion through C stops after a few hundred calls, whatever `sys.setrecursionlimit` says.
    A correct solution that recurses through `functools.cache` would fail.
    """
    accelerator = functools.reduce.__module__
    loaded = {name: sys.modules.pop(name) for name in ("functools", accelerator)}
    # A None in `sys.modules` makes the import of the C version fail.
    sys.modules[accelerator] = None  # type: ignore[assignment]
    pure_python = importlib.import_module("functools")
    sys.modules.update(loaded)
    vars(functools).update(lru_cache=pure_python.lru_cache, cache=pure_python.cache)


def _load(name: str, sources: list[str], preamble: str) -> dict[str, Any]:
    """Run the first of `sources` that compiles as the module `name`, after `preamble`, and return its globals."""
    module = sys.modules[name] = types.ModuleType(name)
    for source in sources:
        try:
            code = compile(source, "solution.py", "exec", dont_inherit=True)
        except (SyntaxError, ValueError):
            continue
        exec(preamble, vars(module))
        exec(code, vars(module))
        return vars(module)
    end(Ending.syntax)
