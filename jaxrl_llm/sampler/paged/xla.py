"""Paged attention in plain XLA: the CPU's kernel, any device's fallback, and the reference for the other kernels.

Queries are cut into tiles, and each tile belongs to one sequence. Each round of a loop reads one page for every tile
and updates an online softmax. The loop has as many rounds as the longest sequence has pages.

Axes: T new tokens, K key heads, Q query heads per key head, H head size, N tiles, I tokens of a tile, B tokens of a
page, J pages of a sequence.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.models.array_ops import contract, soft_cap
from jaxrl_llm.models.attention_mask import HIDDEN
from jaxrl_llm.models.attention_sinks import add_sinks
from jaxrl_llm.sampler.paged.ragged_batch import PagedBatch, Pages, PageShape, to_cache_dtype


def page_arrays(count: int, page: PageShape) -> tuple[jax.ShapeDtypeStruct, ...]:
    """Return the shapes of one layer's keys and values, for `count` pages."""
    return (jax.ShapeDtypeStruct((count, page.heads, page.tokens, page.head_size), page.dtype),) * 2


def attend(
    q: Array,
    k: Array,
    v: Array,
    pages: Pages,
    batch: PagedBatch,
    *,
    window: int | None,
    cap: float | None,
    sinks: Array | None = None,
) -> tuple[Array, Pages]:
    """Write k and v [T, K, H] to their pages, and attend with the scaled queries q [T, K, Q, H].

    `sinks` [K, Q] holds each query head's attention sink, in float32.
    """
    page, offset = batch.addresses(len(q), pages[0].shape[2])
    pages = tuple(
        old.at[page, :, offset].set(to_cache_dtype(new, old.dtype), mode="promise_in_bounds", unique_indices=True)
        for old, new in zip(pages, (k, v), strict=True)
    )
    return read(q, pages, batch, window=window, cap=cap, sinks=sinks), pages


def read(
    q: Array, pages: Pages, batch: PagedBatch, *, window: int | None, cap: float | None, sinks: Array | None = None
) -> Array:
    """Attend with q [T, K, Q, H] to pages that already hold the new tokens. Padding gets a finite, unused result."""
    sequences, positions = batch.owners(len(q))
    if batch.starts is None:
        return _over_pages(q[:, None], positions[:, None], batch.table, pages, window, cap, sinks)[:, 0]
    size = -(-len(q) // len(batch.table))
    # Each sequence takes whole tiles. Together they take fewer than two tiles per sequence.
    tile_counts = -(-jnp.diff(batch.starts) // size)
    # Adding a sequence's shift to a token's index among the T gives the token's index among the tiles.
    shifts = size * (tile_counts.cumsum() - tile_counts) - batch.starts[:-1]
    tiles = jnp.arange(2 * len(batch.table))
    owners = (tiles[:, None] >= tile_counts.cumsum()[:-1]).sum(1)
    sources = size * tiles[:, None] + jnp.arange(size) - shifts[owners, None]
    real = sources < batch.starts[1:][owners, None]
    sources = jnp.minimum(sources, len(q) - 1)
    tile_queries = q[sources]
    tile_positions = jnp.where(real, positions[sources], -1)
    ahead = None if batch.ahead is None else jnp.where(real, jnp.asarray(batch.ahead)[sources], 0)
    out = _over_pages(tile_queries, tile_positions, batch.table[owners], pages, window, cap, sinks, ahead)
    return out.reshape(-1, *q.shape[1:]).at[jnp.arange(len(q)) + shifts[sequences]].get(mode="clip")


def _over_pages(
    q: Array,
    positions: Array,
    table: Array,
    pages: Pages,
    window: int | None,
    cap: float | None,
    sinks: Array | None,
    ahead: Array | None = None,
) -> Array:
    """Attend with tiles of queries [N, I, K, Q, H] at `positions` [N, I], each over its row of `table` [N, J].

    `ahead` [N, I] is the number of later tokens that each query sees.
    """
    tiles, size, heads, group, head_size = q.shape
    page_size = pages[0].shape[2]
    queries = q.swapaxes(1, 2).reshape(tiles, heads, size * group, head_size)
    query_positions = positions.repeat(group, 1)[:, None, :, None]
    last = positions if ahead is None else positions + ahead
    last_positions = query_positions if ahead is None else last.repeat(group, 1)[:, None, :, None]
    first = jnp.maximum(positions[:, 0] - window + 1, 0) // page_size if window else jnp.zeros(tiles, int)

    def visit(step: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        out, row_max, row_sum = state
        ranks = first + step
        chosen = jnp.take_along_axis(table, ranks[:, None], 1, mode="clip")[:, 0]
        keys, values = (array.at[chosen].get(mode="promise_in_bounds").astype(q.dtype) for array in pages)
        key_positions = (page_size * ranks)[:, None, None, None] + jnp.arange(page_size)
        visible = key_positions <= last_positions
        if window:
            visible &= key_positions > query_positions - window
        scores = jnp.where(visible, soft_cap(contract("nkqh,nkbh->nkqb", queries, keys), cap), HIDDEN)
        new_max = jnp.maximum(row_max, scores.max(-1))
        weights = jnp.exp(scores - new_max[..., None])
        rescale = jnp.exp(row_max - new_max)
        out = rescale[..., None] * out + contract("nkqb,nkbh->nkqh", weights, values)
        return out, new_max, rescale * row_sum + weights.sum(-1)

    zero = jnp.zeros(queries.shape[:-1])
    rounds = jnp.maximum((last.max(1) // page_size - first).max() + 1, 1)
    out, row_max, row_sum = jax.lax.fori_loop(0, rounds, visit, (jnp.zeros(queries.shape), zero + HIDDEN, zero))
    out /= row_sum[..., None]
    if sinks is not None:
        out, _ = add_sinks(out, row_max + jnp.log(row_sum), jnp.tile(sinks, (1, size)))
    return out.astype(q.dtype).reshape(tiles, heads, size, group, head_size).swapaxes(1, 2)
