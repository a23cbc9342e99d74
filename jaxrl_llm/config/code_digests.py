"""What a Python file's text says about its variables, which unlike their values is the same at every launch.

Digests of the user's own functions, by which a resume notices that one has been edited.

A function has two. The first covers its instructions, the text that defines the variables it names, the other code of
the user's that it names, and the arguments that it was made with. An unedited program gives the same one at every
launch. The second covers the values of those variables, which may come from the clock or the environment.

Comments, docstrings and the rest of its file are left out, so that a script may change `steps` beside its reward.
"""

import argparse
import ast
import builtins
import contextlib
import dataclasses
import dis
import functools
import hashlib
import importlib.util
import inspect
import linecache
import re
import sys
import sysconfig
import tokenize
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from jaxrl_llm.config.names import resolve
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.parts import name_of, unbind
from jaxrl_llm.redaction import masked, may_name_a_secret

_READERS = ("get", "items", "keys", "values", "index", "count", "copy", "intersection", "isdisjoint", "issubset")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)

_read: dict[tuple[str, int, int], tuple["Definitions", object]] = {}


class Definitions:
    """The variables of one file. A scope is a qualified name such as "Judge.__init__", or "" for the module.

    Attributes:
        assigned: By scope and name, the expressions that a variable is set to.
        defaults: Likewise, those of a function's parameters.
        imported: By name, the module and the name that a `from` import takes it from.
        parameters: The scope and name of each parameter.
        kept: By the scope of an `__init__`, the attributes that it sets from its arguments and nothing else.
        rebound: The variables and attributes that are set again while the program runs. An attribute's name has a dot
            before it.
        shared: Likewise, those whose content may be changed, as by `append` or by a function that is given them.
    """

    def __init__(self, text: str) -> None:
        self.assigned: dict[tuple[str, str], list[ast.expr]] = {}
        self.defaults: dict[tuple[str, str], list[ast.expr]] = {}
        self.imported: dict[str, tuple[str, str]] = {}
        self.parameters: set[tuple[str, str]] = set()
        self.kept: dict[str, list[str]] = {}
        self.rebound: set[str] = set()
        self.shared: set[str] = set()
        with contextlib.suppress(SyntaxError, ValueError):  # such as a notebook's cell with a shell command
            self._read(ast.parse(text))

    def _read(self, tree: ast.AST) -> None:
        pending = [(tree, "")]
        while pending:
            node, scope = pending.pop()
            self._note_assignment(node, scope)
            self._note_change(node, scope)
            if isinstance(node, (ast.ClassDef, *_FUNCTIONS)):
                scope = f"{scope}.{getattr(node, 'name', '<lambda>')}".lstrip(".")
            pending += [(child, scope) for child in reversed(list(ast.iter_child_nodes(node)))]

    def _note_assignment(self, node: ast.AST, scope: str) -> None:
        if isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            self.imported |= {alias.asname or alias.name: (module, alias.name) for alias in node.names}
        elif isinstance(node, ast.arguments):
            positional = [*node.posonlyargs, *node.args]
            self.parameters |= {(scope, each.arg) for each in (*positional, *node.kwonlyargs)}
            pairs = zip(reversed(positional), reversed(node.defaults), strict=False)
            for parameter, default in [*pairs, *zip(node.kwonlyargs, node.kw_defaults, strict=True)]:
                self.defaults.setdefault((scope, parameter.arg), []).extend([default] if default else [])
        elif isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign) and node.value:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                self._assign(target, node.value, scope)

    def _assign(self, target: ast.expr, value: ast.expr, scope: str) -> None:
        if isinstance(target, ast.Tuple):
            values = value.elts if isinstance(value, ast.Tuple) else []
            for place, each in enumerate(target.elts):
                self._assign(each, values[place] if len(values) == len(target.elts) else value, scope)
        elif isinstance(target, ast.Name):
            self.assigned.setdefault((scope, target.id), []).append(value)
            self.shared.add(_name_of(value))
        elif isinstance(target, ast.Attribute) and _sets_up(target, scope):
            names = {each.id for each in ast.walk(value) if isinstance(each, ast.Name)}
            arguments = {name for name in names - {_name_of(target.value)} if (scope, name) in self.parameters}
            if arguments and all(name == "re" or hasattr(builtins, name) for name in names - arguments):
                self.kept.setdefault(scope, []).append(target.attr)

    def _note_change(self, node: ast.AST, scope: str) -> None:
        if isinstance(node, ast.Global | ast.Nonlocal):
            self.rebound.update(node.names)
        elif isinstance(node, ast.Attribute):
            if not isinstance(node.ctx, ast.Load) and not _sets_up(node, scope):
                self.rebound.add(_name_of(node))
            if node.attr not in _READERS:
                self.shared.add(_name_of(node.value))
        elif isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load):
            self.shared.add(_name_of(node))
        elif isinstance(node, ast.Call) and not hasattr(builtins, _name_of(node.func)):
            self.shared.update(map(_name_of, [*node.args, *(keyword.value for keyword in node.keywords)]))


