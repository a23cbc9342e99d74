"""Per-token losses whose gradient is a policy gradient. None is masked or reduced. With r = exp(log_ratio).

Surrogates that regress a response's log-ratio on its advantage. Arrays are [..., G, T], and results [..., G, 1].

Those for `response_sum` give each token an equal share of its response's loss.

Restraining the few tokens that spend the most entropy (Cui et al. 2025, arXiv:2505.22617).

Those are the tokens of large cov = (A - mean A) * (log pi - mean log pi), with means over the whole batch's tokens.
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
from jaxrl_llm.kernels.statistics import bounded, centred, check_group, largest, lengths, magnitude, mean, variance
from jaxrl_llm.parts import traits


@per_response
@scales_with_advantage
@builtin_kernel
def plain(logp: Array, advantage: Array) -> Array:
    """REINFORCE's surrogate (Williams 1992): -A * log pi.

    >>> plain(jnp.array([-1.0, -2.0]), jnp.array([0.5])).tolist()
    [0.5, 1.0]
    """
    return -advantage * logp


@per_response
@scales_with_advantage
@builtin_kernel
def unclipped(log_ratio: Array, advantage: Array) -> Array:
    """Importance sampling with no limit: -r * A."""
    return -advantage * jnp.exp(bounded(log_ratio))


@traits(multi_update_settings=("low", "high", "dual"))
@per_response
@scales_with_advantage
@builtin_kernel
def clipped(
    log_ratio: Array, advantage: Array, *, low: float = 0.2, high: float = 0.2, dual: float | None = None
) -> Array:
    """PPO's clipped surrogate (Schulman et al. 2017, arXiv:1707.06347, eq. 7).

        loss = -min(r * A, clip(r, 1 - low, 1 + high) * A)

    Args:
        log_ratio: [..., T] log pi - log pi_old. The gradient flows through this alone.
        advantage: [..., T] per token, or [..., 1] per response.
        low: How far below 1 the ratio may fall when A < 0.
        high: How far above 1 it may rise when A > 0.
        dual: The ratio above which a token with A < 0 stops too. verl's default is 3, and TRL calls it `delta`.

    >>> clipped(jnp.log(jnp.array([1.0, 2.0])), jnp.ones(1), high=0.5).tolist()
    [-1.0, -1.5]
    """
    ratio, limit = jnp.exp(bounded(log_ratio)), jnp.where(advantage > 0, 1 + high, 1 - low)
    # A `where`, since min and clip halve the gradient at a tie, such as r = 1 with a bound of 0.
    ratio = jnp.where(advantage * (ratio - limit) > 0, limit, ratio)
    return -advantage * (ratio if dual is None else jnp.where((advantage < 0) & (ratio > dual), dual, ratio))


@traits(multi_update_settings=("cap", "least"))
@per_response
@scales_with_advantage
@builtin_kernel
def capped(logp: Array, log_ratio: Array, advantage: Array, *, cap: float = 5.0, least: float = 0.0) -> Array:
    """`plain`, weighted by clip(r, least, cap), so that no token is silenced (MiniMax 2025, arXiv:2506.13585)."""
    return plain(logp, advantage * jnp.clip(jnp.exp(bounded(log_ratio)), least, cap))


@per_response
@scales_with_advantage
@builtin_kernel
def tapered(logp: Array, log_ratio: Array, advantage: Array) -> Array:
    """`plain`, with negative advantages weighted by min(r, 1) (Le Roux et al. 2025, arXiv:2503.14286)."""
    return plain(logp, advantage * jnp.where(advantage < 0, jnp.exp(jnp.minimum(log_ratio, 0.0)), 1.0))


@traits(multi_update_settings=("tau_positive", "tau_negative"))
@per_response
@scales_with_advantage
@builtin_kernel
def soft_gated(log_ratio: Array, advantage: Array, *, tau_positive: float = 1.0, tau_negative: float = 1.05) -> Array:
    """-A * 4 / tau * sigmoid(tau * (r - 1)), with a tau for each sign of A (Gao et al. 2025, arXiv:2511.20347)."""
    tau = jnp.where(advantage > 0, tau_positive, tau_negative)
    return -advantage * 4 / tau * jax.nn.sigmoid(tau * jnp.expm1(bounded(log_ratio)))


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
    """`capped`, but silent once a token's probability has moved too far the way A favours (arXiv:2602.04879).

    Args:
        kind: Of the divergence between the old and new chance of this token against all others: "tv" or "kl".
        low: Its limit when A < 0.
        high: Its limit when A > 0.
    """
    check_choice("kind", kind, "tv", "kl")
    new, old = jnp.exp(jnp.minimum(logp, 0.0)), jnp.exp(jnp.minimum(logp - log_ratio, 0.0))
    moved = jnp.abs(new - old)
    if kind == "kl":
        moved = (1 - old) * jnp.log((1 - old + 1e-8) / (1 - new + 1e-8)) - old * log_ratio
    stopped = (advantage * (new - old) > 0) & (moved > jnp.where(advantage > 0, high, low))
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
    """`plain`, weighted by r^power * exp(decay * (1 - r)), for each sign of A (Shen et al. 2026, arXiv:2602.10693)."""
    power = jnp.where(advantage < 0, power_negative, power_positive)
    decay = jnp.where(advantage < 0, decay_negative, decay_positive)
    return plain(logp, advantage * jnp.exp(power * bounded(log_ratio) - decay * jnp.expm1(bounded(log_ratio))))


@per_response
@scales_with_advantage
@builtin_kernel
def clone_or_push(logp: Array, log_ratio: Array, advantage: Array, correct: Array, *, weight: float = 0.5) -> Array:
    """`plain` on correct responses, and `weight` times `unclipped` on the rest (Lyu et al. 2025, arXiv:2502.06781)."""
    return jnp.where(correct[..., None], plain(logp, advantage), weight * unclipped(log_ratio, advantage))


@traits(multi_update_settings=("beta",))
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
    """w * (log Z + mean(log pi - log pi_ref) - scale * A)^2, for `response_mean` (Zhu et al. 2025, arXiv:2509.15207).

    log Z is `values` at the response's first token, and w = clip(r, 1 - low, 1 + high) takes no gradient.
    """
    log_z = jnp.where(mask.cumsum(-1) == 1, values, 0.0).sum(-1, keepdims=True)
    weight = jnp.clip(jnp.exp(bounded(jax.lax.stop_gradient(log_ratio))), 1 - low, 1 + high)
    return weight * jnp.square(log_z + mean(logp - ref_logp, mask, -1) - scale * advantage)


def _covariance(logp: Array, advantage: Array, mask: Array) -> Array:
    return centred(advantage, mask) * centred(jax.lax.stop_gradient(logp), mask)


def _count(fraction: float, mask: Array) -> Array:
    return jnp.maximum(jnp.floor(fraction * mask.sum() * (1 + 1e-6)), 1)  # 0.29 * 100 is just under 29 in float32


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
    """For `corrections`: 0 on a random `fraction` of the tokens, and at least one, else 1.

    They are drawn from those with least < cov < most that `clipped(low, high)` has not already stopped.
    """
    cov, ratio = _covariance(logp, advantage, mask), jnp.exp(bounded(log_ratio))
    stopped = advantage * (ratio - jnp.where(advantage > 0, 1 + high, 1 - low)) > 0
    luck = jnp.moveaxis(jax.random.uniform(key, (mask.shape[-1], *mask.shape[:-1])), 0, -1)  # padding moves no draw
    return 1.0 - largest(luck, mask & (least < cov) & (cov < most) & ~stopped, _count(fraction, mask))


@traits(multi_update_settings=("fraction", "weight"))
@builtin_kernel
def covariance_kl(
    logp: Array, log_ratio: Array, advantage: Array, mask: Array, *, fraction: float = 2e-3, weight: float = 1.0
) -> Array:
    """For `penalties`: weight * |log_ratio| on the `fraction` of tokens with the largest cov, and at least one."""
    chosen = largest(_covariance(logp, advantage, mask), mask, _count(fraction, mask))
    return weight * chosen * magnitude(log_ratio)
