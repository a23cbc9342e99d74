"""Restraining the few tokens that spend the most entropy (Cui et al. 2025, arXiv:2505.22617).

Those are the tokens of large cov = (A - mean A) * (log pi - mean log pi), with means over the whole batch's tokens.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.kernels.checks import builtin_kernel
from jaxrl_llm.kernels.statistics import bounded, centred, largest, magnitude


def _covariance(logp: Array, advantage: Array, mask: Array) -> Array:
    return centred(advantage, mask) * centred(jax.lax.stop_gradient(logp), mask)


def _count(fraction: float, mask: Array) -> Array:
    return jnp.maximum(jnp.floor(fraction * mask.sum() * (1 + 1e-6)), 1)  # 0.29 * 100 is just under 29 in float32


@builtin_kernel
def covariance_drop(
    logp: Array,
    log_ratio: Array,
    advantage: Array,
    mask: Array,
    key: Array,
    *,
    fraction: float = 2e-4,
    least: float = 1.0,
    most: float = 5.0,
    low: float = 1.0,
    high: float = 1.0,
) -> Array:
    """For `corrections`: 0 on a random `fraction` of the tokens, and at least one, else 1.

    They are drawn from those with least < cov < most that `clipped(low, high)` has not already stopped.
    """
    cov, ratio = _covariance(logp, advantage, mask), jnp.exp(bounded(log_ratio))
    stopped = advantage * (ratio - jnp.where(advantage > 0, 1 + high, 1 - low)) > 0
    luck = jnp.moveaxis(jax.random.uniform(key, (mask.shape[-1], *mask.shape[:-1])), 0, -1)  # padding moves no draw
    return 1.0 - largest(luck, mask & (least < cov) & (cov < most) & ~stopped, _count(fraction, mask))


@builtin_kernel
def covariance_kl(
    logp: Array, log_ratio: Array, advantage: Array, mask: Array, *, fraction: float = 2e-3, weight: float = 1.0
) -> Array:
    """For `penalties`: weight * |log_ratio| on the `fraction` of tokens with the largest cov, and at least one."""
    chosen = largest(_covariance(logp, advantage, mask), mask, _count(fraction, mask))
    return weight * chosen * magnitude(log_ratio)
