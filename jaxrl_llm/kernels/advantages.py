"""From rewards to advantages. A NaN reward is missing: it joins no statistic and gets advantage 0."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl_llm.kernels.protocol import as_float


def _scored(rewards: ArrayLike) -> Array:
    return (~jnp.isnan(as_float(rewards))).sum(-1, keepdims=True)


def centre(rewards: ArrayLike) -> Array:
    """Reward minus the group's mean (Liu et al. 2025, arXiv:2503.20783).

    A group of equal rewards gives exactly 0, so that no later division can turn rounding into signal.

    Args:
        rewards: [..., G], G >= 2.

    Returns:
        [..., G] advantages.

    >>> centre(jnp.array([1.0, jnp.nan, 0.0])).tolist()
    [0.5, 0.0, -0.5]
    """
    rewards = as_float(rewards)
    if rewards.ndim == 0 or rewards.shape[-1] < 2:
        raise ValueError(
            f"rewards has shape {rewards.shape}, but a group baseline compares responses to the same prompt, "
            "so every advantage would be zero. Use groups of 2 or more."
        )
    gap = rewards - jnp.nanmax(rewards, -1, keepdims=True)  # exact zeros when all are equal
    return jnp.where(jnp.isnan(rewards), 0.0, gap - jnp.nanmean(gap, -1, keepdims=True))


def loo(rewards: ArrayLike) -> Array:
    """Reward minus the mean of the group's other rewards (Ahmadian et al. 2024, arXiv:2402.14740).

    >>> loo(jnp.array([1.0, 0.0])).tolist()
    [1.0, -1.0]
    """
    centred, count = centre(rewards), _scored(rewards)
    return centred * count / jnp.maximum(count - 1, 1)


def zscore(rewards: ArrayLike, *, eps: float = 1e-6, ddof: int = 1) -> Array:
    """Reward standardised within its group (Shao et al. 2024, arXiv:2402.03300, section 4.1.2).

        A = (R - mean) / (std + eps)

    Args:
        rewards: [..., G], G >= 2.
        eps: Added to the standard deviation. verl uses 1e-6 and TRL 1e-4.
        ddof: 1 for the sample standard deviation, 0 for the population's.

    >>> zscore(jnp.array([1.0, 0.0, 0.0, 0.0]), eps=0.0).tolist()
    [1.5, -0.5, -0.5, -0.5]
    """
    centred = centre(rewards)
    variance = jnp.square(centred).sum(-1, keepdims=True) / jnp.maximum(_scored(rewards) - ddof, 1)
    return centred / (jnp.sqrt(jnp.where(variance > 0, variance, 1.0)) + eps)
