"""The head's loop over chunks of tokens, inside which no weight or gradient moves between devices.

The heads are gathered once, before the loop. Each device sums its own tokens' gradient of them in float32, and the
devices' sums are reduced and scattered once, after the loop. Only `tensor` talks inside it, a few numbers a token.

Axes: R rows, D devices that split them, M targets in a row, C of them in a chunk.

The chunked head: named per-token outputs, without ever holding all the logits.

A head that gives one number a token, such as a critic's value. One that reads "logp" stands for the model's own.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from jaxrl_llm.kernels import jensen_shannon
from jaxrl_llm.kernels.protocol import Q_OUTPUTS
from jaxrl_llm.models.architecture import Weight
from jaxrl_llm.models.array_ops import add_rows, contract, take_rows, through_forward_rules
from jaxrl_llm.models.heads import rating
from jaxrl_llm.models.network import Network, Params
from jaxrl_llm.models.packing import Microbatch, Rows
from jaxrl_llm.models.sharding import GATHERED, constrain, sharding
from jaxrl_llm.models.truncation import EXCLUDED, Truncation, kept_tokens
from jaxrl_llm.models.tuning import tuning

ChunkOutputs = dict[str, Array]
Heads = dict[str, Params]


@dataclasses.dataclass(frozen=True, eq=False)
class HeadLoop:
    """Runs a function of the heads on rows that are split over devices.

    Attributes:
        chunk: From gathered heads, one device's hidden states [rows, C, width] and its labels, to [rows, C] by name.
        networks: The owner of each head, by the head's name. "own" is the network that is being read.
    """

    chunk: Callable[[Heads, Array, Array], ChunkOutputs]
    networks: dict[str, Network]

    def at_once(self, heads: Heads, hidden: Array, labels: Array) -> ChunkOutputs:
        """Return the outputs [R, M] with no loop, keeping the logits for the backward pass."""
        return _outputs(self, _gathered(self, heads), hidden, labels)

    def in_chunks(self, size: int, heads: Heads, hidden: Array, labels: Array, turns: Array) -> ChunkOutputs:
        """Return the outputs [R, M] of the first `turns` chunks of `size` targets, and zeros after them."""
        return _chunked(self, size, heads, hidden, labels, turns)


def _each_weight(loop: HeadLoop, function: Callable[[Network, Array, Weight], Array], heads: Heads) -> Heads:
    def of_head(network: Network, head: Params) -> Params:
        return {name: function(network, array, network.table()[name]) for name, array in head.items()}

    return {name: of_head(loop.networks[name], head) for name, head in heads.items()}


def _gathered(loop: HeadLoop, heads: Heads) -> Heads:
    return _each_weight(loop, Network.gather, heads)


def _devices(loop: HeadLoop, rows: int) -> tuple[int, Any]:
    """Return D, and the mesh axes that those devices lie along."""
    where = sharding(loop.networks["own"].mesh, "stretches", (rows,))
    return rows // where.shard_shape((rows,))[0], where.spec[0]


def _by_device(loop: HeadLoop, function: Callable[..., Any], *arrays: Any) -> Any:
    """Apply `function` to each device's rows of the arrays [R, ...]. Its results gain a first axis, D, if D > 1."""
    count, axes = _devices(loop, len(arrays[0]))
    if count == 1:
        return function(*arrays)
    shares = jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:]), arrays)
    return jax.vmap(function, spmd_axis_name=axes)(*shares)


def _outputs(loop: HeadLoop, gathered: Heads, hidden: Array, labels: Array) -> ChunkOutputs:
    outputs = _by_device(loop, functools.partial(loop.chunk, gathered), hidden, labels)
    return {name: x.reshape(labels.shape) for name, x in outputs.items()}


# Only the chunks that hold a target are computed, so that their number needs no bucket. JAX cannot reverse a
# loop of unknown length, so the backward pass is a second loop, which recomputes each chunk's logits.
# The forward rule calls no function with a custom gradient, so that forward mode can differentiate the gradient.


def _cut(tree: Any, turn: Array | int, size: int) -> Any:
    return jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, turn * size, size, 1), tree)


def _paste(tree: Any, part: Any, turn: Array, size: int) -> Any:
    return jax.tree.map(lambda x, y: jax.lax.dynamic_update_slice_in_dim(x, y, turn * size, 1), tree, part)


