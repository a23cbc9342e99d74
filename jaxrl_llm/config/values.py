"""Checks settings against the type hints of the function or dataclass that will receive them.

Signatures are the config's schema, so a user's own function is checked in the same way as a built-in one.
"""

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
from collections.abc import Callable, Mapping
from typing import Annotated, Any

from jaxrl_llm.config.trl_keys import advice_for
from jaxrl_llm.data.limits import check_setting
from jaxrl_llm.errors import ConfigError, suggest
from jaxrl_llm.parts import Part, spec_of

# A config value that may take several forms, such as a name, a mapping or a Python object.
Setting = Any
# The same, with the word that docs/reference/config-keys.md shows as the key's type.
Name = Annotated[Any, "name"]
Source = Annotated[Any, "source"]

_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 120
_TYPE_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text", type(None): "null"}
_BOOLEANS = {"yes": True, "on": True, "no": False, "off": False}


def named(value: object, key: str, default: str | None = None) -> tuple[Setting, dict[str, Setting]]:
    """Split `{name: ..., **settings}` into the name and the settings. Any other value is a name with no settings."""
    settings = dict(value) if isinstance(value, Mapping) else {"name": value}
    name = settings.pop("name", default)
    if name is None:
        raise ConfigError(f"{key} has no name. Set {key}.name.")
    return name, settings


def checked(function: Part, settings: Mapping[str, object], key: str, also: tuple[str, ...] = ()) -> dict[str, Setting]:
    """Return the settings converted to the types of the function's parameters, or raise `ConfigError`.

    `key` is where the settings stand in the config. `also` lists the keys that the caller handles itself, so that an
    error can suggest those too.
    """
    spec = spec_of(function)
    hints = _hints(spec.function)
    converted = {}
    for name, value in settings.items():
        path = f"{key}.{name}".lstrip(".")
        if name not in spec.parameters and not spec.takes_anything:
            advice = advice_for(key, name) or suggest(name, [*spec.parameters, *also]) or f"{key} has none."
            raise ConfigError(f"{path} is not a setting. {advice}")
        check_setting(value, path)
        converted[name] = convert(value, hints.get(name, object), path)
    return converted


def build[T](kind: Callable[..., T], value: object, key: str) -> T:
    """Return the dataclass `kind`, built from a mapping of its fields or from a bare `name`.

    An error from the dataclass's own checks must start with a field's name, because `key` is put in front of it.
    """
    if not isinstance(value, Mapping):
        fields = spec_of(kind).parameters
        if value is not None and "name" not in fields:
            raise ConfigError(
                f"{key} is {_SHORT.repr(value)}. It must be a mapping with keys from: {', '.join(fields)}."
            )
        value = {} if value is None else {"name": value}
    settings = checked(kind, value, key)
    try:
        return kind(**settings)
    except ConfigError as error:
        raise ConfigError(f"{key}.{error}".lstrip(".")) from None


def as_list(value: object) -> list[Setting]:
    """Return a setting that takes a list as a list. A single value is a list of one, and null is an empty list."""
    if isinstance(value, list | tuple):
        return list(value)
    return [] if value is None else [value]


def convert(value: object, hint: object, key: str) -> Setting:
    """Return `value` as the hinted type, or raise `ConfigError`. A hint that is not plain data accepts any value."""
    origin = typing.get_origin(hint)
    arguments = typing.get_args(hint)
    options: tuple[Any, ...] = arguments if origin in (typing.Union, types.UnionType) else (hint,)
    if value is None and type(None) in options:
        return None
    if _is_section(options[0]):
        return value if isinstance(value, options[0]) else build(options[0], value, key)
    if origin is tuple and arguments[-1:] == (...,):
        return tuple(convert(item, arguments[0], key) for item in as_list(value))
    if origin is dict and not isinstance(value, Mapping):
        raise ConfigError(f"{key} is {_SHORT.repr(value)}. It must be a mapping, such as {{a: b}}.")
    if not all(option in _TYPE_NAMES for option in options):
        return value
    for option in sorted(options, key=lambda option: option is not type(value)):  # The value's own type comes first.
        converted = _scalar(value, option)
        if converted is not None:
            return converted
    expected = " or ".join(_TYPE_NAMES[option] for option in options)
    raise ConfigError(f"{key} is {_SHORT.repr(value)}. It must be {expected}.")


def _is_section(hint: object) -> bool:
    """Return whether a hint is one of this package's dataclasses, which a config writes as a nested mapping."""
    return dataclasses.is_dataclass(hint) and hint.__module__.startswith("jaxrl_llm.")


def _scalar(value: object, kind: type) -> object:
    """Return the value as a bool, str, int or float, or None if it does not stand for one."""
    if kind is bool and isinstance(value, str):
        return _BOOLEANS.get(value.lower())
    if kind is bool or isinstance(value, bool):
        return value if kind is bool and isinstance(value, bool) else None
    if kind is str:
        return str(value) if isinstance(value, str | int | os.PathLike) else None
    if isinstance(value, str) and re.fullmatch(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?", value):  # A quoted number.
        value = float(value)
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        return None
    if kind is type(None) or not isinstance(value, numbers.Real) or math.isnan(value):
        return None
    return kind(value) if kind is float or float(value).is_integer() else None


def _hints(function: Any) -> dict[str, object]:
    """Return the type hints of a function, a class or a callable object, leaving out any that cannot be evaluated."""
    owner = function if inspect.isroutine(function) or inspect.isclass(function) else function.__call__
    with contextlib.suppress(Exception):
        return typing.get_type_hints(owner)
    # Some annotation names a thing that is imported only for type checkers, so each annotation is tried alone.
    hints: dict[str, object] = {}
    namespace = getattr(inspect.unwrap(owner), "__globals__", {})
    for name, hint in getattr(owner, "__annotations__", {}).items():
        with contextlib.suppress(Exception):
            hints |= typing.get_type_hints(types.SimpleNamespace(__annotations__={name: hint}), namespace)
    return hints
