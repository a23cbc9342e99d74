"""The doctor's kernel checks, each of which compares a kernel with a dense float32 reference on one device.

There are three kinds: the learner's attention on packed rows, the experts' grouped products, and the sampler's paged
attention. A paged kernel has its own cache layout, so the kernel fills its cache itself over a series of calls. Prefill
and decoding are checked separately, so that a failure of one does not fail the other.

Axes of attention: L tokens of a row, K key heads, Q query heads per key head, H head size.
Axes of experts: R rows, T tokens, A experts chosen per token, E experts, W the model's width, M an expert's width.
Axes of paged attention: N tokens of all sequences, C calls, T new tokens of a call, J pages of a sequence.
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
from numpy.typing import ArrayLike

from jaxrl_llm.doctor.report import CheckResult
from jaxrl_llm.models.attention import attention_choice, packed_attention
from jaxrl_llm.models.experts import GPU_KERNEL, TILES, Linear, experts_choice, mix
from jaxrl_llm.models.network import Network
from jaxrl_llm.models.sharding import sharding
from jaxrl_llm.models.tuning import tuning
from jaxrl_llm.sampler.kv_cache import PoolLayout
from jaxrl_llm.sampler.paged.choice import TPU
from jaxrl_llm.sampler.paged.ragged_batch import PagedBatch, Pages

ModelConfig = dict[str, Any]  # This is the JSON of a Hugging Face config.json.
Results = dict[str, Array]  # This holds a function's value and its gradients, by name.
# A misplaced key or expert gives an error near 1. Rounding to bfloat16 gives up to 0.03, in the gradient of q.
TOLERANCES = {"float32": 1e-4, "bfloat16": 0.08}

_SCORE_SPREAD = 2.0  # With scores this spread out, a few keys take most of a query's weight, so a lost key shows.
_CAP = 3.0  # This soft cap is low enough to change those scores.
# A packed row holds a tree of three levels, a lone sequence and a group. These are its nodes in depth-first order,
# each as (share of the row, index of the parent).
_FOREST = ((0.2, None), (0.11, 0), (0.19, 1), (0.03, 1), (0.13, 0), (0.1, None), (0.05, None), (0.07, 6), (0.09, 6))

_EXPERT_GRADIENTS = ("x", "gates", "gate_weight", "up_weight", "down_weight")

_SEQUENCES = 16  # A call of paged attention has this many sequences, most of them idle.
_SLOTS = (1, 2, 7, 14)  # The live sequences decode in these slots.
_TOKAMAX_TOLERANCE = 0.1  # This is the tolerance of tokamax's kernel, which also rounds its scores and running sums.


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Two functions that must agree on the same inputs. The reference gets those inputs in float32."""

    kernel: Callable[..., Results]
    reference: Callable[..., Results]
    inputs: tuple[object, ...]
    tolerance: float
    name: str  # This is the kernel's name.
    reason: str | None  # This says why an accelerator falls back to a slow kernel, if it does.

    def run(self, mesh: Mesh, result: CheckResult) -> bool:
        """Add the kernel's name and errors to `result`, and return whether all errors are within the tolerance."""
        result |= {"kernel": self.name, "slow_because": self.reason, "tolerance": self.tolerance}
        inputs = jax.device_put(self.inputs, sharding(mesh))
        actual = jax.device_get(jax.jit(self.kernel)(*inputs))
        with jax.default_matmul_precision("highest"):
            expected = jax.device_get(
                jax.jit(lambda *arrays: self.reference(*jax.tree.map(_to_float32, arrays)))(*inputs)
            )
        errors = {name: worst_error(actual[name], expected[name]) for name in expected}
        result["errors"] = errors
        return all(error <= self.tolerance for error in errors.values())


def worst_error(actual: ArrayLike, expected: ArrayLike) -> float:
    """Return the largest relative error of any vector along the last axis, so that one wrong token stands out.

    A vector whose norm is below the root mean square of all norms is measured against the latter. NaN gives NaN.

    >>> worst_error([[3.0, 4.0], [0.0, 4.0]], [[3.0, 4.0], [0.0, 5.0]])
    0.2
    """
    actual = np.asarray(actual, np.float64)
    expected = np.asarray(expected, np.float64)
    norms = np.linalg.norm(expected, axis=-1)
    scales = np.maximum(norms, np.sqrt(np.mean(norms**2)))
    return float(np.max(np.linalg.norm(actual - expected, axis=-1) / scales))


