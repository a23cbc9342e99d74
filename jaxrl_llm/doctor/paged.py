"""The check of the sampler's paged attention.

A kernel's cache has a layout of its own, so the kernel fills it itself, call after call. Feeding and decoding are
checked apart, so that a failure of one says nothing about the other.

Axes: N tokens of all sequences, C calls, T new tokens of a call, S sequences of a call, J pages of a table.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_llm.doctor.attention import dense_attention, random_heads, window_and_cap
from jaxrl_llm.doctor.comparison import TOLERANCES, Comparison, Results
from jaxrl_llm.models.network import Network
from jaxrl_llm.sampler.paged.batch import PagedBatch, Pages
from jaxrl_llm.sampler.paged.choice import TPU
from jaxrl_llm.sampler.pool import PoolLayout, paged_attention

_SEQUENCES = 16  # Of a call. Most are idle.
_SLOTS = (1, 2, 7, 14)  # Where the live sequences decode.
_BFLOAT16_SCORES = 0.1  # The tolerance of Tokamax's kernel, which rounds its scores and running sums too.


@dataclasses.dataclass
class _Sequence:
    tokens: np.ndarray  # Their numbers among the N.
    table: np.ndarray  # [J]
    shared: int  # The leading tokens, in whole pages, that the first sequence writes for it.


def paged_comparison(
    network: Network, length: int, *, decode: bool, limited: bool = False, cache_dtype: str | None = None
) -> Comparison:
    """Compare paged attention on sequences of up to `length` tokens, with shared pages and idle slots."""
    layout = PoolLayout.of(network, cache_dtype)
    window, cap = window_and_cap(length, limited)
    random = np.random.default_rng(0)
    sequences = _sequences(random, length, layout.page.tokens)
    count = int(sequences[-1].tokens[-1]) + 1
    numbers, batches = _calls(random, sequences, None if decode else length, count)
    places = np.argsort(numbers.ravel())[:count]  # Of each token among the calls' results.
    visible = np.zeros((count, count), bool)
    positions = np.zeros(count, np.int32)
    for sequence in sequences:
        visible[np.ix_(sequence.tokens, sequence.tokens)] = np.tri(len(sequence.tokens), dtype=bool)
        positions[sequence.tokens] = np.arange(len(sequence.tokens))

    def kernel(q: Array, k: Array, v: Array, calls: Any, _: Any) -> Results:
        def call(pages: Pages, given: tuple[Array, PagedBatch]) -> tuple[Pages, Array]:
            own, batch = jax.tree.map(lambda x: x[None], given)
            new = (x.at[own].get(mode="clip") for x in (q, k, v))
            out, pages = paged_attention(*new, pages=pages, batch=batch, layout=layout, window=window, cap=cap)
            return pages, out[0]

        shapes = layout.abstract(1 + len(sequences) * len(sequences[0].table))[0]
        stale = tuple(jnp.ones(x.shape, x.dtype) for x in shapes)  # A reused page is not blank.
        out = jax.lax.scan(call, stale, calls)[1]
        # Even the results of padding and idle slots must be finite, since they pass through the next layers.
        return {"value": jnp.where(jnp.isfinite(out).all(), out.reshape(-1, *q.shape[1:])[places], jnp.nan)}

    def reference(q: Array, k: Array, v: Array, _: Any, mask: tuple[Array, Array]) -> Results:
        return {"value": dense_attention(q, k, v, *mask, window, cap)}

    inputs = (*random_heads(random, network, (count,), layout.page.dtype), (numbers, batches), (visible, positions))
    rounds_scores = layout.kernel == TPU and network.dtype == "bfloat16"
    tolerance = _BFLOAT16_SCORES if rounds_scores else TOLERANCES[network.dtype]
    return Comparison(kernel, reference, inputs, tolerance, layout.kernel.name, layout.kernel.reason)


def _sequences(random: np.random.Generator, length: int, page: int) -> list[_Sequence]:
    """Return a long sequence, a branch of it, and two short ones, on pages that lie in no order."""
    half = length // 2 // page * page
    width = -(-length // page)
    tables = 1 + random.permutation(len(_SLOTS) * width).reshape(-1, width).astype(np.int32)
    sequences = []
    start = 0
    for table, (size, shared) in zip(
        tables, ((length, 0), (length * 4 // 5, half), (page + 1, 0), (3, 0)), strict=True
    ):
        table[: shared // page] = tables[0, : shared // page]
        table[-(-size // page) :] = 0
        sequences.append(_Sequence(np.r_[:shared, start : start + size - shared], table, shared))
        start += size - shared
    return sequences


def _calls(
    random: np.random.Generator, sequences: list[_Sequence], feed_tokens: int | None, padding: int
) -> tuple[np.ndarray, PagedBatch]:
    """Return the tokens' numbers [C, T] and the batches of the calls that feed the sequences, or else decode them."""
    done = [sequence.shared for sequence in sequences]
    calls = []
    # A branch waits until the first sequence has written their shared pages.
    while live := [n for n, each in enumerate(sequences) if done[n] < len(each.tokens) and each.shared <= done[0]]:
        numbers = np.full(feed_tokens or _SEQUENCES, padding, np.int32)
        table = np.zeros((_SEQUENCES, len(sequences[0].table)), np.int32)
        lengths = np.zeros(_SEQUENCES, np.int32)
        starts = np.zeros(_SEQUENCES + 1, np.int32)
        for rank, n in enumerate(live):
            most = random.integers(feed_tokens // 16, feed_tokens // len(sequences)) if feed_tokens else 1
            new = sequences[n].tokens[done[n] : done[n] + most]
            done[n] += len(new)
            slot = rank if feed_tokens else _SLOTS[n]
            first = starts[rank] if feed_tokens else slot
            numbers[first : first + len(new)] = new
            table[slot] = sequences[n].table
            lengths[slot] = done[n]
            starts[rank + 1 :] += len(new)
        calls.append((numbers, PagedBatch(table, lengths, starts if feed_tokens else None)))
    return jax.tree.map(lambda *each: np.stack(each), *calls)
