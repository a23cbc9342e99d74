"""Checking the arrays that a method is given, and handing each kernel those that it names."""

import difflib
from collections.abc import Mapping
from typing import Any, Protocol, TypeGuard

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl_llm.errors import ConfigError, suggest
from jaxrl_llm.kernels import VOCABULARY
from jaxrl_llm.kernels.protocol import converted, is_setting
from jaxrl_llm.parts import Part, call, name_of, spec_of

_FROM_REWARDS = ("components", "token_rewards", "correct", "win_rate")
_HINTS = {
    "ref_logp": " It is `logp` under the reference. A policy gradient with beta=0 needs none.",
    "divergence": " kernels.jensen_shannon gives it from two models' logits.",
    "mismatched": " It is [P, G]: the summed log-ratio of each prompt with another prompt's response.",
    "baseline": " In training it comes from the rollout.",
    "clusters": " rewards.cluster gives a group's.",
    "step_rewards": " It is [P, G, T], with each step's score on its last token.",
}


class Stateful(Protocol):
    """A kernel that keeps numbers from one step to the next."""

    def init(self) -> Any: ...
    def update(self, *args: Any, **kwargs: Any) -> Any: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...


def is_stateful(part: Part) -> TypeGuard[Stateful]:
    return hasattr(part, "init") and hasattr(part, "update")


def array_names(kernel: Part) -> list[str]:
    """Return the arrays that a kernel's signature asks for."""
    return [
        name
        for name, parameter in spec_of(kernel).parameters.items()
        if name in VOCABULARY and not is_setting(parameter)
    ]


def apply(kernel: Part, known: Mapping[str, Any], renew: bool = False) -> Any:
    """The kernel's result or, with `renew`, its next state. A stateful one sees only its own state."""
    if is_stateful(kernel):
        known = {**known, "state": known["state"][name_of(kernel)]}
    function = kernel.update if renew else kernel  # type: ignore[attr-defined]
    for name in spec_of(function).required:
        if name not in known:
            name = "rewards" if name in _FROM_REWARDS else name
            raise ConfigError(
                f"The method's {name_of(kernel)} needs {name!r}: pass {name}=... by keyword.{_HINTS.get(name, '')}"
            )
    settings = {name for name, parameter in spec_of(function).parameters.items() if is_setting(parameter)}
    return call(function, {name: array for name, array in known.items() if name not in settings})


def check_signature(kernel: Part) -> None:
    """Refuse a parameter that asks for an array which does not exist, even if the kernel could do without it."""
    for name, parameter in spec_of(kernel).parameters.items():
        if name in VOCABULARY or is_setting(parameter):
            continue
        if parameter.default is parameter.empty:
            fix = "If it is a setting, fix it with bind."
        elif difflib.get_close_matches(name, VOCABULARY, cutoff=0.8):
            fix = "It would always be None. If it is a setting, put it after a * in the signature."
        else:
            continue
        raise ConfigError(
            f"{name_of(kernel)} takes {name!r}, which is not an array that a kernel can read. "
            f"{fix} {suggest(name, VOCABULARY)}"
        )


def per_token(name: str, array: ArrayLike, mask: Array) -> Array:
    """A part's result as [P, G, T] or [P, G, 1]."""
    array = jnp.asarray(array, jnp.float32)
    if array.shape == mask.shape[:2]:
        return array[..., None]
    if array.shape == mask.shape[:1]:
        return jnp.broadcast_to(array[:, None, None], (*mask.shape[:2], 1))
    if array.shape not in (mask.shape, (*mask.shape[:2], 1)):
        raise ConfigError(
            f"{name} has shape {array.shape}. It must be {mask.shape[:1]}, {mask.shape[:2]} or {mask.shape}."
        )
    return array


def prepare(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Check names and shapes, fold `keep` into the mask, and zero what the mask hides before any kernel sees it."""
    known = {name: value for name, value in arrays.items() if value is not None}
    for name in known:
        if name not in VOCABULARY:
            raise ConfigError(f"{name!r} is not an array that a method can read. {suggest(name, VOCABULARY)}")
    mask = known["mask"] = jnp.asarray(known["mask"], bool)
    if mask.ndim != 3:
        raise ConfigError(f"mask has shape {mask.shape}. It must be [prompts, group, tokens]: reshape to 3 axes.")
    if "advantage" in known:
        known["advantage"] = per_token("advantage", known["advantage"], mask)
    try:
        if isinstance(known.get("rewards"), Mapping):
            scores = [converted({"mask": mask, "rewards": each})["rewards"] for each in known.pop("rewards").values()]
            known["components"] = jnp.stack(scores, -1)
        if "keep" in known:
            known["mask"] = mask & converted({"mask": mask, "keep": known["keep"]})["keep"][..., None]
        known |= converted(known)
    except ValueError as error:
        raise ConfigError(str(error)) from None
    if "step_rewards" in known and "components" not in known:
        known.setdefault("rewards", known["step_rewards"].sum(-1))
    if "rewards" in known:
        known.setdefault("components", known["rewards"][..., None])
    if "components" in known:
        known.setdefault("component_weights", jnp.ones(known["components"].shape[-1]))
        weighted = known["components"] * known["component_weights"]
        known.setdefault("rewards", jnp.where(jnp.isnan(weighted).all(-1), jnp.nan, jnp.nansum(weighted, -1)))
    return known


def only_scored(known: dict[str, Any]) -> dict[str, Any]:
    """With the responses that have no reward masked."""
    return known | {"mask": known["mask"] & ~jnp.isnan(known["rewards"])[..., None]} if "rewards" in known else known
