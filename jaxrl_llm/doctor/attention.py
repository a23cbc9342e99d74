"""The check of the learner's attention, on rows that hold forests.

Axes: R rows, L tokens, K key heads, Q query heads per key head, H head size.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_llm.doctor.comparison import TOLERANCES, Comparison, normal, with_gradients
from jaxrl_llm.models.attention import attention_choice, packed_attention
from jaxrl_llm.models.network import Network

_SCORE_SPREAD = 2.0  # A few keys then have most of a query's weight, and losing one shows.
_CAP = 3.0  # Low enough to bend those scores.
# Nodes in depth-first order, as (share of the row, parent): a tree of three levels, a lone sequence, and a group.
_FOREST = ((0.2, None), (0.11, 0), (0.19, 1), (0.03, 1), (0.13, 0), (0.1, None), (0.05, None), (0.07, 6), (0.09, 6))


def attention_comparison(network: Network, length: int, *, limited: bool) -> Comparison:
    """Compare packed attention in value and gradient. If `limited`, it has a sliding window and a soft cap."""
    window, cap = window_and_cap(length, limited)
    positions, end = _rows(length)
    random = np.random.default_rng(0)
    q, k, v = random_heads(random, network, positions.shape, network.dtype)

    def kernel(q: Array, k: Array, v: Array, positions: Array, end: Array, window: Array | None) -> Array:
        return packed_attention(positions, end, network.mesh, network.attention, cap)(q, k, v, window)

    def reference(q: Array, k: Array, v: Array, positions: Array, end: Array, window: Array | None) -> Array:
        places = jnp.arange(length)
        visible = (places <= places[:, None]) & (places[:, None] < end[:, None])
        return jax.vmap(functools.partial(dense_attention, window=window, cap=cap))(q, k, v, visible, positions)

    return Comparison(
        with_gradients(kernel, "q", "k", "v"),
        with_gradients(reference, "q", "k", "v"),
        (normal(random, q.shape, network.dtype), q, k, v, positions, end, window and np.int32(window)),
        TOLERANCES[network.dtype],
        *attention_choice(network),
    )


def dense_attention(q: Array, k: Array, v: Array, visible: Array, positions: Array, window: Any, cap: Any) -> Array:
    """Attend with q [L, K, Q, H] to k and v [L, K, H], by one softmax over all that `visible` [L, L] allows."""
    scores = jnp.einsum("ikqh,jkh->kqij", q, k)
    if cap is not None:
        scores = cap * jnp.tanh(scores / cap)
    if window is not None:
        visible &= positions[:, None] - positions < window
    return jnp.einsum("kqij,jkh->ikqh", jax.nn.softmax(jnp.where(visible, scores, -jnp.inf)), v)


def window_and_cap(length: int, limited: bool) -> tuple[int | None, float | None]:
    """Return a window that ends inside a block and a soft cap, or neither."""
    return (length // 7, _CAP) if limited else (None, None)


def random_heads(
    random: np.random.Generator, network: Network, shape: tuple[int, ...], key_dtype: str
) -> tuple[np.ndarray, ...]:
    """Draw scaled queries [*shape, K, Q, H], and keys and values [*shape, K, H] that `key_dtype` holds exactly."""
    a = network.architecture
    scale = _SCORE_SPREAD / a.head_size**0.5
    q = normal(random, (*shape, a.kv_heads, a.heads // a.kv_heads, a.head_size), network.dtype, scale)
    k, v = normal(random, (2, *shape, a.kv_heads, a.head_size), key_dtype).astype(q.dtype)
    return q, k, v


def _rows(length: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions and ends [2, L] of a padded forest, and of one sequence that fills its row."""
    positions = np.stack([np.zeros(length), np.arange(length)]).astype(np.int32)
    end = np.stack([np.arange(length) + 1, np.full(length, length)]).astype(np.int32)
    paths: list[np.ndarray] = []  # Each node's places in the row, after those of its ancestors.
    start = 0
    for share, parent in _FOREST:
        stop = start + int(share * length)
        path = np.r_[np.arange(0) if parent is None else paths[parent], start:stop]
        positions[0, path] = np.arange(len(path))
        end[0, path] = stop
        paths.append(path)
        start = stop
    return positions, end
