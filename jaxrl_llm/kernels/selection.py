"""Judging responses by their rewards before any shaping: which are correct, and which to keep. Each gives [..., G]."""

import jax.numpy as jnp
from jax import Array

from jaxrl_llm.kernels.checks import builtin_kernel
from jaxrl_llm.kernels.statistics import check_group, differ, mean, scored, variance


@builtin_kernel
def above(rewards: Array, *, threshold: float = 0.5) -> Array:
    """Whether the reward is above `threshold`. The default suits 0 or 1, and -1 or 1."""
    return rewards > threshold


@builtin_kernel
def component_above(components: Array, *, index: int = 0, threshold: float = 0.5) -> Array:
    """Whether one reward function's own score is above `threshold`. `index` is its place in the list, from 0."""
    if not 0 <= index < components.shape[-1]:
        raise ValueError(f"index is {index}, but there are {components.shape[-1]} rewards, numbered from 0.")
    return components[..., index] > threshold


@builtin_kernel
def mixed_groups(rewards: Array) -> Array:
    """Groups whose rewards are not all equal (Yu et al. 2025, arXiv:2503.14476).

    >>> mixed_groups([[1, 1], [1, 0]]).tolist()
    [[False, False], [True, True]]
    """
    check_group(rewards)
    return jnp.broadcast_to(differ(rewards, scored(rewards)), rewards.shape)


@builtin_kernel
def mixed_outcomes(correct: Array, rewards: Array) -> Array:
    """Groups with both a correct and a wrong response, whatever else their rewards hold."""
    return mixed_groups(jnp.where(scored(rewards), correct, jnp.nan))


@builtin_kernel
def finished(truncated: Array) -> Array:
    """Responses that ended before the token limit."""
    return ~truncated


@builtin_kernel
def best_of_group(rewards: Array) -> Array:
    """Each group's highest reward, and of equals the first (Dong et al. 2023, arXiv:2304.06767)."""
    check_group(rewards)
    best = jnp.where(scored(rewards), rewards, -jnp.inf).argmax(-1, keepdims=True)
    return scored(rewards) & (jnp.arange(rewards.shape[-1]) == best)


@builtin_kernel
def one_of_each(correct: Array, rewards: Array) -> Array:
    """The first correct and the first wrong response of each group that has both."""
    right, wrong = correct & scored(rewards), ~correct & scored(rewards)
    return mixed_outcomes(correct, rewards) & (right & (right.cumsum(-1) == 1) | wrong & (wrong.cumsum(-1) == 1))


@builtin_kernel
def best_and_worst(rewards: Array) -> Array:
    """Each group's highest and lowest reward, if they differ."""
    return mixed_groups(rewards) & (best_of_group(rewards) | best_of_group(-rewards))


@builtin_kernel
def pass_rate_within(correct: Array, rewards: Array, *, low: float = 0.2, high: float = 0.8) -> Array:
    """Groups of which a share from `low` to `high` is correct (Cui et al. 2025, arXiv:2502.01456)."""
    check_group(rewards)
    rate = mean(correct, scored(rewards), -1)
    return jnp.broadcast_to((rate >= low - 1e-6) & (rate <= high + 1e-6), rewards.shape)


@builtin_kernel
def leading(rewards: Array, *, fraction: float = 0.5) -> Array:
    """The first `fraction` of each group, and at least two. Responses are alike in law, so that is a random part."""
    return jnp.broadcast_to(jnp.arange(rewards.shape[-1]) < share_of_group(rewards, fraction), rewards.shape)


@builtin_kernel
def widest_spread(rewards: Array, *, fraction: float = 0.25) -> Array:
    """The `fraction` of each group, and at least two, whose rewards vary most (Xu et al. 2025, arXiv:2504.13818).

    >>> widest_spread([0.4, 1.0, 0.0, 0.5], fraction=0.5).tolist()
    [False, True, True, False]
    """
    check_group(rewards)
    return widest(rewards, share_of_group(rewards, fraction))


def widest(rewards: Array, count: int) -> Array:
    """The set of `count` with the largest variance is some of the highest and the rest lowest. Ties go higher."""
    live, lowest = scored(rewards)[..., None, :], jnp.arange(count + 1)[:, None]
    rank = ranks(rewards[..., None, :], live)
    sets = live & ((rank < lowest) | (rank >= live.sum(-1, keepdims=True) - count + lowest))
    spreads = variance(rewards[..., None, :], sets, -1, ddof=0)
    best = (spreads >= spreads.max(-2, keepdims=True) * (1 - 1e-6)).argmax(-2, keepdims=True)
    return jnp.take_along_axis(sets, best, -2)[..., 0, :]


def ranks(x: Array, live: Array) -> Array:
    """From 0 for the least along the last axis, and of equals the first. Those that are not live come last."""
    return jnp.argsort(jnp.argsort(jnp.where(live, x, jnp.inf), stable=True))


def share_of_group(rewards: Array, fraction: float) -> int:
    return max(round(fraction * rewards.shape[-1]), 2)
