"""Merging models that were trained separately from one base model.

The two methods are TIES (arXiv:2306.01708) and weighted averaging (arXiv:2306.04488).
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.models.model import Model
from jaxrl_llm.models.weight_table import Weight


def ties(changes: Array, density: float) -> Array:
    """Return the TIES merge [...] of several models' changes to one tensor, `changes` [models, ...].

    Each change keeps the fraction `density` of its entries that are largest in magnitude. At each position, the kept
    entries that have the sign of their sum are then averaged.

    >>> ties(jnp.array([[5.0, -2, 1, 0], [3, 6, -1, 0]]), 0.5).tolist()
    [4.0, 6.0, 0.0, 0.0]
    """
    flat = changes.reshape(len(changes), -1)
    keep_count = max(int(density * flat.shape[1] * (1 + 1e-9)), 1)
    threshold = jnp.sort(jnp.abs(flat), -1)[:, -keep_count, None]
    kept = jnp.where(jnp.abs(flat) >= threshold, flat, 0.0)
    agree = jnp.where(kept.sum(0) < 0, kept < 0, kept > 0)
    return ((agree * kept).sum(0) / jnp.maximum(agree.sum(0), 1)).reshape(changes.shape[1:])


def merge(
    models: Sequence[Model], base: Model | None, density: float, scale: float, weights: Sequence[float] | None
) -> Model:
    """Return one model, with no adapter, that is `base` plus `scale` times the merged changes of `models`.

    With `weights` the models are averaged. Otherwise TIES merges them, and trims each stored tensor by itself. If
    `base` is None, the base is the frozen model under the first model's adapter.
    """
    first = models[0]
    decoder = dataclasses.replace(first.decoder, lora=None, quantize=None, exact_in="float32")

    def merged_weight(path: tuple, weight: Weight, leaf: jax.ShapeDtypeStruct) -> Array:
        keys = tuple(key.key for key in path)

        def compute(models: Sequence[Model], base: Model) -> Array:
            def merged_layer(number: Array | None) -> Array:
                start = base.merged(keys, number).astype(jnp.float32)
                if weights is not None:
                    mixed = sum(
                        share * model.merged(keys, number) for share, model in zip(weights, models, strict=True)
                    )
                    return scale * mixed + (1 - scale) * start
                changes = jnp.stack([model.merged(keys, number) - start for model in models])
                merge_tensor = functools.partial(ties, density=density)
                if weight.stacked > 1:  # Each expert is a stored tensor of its own.
                    return start + scale * jax.vmap(merge_tensor, 1)(changes)
                return start + scale * merge_tensor(changes)

            return jax.lax.map(merged_layer, jnp.arange(weight.shape[0])) if weight.stacked else merged_layer(None)

        return jax.jit(compute, out_shardings=leaf.sharding)(
            models, base or Model(first.base or {}, decoder, first.files)
        )

    return Model(
        jax.tree.map_with_path(merged_weight, decoder.table(), decoder.abstract_params()), decoder, first.files
    )
