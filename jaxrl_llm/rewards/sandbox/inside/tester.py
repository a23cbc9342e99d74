"""Running a dataset's tests against the candidate, which is the generated code in another sandbox.

The tests reach the candidate only through `Remote` proxies. No generated code runs in this sandbox, so the exit status
of this process can be trusted as the test's result.
"""

import ast
import builtins
import importlib.util
import math
import sys
import types
from collections.abc import Iterator
from typing import Any

from .ending import Ending, cause, end
from .wire import decode, encode

_MAX_REPLY_BYTES = 16 << 20
# The candidate's exceptions never keep these types. A StopIteration would silently end a test's `map`.
_NEVER_RAISED = (StopIteration, StopAsyncIteration, ExceptionGroup)


class CandidateError(Exception):
    """A base class that marks an exception as raised by the candidate, and not by the test."""


class Link:
    """The connection to the candidate's sandbox."""

    def __init__(self, file: int) -> None:
        self.replies = open(file, "rb")  # noqa: SIM115
        self.requests = open(file, "wb", closefd=False)  # noqa: SIM115
        self.used = False  # A test that never reaches the candidate has not judged it.
        self.remotes: dict[int | str, Remote] = {}

    def remote(self, key: int | str) -> "Remote":
        """Return the one proxy for the candidate's object that has this id or global name."""
        return self.remotes.setdefault(key, Remote(self, key))

    def ask(self, operation: str, /, *arguments: object, **keywords: object) -> Any:
        """Have the candidate perform an operation, and return its result or raise its exception."""
        request = encode((operation, arguments, keywords), _reference_key)
        self.used = True
        try:
            self.requests.write(request)
            self.requests.flush()
            line = self.replies.readline(_MAX_REPLY_BYTES)
            if len(line) == _MAX_REPLY_BYTES:
                end(Ending.output)
            raised, result, edited = decode(line, self.remote)
            if raised is None:
                if result is None:
                    _copy_back([*arguments[1:], *keywords.values()], edited)
                return result
            builtin_type = getattr(builtins, raised)
            keeps_type = issubclass(builtin_type, Exception) and not issubclass(builtin_type, _NEVER_RAISED)
            error_type: Any = type(raised, (CandidateError, builtin_type) if keeps_type else (CandidateError,), {})
            error = error_type.__new__(error_type, result)  # Some constructors need more than a message.
        except BaseException as failure:
            # The candidate has died or sent nonsense. Exit, or a test could take this for an exception that it expects.
            end(cause(failure), failure)
        raise error


class Remote:
    """A proxy for an object in the candidate's process. It equals only itself, and has no ordering or arithmetic."""

    _remote_link: Link
    _remote_key: int | str

    def __init__(self, link: Link, key: int | str) -> None:
        vars(self).update(_remote_link=link, _remote_key=key)  # An assignment would go to the candidate.

    def __call__(self, /, *arguments: object, **keywords: object) -> object:
        return self._remote_link.ask("call", self, *arguments, **keywords)

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):  # A protocol such as NumPy's would let the object claim to be any value.
            raise AttributeError(name)
        return self._remote_link.ask("getattr", self, name)

    def __setattr__(self, name: str, value: object) -> None:
        self._remote_link.ask("setattr", self, name, value)

    def __getitem__(self, key: object) -> object:
        return self._remote_link.ask("getitem", self, key)

    def __setitem__(self, key: object, value: object) -> None:
        self._remote_link.ask("setitem", self, key, value)

    def __bool__(self) -> bool:
        return self._remote_link.ask("bool", self)

    def __len__(self) -> int:
        return self._remote_link.ask("len", self)

    def __str__(self) -> str:
        return self._remote_link.ask("str", self)

    def __iter__(self) -> Iterator[object]:
        iterator = self._remote_link.ask("iter", self)
        while items := self._remote_link.ask("next", iterator):
            yield items[0]

    def __next__(self) -> object:
        return next(iter(self._remote_link.ask("next", self)))


def run(
    file: int, helpers: str, source: str, entry_point: str, call: tuple[list[object], object, float] | None
) -> None:
    """Run one test through the socket `file`, and exit with its result.

    If `call` is given, it holds arguments for the entry point, the expected result and a tolerance. Otherwise the test
    is `source`, which runs after `helpers`, the code in the prompt.
    """
    link = Link(file)
    try:
        if call:
            arguments, expected, tolerance = call
            actual = link.remote(entry_point)(*arguments)
            accepted = [expected]
            if isinstance(expected, list) and len(expected) == 1:  # APPS wraps many of its results in a list.
                accepted.append(expected[0])
            assert any(_matches(actual, value, tolerance) for value in accepted)
        else:
            _run_source(link, helpers, source, entry_point)
    except CandidateError as error:
        end(Ending.error, error)
    except ImportError as error:
        end(Ending.untestable, error)
    except AssertionError:
        end(Ending.wrong)
    except SystemExit as stop:
        if stop.code:
            end(Ending.wrong)
    end(Ending.ok if link.used else Ending.untestable)


