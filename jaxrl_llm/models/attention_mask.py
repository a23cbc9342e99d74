"""The attention mask of packed rows, and the tables that tell a flash kernel which blocks of it to skip.

A packed row is a forest of tokens in depth-first order (see `packing`). Key k is visible to query q when
k <= q < end[k], that is, when k is q itself or an ancestor of q. With a sliding window, positions[q] - positions[k]
must also be less than the window.

In Gemma 3, a token of an image also sees the image's later tokens, which follow it directly in the row. The first
condition is then k <= q + ahead[q]. A sliding window hides only earlier keys.

Axes: R rows, L tokens, Lq of which are this device's queries.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

HIDDEN = -1e30  # The score of a masked key. It is finite, so that a softmax over only masked keys gives no NaN.
NO_WINDOW = 2**30  # A sliding window so large that it hides nothing.


class Mask(NamedTuple):
    """The arrays that decide which keys each of one device's queries can see."""

    positions: Array  # [R, L] each token's depth in its tree
    end: Array  # [R, L] the index at which each token's subtree ends
    first_query: Array  # [] the index in the row of this device's first query
    window: Array | None  # [] the size of the sliding window
    ahead: Array | None = None  # [R, L] how many later tokens each token sees

    def indices(self) -> Array:
        """Return each token's index in its row, [R, L]."""
        return lax.broadcasted_iota(jnp.int32, self.end.shape, 1)

    def at_queries(self, per_token: Array, query_count: int) -> Array:
        """Return the slice [R, Lq] of `per_token` [R, L] that belongs to this device's queries."""
        return lax.dynamic_slice_in_dim(per_token, self.first_query, query_count, 1)

    def last_keys(self, query_count: int) -> Array | None:
        """Return the index [R, Lq] of the last key that each query sees, or None if that is always the query."""
        return None if self.ahead is None else self.at_queries(self.indices() + self.ahead, query_count)


def live_blocks(mask: Mask, query_count: int, query_block: int, key_block: int) -> Array:
    """Return [R, query blocks, key blocks], false where no query of the one block sees any key of the other.

    Without a sliding window the table is exact. Next to a fork in the tree, a block that the window hides may stay
    live, as if the window were up to `key_block` tokens wider.
    """
    positions, end, first_query, window, _ = mask
    query_start = first_query + jnp.arange(0, query_count, query_block)[:, None]
    key_start = jnp.arange(0, end.shape[1], key_block)
    # This counts the queries, from the block's first, that come before the end of some key's subtree.
    reach = _in_blocks(end, key_block).max(-1)[:, None] - query_start
    last_keys = mask.last_keys(query_count)
    if last_keys is None:
        key_stop = jnp.minimum(query_start + query_block, first_query + query_count)
    else:
        key_stop = _in_blocks(last_keys, query_block).max(-1)[..., None] + 1
    live = (key_start < key_stop) & (reach > 0)
    if window is None:
        return live
    # The keys of a block that a later query sees are on the path to the block's last token, so none is deeper than it.
    shallowest = lax.cummin(_in_blocks(mask.at_queries(positions, query_count), query_block), 2)
    query_depth = jnp.take_along_axis(shallowest, jnp.clip(reach, 1, query_block) - 1, 2)
    distance = query_depth - _in_blocks(positions, key_block)[:, None, :, -1]
    return live & ((distance < window) | (key_start + key_block > query_start))


def full_blocks(mask: Mask, query_count: int, query_block: int, key_block: int) -> Array:
    """Return [R, query blocks, key blocks], true where every query of the one block sees every key of the other.

    A pair of blocks that needs `mask.ahead` to be wholly visible is not marked.
    """
    positions, end, first_query, window, _ = mask
    query_start = first_query + jnp.arange(0, query_count, query_block)[:, None]
    query_stop = jnp.minimum(query_start + query_block, first_query + query_count)
    key_stop = jnp.arange(0, end.shape[1], key_block) + key_block
    full = (key_stop <= query_start + 1) & (query_stop <= _in_blocks(end, key_block).min(-1)[:, None])
    if window is None:
        return full
    deepest = _in_blocks(mask.at_queries(positions, query_count), query_block).max(-1)
    return full & (deepest[..., None] - _in_blocks(positions, key_block).min(-1)[:, None] < window)


def _in_blocks(per_token: Array, size: int) -> Array:
    """Reshape [R, L] to [R, blocks, size], padding the last block with its last entry."""
    padding = ((0, 0), (0, -per_token.shape[1] % size))
    return jnp.pad(per_token, padding, "edge").reshape(len(per_token), -1, size)
