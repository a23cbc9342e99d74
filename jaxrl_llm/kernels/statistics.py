"""Masked statistics and index arithmetic that the kernels share.

These helpers neither convert nor check their arguments. `valid` is a boolean array that marks the entries which count,
and a reduced axis is kept with size 1. G is the responses of a group, and T their tokens.
"""

import jax
import jax.numpy as jnp
from jax import Array

EXPONENT_LIMIT = 20.0
ROUNDING = 1e-5  # How much two float32 forward passes over the same tokens may differ.


def clip_exponent(exponent: Array) -> Array:
    """Clip an exponent so that its exponential cannot overflow."""
    return jnp.clip(exponent, -EXPONENT_LIMIT, EXPONENT_LIMIT)


def safe_abs(log_ratio: Array) -> Array:
    """Return the absolute value, with a value and gradient of 0 within rounding error of 0.

    The gradient of `abs` is 1 or -1 there, which would push on tokens that are on-policy.
    """
    return log_ratio * jnp.sign(log_ratio) * (jnp.abs(log_ratio) > ROUNDING)


def response_lengths(mask: Array) -> Array:
    """Return the number of tokens [..., 1] in each response of a mask [..., T], and at least 1."""
    return jnp.maximum(mask.sum(-1, keepdims=True), 1)


def masked_mean(values: Array, valid: Array, axis: int | tuple[int, ...] | None = None) -> Array:
    """Return the mean of the valid entries, or 0 if there are none."""
    return jnp.where(valid, values, 0.0).sum(axis, keepdims=True) / jnp.maximum(valid.sum(axis, keepdims=True), 1)


def masked_centre(values: Array, valid: Array, axis: int | None = None) -> Array:
    """Return the valid entries minus their mean, and 0 for the other entries.

    The maximum is subtracted first, so that equal entries give exactly 0. A later division by the standard deviation
    then cannot turn rounding error into a signal.
    """
    values = jnp.where(valid, values, 0.0)
    shifted = values - jnp.where(valid, values, values.min(axis, keepdims=True)).max(axis, keepdims=True)
    return jnp.where(valid, shifted - masked_mean(shifted, valid, axis), 0.0)


def masked_variance(values: Array, valid: Array, axis: int | None = None, ddof: int = 1) -> Array:
    """Return the variance of the valid entries, with `ddof` subtracted from their count."""
    squares = jnp.square(masked_centre(values, valid, axis)).sum(axis, keepdims=True)
    return squares / jnp.maximum(valid.sum(axis, keepdims=True) - ddof, 1)


def safe_std(variance: Array, eps: float) -> Array:
    """Return the standard deviation plus `eps`, or 1 where the variance is 0, so that it is safe to divide by."""
    return jnp.where(variance > 0, jnp.sqrt(variance) + eps, 1.0)


def any_differ(values: Array, valid: Array) -> Array:
    """Return whether the valid entries along the last axis are not all equal, as [..., 1]."""
    highest = jnp.where(valid, values, -jnp.inf).max(-1, keepdims=True)
    lowest = jnp.where(valid, values, jnp.inf).min(-1, keepdims=True)
    return highest > lowest


def tokens_after(mask: Array) -> Array:
    """Return how many of the response's unmasked tokens follow each position, as [..., T]."""
    return mask.sum(-1, keepdims=True) - mask.cumsum(-1)


def last_flagged(flags: Array) -> Array:
    """Return the position [..., T] of the nearest flag at or before each token, or -1 if there is none."""
    return jax.lax.cummax(jnp.where(flags, jnp.arange(flags.shape[-1]), -1), flags.ndim - 1)


def next_flagged(flags: Array) -> Array:
    """Return the position [..., T] of the nearest flag at or after each token, or T if there is none."""
    size = flags.shape[-1]
    return jax.lax.cummin(jnp.where(flags, jnp.arange(size), size), flags.ndim - 1, reverse=True)


def top_k_mask(scores: Array, eligible: Array, count: Array) -> Array:
    """Return a mask of the `count` eligible entries with the largest scores in the array. Ties go to the earlier."""
    order = jnp.argsort(jnp.where(eligible, -scores, jnp.inf).ravel(), stable=True)
    chosen = jnp.zeros(order.shape, bool).at[order].set(jnp.arange(order.size) < count)
    return chosen.reshape(eligible.shape) & eligible


def first_response(like: Array) -> Array:
    """Return a mask [G] of a group's first response, given any array [..., G]."""
    return jnp.arange(like.shape[-1]) == 0


def pair_gaps(values: Array) -> Array:
    """Return the differences values[i] - values[j] as [..., i, j], given values [..., G]."""
    return values[..., None] - values[..., None, :]


def ordered_pairs(rewards: Array, valid: Array, margin: Array | float = 0.0) -> Array:
    """Return a mask [..., i, j] of the valid pairs in which i's reward exceeds j's by at least `margin`."""
    wins = (pair_gaps(rewards) > 0) & (pair_gaps(rewards) >= margin * (1 - 1e-6))
    return wins & valid[..., None] & valid[..., None, :]


def same_cluster(clusters: Array) -> Array:
    """Return whether responses i and j are in the same cluster, as [..., i, j].

    A response with a negative cluster id is in a cluster by itself.
    """
    return (pair_gaps(clusters) == 0) & (clusters[..., None] >= 0) | jnp.eye(clusters.shape[-1], dtype=bool)


def has_reward(rewards: Array) -> Array:
    """Return a mask of the rewards that are not missing. A missing reward is NaN."""
    return ~jnp.isnan(rewards)


def check_group(array: Array, name: str = "rewards", axis: int = -1) -> None:
    """Raise `ValueError` unless the array's group axis, `axis`, holds at least two responses."""
    if array.ndim < -axis or array.shape[axis] < 2:
        raise ValueError(
            f"{name} has shape {array.shape}, but a group baseline compares responses to the same prompt, "
            "so every advantage would be zero. Use groups of 2 or more."
        )
