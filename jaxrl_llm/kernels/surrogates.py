"""Surrogate losses, whose gradient is a policy gradient. None of them is masked or reduced.

They go in `Method.surrogate` unless their docstring says otherwise, and `Method.weights` reduces their results. In the
equations, r = exp(log_ratio) is the importance ratio and A is the advantage. The package's docstring defines the axes.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.kernels.protocol import (
    builtin_kernel,
    check_choice,
    check_positive,
    off_policy,
    per_response,
    scales_with_advantage,
)
from jaxrl_llm.kernels.statistics import (
    check_group,
    clip_exponent,
    masked_centre,
    masked_mean,
    masked_variance,
    response_lengths,
    safe_abs,
    top_k_mask,
)
from jaxrl_llm.parts import traits

# Surrogates that weight each token's gradient.


@per_response
@scales_with_advantage
@builtin_kernel
def plain(logp: Array, advantage: Array) -> Array:
    """Return REINFORCE's surrogate, which has no importance ratio.

        loss = -A * log pi

    Shapes: `logp` [P, G, T]; `advantage` [P, G, T or 1] -> [P, G, T].

    Reference: Williams 1992.

    >>> plain(jnp.array([-1.0, -2.0]), jnp.array([0.5])).tolist()
    [0.5, 1.0]
    """
    return -advantage * logp


@per_response
@scales_with_advantage
@builtin_kernel
def unclipped(log_ratio: Array, advantage: Array) -> Array:
    """Return the importance-weighted surrogate, with no clipping.

        loss = -r * A

    Shapes: `log_ratio`, `advantage` [P, G, T or 1] -> [P, G, T or 1].
    """
    return -advantage * jnp.exp(clip_exponent(log_ratio))


@traits(multi_update_settings=("low", "high", "dual"))
@per_response
@scales_with_advantage
@builtin_kernel
def clipped(
    log_ratio: Array, advantage: Array, *, low: float = 0.2, high: float = 0.2, dual: float | None = None
) -> Array:
    """Return PPO's clipped surrogate.

        loss = -min(r * A, clip(r, 1 - low, 1 + high) * A)

    A token stops learning once its ratio leaves the interval in the direction that A favours. The gradient flows
    through `log_ratio` alone.

    Shapes: `log_ratio`, `advantage` [P, G, T or 1] -> [P, G, T or 1].

    Reference: Schulman et al. 2017, arXiv:1707.06347, eq. 7.

    Args:
        low: How far below 1 the ratio may fall when A < 0.
        high: How far above 1 the ratio may rise when A > 0.
        dual: The ratio above which a token with A < 0 stops too. verl's default is 3, and TRL calls it `delta`.

    >>> clipped(jnp.log(jnp.array([1.0, 2.0])), jnp.ones(1), high=0.5).tolist()
    [-1.0, -1.5]
    """
    ratio = jnp.exp(clip_exponent(log_ratio))
    limit = jnp.where(advantage > 0, 1 + high, 1 - low)
    # `minimum` and `clip` would halve the gradient at a tie, such as r = 1 with a bound of 0. `where` does not.
    ratio = jnp.where(advantage * (ratio - limit) > 0, limit, ratio)
    return -advantage * (ratio if dual is None else jnp.where((advantage < 0) & (ratio > dual), dual, ratio))


@traits(multi_update_settings=("cap", "least"))
@per_response
@scales_with_advantage
@builtin_kernel
def capped(logp: Array, log_ratio: Array, advantage: Array, *, cap: float = 5.0, least: float = 0.0) -> Array:
    """Return CISPO's surrogate, which clips the importance weight and so never zeroes a token's gradient.

        loss = -stop_gradient(clip(r, least, cap)) * A * log pi

    Shapes: `logp` [P, G, T]; `log_ratio`, `advantage` [P, G, T or 1] -> [P, G, T].

    Reference: MiniMax 2025, arXiv:2506.13585.
    """
    return plain(logp, advantage * jnp.clip(jnp.exp(clip_exponent(log_ratio)), least, cap))


@per_response
@scales_with_advantage
@builtin_kernel
def tapered(logp: Array, log_ratio: Array, advantage: Array) -> Array:
    """Return TOPR's surrogate, which is `plain` with negative advantages multiplied by min(r, 1).

    Shapes: `logp` [P, G, T]; `log_ratio`, `advantage` [P, G, T or 1] -> [P, G, T].

    Reference: Le Roux et al. 2025, arXiv:2503.14286.
    """
    return plain(logp, advantage * jnp.where(advantage < 0, jnp.exp(jnp.minimum(log_ratio, 0.0)), 1.0))


@traits(multi_update_settings=("tau_positive", "tau_negative"))
@per_response
@scales_with_advantage
@builtin_kernel
def soft_gated(log_ratio: Array, advantage: Array, *, tau_positive: float = 1.0, tau_negative: float = 1.05) -> Array:
    """Return SAPO's surrogate, which replaces PPO's clipping with a smooth gate.

        loss = -A * 4 / tau * sigmoid(tau * (r - 1))

    tau is `tau_positive` where A > 0, and `tau_negative` elsewhere.

    Shapes: `log_ratio`, `advantage` [P, G, T or 1] -> [P, G, T or 1].

    Reference: Gao et al. 2025, arXiv:2511.20347.
    """
    tau = jnp.where(advantage > 0, tau_positive, tau_negative)
    return -advantage * 4 / tau * jax.nn.sigmoid(tau * jnp.expm1(clip_exponent(log_ratio)))


@traits(multi_update_settings=("kind", "low", "high", "cap"))
@per_response
@scales_with_advantage
@builtin_kernel
def divergence_bounded(
    logp: Array,
    log_ratio: Array,
    advantage: Array,
    *,
    kind: str = "tv",
    low: float = 0.15,
    high: float = 0.15,
    cap: float = 1e4,
) -> Array:
    """Return `capped`, with no gradient once a token's probability has moved too far in the direction that A favours.

    The distance is a divergence between the old and the new binary distribution: this token against all the others.

    Shapes: `logp` [P, G, T]; `log_ratio`, `advantage` [P, G, T or 1] -> [P, G, T].

    Reference: arXiv:2602.04879.

    Args:
        kind: "tv" for the total variation distance, or "kl" for the KL.
        low: The limit on the divergence when A < 0.
        high: The limit on the divergence when A > 0.
    """
    check_choice("kind", kind, "tv", "kl")
    probability = jnp.exp(jnp.minimum(logp, 0.0))
    old_probability = jnp.exp(jnp.minimum(logp - log_ratio, 0.0))
    divergence = jnp.abs(probability - old_probability)
    if kind == "kl":
        other_tokens = (1 - old_probability) * jnp.log((1 - old_probability + 1e-8) / (1 - probability + 1e-8))
        divergence = other_tokens - old_probability * log_ratio
    stopped = (advantage * (probability - old_probability) > 0) & (divergence > jnp.where(advantage > 0, high, low))
    return capped(logp, log_ratio, jnp.where(stopped, 0.0, advantage), cap=cap)


@traits(multi_update_settings=("power_positive", "decay_positive", "power_negative", "decay_negative"))
@per_response
@scales_with_advantage
@builtin_kernel
def gamma_weighted(
    logp: Array,
    log_ratio: Array,
    advantage: Array,
    *,
    power_positive: float = 2.0,
    decay_positive: float = 3.0,
    power_negative: float = 3.0,
    decay_negative: float = 2.0,
) -> Array:
    """Return VESPO's surrogate, which weights `plain` by a smooth function of the ratio.

        loss = -stop_gradient(r^power * exp(decay * (1 - r))) * A * log pi

    Each sign of A has its own power and decay.

    Shapes: `logp` [P, G, T]; `log_ratio`, `advantage` [P, G, T or 1] -> [P, G, T].

    Reference: Shen et al. 2026, arXiv:2602.10693.
    """
    power = jnp.where(advantage < 0, power_negative, power_positive)
    decay = jnp.where(advantage < 0, decay_negative, decay_positive)
    weight = jnp.exp(power * clip_exponent(log_ratio) - decay * jnp.expm1(clip_exponent(log_ratio)))
    return plain(logp, advantage * weight)


@per_response
@scales_with_advantage
@builtin_kernel
def clone_or_push(logp: Array, log_ratio: Array, advantage: Array, correct: Array, *, weight: float = 0.5) -> Array:
    """Return OREAL's surrogate: `plain` on correct responses, and `weight` times `unclipped` on wrong responses.

    Shapes: `logp` [P, G, T]; `log_ratio`, `advantage` [P, G, T or 1]; `correct` [P, G] -> [P, G, T].

    Reference: Lyu et al. 2025, arXiv:2502.06781.
    """
    return jnp.where(correct[..., None], plain(logp, advantage), weight * unclipped(log_ratio, advantage))


# Surrogates that regress a whole response's log-ratio on its advantage.


@traits(multi_update_settings=("beta",))
@per_response
@off_policy
@builtin_kernel
def mirror_descent(log_ratio: Array, advantage: Array, mask: Array, *, beta: float = 0.1) -> Array:
    """Return the squared loss of Kimi k1.5's online mirror descent.

        loss = (A - beta * log_ratio)^2 / (2 * beta)

    Each token gets an equal share of its response's loss, so use the weights `response_sum`.

    Shapes: `log_ratio`, `advantage` [P, G, 1]; `mask` [P, G, T] -> [P, G, 1].

    Reference: Kimi Team 2025, arXiv:2501.12599.
    """
    check_positive("beta", beta)
    return jnp.square(advantage - beta * log_ratio) / (2 * beta * response_lengths(mask))


@off_policy
@builtin_kernel
def centred_regression(log_ratio: Array, advantage: Array, mask: Array, *, beta: float = 0.1) -> Array:
    """Return GVPO's loss, whose mean over a group is half the group's sample variance of beta * log_ratio - A.

    Each token gets an equal share of its response's loss, so use the weights `response_sum`.

    Shapes: `log_ratio`, `advantage` [P, G, 1]; `mask` [P, G, T] -> [P, G, 1].

    Reference: Zhang et al. 2025, arXiv:2504.19599.
    """
    check_positive("beta", beta)
    check_group(mask, "mask", -2)
    valid = mask.any(-1, keepdims=True)
    residual = beta * log_ratio - advantage
    count = valid.sum(-2, keepdims=True)
    squared_deviation = jnp.square(residual - masked_mean(residual, valid, -2))
    return squared_deviation * count / jnp.maximum(count - 1, 1) / (2 * response_lengths(mask))


@off_policy
@builtin_kernel
def standardised_regression(
    logp: Array, ref_logp: Array, advantage: Array, mask: Array, *, floor: float = 1.0
) -> Array:
    """Return GIFT's loss, (A - z)^2, where z is the response's standardised log-ratio to the reference.

    z is standardised within the group, by a mean and a standard deviation that take no gradient. That standard
    deviation is 0 while the policy is the reference, so it is raised to at least `floor`. Above the floor, nothing in
    the loss asks for a larger spread, so `floor` is also about how far the policy will move, in nats.

    Each token gets an equal share of its response's loss, so use the weights `response_sum`.

    Shapes: `logp`, `ref_logp`, `mask` [P, G, T]; `advantage` [P, G, 1] -> [P, G, 1].

    Reference: Wang 2025, arXiv:2510.23868.
    """
    check_group(mask, "mask", -2)
    valid = mask.any(-1, keepdims=True)
    implicit_reward = (logp - ref_logp).sum(-1, keepdims=True)
    detached = jax.lax.stop_gradient(implicit_reward)
    deviation = implicit_reward - masked_mean(detached, valid, -2)
    z = deviation / jnp.maximum(jnp.sqrt(masked_variance(detached, valid, -2)), floor)
    return jnp.square(advantage - z) / response_lengths(mask)


@traits(multi_update_settings=("low", "high"))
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
    """Return FlowRL's trajectory balance loss. Use it with the weights `response_mean`.

        loss = stop_gradient(clip(r, 1 - low, 1 + high)) * (log Z + mean(log pi - log pi_ref) - scale * A)^2

    log Z is `values` at the response's first token.

    Shapes: `logp`, `ref_logp`, `values`, `mask` [P, G, T]; `log_ratio`, `advantage` [P, G, 1] -> [P, G, 1].

    Reference: Zhu et al. 2025, arXiv:2509.15207.
    """
    log_z = jnp.where(mask.cumsum(-1) == 1, values, 0.0).sum(-1, keepdims=True)
    weight = jnp.clip(jnp.exp(clip_exponent(jax.lax.stop_gradient(log_ratio))), 1 - low, 1 + high)
    return weight * jnp.square(log_z + masked_mean(logp - ref_logp, mask, -1) - scale * advantage)


# Kernels that restrain the few tokens whose updates lower the entropy most.


@traits(multi_update_settings=("low", "high"))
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
    """Return Clip-Cov's factor for `corrections`: 0 on a random `fraction` of the tokens, and 1 on the others.

        cov = (A - mean A) * (log pi - mean log pi),   with means over all the batch's tokens

    The tokens, at least one, are drawn from those with least < cov < most that `clipped(low, high)` has not already
    stopped.

    Shapes: `logp`, `mask` [P, G, T]; `log_ratio`, `advantage` [P, G, T or 1] -> [P, G, T].

    Reference: Cui et al. 2025, arXiv:2505.22617.
    """
    covariance = _covariance(logp, advantage, mask)
    ratio = jnp.exp(clip_exponent(log_ratio))
    stopped = advantage * (ratio - jnp.where(advantage > 0, 1 + high, 1 - low)) > 0
    # The token axis is drawn first, so that more padding does not change any token's random number.
    priority = jnp.moveaxis(jax.random.uniform(key, (mask.shape[-1], *mask.shape[:-1])), 0, -1)
    eligible = mask & (least < covariance) & (covariance < most) & ~stopped
    return 1.0 - top_k_mask(priority, eligible, _token_count(fraction, mask))


@traits(multi_update_settings=("fraction", "weight"))
@builtin_kernel
def covariance_kl(
    logp: Array, log_ratio: Array, advantage: Array, mask: Array, *, fraction: float = 2e-3, weight: float = 1.0
) -> Array:
    """Return KL-Cov's penalty: weight * |log_ratio| on the `fraction` of tokens with the largest covariance.

    It goes in `penalties`, and at least one token is chosen. `covariance_drop` defines the covariance.

    Shapes: `logp`, `mask` [P, G, T]; `log_ratio`, `advantage` [P, G, T or 1] -> [P, G, T].

    Reference: Cui et al. 2025, arXiv:2505.22617.
    """
    chosen = top_k_mask(_covariance(logp, advantage, mask), mask, _token_count(fraction, mask))
    return weight * chosen * safe_abs(log_ratio)


def _covariance(logp: Array, advantage: Array, mask: Array) -> Array:
    """Return each token's (A - mean A) * (log pi - mean log pi), with means over all the batch's tokens."""
    return masked_centre(advantage, mask) * masked_centre(jax.lax.stop_gradient(logp), mask)


def _token_count(fraction: float, mask: Array) -> Array:
    """Return how many tokens make up `fraction` of the batch, rounded down, and at least 1."""
    # The extra factor offsets rounding: in float32, 0.29 * 100 is just under 29.
    return jnp.maximum(jnp.floor(fraction * mask.sum() * (1 + 1e-6)), 1)
