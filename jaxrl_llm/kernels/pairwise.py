"""Scores: one number a response, [..., G], which a preference loss then compares. They carry the gradient.

With l the response's log-prob, n its length, and d = l - the reference's.

Losses on a pair's scores [..., 2], chosen first. Each gives one number a pair.

With w and l the two scores, z = w - l, sig the sigmoid, and sp(x) = log(1 + e^x).
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import log_sigmoid, relu, sigmoid, softplus

from jaxrl_llm.kernels.protocol import (
    builtin_kernel,
    check_choice,
    check_positive,
    check_settings,
    per_group,
    per_response,
)
from jaxrl_llm.kernels.statistics import ROUNDING, first_response, largest, lengths, mean, tokens_after, variance

LARGEST_EXPONENT = 80.0  # d is a sum over tokens, so it may be large


def _total(x: Array, mask: Array, mean: bool) -> Array:
    return x.sum(-1) / lengths(mask)[..., 0] if mean else x.sum(-1)


def _power(x: Array, alpha: float) -> Array:
    """(1 - e^(-alpha x)) / alpha, which tends to x."""
    return -jnp.expm1(jnp.minimum(-alpha * x, LARGEST_EXPONENT)) / alpha if alpha else x


@per_response
@builtin_kernel
def implicit_reward(logp: Array, ref_logp: Array, mask: Array, *, beta: float = 1.0, mean: bool = False) -> Array:
    """beta * d, the reward for which the policy is optimal (Rafailov et al. 2023, arXiv:2305.18290); with `mean`, / n.

    >>> implicit_reward([-1, -1], [-2, -3], [1, 1], beta=0.5).item()
    1.5
    """
    check_positive("beta", beta)
    return beta * _total(logp - ref_logp, mask, mean)


@per_response
@builtin_kernel
def f_reward(logp: Array, ref_logp: Array, *, beta: float = 1.0, kind: str = "alpha", alpha: float = 0.5) -> Array:
    """beta * f'(e^d), for a divergence f other than the reverse KL (Wang et al. 2023, arXiv:2309.16240).

    `alpha` runs from the reverse KL, at 0, to the forward, at 1. Constants are chosen so that d = 0 scores 0.
    """
    check_positive("beta", beta)
    check_choice("kind", kind, "alpha", "forward_kl", "jensen_shannon", "reverse_kl")
    d = (logp - ref_logp).sum(-1)
    if kind == "jensen_shannon":
        return beta * (jnp.log(2.0) - jax.nn.softplus(-d))
    return beta * _power(d, {"forward_kl": 1.0, "reverse_kl": 0.0}.get(kind, alpha))


@per_response
@builtin_kernel
def length_reward(logp: Array, ref_logp: Array, mask: Array, *, beta: float = 1.0, alpha: float = 0.05) -> Array:
    """beta * d + alpha * n: the reward for which the policy is optimal if each token costs alpha (arXiv:2403.19159)."""
    return implicit_reward(logp, ref_logp, mask, beta=beta) + alpha * mask.sum(-1)


@per_group
@builtin_kernel
def shared_length_reward(logp: Array, ref_logp: Array, mask: Array, *, beta: float = 1.0, alpha: float = 0.5) -> Array:
    """`implicit_reward`, in which tokens past the shortest response's length count `alpha` times (arXiv:2409.06411)."""
    weights = jnp.where(mask.cumsum(-1) > lengths(mask).min(-2, keepdims=True), alpha, 1.0)
    return implicit_reward(weights * logp, weights * ref_logp, mask, beta=beta)


@per_response
@builtin_kernel
def anchored_reward(logp: Array, ref_logp: Array, mask: Array, *, beta: float = 1.0, weight: float = 50.0) -> Array:
    """`implicit_reward`, less beta * weight * max(0, -d) for the chosen response (arXiv:2402.13228).

    Training starts on that kink, so within rounding of it the penalty has no slope.
    """
    d = implicit_reward(logp, ref_logp, mask)
    fallen = jnp.where(d < -ROUNDING * lengths(mask)[..., 0], -d, jax.lax.stop_gradient(jax.nn.relu(-d)))
    check_positive("beta", beta)
    return beta * (d - weight * first_response(d) * fallen)


