"""Drawing one token from one row of log-probs, without a sort and with two random numbers.

The sampler's two large programs: `feed` runs given tokens through the model, and `decode` draws new ones.

Both write to the pool in place. Page tables, lengths and the settings of sampling are values, so none of them
causes a compilation.

Axes: D replicas, W slots of each, T tokens of a feed or of a chunk, J pages of a sequence, V ids.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.sharding import Mesh, PartitionSpec
from jax.typing import ArrayLike

from jaxrl_llm.models.experts import route_dtype
from jaxrl_llm.models.network import Network, Params, Pass
from jaxrl_llm.models.sharding import constrain, per_device, row_shards, sharding
from jaxrl_llm.models.token_outputs import entropy
from jaxrl_llm.models.truncation import kept_tokens
from jaxrl_llm.sampler.kv_cache import Pool, PoolLayout, paged_attention
from jaxrl_llm.sampler.paged.ragged_batch import PagedBatch
from jaxrl_llm.sampler.stop_strings import STOPPED

_BLOCK = 256


def truncated(log_probs: Array, top_k: ArrayLike, top_p: ArrayLike) -> Array:
    """Return the log-probs [..., V] of the distribution that top-k and top-p leave. Both settings may be traced."""

    def renormalised() -> Array:
        return jax.nn.log_softmax(jnp.where(kept_tokens(log_probs, top_k, top_p), log_probs, -jnp.inf))

    cuts = (jnp.asarray(top_k) > 0) | (jnp.asarray(top_p) < 1)
    return jax.lax.cond(cuts, renormalised, lambda: log_probs)


def draw(key: Array, log_probs: Array) -> Array:
    """Sample from log-probs [V]: pick a block of ids by its mass, and then an id inside it."""
    mass = jnp.exp(log_probs)
    blocks = jnp.pad(mass, (0, -len(mass) % _BLOCK)).reshape(-1, _BLOCK)
    outer, inner = jax.random.uniform(key, (2,))
    block = _pick(blocks.sum(-1), outer)
    return _BLOCK * block + _pick(blocks[block], inner)


def _pick(mass: Array, point: Array) -> Array:
    """The last entry with mass that starts at or before `point`. Rounding can never choose an empty one."""
    total = mass.cumsum()
    reached = (mass > 0) & (total - mass <= point * total[-1])
    return jnp.maximum(jnp.where(reached, jnp.arange(len(mass)), 0).max(), jnp.argmax(mass > 0))


Hook = Callable[[Array, Array], Array]  # (logits [D, W, V], hidden [D, W, width]) -> logits; a jax.tree_util.Partial


class Slots(NamedTuple):
    """The sequence in each slot [D, W]. A slot without one has a budget of 0."""

    table: Any  # [D, W, J] with pages for the whole chunk.
    keys: Any  # [D, W, 2] the sample's key, as data.
    tokens: Any  # The newest token, which has not been through the model.
    cached: Any  # The number of tokens before that one.
    numbers: Any  # Of the next token in its response, from 1. A draw depends on this and the key, never on the slot.
    budgets: Any  # The most tokens that it may draw in this chunk.
    states: Any  # Of the automaton of stops.

    @classmethod
    def idle(cls, table: np.ndarray, keys: np.ndarray) -> "Slots":
        """Return empty slots on the host, for a table of this shape and keys of this kind."""
        shape = table.shape[:2]
        return cls(table, np.zeros((*shape, keys.shape[-1]), keys.dtype), *np.zeros((5, *shape), np.int32))


class Settings(NamedTuple):
    """How tokens are drawn, and for how many steps. They are the same on every replica."""

    temperature: Any  # 0 is greedy, and reports log-probs at temperature 1.
    top_k: Any  # 0 for no limit.
    top_p: Any
    stops: Any  # [states, V] from `stop_table`.
    steps: Any = np.int32(0)  # The largest of the slots' budgets.


class Samples(struct.PyTreeNode):
    """What was drawn for P groups of G. Past a response's length everything is 0, and routes are UNROUTED."""

    tokens: Any  # [P, G, T], the end token included
    logp: Any  # [P, G, T] under the distribution that was drawn from: after the temperature, top-k and top-p
    entropy: Any  # [P, G, T] after the temperature, and before top-k and top-p
    lengths: Any  # [P, G]
    stopped: Any  # [P, G] false if the budget ran out first
    routes: Any = None  # [P, G, T, layers, active experts] at the place that predicted each token, if asked for
    prompt_routes: Any = None  # [P, S, layers, active experts], likewise


class _Carry(NamedTuple):
    pool: Pool
    samples: Samples
    states: Array
    tokens: Array
    step: Array


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=3)
def feed(
    decoder: Network, layout: PoolLayout, weights: Params, pool: Pool, tokens: Array, batch: PagedBatch
) -> tuple[Pool, Array | None]:
    """Add tokens [D, T] to the cache: prompts, tools' output, or a sequence that was evicted.

    Returns the pool, and the experts that the tokens chose if the model has any.
    """
    result = _forward(decoder, layout, weights, pool, tokens, batch)
    return layout.placed(result.cache), result.routes