def _forward_loop(
    outputs_of: Callable[..., ChunkOutputs], size: int, gathered: Heads, hidden: Array, labels: Array, turns: Array
) -> ChunkOutputs:
    def step(turn: Array, outputs: ChunkOutputs) -> ChunkOutputs:
        return _paste(outputs, outputs_of(gathered, *_cut((hidden, labels), turn, size)), turn, size)

    names = jax.eval_shape(outputs_of, gathered, *_cut((hidden, labels), 0, size))
    return jax.lax.fori_loop(0, turns, step, {name: jnp.zeros(labels.shape) for name in names})


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _chunked(loop: HeadLoop, size: int, heads: Heads, hidden: Array, labels: Array, turns: Array) -> ChunkOutputs:
    return _forward_loop(functools.partial(_outputs, loop), size, _gathered(loop, heads), hidden, labels, turns)


def _remember(loop: HeadLoop, size: int, heads: Heads, *inputs: Array) -> tuple[ChunkOutputs, tuple]:
    outputs_of = functools.partial(_outputs, loop)
    if any(network.dtype != "float32" for network in loop.networks.values()):
        outputs_of = functools.partial(through_forward_rules, outputs_of)
    gathered = _gathered(loop, heads)
    return _forward_loop(outputs_of, size, gathered, *inputs), (heads, gathered, *inputs)


def _backward(loop: HeadLoop, size: int, saved: tuple, d_outputs: ChunkOutputs) -> tuple:
    heads, gathered, hidden, labels, turns = saved
    count, _ = _devices(loop, len(hidden))

    def pull(hidden: Array, labels: Array, d_outputs: ChunkOutputs) -> tuple[Heads, Array]:
        return jax.vjp(lambda heads, hidden: loop.chunk(heads, hidden, labels), gathered, hidden)[1](d_outputs)

    def on_its_device(network: Network, sums: Array, weight: Weight) -> Array:
        return sums if count == 1 else constrain(sums, network.mesh, f"stretches {weight.axes}", GATHERED)

    def scattered(network: Network, sums: Array, weight: Weight) -> Array:
        return sums if count == 1 else constrain(sums.sum(0), network.mesh, weight.axes)

    def step(turn: Array, totals: tuple[Heads, Array]) -> tuple[Heads, Array]:
        d_heads, d_hidden = _by_device(loop, pull, *_cut((hidden, labels, d_outputs), turn, size))
        sums = _each_weight(loop, on_its_device, jax.tree.map(jnp.add, totals[0], d_heads))
        return sums, _paste(totals[1], d_hidden.reshape(len(hidden), size, -1), turn, size)

    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape if count == 1 else (count, *x.shape)), heads)
    start = _each_weight(loop, on_its_device, zeros), jnp.zeros_like(hidden)
    sums, d_hidden = jax.lax.fori_loop(0, turns, step, start)
    d_heads = jax.tree.map(lambda d, x: d.astype(x.dtype), _each_weight(loop, scattered, sums), heads)
    return d_heads, d_hidden, None, None


_chunked.defvjp(_remember, _backward)


Outputs = dict[str, Array]


def entropy(log_probs: Array) -> Array:
    return -(jnp.exp(log_probs) * jnp.maximum(log_probs, -1e30)).sum(-1)  # a logit of -inf adds 0, not NaN


class Other(NamedTuple):
    """A model to compare with over the whole vocabulary, by `jensen_shannon`. It takes no gradient."""

    decoder: Network
    mix: float = 0.0
    temperature: float = 1.0
    weights: Any = None


