"""Drawing one token from one row of log-probs, without a sort and with two random numbers."""

import jax
import jax.numpy as jnp
from jax import Array

_BLOCK = 256


def draw(key: Array, log_probs: Array, top_k: int | None = None, top_p: float = 1.0) -> Array:
    """Sample from [V] log-probs, cut to the `top_k` likeliest and then to the nucleus of those. Ties are kept."""
    mass = jnp.exp(log_probs)
    if top_k and top_k < len(mass):
        mass = jnp.where(log_probs >= jax.lax.top_k(log_probs, top_k)[0].min(), mass, 0.0)
    if top_p >= 1:
        return _inverse_cdf(key, mass)

    # A token is in the nucleus if the likelier ones hold less than top_p. One that is not rules out all that are
    # no likelier, so drawing again among the rest is exact and takes few rounds.
    def likelier(token: Array) -> Array:
        return jnp.where(mass > mass[token], mass, 0.0)

    def again(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        turn, token = carry
        return turn + 1, _inverse_cdf(jax.random.fold_in(key, turn), likelier(token))

    nucleus, first = top_p * mass.sum(), _inverse_cdf(jax.random.fold_in(key, 0), mass)
    return jax.lax.while_loop(lambda carry: likelier(carry[1]).sum() >= nucleus, again, (jnp.array(1), first))[1]


def _inverse_cdf(key: Array, mass: Array) -> Array:
    """Pick a block of ids by its mass, then an id inside it."""
    blocks = jnp.pad(mass, (0, -len(mass) % _BLOCK)).reshape(-1, _BLOCK)
    outer, inner = jax.random.uniform(key, (2,))
    block = _pick(blocks.sum(-1), outer)
    return _BLOCK * block + _pick(blocks[block], inner)


def _pick(mass: Array, point: Array) -> Array:
    """The last entry with mass that starts at or before `point`. Rounding can never choose an empty one."""
    total = mass.cumsum()
    reached = (mass > 0) & (total - mass <= point * total[-1])
    return jnp.maximum(jnp.where(reached, jnp.arange(len(mass)), 0).max(), jnp.argmax(mass > 0))