def definitions_in(file: str, namespace: Mapping[str, Any]) -> Definitions:
    """Return those of the file that a module's `namespace` came from. There are none if its text cannot be had.

    It is read once for each import, since a file may be edited while a recipe runs on the code that it had before.
    """
    spec = namespace.get("__spec__")
    if (key := (file, id(namespace), id(spec))) not in _read:
        try:
            with tokenize.open(file) as stream:
                text = stream.read()
        except (OSError, SyntaxError, ValueError):
            text = "".join(linecache.getlines(file))  # A notebook keeps its cells there.
        _read[key] = Definitions(text), (namespace, spec)  # The references keep their ids from being used again.
    return _read[key][0]


def _sets_up(attribute: ast.Attribute, scope: str) -> bool:
    """Return whether it is an attribute of the object that an `__init__` is making, and not of a class."""
    return scope.endswith(".__init__") and isinstance(attribute.value, ast.Name) and attribute.value.id.islower()


def _name_of(node: ast.expr) -> str:
    while isinstance(node, ast.Subscript):
        node = node.value
    return f".{node.attr}" if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


KEYS = ("reward", "method", "judge", "tools", "environment")  # those whose code decides what a step learns
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_CONSTANT = (str, bytes, int, float, complex, type(None), re.Pattern)
_DEEPEST = 64
# A launch on another machine may be given other addresses, which change nothing that is learned.
_ADDRESS_NAME = re.compile(r"(^|_)(url|uri|host|port|address|endpoint|server|device|rank)s?$", re.IGNORECASE)
_ADDRESS = re.compile(r"\w+://\S*|[\w.-]+:\d{4,5}")


def code_digests(keys: Mapping[str, Any]) -> dict[str, str]:
    """Return a digest for each of the user's functions and classes in a config, by a name such as "reward brief"."""
    digests: dict[str, str] = {}
    for key in KEYS:
        counts: dict[str, int] = {}
        for function in _users_own(keys.get(key), 0):
            name = name_of(function)
            counts[name] = counts.get(name, 0) + 1
            code, values = (_Reader(as_written).digest(function) for as_written in (True, False))
            numbered = name if counts[name] == 1 else f"{name} {counts[name]}"
            digests[f"{key} {numbered}"] = f"{sys.implementation.cache_tag}:{code}:{values}"
    return digests


def _users_own(value: Any, depth: int) -> Iterator[Any]:
    """Yield the functions, classes and callable objects in a setting that are not ours."""
    function, settings = unbind(value)
    inner: list[Any] = []
    if isinstance(value, str):
        source = value.rpartition(":")[0]
        if source.endswith(".py") or source in sys.modules:
            with contextlib.suppress(ConfigError):  # It is only text, or its own key reports the fault.
                inner = [named] if callable(named := resolve(value, "", {})) else []
    elif isinstance(value, dict | list | tuple):
        inner = list(value.values() if isinstance(value, dict) else value)
    elif function is not value:
        inner = [function, settings]
    else:
        if _module_of(value).partition(".")[0] != "jaxrl_llm" and (callable(value) or _is_local(type(value))):
            yield value
        if dataclasses.is_dataclass(value) and not isinstance(value, type) and not hasattr(value, "params"):
            inner = [getattr(value, field.name) for field in dataclasses.fields(value) if field.init]
    for item in inner if depth < _DEEPEST else ():
        yield from _users_own(item, depth + 1)


class _Scope(NamedTuple):
    """Where a variable is defined: the module, a class or a function, by its qualified `name`."""

    file: Definitions
    name: str
    module: Mapping[str, Any]

    @classmethod
    def of(cls, owner: FunctionType | type | ModuleType) -> "_Scope":
        file: str | None
        if isinstance(owner, FunctionType):
            file, name, module = owner.__code__.co_filename, owner.__code__.co_qualname, owner.__globals__
        elif isinstance(owner, ModuleType):
            file, name, module = getattr(owner, "__file__", None), "", vars(owner)
        else:
            name, module = owner.__qualname__, getattr(sys.modules.get(owner.__module__), "__dict__", {})
            methods = (each.__code__ for each in vars(owner).values() if isinstance(each, FunctionType))
            files = (code.co_filename for code in methods if code.co_qualname.startswith(f"{name}."))
            file = next(files, module.get("__file__"))  # In a notebook, only a method tells the cell.
        return cls(definitions_in(file or "", module), name.replace(".<locals>", ""), module)

    def around(self, variable: str) -> "_Scope":
        """Return the nearest scope, this one or one around it, that defines the variable. The last is the module."""
        name = self.name
        while name and (name, variable) not in self.file.assigned and (name, variable) not in self.file.parameters:
            name = name.rpartition(".")[0]
        return self._replace(name=name)