def token_outputs(
    decoder: Network,
    weights: Params,
    microbatch: Microbatch,
    names: tuple[str, ...],
    temperature: float,
    probe: Callable[[Array, Rows], Array] | None = None,
    other: Other | None = None,
    truncation: Truncation | None = None,
) -> Outputs:
    """The named outputs at each of the rows' targets, [R, M]. Those past a row's count mean nothing.

    "values" are the `probe`'s, or else a classifier's. "divergence" and "exact_kl" are both from the `other` model.
    With a `truncation`, "logp" is under the distribution that it leaves, to which the target itself always belongs.
    """
    rows, load = microbatch.rows, microbatch.load if "balance" in names else None
    at = jax.vmap(take_rows)
    result = decoder.hidden(weights, rows.tokens, rows.positions, rows.end, rows.routes, load)
    outputs = {"values": probe(result.hidden, rows)} if probe else {}
    if load is not None:
        outputs["balance"] = at(result.balance, rows.sources)
    if decoder.classifies:
        after = at(result.hidden, rows.places)
        outputs |= {name: rating(weights, after) for name in ("values", "q") if name in names and name not in outputs}
        if "target_q" in names:
            outputs["target_q"] = jax.lax.stop_gradient(rating(weights, after, "target_score"))
    if set(names) <= set(outputs):
        return outputs
    networks = {"own": decoder, "q": decoder}
    heads, hidden = {"own": decoder.head(weights)}, at(result.hidden.astype(jnp.float32), rows.sources)
    if set(names) & set(Q_OUTPUTS):
        heads["q"] = {name: weights[name] for name in decoder.head_table()}
    if other:
        frozen, routes = jax.lax.stop_gradient(other.weights), rows.routes if "exact_kl" in names else None
        theirs = other.decoder.hidden(frozen, rows.tokens, rows.positions, rows.end, routes).hidden.astype(jnp.float32)
        heads["other"], hidden = other.decoder.head(frozen), jnp.concatenate([hidden, at(theirs, rows.sources)], -1)
        networks["other"] = other.decoder
    compared = other and other._replace(weights=None)
    chunk = functools.partial(_from_logits, decoder, compared, names, temperature, truncation)
    return outputs | _over_vocabulary(HeadLoop(chunk, networks), heads, hidden, rows)


def _from_logits(
    decoder: Network,
    other: Other | None,
    names: tuple[str, ...],
    temperature: float,
    truncation: Truncation | None,
    heads: dict[str, Params],
    hidden: Array,
    labels: Array,
) -> Outputs:
    """Compute one device's chunk from gathered heads. `hidden` holds the two models' states side by side."""
    mesh, width = decoder.mesh, decoder.architecture.width
    hidden, theirs = (hidden[..., :width], hidden[..., width:]) if other else (hidden, None)

    def spread(logits: Array) -> Array:
        return decoder.known(constrain(logits, mesh, "_ _ vocab"))

    def drawn_from(logits: Array) -> Array:
        if truncation is None:
            return logits
        return jnp.where(kept_tokens(logits, *truncation) | (labels[..., None] == ids), logits, EXCLUDED)

    raw = spread(decoder.logits(heads["own"], hidden))
    logits = raw / temperature
    ids = jnp.arange(logits.shape[-1])
    normaliser = jax.nn.logsumexp(logits, -1)
    outputs = {
        "logp": lambda: _log_prob(mesh, drawn_from(logits), labels),
        "entropy": lambda: entropy(logits - normaliser[..., None]),
        "mean_logit": lambda: logits.mean(-1, where=ids < decoder.tokens if decoder.tokens else None) - normaliser,
        "collision": lambda: jnp.exp(2 * (logits - normaliser[..., None])).sum(-1),
    }
    if other and theirs is not None:
        both = raw, spread(other.decoder.logits(heads["other"], theirs))
        shared = min(x.shape[-1] for x in both)  # models pad one tokenizer's vocabulary to different sizes
        compare = functools.partial(jensen_shannon, *(x[..., :shared] / other.temperature for x in both), mix=other.mix)
        outputs |= {"divergence": compare, "exact_kl": compare}
    if "q" in heads:
        matrices = heads["q"]
        live = {n: spread(decoder.over_vocabulary(matrices[n], hidden)) for n in ("q", "twin_q") if n in matrices}
        target = spread(decoder.target_q(matrices, hidden))
        outputs |= {n: functools.partial(_chosen, q, labels, mesh) for n, q in (live | {"target_q": target}).items()}
        outputs["q_gap"] = lambda: jnp.stack([jax.nn.logsumexp(q, -1) - outputs[n]() for n, q in live.items()]).sum(0)
        outputs["target_max"] = lambda: target.max(-1)
    return {name: compute() for name, compute in outputs.items() if name in names}