@per_response
@builtin_kernel
def divergence_reward(
    logp: Array, ref_logp: Array, divergence: Array, *, beta: float = 1.0, alpha: float = 0.5, detach: bool = True
) -> Array:
    """beta * (d + alpha * K), K being the sum of `divergence` (Zeng et al. 2024, arXiv:2404.11999).

    With `detach` the chosen response's K takes no gradient.
    """
    check_positive("beta", beta)
    drift = divergence.sum(-1)
    drift = jnp.where(first_response(drift), jax.lax.stop_gradient(drift), drift) if detach else drift
    return beta * ((logp - ref_logp).sum(-1) + alpha * drift)


@per_response
@builtin_kernel
def likelihood(logp: Array, mask: Array, *, beta: float = 1.0, mean: bool = False, power: float = 0.0) -> Array:
    """beta * l or, with `mean`, beta * l / n. With `power`, x = l or l / n becomes (1 - e^(-power x)) / power."""
    check_positive("beta", beta)
    return beta * _power(_total(logp, mask, mean), power)


@per_response
@builtin_kernel
def log_odds(logp: Array, mask: Array) -> Array:
    """log(p / (1 - p)) for p = e^(l / n), held just under 1 (Hong et al. 2024, arXiv:2403.07691)."""
    average = jnp.minimum(_total(logp, mask, True), -1e-7)
    return average - jnp.log(-jnp.expm1(average))


@per_response
@builtin_kernel
def last_value(values: Array, mask: Array) -> Array:
    """A reward model's output at the response's last token."""
    return jnp.where(tokens_after(mask) == 0, values, 0.0).sum(-1)


def _both(score: Array) -> tuple[Array, Array]:
    if score.shape[-1:] != (2,):
        raise ValueError(
            f"The group has {score.shape[-1] if score.ndim else 1} response(s), but this loss takes a pair. "
            "Use groups of 2, with the chosen response first."
        )
    return score[..., 0], score[..., 1]


def _gap(score: Array) -> Array:
    return jnp.subtract(*_both(score))


def _smoothed(z: Array, smoothing: float) -> Array:
    return (1 - smoothing) * softplus(-z) + smoothing * softplus(z)


def _whole(mask: Array) -> Array:
    """The pairs that have both their responses."""
    return mask.any(-1).all(-1)


@per_group
@builtin_kernel
def logistic(score: Array, *, margin: float = 0.0, smoothing: float = 0.0, weight: float = 1.0) -> Array:
    """weight * sp(margin - z). `smoothing` is the share of wrong labels.

    >>> round(logistic([0.5, -1.0]).item(), 6)
    0.201413
    """
    return weight * _smoothed(_gap(score) - margin, smoothing)


@per_group
@builtin_kernel
def bradley_terry(score: Array, margins: Array | None = None) -> Array:
    """`logistic` with each pair's own margin (Touvron et al. 2023, arXiv:2307.09288)."""
    return softplus((0.0 if margins is None else margins) - _gap(score))


@per_group
@builtin_kernel
def soft_bradley_terry(score: Array, rewards: Array) -> Array:
    """Cross-entropy of sig(z) against the first reward, the chance that its response is better (arXiv:2309.00267)."""
    return softplus(_gap(score)) - jnp.nan_to_num(rewards[..., 0]) * _gap(score)


@per_group
@builtin_kernel
def signed_bradley_terry(score: Array, rewards: Array) -> Array:
    """sp(-z), plus sp(-score) for each response whose reward is above 0 and sp(score) for others (arXiv:2310.12773)."""
    return softplus(-_gap(score)) + softplus(jnp.where(rewards > 0, -score, score)).sum(-1)


@per_group
@builtin_kernel
def drawn_logistic(score: Array, logp: Array, *, weight: float = 1.0) -> Array:
    """`logistic` L, with the gradient of its mean over pairs that the policy draws (arXiv:2406.15567).

    That adds weight * (L - log 2) times the gradient of both responses' log-probs. The value is L. The paper has no
    log 2, which changes nothing on average if every pair is labelled. Where ties are dropped it stands for their loss:
    without it, the policy would learn to tie.
    """
    loss, drawn = softplus(-_gap(score)), logp.sum((-2, -1))
    return loss + weight * jax.lax.stop_gradient(loss - math.log(2)) * (drawn - jax.lax.stop_gradient(drawn))


