"""From rewards [..., G] to one advantage a response. A NaN reward is missing: it joins no statistic and gets 0."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.kernels.checks import builtin_kernel
from jaxrl_llm.kernels.statistics import centred, check_group, differ, divisor, gaps, mean, scored, variance


@builtin_kernel
def centre(rewards: Array) -> Array:
    """Reward minus the group's mean (Liu et al. 2025, arXiv:2503.20783). Equal rewards give exactly 0.

    >>> centre(jnp.array([1.0, jnp.nan, 0.0])).tolist()
    [0.5, 0.0, -0.5]
    """
    check_group(rewards)
    return centred(rewards, scored(rewards), -1)


@builtin_kernel
def loo(rewards: Array) -> Array:
    """Reward minus the mean of the group's other rewards (Ahmadian et al. 2024, arXiv:2402.14740).

    >>> loo(jnp.array([1.0, 0.0])).tolist()
    [1.0, -1.0]
    """
    gap, count = centre(rewards), scored(rewards).sum(-1, keepdims=True)
    return gap * count / jnp.maximum(count - 1, 1)


@builtin_kernel
def zscore(rewards: Array, *, eps: float = 1e-6, ddof: int = 1) -> Array:
    """Reward standardised within its group (Shao et al. 2024, arXiv:2402.03300, section 4.1.2).

        A = (R - mean) / (std + eps)

    Args:
        rewards: [..., G], G >= 2.
        eps: Added to the standard deviation. verl uses 1e-6 and TRL 1e-4.
        ddof: 1 for the sample standard deviation, 0 for the population's.

    >>> zscore(jnp.array([1.0, 0.0, 0.0, 0.0]), eps=0.0).tolist()
    [1.5, -0.5, -0.5, -0.5]
    """
    return centre(rewards) / divisor(variance(rewards, scored(rewards), -1, ddof), eps)


@builtin_kernel
def batch_scaled(rewards: Array, *, eps: float = 1e-6) -> Array:
    """`centre`, over the standard deviation of the whole batch's rewards (Liu et al. 2025, arXiv:2508.08221)."""
    return centre(rewards) / divisor(variance(rewards, scored(rewards)), eps)


@builtin_kernel
def length_baseline(rewards: Array, mask: Array) -> Array:
    """Reward minus the group's mean weighted by length (Hao et al. 2025, arXiv:2505.23585)."""
    gap, length = centre(rewards), mask.sum(-1) * scored(rewards)
    baseline = (length * gap).sum(-1, keepdims=True) / jnp.maximum(length.sum(-1, keepdims=True), 1)
    return jnp.where(scored(rewards), gap - baseline, 0.0)


@builtin_kernel
def minus_baseline(rewards: Array, baseline: Array) -> Array:
    """Reward minus the rollout's `baseline`, such as the reward of a greedy decode."""
    return jnp.where(scored(rewards - baseline), rewards - baseline, 0.0)


@builtin_kernel
def signed(correct: Array, *, right: float = 1.0, wrong: float = -1.0) -> Array:
    """One fixed advantage for correct responses and another for the rest, with no baseline."""
    return jnp.where(correct, right, wrong).astype(jnp.float32)


@builtin_kernel
def signed_if_mixed(correct: Array, rewards: Array) -> Array:
    """+1 or -1 in a group that has both outcomes, and 0 in any other (Xiong et al. 2025, arXiv:2504.11343)."""
    check_group(rewards)
    return jnp.where(differ(correct, scored(rewards)) & scored(rewards), signed(correct), 0.0)


@builtin_kernel
def pass_at_k(rewards: Array, *, k: int = 2) -> Array:
    """What a response adds to the best of k, averaged over the group's subsets (Walder et al. 2025, arXiv:2505.15201).

        A_(i) = sum over j < i of C(j - 1, k - 2) * (R_(i) - R_(j)) / C(G, k),   ranks from 1, rewards ascending

    For k = 1 it is `loo` / G. A group with fewer than k rewards gets 0.

    >>> pass_at_k(jnp.array([0.0, 0.0, 0.0, 3.0])).tolist()
    [0.0, 0.0, 0.0, 1.5]
    """
    check_group(rewards)
    size, count = rewards.shape[-1], scored(rewards).sum(-1, keepdims=True)
    if k > size:
        raise ValueError(f"k is {k}, but a group has {size} responses. Lower k, or use larger groups.")
    if k == 1:
        return loo(rewards) / jnp.maximum(count, 1)
    shares = [
        [math.comb(j, k - 2) / math.comb(n, k) if j < n >= k else 0.0 for j in range(size)] for n in range(size + 1)
    ]
    gains = jnp.nan_to_num(jnp.maximum(rewards[..., None] - jnp.sort(rewards)[..., None, :], 0.0))  # NaN sorts last
    return (jnp.array(shares)[count] * gains).sum(-1)


@builtin_kernel
def component_zscores(components: Array, component_weights: Array, *, eps: float = 1e-6) -> Array:
    """The weighted sum of each reward function's own `zscore` (Liu et al. 2026, arXiv:2601.05242)."""
    return (zscore(components.mT, eps=eps).mT * component_weights).sum(-1)


@builtin_kernel
def beta_normalised(components: Array, component_weights: Array) -> Array:
    """`centre`, over a Beta density fitted to the batch's pass rates (Xiao et al. 2025, arXiv:2506.02864).

    With m and v the mean and variance of the groups' rates p, and n = m (1 - m) / v - 1:

        A = (R - p) / Beta(p; 1 + n m / 3, 1 + n (1 - m) / 3)

    Each reward function is clipped to [0, 1] and fitted apart, and the results are averaged.

    Args:
        components: [P, G, K].
        component_weights: [K].
    """
    return _beta_normalised(components, component_weights)


@jax.jit  # the density alone is dozens of operations, which outside jit would each be compiled
def _beta_normalised(components: Array, component_weights: Array) -> Array:
    def one(rewards: Array) -> Array:
        live, rates = scored(rewards).any(-1, keepdims=True), mean(rewards, scored(rewards), -1)
        m, v = mean(rates, live), variance(rates, live)
        n = jnp.where(v > 1e-8, m * (1 - m) / v - 1, 0.0)  # float32 cannot evaluate a narrower density
        a, b = (jnp.maximum(1 + n * share / 3, 1.0) for share in (m, 1 - m))
        density = jax.scipy.stats.beta.logpdf(jnp.clip(rates, 1e-6, 1 - 1e-6), a, b)
        return centre(rewards) * jnp.minimum(jnp.exp(-density), 1e6)

    return (jax.vmap(one, -1, -1)(jnp.clip(components, 0, 1)) * component_weights).mean(-1)


@builtin_kernel
def win_rates(rewards: Array) -> Array:
    """The mean of sig(a response's reward - each reward of its group), its own included: the default `win_rate`."""
    wins = mean(jax.nn.sigmoid(gaps(rewards)), scored(rewards)[..., None, :], -1)[..., 0]
    return jnp.where(scored(rewards), wins, jnp.nan)


@builtin_kernel
def preferred(win_rate: Array) -> Array:
    """The win rate less one half (Munos et al. 2023, arXiv:2312.00886)."""
    return jnp.nan_to_num(win_rate - 0.5)
