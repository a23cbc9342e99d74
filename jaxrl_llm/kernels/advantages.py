"""From rewards [..., G] to one advantage a response. A NaN reward is missing: it joins no statistic and gets 0.

Advantages that are taken over only some of a group's responses.

Advantages for a policy that plays several parts, each with a baseline of its own. A NaN reward gets 0.

From an advantage, [..., T] or [..., 1], to a new one.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.kernels.protocol import Origin, builtin_kernel, check_settings, per_minibatch
from jaxrl_llm.kernels.shaping import ranks, share_of_group
from jaxrl_llm.kernels.statistics import (
    centred,
    check_group,
    differ,
    divisor,
    gaps,
    mean,
    scored,
    tokens_after,
    variance,
)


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


State = dict[str, Array]
_BY_QUARTILE = (1.0, 1.0, 0.75, 0.5)  # of the responses that the hardest prompts keep


@builtin_kernel
def concise_zscore(rewards: Array, mask: Array, *, fraction: float = 0.5, efficiency: bool = False) -> Array:
    """`zscore` among each group's shortest `fraction`, and 0 for the rest (Shrivastava et al. 2025, arXiv:2508.09726).

    With `efficiency`, they are those with the most reward for a token. At least two are kept, and of equals the first.

    >>> concise_zscore([1, 1, 0, 0], [[1, 1], [1, 0], [1, 0], [1, 1]]).round(2).tolist()  # doctest: +NUMBER
    [0.0, 0.71, -0.71, 0.0]
    """
    return _among_first(rewards, mask, share_of_group(rewards, fraction), efficiency)


@dataclasses.dataclass(frozen=True, kw_only=True)
class AdaptiveConcise:
    """For `advantage`: `concise_zscore` that keeps fewer responses to an easier prompt (arXiv:2508.09726).

    A group's mean reward is placed among the last `window` groups', with ties counting half. In the lower two
    quartiles it keeps `fraction`, in the third 3/4 of that, and in the top half of it: 8, 8, 6 and 4 of 16. Until
    `warmup` groups have been seen, all keep `fraction`.
    """

    fraction: float = 0.5
    efficiency: bool = False
    window: int = 1024
    warmup: int = 16

    def __post_init__(self) -> None:
        check_settings("AdaptiveConcise", vars(self))
        if self.warmup > self.window:
            raise ValueError(f"AdaptiveConcise's warmup is {self.warmup}. It must be at most window, {self.window}.")

    def init(self) -> dict[str, Any]:
        return {"count": 0.0, "means": jnp.zeros(self.window)}

    @builtin_kernel
    def __call__(self, rewards: Array, mask: Array, state: State) -> Array:
        signs = jnp.sign(mean(rewards, scored(rewards), -1) - state["means"])
        halves = jnp.where(self._filled(state), signs + 1, 0).sum(-1, keepdims=True)
        quartile = jnp.minimum(2 * halves // jnp.maximum(state["count"], 1), 3) * (state["count"] >= self.warmup)
        counts = jnp.array([share_of_group(rewards, self.fraction * share) for share in _BY_QUARTILE])
        return _among_first(rewards, mask, counts[quartile.astype(jnp.int32)], self.efficiency)

    @builtin_kernel
    def update(self, rewards: Array, state: State) -> State:
        live = jnp.concatenate([self._filled(state), scored(rewards).any(-1).ravel()])
        means = jnp.concatenate([state["means"], mean(rewards, scored(rewards), -1).ravel()])
        last = jnp.argsort(live, stable=True)[-self.window :]
        return {"count": live[last].sum().astype(jnp.float32), "means": means[last]}

    def _filled(self, state: State) -> Array:
        return jnp.arange(self.window) >= self.window - state["count"]


@builtin_kernel
def split_zscore(rewards: Array, roles: Array | None = None) -> Array:
    """`zscore` among a group's responses of role 0, and apart among the others (Li et al. 2025, arXiv:2506.09340)."""
    if roles is None:
        return zscore(rewards)
    return zscore(jnp.where(roles == 0, rewards, jnp.nan)) + zscore(jnp.where(roles == 0, jnp.nan, rewards))


@builtin_kernel
def zero_if_truncated(advantage: Array, truncated: Array | None = None) -> Array:
    """For `adjustments`: 0 for a response that the limit cut. It stays in its group's baseline and the denominators."""
    return advantage if truncated is None else jnp.where(truncated[..., None], 0.0, advantage)


def _among_first(rewards: Array, mask: Array, count: Array | int, efficiency: bool) -> Array:
    length = mask.sum(-1)
    live, cost = scored(rewards) & (length > 0), -rewards / jnp.maximum(length, 1) if efficiency else length
    return zscore(jnp.where(live & (ranks(cost, live) < count), rewards, jnp.nan))


_SIDES = ("first", "second")


@builtin_kernel
def role_zscore(rewards: Array, roles: Array, *, eps: float = 1e-6) -> Array:
    """TRR++ (Zhao et al. 2025, arXiv:2505.03335): reward standardised among the batch's responses of the same role.

    >>> role_zscore(jnp.array([1.0, 0.0, 2.0, 9.0]), jnp.array([0, 0, 0, 1]), eps=0.0).tolist()
    [0.0, -1.0, 1.0, 0.0]
    """
    live, size = scored(rewards).ravel(), rewards.size
    sets = jnp.unique(roles.ravel(), return_inverse=True, size=size)[1]

    def total(x: Array) -> Array:
        return jax.ops.segment_sum(jnp.where(live, x, 0.0), sets, size)[sets]

    top = jax.ops.segment_max(jnp.where(live, rewards.ravel(), -jnp.inf), sets, size)[sets]
    gap, count = rewards.ravel() - top, total(jnp.ones(size))  # so that equal rewards give exactly 0
    gap = jnp.where(live, gap - total(gap) / jnp.maximum(count, 1), 0.0)
    return (gap / divisor(total(gap**2) / jnp.maximum(count - 1, 1), eps)).reshape(rewards.shape)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RoleBaseline:
    """For `advantage`: SPIRAL's (Liu et al. 2025, arXiv:2506.24119), for roles 0 and 1. Game after game, from b = 0,

    A = R - b[role],   and then   b[role] = decay * b[role] + (1 - decay) * R
    """

    decay: float = 0.95

    def __post_init__(self) -> None:
        if not 0 <= self.decay <= 1:
            raise ValueError(f"RoleBaseline's decay is {self.decay}. It must be from 0 to 1.")

    def init(self) -> dict[str, float]:
        return dict.fromkeys(_SIDES, 0.0)

    @builtin_kernel
    def __call__(self, rewards: Array, roles: Array, state: dict[str, Array]) -> Array:
        return self._played(rewards, roles, state)[1].reshape(rewards.shape)

    @builtin_kernel
    def update(self, rewards: Array, roles: Array, state: dict[str, Array]) -> dict[str, Array]:
        return dict(zip(_SIDES, self._played(rewards, roles, state)[0], strict=True))

    def _played(self, rewards: Array, roles: Array, state: dict[str, Array]) -> tuple[Array, Array]:
        def one(baselines: Array, game: tuple[Array, Array]) -> tuple[Array, Array]:
            reward, role = game
            advantage = jnp.where(scored(reward), reward - baselines[role], 0.0)
            return baselines.at[role].add((1 - self.decay) * advantage), advantage

        return jax.lax.scan(
            one, jnp.array([state[side] for side in _SIDES], jnp.float32), (rewards.ravel(), roles.ravel())
        )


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
