"""From names to functions and back. A name is one of our exports, `package.module:function` or `file.py:function`."""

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

from jaxrl_llm.config.values import checked, named
from jaxrl_llm.data.limits import DEPTH, TOO_DEEP
from jaxrl_llm.errors import ConfigError, missing_path, suggest, summary
from jaxrl_llm.models.model import Model
from jaxrl_llm.parts import Part, bind, unbind
from jaxrl_llm.runs.run import Run

_PUBLIC = ("environments", "judges", "kernels", "methods", "prompts", "rewards", "rollouts", "tools")
_FILES: dict[str, str] = {}  # by the name of the module that a file was run as, its path as the config gave it


def exports(module: ModuleType) -> dict[str, Any]:
    """The functions and classes that a module exports."""
    return {name: getattr(module, name) for name in module.__all__ if callable(getattr(module, name))}


def functions(*modules: ModuleType) -> dict[str, Any]:
    """Return the plain functions that the modules hold, by name."""
    return {name: f for module in modules for name, f in vars(module).items() if inspect.isfunction(f)}


def is_function(name: Any) -> bool:
    """Whether it is meant as the user's function, where it could also be a path or a hub name.

    >>> [is_function(name) for name in ("my.py:brief", "my.py", "mine:brief", "runs/12:30/model", "gs://runs")]
    [True, True, True, False, False]
    """
    if not isinstance(name, str):
        return callable(name)
    source, _, attribute = name.rpartition(":")
    return (source or name).endswith(".py") or (bool(source) and attribute.isidentifier())


def resolve(name: Any, key: str, known: Mapping[str, Any]) -> Any:
    """What a name stands for. Anything but text stands for itself."""
    if not isinstance(name, str):
        return name
    source, colon, attribute = name.rpartition(":")
    if not colon:
        if name not in known:
            raise ConfigError(f"{key} {name!r} is not known. {suggest(name, known)} Yours is named file.py:function.")
        return known[name]
    module = _import(source, key)
    if not hasattr(module, attribute):
        functions = [n for n, value in vars(module).items() if callable(value) and not n.startswith("_")]
        raise ConfigError(f"{key} is {name!r}, but {source} has no {attribute!r}. {suggest(attribute, functions)}")
    return getattr(module, attribute)


def resolve_part(value: Any, key: str, known: Mapping[str, Any], also: tuple[str, ...] = ()) -> Part:
    """A function with its settings checked and bound."""
    name, settings = named(value, key)
    if not callable(function := resolve(name, key, known)):
        raise ConfigError(f"{key} is {name!r}, which is not a function. Name one, as in file.py:function.")
    return bind(function, **checked(function, settings, key, also)) if settings else function


def _import(source: str, key: str) -> ModuleType:
    path = Path(source).expanduser()
    if source.endswith(".py") and not path.is_file():
        raise missing_path(f"{key}'s file", path)
    try:
        if not source.endswith(".py"):
            return importlib.import_module(source)
        module = _run_file(path.resolve())
        _FILES[module.__name__] = source
        return module
    except Exception as error:  # importing runs the user's code
        raise ConfigError(f"{key} names {source}, which cannot be imported ({summary(error)}).") from error


def _run_file(path: Path) -> ModuleType:
    """Once for each version of the file. Its neighbours can be imported, as when it is run as a script."""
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


def by_file(name: str) -> str:
    """Return `module:function` as `file.py:function`, if the module is a file that a config has named.

    Such a module's own name changes when the file is edited or moved, and cannot be imported.
    """
    module, colon, function = name.partition(":")
    return f"{_FILES[module]}:{function}" if colon and module in _FILES else name


def describe(value: Any, depth: int = 0) -> Any:
    """Plain data for config.yaml. Functions and objects appear by name alone."""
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
    for package in (*(f"jaxrl_llm.{name}" for name in _PUBLIC), "optax"):
        if getattr(sys.modules.get(package), function.__name__, None) is function:
            return function.__name__  # which holds when the module that defines it moves
    return by_file(f"{function.__module__}:{function.__qualname__}")
