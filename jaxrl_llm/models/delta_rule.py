"""The gated delta rule (Yang et al. 2024, arXiv:2412.06464), computed a chunk of tokens at a time.

Each head has a state S, a matrix from keys to values. For each token in turn,

    u = beta * (v - decay * k S),    S = decay * S + outer(k, u),    output = q S.

Within a chunk, every `u` is linear in the state with which the token's sequence entered the chunk, and one triangular
solve finds the coefficients. That leaves only the entry states to be passed from chunk to chunk. This file has the
arithmetic of a chunk. The learner (`delta_forest.py`) and the sampler (`recurrent_states.py`) each pass the states.

Axes: T tokens, K key heads, G value heads per key head, F the features of a key head with those of its value heads,
H = K * G heads, N chunks, C tokens of a chunk, Dk key size, Dv value size.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.models.array_ops import contract

CHUNK = 64
_NORM_EPS = 1e-6  # This is added to the squared length of a query or a key.


class DeltaInputs(NamedTuple):
    """What a recurrent layer hands to the recurrence. The fields also serve as those arrays' partition specs."""

    features: Any  # [..., T, K, F] each head's query, key and values, before the convolution
    beta: Any  # [..., T, K, G] how strongly each token writes, in float32
    log_decay: Any  # [..., T, K, G] in float32
    filters: Any  # [taps, K, F] the convolution's weights, with that of the newest token last

    def map_tokens(self, function: Callable[[Array], Array]) -> "DeltaInputs":
        """Return a copy with `function` applied to each array that has an entry for every token."""
        return DeltaInputs(function(self.features), function(self.beta), function(self.log_decay), self.filters)


class Chunks(NamedTuple):
    """All that can be computed for each chunk without knowing its entry states. One chunk's arrays have no axis N."""

    readers: Array  # [N, H, 2 * C, Dk] multiplied by an entry state, these give its part in `u` and then in the output
    writes: Array  # [N, H, C, Dv] each token's `u` if its entry state were zero
    keys: Array  # [N, H, C, Dk]
    log_decay: Array  # [N, H, C] the sum from the chunk's entry to each token, inclusive


def convolve(history: Sequence[Array], filters: Array, key_size: int, group: int) -> tuple[Array, Array, Array]:
    """Return the queries and keys [T, H, Dk] and the values [T, H, Dv], all in float32.

    `history[n]` [T, K, F] holds the features of the token that is n places before each token in its own sequence.
    """
    taps = zip(history, filters[::-1].astype(jnp.float32), strict=True)
    convolved = jax.nn.silu(sum(features * weights for features, weights in taps))
    q, k, v = jnp.split(convolved, [key_size, 2 * key_size], -1)

    def unit_length(vectors: Array) -> Array:
        return (vectors * jax.lax.rsqrt(jnp.square(vectors).sum(-1, keepdims=True) + _NORM_EPS)).repeat(group, 1)

    return unit_length(q) * key_size**-0.5, unit_length(k), v.reshape(len(v), v.shape[1] * group, -1)


def in_chunks(per_token: Array, fill: int = 0) -> Array:
    """Return [T, ...] as [N, C, ...], with the last chunk padded."""
    padding = [(0, -len(per_token) % CHUNK)] + [(0, 0)] * (per_token.ndim - 1)
    return jnp.pad(per_token, padding, constant_values=fill).reshape(-1, CHUNK, *per_token.shape[1:])


def prepare(qkv: Sequence[Array], inputs: DeltaInputs, follows: Array) -> tuple[Chunks, Array]:
    """Return the chunks, and the weights [N, H, C, C] with which each token's output takes each token's `u`.

    `qkv` is the result of `convolve`. `follows` [N, C, C] is true at [i, j] if token j is token i or comes before it in
    its sequence.
    """
    dtype = inputs.features.dtype
    q, k, v = (in_chunks(array).swapaxes(1, 2) for array in qkv)
    beta, own_log_decay = (
        in_chunks(array.reshape(len(array), -1)).swapaxes(1, 2) for array in (inputs.beta, inputs.log_decay)
    )
    follows = follows[:, None]
    log_decay = jnp.where(follows, own_log_decay[..., None, :], 0).sum(-1)
    between = jnp.exp(jnp.where(follows, log_decay[..., None] - log_decay[..., None, :], -jnp.inf))
    since_entry = jnp.exp(log_decay)[..., None]

    keys = k.astype(dtype)
    overlaps = beta[..., None] * between * contract("nhik,nhjk->nhij", k, keys)
    identity = jnp.broadcast_to(jnp.eye(CHUNK), overlaps.shape)
    inverse = jax.lax.linalg.triangular_solve(overlaps, identity, left_side=True, lower=True, unit_diagonal=True)
    solver = inverse * beta[..., None, :]
    erasers = contract("nhij,nhjk->nhik", solver, (since_entry * k).astype(dtype))
    chunks = Chunks(
        readers=jnp.concatenate([erasers, since_entry * q], 2).astype(dtype),
        writes=contract("nhij,nhjv->nhiv", solver, v.astype(dtype)),
        keys=keys,
        log_decay=log_decay,
    )
    return chunks, between * contract("nhik,nhjk->nhij", q, keys)


def read(readers: Array, state: Array, entering: Array) -> Array:
    """Return what one chunk reads [H, 2 * C, Dv] from `state` [H, Dk, Dv], for the tokens that are `entering` [C]."""
    reads = contract("hck,hkv->hcv", readers, state.astype(readers.dtype))
    return jnp.where(jnp.tile(entering, 2)[:, None], reads, 0)


def state_after(chunk: Chunks, reads: Array, entry: Array, token: Array, follows: Array) -> Array:
    """Return the state [H, Dk, Dv] after one token of one chunk, given that token's entry state.

    `reads` [H, 2 * C, Dv] are the chunk's, and `follows` [C] is the token's row of the chunk's mask.
    """
    log_decay = jnp.where(jnp.arange(CHUNK) == token, chunk.log_decay, 0).sum(-1, keepdims=True)
    between = jnp.exp(jnp.where(follows, log_decay - chunk.log_decay, -jnp.inf))
    written = (between[..., None] * (chunk.writes - reads[:, :CHUNK])).astype(chunk.keys.dtype)
    return jnp.exp(log_decay)[..., None] * entry + contract("hck,hcv->hkv", chunk.keys, written)


def outputs(chunks: Chunks, scores: Array, reads: Array, count: int) -> Array:
    """Return the outputs [T, H, Dv] of the first `count` tokens, given all chunks' `reads` [N, H, 2 * C, Dv]."""
    erased, from_entry = jnp.split(reads, 2, 2)
    dtype = chunks.keys.dtype
    result = from_entry + contract("nhij,nhjv->nhiv", scores, (chunks.writes - erased).astype(dtype))
    return jax.lax.collapse(result.swapaxes(1, 2), 0, 2)[:count].astype(dtype)


def step(state: Array, q: Array, k: Array, v: Array, beta: Array, log_decay: Array) -> tuple[Array, Array]:
    """Return the output [..., Dv] of one token and the new `state` [..., Dk, Dv], all in float32.

    Both products with the state are taken before it changes, so that it is read twice and written once.
    """
    decay = jnp.exp(log_decay)[..., None]
    products = decay[..., None] * contract("...nk,...kv->...nv", jnp.stack([k, q], -2), state)
    written = beta[..., None] * (v - products[..., 0, :])
    output = products[..., 1, :] + (q * k).sum(-1, keepdims=True) * written
    return output, decay[..., None] * state + k[..., None] * written[..., None, :]
