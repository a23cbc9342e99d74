"""Comparing a kernel with a dense float32 reference in plain XLA, on one device.

The check of the learner's attention, on rows that hold forests.

Axes: R rows, L tokens, K key heads, Q query heads per key head, H head size.

The check of the experts' grouped products.

Axes: R rows, T tokens, A experts chosen per token, E experts, W the model's width, M an expert's width.

The check of the sampler's paged attention.

A kernel's cache has a layout of its own, so the kernel fills it itself, call after call. Feeding and decoding are
checked apart, so that a failure of one says nothing about the other.

Axes: N tokens of all sequences, C calls, T new tokens of a call, S sequences of a call, J pages of a table.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxrl_llm.models.attention import attention_choice, packed_attention
from jaxrl_llm.models.experts import GPU_KERNEL, TILES, experts_choice, mix
from jaxrl_llm.models.network import Network
from jaxrl_llm.models.sharding import sharding
from jaxrl_llm.models.tuning import tuning
from jaxrl_llm.sampler.kv_cache import PoolLayout, paged_attention
from jaxrl_llm.sampler.paged.choice import TPU
from jaxrl_llm.sampler.paged.ragged_batch import PagedBatch, Pages

Results = dict[str, Array]
# A misplaced key or expert gives an error near 1. Rounding to bfloat16 gives up to 0.03, in the gradient of q.
TOLERANCES = {"float32": 1e-4, "bfloat16": 0.08}


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Two functions that must agree on the same inputs. The reference gets those inputs in float32."""

    kernel: Callable[..., Results]
    reference: Callable[..., Results]
    inputs: tuple[Any, ...]
    tolerance: float
    name: str  # Of the kernel.
    reason: str | None  # Why an accelerator gets the slow kernel.

    def run(self, mesh: Mesh, found: dict[str, Any]) -> bool:
        """Add the kernel's name and errors to `found`, and return whether all errors are within the tolerance."""
        found |= {"kernel": self.name, "slow_because": self.reason, "tolerance": self.tolerance}
        inputs = jax.device_put(self.inputs, sharding(mesh))
        results = jax.device_get(jax.jit(self.kernel)(*inputs))
        with jax.default_matmul_precision("highest"):
            expected = jax.device_get(jax.jit(lambda *xs: self.reference(*jax.tree.map(_widened, xs)))(*inputs))
        errors = {name: worst_error(results[name], expected[name]) for name in expected}
        found["errors"] = errors
        return all(error <= self.tolerance for error in errors.values())


def worst_error(found: Any, expected: Any) -> float:
    """Return the largest relative error of any vector along the last axis, so that one wrong token stands out.

    A vector that is shorter than the root mean square of all is measured against that. NaN gives NaN.

    >>> worst_error([[3.0, 4.0], [0.0, 4.0]], [[3.0, 4.0], [0.0, 5.0]])
    0.2
    """
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    norms = np.linalg.norm(expected, axis=-1)
    scales = np.maximum(norms, np.sqrt(np.mean(norms**2)))
    return float(np.max(np.linalg.norm(found - expected, axis=-1) / scales))


def with_gradients(function: Callable[..., Array], *names: str) -> Callable[..., Results]:
    """Return a function of (cotangent, *arguments) that gives the value and the gradients of the first arguments."""

    def both(cotangent: Array, *arguments: Any) -> Results:
        fixed = arguments[len(names) :]
        value, backward = jax.vjp(lambda *varied: function(*varied, *fixed), *arguments[: len(names)])
        gradients = backward(cotangent.astype(value.dtype))
        return {"value": value} | {f"d_{name}": gradient for name, gradient in zip(names, gradients, strict=True)}

    return both


def normal(random: np.random.Generator, shape: tuple[int, ...], dtype: str, scale: float = 1.0) -> np.ndarray:
    """Draw normal values on the host, rounded to `dtype`."""
    return (scale * random.standard_normal(shape, np.float32)).astype(jnp.dtype(dtype))


