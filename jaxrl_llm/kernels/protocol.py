"""What a kernel may read, and what it may promise so that the loop can do less work.

What every kernel does on entry: convert its arrays, check their shapes, and check its settings.
"""

import enum
import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.parts import Scope, traits, traits_of

# Every array that a kernel may name, with its axes. None leaves the shape open.
VOCABULARY: dict[str, str | None] = {
    "logp": "PGT",  # the policy's log-prob at the sampling temperature; carries the gradient
    "old_logp": "PGT",  # the same before this batch's updates
    "sampler_logp": "PGT",  # the same as the sampler saw it
    "ref_logp": "PGT",  # the same under the reference
    "entropy": "PGT",  # of the policy over the vocabulary; carries the gradient
    "mean_logit": "PGT",  # the mean of the normalised logits of the tokenizer's tokens; carries the gradient
    "collision": "PGT",  # the sum of the policy's squared probabilities; carries the gradient
    "divergence": "PGT",  # between the policy and the reference over the vocabulary; carries the gradient
    "q": "PGT",  # the first Q head's value of the token, or a step head's logit; carries the gradient
    "twin_q": "PGT",  # the second Q head's; carries the gradient
    "q_gap": "PGT",  # logsumexp(Q) - Q of the token, summed over the heads; carries the gradient
    "target_q": "PGT",  # `q` by the heads' slow copies, the smaller of two
    "target_max": "PGT",  # the largest of those over the vocabulary
    "values": "PGT",  # a critic's output (by default of the state before the token) or a reward head's; has a gradient
    "old_values": "PGT",  # the same before this batch's updates
    "targets": "PGT",  # what the critic is fitted to
    "token_rewards": "PGT",  # with the response's reward on its last token, less the method's costs
    "step_rewards": "PGT",  # each step's weighted score on its last token; `rewards` includes their sum
    "step_ends": "PGT",  # those tokens
    "prefix_values": "PGT",  # the rollout's estimate of the reward to come, as the token's step begins
    "nodes": "PGT",  # in a tree, equal for the tokens of a stretch that responses share
    "turns": "PGT",  # which of its episode's turns the token is in, from 0
    "mask": "PGT",  # tokens that are trained on
    "origin": "PGT",  # an `Origin`
    "version": "PGT",  # steps finished when the token was sampled
    "rewards": "PG",  # NaN where no reward applies
    "components": "PGK",  # each reward function's own scores, unweighted
    "component_weights": "K",
    "baseline": "PG",  # a reward to compare with, from the rollout
    "win_rate": "PG",  # the chance of being preferred to a response of the group, itself included
    "clusters": "PG",  # equal where the rollout found responses alike; negative for one that is like no other
    "roles": "PG",  # the part that the policy played, such as a game's side
    "budgets": "P",  # the tokens that the prompt asked for, from the rollout
    "margins": "P",  # by which a pair's chosen response should win
    "mismatched": "PG",  # log pi - log pi_ref, summed over the response of the prompt before, after this prompt
    "score": "PG",  # from the method's `score`; carries the gradient
    "correct": "PG",
    "truncated": "PG",
    "keep": "PG",  # a dropped response leaves the loss and its denominators
    "group_ids": "PG",  # responses that share a baseline
    "advantage": None,  # [P, G, 1] or [P, G, T], from the method's `advantage`
    "log_ratio": None,  # [P, G, T] or [P, G, 1], from the method's `ratio`
    "max_length": "",  # the limit on generated tokens
    "progress": "",  # the share of the run's steps that are finished
    "state": None,  # a stateful part's own numbers, by name
    "key": None,
}
Q_OUTPUTS = ("q", "twin_q", "q_gap", "target_q", "target_max")
POLICY_OUTPUTS = ("logp", "entropy", "mean_logit", "collision", "divergence", *Q_OUTPUTS)  # an update changes them


class Origin(enum.IntEnum):
    """Where a token came from: the values of the array `origin`. Sampled and demonstration tokens are trained on."""

    PADDING = 0
    SAMPLED = 1
    INSERTED = 2  # seen by the model and never trained on, such as a tool's output
    DEMONSTRATION = 3


def is_setting(parameter: inspect.Parameter) -> bool:
    """Return whether a kernel's parameter is a setting, which is never filled with the array of its name.

    A setting has a default. Before the `*`, a default of None marks an optional array instead.
    """
    if parameter.default is parameter.empty:
        return False
    return parameter.kind is parameter.KEYWORD_ONLY or parameter.default is not None


def per_response[Kernel: Callable[..., Any]](kernel: Kernel) -> Kernel:
    """Promise that a response's result reads none of the model's outputs for another response.

    A loss made of such kernels needs one pass however it is split into microbatches. Without the promise
    the result is the same, for one more forward pass.
    """
    return traits(scope=Scope.RESPONSE)(kernel)


def per_group[Kernel: Callable[..., Any]](kernel: Kernel) -> Kernel:
    """Promise the same of groups. The loop then keeps each group in one microbatch, if it fits, for one pass."""
    return traits(scope=min(Scope.GROUP, traits_of(kernel).scope))(kernel)


def scales_with_advantage[Kernel: Callable[..., Any]](kernel: Kernel) -> Kernel:
    """Promise that a surrogate is 0 wherever the advantage is, so that such responses need not be computed."""
    return traits(scales_with_advantage=True)(kernel)


def per_minibatch[Kernel: Callable[..., Any]](kernel: Kernel) -> Kernel:
    """Ask that the loop compute the advantages for each minibatch apart, and not over the whole batch."""
    return traits(per_minibatch=True)(kernel)


def off_policy[Kernel: Callable[..., Any]](kernel: Kernel) -> Kernel:
    """Promise that a surrogate is right on any sampler's responses, so that a lag needs no importance weights."""
    return traits(off_policy=True)(kernel)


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
