"""Per-token estimates of KL(policy || reference), each times its weight `beta`. With u = log pi - log pi_ref."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl_llm.kernels.protocol import as_float, bounded, per_response


@per_response
def k1(logp: ArrayLike, ref_logp: ArrayLike, *, beta: float = 1.0) -> Array:
    """beta * u. Unbiased, but its expected gradient is zero: measure with it, or use `kl_cost` on the reward."""
    return beta * (as_float(logp) - jax.lax.stop_gradient(as_float(ref_logp)))


@per_response
def k2(logp: ArrayLike, ref_logp: ArrayLike, *, beta: float = 1.0) -> Array:
    """beta * u^2 / 2. Biased in value; its expected gradient is that of KL(policy || reference)."""
    return beta * jnp.square(k1(logp, ref_logp)) / 2


@per_response
def k3(logp: ArrayLike, ref_logp: ArrayLike, *, beta: float = 1.0) -> Array:
    """beta * (exp(-u) - 1 + u), GRPO's penalty (Shao et al. 2024, arXiv:2402.03300, eq. 4).

    Unbiased and never negative. Its expected gradient is that of KL(reference || policy).
    """
    gap = bounded(k1(logp, ref_logp))
    return beta * (jnp.expm1(-gap) + gap)


def kl_cost(old_logp: ArrayLike, ref_logp: ArrayLike, *, beta: float = 1.0) -> Array:
    """`k1` of the policy that sampled, to be taken from the reward (Ouyang et al. 2022, arXiv:2203.02155)."""
    return k1(old_logp, ref_logp, beta=beta)