def _run_source(link: Link, helpers: str, source: str, entry_point: str) -> None:
    """Run a test's source, and then the `check`, `test*` functions and unittest cases that it defines."""
    module = sys.modules["__main__"] = types.ModuleType("tests")
    names = vars(module)
    try:
        tree = ast.parse(source)
    except SyntaxError as error:
        end(Ending.untestable, error)
    exec(helpers, names)
    helper_names = dict(names)
    names["__name__"] = "__main__"
    solution = sys.modules["solution"] = types.ModuleType("solution")
    vars(solution).update(__all__=[], __getattr__=link.remote, __path__=[], __file__=None)
    _bind_names(link, tree, entry_point, names)
    exec(compile(tree, "tests.py", "exec"), names)
    defined = {name: value for name, value in names.items() if value is not helper_names.get(name)}
    functions = {name: value for name, value in defined.items() if isinstance(value, types.FunctionType)}
    if entry_point and "check" in functions and functions["check"].__code__.co_argcount == 1:
        functions["check"](eval(entry_point, names))
    for name, function in functions.items():
        if name.startswith("test") and not function.__code__.co_argcount:
            function()
    unittest = sys.modules.get("unittest")
    if unittest:
        assert unittest.defaultTestLoader.loadTestsFromModule(module).run(unittest.TestResult()).wasSuccessful()


def _bind_names(link: Link, tree: ast.AST, entry_point: str, names: dict[str, object]) -> None:
    """Add a proxy to `names` for the entry point, and for each name that Python and the prompt do not define.

    The test's own definitions replace these proxies as it runs. A standard module that the test uses without
    importing it is imported here, so that the candidate cannot stand in for the module.
    """
    nodes = list(ast.walk(tree))
    free = {node.id for node in nodes if isinstance(node, ast.Name)} - {*names, *vars(builtins)}
    dotted = {node.value.id for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)}
    modules = free & dotted & sys.stdlib_module_names
    for name in modules:
        if importlib.util.find_spec(name):
            names[name] = importlib.import_module(name)
    candidate_names = free - modules
    if entry_point:
        candidate_names |= {node.id for node in ast.walk(ast.parse(entry_point)) if isinstance(node, ast.Name)}
    elif not candidate_names:  # The task is to write a function that has a built-in's name, such as `sum`.
        called = [node.func.id for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)]
        candidate_names = set(called[:1])
    names.update({name: link.remote(name) for name in candidate_names})


def _reference_key(value: object) -> int | str:
    """Return the key by which the candidate finds an object that cannot travel by value."""
    if isinstance(value, Remote):
        return value._remote_key
    name = getattr(value, "__name__", "")
    if vars(builtins).get(name) is value:  # The value is a built-in, such as `int` or `len`.
        return f"builtins.{name}"
    end(Ending.untestable, TypeError(f"a test cannot pass a {type(value).__name__} to the candidate"))


def _copy_back(arguments: list[object], edited: list[Any]) -> None:
    """Apply the candidate's in-place changes to the test's own arguments."""
    for argument, contents in zip(arguments, edited, strict=False):
        if isinstance(argument, list | bytearray):
            argument[:] = contents
        elif isinstance(argument, dict | set):
            argument.clear()
            argument.update(contents)


def _matches(actual: object, expected: object, tolerance: float) -> bool:
    """Return whether a result equals `expected`, which came from JSON and so has no tuples and only string keys."""
    if isinstance(expected, list):
        if not isinstance(actual, list | tuple) or len(actual) != len(expected):
            return False
        return all(_matches(item, wanted, tolerance) for item, wanted in zip(actual, expected, strict=True))
    if isinstance(expected, dict):
        if not isinstance(actual, dict):
            return False
        items = {str(key): item for key, item in actual.items()}
        if items.keys() != expected.keys():
            return False
        return all(_matches(items[key], wanted, tolerance) for key, wanted in expected.items())
    if isinstance(expected, float) and isinstance(actual, int | float):
        return math.isclose(actual, expected, rel_tol=tolerance, abs_tol=tolerance)
    return actual == expected
