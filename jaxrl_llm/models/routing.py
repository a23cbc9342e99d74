"""How a mixture-of-experts layer chooses each token's experts, and how much weight each of them gets.

Axes: E experts, A experts chosen per token.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.models.experts import UNROUTED

_TINY = 1e-20  # It keeps a sum of sigmoids from being 0.


class Routing(NamedTuple):
    """What a router decided for each token."""

    chosen: Array  # [..., A] the chosen experts
    gates: Array  # [..., A] the weights of their outputs
    probabilities: Array  # [..., E] for the load-balancing loss

    def scaled(self, scales: Array) -> "Routing":
        """Return a copy in which each gate is multiplied by its expert's entry of `scales` [E]."""
        return self._replace(gates=self.gates * _take(scales, self.chosen))

    def gates_by_expert(self) -> Array:
        """Return every expert's gate [..., E], which is 0 for an expert that was not chosen."""
        one_hot = self.chosen[..., None] == jnp.arange(self.probabilities.shape[-1])
        return jnp.where(one_hot, self.gates[..., None], 0).sum(-2)


class Router(NamedTuple):
    """A router, which takes a softmax or, as in DeepSeek-V3 (arXiv:2412.19437), a sigmoid of each expert's logit."""

    normalise: bool  # Whether a token's gates are rescaled to sum to 1.
    sigmoid: bool = False
    groups: int = 1  # A sigmoid router splits the experts into this many groups.
    chosen_groups: int = 1  # It chooses experts only in this many of the best groups.
    scale: float = 1.0  # It multiplies the gates by this.

    def route(self, logits: Array, count: int, bias: Array | None, replay: Array | None) -> Routing:
        """Choose `count` experts for each token, given the router's `logits` [..., E].

        `replay` [..., A] fixes only the choices. The gates still come from the logits, so the router keeps learning.
        A sigmoid router has a `bias` [E], which changes the choices and never the gates.
        """
        if not self.sigmoid:
            probabilities = jax.nn.softmax(logits)
            chosen = _choose(logits, count, replay)
            gates = jax.nn.softmax(_take(logits, chosen)) if self.normalise else _take(probabilities, chosen)
            return Routing(chosen, gates, probabilities)

        assert bias is not None
        scores = jax.nn.sigmoid(logits)
        chosen = _choose(self._in_best_groups(scores + bias), count, replay)
        gates = _take(scores, chosen)
        if self.normalise:
            gates = _shares(gates)
        return Routing(chosen, self.scale * gates, _shares(scores))

    def _in_best_groups(self, scores: Array) -> Array:
        """Return `scores` [..., E] with -inf outside the best groups. A group's rank is by its two highest scores."""
        if self.chosen_groups >= self.groups:
            return scores
        grouped = jax.lax.stop_gradient(scores).reshape(*scores.shape[:-1], self.groups, -1)
        group_scores = jax.lax.top_k(grouped, 2)[0].sum(-1)
        _, best = jax.lax.top_k(group_scores, self.chosen_groups)
        is_best = (best[..., None] == jnp.arange(self.groups)).any(-2)
        return jnp.where(is_best[..., None], grouped, -jnp.inf).reshape(scores.shape)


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
