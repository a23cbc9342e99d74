"""Attention over packed rows in plain XLA: the CPU's path, and any hardware's fallback.

Queries are cut into blocks. Outside itself, a block can see only the ancestors of its first token, so it gathers its
own keys and then those, nearest first and a chunk per round, and merges the softmax as it goes. Blocks take turns, each
for as many rounds as it needs: hidden keys cost nothing, and only one round's scores exist at a time.

Axes: R rows, L tokens, K key heads, Q query heads per key head, H head size, N blocks of B tokens, C keys a round.

Which blocks of a packed row's attention the mask hides wholly, and which it leaves wholly visible.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jaxrl_llm.models.array_ops import add_rows, plain_contract, soft_cap

HIDDEN = -1e30  # a score that no softmax notices; finite, so that a row of them gives no NaN
NO_WINDOW = 2**30


class _Sizes(NamedTuple):
    block: int
    chunk: int
    heads: int  # Q


class _Mask(NamedTuple):
    positions: Array  # [R, L]
    end: Array  # [R, L]
    starts: Array  # [N] of the blocks
    window: Array | int | None


def blockwise_attention(
    q: Array,
    k: Array,
    v: Array,
    positions: Array,
    end: Array,
    first: Array | int,
    window: Array | int | None,
    *,
    cap: float | None,
    blocks: tuple[int, int],
) -> Array:
    """Attend with scaled queries [R, Lq, K, Q, H], the tokens from `first` on, to keys and values [R, L, K, H]."""
    sizes = _Sizes(math.gcd(q.shape[1], blocks[0]), min(blocks[1], k.shape[1]), q.shape[3])
    mask = _Mask(positions, end, first + jnp.arange(0, q.shape[1], sizes.block), window)
    cut = q.reshape(len(q), -1, sizes.block, *q.shape[2:]).transpose(1, 0, 3, 2, 4, 5)
    out = _attend(sizes, cap, cut.reshape(*cut.shape[:3], -1, q.shape[-1]), k, v, mask)  # [N, R, K, B * Q, H]
    return out.reshape(cut.shape).transpose(1, 0, 3, 2, 4, 5).reshape(q.shape)


def _by_block(sizes: _Sizes, mask: _Mask, visit: Callable[..., tuple], totals: Any, inputs: Any) -> tuple:
    """Scan `visit(rounds, totals, inputs)` over the blocks. `rounds` is `_rounds`, for that block."""
    rows, places = jnp.arange(len(mask.end))[:, None], jnp.arange(mask.end.shape[1])

    def step(carry: tuple[Array, Any], block: tuple[Array, Any]) -> tuple:
        (path, totals), (start, inputs) = carry, block
        depths = jax.lax.dynamic_slice_in_dim(mask.positions, start, sizes.block, 1)
        totals, outputs = visit(functools.partial(_rounds, sizes, mask, path, start, depths), totals, inputs)
        return (path.at[rows, depths].max(start + places[: sizes.block]), totals), outputs

    # In depth-first order, a token's ancestor at some depth is the last token of that depth before it.
    path = jnp.zeros_like(mask.end).at[rows, mask.positions].max(jnp.where(places < mask.starts[0], places, 0))
    scanned: tuple = jax.lax.scan(step, (path, totals), (mask.starts, inputs))
    return scanned[0][1], scanned[1]


def _rounds(sizes: _Sizes, mask: _Mask, path: Array, start: Array, depths: Array, meet: Callable, state: Any) -> Any:
    """Fold `meet(keys [R, C], visible [R, 1, C, B * Q], state)` over the keys that one block can see."""
    block, chunk, heads = sizes
    at = functools.partial(jnp.take_along_axis, axis=1, mode="promise_in_bounds")
    queries, near = (
        (start + jnp.arange(block)).repeat(heads),
        depths - (NO_WINDOW if mask.window is None else mask.window),
    )

    def find(turn: Array | int) -> tuple[Array, Array, Array]:
        wanted = turn * chunk + jnp.arange(chunk)
        own, depth = wanted < block, depths[:, :1] + block - 1 - wanted
        keys = jnp.where(own, start + wanted, at(path, depth.clip(0, path.shape[1] - 1)))
        return keys, jnp.where(own | (depth >= 0), at(mask.end, keys), 0), at(mask.positions, keys)

    def step(turn: Array, carry: tuple) -> tuple:
        """Keys are found a round ahead, or XLA would look them up again for every score."""
        keys, ends, theirs = (x[:, None, :, None] for x in carry[0])
        visible = (keys <= queries) & (queries < ends)
        if mask.window is not None:
            visible &= theirs > near.repeat(heads, 1)[:, None, None]
        return find(turn + 1), meet(carry[0][0], visible, carry[1])

    ancestors = (depths[:, 0] - jnp.maximum(near.min(1) + 1, 0)).max()
    return jax.lax.fori_loop(0, -(-(block + ancestors) // chunk), step, (find(0), state))[1]


def _places(x: Array, keys: Array) -> Array:
    """Return [R, K, C] where some keys' vectors stand in an x [R, L, K, H], seen as a list of vectors."""
    rows, length, heads, _ = x.shape
    return (length * jnp.arange(rows)[:, None] + keys)[:, None] * heads + jnp.arange(heads)[:, None]


def _take(x: Array, keys: Array) -> Array:
    return x.reshape(-1, x.shape[-1]).at[_places(x, keys)].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _add(total: Array, keys: Array, more: Array) -> Array:
    size = total.shape[-1]
    return add_rows(total.reshape(-1, size), _places(total, keys).ravel(), more.reshape(-1, size)).reshape(total.shape)


