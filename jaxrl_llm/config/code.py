"""Digests of the user's own functions, by which a resume notices that one has been edited.

A digest covers a function's instructions, its defaults, and the constants and other code of the user's that it names.
Comments, docstrings and the rest of its file are left out, so that a script may change `steps` beside its reward.
"""

import contextlib
import dataclasses
import dis
import functools
import hashlib
import inspect
import re
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from jaxrl_llm.config.names import resolve
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.parts import name_of, unbind
from jaxrl_llm.redaction import masked

KEYS = ("reward", "method", "judge", "tools", "environment")  # those whose code decides what a step learns
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_CONSTANT = (str, bytes, int, float, complex, type(None), re.Pattern)
_DEEPEST = 64


def code_digests(keys: Mapping[str, Any]) -> dict[str, str]:
    """Return a digest for each of the user's functions and classes in a config, by a name such as "reward brief"."""
    digests: dict[str, str] = {}
    for key in KEYS:
        counts: dict[str, int] = {}
        for function in _users_own(keys.get(key), 0):
            name = name_of(function)
            counts[name] = counts.get(name, 0) + 1
            facts = "\n".join(_facts(function, {}, follow=True))
            digest = hashlib.sha256(facts.encode(errors="backslashreplace")).hexdigest()[:16]
            numbered = name if counts[name] == 1 else f"{name} {counts[name]}"
            digests[f"{key} {numbered}"] = f"{sys.implementation.cache_tag}:{digest}"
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


def _facts(value: Any, seen: dict[int, Any], follow: bool = False) -> Iterator[str]:
    """Yield what decides how a value behaves. Installed code is only named, unless `follow` is set."""
    if isinstance(value, _CONSTANT):
        yield repr(value)
        return
    if id(value) in seen:
        return
    seen[id(value)] = value  # The reference keeps its id from being used again.
    if isinstance(value, set | frozenset):
        yield repr(sorted(repr(item) for item in value if isinstance(item, _CONSTANT)))
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from _facts(name, seen)
            yield from _facts(_without_secret(item, str(name)), seen)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _facts(item, seen)
    elif isinstance(value, functools.partial):
        yield from _facts(value.func, seen, follow)
        yield from _facts([value.args, value.keywords], seen)
    elif isinstance(value, MethodType):
        yield from _facts(value.__func__, seen, follow)
        yield from _facts(type(value.__self__), seen)
    elif isinstance(value, property):
        yield from _facts(value.fget, seen)
    elif isinstance(value, FunctionType) and (follow or _is_local(value)):
        yield from _function_facts(value, seen)
    elif isinstance(value, type):
        for kind in (kind for kind in value.__mro__ if _is_local(kind) or (follow and kind is value)):
            for name, member in vars(kind).items():
                if isinstance(member, FunctionType) or (not name.startswith("__") and _is_fixed(member, name)):
                    yield from _facts(_without_secret(member, name), seen, follow)
    elif (wrapped := _wrapped(value)) is not None:  # as by jax.jit, a cache or staticmethod
        yield from _facts(wrapped, seen, follow)
    elif not isinstance(value, FunctionType | ModuleType):
        yield from _facts(type(value), seen, follow)


def _function_facts(function: FunctionType, seen: dict[int, Any]) -> Iterator[str]:
    instructions = list(_instructions(function.__code__))
    for each in instructions:
        is_plain = not isinstance(each.argval, CodeType | frozenset)
        yield f"{each.opname} {each.argval!r}" if is_plain else each.opname
        yield from _facts(each.argval, {}) if isinstance(each.argval, frozenset) else ()

    names = dict.fromkeys(each.argval for each in instructions if each.opcode in dis.hasname)
    read = {each.argval for each in instructions if each.opname == "LOAD_GLOBAL"}
    counters = {each.argval for each in instructions if each.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    used = {name: function.__globals__[name] for name in names if name in read and name in function.__globals__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            used[name] = cell.cell_contents
    for module in [value for value in used.values() if isinstance(value, ModuleType) and _is_local(value)]:
        used |= {name: vars(module)[name] for name in names if name in vars(module)}
    positional = function.__code__.co_varnames[: function.__code__.co_argcount]
    defaults = zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False)
    for name, value in [*used.items(), *defaults, *(function.__kwdefaults__ or {}).items()]:
        if name not in counters and _is_fixed(value, name):
            yield from _facts(_without_secret(value, name), seen)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield the instructions of some code, and of the functions that it defines."""
    for instruction in dis.get_instructions(code):
        yield instruction
        if isinstance(instruction.argval, CodeType):
            yield from _instructions(instruction.argval)


def _is_fixed(value: Any, name: str) -> bool:
    """A list, dict or set may be a cache or a tally. It counts only if its name is in capitals, like a constant's."""
    return name.isupper() or not isinstance(value, list | dict | set)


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
    return name == "__main__" if file is None else not file.startswith(_INSTALLED)
