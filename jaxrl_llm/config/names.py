"""Turns the names in a config into functions (`resolve`), and Python objects back into plain data (`describe`).

A name is one of this package's exports, `package.module:function` or `file.py:function`.
"""

import dataclasses
import hashlib
import importlib
import inspect
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from jaxrl_llm.config.values import Setting, checked, named
from jaxrl_llm.data.limits import DEPTH, TOO_DEEP
from jaxrl_llm.errors import ConfigError, missing_path, suggest, summary
from jaxrl_llm.models.model import Model
from jaxrl_llm.parts import Part, bind, unbind
from jaxrl_llm.runs.run import Run

Description = dict[str, Any]  # A part of config.yaml: nested mappings, lists and scalars.

_PUBLIC_MODULES = ("environments", "judges", "kernels", "methods", "prompts", "rewards", "rollouts", "tools")
# The path of each user's file as the config gave it, by the name of the module that the file was run as.
_FILE_PATHS: dict[str, str] = {}


def exports(module: ModuleType) -> dict[str, Part]:
    """Return the functions and classes in a module's `__all__`, by name."""
    return {name: getattr(module, name) for name in module.__all__ if callable(getattr(module, name))}


def functions(*modules: ModuleType) -> dict[str, Part]:
    """Return the plain functions that the modules hold, by name."""
    return {name: f for module in modules for name, f in vars(module).items() if inspect.isfunction(f)}


def is_function(name: object) -> bool:
    """Return whether a name means a function, in a key that also takes a path or a hub name.

    >>> [is_function(name) for name in ("my.py:brief", "my.py", "mine:brief", "runs/12:30/model", "gs://runs")]
    [True, True, True, False, False]
    """
    if not isinstance(name, str):
        return callable(name)
    source, _, attribute = name.rpartition(":")
    return (source or name).endswith(".py") or (bool(source) and attribute.isidentifier())


def resolve(name: object, key: str, known: Mapping[str, object]) -> Setting:
    """Return the object that a name stands for. A bare name must be in `known`, and a non-string stands for itself."""
    if not isinstance(name, str):
        return name
    source, colon, attribute = name.rpartition(":")
    if not colon:
        if name not in known:
            raise ConfigError(f"{key} {name!r} is not known. {suggest(name, known)} Name yours as file.py:function.")
        return known[name]
    module = _import(source, key)
    if not hasattr(module, attribute):
        public = [other for other, value in vars(module).items() if callable(value) and not other.startswith("_")]
        raise ConfigError(f"{key} is {name!r}, but {source} has no {attribute!r}. {suggest(attribute, public)}")
    return getattr(module, attribute)


def resolve_part(value: object, key: str, known: Mapping[str, object], also: tuple[str, ...] = ()) -> Part:
    """Return the function that a value names, with its settings checked and bound. `also` is as for `checked`."""
    name, settings = named(value, key)
    function = resolve(name, key, known)
    if not callable(function):
        raise ConfigError(f"{key} is {name!r}, which is not a function. Name one, as in file.py:function.")
    return bind(function, **checked(function, settings, key, also)) if settings else function


def _import(source: str, key: str) -> ModuleType:
    """Import a module by its dotted name, or run a `.py` file as a module."""
    path = Path(source).expanduser()
    if source.endswith(".py") and not path.is_file():
        raise missing_path(f"{key}'s file", path)
    try:
        if not source.endswith(".py"):
            return importlib.import_module(source)
        module = _run_file(path.resolve())
        _FILE_PATHS[module.__name__] = source
        return module
    except Exception as error:  # Importing runs the user's code, which may raise anything.
        raise ConfigError(f"{key} names {source}, which cannot be imported ({summary(error)}).") from error


def _run_file(path: Path) -> ModuleType:
    """Run a file as a module, once for each version of its text. As a script can, it may import its neighbours."""
    source = path.read_bytes()
    name = f"{path.stem}_{hashlib.sha256(bytes(path) + source).hexdigest()[:8]}"
    if name not in sys.modules:
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        try:
            exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def forget_files() -> None:
    """Make the files that configs have named run again when next named, so that one run's state reaches no other."""
    for name in _FILE_PATHS:
        sys.modules.pop(name, None)


def by_file(name: str) -> str:
    """Return `module:function` as `file.py:function`, if the module is a file that a config has named.

    Such a module's own name changes when the file is edited or moved, and cannot be imported.
    """
    module, colon, function = name.partition(":")
    return f"{_FILE_PATHS[module]}:{function}" if colon and module in _FILE_PATHS else name


def describe(value: Setting, depth: int = 0) -> Setting:
    """Return a value as plain data for config.yaml. Functions and objects appear by name, without their code."""
    if depth > DEPTH:
        raise ConfigError(f"A setting {TOO_DEEP}, so it cannot be recorded. Flatten it, or keep it in a closure.")
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {str(key): describe(item, depth + 1) for key, item in value.items()}
    if type(value) in (list, tuple):
        return [describe(item, depth + 1) for item in value]
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, Model | Run):
        return "<model in memory>"
    if hasattr(value, "tolist"):
        return value.tolist()
    function, settings = unbind(value)
    if settings:
        return {"name": describe(function, depth + 1)} | describe(settings, depth)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
        return {"name": describe(type(value))} | describe(fields, depth)
    if not hasattr(function, "__qualname__"):
        return f"<{type(function).__name__}>"
    for package in (*(f"jaxrl_llm.{name}" for name in _PUBLIC_MODULES), "optax"):
        if getattr(sys.modules.get(package), function.__name__, None) is function:
            return function.__name__  # A public name stays valid when the module that defines it moves.
    return by_file(f"{function.__module__}:{function.__qualname__}")
