"""Losses on each token of a given response, and the divergences that distillation minimises."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.kernels.checks import builtin_kernel, check_choice, check_settings
from jaxrl_llm.kernels.protocol import per_response
from jaxrl_llm.kernels.statistics import first_response
from jaxrl_llm.kernels.weights import response_mean, response_sum, token_mean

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
