"""Signals that need no label: how sure the policy is of its tokens, and how far its responses agree."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.kernels.checks import builtin_kernel
from jaxrl_llm.kernels.protocol import per_response
from jaxrl_llm.kernels.statistics import ROUNDING, check_group, lengths, mean, same_cluster, scored


@builtin_kernel
def uncertainty_cost(mean_logit: Array, mask: Array) -> Array:
    """For `costs`: it pays a response its mean KL(uniform || policy) (Zhao et al. 2025, arXiv:2505.19590).

    Like the authors' code it leaves out the constant, -log(vocabulary size), which a baseline removes.
    """
    return jax.lax.stop_gradient(mean_logit) / lengths(mask)


@builtin_kernel
def surprisal_cost(sampler_logp: Array) -> Array:
    """For `costs`: -log pi, which sums to an estimate of the entropy of whole responses (arXiv:2505.15134)."""
    return -sampler_logp


@per_response
@builtin_kernel
def token_entropy(entropy: Array) -> Array:
    """The entropy as it is: a loss that sharpens the policy or, in `costs`, a reward for having been sharp."""
    return entropy


@builtin_kernel
def undecided_groups(rewards: Array, *, low: float = 0.0, high: float | None = None) -> Array:
    """For `select`: groups whose clusters' entropy is strictly between two bounds, the upper by default log G.

    The rewards are each response's cluster's share of its group (Zhang et al. 2025, arXiv:2504.05812). One with less
    than 1 / G has no answer, and is a cluster by itself.
    """
    size = rewards.shape[-1]
    if size < (3 if high is None else 2) or low >= (math.log(size) if high is None else high):
        raise ValueError(f"No group of {size} has an entropy between low, {low}, and high. Widen them, or the groups.")
    spread = -jnp.log(jnp.where(scored(rewards), jnp.maximum(rewards, 1 / size), 1 / size)).mean(-1, keepdims=True)
    inside = (spread > low + ROUNDING) & (spread < (math.log(size) if high is None else high) - ROUNDING)
    return jnp.broadcast_to(inside, rewards.shape)


@builtin_kernel
def less_when_unsure(
    advantage: Array, clusters: Array, sampler_logp: Array, mask: Array, *, alpha: float = 0.02
) -> Array:
    """A * (1 - alpha * S / log G), S being the entropy of the group's clusters (Chen et al. 2025, arXiv:2505.12346).

    A response weighs in its cluster by the exponential of its mean log-prob.
    """
    check_group(clusters, "clusters")
    shares = jax.nn.softmax(jnp.where(mask.any(-1), mean(sampler_logp, mask, -1)[..., 0], -1e30))
    of_cluster = (same_cluster(clusters) * shares[..., None, :]).sum(-1)
    spread = -(shares * jnp.log(jnp.maximum(of_cluster, 1e-30))).sum(-1)
    return advantage * (1 - alpha * spread / math.log(clusters.shape[-1]))[..., None, None]