def _forward(sizes: _Sizes, cap: float | None, q: Array, k: Array, v: Array, mask: _Mask) -> tuple[Array, tuple]:
    def visit(rounds: Callable, _: None, q: Array) -> tuple:
        def meet(keys: Array, visible: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            out, top, mass = state
            scores = jnp.where(visible.mT, soft_cap(plain_contract("rkqh,rkch->rkqc", q, _take(k, keys)), cap), HIDDEN)
            new_top = jnp.maximum(top, scores.max(-1))
            weights, fade = jnp.exp(scores - new_top[..., None]), jnp.exp(top - new_top)
            out = fade[..., None] * out + plain_contract("rkqc,rkch->rkqh", weights, _take(v, keys))
            return out, new_top, fade * mass + weights.sum(-1)

        zero = jnp.zeros(q.shape[:-1])
        out, top, mass = rounds(meet, (jnp.zeros(q.shape), zero + HIDDEN, zero))
        return None, ((out / mass[..., None]).astype(q.dtype), top + jnp.log(mass))

    out, log_mass = checkpoint_name(_by_block(sizes, mask, visit, None, q)[1], "attention")
    return out, (q, k, v, mask, out, log_mass)


def _backward(sizes: _Sizes, cap: float | None, saved: tuple, d_out: Array) -> tuple:
    """Scores have keys first here, and the queries' gradient is transposed, so that no large operand has to be."""
    q, k, v, mask, out, log_mass = saved
    flat = (d_out.astype(jnp.float32).reshape(-1, q.shape[-1]), out.reshape(-1, q.shape[-1]))  # faster on a CPU
    expected = (flat[0] * flat[1]).sum(-1).reshape(log_mass.shape)

    def visit(rounds: Callable, totals: list[Array], inputs: tuple) -> tuple:
        q, d_out, expected, log_mass = inputs

        def meet(at: Array, visible: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            (d_q, d_k, d_v), keys = state, _take(k, at)
            scores = soft_cap(plain_contract("rkch,rkqh->rkcq", keys, q), cap)
            weights = jnp.exp(jnp.where(visible, scores, HIDDEN) - log_mass[..., None, :])
            d_scores = weights * (plain_contract("rkch,rkqh->rkcq", _take(v, at), d_out) - expected[..., None, :])
            if cap:
                d_scores *= 1 - jnp.square(scores / cap)
            return (
                d_q
                + plain_contract("rkhc,rkcq->rkhq", jax.lax.optimization_barrier(keys.mT), d_scores.astype(q.dtype)),
                _add(d_k, at, plain_contract("rkcq,rkqh->rkch", d_scores, q)),
                _add(d_v, at, plain_contract("rkcq,rkqh->rkch", weights, d_out)),
            )

        d_q, *totals = rounds(meet, (jnp.zeros(q.mT.shape), *totals))
        return totals, d_q.mT

    totals, d_q = _by_block(sizes, mask, visit, [jnp.zeros(k.shape)] * 2, (q, d_out, expected, log_mass))
    return *(d.astype(q.dtype) for d in (d_q, *totals)), None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(sizes: _Sizes, cap: float | None, q: Array, k: Array, v: Array, mask: _Mask) -> Array:
    return _forward(sizes, cap, q, k, v, mask)[0]


_attend.defvjp(_forward, _backward)


Mask = tuple[Array, Array, Array, Array | None]  # positions, end, the first query's place, window


def live_blocks(mask: Mask, count: int, queries: int, keys: int) -> Array:
    """[R, query blocks, key blocks]: false where none of a block of `queries`, of `count` in all, sees any of `keys`.

    Exact for the forest. Beside a fork the window may keep a hidden block, as if it were up to `keys` tokens wider.
    """
    positions, end, first, window = mask
    low, start = first + jnp.arange(0, count, queries)[:, None], jnp.arange(0, end.shape[1], keys)
    reach = _cut(end, keys).max(-1)[:, None] - low  # how many of the queries precede the end of some key's subtree
    live = (start < jnp.minimum(low + queries, first + count)) & (reach > 0)
    if window is None:
        return live
    # Whatever a later query sees of a block lies on the path to the block's last token, so is no deeper than that.
    shallowest = lax.cummin(_cut(lax.dynamic_slice_in_dim(positions, first, count, 1), queries), 2)
    gap = jnp.take_along_axis(shallowest, jnp.clip(reach, 1, queries) - 1, 2) - _cut(positions, keys)[:, None, :, -1]
    return live & ((gap < window) | (start + keys > low))


def full_blocks(mask: Mask, count: int, queries: int, keys: int) -> Array:
    """[R, query blocks, key blocks]: true where each of a block of `queries`, of `count` in all, sees all of `keys`."""
    positions, end, first, window = mask
    low = first + jnp.arange(0, count, queries)[:, None]
    high = jnp.minimum(low + queries, first + count)
    stop = jnp.arange(0, end.shape[1], keys) + keys
    full = (stop <= low + 1) & (high <= _cut(end, keys).min(-1)[:, None])
    if window is None:
        return full
    deepest = _cut(lax.dynamic_slice_in_dim(positions, first, count, 1), queries).max(-1)
    return full & (deepest[..., None] - _cut(positions, keys).min(-1)[:, None] < window)


def _cut(x: Array, size: int) -> Array:
    """Cut [R, L] into blocks [R, blocks, size], filling the last block with its last entry."""
    return jnp.pad(x, ((0, 0), (0, -x.shape[1] % size)), "edge").reshape(len(x), -1, size)
