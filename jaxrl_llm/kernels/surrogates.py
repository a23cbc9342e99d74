"""Importance ratios, and the per-token losses whose gradient is the policy gradient."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl_llm.kernels.protocol import as_float, bounded, per_response, scales_with_advantage


@per_response
def token_ratio(logp: ArrayLike, old_logp: ArrayLike) -> Array:
    """Each token's own log-ratio, log pi - log pi_old: [..., T]."""
    return as_float(logp) - jax.lax.stop_gradient(as_float(old_logp))


@per_response
@scales_with_advantage
def plain(logp: ArrayLike, advantage: ArrayLike) -> Array:
    """REINFORCE's surrogate (Williams 1992): loss = -A * log pi, [..., T].

    >>> plain(jnp.array([-1.0, -2.0]), jnp.array([0.5])).tolist()
    [0.5, 1.0]
    """
    return -jax.lax.stop_gradient(as_float(advantage)) * as_float(logp)


@per_response
@scales_with_advantage
def clipped(log_ratio: ArrayLike, advantage: ArrayLike, *, low: float = 0.2, high: float = 0.2) -> Array:
    """PPO's clipped surrogate (Schulman et al. 2017, arXiv:1707.06347, eq. 7).

        loss = -min(r * A, clip(r, 1 - low, 1 + high) * A),   r = exp(log_ratio)

    Args:
        log_ratio: [..., T] log pi - log pi_old. The gradient flows through this alone.
        advantage: [..., T] per token, or [..., 1] per response.
        low: How far below 1 the ratio may fall when A < 0.
        high: How far above 1 it may rise when A > 0.

    Returns:
        [..., T] loss per token, neither masked nor reduced.

    >>> clipped(jnp.log(jnp.array([1.0, 2.0])), jnp.ones(1), high=0.5).tolist()
    [-1.0, -1.5]
    """
    ratio, advantage = jnp.exp(bounded(log_ratio)), jax.lax.stop_gradient(as_float(advantage))
    limit = jnp.where(advantage > 0, 1 + high, 1 - low)
    # A `where`, since min and clip halve the gradient at a tie, such as r = 1 with a bound of 0.
    return -advantage * jnp.where(advantage * (ratio - limit) > 0, limit, ratio)
