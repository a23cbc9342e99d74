"""Attention over packed rows in plain XLA. A CPU uses it, and so does an accelerator that has no flash kernel.

The queries are split into blocks. Outside itself, a block can see only the ancestors of its first token. So each block
gathers its own keys and then those ancestors, nearest first and one chunk at a time, and updates an online softmax.
Blocks run one after another, each for as many chunks as it needs. Masked keys therefore cost nothing, and only one
chunk's scores are in memory at a time. If a block ends inside an image that is seen both ways, its own keys run on to
the image's end.

Axes: R rows, L tokens, Lq of which are queries, K key heads, Q query heads per key head, H head size, N blocks of B
tokens, C keys in a chunk.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jaxrl_llm.models.array_ops import add_rows, plain_contract, soft_cap
from jaxrl_llm.models.attention_mask import HIDDEN, NO_WINDOW
from jaxrl_llm.models.attention_sinks import add_sinks, sink_gradient

_State = tuple[Array, Array, Array]  # What one block accumulates over its chunks of keys.
_Update = Callable[[Array, Array, _State], _State]  # It takes key indices [R, C] and their mask [R, 1, C, B * Q].
_Fold = Callable[[_Update, _State], _State]  # This is `_fold_over_keys`, bound to one block.


class _Sizes(NamedTuple):
    block: int  # B
    chunk: int  # C
    heads: int  # Q


class _BlockMask(NamedTuple):
    positions: Array  # [R, L]
    end: Array  # [R, L]
    starts: Array  # [N] the index of each block's first query
    window: Array | int | None
    ahead: Array | None  # [R, L]


def blockwise_attention(
    q: Array,
    k: Array,
    v: Array,
    positions: Array,
    end: Array,
    first_query: Array | int,
    window: Array | int | None,
    *,
    cap: float | None,
    blocks: tuple[int, int],
    sinks: Array | None = None,
    ahead: Array | None = None,
) -> Array:
    """Return the attention [R, Lq, K, Q, H] of scaled queries of that shape to keys and values [R, L, K, H].

    `attention_mask.Mask` describes the next four arguments and `ahead`. `cap` is the scores' soft cap, and `blocks`
    bounds B and C. `sinks` [K, Q] holds each query head's attention sink, in float32.
    """
    sizes = _Sizes(block=math.gcd(q.shape[1], blocks[0]), chunk=min(blocks[1], k.shape[1]), heads=q.shape[3])
    mask = _BlockMask(positions, end, first_query + jnp.arange(0, q.shape[1], sizes.block), window, ahead)
    by_block = q.reshape(len(q), -1, sizes.block, *q.shape[2:]).transpose(1, 0, 3, 2, 4, 5)
    if sinks is not None:
        sinks = jnp.tile(sinks, (1, 1, 1, sizes.block))
    out = _attend(sizes, cap, by_block.reshape(*by_block.shape[:3], -1, q.shape[-1]), k, v, sinks, mask)
    return out.reshape(by_block.shape).transpose(1, 0, 3, 2, 4, 5).reshape(q.shape)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(
    sizes: _Sizes, cap: float | None, q: Array, k: Array, v: Array, sinks: Array | None, mask: _BlockMask
) -> Array:
    """Attend with queries in blocks, [N, R, K, B * Q, H], and sinks [1, 1, K, B * Q]. The result is shaped like q."""
    return _forward(sizes, cap, q, k, v, sinks, mask)[0]


def _forward(
    sizes: _Sizes, cap: float | None, q: Array, k: Array, v: Array, sinks: Array | None, mask: _BlockMask
) -> tuple[Array, tuple]:
    """Return the attention output, and the residuals for `_backward`."""

    def attend_block(fold: _Fold, _: None, q: Array) -> tuple[None, tuple[Array, Array]]:
        def update(indices: Array, visible: Array, state: _State) -> _State:
            out, max_score, sum_exp = state
            visible = visible.mT
            scores = soft_cap(plain_contract("rkqh,rkch->rkqc", q, _take(k, indices)), cap)
            scores = jnp.where(visible, scores, HIDDEN)
            new_max = jnp.maximum(max_score, scores.max(-1))
            weights = jnp.exp(scores - new_max[..., None])
            rescale = jnp.exp(max_score - new_max)
            out = rescale[..., None] * out + plain_contract("rkqc,rkch->rkqh", weights, _take(v, indices))
            return out, new_max, rescale * sum_exp + weights.sum(-1)

        zeros = jnp.zeros(q.shape[:-1])
        out, max_score, sum_exp = fold(update, (jnp.zeros(q.shape), zeros + HIDDEN, zeros))
        return None, ((out / sum_exp[..., None]).astype(q.dtype), max_score + jnp.log(sum_exp))

    _, results = _scan_blocks(sizes, mask, attend_block, None, q)
    if sinks is not None:
        results = add_sinks(*results, sinks)
    out, logsumexp = checkpoint_name(results, "attention")
    return out, (q, k, v, sinks, mask, out, logsumexp)


def _backward(sizes: _Sizes, cap: float | None, residuals: tuple, d_out: Array) -> tuple[Array | None, ...]:
    """Return the gradients of q, k, v and the sinks.

    The scores have their keys first here, and the queries' gradient is accumulated transposed, so that no large operand
    has to be transposed.
    """
    q, k, v, sinks, mask, out, logsumexp = residuals
    # Delta is the mean, under the softmax, of the weights' gradient. A CPU sums it faster from plain matrices.
    flat_d_out = d_out.astype(jnp.float32).reshape(-1, q.shape[-1])
    delta = (flat_d_out * out.reshape(-1, q.shape[-1])).sum(-1).reshape(logsumexp.shape)

    def differentiate_block(fold: _Fold, totals: list[Array], inputs: tuple[Array, ...]) -> tuple[list[Array], Array]:
        q, d_out, delta, logsumexp = inputs

        def update(indices: Array, visible: Array, state: _State) -> _State:
            d_q, d_k, d_v = state
            keys = _take(k, indices)
            scores = soft_cap(plain_contract("rkch,rkqh->rkcq", keys, q), cap)
            weights = jnp.exp(jnp.where(visible, scores, HIDDEN) - logsumexp[..., None, :])
            d_weights = plain_contract("rkch,rkqh->rkcq", _take(v, indices), d_out)
            d_scores = weights * (d_weights - delta[..., None, :])
            if cap:
                d_scores *= 1 - jnp.square(scores / cap)
            d_q += plain_contract("rkhc,rkcq->rkhq", jax.lax.optimization_barrier(keys.mT), d_scores.astype(q.dtype))
            d_k = _add_at(d_k, indices, plain_contract("rkcq,rkqh->rkch", d_scores, q))
            d_v = _add_at(d_v, indices, plain_contract("rkcq,rkqh->rkch", weights, d_out))
            return d_q, d_k, d_v

        d_q, d_k, d_v = fold(update, (jnp.zeros(q.mT.shape), totals[0], totals[1]))
        return [d_k, d_v], d_q.mT

    zeros = jnp.zeros(k.shape)
    (d_k, d_v), d_q = _scan_blocks(sizes, mask, differentiate_block, [zeros, zeros], (q, d_out, delta, logsumexp))
    d_sinks = None if sinks is None else sink_gradient(sinks, logsumexp, delta)
    return d_q.astype(q.dtype), d_k.astype(q.dtype), d_v.astype(q.dtype), d_sinks, None


_attend.defvjp(_forward, _backward)


def _scan_blocks[Totals, Inputs, Outputs](
    sizes: _Sizes,
    mask: _BlockMask,
    visit: Callable[[_Fold, Totals, Inputs], tuple[Totals, Outputs]],
    totals: Totals,
    inputs: Inputs,
) -> tuple[Totals, Outputs]:
    """Scan `visit(fold, totals, inputs)` over the blocks of queries. `fold` loops over the keys that the block sees."""
    rows = jnp.arange(len(mask.end))[:, None]
    indices = jnp.arange(mask.end.shape[1])

    def step(carry: tuple[Array, Totals], block: tuple[Array, Inputs]) -> tuple[tuple[Array, Totals], Outputs]:
        ancestors, totals = carry
        start, inputs = block
        depths = jax.lax.dynamic_slice_in_dim(mask.positions, start, sizes.block, 1)
        fold = functools.partial(_fold_over_keys, sizes, mask, ancestors, start, depths)
        totals, outputs = visit(fold, totals, inputs)
        return (ancestors.at[rows, depths].max(start + indices[: sizes.block]), totals), outputs

    # In depth-first order, a token's ancestor at some depth is the last token of that depth before it.
    ancestors = jnp.zeros_like(mask.end).at[rows, mask.positions].max(jnp.where(indices < mask.starts[0], indices, 0))
    (_, totals), outputs = jax.lax.scan(step, (ancestors, totals), (mask.starts, inputs))
    return totals, outputs


def _fold_over_keys(
    sizes: _Sizes, mask: _BlockMask, ancestors: Array, start: Array, depths: Array, update: _Update, state: _State
) -> _State:
    """Apply `update` to each chunk of the keys that one block of queries can see.

    The block begins at index `start`, and its tokens have `depths` [R, B]. `ancestors` [R, L] holds, by depth, the
    index of each ancestor of the block's first token.
    """
    block, chunk, heads = sizes
    gather = functools.partial(jnp.take_along_axis, axis=1, mode="promise_in_bounds")
    queries = (start + jnp.arange(block)).repeat(heads)
    horizon = depths - (NO_WINDOW if mask.window is None else mask.window)  # A visible key is deeper than this.
    own_count: Array | int = block  # This many keys from `start` on come before the ancestors.
    last_keys = queries
    if mask.ahead is not None:
        ahead = jax.lax.dynamic_slice_in_dim(mask.ahead, start, block, 1)
        last_keys = queries + ahead.repeat(heads, 1)[:, None, None]
        own_count = block + ahead[:, -1].max()

    def look_up(number: Array | int) -> tuple[Array, Array, Array]:
        """Return the indices, subtree ends and depths, each [R, C], of the keys in one chunk."""
        ranks = number * chunk + jnp.arange(chunk)
        in_block = ranks < own_count
        depth = depths[:, :1] + own_count - 1 - ranks
        keys = jnp.where(in_block, start + ranks, gather(ancestors, depth.clip(0, ancestors.shape[1] - 1)))
        ends = jnp.where(in_block | (depth >= 0), gather(mask.end, keys), 0)
        return keys, ends, gather(mask.positions, keys)

    def step(number: Array, carry: tuple[tuple[Array, Array, Array], _State]) -> tuple[tuple, _State]:
        current, state = carry
        keys, ends, key_depths = (array[:, None, :, None] for array in current)
        visible = (keys <= last_keys) & (queries < ends)
        if mask.window is not None:
            visible &= key_depths > horizon.repeat(heads, 1)[:, None, None]
        # Keys are looked up one chunk ahead. Otherwise XLA would repeat the look-up for every score.
        return look_up(number + 1), update(current[0], visible, state)

    ancestor_count = (depths[:, 0] - jnp.maximum(horizon.min(1) + 1, 0)).max()
    chunk_count = -(-(own_count + ancestor_count) // chunk)
    return jax.lax.fori_loop(0, chunk_count, step, (look_up(0), state))[1]


def _flat_indices(vectors: Array, indices: Array) -> Array:
    """Return where the tokens `indices` [R, C] are, as [R, K, C], if `vectors` [R, L, K, H] is flattened to [-1, H]."""
    rows, length, heads, _ = vectors.shape
    return (length * jnp.arange(rows)[:, None] + indices)[:, None] * heads + jnp.arange(heads)[:, None]


def _take(vectors: Array, indices: Array) -> Array:
    """Gather [R, K, C, H] from `vectors` [R, L, K, H] at the tokens `indices` [R, C]."""
    flat = vectors.reshape(-1, vectors.shape[-1])
    return flat.at[_flat_indices(vectors, indices)].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _add_at(total: Array, indices: Array, updates: Array) -> Array:
    """Add `updates` [R, K, C, H] to `total` [R, L, K, H] at the tokens `indices` [R, C]."""
    size = total.shape[-1]
    flat = add_rows(total.reshape(-1, size), _flat_indices(total, indices).ravel(), updates.reshape(-1, size))
    return flat.reshape(total.shape)
