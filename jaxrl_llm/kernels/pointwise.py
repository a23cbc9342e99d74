"""Losses on each response's score alone, against its label or reward. Each gives [..., G]."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import sigmoid, softplus

from jaxrl_llm.kernels.protocol import builtin_kernel, check_positive, per_response
from jaxrl_llm.kernels.statistics import mean


@per_response
@builtin_kernel
def utility(score: Array, correct: Array, *, good_weight: float = 1.0, bad_weight: float = 1.0) -> Array:
    """sig(-score) for a good response, and sig(score) for a bad one."""
    return jnp.where(correct, good_weight * sigmoid(-score), bad_weight * sigmoid(score))


@per_response
@builtin_kernel
def prospect(
    score: Array,
    correct: Array,
    mismatched: Array,
    mask: Array,
    *,
    beta: float = 1.0,
    good_weight: float = 1.0,
    bad_weight: float = 1.0,
) -> Array:
    """`utility` of the score less a reference point (Ethayarajh et al. 2024, arXiv:2402.01306).

    That is the score's `beta` times the batch's mean of `mismatched`, or 0 if that is negative.
    """
    point = beta * jax.nn.relu(mean(mismatched, mask.any(-1) & ~jnp.isnan(mismatched))).sum()
    return utility(score - point, correct, good_weight=good_weight, bad_weight=bad_weight)


@per_response
@builtin_kernel
def point_squared(score: Array, rewards: Array) -> Array:
    """(score - reward)^2."""
    return jnp.square(score - jnp.nan_to_num(rewards))


@per_response
@builtin_kernel
def point_logistic(score: Array, rewards: Array, *, squash: bool = False) -> Array:
    """Cross-entropy of sig(score) against a reward from 0 to 1 or, with `squash`, against its sigmoid."""
    return softplus(score) - _rating(rewards, squash) * score


@per_response
@builtin_kernel
def point_brier(score: Array, rewards: Array, *, squash: bool = False) -> Array:
    """(sig(score) - reward)^2, with the reward as in `point_logistic` (Wang et al. 2024, arXiv:2408.15339)."""
    return jnp.square(sigmoid(score) - _rating(rewards, squash))


def _rating(rewards: Array, squash: bool) -> Array:
    return jnp.nan_to_num(sigmoid(rewards) if squash else rewards)


@per_response
@builtin_kernel
def forgetting(score: Array, *, beta: float = 1.0) -> Array:
    """2 / beta * sp(score), for the score's `beta` (Zhang et al. 2024, arXiv:2404.05868)."""
    check_positive("beta", beta)
    return 2 / beta * softplus(score)


@per_response
@builtin_kernel
def soft_value_error(score: Array, values: Array, rewards: Array, mask: Array, *, beta: float = 1.0) -> Array:
    """(reward - V - score)^2 / 2, V being the value before the first token (Richemond et al. 2024, arXiv:2405.19107).

    The gradient through the score is divided by its `beta`.
    """
    check_positive("beta", beta)
    rescaled = jax.lax.stop_gradient(score) + (score - jax.lax.stop_gradient(score)) / beta
    return jnp.square(jnp.nan_to_num(rewards) - jnp.where(mask.cumsum(-1) == 1, values, 0.0).sum(-1) - rescaled) / 2


@per_response
@builtin_kernel
def win_regression(score: Array, win_rate: Array, *, scale: float = 1000.0) -> Array:
    """(score - scale * (win rate - 1/2))^2 (Wu et al. 2024, arXiv:2405.00675)."""
    return jnp.square(score - scale * jnp.nan_to_num(win_rate - 0.5))
