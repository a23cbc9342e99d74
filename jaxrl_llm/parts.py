"""Parts: plain functions whose signatures say what they read and what can be set."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from jaxrl_llm.errors import ConfigError, suggest

Part = Callable[..., Any]
_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


@dataclasses.dataclass(frozen=True)
class Bound:
    """A function with some settings fixed. Unlike a closure, it prints, compares and serialises."""

    function: Part
    settings: tuple[tuple[str, Any], ...]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **dict(self.settings), **kwargs)

    def __repr__(self) -> str:
        return f"{name_of(self)}({', '.join(f'{key}={value!r}' for key, value in self.settings)})"


def bind(function: Part, /, **settings: Any) -> Bound:
    """Fix some of a part's settings.

    >>> from jaxrl_llm.kernels import clipped
    >>> bind(clipped, high=0.28)
    clipped(high=0.28)
    """
    function, earlier = unbind(function)
    check_names(function, settings)
    return Bound(function, tuple(sorted((earlier | settings).items())))


def check_names(function: Part, settings: Mapping[str, Any]) -> None:
    """Refuse a setting that the function does not take."""
    known = parameters(function)
    for key in settings:
        if key not in known and not takes_anything(function):
            raise ConfigError(f"{name_of(function)} has no setting {key!r}. {suggest(key, known)}")


def unbind(part: Part) -> tuple[Part, dict[str, Any]]:
    """The function under a part, and the settings bound to it."""
    if isinstance(part, Bound):
        return part.function, dict(part.settings)
    if isinstance(part, functools.partial) and not part.args:
        return part.func, dict(part.keywords)
    return part, {}


def name_of(part: Any) -> str:
    """A part's short name, for messages and metrics."""
    function = unbind(part)[0]
    return getattr(part, "__name__", None) or str(getattr(function, "__name__", type(function).__name__))


def parameters(part: Part) -> dict[str, inspect.Parameter]:
    """The parameters that can still be passed by name."""
    function, settings = unbind(part)
    found = inspect.signature(function).parameters
    return {name: p for name, p in found.items() if p.kind in _NAMED and name not in settings}


def required(part: Part) -> list[str]:
    """The parameters that the caller must supply."""
    return [name for name, p in parameters(part).items() if p.default is p.empty]


def takes_anything(part: Part) -> bool:
    """Whether the part has `**kwargs`."""
    return any(p.kind is p.VAR_KEYWORD for p in inspect.signature(unbind(part)[0]).parameters.values())


def call(part: Part, offered: Mapping[str, Any]) -> Any:
    """Call a part with those of the offered values that it names."""
    bound, wanted = unbind(part)[1], offered if takes_anything(part) else parameters(part)
    return part(**{name: offered[name] for name in wanted if name in offered and name not in bound})
