"""Checking the arrays that a method is given, and handing each kernel those that it names."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl_llm.errors import ConfigError, suggest
from jaxrl_llm.kernels import VOCABULARY
from jaxrl_llm.parts import Part, call, name_of, required


def apply(kernel: Part, known: Mapping[str, Any]) -> Any:
    for name in required(kernel):
        need(name, kernel, known)
    return call(kernel, known)


def need(name: str, kernel: Part, known: Mapping[str, Any]) -> Any:
    if name not in known:
        other = " With beta=0 the method needs no reference." if name == "ref_logp" else ""
        raise ConfigError(f"The method's {name_of(kernel)} needs {name!r}: pass {name}=... by keyword.{other}")
    return known[name]


def per_token(name: str, array: ArrayLike, mask: Array) -> Array:
    """A part's result as [P, G, T] or [P, G, 1]."""
    array = jnp.asarray(array, jnp.float32)
    if array.shape == mask.shape[:2]:
        return array[..., None]
    if array.shape not in (mask.shape, (*mask.shape[:2], 1)):
        raise ConfigError(f"{name} has shape {array.shape}. It must be {mask.shape[:2]} or {mask.shape}.")
    return array


def _sum_components(components: Mapping[str, ArrayLike]) -> Array:
    """NaN only where every component is."""
    stacked = jnp.stack([jnp.asarray(component, jnp.float32) for component in components.values()])
    return jnp.where(jnp.isnan(stacked).all(0), jnp.nan, jnp.nansum(stacked, 0))


def prepare(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Check names and shapes, fold `keep` into the mask, and zero what the mask hides before any kernel sees it."""
    known = {name: value for name, value in arrays.items() if value is not None}
    if isinstance(known.get("rewards"), Mapping):
        known["rewards"] = _sum_components(known["rewards"])
    mask = jnp.asarray(known["mask"], bool)
    if mask.ndim != 3:
        raise ConfigError(f"mask has shape {mask.shape}. It must be [prompts, group, tokens]: reshape to 3 axes.")
    for name, value in known.items():
        if name not in VOCABULARY:
            raise ConfigError(f"{name!r} is not an array that a method can read. {suggest(name, VOCABULARY)}")
        if (axes := VOCABULARY[name]) is not None:
            known[name] = jnp.asarray(value, jnp.float32 if name == "rewards" else None)
            if known[name].shape != mask.shape[: len(axes)]:
                raise ConfigError(
                    f"{name} has shape {known[name].shape}, but with a mask of {mask.shape} it must be "
                    f"{mask.shape[: len(axes)]}: [{', '.join(axes)}]."
                )
    if "keep" in known:
        mask &= known["keep"].astype(bool)[..., None]
    for name, value in known.items():
        if VOCABULARY[name] == "PGT" and jnp.issubdtype(value.dtype, jnp.floating):
            known[name] = jnp.where(mask, value.astype(jnp.float32), 0.0)
    return known | {"mask": mask}
