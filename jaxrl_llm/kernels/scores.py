"""Scores: one number a response, [..., G], which a preference loss then compares. They carry the gradient.

With l the response's log-prob, n its length, and d = l - the reference's.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.kernels.checks import builtin_kernel, check_choice, check_positive
from jaxrl_llm.kernels.protocol import per_group, per_response
from jaxrl_llm.kernels.statistics import ROUNDING, first_response, lengths, tokens_after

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
