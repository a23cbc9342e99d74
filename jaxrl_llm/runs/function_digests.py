"""Digests of the user's functions, by which a resume notices that one has been edited.

A function has two digests. The code digest covers its bytecode, the text that defines the variables it names, the
user's other code that it names, and the arguments that it was made with. An unedited program has the same code digest
at every launch. The value digest covers the values of those variables, which may come from the clock or the
environment.

Comments, docstrings and the rest of the file are left out, so that a script may change `steps` beside its reward.
Run folders store these digests. A change to the facts, or to their order, makes every stored run look edited.
"""

import argparse
import ast
import contextlib
import dis
import functools
import hashlib
import importlib.util
import inspect
import re
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from jaxrl_llm.redaction import masked, may_name_a_secret
from jaxrl_llm.runs.source_variables import Definitions, definitions_in

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
CONSTANT = (str, bytes, int, float, complex, type(None), re.Pattern)
# A launch on another machine may be given other addresses, which change nothing that is learned.
_ADDRESS_NAME = re.compile(r"(^|_)(url|uri|host|port|address|endpoint|server|device|rank)s?$", re.IGNORECASE)
_ADDRESS = re.compile(r"\w+://\S*|[\w.-]+:\d{4,5}")


def function_digest(function: object) -> str:
    """Return "PYTHON:CODE:VALUES": the interpreter's bytecode tag, the code digest and the value digest."""
    code = FactReader(as_written=True).digest(function)
    values = FactReader(as_written=False).digest(function)
    return f"{sys.implementation.cache_tag}:{code}:{values}"


def is_user_code(value: FunctionType | type | ModuleType) -> bool:
    """Return whether something is defined in the user's own files or session, and not in an installed package."""
    name = value.__name__ if isinstance(value, ModuleType) else str(value.__module__)
    if name.partition(".")[0] in ("jaxrl_llm", *sys.stdlib_module_names):
        return False
    module = value if isinstance(value, ModuleType) else sys.modules.get(name)
    file = value.__code__.co_filename if isinstance(value, FunctionType) else getattr(module, "__file__", None)
    return (name == "__main__" or module is None) if file is None else not file.startswith(_INSTALLED)


class Scope(NamedTuple):
    """Where a variable is defined: the module, a class or a function, by its qualified `name`."""

    file: Definitions
    name: str
    module: Mapping[str, Any]

    @classmethod
    def of(cls, owner: FunctionType | type | ModuleType) -> "Scope":
        """Return the scope of a function's body, a class's body or a module."""
        file: str | None
        if isinstance(owner, FunctionType):
            file = owner.__code__.co_filename
            name = owner.__code__.co_qualname
            module = owner.__globals__
        elif isinstance(owner, ModuleType):
            file = getattr(owner, "__file__", None)
            name = ""
            module = vars(owner)
        else:
            name = owner.__qualname__
            module = getattr(sys.modules.get(owner.__module__), "__dict__", {})
            methods = (member.__code__ for member in vars(owner).values() if isinstance(member, FunctionType))
            files = (code.co_filename for code in methods if code.co_qualname.startswith(f"{name}."))
            file = next(files, module.get("__file__"))  # In a notebook, only a method tells the cell.
        return cls(definitions_in(file or "", module), name.replace(".<locals>", ""), module)

    def around(self, variable: str) -> "Scope":
        """Return the nearest scope, this one or one around it, that defines the variable. The last is the module."""
        name = self.name
        while name and (name, variable) not in self.file.assigned and (name, variable) not in self.file.parameters:
            name = name.rpartition(".")[0]
        return self._replace(name=name)


