"""Finds the user's functions and classes in a config and digests them, so that a resume notices an edit.

`runs/function_digests.py` says what a digest covers.
"""

import collections
import contextlib
import dataclasses
import sys
from collections.abc import Iterator, Mapping
from types import FunctionType, MethodType

from jaxrl_llm.config.names import resolve
from jaxrl_llm.config.values import Setting
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.parts import name_of, unbind
from jaxrl_llm.runs.function_digests import function_digest, is_user_code

# The keys whose code decides what a step learns.
KEYS = ("reward", "method", "judge", "tools", "environment", "agent")
_MAX_DEPTH = 64


def code_digests(keys: Mapping[str, object]) -> dict[str, str]:
    """Return a digest for each of the user's functions and classes in a config, by a name such as "reward brief"."""
    digests = {}
    for key in KEYS:
        counts: collections.Counter[str] = collections.Counter()
        for function in _user_functions(keys.get(key), 0):
            name = name_of(function)
            counts[name] += 1
            numbered = name if counts[name] == 1 else f"{name} {counts[name]}"
            digests[f"{key} {numbered}"] = function_digest(function)
    return digests


def _user_functions(value: Setting, depth: int) -> Iterator[object]:
    """Yield the functions, classes and callable objects in a setting that do not come from this package."""
    function, settings = unbind(value)
    children: list[object] = []
    if isinstance(value, str):
        source = value.rpartition(":")[0]
        if source.endswith(".py") or source in sys.modules:
            with contextlib.suppress(ConfigError):  # The value is only text, or its own key reports the fault.
                resolved = resolve(value, "", {})
                children = [resolved] if callable(resolved) else []
    elif isinstance(value, dict | list | tuple):
        children = list(value.values() if isinstance(value, dict) else value)
    elif function is not value:
        children = [function, settings]
    else:
        if not _is_ours(value) and (callable(value) or is_user_code(type(value))):
            yield value
        # A dataclass's fields may hold functions too, unless it is a model.
        if dataclasses.is_dataclass(value) and not isinstance(value, type) and not hasattr(value, "params"):
            children = [getattr(value, field.name) for field in dataclasses.fields(value) if field.init]
    if depth < _MAX_DEPTH:
        for child in children:
            yield from _user_functions(child, depth + 1)


def _is_ours(value: object) -> bool:
    definition = value if isinstance(value, FunctionType | MethodType | type) else type(value)
    return str(definition.__module__).partition(".")[0] == "jaxrl_llm"
