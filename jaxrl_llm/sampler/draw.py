"""Drawing one token from one row of log-probs, without a sort and with two random numbers."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

_BLOCK = 256


def draw(key: Array, log_probs: Array, top_k: ArrayLike = 0, top_p: ArrayLike = 1.0) -> Array:
    """Sample from [V] log-probs, cut to the `top_k` likeliest and then to the nucleus of those. Ties are kept.

    Both settings may be traced. A `top_k` of 0 cuts nothing.
    """
    mass = jnp.exp(log_probs)
    cuts = (jnp.asarray(top_k) > 0) | (jnp.asarray(top_p) < 1)
    return jax.lax.cond(cuts, lambda: _truncated(key, mass, top_k, top_p), lambda: _inverse_cdf(key, mass))


def _truncated(key: Array, mass: Array, top_k: ArrayLike, top_p: ArrayLike) -> Array:
    """A token is in the nucleus if the likelier ones hold less than `top_p`.

    One that is not rules out all that are no likelier, so drawing again among the rest is exact and takes few rounds.
    """
    mass = jnp.where(_bits(mass) >= _threshold(_bits(mass), top_k), mass, 0.0)
    nucleus = jnp.where(jnp.asarray(top_p) < 1, top_p * mass.sum(), jnp.inf)

    def likelier(than: Array) -> Array:
        return jnp.where(mass > than, mass, 0.0)

    def again(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        turn, _, least = carry
        token = _inverse_cdf(jax.random.fold_in(key, turn), likelier(least))
        return turn + 1, token, mass[token]

    def outside(carry: tuple[Array, Array, Array]) -> Array:
        return (carry[0] == 0) | (likelier(carry[2]).sum() >= nucleus)

    return jax.lax.while_loop(outside, again, (jnp.int32(0), jnp.int32(0), jnp.float32(0)))[1]


def _bits(mass: ArrayLike) -> Array:
    """Floats that are not negative have the order of their bits."""
    return jax.lax.bitcast_convert_type(mass, jnp.int32)


def _threshold(bits: Array, top_k: ArrayLike) -> Array:
    """Return by bisection a value that the `top_k` largest entries reach, and no other but their ties."""

    def halve(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        low, high, reaching = carry
        middle = low + (high - low) // 2
        count = (bits >= middle).sum()
        enough = count >= top_k
        return jnp.where(enough, middle, low), jnp.where(enough, high, middle), jnp.where(enough, count, reaching)

    def too_many(carry: tuple[Array, Array, Array]) -> Array:
        low, high, reaching = carry
        return (jnp.asarray(top_k) > 0) & (reaching > top_k) & (high - low > 1)

    return jax.lax.while_loop(too_many, halve, (jnp.int32(0), _bits(jnp.float32(2)), jnp.int32(len(bits))))[0]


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