def _widened(x: Array) -> Array:
    return x.astype(jnp.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x


_SCORE_SPREAD = 2.0  # A few keys then have most of a query's weight, and losing one shows.
_CAP = 3.0  # Low enough to bend those scores.
# Nodes in depth-first order, as (share of the row, parent): a tree of three levels, a lone sequence, and a group.
_FOREST = ((0.2, None), (0.11, 0), (0.19, 1), (0.03, 1), (0.13, 0), (0.1, None), (0.05, None), (0.07, 6), (0.09, 6))


def attention_comparison(network: Network, length: int, *, limited: bool) -> Comparison:
    """Compare packed attention in value and gradient. If `limited`, it has a sliding window and a soft cap."""
    window, cap = window_and_cap(length, limited)
    positions, end = _rows(length)
    random = np.random.default_rng(0)
    q, k, v = random_heads(random, network, positions.shape, network.dtype)

    def kernel(q: Array, k: Array, v: Array, positions: Array, end: Array, window: Array | None) -> Array:
        return packed_attention(positions, end, network.mesh, network.attention, cap)(q, k, v, window)

    def reference(q: Array, k: Array, v: Array, positions: Array, end: Array, window: Array | None) -> Array:
        places = jnp.arange(length)
        visible = (places <= places[:, None]) & (places[:, None] < end[:, None])
        return jax.vmap(functools.partial(dense_attention, window=window, cap=cap))(q, k, v, visible, positions)

    return Comparison(
        with_gradients(kernel, "q", "k", "v"),
        with_gradients(reference, "q", "k", "v"),
        (normal(random, q.shape, network.dtype), q, k, v, positions, end, window and np.int32(window)),
        TOLERANCES[network.dtype],
        *attention_choice(network),
    )


def dense_attention(q: Array, k: Array, v: Array, visible: Array, positions: Array, window: Any, cap: Any) -> Array:
    """Attend with q [L, K, Q, H] to k and v [L, K, H], by one softmax over all that `visible` [L, L] allows."""
    scores = jnp.einsum("ikqh,jkh->kqij", q, k)
    if cap is not None:
        scores = cap * jnp.tanh(scores / cap)
    if window is not None:
        visible &= positions[:, None] - positions < window
    return jnp.einsum("kqij,jkh->ikqh", jax.nn.softmax(jnp.where(visible, scores, -jnp.inf)), v)


def window_and_cap(length: int, limited: bool) -> tuple[int | None, float | None]:
    """Return a window that ends inside a block and a soft cap, or neither."""
    return (length // 7, _CAP) if limited else (None, None)


def random_heads(
    random: np.random.Generator, network: Network, shape: tuple[int, ...], key_dtype: str
) -> tuple[np.ndarray, ...]:
    """Draw scaled queries [*shape, K, Q, H], and keys and values [*shape, K, H] that `key_dtype` holds exactly."""
    a = network.architecture
    scale = _SCORE_SPREAD / a.head_size**0.5
    q = normal(random, (*shape, a.kv_heads, a.heads // a.kv_heads, a.head_size), network.dtype, scale)
    k, v = normal(random, (2, *shape, a.kv_heads, a.head_size), key_dtype).astype(q.dtype)
    return q, k, v


def _rows(length: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions and ends [2, L] of a padded forest, and of one sequence that fills its row."""
    positions = np.stack([np.zeros(length), np.arange(length)]).astype(np.int32)
    end = np.stack([np.arange(length) + 1, np.full(length, length)]).astype(np.int32)
    paths: list[np.ndarray] = []  # Each node's places in the row, after those of its ancestors.
    start = 0
    for share, parent in _FOREST:
        stop = start + int(share * length)
        path = np.r_[np.arange(0) if parent is None else paths[parent], start:stop]
        positions[0, path] = np.arange(len(path))
        end[0, path] = stop
        paths.append(path)
        start = stop
    return positions, end


_VARIED = ("x", "gates", "gate_weight", "up_weight", "down_weight")


def with_experts(config: dict[str, Any]) -> dict[str, Any]:
    """Return a Qwen3 config with experts in place of its MLP."""
    sizes = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": config["intermediate_size"] // 4}
    return config | sizes | {"model_type": "qwen3_moe"}


def experts_comparison(network: Network, tokens: int) -> Comparison:
    """Compare a mixture of experts in value and gradient. Loads are uneven, and one expert gets no token."""
    a, dtype = network.architecture, network.dtype
    name, reason = experts_choice(network)
    if name == TILES and tokens * a.active_experts <= tuning(network.mesh).ragged_rows:
        name = "ragged_dot (XLA)"
    random = np.random.default_rng(0)
    preferences = random.gumbel(size=(1, tokens, a.experts)) - np.linspace(0, 3, a.experts)
    preferences[..., 1] = -np.inf
    chosen = np.argsort(-preferences)[..., : a.active_experts].astype(np.int32)
    gates = random.dirichlet(np.ones(a.active_experts), (1, tokens)).astype(np.float32)
    cotangent, x = normal(random, (2, 1, tokens, a.width), dtype)
    gate, up = normal(random, (2, a.experts, a.width, a.mlp), dtype, a.width**-0.5)
    down = normal(random, (a.experts, a.mlp, a.width), dtype, a.mlp**-0.5)

    def kernel(x: Array, gates: Array, gate: Array, up: Array, down: Array, chosen: Array) -> Array:
        return mix(x, chosen, gates, (gate, up, down), jax.nn.silu, network.mesh, name == GPU_KERNEL)

    inputs = (cotangent, x, gates, gate, up, down, chosen)
    functions = with_gradients(kernel, *_VARIED), with_gradients(_dense_experts, *_VARIED)
    return Comparison(*functions, inputs, TOLERANCES[dtype], name, reason)


def _dense_experts(x: Array, gates: Array, gate: Array, up: Array, down: Array, chosen: Array) -> Array:
    """Apply every expert to every token, and weight the experts that a token did not choose by 0."""
    shares = jnp.einsum("rta,rtae->rte", gates, jax.nn.one_hot(chosen, len(gate)))
    hidden = jax.nn.silu(jnp.einsum("rtw,ewm->rtem", x, gate)) * jnp.einsum("rtw,ewm->rtem", x, up)
    return jnp.einsum("rtem,emw->rtw", shares[..., None] * hidden, down)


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
