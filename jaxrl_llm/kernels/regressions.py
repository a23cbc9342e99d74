"""Surrogates that regress a response's log-ratio on its advantage. Arrays are [..., G, T], and results [..., G, 1].

Those for `response_sum` give each token an equal share of its response's loss.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.kernels.checks import builtin_kernel, check_positive
from jaxrl_llm.kernels.protocol import off_policy, per_response
from jaxrl_llm.kernels.statistics import bounded, check_group, lengths, mean, variance


@per_response
@off_policy
@builtin_kernel
def mirror_descent(log_ratio: Array, advantage: Array, mask: Array, *, beta: float = 0.1) -> Array:
    """(A - beta * log_ratio)^2 / (2 beta), for `response_sum` (Kimi Team 2025, arXiv:2501.12599)."""
    check_positive("beta", beta)
    return jnp.square(advantage - beta * log_ratio) / (2 * beta * lengths(mask))


@off_policy
@builtin_kernel
def centred_regression(log_ratio: Array, advantage: Array, mask: Array, *, beta: float = 0.1) -> Array:
    """Half the group's variance of beta * log_ratio - A, for `response_sum` (Zhang et al. 2025, arXiv:2504.19599)."""
    check_positive("beta", beta)
    check_group(mask, "mask", -2)
    live, residual = mask.any(-1, keepdims=True), beta * log_ratio - advantage
    count = live.sum(-2, keepdims=True)
    return jnp.square(residual - mean(residual, live, -2)) * count / jnp.maximum(count - 1, 1) / (2 * lengths(mask))


@off_policy
@builtin_kernel
def standardised_regression(
    logp: Array, ref_logp: Array, advantage: Array, mask: Array, *, floor: float = 1.0
) -> Array:
    """(A - z)^2, for `response_sum` (Wang 2025, arXiv:2510.23868).

    z is the response's log-ratio to the reference, standardised within its group by a mean and a standard deviation
    that take no gradient. The latter is 0 at the reference, so it is at least `floor`. Above the floor nothing
    asks for a larger spread, so the floor is also about how far, in nats, the policy will move.
    """
    check_group(mask, "mask", -2)
    live, implicit = mask.any(-1, keepdims=True), (logp - ref_logp).sum(-1, keepdims=True)
    fixed = jax.lax.stop_gradient(implicit)
    z = (implicit - mean(fixed, live, -2)) / jnp.maximum(jnp.sqrt(variance(fixed, live, -2)), floor)
    return jnp.square(advantage - z) / lengths(mask)


@per_response
@off_policy
@builtin_kernel
def trajectory_balance(
    logp: Array,
    ref_logp: Array,
    values: Array,
    log_ratio: Array,
    advantage: Array,
    mask: Array,
    *,
    scale: float = 15.0,
    low: float = 0.2,
    high: float = 0.28,
) -> Array:
    """w * (log Z + mean(log pi - log pi_ref) - scale * A)^2, for `response_mean` (Zhu et al. 2025, arXiv:2509.15207).

    log Z is `values` at the response's first token, and w = clip(r, 1 - low, 1 + high) takes no gradient.
    """
    log_z = jnp.where(mask.cumsum(-1) == 1, values, 0.0).sum(-1, keepdims=True)
    weight = jnp.clip(jnp.exp(bounded(jax.lax.stop_gradient(log_ratio))), 1 - low, 1 + high)
    return weight * jnp.square(log_z + mean(logp - ref_logp, mask, -1) - scale * advantage)
