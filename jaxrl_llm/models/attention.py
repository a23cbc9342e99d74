"""Attention over packed rows, where key k is visible to query q when k <= q < end[k].

Queries are cut into blocks. Outside itself, a block can see only the ancestors of its first token, so each gathers
its visible keys, a chunk per round, and merges the softmax as it goes. Hidden keys cost nothing, and only one
round's scores exist at a time.

Axes: R rows, L tokens, K key heads, Q query heads per key head, H head size, N blocks of B tokens, C keys a round.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

HIDDEN = -1e30  # a score that no softmax notices; finite, so that a row of them gives no NaN


class Schedule(NamedTuple):
    """Which keys each block meets. It depends on the mask alone, so all layers share it."""

    keys: Array  # [most rounds, R, N, C] places in the row, the visible ones first
    ends: Array  # the same keys' `end`, or 0 where the block has no more
    rounds: Array  # [] how many the block with most keys needs


def schedule(end: Array, block: int, chunk: int) -> Schedule:
    length, block = end.shape[1], math.gcd(end.shape[1], block)
    starts, chunk = jnp.arange(0, length, block)[:, None], min(chunk, length)
    seen = ((jnp.arange(length) < starts + block) & (end[:, None] > starts)).cumsum(-1)
    wanted = jnp.arange(length + -length % chunk) + 1
    keys = jax.vmap(jax.vmap(lambda counts: jnp.searchsorted(counts, wanted)))(seen)
    ends = jax.vmap(lambda row, at: row.at[at].get(mode="fill", fill_value=0))(end, keys)

    def by_round(x: Array) -> Array:
        return jnp.moveaxis(x.reshape(*x.shape[:2], -1, chunk), 2, 0)

    return Schedule(by_round(jnp.minimum(keys, length - 1)), by_round(ends), -(-seen[..., -1].max() // chunk))


def contract(equation: str, left: Array, right: Array) -> Array:
    """A product in the precision of `right`, summed in float32. Accelerators would round float32 inputs unasked."""
    precision = jax.lax.Precision.HIGHEST if right.dtype == jnp.float32 else None
    return jnp.einsum(
        equation, left.astype(right.dtype), right, precision=precision, preferred_element_type=jnp.float32
    )


def packed_attention(q: Array, k: Array, v: Array, plan: Schedule) -> Array:
    """Attend with scaled queries [R, L, K, Q, H] to keys and values [R, L, K, H]."""
    q, k, v = checkpoint_name(tuple(x.swapaxes(1, 2) for x in (q, k, v)), "attention")
    blocks = q.reshape(*q.shape[:2], plan.keys.shape[2], -1, q.shape[-1])  # [R, K, N, B * Q, H]
    return _blockwise(blocks, k, v, plan).reshape(q.shape).swapaxes(1, 2)


def _take(x: Array, keys: Array) -> Array:
    """From [R, K, L, H] to [R, K, N, C, H]."""
    return jax.vmap(jax.vmap(lambda x, at: x.at[at].get(mode="promise_in_bounds"), (0, None)))(x, keys)


def _add(total: Array, keys: Array, more: Array) -> Array:
    """The reverse of `_take`, onto a running total."""
    add = jax.vmap(lambda x, at, more: x.at[at].add(more, mode="promise_in_bounds"), (0, None, 0))
    return jax.vmap(add)(total, keys, more)


def _bias(plan: Schedule, turn: Array, q: Array, k: Array) -> Array:
    """[R, 1, N, B * Q, C]: 0 where the round's key is visible."""
    blocks, size = q.shape[2:4]
    query = (jnp.arange(blocks * size) // (blocks * size // k.shape[2])).reshape(blocks, size, 1)
    return jnp.where((plan.keys[turn][:, :, None] <= query) & (query < plan.ends[turn][:, :, None]), 0, HIDDEN)[:, None]


def _forward(q: Array, k: Array, v: Array, plan: Schedule) -> tuple[Array, tuple]:
    def meet(turn: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        out, top, mass = carry
        scores = contract("rknqh,rknch->rknqc", q, _take(k, plan.keys[turn])) + _bias(plan, turn, q, k)
        new_top = jnp.maximum(top, scores.max(-1))
        weights, fade = jnp.exp(scores - new_top[..., None]), jnp.exp(top - new_top)
        out = fade[..., None] * out + contract("rknqc,rknch->rknqh", weights, _take(v, plan.keys[turn]))
        return out, new_top, fade * mass + weights.sum(-1)

    zero = jnp.zeros(q.shape[:-1])
    out, top, mass = jax.lax.fori_loop(0, plan.rounds, meet, (jnp.zeros(q.shape), zero + HIDDEN, zero))
    out, log_mass = checkpoint_name(((out / mass[..., None]).astype(q.dtype), top + jnp.log(mass)), "attention")
    return out, (q, k, v, plan, out, log_mass)


def _backward(saved: tuple, d_out: Array) -> tuple:
    """Scores have keys first here, so that only one of the five products needs a transposed operand."""
    q, k, v, plan, out, log_mass = saved
    flat = (d_out.astype(jnp.float32).reshape(-1, q.shape[-1]), out.reshape(-1, q.shape[-1]))  # faster on a CPU
    expected = (flat[0] * flat[1]).sum(-1).reshape(log_mass.shape)

    def meet(turn: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (d_q, d_k, d_v), at = carry, plan.keys[turn]
        keys = _take(k, at)
        scores = contract("rknch,rknqh->rkncq", keys, q) + _bias(plan, turn, q, k).swapaxes(-1, -2)
        weights = jnp.exp(scores - log_mass[..., None, :])
        d_scores = weights * (contract("rknch,rknqh->rkncq", _take(v, at), d_out) - expected[..., None, :])
        return (
            d_q + contract("rkncq,rknch->rknqh", d_scores, keys),
            _add(d_k, at, contract("rkncq,rknqh->rknch", d_scores, q)),
            _add(d_v, at, contract("rkncq,rknqh->rknch", weights, d_out)),
        )

    zeros = (jnp.zeros(q.shape), jnp.zeros(k.shape), jnp.zeros(v.shape))
    return *(d.astype(q.dtype) for d in jax.lax.fori_loop(0, plan.rounds, meet, zeros)), None


@jax.custom_vjp
def _blockwise(q: Array, k: Array, v: Array, plan: Schedule) -> Array:
    return _forward(q, k, v, plan)[0]


_blockwise.defvjp(_forward, _backward)
