"""Losses that compare each response's score with its own label or reward, and so need no pair.

They go in `Method.surrogate`, and read the `score` of a kernel such as `implicit_reward`. The package's docstring
defines the axes.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import sigmoid, softplus

from jaxrl_llm.kernels.protocol import builtin_kernel, check_positive, per_response
from jaxrl_llm.kernels.statistics import masked_mean


@per_response
@builtin_kernel
def utility(score: Array, correct: Array, *, good_weight: float = 1.0, bad_weight: float = 1.0) -> Array:
    """Return KTO's loss with a reference point of 0.

        loss = good_weight * sigmoid(-score) for a good response, and bad_weight * sigmoid(score) for a bad one

    Shapes: `score`, `correct` [P, G] -> [P, G].
    """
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
    """Return KTO's loss, which is `utility` of the score minus a reference point.

        reference point = beta * max(0, the batch's mean of mismatched)

    `beta` must be the score's `beta`.

    Shapes: `score`, `correct`, `mismatched` [P, G]; `mask` [P, G, T] -> [P, G].

    Reference: Ethayarajh et al. 2024, arXiv:2402.01306.
    """
    reference_point = beta * jax.nn.relu(masked_mean(mismatched, mask.any(-1) & ~jnp.isnan(mismatched))).sum()
    return utility(score - reference_point, correct, good_weight=good_weight, bad_weight=bad_weight)


@per_response
@builtin_kernel
def point_squared(score: Array, rewards: Array) -> Array:
    """Return the squared error, (score - reward)^2.

    Shapes: `score`, `rewards` [P, G] -> [P, G].
    """
    return jnp.square(score - jnp.nan_to_num(rewards))


@per_response
@builtin_kernel
def point_logistic(score: Array, rewards: Array, *, squash: bool = False) -> Array:
    """Return the cross-entropy of sigmoid(score) against a reward from 0 to 1.

    With `squash`, the reward may be any number, and its sigmoid is the label.

    Shapes: `score`, `rewards` [P, G] -> [P, G].
    """
    return softplus(score) - _rating(rewards, squash) * score


@per_response
@builtin_kernel
def point_brier(score: Array, rewards: Array, *, squash: bool = False) -> Array:
    """Return the Brier score, (sigmoid(score) - reward)^2. With `squash`, the reward's sigmoid replaces the reward.

    Shapes: `score`, `rewards` [P, G] -> [P, G].

    Reference: Wang et al. 2024, arXiv:2408.15339.
    """
    return jnp.square(sigmoid(score) - _rating(rewards, squash))


@per_response
@builtin_kernel
def forgetting(score: Array, *, beta: float = 1.0) -> Array:
    """Return NPO's unlearning loss, 2 / beta * softplus(score). `beta` must be the score's `beta`.

    Shapes: `score` [P, G] -> [P, G].

    Reference: Zhang et al. 2024, arXiv:2404.05868.
    """
    check_positive("beta", beta)
    return 2 / beta * softplus(score)


@per_response
@builtin_kernel
def soft_value_error(score: Array, values: Array, rewards: Array, mask: Array, *, beta: float = 1.0) -> Array:
    """Return DRO's loss, where V is the critic's value before the response's first token.

        loss = (reward - V - score)^2 / 2

    The gradient through the score is divided by `beta`, which must be the score's `beta`.

    Shapes: `score`, `rewards` [P, G]; `values`, `mask` [P, G, T] -> [P, G].

    Reference: Richemond et al. 2024, arXiv:2405.19107.
    """
    check_positive("beta", beta)
    rescaled = jax.lax.stop_gradient(score) + (score - jax.lax.stop_gradient(score)) / beta
    rewards = jnp.nan_to_num(rewards)
    first_value = jnp.where(mask.cumsum(-1) == 1, values, 0.0).sum(-1)
    return jnp.square(rewards - first_value - rescaled) / 2


@per_response
@builtin_kernel
def win_regression(score: Array, win_rate: Array, *, scale: float = 1000.0) -> Array:
    """Return SPPO's loss, which regresses the score on the response's win rate.

        loss = (score - scale * (win_rate - 1/2))^2

    Shapes: `score`, `win_rate` [P, G] -> [P, G].

    Reference: Wu et al. 2024, arXiv:2405.00675.
    """
    return jnp.square(score - scale * jnp.nan_to_num(win_rate - 0.5))


def _rating(rewards: Array, squash: bool) -> Array:
    return jnp.nan_to_num(sigmoid(rewards) if squash else rewards)
