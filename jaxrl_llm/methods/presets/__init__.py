"""The presets, which are functions that each build a published method, and the helpers that they share.

Each file holds one family of presets. A default is that of the paper or of its authors' code, unless the preset's
docstring says that it is this package's choice. The first line of that docstring is the description in
`jaxrl-llm methods`.
"""

import functools
from collections.abc import Callable
from typing import ParamSpec

import jax

from jaxrl_llm import kernels
from jaxrl_llm.errors import ConfigError, suggest
from jaxrl_llm.kernels.protocol import check_settings, is_traced, may_be_nonzero
from jaxrl_llm.methods.method import Method
from jaxrl_llm.parts import Part, bind, check_names, traits

P = ParamSpec("P")


def preset(parent: Part | None, *, alias: bool = False) -> Callable[[Callable[P, Method]], Callable[P, Method]]:
    """Return a decorator that makes a function a preset: it checks the settings, and names the method after itself.

    `parent` is the preset that this preset varies. `alias` says that the two train identically.
    """

    def decorate(function: Callable[P, Method]) -> Callable[P, Method]:
        @traits(preset=True, parent=parent, alias=alias)
        @functools.wraps(function)
        def build(*args: P.args, **settings: P.kwargs) -> Method:
            check_names(function, settings)
            check_settings(function.__name__, settings, ConfigError)
            try:
                return function(*args, **settings).replace(name=function.__name__)
            except jax.errors.ConcretizationTypeError as error:
                traced = " or ".join(name for name, value in settings.items() if is_traced(value))
                raise ConfigError(
                    f"{function.__name__}'s {traced} cannot be traced, because it decides which parts the method has "
                    "or what the loop does. Pass it as a plain number."
                ) from error
            except ValueError as error:
                raise ConfigError(str(error)) from None

        return build

    return decorate


def kl(kernel: Part, beta: float) -> tuple[Part, ...]:
    """Return the KL kernel with coefficient `beta`, or no kernel if `beta` is 0, so that no reference is loaded."""
    return (bind(kernel, beta=beta),) if may_be_nonzero(beta) else ()


def clip(low: float, high: float, dual: float | None = None) -> Part:
    """Return PPO's clipped surrogate with these bounds."""
    surrogate = bind(kernels.clipped, low=low, high=high)
    return surrogate if dual is None else bind(surrogate, dual=dual)


def chosen_nll(weight: float, reduction: str) -> tuple[Part, ...]:
    """Return the term that imitates each group's chosen response, or no term if `weight` is 0."""
    return (bind(kernels.chosen_nll, weight=weight, reduction=reduction),) if may_be_nonzero(weight) else ()


def choose[T](setting: str, value: str, /, **options: T) -> T:
    """Return the option that `value` names, or raise `ConfigError` about `setting` if there is none."""
    if value not in options:
        raise ConfigError(f"{setting} is {value!r}. {suggest(value, options)}")
    return options[value]
