"""Importance ratios, as logarithms: [..., T] per token or [..., 1] per response. With d = log pi - log pi_old.

Factors on the surrogate for a sampler that is not the learner. They take no gradient and change no denominator.

With q = pi_old / pi_sampler. `level` is "token", "sequence" for the product over a response, or "geometric" for its
geometric mean. Only the product, with no limit, is unbiased.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.kernels.protocol import builtin_kernel, check_choice, per_response
from jaxrl_llm.kernels.statistics import bounded, check_group, mean
from jaxrl_llm.parts import traits


@traits(starts_at_one=True)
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


@traits(starts_at_one=True)
@per_response
@builtin_kernel
def sequence_ratio(logp: Array, old_logp: Array, mask: Array) -> Array:
    """The sum of d: the whole response's ratio."""
    return (logp - old_logp).sum(-1, keepdims=True)


@traits(starts_at_one=True)
@per_response
@builtin_kernel
def geometric_ratio(logp: Array, old_logp: Array, mask: Array) -> Array:
    """The mean of d (Zheng et al. 2025, arXiv:2507.18071)."""
    return mean(logp - old_logp, mask, -1)


@traits(starts_at_one=True)
@per_response
@builtin_kernel
def geometric_token_ratio(logp: Array, old_logp: Array, mask: Array) -> Array:
    """`geometric_ratio` in value, with each token's own gradient, so that the advantage may vary by token."""
    return jax.lax.stop_gradient(geometric_ratio(logp, old_logp, mask)) + (logp - jax.lax.stop_gradient(logp))


@traits(multi_update_settings=("low", "high"), starts_at_one=True)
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


def _mismatch(gap: Array, mask: Array, level: str) -> Array:
    check_choice("level", level, "token", "sequence", "geometric")
    levels = {"token": gap, "sequence": gap.sum(-1, keepdims=True), "geometric": mean(gap, mask, -1)}
    return jnp.exp(bounded(levels[level]))


def _check_bounds(least: float, cap: float) -> None:
    if isinstance(least, int | float) and isinstance(cap, int | float) and least > cap:
        raise ValueError(f"least is {least}, which is above cap, {cap}. Lower it.")


@per_response
@builtin_kernel
def truncated_is(
    old_logp: Array, sampler_logp: Array, mask: Array, *, least: float = 0.0, cap: float = 2.0, level: str = "token"
) -> Array:
    """Truncated importance sampling: clip(q, least, cap)."""
    _check_bounds(least, cap)
    return jnp.clip(_mismatch(old_logp - sampler_logp, mask, level), least, cap)


@builtin_kernel
def normalised_is(
    old_logp: Array, sampler_logp: Array, mask: Array, *, cap: float = 2.0, level: str = "token"
) -> Array:
    """`truncated_is`, over its mean in the minibatch."""
    q = truncated_is(old_logp, sampler_logp, mask, cap=cap, level=level)
    average = mean(q, mask if level == "token" else mask.any(-1, keepdims=True))
    return q / jnp.where(average > 0, average, 1.0)


@per_response
@builtin_kernel
def masked_is(
    old_logp: Array,
    sampler_logp: Array,
    mask: Array,
    *,
    least: float = 0.5,
    cap: float = 2.0,
    level: str = "token",
    weighted: bool = True,
) -> Array:
    """Masked importance sampling: 0 outside [least, cap], and within it q, or 1 if not `weighted`."""
    _check_bounds(least, cap)
    q = _mismatch(old_logp - sampler_logp, mask, level)
    return ((least <= q) & (q <= cap)) * (q if weighted else jnp.float32(1))


@traits(only_masks=True)
@per_response
@builtin_kernel
def within_divergence(
    old_logp: Array, sampler_logp: Array, mask: Array, *, limit: float = 0.01, estimator: str = "k3", over: str = "mean"
) -> Array:
    """1 where the KL from the sampler is at most `limit`, else 0.

    Args:
        estimator: "k2" or "k3", or "k1" for the size of the log-ratio.
        over: "token", or the response's "sum", "mean" or "max".
    """
    check_choice("estimator", estimator, "k1", "k2", "k3")
    check_choice("over", over, "token", "sum", "mean", "max")
    gap = bounded(old_logp - sampler_logp)
    kl = {"k1": gap, "k2": jnp.square(gap) / 2, "k3": jnp.expm1(gap) - gap}[estimator]
    pooled = {"token": kl, "sum": kl.sum(-1, keepdims=True), "mean": mean(kl, mask, -1)}
    return (jnp.abs(pooled.get(over, jnp.abs(kl).max(-1, keepdims=True))) <= limit).astype(jnp.float32)


@traits(only_masks=True)
@per_response
@builtin_kernel
def fresh_negatives(logp: Array, sampler_logp: Array, advantage: Array, mask: Array, *, limit: float = 0.5) -> Array:
    """0 where A < 0 and the response's mean log(pi_sampler / pi) is over `limit`, else 1 (arXiv:2512.02556)."""
    drift = mean(sampler_logp - jax.lax.stop_gradient(logp), mask, -1)
    return ((advantage >= 0) | (drift <= limit)).astype(jnp.float32)
