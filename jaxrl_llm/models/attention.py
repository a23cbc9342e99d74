"""Attention over packed rows, where key k is visible to query q when k <= q < end[k].

Rows are cut into blocks. In round j every block of queries meets the j-th block of keys that it can see, and
the softmax is merged as it goes. So hidden blocks cost nothing, and memory is linear in the row's length.

Axes: R rows, L tokens, K key heads, Q query heads per key head, H head size, N blocks of B tokens.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

HIDDEN = -1e30  # a score that no softmax notices; finite, so that a row of them gives no NaN


class Schedule(NamedTuple):
    """Which blocks meet. It depends on the mask alone, so all layers share it."""

    order: Array  # [R, N, N] each query block's key blocks, the visible ones first
    end: Array  # [R, N, B]
    rounds: Array  # [] the most key blocks that any query block sees


def schedule(end: Array, block: int) -> Schedule:
    block = math.gcd(end.shape[1], block)
    end = end.reshape(len(end), -1, block)
    index = jnp.arange(end.shape[1])
    visible = (index <= index[:, None]) & (end.max(-1)[:, None, :] > block * index[:, None])
    return Schedule(jnp.argsort(~visible, axis=-1), end, visible.sum(-1).max())


def contract(equation: str, left: Array, right: Array) -> Array:
    """A product in the precision of `right`, summed in float32. Accelerators would round float32 inputs unasked."""
    precision = jax.lax.Precision.HIGHEST if right.dtype == jnp.float32 else None
    return jnp.einsum(
        equation, left.astype(right.dtype), right, precision=precision, preferred_element_type=jnp.float32
    )


def packed_attention(q: Array, k: Array, v: Array, plan: Schedule) -> Array:
    """Attend with scaled queries [R, L, K, Q, H] to keys and values [R, L, K, H]."""
    rows, blocks, block = plan.end.shape

    def split(x: Array) -> Array:  # to [R, N, K, Q * B, H]
        x = x.reshape(rows, blocks, block, k.shape[2], -1, k.shape[3]).transpose(0, 1, 3, 4, 2, 5)
        return checkpoint_name(x.reshape(*x.shape[:3], -1, k.shape[3]), "attention")

    out = _blockwise(split(q), split(k), split(v), plan)
    return out.reshape(*out.shape[:3], -1, block, q.shape[-1]).transpose(0, 1, 4, 2, 3, 5).reshape(q.shape)


_take = jax.vmap(functools.partial(jnp.take, axis=0, mode="clip"))
_add = jax.vmap(lambda total, chosen, more: total.at[chosen].add(more, mode="promise_in_bounds"))


def _scores(q: Array, keys: Array, chosen: Array, end: Array) -> Array:
    """Masked scores [R, N, K, Q * B, B] of each query block against the key block chosen for it."""
    _, blocks, block = end.shape
    query = (block * jnp.arange(blocks)[:, None] + jnp.arange(q.shape[3]) % block)[..., None]
    key = (block * chosen[..., None] + jnp.arange(block))[:, :, None]
    visible = (key <= query) & (query < _take(end, chosen)[:, :, None])
    return jnp.where(visible[:, :, None], contract("rnkqh,rnksh->rnkqs", q, keys), HIDDEN)


def _forward(q: Array, k: Array, v: Array, plan: Schedule) -> tuple[Array, tuple]:
    def meet(turn: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        out, top, mass = carry
        chosen = plan.order[..., turn]
        scores = _scores(q, _take(k, chosen), chosen, plan.end)
        new_top = jnp.maximum(top, scores.max(-1, keepdims=True))
        weights, fade = jnp.exp(scores - new_top), jnp.exp(top - new_top)
        out = fade * out + contract("rnkqs,rnksh->rnkqh", weights, _take(v, chosen))
        return out, new_top, fade * mass + weights.sum(-1, keepdims=True)

    zero = jnp.zeros((*q.shape[:-1], 1))
    out, top, mass = jax.lax.fori_loop(0, plan.rounds, meet, (jnp.zeros(q.shape), zero + HIDDEN, zero))
    out, log_mass = checkpoint_name(((out / mass).astype(q.dtype), top + jnp.log(mass)), "attention")
    return out, (q, k, v, plan, out, log_mass)


def _backward(saved: tuple, d_out: Array) -> tuple:
    q, k, v, plan, out, log_mass = saved
    expected = (d_out.astype(jnp.float32) * out).sum(-1, keepdims=True)

    def meet(turn: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        d_q, d_k, d_v = carry
        chosen = plan.order[..., turn]
        keys = _take(k, chosen)
        weights = jnp.exp(_scores(q, keys, chosen, plan.end) - log_mass)
        d_scores = weights * (contract("rnkqh,rnksh->rnkqs", d_out, _take(v, chosen)) - expected)
        return (
            d_q + contract("rnkqs,rnksh->rnkqh", d_scores, keys),
            _add(d_k, chosen, contract("rnkqs,rnkqh->rnksh", d_scores, q)),
            _add(d_v, chosen, contract("rnkqs,rnkqh->rnksh", weights, d_out)),
        )

    zeros = (jnp.zeros(q.shape), jnp.zeros(k.shape), jnp.zeros(v.shape))
    return *(d.astype(q.dtype) for d in jax.lax.fori_loop(0, plan.rounds, meet, zeros)), None


@jax.custom_vjp
def _blockwise(q: Array, k: Array, v: Array, plan: Schedule) -> Array:
    return _forward(q, k, v, plan)[0]


_blockwise.defvjp(_forward, _backward)
