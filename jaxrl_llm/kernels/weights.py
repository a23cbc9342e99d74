"""Reductions, as the weight of each token: loss = sum(weights * token losses).

Each takes `mask` [P, G, T] and returns [P, G, T]. Denominators omit responses with no token and are at least 1.
"""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl_llm.kernels.protocol import as_float, per_response


def _share(mask: ArrayLike, axes: tuple[int, ...]) -> Array:
    """Each token's share of the tokens along `axes`."""
    return as_float(mask) / jnp.maximum(as_float(mask).sum(axes, keepdims=True), 1)


def _occupied(mask: ArrayLike, axes: tuple[int, ...]) -> Array:
    """How many slices along `axes` hold a token."""
    return jnp.maximum(jnp.any(as_float(mask) > 0, axes).sum(), 1)


@per_response
def response_mean(mask: ArrayLike) -> Array:
    """Mean over a response's tokens, then over responses: 1 / (N * L_i)."""
    return _share(mask, (-1,)) / _occupied(mask, (-1,))


@per_response
def prompt_mean(mask: ArrayLike) -> Array:
    """Mean over a group's tokens, then over prompts."""
    return _share(mask, (-2, -1)) / _occupied(mask, (-2, -1))


@per_response
def token_mean(mask: ArrayLike) -> Array:
    """Mean over all tokens of the batch, so that long responses count more."""
    return _share(mask, tuple(range(jnp.ndim(mask))))


@per_response
def response_sum(mask: ArrayLike) -> Array:
    """Sum over a response's tokens, then mean over responses: 1 / N."""
    return as_float(mask) / _occupied(mask, (-1,))


@per_response
def constant(mask: ArrayLike, max_length: ArrayLike) -> Array:
    """`response_sum` over the generation limit: 1 / (N * L_max) (Liu et al. 2025, arXiv:2503.20783)."""
    return response_sum(mask) / as_float(max_length)