@per_group
@builtin_kernel
def hinge(score: Array, *, margin: float = 1.0) -> Array:
    """max(0, margin - z)."""
    return relu(margin - _gap(score))


@per_group
@builtin_kernel
def squared(score: Array, *, margin: float = 1.0) -> Array:
    """(z - margin)^2."""
    return jnp.square(_gap(score) - margin)


@per_group
@builtin_kernel
def exponential(score: Array) -> Array:
    """e^-z (Tang et al. 2024, arXiv:2402.05749)."""
    return jnp.exp(jnp.minimum(-_gap(score), LARGEST_EXPONENT))


@per_group
@builtin_kernel
def truncated_quadratic(score: Array) -> Array:
    """max(0, 1 - z)^2."""
    return jnp.square(hinge(score))


@per_group
@builtin_kernel
def savage(score: Array) -> Array:
    """sig(-z)^2, which is bounded and not convex."""
    return jnp.square(sigmoid(-_gap(score)))


@per_group
@builtin_kernel
def unbiased_logistic(score: Array, *, smoothing: float = 0.1) -> Array:
    """In expectation `logistic` on clean labels, if a share `smoothing` are flipped (arXiv:2403.00409)."""
    z = _gap(score)
    return ((1 - smoothing) * softplus(-z) - smoothing * softplus(z)) / (1 - 2 * smoothing)


@per_group
@builtin_kernel
def noisy_logistic(score: Array, *, smoothing: float = 0.1) -> Array:
    """The likelihood of a label that is flipped with chance `smoothing`, scaled so that its steepest slope is 1."""
    odds, z = smoothing / (1 - smoothing), _gap(score)
    flipped = (math.log(odds) if odds else -math.inf) + log_sigmoid(-z)
    return -(1 + odds**0.5) / (1 - odds**0.5) * jnp.logaddexp(log_sigmoid(z), flipped)


@per_group
@builtin_kernel
def reverse_logistic(score: Array, *, smoothing: float = 1e-3) -> Array:
    """KL(the model's preference || the smoothed label) (Ji et al. 2024, arXiv:2402.00856, eq. 16)."""
    check_positive("smoothing", smoothing)
    z = _gap(score)
    return sigmoid(z) * (log_sigmoid(z) - math.log1p(-smoothing)) + sigmoid(-z) * (
        log_sigmoid(-z) - math.log(smoothing)
    )


@per_group
@builtin_kernel
def blended(score: Array, *, temperature: float = 0.05) -> Array:
    """`logistic` where z is negative and `exponential` where it is positive (Lu et al. 2024, arXiv:2406.08414)."""
    share = sigmoid(_gap(score) / temperature)
    return (1 - share) * logistic(score) + share * exponential(score)


@per_group
@builtin_kernel
def reward_aware(score: Array, rewards: Array, *, scale: float = 1.0) -> Array:
    """KL(sig(scale * the rewards' gap) || sig(z)) (Adler et al. 2024, arXiv:2406.11704)."""
    aim, z = scale * _gap(jnp.nan_to_num(rewards)), _gap(score)
    return sigmoid(aim) * (softplus(-z) - softplus(-aim)) + sigmoid(-aim) * (softplus(z) - softplus(aim))


@per_group
@builtin_kernel
def classified(score: Array, *, weight: float = 1.0) -> Array:
    """sp(-w) + sp(l): each score as a classifier's logit (Jung et al. 2024, arXiv:2404.04656)."""
    chosen, rejected = _both(score)
    return weight * (softplus(-chosen) + softplus(rejected))


@per_group
@builtin_kernel
def noise_contrastive(score: Array) -> Array:
    """sp(-w) + (sp(w) + sp(l)) / 2 (Chen et al. 2024, arXiv:2402.05369)."""
    chosen, rejected = _both(score)
    return softplus(-chosen) + (softplus(chosen) + softplus(rejected)) / 2


