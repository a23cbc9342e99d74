"""Losses on a list's scores [..., G], which `rewards` rank. Each gives one number a list.

A response with no token in `mask` is no part of its list, so lists may differ in length.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import softplus

from jaxrl_llm.kernels.protocol import Origin, builtin_kernel, per_group
from jaxrl_llm.kernels.statistics import ROUNDING, check_group, gaps, mean, ordered_pairs

_NEVER = -1e30


def _listed(rewards: Array, mask: Array) -> tuple[Array, Array]:
    check_group(rewards)
    live = mask.any(-1) & ~jnp.isnan(rewards)
    return jnp.where(live, rewards, 0.0), live


def _from_here_on(values: Array, live: Array) -> Array:
    """[..., i, j] whether j is i, or follows it in descending order. Equals keep their places."""
    places = jnp.arange(live.shape[-1])
    follows = (gaps(values) > 0) | ((gaps(values) == 0) & (gaps(places) <= 0))
    return follows & live[..., None] & live[..., None, :]


@per_group
@builtin_kernel
def pair_hinge(score: Array, rewards: Array, mask: Array, *, margin: float = 1.0) -> Array:
    """The sum of `hinge` over every two responses whose rewards differ."""
    return (ordered_pairs(*_listed(rewards, mask)) * jax.nn.relu(margin - gaps(score))).sum((-2, -1))


@per_group
@builtin_kernel
def pair_logistic(score: Array, rewards: Array, mask: Array, *, mean: bool = False) -> Array:
    """The sum, or the `mean`, of `logistic` over every two responses whose rewards differ."""
    pairs = ordered_pairs(*_listed(rewards, mask))
    return (pairs * softplus(-gaps(score))).sum((-2, -1)) / (jnp.maximum(pairs.sum((-2, -1)), 1) if mean else 1)


@per_group
@builtin_kernel
def wide_pair_logistic(
    score: Array,
    rewards: Array,
    mask: Array,
    origin: Array | None = None,
    *,
    margin: float = 1.0,
    teacher_margin: float = 2.0,
    least: float | None = None,
) -> Array:
    """With `pair_mean`: the mean of `logistic` over the batch's pairs whose rewards are `margin` or more apart.

    A demonstration must win by `teacher_margin`, and any winner's reward must reach `least` (arXiv:2404.03715).
    """
    rewards, live = _listed(rewards, mask)
    given = False if origin is None else (origin == Origin.DEMONSTRATION).any(-1, keepdims=True)
    wide = ordered_pairs(rewards, live, jnp.where(given, teacher_margin, margin))
    wide &= True if least is None else rewards[..., None] >= least
    return (wide * softplus(-gaps(score))).sum((-2, -1)) * (live.sum(-1) > 1).sum() / jnp.maximum(wide.sum(), 1)


@per_group
@builtin_kernel
def lambda_logistic(score: Array, rewards: Array, mask: Array) -> Array:
    """`pair_logistic`, each pair weighed by what swapping it would change in the list's DCG (arXiv:2402.01878)."""
    rewards, live = _listed(rewards, mask)
    level = jnp.round(jax.lax.stop_gradient(score) / (10 * ROUNDING))  # at the reference all tie, but for rounding
    discount = 1 / jnp.log1p(jnp.maximum(_from_here_on(level, live).sum(-2), 1))
    swing = jnp.abs(gaps(2**rewards) * gaps(discount))
    return (ordered_pairs(rewards, live) * swing * softplus(-gaps(score))).sum((-2, -1))


@per_group
@builtin_kernel
def list_softmax(score: Array, rewards: Array, mask: Array) -> Array:
    """Cross-entropy of the scores' softmax against each reward's share of their sum."""
    rewards, live = _listed(rewards, mask)
    total = rewards.sum(-1, keepdims=True)
    surprise = jax.nn.logsumexp(jnp.where(live, score, _NEVER), -1, keepdims=True) - score
    return (rewards / jnp.where(total > 0, total, 1.0) * surprise).sum(-1)


@per_group
@builtin_kernel
def list_mle(score: Array, rewards: Array, mask: Array, *, scaled: bool = False) -> Array:
    """The negative log-likelihood of the ranking, under Plackett and Luce's model.

    With `scaled`, at each choice a rival's score is multiplied by how far its reward is behind, and the winner's by the
    largest of those (Song et al. 2023, arXiv:2306.17492).
    """
    rewards, live = _listed(rewards, mask)
    left, own = _from_here_on(rewards, live), jnp.eye(live.shape[-1], dtype=bool)
    behind = left * gaps(rewards)
    logits = score[..., None, :] * (jnp.where(own, behind.max(-1, keepdims=True), behind) if scaled else 1.0)
    return (live * (jax.nn.logsumexp(jnp.where(left | own, logits, _NEVER), -1) - (own * logits).sum(-1))).sum(-1)


@per_group
@builtin_kernel
def best_nll(logp: Array, mask: Array, *, weight: float = 0.05) -> Array:
    """For `penalties`: weight * (responses - 1)^2 times the first response's negative log-prob."""
    return -weight * jnp.square(mask.any(-1).sum(-1) - 1) * logp[..., 0, :].sum(-1)


@per_group
@builtin_kernel
def against_last(score: Array, mask: Array, *, beta: float = 0.1, alpha: float = 0.1) -> Array:
    """sp(alpha * the last response's score - beta * the others' mean) (Duan et al. 2024, arXiv:2403.03419)."""
    check_group(score, "score")
    live = mask.any(-1)
    return live[..., -1] * softplus(alpha * score[..., -1] - beta * mean(score[..., :-1], live[..., :-1], -1)[..., 0])
