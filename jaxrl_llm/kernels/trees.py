"""Credit for responses that share their beginnings."""

import jax.numpy as jnp
from jax import Array

from jaxrl_llm.kernels.advantages import centre
from jaxrl_llm.kernels.checks import builtin_kernel
from jaxrl_llm.kernels.penalties import k3
from jaxrl_llm.kernels.protocol import per_response
from jaxrl_llm.kernels.statistics import last_flagged, next_flagged, scored
from jaxrl_llm.kernels.weights import response_sum


@builtin_kernel
def subtree_centre(rewards: Array, nodes: Array, mask: Array) -> Array:
    """A leaf's reward minus the mean under each of its ancestors, averaged (Li et al. 2025, arXiv:2508.17445).

    The ancestors are the root, and each of the leaf's `nodes` that another scored leaf shares.

    >>> subtree_centre([1, 0, 0, 0], [[0, 2], [0, 3], [1, 4], [1, 5]], [[1, 1]] * 4).tolist()
    [0.625, -0.375, -0.125, -0.125]
    """
    gap, live, places = centre(rewards), scored(rewards), jnp.arange(mask.shape[-1])
    before = jnp.where(places > 0, jnp.roll(last_flagged(mask), 1, -1), -1)
    opens = mask & ((before < 0) | (nodes != jnp.take_along_axis(nodes, jnp.maximum(before, 0), -1)))
    shared = opens[..., None, :] & mask[..., None, :, :] & (nodes[..., None, :] == nodes[..., None, :, :])
    # [..., G, G] the nodes that two leaves share. A leaf's k nearest are all that lie under `counts[k - 1]` ancestors.
    depths = jnp.where(live[..., None, :], shared.sum(-1), -1)
    order, sizes = jnp.argsort(-depths, -1), jnp.arange(1, gap.shape[-1] + 1)
    counts = -jnp.diff(jnp.take_along_axis(depths, order, -1), append=-1) * (sizes > 1)
    means = jnp.take_along_axis(jnp.broadcast_to(gap[..., None, :], order.shape), order, -1).cumsum(-1) / sizes
    return live * (counts * (gap[..., None] - means)).sum(-1) / jnp.maximum(counts.sum(-1), 1)


@builtin_kernel
def value_gains(rewards: Array, prefix_values: Array, step_ends: Array, mask: Array) -> Array:
    """For each token, the value after its step minus that before (Kazemnejad et al. 2024, arXiv:2410.01679).

    The value after the last step is the reward.

    >>> value_gains(1.0, [0.5, 0.5, 0.25], [0, 1, 1], [1, 1, 1]).tolist()
    [-0.25, -0.25, 0.75]
    """
    size = mask.shape[-1]

    def first(flags: Array) -> Array:
        """The first flagged place at or after each, or else `size`; for two places past the end too."""
        return jnp.pad(next_flagged(flags), [(0, 0)] * (mask.ndim - 1) + [(0, 2)], constant_values=size)

    following = jnp.take_along_axis(first(mask), first(mask & step_ends)[..., :size] + 1, -1)
    after = jnp.take_along_axis(jnp.concatenate([prefix_values, rewards[..., None]], -1), following, -1)
    return jnp.where(mask & scored(rewards)[..., None], after - prefix_values, 0.0)


@builtin_kernel
def earlier_is_better(correct: Array, rewards: Array) -> Array:
    """A group's n-th correct response gets 2^(1 - n), and a wrong one 0 (Dai et al. 2025, arXiv:2505.07686).

    >>> earlier_is_better([0, 1, 0, 1, 1], [0, 1, 0, 1, 1]).tolist()
    [0.0, 1.0, 0.0, 0.5, 0.25]
    """
    right = correct & scored(rewards)
    return jnp.where(scored(rewards), right * 0.5 ** (right.cumsum(-1) - 1), jnp.nan)


@per_response
@builtin_kernel
def summed_k3(logp: Array, ref_logp: Array, mask: Array, *, beta: float = 1.0, cap: float = 10.0) -> Array:
    """For `terms`: `k3`, at most `cap` a token, summed over each response and averaged over the responses."""
    return beta * response_sum(mask) * jnp.minimum(k3(logp, ref_logp), cap)
