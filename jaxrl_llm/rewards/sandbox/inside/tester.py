"""The tests' side, in a sandbox of its own. Its exit status is the verdict, and no generated code runs in it."""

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

_LONGEST_REPLY = 16 << 20
_NEVER_RAISED = (StopIteration, StopAsyncIteration, ExceptionGroup)  # a stop would end a test's `map` in silence


class Raised(Exception):
    """Marks an exception as the candidate's."""


class Link:
    def __init__(self, file: int) -> None:
        self.replies, self.requests = open(file, "rb"), open(file, "wb", closefd=False)  # noqa: SIM115
        self.used, self.remotes = False, dict[int | str, Remote]()

    def remote(self, key: int | str) -> "Remote":
        return self.remotes.setdefault(key, Remote(self, key))

    def ask(self, operation: str, /, *arguments: Any, **keywords: Any) -> Any:
        request, self.used = encode((operation, arguments, keywords), _key), True
        try:
            self.requests.write(request)
            self.requests.flush()
            if len(line := self.replies.readline(_LONGEST_REPLY)) == _LONGEST_REPLY:
                end(Ending.output)
            raised, result, edited = decode(line, self.remote)
            if raised is None:
                if result is None:
                    _copy_back([*arguments[1:], *keywords.values()], edited)
                return result
            kind = getattr(builtins, raised)
            usable = issubclass(kind, Exception) and not issubclass(kind, _NEVER_RAISED)
            marked: Any = type(raised, (Raised, kind) if usable else (Raised,), {})
            error = marked.__new__(marked, result)  # some constructors want more than a message
        except BaseException as failure:  # it has gone, or talks nonsense: no test may take that for a refusal
            end(cause(failure), failure)
        raise error


class Remote:
    """An object that stays with the candidate. It equals itself alone, and has no order or arithmetic."""

    def __init__(self, link: Link, key: int | str) -> None:
        vars(self).update(_remote_link=link, _remote_key=key)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self._remote_link.ask("call", self, *arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # protocols, such as NumPy's, that would take its word for what it is
            raise AttributeError(name)
        return self._remote_link.ask("getattr", self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._remote_link.ask("setattr", self, name, value)

    def __getitem__(self, key: Any) -> Any:
        return self._remote_link.ask("getitem", self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._remote_link.ask("setitem", self, key, value)

    def __bool__(self) -> bool:
        return self._remote_link.ask("bool", self)

    def __len__(self) -> int:
        return self._remote_link.ask("len", self)

    def __str__(self) -> str:
        return self._remote_link.ask("str", self)

    def __iter__(self) -> Iterator[Any]:
        iterator = self._remote_link.ask("iter", self)
        while found := self._remote_link.ask("next", iterator):
            yield found[0]

    def __next__(self) -> Any:
        return next(iter(self._remote_link.ask("next", self)))


def run(file: int, helpers: str, source: str, entry_point: str, call: tuple[list[Any], Any, float] | None) -> None:
    """Either `source`, after the prompt's `helpers`, or one `call`: (arguments, wanted, tolerance)."""
    link = Link(file)
    try:
        if call:
            arguments, wanted, tolerance = call
            got = link.remote(entry_point)(*arguments)
            wrapped = isinstance(wanted, list) and len(wanted) == 1  # as many of APPS's results are
            assert _same(got, wanted, tolerance) or (wrapped and _same(got, wanted[0], tolerance))
        else:
            _run_source(link, helpers, source, entry_point)
    except Raised as error:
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
    module = sys.modules["__main__"] = types.ModuleType("tests")
    names = vars(module)
    try:
        tree = ast.parse(source)
    except SyntaxError as error:
        end(Ending.untestable, error)
    exec(helpers, names)
    names["__name__"], given = "__main__", dict(names)
    solution = sys.modules["solution"] = types.ModuleType("solution")
    vars(solution).update(__all__=[], __getattr__=link.remote, __path__=[], __file__=None)
    _bind(link, tree, entry_point, names)
    exec(compile(tree, "tests.py", "exec"), names)
    defined = {name: value for name, value in names.items() if value is not given.get(name)}
    functions = {name: value for name, value in defined.items() if isinstance(value, types.FunctionType)}
    if entry_point and "check" in functions and functions["check"].__code__.co_argcount == 1:
        functions["check"](eval(entry_point, names))
    for name, function in functions.items():
        if name.startswith("test") and not function.__code__.co_argcount:
            function()
    if unittest := sys.modules.get("unittest"):
        assert unittest.defaultTestLoader.loadTestsFromModule(module).run(unittest.TestResult()).wasSuccessful()


def _bind(link: Link, tree: ast.AST, entry_point: str, names: dict[str, Any]) -> None:
    """The entry point is the candidate's, as is any name that neither Python, the prompt nor the tests define."""
    nodes = list(ast.walk(tree))
    free = {node.id for node in nodes if isinstance(node, ast.Name)} - {*names, *vars(builtins)}
    dotted = {node.value.id for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)}
    modules = free & dotted & sys.stdlib_module_names
    for name in modules:
        if importlib.util.find_spec(name):
            names[name] = importlib.import_module(name)
    theirs = free - modules
    if entry_point:
        theirs |= {node.id for node in ast.walk(ast.parse(entry_point)) if isinstance(node, ast.Name)}
    elif not theirs:  # the task is to write a function that has a built-in's name, such as `sum`
        theirs = set([n.func.id for n in nodes if isinstance(n, ast.Call) and isinstance(n.func, ast.Name)][:1])
    names.update({name: link.remote(name) for name in theirs})


def _key(value: Any) -> int | str:
    if not isinstance(value, Remote):
        if vars(builtins).get(name := getattr(value, "__name__", "")) is value:  # such as `int` or `len`
            return f"builtins.{name}"
        end(Ending.untestable, TypeError(f"a test cannot pass a {type(value).__name__} to the candidate"))
    return value._remote_key


def _copy_back(arguments: list[Any], edited: list[Any]) -> None:
    for ours, theirs in zip(arguments, edited, strict=False):
        if isinstance(ours, list | bytearray):
            ours[:] = theirs
        elif isinstance(ours, dict | set):
            ours.clear()
            ours.update(theirs)


def _same(got: Any, wanted: Any, tolerance: float) -> bool:
    """`wanted` came through JSON, which has no tuples and only text for keys."""
    if isinstance(wanted, list):
        alike = isinstance(got, list | tuple) and len(got) == len(wanted)
        return alike and all(_same(a, b, tolerance) for a, b in zip(got, wanted, strict=True))
    if isinstance(wanted, dict):
        named = {str(key): item for key, item in got.items()} if isinstance(got, dict) else None
        return (
            named is not None
            and named.keys() == wanted.keys()
            and all(_same(named[key], item, tolerance) for key, item in wanted.items())
        )
    if isinstance(wanted, float) and isinstance(got, int | float):
        return math.isclose(got, wanted, rel_tol=tolerance, abs_tol=tolerance)
    return got == wanted
