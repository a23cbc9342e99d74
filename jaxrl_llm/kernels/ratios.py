"""Importance ratios, as logarithms: [..., T] per token or [..., 1] per response. With d = log pi - log pi_old."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.kernels.checks import builtin_kernel
from jaxrl_llm.kernels.protocol import per_response
from jaxrl_llm.kernels.statistics import check_group, mean


@per_response
@builtin_kernel
def token_ratio(logp: Array, old_logp: Array) -> Array:
    """Each token's own d."""
    return logp - old_logp


@per_response
@builtin_kernel
def sampler_ratio(logp: Array, sampler_logp: Array) -> Array:
    """Each token's d against the sampler, which needs no pass for old log-probs and no further correction."""
    return logp - sampler_logp


@per_response
@builtin_kernel
def sequence_ratio(logp: Array, old_logp: Array, mask: Array) -> Array:
    """The sum of d: the whole response's ratio."""
    return (logp - old_logp).sum(-1, keepdims=True)


@per_response
@builtin_kernel
def geometric_ratio(logp: Array, old_logp: Array, mask: Array) -> Array:
    """The mean of d (Zheng et al. 2025, arXiv:2507.18071)."""
    return mean(logp - old_logp, mask, -1)


@per_response
@builtin_kernel
def geometric_token_ratio(logp: Array, old_logp: Array, mask: Array) -> Array:
    """`geometric_ratio` in value, with each token's own gradient, so that the advantage may vary by token."""
    return jax.lax.stop_gradient(geometric_ratio(logp, old_logp, mask)) + (logp - jax.lax.stop_gradient(logp))


@per_response
@builtin_kernel
def clipped_geometric_ratio(
    logp: Array, old_logp: Array, advantage: Array, mask: Array, *, low: float = 0.4, high: float = 0.4
) -> Array:
    """The mean of d, each held within [-low, high] on the side that A favours (Zhao et al. 2025, arXiv:2507.20673)."""
    d, limit = logp - old_logp, jnp.where(advantage > 0, high, -low)
    return mean(jnp.where(advantage * (d - limit) > 0, limit, d), mask, -1)


@per_response
@builtin_kernel
def group_expectation_ratio(logp: Array, sampler_logp: Array, mask: Array) -> Array:
    """p_i over the group's sum(q^2) / sum(q) (Zhang et al. 2025, arXiv:2508.17850). It is not 1 on-policy.

    p and q are a response's geometric mean probability under the policy and the sampler. Arrays are [..., G, T].
    """
    check_group(mask, "mask", -2)
    q = jnp.where(mask.any(-1, keepdims=True), mean(sampler_logp, mask, -1), -1e4)
    expectation = jax.nn.logsumexp(2 * q, -2, keepdims=True) - jax.nn.logsumexp(q, -2, keepdims=True)
    return mean(logp - expectation, mask, -1)
