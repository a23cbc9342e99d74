"""Drawing one token from one row of log-probs, without a sort and with two random numbers."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl_llm.models.truncation import kept_tokens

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
