"""Paged attention on a Hopper GPU, with a Mosaic GPU kernel.

`attend` uses XLA to write the new tokens to the KV cache and to cut the batch into tasks. In a task, one tile of
queries attends to a run of one sequence's cached keys. `run_tasks` is the kernel.

A thread block takes one task and one key head at a time. The next blocks of keys and values are copied to shared memory
asynchronously while the tensor cores work on the current block. Nothing is summed across thread blocks.

Axes: T new tokens, S sequences, J pages of a sequence, K key heads, Q query heads per key head, H head size, N tasks, R
rows of a tile, P pages, B tokens of a page.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, Ref, lax
from jax import pallas as pl
from jax.pallas import mosaic_gpu as plgpu
from jax.sharding import AbstractDevice

from jaxrl_llm.models.array_ops import soft_cap
from jaxrl_llm.models.attention_mask import HIDDEN
from jaxrl_llm.models.attention_sinks import add_sinks
from jaxrl_llm.sampler.paged.later_keys import add_later_keys
from jaxrl_llm.sampler.paged.ragged_batch import PagedBatch, Pages, PageShape, to_cache_dtype

ROWS = 64  # A tensor-core product has this many rows.
KEYS = 64  # A block holds this many keys.
_THREAD_BLOCKS = 2048  # This is several times what the chip runs at once, so that its scheduler can balance the work.
_BYTES_IN_FLIGHT = 64 * 1024  # This is per thread block. With heads of 128, two thread blocks share a multiprocessor.
_LOG2_E = math.log2(math.e)
_HOPPER_NAMES = ("H100", "H200", "H800")
# Decoding cuts a sequence into at most this many parts. With 8 key heads, one sequence then nearly fills the chip.
_MAX_PARTS = 16
_FEWEST_BLOCKS = 8  # A part spans at least this many blocks of keys, so that starting its pipeline costs little.


class Tasks(NamedTuple):
    """The kernel's work list. In each task, one tile of queries attends to a run of one sequence's key blocks.

    Attributes:
        count: [1] how many of the N tasks are real. Real tasks come first, and the others' results are never written.
        tile: [N] the tile of queries.
        sequence: [N] the row of the page table.
        position: [N] the position of the tile's first token.
        first: [N] the first block of keys.
        blocks: [N] the number of blocks, which is at least 1.
    """

    count: Any  # This is an array too. A narrower type would clash with the method `tuple.count`.
    tile: Array
    sequence: Array
    position: Array
    first: Array
    blocks: Array


@jax.jit(static_argnames=("group", "window", "cap"))  # Layers that are alike then share one lowering of the kernel.
def run_tasks(
    tiles: Array, cache: Array, table: Array, tasks: Tasks, *, group: int, window: int | None, cap: float | None
) -> tuple[Array, Array]:
    """Return each task's attention [N, K, R, H], and the base-2 logarithm of its softmax's denominator [N, K, 64].

    Args:
        tiles: [tiles, K, R, H] scaled queries, in which each token has `group` rows. R is a multiple of 8 up to 64.
        cache: [P, K, 2, B, H] keys and values. B and H are multiples of 64.
        table: [S, J] the pages of each sequence.
        tasks: What to compute.
        group: The query heads of a key head.
        window: How many tokens a query sees, itself included, or None for all.
        cap: The soft cap on scores, or None.
    """
    _, heads, rows, head_size = tiles.shape
    max_tasks = len(tasks.tile)
    stages = max(2, min(4, _BYTES_IN_FLIGHT // (2 * KEYS * head_size * cache.dtype.itemsize)))
    thread_blocks = min(max_tasks * heads, _THREAD_BLOCKS)
    scratch = {
        "tile_smem": _shared_memory((ROWS, head_size), tiles.dtype),
        "key_smem": _shared_memory((stages, KEYS, head_size), cache.dtype),
        "value_smem": _shared_memory((stages, KEYS, head_size), cache.dtype),
        "log_sum_smem": plgpu.SMEM((ROWS,), jnp.float32),
        "tile_ready": plgpu.Barrier(),
        "keys_ready": plgpu.Barrier(num_barriers=stages),
        "values_ready": plgpu.Barrier(num_barriers=stages),
    }
    if cache.dtype != tiles.dtype:
        scratch["widened_smem"] = _shared_memory((KEYS, head_size), tiles.dtype)
    return plgpu.kernel(
        functools.partial(_thread_block, stride=thread_blocks, group=group, window=window, cap=cap),
        out_type=(
            jax.ShapeDtypeStruct((max_tasks, heads, rows, head_size), tiles.dtype),
            jax.ShapeDtypeStruct((max_tasks, heads, ROWS), jnp.float32),
        ),
        scratch_types=scratch,
        grid=(thread_blocks,),
        grid_names=("thread_block",),
        kernel_name="paged_attention",
        compiler_params=plgpu.CompilerParams(approx_math=cap is None),  # The fast tanh is too coarse for a soft cap.
    )(tiles, cache, table, tasks)


def _shared_memory(shape: tuple[int, ...], dtype: jnp.dtype) -> Any:
    """Describe shared memory in the tiled and swizzled layout that the tensor cores read."""
    swizzle = plgpu.find_swizzle(8 * shape[-1] * dtype.itemsize)
    tiling = plgpu.TilingTransform((8, swizzle // dtype.itemsize))  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=(tiling, plgpu.SwizzleTransform(swizzle)))  # type: ignore[abstract]


def _thread_block(
    tiles: Ref,
    cache: Ref,
    table: Ref,
    tasks: Tasks,
    outs: Ref,
    log_sums: Ref,
    *,
    tile_smem: Ref,
    key_smem: Ref,
    value_smem: Ref,
    log_sum_smem: Any,
    tile_ready: Any,
    keys_ready: Ref,
    values_ready: Ref,
    widened_smem: Ref | None = None,
    stride: int,
    group: int,
    window: int | None,
    cap: float | None,
) -> None:
    """Run one thread block, which takes every `stride`-th pair of a task and a key head."""
    _, heads, rows, head_size = tiles.shape
    stages = key_smem.shape[0]
    blocks_per_page = cache.shape[3] // KEYS
    buffers = ((key_smem, keys_ready), (value_smem, values_ready))
    used_rows = tile_smem.at[pl.ds(0, rows)]  # The other rows hold anything: no row of a product affects another.
    index = lax.axis_index("thread_block")

    @pl.loop(0, lax.div(tasks.count[0] * heads - index + stride - 1, stride))
    def run_task(iteration: Array) -> None:
        task = lax.div(index + iteration * stride, heads)
        head = lax.rem(index + iteration * stride, heads)
        sequence = tasks.sequence[task]
        position = tasks.position[task]
        first = tasks.first[task]
        blocks = tasks.blocks[task]

        def fetch(side: int, step: Array) -> None:
            """Start to copy the keys (side 0) or values (side 1) of a step, if the task has that step."""

            @pl.when(step < blocks)
            def start_copy() -> None:
                smem, ready = buffers[side]
                stage = lax.rem(step, stages)
                page = table[sequence, lax.div(first + step, blocks_per_page)]
                tokens = pl.ds(KEYS * lax.rem(first + step, blocks_per_page), KEYS)
                plgpu.copy_gmem_to_smem(cache.at[page, head, side, tokens], smem.at[stage], ready.at[stage])

        def receive(side: int, step: Array) -> Any:
            """Wait for the keys or values of a step, and return them in shared memory in the queries' dtype."""
            smem, ready = buffers[side]
            stage = lax.rem(step, stages)
            plgpu.barrier_wait(ready.at[stage])
            if widened_smem is None:
                return smem.at[stage]
            quantized = plgpu.load(smem.at[stage], layout=plgpu.Layout.WGMMA)
            widened_smem[...] = quantized.astype(jnp.float32).astype(widened_smem.dtype)
            plgpu.commit_smem()
            return widened_smem

        def visit(step: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            """Fold one block of keys and values into the online softmax."""
            out, row_max, row_sum = state
            keys = receive(0, step)

            def score(accumulator: Any) -> Array:
                plgpu.wgmma(accumulator, tile_smem, keys.transpose((1, 0)))
                return accumulator[...]

            scores = pl.run_scoped(score, plgpu.ACC((ROWS, KEYS), jnp.float32))
            fetch(0, step + stages)

            # A row's token is row // group, so comparing in multiples of `group` needs no division.
            behind = _iota(0) - group * (_iota(1) + (KEYS * (first + step) - position))
            visible = behind >= 0
            if window:
                visible &= behind < group * window
            scores = jnp.where(visible, soft_cap(scores, cap) * _LOG2_E, HIDDEN)
            new_max = jnp.maximum(row_max, scores.max(1))
            weights = jnp.exp2(scores - _broadcast_rows(new_max, KEYS))
            rescale = jnp.exp2(row_max - new_max)
            row_sum = rescale * row_sum + weights.sum(1)
            out *= _broadcast_rows(rescale, head_size)
            weights = weights.astype(tile_smem.dtype)

            values = receive(1, step)
            out = pl.run_state(lambda accumulator: plgpu.wgmma(accumulator, weights, values))(plgpu.ACC.init(out))
            fetch(1, step + stages)
            return out, new_max, row_sum

        plgpu.copy_gmem_to_smem(tiles.at[tasks.tile[task], head], used_rows, tile_ready)
        for step in range(stages):
            fetch(0, jnp.int32(step))
            fetch(1, jnp.int32(step))
        plgpu.barrier_wait(tile_ready)

        out = plgpu.layout_cast(jnp.zeros((ROWS, head_size), jnp.float32), plgpu.Layout.WGMMA)
        row_max = plgpu.layout_cast(jnp.full(ROWS, HIDDEN, jnp.float32), plgpu.Layout.WGMMA.reduce(1))
        row_sum = plgpu.layout_cast(jnp.zeros(ROWS, jnp.float32), plgpu.Layout.WGMMA.reduce(1))
        out, row_max, row_sum = lax.fori_loop(0, blocks, visit, (out, row_max, row_sum))

        tile_smem[...] = (out * _broadcast_rows(1 / row_sum, head_size)).astype(tile_smem.dtype)
        log_sum_smem[...] = row_max + jnp.log(row_sum) * _LOG2_E
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(used_rows, outs.at[task, head])
        plgpu.copy_smem_to_gmem(log_sum_smem, log_sums.at[task, head])
        plgpu.wait_smem_to_gmem(0)


def _iota(axis: int) -> Array:
    """Return each score's index along `axis`, as an array [ROWS, KEYS]."""
    return plgpu.broadcasted_iota(jnp.int32, (ROWS, KEYS), axis, layout=plgpu.Layout.WGMMA)


def _broadcast_rows(by_row: Array, columns: int) -> Array:
    """Broadcast `by_row` [ROWS] to [ROWS, columns]."""
    return lax.broadcast_in_dim(by_row, (ROWS, columns), [0])


def why_unsupported(device: jax.Device | AbstractDevice, dtype: str, page: PageShape, group: int) -> str | None:
    """Return why the kernel does not support this device, compute dtype, page and query group, or None."""
    capability = getattr(device, "compute_capability", None)
    has_hopper_name = any(name in device.device_kind for name in _HOPPER_NAMES)  # An abstract device has only a name.
    is_hopper = capability.startswith("9.") if capability else has_hopper_name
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
    (cache,) = pages
    head_size = q.shape[-1]
    q, k, v = (_pad_to(array, -1, cache.shape[-1]) for array in (q, k, v))
    new = to_cache_dtype(jnp.stack([k, v], axis=2), cache.dtype)
    cache = _write(cache, new, batch)
    if batch.starts is None:
        out = _decode(q, cache, batch, window, cap, sinks)
    else:
        out = _prefill(q, new, cache, batch, window, cap, sinks)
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


def _decode(
    q: Array, cache: Array, batch: PagedBatch, window: int | None, cap: float | None, sinks: Array | None
) -> Array:
    """Attend with one query per sequence, q [S, K, Q, H], to the sequence's parts in parallel, then merge them.

    Where a sequence is cut depends only on its own length, so its result does not depend on the rest of the batch.
    """
    sequences, _, group, _ = q.shape
    longest = batch.table.shape[1] * cache.shape[3] // KEYS
    max_parts = min(_MAX_PARTS, math.ceil(longest / _FEWEST_BLOCKS))
    positions = batch.lengths - 1
    first, blocks = _visible_blocks(positions, positions, window)
    size = jnp.maximum(-(-blocks // max_parts), _FEWEST_BLOCKS)
    parts = -(-blocks // size)
    owner, rank, offsets = _assign_tasks(parts, sequences * max_parts)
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
    outs, log_sums = run_tasks(tiles, cache, batch.table, tasks, group=group, window=window, cap=cap)

    real = jnp.arange(max_parts) < parts[:, None]
    chosen = jnp.where(real, offsets[:, None] + jnp.arange(max_parts), 0)
    real = real[:, :, None, None]
    log_sums = log_sums.at[chosen, :, :group].get(mode="promise_in_bounds")
    outs = outs.at[chosen, :, :group].get(mode="promise_in_bounds")
    logsumexps = log_sums * math.log(2)
    shares = jax.nn.softmax(logsumexps, axis=1, where=real)
    out = jnp.where(real[..., None], shares[..., None] * outs, 0).sum(1)
    if sinks is not None:
        out, _ = add_sinks(out, jax.nn.logsumexp(jnp.where(real, logsumexps, HIDDEN), axis=1), sinks)
    return out.astype(q.dtype)


def _prefill(
    q: Array, new: Array, cache: Array, batch: PagedBatch, window: int | None, cap: float | None, sinks: Array | None
) -> Array:
    """Attend with q [T, K, Q, H], in tiles of as many of one sequence's new tokens as fill a product's rows.

    `new` [T, K, 2, H] has the new tokens' keys and values, which `cache` already holds.
    """
    count, heads, group, width = q.shape
    size = ROWS // group
    max_tasks = min(count, count // size + len(batch.table))
    tile_counts = -(-jnp.diff(batch.starts) // size)
    owner, rank, offsets = _assign_tasks(tile_counts, max_tasks)
    start = batch.starts[owner] + size * rank
    position = batch.lengths[owner] - (batch.starts[owner + 1] - start)
    first, blocks = _visible_blocks(position, jnp.minimum(position + size, batch.lengths[owner]) - 1, window)
    tasks = Tasks(tile_counts.sum(keepdims=True), jnp.arange(max_tasks), owner, position, first, blocks)
    tiles = q.at[start[:, None] + jnp.arange(size)].get(mode="clip")
    tiles = _pad_to(tiles.swapaxes(1, 2).reshape(max_tasks, heads, size * group, width), 2, ROWS)
    outs, log_sums = run_tasks(tiles, cache, batch.table, tasks, group=group, window=window, cap=cap)

    sequences, positions = batch.owners(count)
    tile, place = jnp.divmod(jnp.arange(count) - batch.starts[sequences], size)
    outs = outs[:, :, : size * group].reshape(max_tasks, heads, size, group, width)
    task = offsets[sequences] + tile
    out = outs.at[task, :, place].get(mode="clip")
    log_sums = log_sums[:, :, : size * group].reshape(max_tasks, heads, size, group)
    logsumexp = log_sums.at[task, :, place].get(mode="clip") * math.log(2)
    if sinks is not None:
        out, logsumexp = add_sinks(out, logsumexp, sinks)
    if batch.ahead is not None:
        out = add_later_keys(out, logsumexp, q, new[:, :, 0], new[:, :, 1], batch.ahead, cap)
    return jnp.where(positions[:, None, None, None] < 0, 0, out)


def _visible_blocks(earliest: Array, latest: Array, window: int | None) -> tuple[Array, Array]:
    """Return the first block of keys that queries between these positions see, and how many blocks they see."""
    first = jnp.maximum(earliest - window + 1, 0) // KEYS if window else jnp.zeros_like(earliest)
    return first, latest // KEYS + 1 - first


def _assign_tasks(counts: Array, max_tasks: int) -> tuple[Array, Array, Array]:
    """Return each task's sequence [N] and rank in it [N], and each sequence's first task [S].

    `counts` [S] is the number of tasks of each sequence.
    """
    ends = counts.cumsum()
    tasks = jnp.arange(max_tasks)
    owner = (tasks[:, None] >= ends[:-1]).sum(1)
    offsets = ends - counts
    return owner, tasks - offsets[owner], offsets


def _pad_to(array: Array, axis: int, size: int) -> Array:
    """Pad one axis with zeros to `size`."""
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, size - array.shape[axis])
    return jnp.pad(array, widths)
