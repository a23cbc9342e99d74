"""Reductions, as the weight of each token: loss = sum(weights * token losses).

Each takes `mask` [P, G, T] and returns [P, G, T]. Denominators omit responses with no token and are at least 1.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.kernels.protocol import builtin_kernel, per_response
from jaxrl_llm.kernels.statistics import ROUNDING, differ, mean, scored


def _share(mask: Array, axes: tuple[int, ...] | None) -> Array:
    """Each token's share of the tokens along `axes`."""
    return mask.astype(jnp.float32) / jnp.maximum(mask.sum(axes, keepdims=True), 1)


def _occupied(mask: Array, axes: tuple[int, ...]) -> Array:
    """How many slices along `axes` hold a token."""
    if mask.ndim < len(axes):
        raise ValueError(f"mask has shape {mask.shape}. It must be [prompts, group, tokens].")
    return jnp.maximum(mask.any(axes).sum(), 1)


@per_response
@builtin_kernel
def response_mean(mask: Array) -> Array:
    """Mean over a response's tokens, then over responses: 1 / (N * L_i)."""
    return 1 / _occupied(mask, (-1,)) * _share(mask, (-1,))


@per_response
@builtin_kernel
def prompt_mean(mask: Array) -> Array:
    """Mean over a group's tokens, then over prompts."""
    return 1 / _occupied(mask, (-2, -1)) * _share(mask, (-2, -1))


@per_response
@builtin_kernel
def pair_mean(mask: Array) -> Array:
    """`prompt_mean` over the groups that have two responses or more: the mean of a loss on pairs or lists."""
    return prompt_mean(mask & (mask.any(-1, keepdims=True).sum(-2, keepdims=True) > 1))


@per_response
@builtin_kernel
def list_sum(mask: Array) -> Array:
    """Mean over a response's tokens, sum over a group's responses, then mean over prompts."""
    return _share(mask, (-1,)) / _occupied(mask, (-2, -1))


@per_response
@builtin_kernel
def wrong_mean(mask: Array, correct: Array) -> Array:
    """`response_mean` over the responses that are not correct."""
    return response_mean(mask & ~correct[..., None])


@per_response
@builtin_kernel
def token_mean(mask: Array) -> Array:
    """Mean over all tokens of the batch, so that long responses count more."""
    return _share(mask, None)


@per_response
@builtin_kernel
def token_sum(mask: Array) -> Array:
    """Sum over all tokens of the batch."""
    return mask.astype(jnp.float32)


@per_response
@builtin_kernel
def response_sum(mask: Array) -> Array:
    """Sum over a response's tokens, then mean over responses: 1 / N."""
    return token_sum(mask) / _occupied(mask, (-1,))


@per_response
@builtin_kernel
def prompt_sum(mask: Array) -> Array:
    """Sum over a group's tokens, then mean over prompts: 1 / P."""
    return token_sum(mask) / _occupied(mask, (-2, -1))


@per_response
@builtin_kernel
def constant(mask: Array, max_length: Array) -> Array:
    """`response_sum` over the generation limit: 1 / (N * L_max) (Liu et al. 2025, arXiv:2503.20783)."""
    return response_sum(mask) / max_length


@per_response
@builtin_kernel
def mixed_token_mean(mask: Array, rewards: Array) -> Array:
    """`token_mean`, over the share of groups whose rewards differ (Chu et al. 2025, arXiv:2504.02546)."""
    share = mean(differ(rewards, scored(rewards))[..., 0], mask.any((-2, -1))).sum()
    return token_mean(mask) / jnp.where(share > 0, share, 1.0)


@per_response
@builtin_kernel
def outcome_means(mask: Array, correct: Array) -> Array:
    """A `token_mean` over correct responses, plus another over wrong ones."""
    return token_mean(mask & correct[..., None]) + token_mean(mask & ~correct[..., None])


@builtin_kernel
def top_entropy_mean(mask: Array, entropy: Array, *, fraction: float = 0.2) -> Array:
    """`token_mean` over the `fraction` of the batch's tokens with most entropy (Wang et al. 2025, arXiv:2506.01939)."""
    entropy = jax.lax.stop_gradient(entropy)
    # A token is at or above the interpolated quantile exactly when it is at or above the next value up.
    rank = jnp.ceil((1 - fraction) * (mask.sum() - 1) * (1 - 1e-6)).astype(jnp.int32)
    threshold = jnp.sort(jnp.where(mask, entropy, jnp.inf), None)[rank]
    return token_mean(mask & (entropy >= threshold * (1 - ROUNDING)))  # a group's first tokens tie, in any microbatch
