"""The chunked head: named per-token outputs, without ever holding all the logits."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from jaxrl_llm.kernels import jensen_shannon
from jaxrl_llm.kernels.protocol import Q_OUTPUTS
from jaxrl_llm.models.head_loop import HeadLoop
from jaxrl_llm.models.heads import rating
from jaxrl_llm.models.network import Network, Params
from jaxrl_llm.models.packing import Microbatch, Rows
from jaxrl_llm.models.scatter import take_rows
from jaxrl_llm.models.sharding import constrain
from jaxrl_llm.models.truncation import EXCLUDED, Truncation, kept_tokens
from jaxrl_llm.models.tuning import tuning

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
