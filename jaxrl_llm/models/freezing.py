"""Which of a model's trainable weights stay as they are: those that `model.freeze` names, and buffers.

A mask has one boolean for each tensor of a checkpoint, and True means frozen. For a stacked weight it has the stacked
axes, and is padded with axes of size 1 so that it broadcasts against the weight.
"""

import fnmatch
import functools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_llm.errors import ConfigError
from jaxrl_llm.models.weight_table import BUFFERS, Table, Weight, role

Masks = Mapping[tuple[str, ...], np.ndarray]  # The keys are paths in a table. A weight with nothing frozen has no mask.


def frozen_masks(table: Table, patterns: Sequence[str]) -> Masks:
    """Return the mask of each weight of the table in which something is frozen."""
    masks = {}
    for keys, weight in jax.tree.leaves_with_path(table):
        path = path_names(keys)
        mask = _mask(weight, ("*",) if role(path[-1]) in BUFFERS else tuple(patterns))
        if mask.any():
            masks[path] = mask
    return masks


def check_patterns(table: Table, patterns: Sequence[str]) -> None:
    """Raise `ConfigError` if a pattern matches no weight of the table, or if the patterns leave nothing to train."""
    weights = jax.tree.leaves(table)
    for pattern in patterns:
        if not any(_mask(weight, (pattern,)).any() for weight in weights):
            names = dict.fromkeys(weight.stored_name(*[0] * weight.stacked) for weight in (weights[0], weights[-1]))
            raise ConfigError(
                f"model.freeze has {pattern!r}, which matches none of the weights that would be trained. Give whole "
                f"parts of a weight's name, which looks like {' or '.join(names)}."
            )
    masks = frozen_masks(table, patterns)
    if len(masks) == len(weights) and all(mask.all() for mask in masks.values()):
        raise ConfigError(f"model.freeze is {list(patterns)}, which leaves no weight to train. Remove a pattern.")


def path_names(keys: jax.tree_util.KeyPath) -> tuple[str, ...]:
    """Return a path in a pytree of dicts as the dicts' keys."""
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


def without_gradient(array: Array, mask: Array) -> Array:
    """Return `array`, whose gradient is 0 wherever `mask` is True."""
    return jnp.where(mask, jax.lax.stop_gradient(array), array)


def restore_frozen[Tree](new: Tree, old: Tree, masks: Masks) -> Tree:
    """Return the weights `new`, with the values of `old` wherever a mask is True."""

    def choose(keys: jax.tree_util.KeyPath, new: Array, old: Array) -> Array:
        mask = masks.get(path_names(keys))
        return new if mask is None else jnp.where(mask, old, new)

    return jax.tree.map_with_path(choose, new, old)


@functools.lru_cache(maxsize=1024)
def _mask(weight: Weight, patterns: tuple[str, ...]) -> np.ndarray:
    """Return which of a weight's tensors a pattern matches. A pattern must match whole dot-separated parts."""
    mask = np.zeros(weight.shape[: weight.stacked], bool)
    for position in np.ndindex(mask.shape) if patterns else ():
        name = f".{weight.stored_name(*position)}."
        mask[position] = any(fnmatch.fnmatchcase(name, f"*.{pattern}.*") for pattern in patterns)
    return mask.reshape(mask.shape + (1,) * (len(weight.shape) - weight.stacked))