@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=4)
def decode(
    decoder: Network,
    layout: PoolLayout,
    chunk: int,
    weights: Params,
    pool: Pool,
    slots: Slots,
    settings: Settings,
    hook: Hook | None,
) -> tuple[Pool, Samples, Array]:
    """Draw up to `chunk` tokens in each slot, until it stops or spends its budget.

    Returns the pool, the draws [D, W, chunk] and the new states of stops. Past a slot's length, the draws mean nothing.
    `hook` changes the logits before anything else sees them.
    """
    mesh = decoder.mesh
    a = decoder.architecture

    def live(samples: Samples) -> Array:
        return ~samples.stopped & (samples.lengths < slots.budgets)

    def going(carry: _Carry) -> Array:
        """Several replicas would have to talk at every token to learn that all have ended, so they run on."""
        return live(carry.samples).any() if row_shards(mesh) == 1 else carry.step < settings.steps

    def step(carry: _Carry) -> _Carry:
        samples = carry.samples
        active = constrain(live(samples), mesh, "rows")
        lengths = jnp.where(active, slots.cached + carry.step + 1, 0)
        newest = constrain(carry.tokens, mesh, "rows")
        result = _forward(decoder, layout, weights, layout.placed(carry.pool), newest, PagedBatch(slots.table, lengths))
        logits = constrain(decoder.decoding_logits(weights, result.hidden), mesh, "rows _ vocab")
        logits = constrain(logits, mesh, "rows samples")  # A draw needs the whole vocabulary.
        logits = hook(logits, result.hidden) if hook else logits
        drawn = _draw_all(mesh, logits, slots.keys, slots.numbers + carry.step, settings._replace(stops=None))
        tokens, logp, spread = (constrain(x, mesh, "rows") for x in drawn)
        states = jnp.where(active, settings.stops[carry.states, tokens], carry.states)

        def recorded(history: Array, value: Array) -> Array:
            return constrain(jax.lax.dynamic_update_index_in_dim(history, value, carry.step, 2), mesh, "rows")

        samples = Samples(
            tokens=recorded(samples.tokens, tokens),
            logp=recorded(samples.logp, logp),
            entropy=recorded(samples.entropy, spread),
            lengths=samples.lengths + active,
            stopped=states == STOPPED,
            routes=None if result.routes is None else recorded(samples.routes, result.routes),
        )
        return _Carry(layout.placed(result.cache), samples, states, tokens, carry.step + 1)

    zero = jnp.zeros_like(slots.budgets)
    history = jnp.zeros((*zero.shape, chunk))
    nothing = Samples(history.astype(jnp.int32), history, history, zero, zero.astype(bool))
    if a.experts:
        nothing = nothing.replace(routes=jnp.zeros((*history.shape, a.layers, a.active_experts), route_dtype(a)))
    last = jax.lax.while_loop(going, step, _Carry(pool, nothing, slots.states, slots.tokens, jnp.int32(0)))
    whole = jax.tree.map(lambda x: constrain(x, mesh, ""), (last.samples.replace(routes=None), last.states))
    return layout.placed(last.pool), whole[0].replace(routes=last.samples.routes), whole[1]


def _forward(
    decoder: Network, layout: PoolLayout, weights: Params, pool: Pool, tokens: Array, batch: PagedBatch
) -> Pass:
    a = decoder.architecture
    positions = jnp.maximum(jax.vmap(lambda own: own.owners(tokens.shape[1])[1])(batch), 0)
    attend = functools.partial(paged_attention, batch=batch, layout=layout, cap=a.attention_cap)
    layers = zip(pool, a.windows, strict=True)
    attends = [functools.partial(attend, pages=pages, window=window) for pages, window in layers]
    return decoder.step(weights, tokens, positions, attends)


def _draw_all(mesh: Mesh, logits: Array, keys: Array, numbers: Array, settings: Settings) -> tuple[Array, ...]:
    """Return each slot's token, its log-prob and the entropy. Each device draws alone, so its loops wait for none."""

    def local(logits: Array, keys: Array, numbers: Array, settings: Settings) -> tuple[Array, ...]:
        greedy = settings.temperature == 0
        log_probs = jax.nn.log_softmax(logits[0] / jnp.where(greedy, 1.0, settings.temperature))

        def sampled() -> tuple[Array, Array]:
            own = jax.vmap(jax.random.fold_in)(jax.random.wrap_key_data(keys[0]), numbers[0])
            drawn_from = truncated(log_probs, settings.top_k, settings.top_p)
            tokens = jax.vmap(draw)(own, drawn_from)
            return tokens, jnp.take_along_axis(drawn_from, tokens[:, None], -1)[:, 0]

        tokens, logp = jax.lax.cond(greedy, lambda: (log_probs.argmax(-1), log_probs.max(-1)), sampled)
        return tokens[None], logp[None], entropy(log_probs)[None]

    split = sharding(mesh, "rows samples", numbers.shape).spec
    spread = per_device(local, mesh, (split, split, split, PartitionSpec()), split)
    return (local if mesh.size == 1 else spread)(logits, keys, numbers, settings)
