"""Learning-to-rank losses on the scores of a list of responses, which `rewards` rank. Each returns one loss per list.

A list is a group. A response with no token in `mask` is not part of its list, so lists may differ in length. In the
equations, s is a score and R a reward. The package's docstring defines the axes.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import softplus

from jaxrl_llm.kernels.protocol import Origin, builtin_kernel, per_group
from jaxrl_llm.kernels.statistics import ROUNDING, check_group, masked_mean, ordered_pairs, pair_gaps

_MASKED_LOGIT = -1e30


@per_group
@builtin_kernel
def pair_hinge(score: Array, rewards: Array, mask: Array, *, margin: float = 1.0) -> Array:
    """Return the hinge loss, summed over every two responses whose rewards differ.

        loss = sum over R_i > R_j of max(0, margin - (s_i - s_j))

    Shapes: `score`, `rewards` [P, G]; `mask` [P, G, T] -> [P].
    """
    return (ordered_pairs(*_list_members(rewards, mask)) * jax.nn.relu(margin - pair_gaps(score))).sum((-2, -1))


@per_group
@builtin_kernel
def pair_logistic(score: Array, rewards: Array, mask: Array, *, mean: bool = False) -> Array:
    """Return the logistic loss, summed over every two responses whose rewards differ, or with `mean` averaged.

        loss = sum over R_i > R_j of softplus(s_j - s_i)

    Shapes: `score`, `rewards` [P, G]; `mask` [P, G, T] -> [P].
    """
    pairs = ordered_pairs(*_list_members(rewards, mask))
    total = (pairs * softplus(-pair_gaps(score))).sum((-2, -1))
    return total / (jnp.maximum(pairs.sum((-2, -1)), 1) if mean else 1)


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
    """Return the logistic loss on the pairs whose rewards are at least `margin` apart.

    The result is scaled so that the weights `pair_mean` give the mean over all such pairs of the batch. A demonstration
    must win by `teacher_margin`. If `least` is set, the winner's reward must be at least that.

    Shapes: `score`, `rewards` [P, G]; `mask`, `origin` [P, G, T] -> [P].

    Reference: arXiv:2404.03715.
    """
    rewards, valid = _list_members(rewards, mask)
    is_demonstration = False if origin is None else (origin == Origin.DEMONSTRATION).any(-1, keepdims=True)
    pairs = ordered_pairs(rewards, valid, jnp.where(is_demonstration, teacher_margin, margin))
    pairs &= True if least is None else rewards[..., None] >= least
    total = (pairs * softplus(-pair_gaps(score))).sum((-2, -1))
    list_count = (valid.sum(-1) > 1).sum()  # `pair_mean` divides by this.
    return total * list_count / jnp.maximum(pairs.sum(), 1)


@per_group
@builtin_kernel
def lambda_logistic(score: Array, rewards: Array, mask: Array) -> Array:
    """Return `pair_logistic`, with each pair weighted by how much swapping it would change the list's DCG.

    DCG is the discounted cumulative gain, with gains of 2^R and the ranks that the scores give.

    Shapes: `score`, `rewards` [P, G]; `mask` [P, G, T] -> [P].

    Reference: arXiv:2402.01878.
    """
    rewards, valid = _list_members(rewards, mask)
    # While the policy is the reference, the scores differ only by rounding error, and must count as tied.
    rounded = jnp.round(jax.lax.stop_gradient(score) / (10 * ROUNDING))
    discount = 1 / jnp.log1p(jnp.maximum(_ranked_at_or_below(rounded, valid).sum(-2), 1))
    dcg_change = jnp.abs(pair_gaps(2**rewards) * pair_gaps(discount))
    return (ordered_pairs(rewards, valid) * dcg_change * softplus(-pair_gaps(score))).sum((-2, -1))


@per_group
@builtin_kernel
def list_softmax(score: Array, rewards: Array, mask: Array) -> Array:
    """Return the cross-entropy of the scores' softmax against each reward's share of the list's total.

        loss = -sum(R / sum(R) * log_softmax(s))

    Shapes: `score`, `rewards` [P, G]; `mask` [P, G, T] -> [P].
    """
    rewards, valid = _list_members(rewards, mask)
    total = rewards.sum(-1, keepdims=True)
    surprisal = jax.nn.logsumexp(jnp.where(valid, score, _MASKED_LOGIT), -1, keepdims=True) - score
    return (rewards / jnp.where(total > 0, total, 1.0) * surprisal).sum(-1)


@per_group
@builtin_kernel
def list_mle(score: Array, rewards: Array, mask: Array, *, scaled: bool = False) -> Array:
    """Return the negative log-likelihood of the ranking under the Plackett-Luce model.

    The model picks the responses one at a time, best first. With `scaled`, at each pick a losing response's score is
    multiplied by how far its reward is behind the winner's, and the winner's score by the largest of those gaps.

    Shapes: `score`, `rewards` [P, G]; `mask` [P, G, T] -> [P].

    Reference: Song et al. 2023, arXiv:2306.17492.
    """
    rewards, valid = _list_members(rewards, mask)
    remaining = _ranked_at_or_below(rewards, valid)
    is_winner = jnp.eye(valid.shape[-1], dtype=bool)
    behind = remaining * pair_gaps(rewards)
    logits = score[..., None, :] * (jnp.where(is_winner, behind.max(-1, keepdims=True), behind) if scaled else 1.0)
    log_normaliser = jax.nn.logsumexp(jnp.where(remaining | is_winner, logits, _MASKED_LOGIT), -1)
    return (valid * (log_normaliser - (is_winner * logits).sum(-1))).sum(-1)


@per_group
@builtin_kernel
def best_nll(logp: Array, mask: Array, *, weight: float = 0.05) -> Array:
    """Return PRO's imitation term on each list's first response, which is the best. It goes in `penalties`.

        loss = -weight * (responses in the list - 1)^2 * log pi(first response)

    Shapes: `logp`, `mask` [P, G, T] -> [P].
    """
    return -weight * jnp.square(mask.any(-1).sum(-1) - 1) * logp[..., 0, :].sum(-1)


@per_group
@builtin_kernel
def against_last(score: Array, mask: Array, *, beta: float = 0.1, alpha: float = 0.1) -> Array:
    """Return D2O's loss, which prefers a group's other responses to its last response.

        loss = softplus(alpha * s_last - beta * mean(the other scores))

    Shapes: `score` [P, G]; `mask` [P, G, T] -> [P].

    Reference: Duan et al. 2024, arXiv:2403.03419.
    """
    check_group(score, "score")
    valid = mask.any(-1)
    has_last = valid[..., -1]
    last = alpha * score[..., -1]
    others = beta * masked_mean(score[..., :-1], valid[..., :-1], -1)[..., 0]
    return has_last * softplus(last - others)


def _list_members(rewards: Array, mask: Array) -> tuple[Array, Array]:
    """Return the rewards [P, G] with 0 for the responses outside their list, and a mask [P, G] of those inside."""
    check_group(rewards)
    valid = mask.any(-1) & ~jnp.isnan(rewards)
    return jnp.where(valid, rewards, 0.0), valid


def _ranked_at_or_below(values: Array, valid: Array) -> Array:
    """Return whether response j is i or follows i in descending order, as [P, i, j]. Ties keep their order."""
    positions = jnp.arange(valid.shape[-1])
    follows = (pair_gaps(values) > 0) | ((pair_gaps(values) == 0) & (pair_gaps(positions) <= 0))
    return follows & valid[..., None] & valid[..., None, :]
