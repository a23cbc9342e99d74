"""Top-k and top-p truncation. The sampler and the learner both use this code, so that they cannot disagree."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

EXCLUDED = -1e30  # The logit of a token that cannot be drawn. It is finite, so that differences of logits are too.


class Truncation(NamedTuple):
    """Top-k truncation followed by top-p (nucleus) truncation. A `top_k` of 0 or a `top_p` of 1 keeps every token."""

    top_k: int = 0
    top_p: float = 1.0


def kept_tokens(logits: Array, top_k: ArrayLike, top_p: ArrayLike) -> Array:
    """Return a mask [..., V] of the tokens that can be sampled from `logits` [..., V], where V is the vocabulary.

    A token is in the nucleus if the likelier tokens hold less than `top_p` of the probability that `top_k` left. Ties
    are kept, and both settings may be traced.

    >>> kept_tokens(jnp.log(jnp.array([0.5, 0.3, 0.2])), 0, 0.6).tolist()
    [True, True, False]
    """
    logits = jax.lax.stop_gradient(logits)
    mass = jnp.exp(logits - logits.max(-1, keepdims=True))
    # Non-negative floats have the same order as their bits, so the search can run on integers.
    ranks = jax.lax.bitcast_convert_type(mass, jnp.int32)
    kept = ranks >= _threshold(ranks, jnp.ones_like(mass), top_k, jnp.asarray(top_k) > 0)
    mass = jnp.where(kept, mass, 0.0)
    nucleus = top_p * mass.sum(-1, keepdims=True)
    return kept & (ranks >= _threshold(ranks, mass, nucleus, jnp.asarray(top_p) < 1))


def _threshold(ranks: Array, weights: Array, needed: ArrayLike, applies: Array) -> Array:
    """Return the highest rank [..., 1] at and above which the weights sum to `needed`, or 0 if `applies` is false.

    This bisects and does not sort. Each bound moves onto an actual entry, so the search takes about a dozen rounds.
    """

    def halve(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        above = ranks >= high - (high - low) // 2
        enough = jnp.where(above, weights, 0.0).sum(-1, keepdims=True) >= needed
        least_above = jnp.where(above, ranks, high).min(-1, keepdims=True)
        most_below = jnp.where(above, low, ranks).max(-1, keepdims=True)
        return jnp.where(enough, least_above, low), jnp.where(enough, high, most_below)

    high = jnp.where(applies, ranks.max(-1, keepdims=True), 0)
    low, _ = jax.lax.while_loop(lambda bounds: (bounds[0] < bounds[1]).any(), halve, (jnp.zeros_like(high), high))
    return low
