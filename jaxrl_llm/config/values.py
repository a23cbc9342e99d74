"""Signatures are the schema: checking settings against a function's or a dataclass's annotations."""

import contextlib
import dataclasses
import inspect
import math
import numbers
import os
import re
import reprlib
import sys
import types
import typing
from collections.abc import Mapping
from typing import Annotated, Any

from jaxrl_llm.data.limits import check_setting
from jaxrl_llm.errors import ConfigError, suggest
from jaxrl_llm.parts import Part, spec_of, unbind

# What a key takes, where no type says it. docs/reference/config-keys.md shows the words.
Name = Annotated[Any, "name"]
Source = Annotated[Any, "source"]

_SHOWN = reprlib.Repr()
_SHOWN.maxstring = _SHOWN.maxother = 120
_WORDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text", type(None): "null"}
_BOOLEANS = {"yes": True, "on": True, "no": False, "off": False}


def named(value: Any, key: str, default: str | None = None) -> tuple[Any, dict[str, Any]]:
    """Split `{name: ..., settings}`. Anything but a mapping stands for `{name: ...}`."""
    settings = dict(value) if isinstance(value, Mapping) else {"name": value}
    if (name := settings.pop("name", default)) is None:
        raise ConfigError(f"{key} has no name. Set {key}.name.")
    return name, settings


def checked(function: Part, settings: Mapping[str, Any], key: str, also: tuple[str, ...] = ()) -> dict[str, Any]:
    """The settings as their annotated types. `also` names keys that the caller took out, to suggest."""
    known, hints, result = spec_of(function).parameters, _hints(unbind(function)[0]), {}
    for name, value in settings.items():
        path = f"{key}.{name}".lstrip(".")
        if name not in known and not spec_of(function).takes_anything:
            raise ConfigError(f"{path} is not a setting. {suggest(name, [*known, *also]) or f'{key} has none.'}")
        check_setting(value, path)
        result[name] = convert(value, hints.get(name, Any), path)
    return result


def build(kind: Any, value: Any, key: str) -> Any:
    """A dataclass from a mapping. Its own checks name a field, which gets `key` put in front."""
    if not isinstance(value, Mapping):
        if value is not None and "name" not in spec_of(kind).parameters:
            raise ConfigError(
                f"{key} is {_SHOWN.repr(value)}. It must be a mapping with keys from: {', '.join(spec_of(kind).parameters)}."
            )
        value = {} if value is None else {"name": value}
    settings = checked(kind, value, key)
    try:
        return kind(**settings)
    except ConfigError as error:
        raise ConfigError(f"{key}.{error}".lstrip(".")) from None


def convert(value: Any, hint: Any, key: str) -> Any:
    """`value` as the hinted type. Hints that are not plain data accept anything."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    options = arguments if origin in (typing.Union, types.UnionType) else (hint,)
    if value is None and type(None) in options:
        return None
    if dataclasses.is_dataclass(options[0]) and options[0].__module__.startswith("jaxrl_llm."):
        return value if isinstance(value, options[0]) else build(options[0], value, key)  # type: ignore[arg-type]
    if origin is tuple and arguments[-1:] == (...,):
        items = value if isinstance(value, list | tuple) else [] if value is None else [value]
        return tuple(convert(item, arguments[0], key) for item in items)
    if origin is dict and not isinstance(value, Mapping):
        raise ConfigError(f"{key} is {_SHOWN.repr(value)}. It must be a mapping, such as {{a: b}}.")
    if not all(option in _WORDS for option in options):
        return value
    for option in sorted(options, key=lambda option: option is not type(value)):
        if (converted := _scalar(value, option)) is not None:
            return converted
    raise ConfigError(f"{key} is {_SHOWN.repr(value)}. It must be {' or '.join(map(_WORDS.__getitem__, options))}.")


def _scalar(value: Any, kind: type) -> Any:
    if kind is bool:
        return value if isinstance(value, bool) else _BOOLEANS.get(value.lower()) if isinstance(value, str) else None
    if isinstance(value, bool):
        return None
    if kind is str:
        return str(value) if isinstance(value, str | int | os.PathLike) else None
    if isinstance(value, str) and re.fullmatch(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?", value):  # in quotes
        value = float(value)
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        return None
    if kind is type(None) or not isinstance(value, numbers.Real) or math.isnan(value):
        return None
    return kind(value) if kind is float or float(value).is_integer() else None


def _hints(function: Any) -> dict[str, Any]:
    owner = function if inspect.isroutine(function) or inspect.isclass(function) else function.__call__
    try:
        return typing.get_type_hints(owner)
    except Exception:  # some annotation names what is imported only for type checkers, so each is tried alone
        hints, names = dict[str, Any](), getattr(inspect.unwrap(owner), "__globals__", {})
        for name, hint in getattr(owner, "__annotations__", {}).items():
            with contextlib.suppress(Exception):
                hints |= typing.get_type_hints(types.SimpleNamespace(__annotations__={name: hint}), names)
        return hints
