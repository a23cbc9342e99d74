"""Per-token regularisers, each times its own weight. With u = log pi - log pi_ref."""

import jax.numpy as jnp
from jax import Array

from jaxrl_llm.kernels.checks import builtin_kernel
from jaxrl_llm.kernels.protocol import per_response
from jaxrl_llm.kernels.statistics import bounded, magnitude
from jaxrl_llm.kernels.weights import token_mean


@per_response
@builtin_kernel
def k1(logp: Array, ref_logp: Array, *, beta: float = 1.0) -> Array:
    """beta * u. Unbiased, but its expected gradient is zero: measure with it, or use `kl_cost` on the reward."""
    return beta * (logp - ref_logp)


@per_response
@builtin_kernel
def k2(logp: Array, ref_logp: Array, *, beta: float = 1.0) -> Array:
    """beta * u^2 / 2. Biased in value; its expected gradient is that of KL(policy || reference)."""
    return beta * jnp.square(logp - ref_logp) / 2


@per_response
@builtin_kernel
def k3(logp: Array, ref_logp: Array, *, beta: float = 1.0) -> Array:
    """beta * (exp(-u) - 1 + u), GRPO's penalty (Shao et al. 2024, arXiv:2402.03300, eq. 4).

    Unbiased and never negative. Its expected gradient is that of KL(reference || policy).
    """
    gap = bounded(logp - ref_logp)
    return beta * (jnp.expm1(-gap) + gap)


@per_response
@builtin_kernel
def weighted_k3(logp: Array, old_logp: Array, ref_logp: Array, *, beta: float = 1.0) -> Array:
    """`k3` times the token's ratio, whose expected gradient is that of KL(policy || reference) (arXiv:2512.02556)."""
    return jnp.exp(bounded(logp - old_logp)) * k3(logp, ref_logp, beta=beta)


@per_response
@builtin_kernel
def absolute_kl(logp: Array, ref_logp: Array, *, beta: float = 1.0) -> Array:
    """beta * |u|, which pushes no token while the policy is the reference."""
    return beta * magnitude(logp - ref_logp)


@builtin_kernel
def kl_cost(old_logp: Array, ref_logp: Array, *, beta: float = 1.0) -> Array:
    """`k1` of the policy that sampled, to be taken from the reward (Ouyang et al. 2022, arXiv:2203.02155)."""
    return beta * (old_logp - ref_logp)


@per_response
@builtin_kernel
def squared_drift(log_ratio: Array, *, weight: float = 0.1) -> Array:
    """weight * log_ratio^2 / 2, which pulls toward the policy that sampled."""
    return weight * jnp.square(log_ratio) / 2


@per_response
@builtin_kernel
def entropy_bonus(entropy: Array, *, weight: float = 0.001) -> Array:
    """-weight * H."""
    return -weight * entropy


@per_response
@builtin_kernel
def mean_k3(logp: Array, ref_logp: Array, mask: Array, *, beta: float = 1.0) -> Array:
    """For `terms`: `k3` as a mean over tokens, whatever the method's weights."""
    return token_mean(mask) * k3(logp, ref_logp, beta=beta)


@per_response
@builtin_kernel
def correct_nll(logp: Array, correct: Array, mask: Array, *, weight: float = 0.1) -> Array:
    """For `terms`: the mean of -log pi over the tokens of correct responses (Yue et al. 2025, arXiv:2504.05118)."""
    return -weight * token_mean(mask & correct[..., None]) * logp
