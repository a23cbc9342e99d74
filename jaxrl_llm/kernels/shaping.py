"""From rewards [..., G] to new ones, mostly by length in tokens.

A kernel that gives an outcome puts it in place of the 0 or 1 of `correct`, and keeps whatever else the reward holds.
z is a correct response's length, standardised among its group's correct ones.

Judging responses by their rewards before any shaping: which are correct, and which to keep. Each gives [..., G].
"""

import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.kernels.protocol import builtin_kernel
from jaxrl_llm.kernels.statistics import (
    centred,
    check_group,
    differ,
    divisor,
    largest,
    mean,
    same_cluster,
    scored,
    variance,
)


@builtin_kernel
def soft_overlong(
    rewards: Array,
    mask: Array,
    max_length: Array,
    *,
    buffer: float = 0.2,
    weight: float = 1.0,
    spared: float | None = None,
) -> Array:
    """A penalty rising from 0 to `weight` over the last `buffer` of the limit (Yu et al. 2025, arXiv:2503.14476).

    A reward that is exactly `spared` stays so, as Magistral's 0 for a malformed response does.

    >>> soft_overlong([1.0, 0.0], [[1] * 9 + [0]] * 2, 10, spared=0).tolist()
    [0.5, 0.0]
    """
    room = buffer * max_length
    lowered = rewards - weight * jnp.clip((mask.sum(-1) - (max_length - room)) / room, 0, 1)
    return lowered if spared is None else jnp.where(rewards == spared, rewards, lowered)


@builtin_kernel
def shorter_is_better(rewards: Array, correct: Array, mask: Array, *, weight: float = 0.1) -> Array:
    """From +weight / 2 for a group's shortest to -weight / 2 for its longest (Kimi Team 2025, arXiv:2501.12599).

    A wrong response can only lose, and equal lengths change nothing. A response with no token takes no part.
    """
    length = mask.sum(-1)
    longest = length.max(-1, keepdims=True)
    span = longest - jnp.where(length > 0, length, longest).min(-1, keepdims=True)
    bonus = jnp.where((span > 0) & (length > 0), (longest - length) / jnp.maximum(span, 1) - 0.5, 0.0)
    return rewards + weight * jnp.where(correct, bonus, jnp.minimum(bonus, 0.0))


@builtin_kernel
def exact_length(rewards: Array, budgets: Array, mask: Array, *, alpha: float = 3e-4) -> Array:
    """Less `alpha` for each token over or under the prompt's budget (Aggarwal and Welleck 2025, arXiv:2503.04697)."""
    return rewards - alpha * jnp.abs(budgets[..., None] - mask.sum(-1))


@builtin_kernel
def within_length(rewards: Array, correct: Array, budgets: Array, mask: Array, *, alpha: float = 3e-4) -> Array:
    """An outcome of clip(alpha * (budget - length) + 1/2, 0, 1) if correct (arXiv:2503.04697)."""
    return _outcome(rewards, correct, correct * jnp.clip(alpha * (budgets[..., None] - mask.sum(-1)) + 0.5, 0, 1))


@builtin_kernel
def shorter_when_easy(
    rewards: Array, correct: Array, mask: Array, *, fraction: float = 0.2, alpha: float = 0.2
) -> Array:
    """An outcome of 1 - alpha * sig(z) if correct, in the groups that pass most (Dai et al. 2025, arXiv:2505.18086).

    Those are a `fraction` of the batch's, rounded up, and of equals the first.
    """
    rates = mean(correct, scored(rewards), -1)
    easy = largest(rates, jnp.ones(rates.shape, bool), jnp.asarray(math.ceil(fraction * rates.size - 1e-9)))
    return rewards - easy * correct * alpha * jax.nn.sigmoid(_z(correct, mask))


@builtin_kernel
def length_decay(rewards: Array, correct: Array, mask: Array, *, alpha: float = 0.05) -> Array:
    """An outcome of exp(-alpha * z) if correct, and else -1 (Zhang and Zuo 2025, arXiv:2504.09696)."""
    return _outcome(rewards, correct, jnp.where(correct, jnp.exp(-alpha * _z(correct, mask)), -1.0))


@builtin_kernel
def cosine_length(
    rewards: Array,
    correct: Array,
    mask: Array,
    truncated: Array,
    max_length: Array,
    *,
    right_short: float = 2.0,
    right_long: float = 1.0,
    wrong_short: float = -10.0,
    wrong_long: float = 0.0,
    cut: float = -10.0,
) -> Array:
    """An outcome on a half cosine from no tokens to the limit, or `cut` (Yeo et al. 2025, arXiv:2502.03373)."""
    short, long = jnp.where(correct, right_short, wrong_short), jnp.where(correct, right_long, wrong_long)
    return _outcome(
        rewards, correct, jnp.where(truncated, cut, long + (short - long) * _fade(mask.sum(-1) / max_length))
    )


@builtin_kernel
def rarer_is_better(rewards: Array, correct: Array, clusters: Array, progress: Array) -> Array:
    """An outcome of G / its cluster's size if correct, fading to 1 in training (Wu et al. 2025, arXiv:2505.20258)."""
    rarity = clusters.shape[-1] / same_cluster(clusters).sum(-1)
    return rewards + correct * (rarity - 1) * _fade(progress)


@builtin_kernel
def only_kept(rewards: Array, keep: Array) -> Array:
    """No reward for a response that `select` dropped, so that it leaves its group's baseline too."""
    return jnp.where(keep, rewards, jnp.nan)


def _outcome(rewards: Array, correct: Array, outcome: Array) -> Array:
    return outcome + (rewards - correct)


def _z(correct: Array, mask: Array) -> Array:
    length = mask.sum(-1).astype(jnp.float32)
    return centred(length, correct, -1) / divisor(variance(length, correct, -1), 1e-6)


def _fade(share: Array) -> Array:
    return (1 + jnp.cos(jnp.pi * share)) / 2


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
