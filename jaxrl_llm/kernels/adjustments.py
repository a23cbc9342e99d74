"""From an advantage, [..., T] or [..., 1], to a new one."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.kernels.checks import builtin_kernel
from jaxrl_llm.kernels.protocol import Origin, per_minibatch
from jaxrl_llm.kernels.statistics import centred, divisor, mean, scored, tokens_after, variance


@builtin_kernel
def whiten(advantage: Array, mask: Array) -> Array:
    """Standardised over all the batch's tokens, so that long responses count more: (A - mean) / sqrt(var + 1e-8)."""
    return centred(advantage, mask) * jax.lax.rsqrt(variance(advantage, mask) + 1e-8)


@builtin_kernel
def batch_zscore(advantage: Array, mask: Array, *, eps: float = 1e-6) -> Array:
    """Standardised over the batch's responses, each counted once. Those with no token to train on are left out."""
    if advantage.shape[-1:] != (1,):
        raise ValueError(
            f"advantage has shape {advantage.shape}, but must be one per response. For tokens, use whiten."
        )
    live = mask.any(-1, keepdims=True)
    return centred(advantage, live) / divisor(variance(advantage, live), eps)


@per_minibatch
@builtin_kernel
def minibatch_zscore(advantage: Array, mask: Array, *, eps: float = 1e-6) -> Array:
    """`batch_zscore` within each minibatch (Mistral AI 2025, arXiv:2506.10910)."""
    return batch_zscore(advantage, mask, eps=eps)


@builtin_kernel
def over_group_std(advantage: Array, rewards: Array, *, eps: float = 1e-6) -> Array:
    """Divided by the standard deviation of the group's rewards."""
    return advantage / divisor(variance(rewards, scored(rewards), -1), eps)[..., None]


@builtin_kernel
def plus_margin(advantage: Array, rewards: Array, baseline: Array, *, low: float = 0.2, high: float = 0.28) -> Array:
    """A + clip(R - baseline, -low, high), which equal rewards do not silence (Xiong et al. 2025, arXiv:2505.14264)."""
    return advantage + jnp.clip(jnp.nan_to_num(rewards - baseline), -low, high)[..., None]


@builtin_kernel
def plus_entropy(advantage: Array, entropy: Array, *, alpha: float = 0.4, kappa: float = 2.0) -> Array:
    """A + min(alpha * H, |A| / kappa) (Cheng et al. 2025, arXiv:2506.14758). With kappa above 1, A keeps its sign."""
    return advantage + jnp.minimum(alpha * jax.lax.stop_gradient(entropy), jnp.abs(advantage) / kappa)


@builtin_kernel
def minus_kl(advantage: Array, old_logp: Array, ref_logp: Array, *, beta: float = 1.0) -> Array:
    """Each token pays for its own log-ratio to the reference, and not for those that follow it."""
    return advantage - beta * (old_logp - ref_logp)


@builtin_kernel
def discounted(advantage: Array, mask: Array, *, gamma: float = 1.0) -> Array:
    """Shrunk by `gamma` for each token that follows."""
    return advantage * gamma ** tokens_after(mask)


@builtin_kernel
def imitating(advantage: Array, origin: Array | None = None, *, weight: float = 1.0) -> Array:
    """A fixed advantage on demonstration tokens, which makes `plain` their negative log-likelihood."""
    return advantage if origin is None else jnp.where(origin == Origin.DEMONSTRATION, weight, advantage)


@builtin_kernel
def token_credited(advantage: Array, values: Array, correct: Array, mask: Array) -> Array:
    """Scaled by how far a token scorer already believes the outcome (Lyu et al. 2025, arXiv:2502.06781).

    With p the sigmoid of the mean of `values` so far, the scale is max(2p - 1, 0) if correct, else max(1 - 2p, 0).
    """
    belief = 2 * jax.nn.sigmoid(jax.lax.stop_gradient(values).cumsum(-1) / jnp.maximum(mask.cumsum(-1), 1)) - 1
    return advantage * jnp.maximum(jnp.where(correct[..., None], belief, -belief), 0.0)


@builtin_kernel
def by_difficulty(advantage: Array, correct: Array, rewards: Array) -> Array:
    """Success weighs more on hard prompts, and failure on easy ones (Zhang and Zuo 2025, arXiv:2504.09696).

    With p the group's pass rate, a positive A is multiplied by w(p) and any other by w(1 - p), where
    w(x) = 0.4 + 1.1 * sig(10 * (0.75 - x)).
    """
    rate = mean(correct, scored(rewards), -1)[..., None]
    return advantage * (0.4 + 1.1 * jax.nn.sigmoid(10 * (0.75 - jnp.where(advantage > 0, rate, 1 - rate))))
