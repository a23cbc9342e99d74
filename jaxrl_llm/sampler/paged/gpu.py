"""Paged attention on a Hopper GPU: XLA writes the new tokens and cuts the batch into tasks for the kernel in hopper.py.

Axes: T new tokens, S sequences, K key heads, Q query heads per key head, H head size, N tasks.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.sampler.paged.batch import PagedBatch, Pages, PageShape, to_cache_dtype
from jaxrl_llm.sampler.paged.hopper import KEYS, ROWS, Tasks, run_tasks

_HOPPER_NAMES = ("H100", "H200", "H800")
_MOST_PARTS = 16  # Into which decoding cuts a sequence. With 8 key heads, one sequence then nearly fills the chip.
_FEWEST_BLOCKS = 8  # Of keys in a part, so that starting its pipeline of copies costs little.


def obstacle(device: Any, dtype: str, page: PageShape, group: int) -> str | None:
    """Return why the kernel cannot serve this device, dtype of computation, page and query group, or None if it can."""
    if capability := getattr(device, "compute_capability", None):
        is_hopper = capability.startswith("9.")
    else:  # An abstract device has only a name.
        is_hopper = any(name in device.device_kind for name in _HOPPER_NAMES)
    if not is_hopper:
        return f"The GPU's paged-attention kernel needs a Hopper GPU, such as an H100, not the {device.device_kind}."
    if dtype != "bfloat16" or page.dtype not in ("bfloat16", "float8_e4m3fn"):
        return f"The GPU's paged-attention kernel cannot compute in {dtype} with a KV cache in {page.dtype}."
    if page.tokens % KEYS:
        return f"The GPU's paged-attention kernel needs pages of a multiple of {KEYS} tokens, not {page.tokens}."
    if page.head_size > 256:
        return f"The GPU's paged-attention kernel needs a head size of at most 256, not {page.head_size}."
    if group > ROWS:
        return f"The GPU's paged-attention kernel needs at most {ROWS} query heads for each key head, not {group}."
    return None


def page_arrays(count: int, page: PageShape) -> tuple[jax.ShapeDtypeStruct, ...]:
    """Return the shape of one layer's cache. In a page, a head's keys and then its values lie in one run of memory."""
    width = 64 * math.ceil(page.head_size / 64)
    return (jax.ShapeDtypeStruct((count, page.heads, 2, page.tokens, width), page.dtype),)


def attend(
    q: Array, k: Array, v: Array, pages: Pages, batch: PagedBatch, *, window: int | None, cap: float | None
) -> tuple[Array, Pages]:
    """Write k and v [T, K, H] to their pages, and attend with the scaled queries q [T, K, Q, H]."""
    (cache,) = pages
    head_size = q.shape[-1]
    q, k, v = (_pad_to(x, -1, cache.shape[-1]) for x in (q, k, v))
    cache = _write(cache, to_cache_dtype(jnp.stack([k, v], axis=2), cache.dtype), batch)
    out = (_decode if batch.starts is None else _feed)(q, cache, batch, window, cap)
    return out[..., :head_size], (cache,)


def _write(cache: Array, new: Array, batch: PagedBatch) -> Array:
    """Write `new` [T, K, 2, H] as distinct rows of a matrix, which XLA does in place and in parallel."""
    count, heads, _, page_size, width = cache.shape
    _, positions = batch.owners(len(new))
    page, offset = batch.addresses(len(new), page_size)
    page = jnp.where(positions < 0, count + jnp.arange(len(new)), page)  # Padding falls past the end, and is dropped.
    rows = (page[:, None] * 2 * heads + jnp.arange(2 * heads)) * page_size + offset[:, None]
    matrix = cache.reshape(-1, width).at[rows.reshape(-1)]
    return matrix.set(new.reshape(-1, width), mode="drop", unique_indices=True).reshape(cache.shape)


def _decode(q: Array, cache: Array, batch: PagedBatch, window: int | None, cap: float | None) -> Array:
    """Attend to the parts of each sequence in parallel, then merge them.

    Where a sequence is cut depends only on its own length, so its result does not depend on the rest of the batch.
    """
    sequences, _, group, _ = q.shape
    longest = batch.table.shape[1] * cache.shape[3] // KEYS
    most_parts = min(_MOST_PARTS, math.ceil(longest / _FEWEST_BLOCKS))
    positions = batch.lengths - 1
    first, blocks = _visible_blocks(positions, positions, window)
    size = jnp.maximum(-(-blocks // most_parts), _FEWEST_BLOCKS)
    parts = -(-blocks // size)
    owner, rank, offsets = _enumerate(parts, sequences * most_parts)
    skipped = rank * size[owner]
    tasks = Tasks(
        count=parts.sum(keepdims=True),
        tile=owner,
        sequence=owner,
        position=positions[owner],
        first=first[owner] + skipped,
        blocks=jnp.minimum(size[owner], blocks[owner] - skipped),
    )
    tiles = _pad_to(q, 2, 8 * math.ceil(group / 8))
    outs, log_masses = run_tasks(tiles, cache, batch.table, tasks, group=group, window=window, cap=cap)

    real = jnp.arange(most_parts) < parts[:, None]
    chosen = jnp.where(real, offsets[:, None] + jnp.arange(most_parts), 0)
    real = real[:, :, None, None]
    log_masses = log_masses.at[chosen, :, :group].get(mode="promise_in_bounds")
    outs = outs.at[chosen, :, :group].get(mode="promise_in_bounds")
    shares = jax.nn.softmax(log_masses * math.log(2), axis=1, where=real)
    return jnp.where(real[..., None], shares[..., None] * outs, 0).sum(1).astype(q.dtype)


def _feed(q: Array, cache: Array, batch: PagedBatch, window: int | None, cap: float | None) -> Array:
    """Attend with tiles of as many of one sequence's new tokens as fill the rows of a product."""
    count, heads, group, width = q.shape
    size = ROWS // group
    most = min(count, count // size + len(batch.table))
    spans = -(-jnp.diff(batch.starts) // size)
    owner, rank, offsets = _enumerate(spans, most)
    start = batch.starts[owner] + size * rank
    position = batch.lengths[owner] - (batch.starts[owner + 1] - start)
    first, blocks = _visible_blocks(position, jnp.minimum(position + size, batch.lengths[owner]) - 1, window)
    tasks = Tasks(spans.sum(keepdims=True), jnp.arange(most), owner, position, first, blocks)
    tiles = q.at[start[:, None] + jnp.arange(size)].get(mode="clip")
    tiles = _pad_to(tiles.swapaxes(1, 2).reshape(most, heads, size * group, width), 2, ROWS)
    outs, _ = run_tasks(tiles, cache, batch.table, tasks, group=group, window=window, cap=cap)

    sequences, positions = batch.owners(count)
    tile, place = jnp.divmod(jnp.arange(count) - batch.starts[sequences], size)
    outs = outs[:, :, : size * group].reshape(most, heads, size, group, width)
    out = outs.at[offsets[sequences] + tile, :, place].get(mode="clip")
    return jnp.where(positions[:, None, None, None] < 0, 0, out)


def _visible_blocks(earliest: Array, latest: Array, window: int | None) -> tuple[Array, Array]:
    """Return the first block of keys that queries between these positions see, and how many blocks they see."""
    first = jnp.maximum(earliest - window + 1, 0) // KEYS if window else jnp.zeros_like(earliest)
    return first, latest // KEYS + 1 - first


def _enumerate(counts: Array, most: int) -> tuple[Array, Array, Array]:
    """Given `counts` [S] of tasks, return each task's sequence and rank in it, and each sequence's first task."""
    ends = counts.cumsum()
    tasks = jnp.arange(most)
    owner = (tasks[:, None] >= ends[:-1]).sum(1)
    offsets = ends - counts
    return owner, tasks - offsets[owner], offsets


def _pad_to(x: Array, axis: int, size: int) -> Array:
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, size - x.shape[axis])
    return jnp.pad(x, widths)
