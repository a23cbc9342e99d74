"""Paged attention on a TPU, through tokamax's ragged paged attention, which also writes new tokens to the cache.

The kernel keeps its scores and the softmax's running sums in the queries' dtype, whereas plain XLA uses float32.

Axes: T new tokens, K key heads, Q query heads per key head, H head size.
"""

import functools
import importlib.util
import math
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractDevice

from jaxrl_llm.sampler.paged.later_keys import add_later_keys
from jaxrl_llm.sampler.paged.ragged_batch import PagedBatch, Pages, PageShape, to_cache_dtype

# Tokamax's kernel returns the attention, the updated cache and, if asked, the softmax's logsumexp.
_Kernel = Callable[..., tuple[Array, ...]]

_LANES = 128  # This is the width of a TPU's vector registers.
_KEYS = 512  # One of the kernel's tiles holds this many keys.
_PAGE_SIZES = (64, 128, 256, 512)
_DEVICE_KINDS = ("TPU v5 lite", "TPU v5", "TPU v6 lite", "TPU7x")
_DTYPES = (("bfloat16", "bfloat16"), ("bfloat16", "float8_e4m3fn"), ("float32", "float32"))  # (compute, cache)
_MAX_TOKEN_BYTES = 20 * 1024  # With more, a single tile of keys would not fit the smallest vector memory.
# Tokamax lists a call's tiles in a buffer of fixed size and does not check for overflow. This many always fit.
_MOST_TILES = 12_288


def why_unsupported(device: jax.Device | AbstractDevice, dtype: str, page: PageShape) -> str | None:
    """Return why the kernel does not support this device, compute dtype and page, or None if it does."""
    if device.device_kind not in _DEVICE_KINDS:
        return f"The TPU's paged-attention kernel needs a v5e, v5p, v6e or TPU7x, and this is a {device.device_kind}."
    if importlib.util.find_spec("tokamax") is None:
        return "The TPU's paged-attention kernel needs tokamax. Add the extra: pip install '.[tpu]'"
    importlib.import_module("tokamax")  # The import changes JAX's cache keys, so it must precede any compilation.
    if (dtype, page.dtype) not in _DTYPES:
        return f"The TPU's paged-attention kernel cannot compute in {dtype} with a KV cache in {page.dtype}."
    if page.tokens not in _PAGE_SIZES:
        return f"The TPU's paged-attention kernel needs pages of 64, 128, 256 or 512 tokens, not {page.tokens}."
    if _token_bytes(page_arrays(1, page)[0]) > _MAX_TOKEN_BYTES:
        return (
            f"The TPU's paged-attention kernel has no room for {page.heads} key heads of size {page.head_size} on one "
            "device. Raise mesh.tensor."
        )
    return None


def page_arrays(count: int, page: PageShape) -> tuple[jax.ShapeDtypeStruct, ...]:
    """Return the shape of one layer's cache in tokamax's layout, where keys and values share 32-bit words."""
    joined = _heads_per_row(page.heads, page.head_size)
    width = _LANES * math.ceil(page.head_size / _LANES)
    rows = 2 * math.ceil(page.heads / joined)
    per_word = 4 // jnp.dtype(page.dtype).itemsize
    if per_word == 4:  # A wide 8-bit head is cut into several rows.
        rows *= width // _LANES
        width = _LANES
    return (jax.ShapeDtypeStruct((count, page.tokens, math.ceil(rows / per_word), per_word, width), page.dtype),)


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

    `sinks` [K, Q] holds each query head's attention sink, in float32. The kernel rounds them to the queries' dtype.
    """
    (cache,) = pages
    decoding = batch.starts is None
    if decoding:  # The kernel wants idle sequences last.
        order = jnp.argsort(batch.lengths == 0)
        q, k, v, table, lengths = (jnp.asarray(array)[order] for array in (q, k, v, batch.table, batch.lengths))
        batch = PagedBatch(table, lengths, jnp.minimum(jnp.arange(len(q) + 1), jnp.count_nonzero(lengths)))
    k, v = (to_cache_dtype(array, cache.dtype) for array in (k, v))
    new = _join_heads(q, k, v)
    blocks = _block_sizes(new[0], cache)
    kernel = functools.partial(_kernel(blocks), sliding_window=window, soft_cap=cap)
    if sinks is not None:  # Joining the key heads pads them, but keeps the query heads in order.
        padded_sinks = _pad(sinks, 0, _heads_per_row(*k.shape[1:]))
        kernel = functools.partial(kernel, attention_sink=padded_sinks.reshape(-1))
    if batch.ahead is not None:
        kernel = functools.partial(kernel, return_lse=True)
    with jax.default_matmul_precision("highest" if q.dtype == jnp.float32 else "default"):
        results, cache = _call_in_parts(kernel, new, cache, batch, None if decoding else blocks["prefill_bq_sz"])
    out = _split_heads(results[0], q.shape)
    if batch.ahead is not None:
        tokens, heads, group, _ = q.shape
        logsumexp = results[1].reshape(tokens, -1, group)[:, :heads]
        out = add_later_keys(out, logsumexp, q, k, v, batch.ahead, cap)
    return (out[jnp.argsort(order)] if decoding else out), (cache,)


def _call_in_parts(
    kernel: _Kernel, new: tuple[Array, Array, Array], cache: Array, batch: PagedBatch, query_tile: int | None
) -> tuple[list[Array], Array]:
    """Call the kernel once, or on a few sequences at a time if its list of tiles could overflow.

    `new` holds q, k and v from `_join_heads`. `query_tile` is the number of new tokens in a tile, or None when
    decoding. Return the kernel's results for each token, and the updated cache.
    """
    tokens = len(new[0])
    longest = batch.table.shape[1] * cache.shape[1]
    query_tiles = _MOST_TILES // math.ceil(longest / _KEYS)
    # A tile for decoding has a shorter entry in the list, so twice as many fit.
    per_call = query_tiles - math.ceil(tokens / query_tile) if query_tile else 2 * query_tiles
    if per_call < 1:
        raise ValueError(
            f"The TPU's paged-attention kernel cannot add {tokens} tokens at once to sequences of {longest} tokens, "
            "because its list of tiles would overflow. "
            "Lower rollout.max_new_tokens, shorten the prompts, or set model.attention to blockwise."
        )

    def call(cache: Array, first: int, new: Iterable[Array]) -> tuple[list[Array], Array]:
        lengths = batch.lengths[first : first + per_call]
        table = batch.table[first : first + per_call].reshape(-1)
        starts = batch.starts[first : first + per_call + 1] - batch.starts[first]
        live = jnp.count_nonzero(lengths)
        decoded = 0 if query_tile else live
        out, cache, *more = kernel(*new, cache, lengths, table, starts, jnp.array([decoded, decoded, live]))
        return [out, *more], cache

    def joined(start: Array, earlier: Array, part: Array) -> Array:
        is_earlier = jnp.expand_dims(jnp.arange(tokens), range(1, part.ndim)) < start
        return jnp.where(is_earlier, earlier, jnp.roll(part, start, 0))

    results, cache = call(cache, 0, new)
    for first in range(per_call, len(batch.table), per_call):
        start = batch.starts[first]
        parts, cache = call(cache, first, (jnp.roll(array, -start, 0) for array in new))
        results = [joined(start, *pair) for pair in zip(results, parts, strict=True)]
    return results, cache


def _kernel(blocks: dict[str, int]) -> _Kernel:
    """Return tokamax's kernel. Its own device check would refuse a TPU that is only described, as in a plan."""
    from tokamax.ops import tpu

    return tpu.BatchedRpa(config=tpu.BatchedRpaConfig(**blocks), bypass_device_check=True)


