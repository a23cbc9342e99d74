"""Two-way attention within an image, as a correction to the result of a causal paged-attention kernel.

A prefill call never ends inside an image, so the later tokens that a query may see are among the call's new tokens.
They join the kernel's softmax through its logsumexp. The work grows with the tokens of one image, and a call that has
no image skips it.

Axes: T new tokens, K key heads, Q query heads per key head, H head size, N blocks of B tokens.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.models.array_ops import plain_contract, soft_cap
from jaxrl_llm.models.attention_mask import HIDDEN

_BLOCK = 128


def add_later_keys(
    out: Array, logsumexp: Array, q: Array, k: Array, v: Array, ahead: Array, cap: float | None
) -> Array:
    """Return the attention output after each query's later keys have joined its softmax.

    Args:
        out: [T, K, Q, H] the output of causal attention. The result has the same shape and dtype.
        logsumexp: [T, K, Q] the natural logarithm of the denominator of that softmax.
        q: [T, K, Q, H] the scaled queries.
        k, v: [T, K, H] the new keys and values, as the cache holds them.
        ahead: [T] how many later tokens each query sees. No sliding window hides a later token.
        cap: The soft cap on scores, or None.
    """
    count = len(q)

    def in_blocks(array: Array) -> Array:
        padded = jnp.pad(array, [(0, -count % _BLOCK)] + [(0, 0)] * (array.ndim - 1))
        return padded.reshape(-1, _BLOCK, *array.shape[1:])

    queries, keys, values = (in_blocks(array.astype(q.dtype)) for array in (q, k, v))
    places = jnp.arange(_BLOCK)
    last = places + in_blocks(ahead)  # [N, B] each query's last key, counted from the start of the query's block

    def visit(shift: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        """Let each block of queries attend to the block of keys that is `shift` blocks after it."""
        total, before = state
        key_places = shift * _BLOCK + places
        visible = (places[:, None] < key_places) & (key_places <= last[..., None])
        scores = soft_cap(plain_contract("nbkqh,nckh->nbkqc", queries, jnp.roll(keys, -shift, 0)), cap)
        scores = jnp.where(visible[:, :, None, None], scores, HIDDEN)
        after = jnp.logaddexp(before, jax.nn.logsumexp(scores, -1))
        weights = jnp.exp(scores - after[..., None])
        added = plain_contract("nbkqc,nckh->nbkqh", weights, jnp.roll(values, -shift, 0))
        return jnp.exp(before - after)[..., None] * total + added, after

    shifts = jnp.where(ahead.any(), last.max() // _BLOCK + 1, 0)
    start = (in_blocks(out.astype(jnp.float32)), in_blocks(logsumexp.astype(jnp.float32)))
    total, _ = jax.lax.fori_loop(0, shifts, visit, start)
    corrected = total.reshape(-1, *out.shape[1:])[:count].astype(out.dtype)
    return jnp.where(ahead[:, None, None, None] > 0, corrected, out)  # A kernel may leave anything in the padding.
