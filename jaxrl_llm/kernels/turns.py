"""Credit for whole turns [..., T], from a critic that reads the state before each token.

Its value at a turn's first token is V(s), and at the last, which only closes the turn, Q(s, a).
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.kernels.checks import builtin_kernel
from jaxrl_llm.kernels.protocol import per_response
from jaxrl_llm.kernels.statistics import last_flagged, next_flagged


@builtin_kernel
def turn_advantage(
    token_rewards: Array, values: Array, turns: Array, mask: Array, *, gamma: float = 0.95, mix: float = 0.0
) -> Array:
    """Q(s, a) - V(s), for every token of the turn (Zhou et al. 2024, arXiv:2402.19446).

    `mix` moves Q towards its target, which is noisier but needs less of the critic. A turn of one token has no place
    for Q, and takes the target alone.

    >>> turn_advantage([0, 0, 0, 1], [0.25, 0.5, 0.75, 0.5], [0, 0, 1, 1], [1, 1, 1, 1]).tolist()
    [0.25, 0.25, -0.25, -0.25]
    """
    v, q, backup = _of_turns(token_rewards, values, turns, mask, gamma)
    return mask * (q + mix * (backup - q) - v)


@builtin_kernel
def turn_targets(token_rewards: Array, values: Array, turns: Array, mask: Array, *, gamma: float = 0.95) -> Array:
    """At a turn's last token, its rewards plus gamma * V of the next turn, or 0 after the last. Before that, Q."""
    _, q, backup = _of_turns(token_rewards, values, turns, mask, gamma)
    return mask * jnp.where(_edges(turns, mask)[1], backup, q)


@per_response
@builtin_kernel
def turn_sum(turns: Array, mask: Array) -> Array:
    """Weights that sum over a turn's tokens, then take the mean over turns."""
    return mask / jnp.maximum(_edges(turns, mask)[0].sum(), 1)


@per_response
@builtin_kernel
def turn_edges(turns: Array, mask: Array) -> Array:
    """`turn_sum` of each turn's first and last token alone, where a critic has V and Q."""
    first, last = _edges(turns, mask)
    return (first | last) * turn_sum(turns, mask)


def _of_turns(rewards: Array, values: Array, turns: Array, mask: Array, gamma: float) -> tuple[Array, Array, Array]:
    """For each token, its turn's V, Q, and target for Q."""
    values, (first, last) = jax.lax.stop_gradient(values), _edges(turns, mask)
    start, end, total = last_flagged(first), next_flagged(last), rewards.cumsum(-1)
    earned = _at(total, end) - _at(total, start - 1)
    backup = earned + gamma * _at(values, _at(next_flagged(first), end + 1, mask.shape[-1]))
    return _at(values, start), jnp.where(start == end, backup, _at(values, end)), backup


def _edges(turns: Array, mask: Array) -> tuple[Array, Array]:
    """Which tokens are the first of their turn, and which the last."""
    places = jnp.broadcast_to(jnp.arange(mask.shape[-1]), mask.shape)
    before, after = _at(last_flagged(mask), places - 1, -1), _at(next_flagged(mask), places + 1, -1)
    return mask & (_at(turns, before, -1) != turns), mask & (_at(turns, after, -1) != turns)


def _at(x: Array, places: Array, outside: int = 0) -> Array:
    return jnp.where((places >= 0) & (places < x.shape[-1]), jnp.take_along_axis(x, places, -1, mode="clip"), outside)