def with_gradients(function: Callable[..., Array], *names: str) -> Callable[..., Results]:
    """Return a function of (cotangent, *arguments) that gives the value and gradients of `function`.

    `names` names the leading arguments, which are the ones to differentiate by.
    """

    def both(cotangent: Array, *arguments: Array) -> Results:
        fixed = arguments[len(names) :]
        value, backward = jax.vjp(lambda *varied: function(*varied, *fixed), *arguments[: len(names)])
        gradients = backward(cotangent.astype(value.dtype))
        return {"value": value} | {f"d_{name}": gradient for name, gradient in zip(names, gradients, strict=True)}

    return both


def normal(random: np.random.Generator, shape: tuple[int, ...], dtype: str, scale: float = 1.0) -> np.ndarray:
    """Draw normal values on the host, rounded to `dtype`."""
    return (scale * random.standard_normal(shape, np.float32)).astype(jnp.dtype(dtype))


def _to_float32(x: Array) -> Array:
    return x.astype(jnp.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x


def attention_comparison(network: Network, length: int, *, limited: bool) -> Comparison:
    """Compare packed attention's value and gradients. `limited` adds a sliding window and a soft cap."""
    window, cap = window_and_cap(length, limited)
    positions, end = _packed_rows(length)
    random = np.random.default_rng(0)
    q, k, v = random_heads(random, network, positions.shape, network.dtype)

    def kernel(q: Array, k: Array, v: Array, positions: Array, end: Array, window: Array | None) -> Array:
        return packed_attention(positions, end, network.mesh, network.attention, cap)(q, k, v, window=window)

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


def dense_attention(
    q: Array, k: Array, v: Array, visible: Array, positions: Array, window: Array | int | None, cap: float | None
) -> Array:
    """Attend with q [L, K, Q, H] to k and v [L, K, H], by one softmax over all that `visible` [L, L] allows."""
    scores = jnp.einsum("ikqh,jkh->kqij", q, k)
    if cap is not None:
        scores = cap * jnp.tanh(scores / cap)
    if window is not None:
        visible &= positions[:, None] - positions < window
    return jnp.einsum("kqij,jkh->ikqh", jax.nn.softmax(jnp.where(visible, scores, -jnp.inf)), v)


def window_and_cap(length: int, limited: bool) -> tuple[int | None, float | None]:
    """Return a sliding window that ends inside a block and a soft cap, or neither if not `limited`."""
    return (length // 7, _CAP) if limited else (None, None)


def random_heads(
    random: np.random.Generator, network: Network, shape: tuple[int, ...], key_dtype: str
) -> tuple[np.ndarray, ...]:
    """Draw scaled queries [*shape, K, Q, H], and keys and values [*shape, K, H] that `key_dtype` holds exactly."""
    attention = network.architecture.attentions[0]
    scale = _SCORE_SPREAD / attention.head_size**0.5
    q = normal(
        random,
        (*shape, attention.kv_heads, attention.heads // attention.kv_heads, attention.head_size),
        network.dtype,
        scale,
    )
    k, v = normal(random, (2, *shape, attention.kv_heads, attention.head_size), key_dtype).astype(q.dtype)
    return q, k, v


def _packed_rows(length: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions and ends [2, L] of two rows: a padded forest, and one sequence that fills its row."""
    positions = np.stack([np.zeros(length), np.arange(length)]).astype(np.int32)
    end = np.stack([np.arange(length) + 1, np.full(length, length)]).astype(np.int32)
    paths: list[np.ndarray] = []  # Each node has the indices of its ancestors' tokens and then its own.
    start = 0
    for share, parent in _FOREST:
        stop = start + int(share * length)
        path = np.r_[np.arange(0) if parent is None else paths[parent], start:stop]
        positions[0, path] = np.arange(len(path))
        end[0, path] = stop
        paths.append(path)
        start = stop
    return positions, end


def with_experts(config: ModelConfig) -> ModelConfig:
    """Return a Qwen3 config with experts in place of its MLP."""
    sizes = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": config["intermediate_size"] // 4}
    return config | sizes | {"model_type": "qwen3_moe"}


def experts_comparison(network: Network, tokens: int) -> Comparison:
    """Compare a mixture of experts in value and gradient. Loads are uneven, and one expert gets no token."""
    architecture = network.architecture
    dtype = network.dtype
    name, reason = experts_choice(network)
    if name == TILES and tokens * architecture.active_experts <= tuning(network.mesh).ragged_rows:
        name = "ragged_dot (XLA)"
    random = np.random.default_rng(0)
    preferences = random.gumbel(size=(1, tokens, architecture.experts)) - np.linspace(0, 3, architecture.experts)
    preferences[..., 1] = -np.inf
    chosen = np.argsort(-preferences)[..., : architecture.active_experts].astype(np.int32)
    gates = random.dirichlet(np.ones(architecture.active_experts), (1, tokens)).astype(np.float32)
    cotangent, x = normal(random, (2, 1, tokens, architecture.width), dtype)
    size = architecture.mixtures[0].size
    gate, up = normal(random, (2, architecture.experts, architecture.width, size), dtype, architecture.width**-0.5)
    down = normal(random, (architecture.experts, size, architecture.width), dtype, size**-0.5)

    def kernel(x: Array, gates: Array, gate: Array, up: Array, down: Array, chosen: Array) -> Array:
        weights = (Linear(gate), Linear(up), Linear(down))
        return mix(x, chosen, gates, weights, lambda gate, up: jax.nn.silu(gate) * up, network.mesh, name == GPU_KERNEL)

    inputs = (cotangent, x, gates, gate, up, down, chosen)
    reference = with_gradients(_dense_experts, *_EXPERT_GRADIENTS)
    return Comparison(with_gradients(kernel, *_EXPERT_GRADIENTS), reference, inputs, TOLERANCES[dtype], name, reason)


def _dense_experts(x: Array, gates: Array, gate: Array, up: Array, down: Array, chosen: Array) -> Array:
    """Apply every expert to every token of x [R, T, W], and weight the unchosen experts by 0.

    `gates` and `chosen` are [R, T, A], `gate` and `up` are [E, W, M], and `down` is [E, M, W].
    """
    shares = jnp.einsum("rta,rtae->rte", gates, jax.nn.one_hot(chosen, len(gate)))
    hidden = jax.nn.silu(jnp.einsum("rtw,ewm->rtem", x, gate)) * jnp.einsum("rtw,ewm->rtem", x, up)
    return jnp.einsum("rtem,emw->rtw", shares[..., None] * hidden, down)


@dataclasses.dataclass
class _Sequence:
    """One sequence of the paged-attention check."""

    tokens: np.ndarray  # These are its tokens' indices among the N.
    table: np.ndarray  # [J] its pages.
    shared: int  # This many leading tokens, in whole pages, are shared with the first sequence, which writes them.


def paged_comparison(
    network: Network, length: int, *, decode: bool, limited: bool = False, cache_dtype: str | None = None
) -> Comparison:
    """Compare paged attention on sequences of up to `length` tokens, with shared pages and idle slots."""
    window, cap = window_and_cap(length, limited)
    cache = dataclasses.replace(PoolLayout.of(network, cache_dtype).paged[0], window=window, cap=cap)
    random = np.random.default_rng(0)
    sequences = _paged_sequences(random, length, cache.page.tokens)
    count = int(sequences[-1].tokens[-1]) + 1
    numbers, batches = _paged_calls(random, sequences, None if decode else length, count)
    places = np.argsort(numbers.ravel())[:count]  # This is each token's index among the calls' results.
    visible = np.zeros((count, count), bool)
    positions = np.zeros(count, np.int32)
    for sequence in sequences:
        visible[np.ix_(sequence.tokens, sequence.tokens)] = np.tri(len(sequence.tokens), dtype=bool)
        positions[sequence.tokens] = np.arange(len(sequence.tokens))

    def kernel(q: Array, k: Array, v: Array, calls: tuple[Array, PagedBatch], _: object) -> Results:
        def call(pages: Pages, call_inputs: tuple[Array, PagedBatch]) -> tuple[Pages, Array]:
            indices, batch = jax.tree.map(lambda array: array[None], call_inputs)
            new = (array.at[indices].get(mode="clip") for array in (q, k, v))
            out, pages = cache.mix(pages, batch, *new)
            return pages, out[0]

        shapes = cache.shapes(1 + len(sequences) * len(sequences[0].table), 0)
        stale = tuple(jnp.ones(array.shape, array.dtype) for array in shapes)  # A reused page is not blank.
        out = jax.lax.scan(call, stale, calls)[1]
        # Even the results of padding and idle slots must be finite, since they pass through the next layers.
        return {"value": jnp.where(jnp.isfinite(out).all(), out.reshape(-1, *q.shape[1:])[places], jnp.nan)}

    def reference(q: Array, k: Array, v: Array, _: object, mask: tuple[Array, Array]) -> Results:
        return {"value": dense_attention(q, k, v, *mask, window, cap)}

    inputs = (*random_heads(random, network, (count,), cache.page.dtype), (numbers, batches), (visible, positions))
    rounds_scores = cache.kernel == TPU and network.dtype == "bfloat16"
    tolerance = _TOKAMAX_TOLERANCE if rounds_scores else TOLERANCES[network.dtype]
    return Comparison(kernel, reference, inputs, tolerance, cache.kernel.name, cache.kernel.reason)


def _paged_sequences(random: np.random.Generator, length: int, page: int) -> list[_Sequence]:
    """Return a long sequence, a branch of it and two short sequences, all on shuffled pages."""
    half = length // 2 // page * page
    width = -(-length // page)
    tables = 1 + random.permutation(len(_SLOTS) * width).reshape(-1, width).astype(np.int32)
    sequences = []
    start = 0
    sizes_and_shared = ((length, 0), (length * 4 // 5, half), (page + 1, 0), (3, 0))
    for table, (size, shared) in zip(tables, sizes_and_shared, strict=True):
        table[: shared // page] = tables[0, : shared // page]
        table[-(-size // page) :] = 0
        sequences.append(_Sequence(np.r_[:shared, start : start + size - shared], table, shared))
        start += size - shared
    return sequences


def _paged_calls(
    random: np.random.Generator, sequences: list[_Sequence], prefill_tokens: int | None, padding: int
) -> tuple[np.ndarray, PagedBatch]:
    """Return the token indices [C, T] and the stacked batches of the calls that process the sequences.

    The calls prefill `prefill_tokens` at a time, or decode if that is None. Padding has the index `padding`.
    """
    done = [sequence.shared for sequence in sequences]
    calls = []

    def is_ready(index: int) -> bool:
        """Return whether a sequence has tokens left. A branch also waits until its shared pages are written."""
        return done[index] < len(sequences[index].tokens) and sequences[index].shared <= done[0]

    while live := [index for index in range(len(sequences)) if is_ready(index)]:
        numbers = np.full(prefill_tokens or _SEQUENCES, padding, np.int32)
        table = np.zeros((_SEQUENCES, len(sequences[0].table)), np.int32)
        lengths = np.zeros(_SEQUENCES, np.int32)
        starts = np.zeros(_SEQUENCES + 1, np.int32)
        for rank, index in enumerate(live):
            most = random.integers(prefill_tokens // 16, prefill_tokens // len(sequences)) if prefill_tokens else 1
            new = sequences[index].tokens[done[index] : done[index] + most]
            done[index] += len(new)
            slot = rank if prefill_tokens else _SLOTS[index]
            first = starts[rank] if prefill_tokens else slot
            numbers[first : first + len(new)] = new
            table[slot] = sequences[index].table
            lengths[slot] = done[index]
            starts[rank + 1 :] += len(new)
        calls.append((numbers, PagedBatch(table, lengths, starts if prefill_tokens else None)))
    return jax.tree.map(lambda *arrays: np.stack(arrays), *calls)