class _Reader:
    """Lists the facts that decide how a function behaves. With `as_written`, a variable counts by its definition."""

    def __init__(self, as_written: bool) -> None:
        self.as_written = as_written
        self.seen: dict[Any, Any] = {}

    def digest(self, function: Any) -> str:
        facts = "\n".join(self.facts(function, follow=True))
        return hashlib.sha256(facts.encode(errors="backslashreplace")).hexdigest()[:16]

    def facts(self, value: Any, follow: bool = False) -> Iterator[str]:
        """Yield the facts of a value. Installed code is only named, unless `follow` is set."""
        if isinstance(value, _CONSTANT):
            yield repr(value)
            return
        if id(value) in self.seen:
            return
        self.seen[id(value)] = value  # The reference keeps its id from being used again.
        if isinstance(value, set | frozenset):
            yield repr(sorted(repr(item) for item in value if isinstance(item, _CONSTANT)))
        elif isinstance(value, dict):
            for name, item in value.items():
                yield from self.facts(name)
                yield from self.facts(_without_secret(item, str(name)))
        elif isinstance(value, list | tuple):
            for item in value:
                yield from self.facts(item)
        elif isinstance(value, functools.partial):
            yield from self.facts(value.func, follow)
            for name, item in [*enumerate(value.args), *value.keywords.items()]:
                yield from self._argument(str(name), item, is_shared=True)
        elif isinstance(value, MethodType):
            yield from self.facts(value.__func__, follow)
            yield from self.facts(value.__self__)
        elif isinstance(value, property):
            yield from self.facts(value.fget)
        elif isinstance(value, FunctionType) and (follow or _is_local(value)):
            yield from self._function(value)
        elif isinstance(value, type):
            for kind in (kind for kind in value.__mro__ if _is_local(kind) or (follow and kind is value)):
                yield from self._class(kind, follow)
        elif (wrapped := _wrapped(value)) is not None:  # as by jax.jit, a cache or staticmethod
            yield from self.facts(wrapped, follow)
        elif not isinstance(value, FunctionType | ModuleType):
            yield from self.facts(type(value), follow)
            yield from self._attributes(value) if follow or _is_local(type(value)) else ()

    def _function(self, function: FunctionType) -> Iterator[str]:
        code, scope = function.__code__, _Scope.of(function)
        instructions = list(_instructions(code))
        for each in instructions:
            is_plain = not isinstance(each.argval, CodeType | frozenset)
            yield f"{each.opname} {each.argval!r}" if is_plain else each.opname
            yield from _Reader(False).facts(each.argval) if isinstance(each.argval, frozenset) else ()

        names = [each.argval for each in instructions if each.opcode in dis.hasname]
        for name in dict.fromkeys(each.argval for each in instructions if each.opname == "LOAD_GLOBAL"):
            yield from self._variable(name, function.__globals__.get(name), scope._replace(name=""), names)
        outer = scope._replace(name=scope.name.rpartition(".")[0])
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                yield from self._variable(name, cell.cell_contents, outer.around(name), names)
        defaults = zip(
            reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()), strict=False
        )
        for name, value in [*defaults, *(function.__kwdefaults__ or {}).items()]:
            if self.as_written:
                yield from self._written(name, scope.file.defaults.get((scope.name, name), []), outer)
            elif _is_fixed(value, name):
                yield from self.facts(_without_secret(value, name))

    def _class(self, kind: type, follow: bool) -> Iterator[str]:
        scope = _Scope.of(kind)
        for name, member in vars(kind).items():
            if isinstance(member, FunctionType):
                yield from self.facts(member, follow)
            elif not name.startswith("__"):
                yield from self._variable(name, member, scope, [])

    def _attributes(self, instance: Any) -> Iterator[str]:
        """Yield the facts of what an object was made with, leaving out what it counts or caches as it runs."""
        scopes = [_Scope.of(kind) for kind in type(instance).__mro__[:-1]]
        kept = [name for scope in scopes for name in scope.file.kept.get(f"{scope.name}.__init__", [])]
        for name in kept if self.as_written else list(getattr(instance, "__dict__", ())):
            if not any(f".{name}" in scope.file.rebound for scope in scopes):
                value = inspect.getattr_static(instance, name, None)
                value = getattr(instance, name, None) if inspect.ismemberdescriptor(value) else value  # a slot
                yield from self._argument(name, value, any(f".{name}" in scope.file.shared for scope in scopes))

    def _argument(self, name: str, value: Any, is_shared: bool) -> Iterator[str]:
        """Yield the facts of an argument. A list, dict or set that other code may change counts for nothing."""
        if isinstance(value, list | dict | set) and (is_shared or type(value) not in (list, dict, set)):
            return
        is_address = _ADDRESS_NAME.search(name) or (isinstance(value, str) and _ADDRESS.fullmatch(value))
        is_secret = isinstance(value, str) and masked(value, name) != value
        is_unset_secret = value is None and may_name_a_secret(name)
        if not (is_secret or is_unset_secret or (self.as_written and is_address)):
            yield from self.facts(value)

    def _variable(self, name: str, value: Any, scope: _Scope, attributes: list[str]) -> Iterator[str]:
        """Yield the facts of a variable. If it is a module of the user's, those of its `attributes`."""
        file, key = scope.file, (scope.name, name)
        if isinstance(value, ModuleType):
            for each in dict.fromkeys(attributes) if _is_local(value) else ():
                if each in vars(value) and f".{each}" not in file.rebound:
                    inner = [other for other in attributes if other != each]
                    yield from self._variable(each, vars(value)[each], _Scope.of(value), inner)
            return
        identity = id(file), key, id(value) if scope.name else 0  # Each closure of a function has its own variables.
        if identity in self.seen:
            return
        self.seen[identity] = value
        is_rebound = name in file.rebound or (bool(scope.name) and f".{name}" in file.rebound)
        if not self.as_written:
            yield from self.facts(_without_secret(value, name)) if _is_fixed(value, name) and not is_rebound else ()
            return
        if key in file.parameters and key not in file.assigned:
            yield from () if is_rebound else self._argument(name, value, name in file.shared)
            return
        if is_rebound or _is_fixed(value, name):
            yield from self._written(name, file.assigned.get(key, []), scope)
        if not scope.name and name in file.imported:
            yield from self._imported(*file.imported[name], scope)
        if (callable(value) or isinstance(value, property | classmethod)) and not is_rebound:
            yield from self.facts(value)

    def _written(self, name: str, expressions: list[ast.expr], scope: _Scope) -> Iterator[str]:
        """Yield the expressions that define a variable, and the facts of the variables that they name."""
        for expression in expressions:
            try:
                yield from _Reader(False).facts({name: ast.literal_eval(expression)})
            except (ValueError, TypeError):
                yield masked(ast.unparse(expression), "")
            nodes = list(ast.walk(expression))
            attributes = [node.attr for node in nodes if isinstance(node, ast.Attribute)]
            for other in (node.id for node in nodes if isinstance(node, ast.Name)):
                home = scope.around(other)
                yield from self._variable(other, None if home.name else scope.module.get(other), home, attributes)

    def _imported(self, source: str, name: str, scope: _Scope) -> Iterator[str]:
        with contextlib.suppress(ImportError):
            module = sys.modules.get(importlib.util.resolve_name(source, scope.module.get("__package__")))
            if module is not None and _is_local(module):
                yield from self._variable(name, vars(module).get(name), _Scope.of(module), [])


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield the instructions of some code, and of the functions that it defines."""
    for instruction in dis.get_instructions(code):
        yield instruction
        if isinstance(instruction.argval, CodeType):
            yield from _instructions(instruction.argval)


def _is_fixed(value: Any, name: str) -> bool:
    """A list, dict or set may be a cache, or hold other settings too. It counts only if its name is in capitals."""
    return name.isupper() or not isinstance(value, list | dict | set | argparse.Namespace)


def _without_secret(value: Any, name: str) -> Any:
    """A new API key is no edit."""
    return masked(value, name) if isinstance(value, str) else value


def _wrapped(value: Any) -> Any:
    if isinstance(value, staticmethod | classmethod):
        return value.__func__
    return inspect.getattr_static(value, "__wrapped__", None)


def _module_of(value: Any) -> str:
    named = value if isinstance(value, FunctionType | MethodType | type) else type(value)
    return str(named.__module__)


def _is_local(value: FunctionType | type | ModuleType) -> bool:
    """Return whether something is defined in the user's own files or session, and not in an installed package."""
    name = value.__name__ if isinstance(value, ModuleType) else str(value.__module__)
    if name.partition(".")[0] in ("jaxrl_llm", *sys.stdlib_module_names):
        return False
    module = value if isinstance(value, ModuleType) else sys.modules.get(name)
    file = value.__code__.co_filename if isinstance(value, FunctionType) else getattr(module, "__file__", None)
    return (name == "__main__" or module is None) if file is None else not file.startswith(_INSTALLED)
