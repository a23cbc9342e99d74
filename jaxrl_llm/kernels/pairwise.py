"""Kernels for preference learning on pairs: scores of responses, and the losses that compare two scores.

A kernel in `Method.score` returns one number per response, which carries the gradient. In the scores' equations, n is
the response's length, log pi is its total log-prob, and d = log pi - log pi_ref.

A pairwise loss goes in `Method.surrogate`. It takes groups of two with the chosen response first, and returns one loss
per pair. In the losses' equations, w is the chosen response's score, l is the rejected response's, and z = w - l. The
package's docstring defines the axes.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import log_sigmoid, relu, sigmoid, softplus

from jaxrl_llm.kernels.protocol import (
    State,
    builtin_kernel,
    check_choice,
    check_positive,
    check_settings,
    is_traced,
    may_be_nonzero,
    per_group,
    per_response,
)
from jaxrl_llm.kernels.statistics import (
    ROUNDING,
    first_response,
    masked_mean,
    masked_variance,
    response_lengths,
    tokens_after,
    top_k_mask,
)

LARGEST_EXPONENT = 80.0  # A response's log-ratio is a sum over its tokens, so its exponential could overflow.


# Scores.


@per_response
@builtin_kernel
def implicit_reward(logp: Array, ref_logp: Array, mask: Array, *, beta: float = 1.0, mean: bool = False) -> Array:
    """Return DPO's implicit reward, which is the reward for which the policy is optimal.

        score = beta * d,   or with `mean`,   beta * d / n

    Shapes: `logp`, `ref_logp`, `mask` [P, G, T] -> [P, G].

    Reference: Rafailov et al. 2023, arXiv:2305.18290.

    >>> implicit_reward([-1, -1], [-2, -3], [1, 1], beta=0.5).item()
    1.5
    """
    check_positive("beta", beta)
    return beta * _sum_or_mean(logp - ref_logp, mask, mean)


@per_response
@builtin_kernel
def f_reward(logp: Array, ref_logp: Array, *, beta: float = 1.0, kind: str = "alpha", alpha: float = 0.5) -> Array:
    """Return the implicit reward when the policy is regularised by an f-divergence, and not only by the reverse KL.

        score = beta * f'(exp(d))

    `kind` is "alpha", "forward_kl", "jensen_shannon" or "reverse_kl". The alpha-divergence runs from the reverse KL at
    `alpha` 0 to the forward KL at 1. Constants are chosen so that d = 0 scores 0.

    Shapes: `logp`, `ref_logp` [P, G, T] -> [P, G].

    Reference: Wang et al. 2023, arXiv:2309.16240.
    """
    check_positive("beta", beta)
    check_choice("kind", kind, "alpha", "forward_kl", "jensen_shannon", "reverse_kl")
    log_ratio = (logp - ref_logp).sum(-1)
    if kind == "jensen_shannon":
        return beta * (jnp.log(2.0) - jax.nn.softplus(-log_ratio))
    return beta * _power_transform(log_ratio, {"forward_kl": 1.0, "reverse_kl": 0.0}.get(kind, alpha))


@per_response
@builtin_kernel
def length_reward(logp: Array, ref_logp: Array, mask: Array, *, beta: float = 1.0, alpha: float = 0.05) -> Array:
    """Return the reward for which the policy is optimal if each token costs `alpha`.

        score = beta * d + alpha * n

    Shapes: `logp`, `ref_logp`, `mask` [P, G, T] -> [P, G].

    Reference: arXiv:2403.19159.
    """
    return implicit_reward(logp, ref_logp, mask, beta=beta) + alpha * mask.sum(-1)


@per_group
@builtin_kernel
def shared_length_reward(logp: Array, ref_logp: Array, mask: Array, *, beta: float = 1.0, alpha: float = 0.5) -> Array:
    """Return `implicit_reward`, with a weight of `alpha` on the tokens beyond the group's shortest length.

    Shapes: `logp`, `ref_logp`, `mask` [P, G, T] -> [P, G].

    Reference: arXiv:2409.06411.
    """
    weights = jnp.where(mask.cumsum(-1) > response_lengths(mask).min(-2, keepdims=True), alpha, 1.0)
    return implicit_reward(weights * logp, weights * ref_logp, mask, beta=beta)


@per_response
@builtin_kernel
def anchored_reward(logp: Array, ref_logp: Array, mask: Array, *, beta: float = 1.0, weight: float = 50.0) -> Array:
    """Return `implicit_reward`, with a penalty on a chosen response that is less likely than under the reference.

        score = beta * (d - weight * max(0, -d))   for the chosen response

    Training starts at the kink d = 0, so the penalty has no gradient while d is within rounding error of 0.

    Shapes: `logp`, `ref_logp`, `mask` [P, G, T] -> [P, G].

    Reference: arXiv:2402.13228.
    """
    log_ratio = implicit_reward(logp, ref_logp, mask)
    has_fallen = log_ratio < -ROUNDING * response_lengths(mask)[..., 0]
    shortfall = jnp.where(has_fallen, -log_ratio, jax.lax.stop_gradient(jax.nn.relu(-log_ratio)))
    check_positive("beta", beta)
    return beta * (log_ratio - weight * first_response(log_ratio) * shortfall)


@per_response
@builtin_kernel
def divergence_reward(
    logp: Array, ref_logp: Array, divergence: Array, *, beta: float = 1.0, alpha: float = 0.5, detach: bool = True
) -> Array:
    """Return TDPO's score, which adds the response's total divergence from the reference to its log-ratio.

        score = beta * (d + alpha * sum(divergence))

    With `detach`, the chosen response's divergence takes no gradient.

    Shapes: `logp`, `ref_logp`, `divergence` [P, G, T] -> [P, G].

    Reference: Zeng et al. 2024, arXiv:2404.11999.
    """
    check_positive("beta", beta)
    total_divergence = divergence.sum(-1)
    if detach:
        is_chosen = first_response(total_divergence)
        total_divergence = jnp.where(is_chosen, jax.lax.stop_gradient(total_divergence), total_divergence)
    return beta * ((logp - ref_logp).sum(-1) + alpha * total_divergence)


@per_response
@builtin_kernel
def likelihood(logp: Array, mask: Array, *, beta: float = 1.0, mean: bool = False, power: float = 0.0) -> Array:
    """Return a score that needs no reference: `beta` times the response's log-prob.

        score = beta * x,   where x = log pi, or with `mean`, log pi / n

    If `power` is not 0, x is replaced by (1 - exp(-power * x)) / power.

    Shapes: `logp`, `mask` [P, G, T] -> [P, G].
    """
    check_positive("beta", beta)
    return beta * _power_transform(_sum_or_mean(logp, mask, mean), power)


@per_response
@builtin_kernel
def log_odds(logp: Array, mask: Array) -> Array:
    """Return the log-odds of the response's geometric mean token probability p, which is kept just under 1.

        score = log(p / (1 - p)),   where p = exp(log pi / n)

    Shapes: `logp`, `mask` [P, G, T] -> [P, G].

    Reference: Hong et al. 2024, arXiv:2403.07691.
    """
    mean_logp = jnp.minimum(_sum_or_mean(logp, mask, True), -1e-7)
    return mean_logp - jnp.log(-jnp.expm1(mean_logp))


@per_response
@builtin_kernel
def last_value(values: Array, mask: Array) -> Array:
    """Return a reward model's output at each response's last token.

    Shapes: `values`, `mask` [P, G, T] -> [P, G].
    """
    return jnp.where(tokens_after(mask) == 0, values, 0.0).sum(-1)


# Losses.


@per_group
@builtin_kernel
def logistic(score: Array, *, margin: float = 0.0, smoothing: float = 0.0, weight: float = 1.0) -> Array:
    """Return DPO's logistic loss. `smoothing` is the share of labels that are assumed to be wrong.

        loss = weight * ((1 - smoothing) * softplus(margin - z) + smoothing * softplus(z - margin))

    Shapes: `score` [P, 2] -> [P].

    >>> round(logistic([0.5, -1.0]).item(), 6)
    0.201413
    """
    return weight * _smoothed_logistic(_pair_difference(score) - margin, smoothing)


@per_group
@builtin_kernel
def bradley_terry(score: Array, margins: Array | None = None) -> Array:
    """Return the Bradley-Terry loss, with each pair's own margin if `margins` is given.

        loss = softplus(margin - z)

    Shapes: `score` [P, 2]; `margins` [P] -> [P].

    Reference: Touvron et al. 2023, arXiv:2307.09288.
    """
    return softplus((0.0 if margins is None else margins) - _pair_difference(score))


@per_group
@builtin_kernel
def soft_bradley_terry(score: Array, rewards: Array) -> Array:
    """Return the cross-entropy of sigmoid(z) against a soft label.

    The label is the first response's reward, which is the probability that this response is the better one.

    Shapes: `score`, `rewards` [P, 2] -> [P].

    Reference: arXiv:2309.00267.
    """
    return softplus(_pair_difference(score)) - jnp.nan_to_num(rewards[..., 0]) * _pair_difference(score)


@per_group
@builtin_kernel
def signed_bradley_terry(score: Array, rewards: Array) -> Array:
    """Return the Bradley-Terry loss, plus a loss that fits the sign of each score to the sign of its reward.

        loss = softplus(-z) + sum over both responses of softplus(-score if reward > 0 else score)

    Shapes: `score`, `rewards` [P, 2] -> [P].

    Reference: arXiv:2310.12773.
    """
    return softplus(-_pair_difference(score)) + softplus(jnp.where(rewards > 0, -score, score)).sum(-1)


@per_group
@builtin_kernel
def drawn_logistic(score: Array, logp: Array, *, weight: float = 1.0) -> Array:
    """Return the logistic loss L, with the gradient of its expectation over pairs that the policy samples.

    The value is L. The gradient gains a REINFORCE term: weight * (L - log 2) times the gradient of both responses'
    log-probs. The paper does not subtract log 2, which changes nothing on average if every pair is labelled. When tied
    pairs are dropped, log 2 stands for their loss, and without it the policy would learn to produce ties.

    Shapes: `score` [P, 2]; `logp` [P, 2, T] -> [P].

    Reference: arXiv:2406.15567.
    """
    loss = softplus(-_pair_difference(score))
    pair_logp = logp.sum((-2, -1))
    coefficient = weight * jax.lax.stop_gradient(loss - math.log(2))
    return loss + coefficient * (pair_logp - jax.lax.stop_gradient(pair_logp))


@per_group
@builtin_kernel
def hinge(score: Array, *, margin: float = 1.0) -> Array:
    """Return the hinge loss, max(0, margin - z).

    Shapes: `score` [P, 2] -> [P].
    """
    return relu(margin - _pair_difference(score))


@per_group
@builtin_kernel
def squared(score: Array, *, margin: float = 1.0) -> Array:
    """Return the squared loss, (z - margin)^2.

    Shapes: `score` [P, 2] -> [P].
    """
    return jnp.square(_pair_difference(score) - margin)


@per_group
@builtin_kernel
def exponential(score: Array) -> Array:
    """Return the exponential loss, exp(-z).

    Shapes: `score` [P, 2] -> [P].

    Reference: Tang et al. 2024, arXiv:2402.05749.
    """
    return jnp.exp(jnp.minimum(-_pair_difference(score), LARGEST_EXPONENT))


@per_group
@builtin_kernel
def truncated_quadratic(score: Array) -> Array:
    """Return the truncated quadratic loss, max(0, 1 - z)^2.

    Shapes: `score` [P, 2] -> [P].
    """
    return jnp.square(hinge(score))


@per_group
@builtin_kernel
def savage(score: Array) -> Array:
    """Return the Savage loss, sigmoid(-z)^2, which is bounded and not convex.

    Shapes: `score` [P, 2] -> [P].
    """
    return jnp.square(sigmoid(-_pair_difference(score)))


@per_group
@builtin_kernel
def unbiased_logistic(score: Array, *, smoothing: float = 0.1) -> Array:
    """Return a loss whose expectation is `logistic` on the true labels, if a share `smoothing` of labels are flipped.

        loss = ((1 - smoothing) * softplus(-z) - smoothing * softplus(z)) / (1 - 2 * smoothing)

    Shapes: `score` [P, 2] -> [P].

    Reference: arXiv:2403.00409.
    """
    z = _pair_difference(score)
    return ((1 - smoothing) * softplus(-z) - smoothing * softplus(z)) / (1 - 2 * smoothing)


@per_group
@builtin_kernel
def noisy_logistic(score: Array, *, smoothing: float = 0.1) -> Array:
    """Return the negative log-likelihood of a label that is flipped with probability `smoothing`.

        loss = -c * log(sigmoid(z) + sigmoid(-z) * smoothing / (1 - smoothing))

    The constant c makes the steepest slope 1.

    Shapes: `score` [P, 2] -> [P].
    """
    odds = smoothing / (1 - smoothing)
    z = _pair_difference(score)
    log = jnp.log if is_traced(odds) else math.log
    flipped = (log(odds) if may_be_nonzero(odds) else -math.inf) + log_sigmoid(-z)
    return -(1 + odds**0.5) / (1 - odds**0.5) * jnp.logaddexp(log_sigmoid(z), flipped)


@per_group
@builtin_kernel
def reverse_logistic(score: Array, *, smoothing: float = 1e-3) -> Array:
    """Return the reverse KL of the preference: KL(sigmoid(z) || the label, smoothed by `smoothing`).

    Shapes: `score` [P, 2] -> [P].

    Reference: Ji et al. 2024, arXiv:2402.00856, eq. 16.
    """
    check_positive("smoothing", smoothing)
    z = _pair_difference(score)
    scalars = jnp if is_traced(smoothing) else math
    chosen_term = sigmoid(z) * (log_sigmoid(z) - scalars.log1p(-smoothing))
    rejected_term = sigmoid(-z) * (log_sigmoid(-z) - scalars.log(smoothing))
    return chosen_term + rejected_term


@per_group
@builtin_kernel
def blended(score: Array, *, temperature: float = 0.05) -> Array:
    """Return DiscoPOP's loss, which is near `logistic` where z is negative and near `exponential` where z is positive.

        loss = (1 - share) * softplus(-z) + share * exp(-z),   where share = sigmoid(z / temperature)

    Shapes: `score` [P, 2] -> [P].

    Reference: Lu et al. 2024, arXiv:2406.08414.
    """
    share = sigmoid(_pair_difference(score) / temperature)
    return (1 - share) * logistic(score) + share * exponential(score)


@per_group
@builtin_kernel
def reward_aware(score: Array, rewards: Array, *, scale: float = 1.0) -> Array:
    """Return the KL between the preference that the rewards imply and the preference that the scores imply.

        loss = KL(sigmoid(scale * (chosen reward - rejected reward)) || sigmoid(z))

    Shapes: `score`, `rewards` [P, 2] -> [P].

    Reference: Adler et al. 2024, arXiv:2406.11704.
    """
    target = scale * _pair_difference(jnp.nan_to_num(rewards))
    z = _pair_difference(score)
    chosen_term = sigmoid(target) * (softplus(-z) - softplus(-target))
    rejected_term = sigmoid(-target) * (softplus(z) - softplus(target))
    return chosen_term + rejected_term


@per_group
@builtin_kernel
def classified(score: Array, *, weight: float = 1.0) -> Array:
    """Return BCO's loss, which treats each score as the logit of a binary classifier.

        loss = weight * (softplus(-w) + softplus(l))

    Shapes: `score` [P, 2] -> [P].

    Reference: Jung et al. 2024, arXiv:2404.04656.
    """
    chosen, rejected = _split_pair(score)
    return weight * (softplus(-chosen) + softplus(rejected))


@per_group
@builtin_kernel
def noise_contrastive(score: Array) -> Array:
    """Return the loss of noise contrastive alignment.

        loss = softplus(-w) + (softplus(w) + softplus(l)) / 2

    Shapes: `score` [P, 2] -> [P].

    Reference: Chen et al. 2024, arXiv:2402.05369.
    """
    chosen, rejected = _split_pair(score)
    return softplus(-chosen) + (softplus(chosen) + softplus(rejected)) / 2


@per_group
@builtin_kernel
def opposed(score: Array, *, margin: float = 1.0) -> Array:
    """Return a loss that regresses the chosen score to `margin` and the rejected score to its negative.

        loss = (w - margin)^2 + (l + margin)^2

    Shapes: `score` [P, 2] -> [P].
    """
    chosen, rejected = _split_pair(score)
    return jnp.square(chosen - margin) + jnp.square(rejected + margin)


@per_group
@builtin_kernel
def anchored(score: Array, *, down: bool = False) -> Array:
    """Return APO's loss, which pushes the chosen score up or, with `down`, pushes both scores down.

        loss = sigmoid(-w) + sigmoid(l),   or with `down`,   sigmoid(w) + sigmoid(-z)

    Shapes: `score` [P, 2] -> [P].

    Reference: D'Oosterlinck et al. 2024, arXiv:2408.06266.
    """
    chosen, rejected = _split_pair(score)
    return sigmoid(chosen) + sigmoid(rejected - chosen) if down else sigmoid(-chosen) + sigmoid(rejected)


@builtin_kernel
def quantile_logistic(
    score: Array, ref_logp: Array, mask: Array, *, beta: float = 1.0, smoothing: float = 0.0, by_pair: bool = True
) -> Array:
    """Sort two samples over the batch, and return the logistic loss between their entries of equal rank.

    With `by_pair`, the samples are the chosen-minus-rejected log-probs under the policy and under the reference.
    Otherwise they are the chosen scores and the rejected scores. `beta` must be the score's `beta`.

    Shapes: `score` [P, 2]; `ref_logp`, `mask` [P, 2, T] -> [P].

    Reference: Melnyk et al. 2024, arXiv:2406.05882.
    """
    reference_gap = beta * _pair_difference(ref_logp.sum(-1))
    if by_pair:
        upper = _pair_difference(score) + reference_gap
        lower = reference_gap
    else:
        upper, lower = _split_pair(score)
    upper_order = jnp.argsort(jnp.where(_complete_pairs(mask), upper, jnp.inf), stable=True)
    lower_order = jnp.argsort(jnp.where(_complete_pairs(mask), lower, jnp.inf), stable=True)
    return _smoothed_logistic(upper - lower[lower_order][jnp.argsort(upper_order)], smoothing)


@per_group
@builtin_kernel
def on_policy_weight(logp: Array, collision: Array, mask: Array) -> Array:
    """Return WPO's weight for each pair, which says how likely the policy is to generate it. It goes in `corrections`.

        weight = product over both responses of exp(mean(log pi - log collision))

    Shapes: `logp`, `collision`, `mask` [P, G, T] -> [P].

    Reference: arXiv:2406.11827, eq. 2.
    """
    aligned = logp - jnp.log(jnp.where(mask, collision, 1.0))
    return jnp.exp(jnp.minimum((aligned / response_lengths(mask)).sum((-2, -1)), LARGEST_EXPONENT))


@per_group
@builtin_kernel
def score_centring(score: Array, *, weight: float = 0.01) -> Array:
    """Return weight * (w + l)^2, which keeps a reward model's scores centred on 0. It goes in `penalties`.

    Shapes: `score` [P, 2] -> [P].

    Reference: Eisenstein et al., arXiv:2312.09244.
    """
    return weight * jnp.square(jnp.add(*_split_pair(score)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class DynamicLogistic:
    """beta-DPO's stateful loss: `logistic` on a `fraction` of the pairs, with a beta that adapts to each batch.

    It takes scores that were computed with a beta of 1. The pairs are drawn at random, and those whose z is near its
    running mean are the likeliest to be kept. The batch's beta is then:

        beta * (1 + alpha * (the kept pairs' mean z - the running mean))

    Shapes: `score` [P, 2]; `mask` [P, 2, T] -> [P].

    Reference: Wu et al. 2024, arXiv:2407.08639.
    """

    beta: float = 0.1
    alpha: float = 0.6
    fraction: float = 0.8

    def __post_init__(self) -> None:
        check_settings(type(self).__name__, vars(self))

    def init(self) -> dict[str, float]:
        """Return the starting values of the running mean and standard deviation of z."""
        return {"mean": 0.0, "deviation": 0.0}

    @builtin_kernel
    def __call__(self, score: Array, mask: Array, state: State, key: Array) -> Array:
        """Return each pair's loss, scaled so that the mean over all pairs is the mean over the kept pairs."""
        valid = _complete_pairs(mask)
        gap = jax.lax.stop_gradient(_pair_difference(score))
        running = self.update(score, mask, state)
        log_density = -jnp.square((gap - running["mean"]) / jnp.maximum(running["deviation"], 1e-3)) / 2
        count = jnp.maximum(jnp.floor(self.fraction * valid.sum() * (1 + 1e-6)), 1)
        # Taking the top entries after adding Gumbel noise samples without replacement.
        kept = top_k_mask(log_density + jax.random.gumbel(key, gap.shape), valid, count)
        beta = jnp.maximum(self.beta * (1 + self.alpha * (masked_mean(gap, kept) - running["mean"])), 1e-3)
        return kept * softplus(-beta * _pair_difference(score)) * valid.sum() / count

    @builtin_kernel
    def update(self, score: Array, mask: Array, state: State) -> State:
        """Return the running statistics, moved a tenth of the way to those of this batch.

        Shapes: `score` [P, 2]; `mask` [P, 2, T].
        """
        valid = _complete_pairs(mask)
        gap = jax.lax.stop_gradient(_pair_difference(score))
        batch = {"mean": masked_mean(gap, valid).sum(), "deviation": jnp.sqrt(masked_variance(gap, valid)).sum()}
        return {name: state[name] + 0.1 * valid.any() * (value - state[name]) for name, value in batch.items()}


def _sum_or_mean(per_token: Array, mask: Array, mean: bool) -> Array:
    """Return each response's sum over its tokens [P, G], or its mean if `mean` is true."""
    return per_token.sum(-1) / response_lengths(mask)[..., 0] if mean else per_token.sum(-1)


def _power_transform(x: Array, alpha: float) -> Array:
    """Return (1 - exp(-alpha * x)) / alpha. For `alpha` 0, return x, which is the limit."""

    def transform(power: Array | float) -> Array:
        return -jnp.expm1(jnp.minimum(-power * x, LARGEST_EXPONENT)) / power

    if is_traced(alpha):  # At 0, the first two terms of the series give the value and the derivative in `alpha`.
        return jnp.where(alpha == 0, x - alpha * x**2 / 2, transform(jnp.where(alpha == 0, 1.0, alpha)))
    return transform(alpha) if alpha else x


def _split_pair(score: Array) -> tuple[Array, Array]:
    """Return the chosen and the rejected half [P] of an array [P, 2]."""
    if score.shape[-1:] != (2,):
        raise ValueError(
            f"The group has {score.shape[-1] if score.ndim else 1} response(s), but this loss takes a pair. "
            "Use groups of 2, with the chosen response first."
        )
    return score[..., 0], score[..., 1]


def _pair_difference(score: Array) -> Array:
    """Return the chosen response's value minus the rejected response's, as [P]."""
    return jnp.subtract(*_split_pair(score))


def _smoothed_logistic(z: Array, smoothing: float) -> Array:
    return (1 - smoothing) * softplus(-z) + smoothing * softplus(z)


def _complete_pairs(mask: Array) -> Array:
    """Return a mask [P] of the pairs in which both responses have a token."""
    return mask.any(-1).all(-1)
