"""Which blocks of a packed row's attention the mask hides wholly, and which it leaves wholly visible."""

import jax.numpy as jnp
from jax import Array, lax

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
