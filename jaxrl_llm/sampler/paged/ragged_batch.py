"""The inputs of every paged-attention kernel: a ragged batch of sequences, each with its page table.

Axes: S sequences, T new tokens of all sequences, J pages of a sequence.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

Pages = tuple[Array, ...]  # This is one layer's KV cache. Each array has the pages on its first axis.
SPARE_PAGE = 0  # No sequence owns this page, so padding may write anything finite to it, in any order.


class PageShape(NamedTuple):
    """The shape and dtype of one page on one device."""

    tokens: int
    heads: int  # This counts key heads.
    head_size: int
    dtype: str


class PagedBatch(NamedTuple):
    """S sequences that together add T new tokens to the KV cache.

    The arrays are NumPy's on the host, and JAX's inside a program.

    Attributes:
        table: [S, J] the pages of each sequence, in order. Entries past a sequence's length need not be read.
        lengths: [S] the length of each sequence, including its new tokens. An idle sequence has length 0.
        starts: [S + 1] where each sequence's new tokens start among the T. Idle sequences come last, and tokens from
            `starts[-1]` on are padding. `starts` is None when decoding: token i then belongs to sequence i, and any
            sequence may be idle.
        state_numbers: [S] each sequence's state, if the pool has states. The kernels do not read this.
        ahead: [T] how many of the later new tokens each new token sees, in a prefill call with two-way images.
    """

    table: Any
    lengths: Any
    starts: Any = None
    state_numbers: Any = None
    ahead: Any = None

    def owners(self, count: int) -> tuple[Array, Array]:
        """Return each new token's sequence [T] and position [T], with T = `count`. Padding has position -1."""
        tokens = jnp.arange(count)
        if self.starts is None:
            return tokens, self.lengths - 1
        sequences = (tokens[:, None] >= self.starts[1:-1]).sum(1)
        positions = (self.lengths - self.starts[1:])[sequences] + tokens
        return sequences, jnp.where(tokens < self.starts[-1], positions, -1)

    def addresses(self, count: int, page_size: int) -> tuple[Array, Array]:
        """Return each new token's page [T] and offset in the page [T]. Padding goes to the spare page."""
        sequences, positions = self.owners(count)
        ranks, offsets = jnp.divmod(jnp.maximum(positions, 0), page_size)
        return jnp.where(positions < 0, SPARE_PAGE, self.table[sequences, ranks]), offsets


def to_cache_dtype(array: Array, dtype: jax.typing.DTypeLike) -> Array:
    """Round keys or values to the cache's type. An 8-bit float saturates, where a plain cast would give NaN."""
    if jnp.dtype(dtype).itemsize == 1:
        largest = float(jnp.finfo(dtype).max)
        array = jnp.clip(array, -largest, largest)
    return array.astype(dtype)