def _block_sizes(queries: Array, cache: Array) -> dict[str, int]:
    """Return tokamax's default block sizes, lowered where the heads are too many for the chip's vector memory."""
    from jax.pallas import tpu

    room = 0.75 * tpu.get_tpu_info().vmem_capacity_bytes
    key_tile = 4 * _KEYS * _token_bytes(cache)  # This counts three buffers and the copy in use.
    _, heads, width = queries.shape
    # Each query needs buffers, the softmax's state and scores.
    per_query = heads * (9 * width * queries.dtype.itemsize + 4 * _KEYS)
    decode_batch = next((size for size in (8, 4, 2) if size * key_tile <= room), 1)
    choices = ((2, 128), (1, 128), (1, 64), (1, 32))
    fitting = [(count, size) for count, size in choices if count * (key_tile + size * per_query) <= room]
    prefill_batch, size = fitting[0] if fitting else (1, 16)
    return {
        "bkv_sz": _KEYS,
        "decode_batch_size": decode_batch,
        "prefill_batch_size": prefill_batch,
        "prefill_bq_sz": size,
        "prefill_bq_c_sz": min(size, 64),
    }


def _token_bytes(cache: Array | jax.ShapeDtypeStruct) -> int:
    """Return the bytes that one token takes in one layer's cache."""
    return math.prod(cache.shape[2:]) * cache.dtype.itemsize


def _heads_per_row(heads: int, head_size: int) -> int:
    """Return how many key heads fit side by side in the 128 lanes."""
    return max(1, min(heads, _LANES // head_size))


def _join_heads(q: Array, k: Array, v: Array) -> tuple[Array, Array, Array]:
    """Put narrow key heads side by side, since the kernel would pad each to 128 lanes and so enlarge the cache.

    A query is zero outside the lanes of its own key head, so its scores do not change.
    """
    tokens, heads, group, head_size = q.shape
    joined = _heads_per_row(heads, head_size)
    q, k, v = (_pad(array, 1, joined) for array in (q, k, v))
    own_lanes = jnp.eye(joined, dtype=bool)[:, None, :, None]
    q = jnp.where(own_lanes, q.reshape(tokens, -1, joined, group, 1, head_size), 0)
    q, k, v = (_pad(array.reshape(tokens, -1, joined * head_size), 2, _LANES) for array in (q, k, v))
    return q, k, v


def _split_heads(out: Array, shape: tuple[int, ...]) -> Array:
    """Return each query's result from the lanes of its own key head, in the queries' `shape`."""
    tokens, heads, group, head_size = shape
    joined = _heads_per_row(heads, head_size)
    out = out[..., : joined * head_size].reshape(tokens, -1, joined, group, joined, head_size)
    out = jnp.stack([out[:, :, head, :, head] for head in range(joined)], axis=2)
    return out.reshape(tokens, -1, group, head_size)[:, :heads]


def _pad(array: Array, axis: int, multiple: int) -> Array:
    """Pad one axis with zeros to a multiple of `multiple`."""
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, -array.shape[axis] % multiple)
    return jnp.pad(array, widths)
