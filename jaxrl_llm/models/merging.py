"""Merging models that were trained apart from one base, by TIES (arXiv:2306.01708) or averaging (arXiv:2306.04488)."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.models.architecture import Weight
from jaxrl_llm.models.model import Model


def ties(changes: Array, density: float) -> Array:
    """From [models, ...] to [...]. Each change keeps its largest entries; those of the sum's sign are averaged.

    >>> ties(jnp.array([[5.0, -2, 1, 0], [3, 6, -1, 0]]), 0.5).tolist()
    [4.0, 6.0, 0.0, 0.0]
    """
    flat = changes.reshape(len(changes), -1)
    least = jnp.sort(jnp.abs(flat), -1)[:, -max(int(density * flat.shape[1] * (1 + 1e-9)), 1), None]
    kept = jnp.where(jnp.abs(flat) >= least, flat, 0.0)
    agree = jnp.where(kept.sum(0) < 0, kept < 0, kept > 0)
    return ((agree * kept).sum(0) / jnp.maximum(agree.sum(0), 1)).reshape(changes.shape[1:])


def merge(
    models: Sequence[Model], base: Model | None, density: float, scale: float, weights: Sequence[float] | None
) -> Model:
    """A model with no adapter. Each stored tensor is trimmed by itself. Without `base`, it is the adapters' own."""
    first = models[0]
    decoder = dataclasses.replace(first.decoder, lora=None, exact_in="float32")

    def merged(path: tuple, weight: Weight, leaf: jax.ShapeDtypeStruct) -> Array:
        keys = tuple(key.key for key in path)

        def compute(models: Sequence[Model], base: Model) -> Array:
            def layer(number: Array | None) -> Array:
                start = base.merged(keys, number).astype(jnp.float32)
                if weights is not None:
                    mixed = sum(w * model.merged(keys, number) for w, model in zip(weights, models, strict=True))
                    return scale * mixed + (1 - scale) * start
                changes = jnp.stack([model.merged(keys, number) - start for model in models])
                each = functools.partial(ties, density=density)
                return start + scale * (jax.vmap(each, 1) if weight.stacked > 1 else each)(changes)

            return jax.lax.map(layer, jnp.arange(weight.shape[0])) if weight.stacked else layer(None)

        return jax.jit(compute, out_shardings=leaf.sharding)(
            models, base or Model(first.base or {}, decoder, first.files)
        )

    return Model(jax.tree.map_with_path(merged, decoder.table(), decoder.abstract_params()), decoder, first.files)