def _over_vocabulary(loop: HeadLoop, heads: dict[str, Params], hidden: Array, rows: Rows) -> Outputs:
    decoder = loop.networks["own"]
    mesh, parts = decoder.mesh, decoder.mesh.shape["sequence"]
    matrices = len(heads) + max(len(heads.get("q", ())) - 1, 0)

    def dealt(x: Array) -> Array:
        """From [R, M, ...] to [R * parts, M / parts, ...]: a row's devices take its targets in turn."""
        x = x.reshape(len(x), -1, parts, *x.shape[2:]).swapaxes(1, 2)
        return constrain(x.reshape(-1, *x.shape[2:]), mesh, "stretches")

    hidden, labels = dealt(hidden), dealt(rows.labels)
    length, tuned = labels.shape[1], tuning(mesh)
    if matrices * length * decoder.architecture.vocab <= tuned.kept_logits:  # few enough to keep, not recompute
        outputs = loop.at_once(heads, hidden, labels)
    else:
        size = min(tuned.head_chunk, length)
        spare, turns = ((0, 0), (0, -length % size)), -(-rows.counts.max() // (size * parts))
        hidden, labels = jnp.pad(hidden, (*spare, (0, 0))), jnp.pad(labels, spare)
        outputs = loop.in_chunks(size, heads, hidden, labels, turns)
    return {n: x[:, :length].reshape(-1, parts, length).mT.reshape(rows.labels.shape) for n, x in outputs.items()}


def _chosen(logits: Array, labels: Array, mesh: Mesh) -> Array:
    if tuning(mesh).flat:
        return jnp.take_along_axis(logits, labels[..., None], -1)[..., 0]
    return jnp.where(labels[..., None] == jnp.arange(logits.shape[-1]), logits, 0).sum(-1)  # its gradient fuses


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _log_prob(mesh: Mesh, logits: Array, labels: Array) -> Array:
    return _chosen(logits, labels, mesh) - jax.nn.logsumexp(logits, -1)


@_log_prob.defjvp
def _with_slope(mesh: Mesh, inputs: tuple[Array, Array], tangents: tuple) -> tuple[Array, Array]:
    """The gradient in one pass over the logits, with no scatter."""
    logits, labels = inputs
    top = jax.lax.stop_gradient(logits.max(-1))
    weights = jnp.exp(logits - top[..., None])
    mass = weights.sum(-1)
    slope = (labels[..., None] == jnp.arange(logits.shape[-1])) - weights * (1 / mass[..., None])
    return _chosen(logits, labels, mesh) - top - jnp.log(mass), (slope * tangents[0]).sum(-1)


@dataclasses.dataclass(frozen=True)
class Probe:
    reads: str = "before"  # the token's parent's state; "after" for its own; "mean" for that of all its ancestors
    layers: int = 1
    detached: bool = False  # whether its gradient stops at the hidden states

    def init(self, width: int, key: Array) -> Params:
        """The last layer is zero, so that the first values are."""
        if self.reads == "logp":
            return {}
        params, bound = {"out": jnp.zeros(width), "out_bias": jnp.zeros(())}, width**-0.5
        for number in range(self.layers - 1):
            drawn = jax.random.uniform(jax.random.fold_in(key, number), (width, width), minval=-bound, maxval=bound)
            params |= {f"hidden_{number}": drawn, f"hidden_{number}_bias": jnp.zeros(width)}
        return params

    def __call__(self, params: Params, hidden: Array, rows: Rows) -> Array:
        """From hidden states [R, L, width] to a float32 number at each target, [R, M]."""
        x = (jax.lax.stop_gradient(hidden) if self.detached else hidden).astype(jnp.float32)
        if self.reads == "mean":  # a token joins the running sum where it stands, and leaves where its subtree ends
            leaving = jax.vmap(add_rows)(jnp.zeros_like(x), rows.end, x)
            x = (x - leaving).cumsum(1) / (rows.positions[..., None] + 1)
        x = jax.vmap(take_rows)(x, rows.places if self.reads == "after" else rows.sources)
        for number in range(self.layers - 1):
            weight = params[f"hidden_{number}"].astype(hidden.dtype)
            x = contract("rmi,oi->rmo", x, weight) + params[f"hidden_{number}_bias"]
            x = jax.nn.standardize(jax.nn.gelu(x, approximate=False))
        return (x * params["out"]).sum(-1) + params["out_bias"]  # one column is no work for a matrix unit