class FactReader:
    """Lists the facts that decide how a function behaves, each as a line of text.

    With `as_written`, a variable contributes its definition. Otherwise it contributes its current value.
    """

    def __init__(self, as_written: bool) -> None:
        self.as_written = as_written
        self.seen: dict[object, object] = {}

    def digest(self, function: object) -> str:
        """Return a hash of the function's facts."""
        facts = "\n".join(self.facts(function, follow=True))
        return hashlib.sha256(facts.encode(errors="backslashreplace")).hexdigest()[:16]

    def facts(self, value: object, follow: bool = False) -> Iterator[str]:
        """Yield the facts of a value. Installed code is only named, unless `follow` is set."""
        if isinstance(value, CONSTANT):
            yield repr(value)
            return
        if id(value) in self.seen:
            return
        self.seen[id(value)] = value  # The reference keeps its id from being used again.
        if isinstance(value, set | frozenset):
            yield repr(sorted(repr(item) for item in value if isinstance(item, CONSTANT)))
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
                yield from self._argument(str(name), item, is_mutable=True)
        elif isinstance(value, MethodType):
            yield from self.facts(value.__func__, follow)
            yield from self.facts(value.__self__)
        elif isinstance(value, property):
            yield from self.facts(value.fget)
        elif isinstance(value, FunctionType) and (follow or is_user_code(value)):
            yield from self._function(value)
        elif isinstance(value, type):
            for kind in (kind for kind in value.__mro__ if is_user_code(kind) or (follow and kind is value)):
                yield from self._class(kind, follow)
        elif (wrapped := _wrapped(value)) is not None:  # Such as jax.jit, a cache or staticmethod.
            yield from self.facts(wrapped, follow)
        elif not isinstance(value, FunctionType | ModuleType):
            yield from self.facts(type(value), follow)
            if follow or is_user_code(type(value)):
                yield from self._attributes(value)

    def _function(self, function: FunctionType) -> Iterator[str]:
        """Yield the facts of a function's bytecode, then of its globals, its closure and its defaults."""
        code = function.__code__
        scope = Scope.of(function)
        instructions = list(instructions_of(code))
        for op in instructions:
            yield op.opname if isinstance(op.argval, CodeType | frozenset) else f"{op.opname} {op.argval!r}"
            if isinstance(op.argval, frozenset):  # A set's repr has no fixed order.
                yield from FactReader(as_written=False).facts(op.argval)

        names = [op.argval for op in instructions if op.opcode in dis.hasname]
        for name in dict.fromkeys(op.argval for op in instructions if op.opname == "LOAD_GLOBAL"):
            yield from self._variable(name, function.__globals__.get(name), scope._replace(name=""), names)

        outer = scope._replace(name=scope.name.rpartition(".")[0])
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                yield from self._variable(name, cell.cell_contents, outer.around(name), names)

        positional = code.co_varnames[: code.co_argcount]
        defaults = zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False)
        for name, value in [*defaults, *(function.__kwdefaults__ or {}).items()]:
            if self.as_written:
                yield from self._written(name, scope.file.defaults.get((scope.name, name), []), outer)
            elif _is_fixed(value, name):
                yield from self.facts(_without_secret(value, name))

    def _class(self, kind: type, follow: bool) -> Iterator[str]:
        """Yield the facts of a class's own methods and variables."""
        scope = Scope.of(kind)
        for name, member in vars(kind).items():
            if isinstance(member, FunctionType):
                yield from self.facts(member, follow)
            elif not name.startswith("__"):
                yield from self._variable(name, member, scope, [])

    def _attributes(self, instance: object) -> Iterator[str]:
        """Yield the facts of what an object was made with, leaving out what it counts or caches as it runs."""
        scopes = [Scope.of(kind) for kind in type(instance).__mro__[:-1]]
        from_init = [name for scope in scopes for name in scope.file.init_attributes.get(f"{scope.name}.__init__", [])]
        for name in from_init if self.as_written else list(getattr(instance, "__dict__", ())):
            if not any(f".{name}" in scope.file.rebound for scope in scopes):
                value = inspect.getattr_static(instance, name, None)
                if inspect.ismemberdescriptor(value):  # The attribute is a slot.
                    value = getattr(instance, name, None)
                yield from self._argument(name, value, any(f".{name}" in scope.file.mutable for scope in scopes))

    def _argument(self, name: str, value: object, is_mutable: bool) -> Iterator[str]:
        """Yield the facts of an argument. A list, dict or set that other code may change counts for nothing."""
        if isinstance(value, list | dict | set) and (is_mutable or type(value) not in (list, dict, set)):
            return
        is_address = _ADDRESS_NAME.search(name) or (isinstance(value, str) and _ADDRESS.fullmatch(value))
        is_secret = isinstance(value, str) and masked(value, name) != value
        is_unset_secret = value is None and may_name_a_secret(name)
        if not (is_secret or is_unset_secret or (self.as_written and is_address)):
            yield from self.facts(value)

    def _variable(self, name: str, value: object, scope: Scope, attributes: list[str]) -> Iterator[str]:
        """Yield the facts of a variable. For a module of the user's, yield those of the `attributes` that it has."""
        file = scope.file
        if isinstance(value, ModuleType):
            if is_user_code(value):
                for attribute in dict.fromkeys(attributes):
                    if attribute in vars(value) and f".{attribute}" not in file.rebound:
                        others = [other for other in attributes if other != attribute]
                        yield from self._variable(attribute, vars(value)[attribute], Scope.of(value), others)
            return
        key = (scope.name, name)
        identity = (id(file), key, id(value) if scope.name else 0)  # Each closure of a function has its own variables.
        if identity in self.seen:
            return
        self.seen[identity] = value
        is_rebound = name in file.rebound or (bool(scope.name) and f".{name}" in file.rebound)
        if not self.as_written:
            if _is_fixed(value, name) and not is_rebound:
                yield from self.facts(_without_secret(value, name))
            return
        if key in file.parameters and key not in file.assigned:
            if not is_rebound:
                yield from self._argument(name, value, name in file.mutable)
            return
        if is_rebound or _is_fixed(value, name):
            yield from self._written(name, file.assigned.get(key, []), scope)
        if not scope.name and name in file.imported:
            yield from self._imported(*file.imported[name], scope)
        if (callable(value) or isinstance(value, property | classmethod)) and not is_rebound:
            yield from self.facts(value)

    def _written(self, name: str, expressions: list[ast.expr], scope: Scope) -> Iterator[str]:
        """Yield the expressions that define a variable, and the facts of the variables that they name."""
        for expression in expressions:
            try:
                yield from FactReader(as_written=False).facts({name: ast.literal_eval(expression)})
            except (ValueError, TypeError):
                yield masked(ast.unparse(expression), "")
            nodes = list(ast.walk(expression))
            attributes = [node.attr for node in nodes if isinstance(node, ast.Attribute)]
            for other in (node.id for node in nodes if isinstance(node, ast.Name)):
                defining_scope = scope.around(other)
                value = None if defining_scope.name else scope.module.get(other)
                yield from self._variable(other, value, defining_scope, attributes)

    def _imported(self, source: str, name: str, scope: Scope) -> Iterator[str]:
        """Yield the facts of a variable that is imported from another of the user's modules."""
        with contextlib.suppress(ImportError):
            module = sys.modules.get(importlib.util.resolve_name(source, scope.module.get("__package__")))
            if module is not None and is_user_code(module):
                yield from self._variable(name, vars(module).get(name), Scope.of(module), [])


def instructions_of(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield the instructions of some code, and of the functions that it defines."""
    for instruction in dis.get_instructions(code):
        yield instruction
        if isinstance(instruction.argval, CodeType):
            yield from instructions_of(instruction.argval)


def _is_fixed(value: object, name: str) -> bool:
    """Return whether a variable counts. A container may be a cache or hold other settings, so it must be ALL_CAPS."""
    return name.isupper() or not isinstance(value, list | dict | set | argparse.Namespace)


def _without_secret(value: object, name: str) -> object:
    """Mask a secret, so that a new API key does not count as an edit."""
    return masked(value, name) if isinstance(value, str) else value


def _wrapped(value: object) -> object:
    """Return the function under a decorator, or None if the value wraps none."""
    if isinstance(value, staticmethod | classmethod):
        return value.__func__
    return inspect.getattr_static(value, "__wrapped__", None)
