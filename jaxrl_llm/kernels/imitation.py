"""Losses on each token of a given response, and the divergences that distillation minimises.

Kernels for groups that hold a demonstration, or the start of one, beside the policy's own responses.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.kernels.advantages import centre
from jaxrl_llm.kernels.protocol import (
    Origin,
    builtin_kernel,
    check_choice,
    check_positive,
    check_settings,
    per_response,
    scales_with_advantage,
)
from jaxrl_llm.kernels.reductions import constant, response_mean, response_sum, token_mean, top_entropy_mean
from jaxrl_llm.kernels.statistics import ROUNDING, bounded, first_response, mean, scored
from jaxrl_llm.kernels.surrogates import clipped, plain, unclipped
from jaxrl_llm.parts import traits

_REDUCTIONS = {"token_mean": token_mean, "response_mean": response_mean, "response_sum": response_sum}


@per_response
@builtin_kernel
def nll(logp: Array, *, weight: float = 1.0) -> Array:
    """-weight * log pi."""
    return -weight * logp


@per_response
@builtin_kernel
def chosen_nll(logp: Array, mask: Array, *, weight: float = 1.0, reduction: str = "token_mean") -> Array:
    """For `terms`: `nll` of each group's first response, by `token_mean`, `response_mean` or `response_sum`."""
    check_choice("reduction", reduction, *_REDUCTIONS)
    return -weight * _REDUCTIONS[reduction](mask & first_response(mask[..., 0])[..., None]) * logp


@per_response
@builtin_kernel
def step_logistic(values: Array, token_rewards: Array) -> Array:
    """Cross-entropy of sig(value) against the token's label, from 0 to 1 (Lightman et al. 2023, arXiv:2305.20050)."""
    return jax.nn.softplus(values) - token_rewards * values


@traits(needs_teacher=True)
@per_response
@builtin_kernel
def token_divergence(divergence: Array) -> Array:
    """The divergence from the reference, as it is."""
    return divergence


def jensen_shannon(logits: Array, ref_logits: Array, *, mix: float = 0.5) -> Array:
    """From logits [..., V] to `divergence` [...] (Agarwal et al. 2023, arXiv:2306.13649).

        mix * KL(reference || m) + (1 - mix) * KL(policy || m),   m = mix * reference + (1 - mix) * policy

    That vanishes at both ends, so 0 stands for KL(reference || policy), and 1 for KL(policy || reference).

    >>> round(jensen_shannon(jnp.log(jnp.array([0.9, 0.1])), jnp.zeros(2), mix=0).item(), 5)
    0.51083
    """
    check_settings("jensen_shannon", {"mix": mix})
    ours = jax.nn.log_softmax(jnp.asarray(logits, jnp.float32))
    theirs = jax.lax.stop_gradient(jax.nn.log_softmax(jnp.asarray(ref_logits, jnp.float32)))
    ours, theirs = jnp.maximum(ours, -1e30), jnp.maximum(theirs, -1e30)  # a logit of -inf adds 0, not NaN

    def kl(first: Array, second: Array) -> Array:
        return (jnp.exp(first) * (first - second)).sum(-1)

    if mix in (0, 1):
        return kl(ours, theirs) if mix else kl(theirs, ours)
    middle = jnp.logaddexp(math.log(mix) + theirs, math.log1p(-mix) + ours)
    return mix * kl(theirs, middle) + (1 - mix) * kl(ours, middle)


def _shown(origin: Array) -> Array:
    return origin == Origin.DEMONSTRATION


@builtin_kernel
def imitate_if_failing(correct: Array, rewards: Array, origin: Array, *, gate: float = 0.0) -> Array:
    """Keep only the demonstration if the samples' pass rate is `gate` or less, and else only the samples.

    A group with no demonstration keeps its samples (Lv et al. 2025, arXiv:2509.04419).
    """
    if not 0 <= gate <= 1:
        raise ValueError(f"gate is {gate}. It is a pass rate, so it must be from 0 to 1.")
    shown = _shown(origin).any(-1)
    failing = mean(correct, scored(rewards) & ~shown, -1) <= gate + ROUNDING
    return shown == (failing & shown.any(-1, keepdims=True))


@builtin_kernel
def sampled_centre(rewards: Array, origin: Array) -> Array:
    """`centre` among the responses that have no demonstration token. The others get 0."""
    return centre(jnp.where(_shown(origin).any(-1), jnp.nan, rewards))


@builtin_kernel
def uncertain_prefix(advantage: Array, entropy: Array, origin: Array, mask: Array, *, fraction: float = 0.2) -> Array:
    """Of the batch's demonstration tokens, only the `fraction` with most entropy keep their advantage.

    Sampled tokens all do (Huang et al. 2025, arXiv:2507.01679).
    """
    uncertain = top_entropy_mean(mask & _shown(origin), entropy, fraction=fraction) > 0
    return jnp.where(uncertain | ~_shown(origin), advantage, 0.0)


@traits(multi_update_settings=("clip",))
@per_response
@scales_with_advantage
@builtin_kernel
def policy_shaped(
    logp: Array, log_ratio: Array, advantage: Array, origin: Array, *, gamma: float = 0.1, clip: float | None = None
) -> Array:
    """-A * q / (q + gamma) for a demonstration token of probability q (Yan et al. 2025, arXiv:2504.14945).

    It pushes hardest, by A / 4, at q = gamma. Sampled tokens get `unclipped`, or with `clip`, `clipped`.

    >>> round(policy_shaped(jnp.log(0.1), 0.0, 1.0, Origin.DEMONSTRATION).item(), 4)
    -0.5
    """
    check_positive("gamma", gamma)
    own = unclipped(log_ratio, advantage) if clip is None else clipped(log_ratio, advantage, low=clip, high=clip)
    return jnp.where(_shown(origin), -advantage * jax.nn.sigmoid(logp - jnp.log(gamma)), own)


@per_response
@builtin_kernel
def entropy_balanced(
    logp: Array,
    advantage: Array,
    entropy: Array,
    correct: Array,
    origin: Array,
    mask: Array,
    *,
    nll_weight: float = 0.5,
    good_weight: float = 0.1,
) -> Array:
    """Imitate less, and reinforce more, where the policy is unsure (Fu et al. 2025, arXiv:2506.19767, eq. 8 to 13).

    With h the mean entropy of the response's tokens, held constant:

        demonstration     -nll_weight * exp(-h) * log pi - A * pi
        correct sample    -good_weight * exp(h) * log pi
        wrong sample      log pi
    """
    h = jax.lax.stop_gradient(mean(entropy, mask, -1))
    imitated = plain(logp, nll_weight * jnp.exp(-h)) - advantage * jnp.exp(bounded(logp))
    own = plain(logp, jnp.where(correct[..., None], good_weight * jnp.exp(h), -1.0))
    return jnp.where(_shown(origin), imitated, own)


@per_response
@builtin_kernel
def origin_means(mask: Array, origin: Array) -> Array:
    """A `token_mean` over demonstration tokens, plus another over sampled ones."""
    return token_mean(mask & _shown(origin)) + token_mean(mask & ~_shown(origin))


@per_response
@builtin_kernel
def sampled_constant(mask: Array, origin: Array, max_length: Array) -> Array:
    """`constant` over sampled tokens. Demonstrations have no weight, and are not in the denominator."""
    return constant(mask & ~_shown(origin), max_length)


@per_response
@builtin_kernel
def demonstration_nll(logp: Array, origin: Array, mask: Array, *, weight: float = 1.0) -> Array:
    """For `terms`: the mean of -log pi over demonstration tokens."""
    return -weight * token_mean(mask & _shown(origin)) * logp
