"""What every kernel does on entry: convert its arrays, check their shapes, and check its settings."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.kernels.protocol import POLICY_OUTPUTS, VOCABULARY, is_setting

_LIVE = (*POLICY_OUTPUTS, "values", "log_ratio", "score")
_BROADCAST = ("advantage", "log_ratio")
_DTYPES: dict[str, Any] = dict.fromkeys(("mask", "keep", "correct", "truncated", "step_ends"), bool)
_DTYPES |= dict.fromkeys(("origin", "version", "group_ids", "clusters", "nodes", "turns", "roles"), jnp.int32)

# A setting's name means one kind of thing in every kernel and preset.
_RANGES: list[tuple[str, Callable[[float], bool], str]] = [
    ("low high clip_low clip_high clip value_clip", lambda x: x >= 0, "0 or more"),
    ("beta eps ddof weight nll_weight length_weight pretraining_weight", lambda x: 0 <= x < math.inf, "0 or more"),
    ("alpha limit warmup damping start shrink margin teacher_margin steer", lambda x: x >= 0, "0 or more"),
    ("good_weight bad_weight retain_weight centring sparsity rate", lambda x: 0 <= x < math.inf, "0 or more"),
    ("temperature", lambda x: 0 < x < math.inf, "above 0"),
    ("smoothing", lambda x: 0 <= x < 0.5, "0 or more, and below 0.5"),
    ("tau", lambda x: 0 < x < 1, "above 0 and below 1"),
    (
        "tau_positive tau_negative cap floor target horizon max_kl scale kappa half_life learning_rate_scale initial",
        lambda x: x > 0,
        "above 0",
    ),
    ("gamma lam mix on_policy", lambda x: 0 <= x <= 1, "from 0 to 1"),
    ("fraction buffer share backoff target_rate density", lambda x: 0 < x <= 1, "above 0 and at most 1"),
    ("dual", lambda x: x > 1, "above 1"),
    ("k rounds ratio length layers iterations tries patience every samples window", lambda x: x >= 1, "1 or more"),
]
_RULES = {name: (valid, rule) for names, valid, rule in _RANGES for name in names.split()}


def dtype_of(name: str) -> Any:
    return _DTYPES.get(name, jnp.float32)


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Give a function of JAX arrays the manners of a kernel.

    It then takes NumPy arrays and lists too, and refuses shapes that do not go together. Numbers arrive as float32 and
    flags as bool, zeroed where `mask` hides them. Only the model's outputs and what is made of them
    carry a gradient.
    """
    return _checked(function, ranges=False)


def builtin_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """`kernel`, which also holds each setting to the range that its name has in this package."""
    return _checked(function, ranges=True)


def _checked(function: Callable[..., Any], ranges: bool) -> Callable[..., Any]:
    signature = inspect.signature(function)
    settings = {name for name, parameter in signature.parameters.items() if is_setting(parameter)}

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        if ranges:
            check_settings(function.__name__, call.arguments)
        call.arguments.update(converted({name: x for name, x in call.arguments.items() if name not in settings}))
        return function(*call.args, **call.kwargs)

    return checked


def check_settings(owner: str, settings: Mapping[str, Any], error: type[Exception] = ValueError) -> None:
    for name, value in settings.items():
        if name in _RULES and isinstance(value, int | float) and not _RULES[name][0](value):
            raise error(f"{owner}'s {name} is {value}. It must be {_RULES[name][1]}.")


def check_positive(name: str, value: float) -> None:
    if isinstance(value, int | float) and value <= 0:
        raise ValueError(f"{name} is {value}. This loss needs it above 0.")


def check_choice(name: str, value: str, *choices: str) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}. It must be one of: {', '.join(choices)}.")


def converted(given: Mapping[str, Any]) -> dict[str, Array]:
    """Those of the given values that are arrays of the vocabulary."""
    names = [name for name in given if VOCABULARY.get(name) is not None or name in _BROADCAST]
    arrays = {n: _as_array(given[n], dtype_of(n)) for n in names if given[n] is not None}
    _check_shapes({name: array.shape for name, array in arrays.items()})
    for name, array in arrays.items():
        if name not in _DTYPES:
            if "mask" in arrays and VOCABULARY[name] in ("PGT", None) and array.shape == arrays["mask"].shape:
                array = jnp.where(arrays["mask"], array, 0.0)
            arrays[name] = array if name in _LIVE else jax.lax.stop_gradient(array)
    return arrays


def _as_array(x: Any, dtype: Any) -> Array:
    """Kernels call one another, so most arrays arrive converted, and `asarray` is slow to trace."""
    return x if isinstance(x, Array) and x.dtype == dtype and not jax.typeof(x).weak_type else jnp.asarray(x, dtype)


def _check_shapes(shapes: Mapping[str, tuple[int, ...]]) -> None:
    """The axes before the tokens' may be any, but must be the same in every array."""
    shapes = {name: shape for name, shape in shapes.items() if shape or name not in _BROADCAST}
    by_token = sorted((n for n in shapes if VOCABULARY[n] == "PGT"), key=lambda name: name != "mask")
    by_token += sorted((n for n in shapes if n in _BROADCAST), key=lambda n: (-len(shapes[n]), -shapes[n][-1]))
    first = next(iter(by_token or [name for name in shapes if VOCABULARY[name] in ("PG", "PGK")]), None)
    if first is None:
        return
    responses = shapes[first] if VOCABULARY[first] == "PG" else shapes[first][:-1]
    count = shapes.get("components", (None,))[-1:]
    for name, shape in shapes.items():
        axes = VOCABULARY[name]
        options: dict[str | None, list[Any]] = {
            "PGT": [shapes[first]],
            None: list(dict.fromkeys([shapes[first], (*responses, 1)])),
            "P": [responses[:-1]],
            "PG": [responses],
            "PGK": [(*responses, *count)],
            "K": [count if "components" in shapes else shape],
            "": [()],
        }
        if shape not in (allowed := options[axes]):
            hints = {None: f"for one per response, pass {name}[..., None]", "": "one number"}
            hint = hints.get(axes, f"[{', '.join(axes or ())}]")
            raise ValueError(
                f"{name} has shape {shape}, but with {first} of shape {shapes[first]} it must be "
                f"{' or '.join(map(str, allowed))}: {hint}."
            )