@per_group
@builtin_kernel
def opposed(score: Array, *, margin: float = 1.0) -> Array:
    """(w - margin)^2 + (l + margin)^2."""
    chosen, rejected = _both(score)
    return jnp.square(chosen - margin) + jnp.square(rejected + margin)


@per_group
@builtin_kernel
def anchored(score: Array, *, down: bool = False) -> Array:
    """sig(-w) + sig(l) or, with `down`, sig(w) + sig(-z) (D'Oosterlinck et al. 2024, arXiv:2408.06266)."""
    chosen, rejected = _both(score)
    return sigmoid(chosen) + sigmoid(rejected - chosen) if down else sigmoid(-chosen) + sigmoid(rejected)


@builtin_kernel
def quantile_logistic(
    score: Array, ref_logp: Array, mask: Array, *, beta: float = 1.0, smoothing: float = 0.0, by_pair: bool = True
) -> Array:
    """`logistic` between equal ranks of two samples over the batch (Melnyk et al. 2024, arXiv:2406.05882).

    They are the policy's and the reference's log-prob gaps if `by_pair`, and else the chosen and rejected scores.
    `beta` is that of the score.
    """
    theirs = beta * _gap(ref_logp.sum(-1))
    upper, lower = (_gap(score) + theirs, theirs) if by_pair else _both(score)
    order, partners = (jnp.argsort(jnp.where(_whole(mask), x, jnp.inf), stable=True) for x in (upper, lower))
    return _smoothed(upper - lower[partners][jnp.argsort(order)], smoothing)


@per_group
@builtin_kernel
def on_policy_weight(logp: Array, collision: Array, mask: Array) -> Array:
    """For `corrections`: how likely the policy is to write the pair, token for token (arXiv:2406.11827, eq. 2)."""
    aligned = logp - jnp.log(jnp.where(mask, collision, 1.0))
    return jnp.exp(jnp.minimum((aligned / lengths(mask)).sum((-2, -1)), LARGEST_EXPONENT))


@per_group
@builtin_kernel
def score_centring(score: Array, *, weight: float = 0.01) -> Array:
    """For `penalties`: weight * (w + l)^2, which fixes a reward model's zero (Eisenstein et al., arXiv:2312.09244)."""
    return weight * jnp.square(jnp.add(*_both(score)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class DynamicLogistic:
    """`logistic` on a `fraction` of the pairs, at a beta that follows their gaps (Wu et al. 2024, arXiv:2407.08639).

    It takes scores at beta 1. Pairs whose gap is near the running mean are the likeliest to be drawn, and
    beta becomes beta * (1 + alpha * (their mean gap - the running mean)).
    """

    beta: float = 0.1
    alpha: float = 0.6
    fraction: float = 0.8

    def __post_init__(self) -> None:
        check_settings(type(self).__name__, vars(self))

    def init(self) -> dict[str, float]:
        return {"mean": 0.0, "deviation": 0.0}

    @builtin_kernel
    def __call__(self, score: Array, mask: Array, state: dict[str, Array], key: Array) -> Array:
        live, gap, running = _whole(mask), jax.lax.stop_gradient(_gap(score)), self.update(score, mask, state)
        usual = -jnp.square((gap - running["mean"]) / jnp.maximum(running["deviation"], 1e-3)) / 2
        count = jnp.maximum(jnp.floor(self.fraction * live.sum() * (1 + 1e-6)), 1)
        kept = largest(usual + jax.random.gumbel(key, gap.shape), live, count)  # a draw without replacement
        beta = jnp.maximum(self.beta * (1 + self.alpha * (mean(gap, kept) - running["mean"])), 1e-3)
        return kept * softplus(-beta * _gap(score)) * live.sum() / count

    @builtin_kernel
    def update(self, score: Array, mask: Array, state: dict[str, Array]) -> dict[str, Array]:
        live, gap = _whole(mask), jax.lax.stop_gradient(_gap(score))
        seen = {"mean": mean(gap, live).sum(), "deviation": jnp.sqrt(variance(gap, live)).sum()}
        return {name: state[name] + 0.1 * live.any() * (x - state[name]) for name, x in seen.items()}
