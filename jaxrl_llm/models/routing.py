"""How a mixture-of-experts layer chooses each token's experts, and how much weight each of them gets.

Axes: E experts, A experts chosen per token.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.models.architecture import Architecture
from jaxrl_llm.models.experts import UNROUTED
from jaxrl_llm.models.families import SigmoidRouting

_TINY = 1e-20  # It keeps a sum of sigmoids from being 0.


def route(
    logits: Array, bias: Array | None, architecture: Architecture, replay: Array | None
) -> tuple[Array, Array, Array]:
    """Return the chosen experts [..., A], their gates [..., A], and the router's probabilities [..., E].

    `replay` [..., A] fixes only the choices. The gates still come from `logits` [..., E], so the router keeps learning.
    A sigmoid router has a `bias` [E], which changes the choices and never the gates.
    """
    count = architecture.active_experts
    normalise = architecture.normalise_gates
    sigmoid = architecture.sigmoid_routing
    if sigmoid is None:
        probabilities = jax.nn.softmax(logits)
        chosen = _choose(logits, count, replay)
        gates = jax.nn.softmax(_take(logits, chosen)) if normalise else _take(probabilities, chosen)
        return chosen, gates, probabilities

    assert bias is not None
    scores = jax.nn.sigmoid(logits)
    chosen = _choose(_in_best_groups(scores + bias, sigmoid), count, replay)
    gates = _take(scores, chosen)
    if normalise:
        gates = _shares(gates)
    return chosen, sigmoid.scale * gates, _shares(scores)


def _choose(scores: Array, count: int, replay: Array | None) -> Array:
    """Return the `count` experts [..., A] with the highest `scores` [..., E], or those that `replay` names."""
    _, chosen = jax.lax.top_k(jax.lax.stop_gradient(scores), count)
    return chosen if replay is None else jnp.where(replay == UNROUTED, chosen, replay)


def _take(scores: Array, chosen: Array) -> Array:
    """Return the scores [..., A] of the chosen experts. Unlike a gather's, this gradient needs no scatter."""
    one_hot = chosen[..., None] == jnp.arange(scores.shape[-1])
    return jnp.where(one_hot, scores[..., None, :], 0).sum(-1)


def _shares(scores: Array) -> Array:
    return scores / (scores.sum(-1, keepdims=True) + _TINY)


def _in_best_groups(scores: Array, routing: SigmoidRouting) -> Array:
    """Return `scores` [..., E] with -inf outside the best groups. A group's rank is by its two highest scores."""
    if routing.chosen_groups >= routing.groups:
        return scores
    grouped = jax.lax.stop_gradient(scores).reshape(*scores.shape[:-1], routing.groups, -1)
    group_scores = jax.lax.top_k(grouped, 2)[0].sum(-1)
    _, best = jax.lax.top_k(group_scores, routing.chosen_groups)
    is_best = (best[..., None] == jnp.arange(routing.groups)).any(-2)
    return jnp.where(is_best[..., None], grouped, -jnp.inf).reshape(scores.shape)
