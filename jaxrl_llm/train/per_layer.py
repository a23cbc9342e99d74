"""Showing an optimizer each layer's weights as tensors of their own, though they are stored stacked.

LAMB, LARS and Fromage scale each tensor's update by that tensor's norm, which must not span the layers.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxrl_llm.models.network import Params

NEED_LAYERS_APART = (optax.lamb, optax.lars, optax.fromage)


def per_layer(inner: optax.GradientTransformation) -> optax.GradientTransformation:
    """Return the transformation as applied to unstacked layers. Its state stays stacked, like the weights."""

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        stacked = _is_stacked(params)
        apart = optax.tree.map_params(inner, _unstacked, state, stacked)
        updates, apart = inner.update(
            jax.tree.map(_unstacked, grads, stacked), apart, jax.tree.map(_unstacked, params, stacked)
        )
        return _restacked(grads, updates), _restacked(state, apart)

    return optax.GradientTransformation(inner.init, update)


def _is_stacked(params: Params) -> Params:
    return jax.tree.map_with_path(lambda path, _: jax.tree_util.DictKey("layers") in path, params)


def _unstacked(array: jax.Array, is_stacked: bool) -> jax.Array | list[jax.Array]:
    return list(array) if is_stacked else array


def _restacked(like: Any, apart: Any) -> Any:
    return jax.tree.map(lambda _, parts: jnp.stack(parts) if isinstance(parts, list) else parts, like, apart)
