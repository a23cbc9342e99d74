"""The presets, by family. Defaults are the papers' or their authors' code's; a docstring says where one is ours."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

from jaxrl_llm import kernels
from jaxrl_llm.errors import ConfigError, suggest
from jaxrl_llm.kernels.protocol import check_settings
from jaxrl_llm.methods.method import Method
from jaxrl_llm.parts import Part, bind, check_names, traits

P = ParamSpec("P")


def preset(parent: Part | None, *, alias: bool = False) -> Callable[[Callable[P, Method]], Callable[P, Method]]:
    """Name the method after its function, check its settings, and record what it varies. An alias trains the same."""

    def decorate(function: Callable[P, Method]) -> Callable[P, Method]:
        @traits(preset=True, parent=parent, alias=alias)
        @functools.wraps(function)
        def build(*args: Any, **settings: Any) -> Method:
            check_names(function, settings)
            check_settings(function.__name__, settings, ConfigError)
            try:
                return function(*args, **settings).replace(name=function.__name__)
            except ValueError as error:
                raise ConfigError(str(error)) from None

        return build

    return decorate


def kl(kernel: Part, beta: float) -> tuple[Part, ...]:
    """No part at all when `beta` is 0, so that no reference is loaded."""
    return (bind(kernel, beta=beta),) if beta else ()


def clip(low: float, high: float, dual: float | None = None) -> Part:
    surrogate = bind(kernels.clipped, low=low, high=high)
    return surrogate if dual is None else bind(surrogate, dual=dual)


def chosen_nll(weight: float, reduction: str) -> tuple[Part, ...]:
    return (bind(kernels.chosen_nll, weight=weight, reduction=reduction),) if weight else ()


def choose[T](setting: str, value: str, /, **options: T) -> T:
    if value not in options:
        raise ConfigError(f"{setting} is {value!r}. {suggest(value, options)}")
    return options[value]
