"""What every paged-attention kernel is given: a ragged batch of sequences, each with its page table."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

Pages = tuple[Array, ...]  # One layer's cache on one device. Each array has the pages on its first axis.
SPARE_PAGE = 0  # No sequence owns this page, so padding may write anything finite to it, in any order.


class PageShape(NamedTuple):
    """What one page holds on one device."""

    tokens: int
    heads: int  # Key heads.
    head_size: int
    dtype: str


class PagedBatch(NamedTuple):
    """S sequences that bring T new tokens between them.

    Attributes:
        table: [S, J] the pages of each sequence, in order. Entries past its length name pages that it need not read.
        lengths: [S] the tokens of each sequence, with its new ones. An idle sequence has 0.
        starts: [S + 1] where each sequence's new tokens start among the T. Idle sequences come last, and tokens from
            `starts[-1]` on are padding. It is None when decoding: token i then belongs to sequence i, and any
            sequence may be idle.
    """

    table: Any
    lengths: Any
    starts: Any = None

    def owners(self, count: int) -> tuple[Array, Array]:
        """Return the sequence of each of `count` new tokens, and its position there, which is -1 for padding."""
        tokens = jnp.arange(count)
        if self.starts is None:
            return tokens, self.lengths - 1
        sequences = (tokens[:, None] >= self.starts[1:-1]).sum(1)
        positions = (self.lengths - self.starts[1:])[sequences] + tokens
        return sequences, jnp.where(tokens < self.starts[-1], positions, -1)

    def addresses(self, count: int, page_size: int) -> tuple[Array, Array]:
        """Return the page of each of `count` new tokens, and its offset there. Padding goes to the spare page."""
        sequences, positions = self.owners(count)
        ranks, offsets = jnp.divmod(jnp.maximum(positions, 0), page_size)
        return jnp.where(positions < 0, SPARE_PAGE, self.table[sequences, ranks]), offsets


def to_cache_dtype(x: Array, dtype: jax.typing.DTypeLike) -> Array:
    """Round keys or values to the cache's type. An 8-bit float saturates, where a plain cast would give NaN."""
    if jnp.dtype(dtype).itemsize == 1:
        largest = float(jnp.finfo(dtype).max)
        x = jnp.clip(x, -largest, largest)
    return x.astype(dtype)
