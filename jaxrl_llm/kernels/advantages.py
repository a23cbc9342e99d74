"""Kernels that turn rewards into one advantage per response, and kernels that adjust an advantage.

The first kind goes in `Method.advantage`, and the second in `Method.adjustments`. Both run before a batch's updates. A
NaN reward is a missing reward: it is left out of every statistic, and its response gets an advantage of 0.

In the equations, R is a reward, A an advantage and H the policy's entropy. The package's docstring defines the axes.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.kernels.protocol import (
    InitialState,
    Origin,
    State,
    builtin_kernel,
    check_settings,
    is_traced,
    per_minibatch,
)
from jaxrl_llm.kernels.shaping import count_in_group, ranks
from jaxrl_llm.kernels.statistics import (
    any_differ,
    check_group,
    has_reward,
    masked_centre,
    masked_mean,
    masked_variance,
    pair_gaps,
    safe_std,
    tokens_after,
)

_SHARE_KEPT_BY_QUARTILE = (1.0, 1.0, 0.75, 0.5)  # Relative to the hardest prompts, which come first.
_ROLE_KEYS = ("first", "second")  # The names under which `RoleBaseline` stores the baselines of roles 0 and 1.


# Advantages from the rewards of a whole group.


@builtin_kernel
def centre(rewards: Array) -> Array:
    """Return each reward minus its group's mean. A group of equal rewards gives exactly 0.

        A = R - mean(R)

    Shapes: `rewards` [P, G] -> [P, G].

    Reference: Liu et al. 2025, arXiv:2503.20783.

    >>> centre(jnp.array([1.0, jnp.nan, 0.0])).tolist()
    [0.5, 0.0, -0.5]
    """
    check_group(rewards)
    return masked_centre(rewards, has_reward(rewards), -1)


@builtin_kernel
def loo(rewards: Array) -> Array:
    """Return each reward minus the mean of the group's other rewards, which is the leave-one-out baseline.

        A = (R - mean(R)) * G / (G - 1)

    Shapes: `rewards` [P, G] -> [P, G].

    Reference: Ahmadian et al. 2024, arXiv:2402.14740.

    >>> loo(jnp.array([1.0, 0.0])).tolist()
    [1.0, -1.0]
    """
    deviation = centre(rewards)
    count = has_reward(rewards).sum(-1, keepdims=True)
    return deviation * count / jnp.maximum(count - 1, 1)


@builtin_kernel
def zscore(rewards: Array, *, eps: float = 1e-6, ddof: int = 1) -> Array:
    """Return each reward standardised within its group, which is GRPO's advantage.

        A = (R - mean(R)) / (std(R) + eps)

    Shapes: `rewards` [P, G] -> [P, G].

    Reference: Shao et al. 2024, arXiv:2402.03300, section 4.1.2.

    Args:
        eps: Added to the standard deviation. verl uses 1e-6 and TRL 1e-4.
        ddof: 1 for the sample standard deviation, and 0 for the population's.

    >>> zscore(jnp.array([1.0, 0.0, 0.0, 0.0]), eps=0.0).tolist()
    [1.5, -0.5, -0.5, -0.5]
    """
    return centre(rewards) / safe_std(masked_variance(rewards, has_reward(rewards), -1, ddof), eps)


@builtin_kernel
def mean_scaled(rewards: Array, *, eps: float = 1e-6) -> Array:
    """Return each reward minus its group's mean, divided by that mean, which is MaxRL's advantage.

        A = (R - mean(R)) / (mean(|R|) + eps)

    The paper's rewards are 0 or 1. The absolute value changes nothing for those, and keeps a negative mean from turning
    the advantages round.

    Shapes: `rewards` [P, G] -> [P, G].

    Reference: Tajwar et al. 2026, arXiv:2602.02710.

    >>> mean_scaled(jnp.array([1.0, 0.0, 0.0, 0.0]), eps=0.0).tolist()
    [3.0, -1.0, -1.0, -1.0]
    """
    size = masked_mean(jnp.abs(rewards), has_reward(rewards), -1) + eps
    return centre(rewards) / jnp.where(size > 0, size, 1.0)


@builtin_kernel
def batch_scaled(rewards: Array, *, eps: float = 1e-6) -> Array:
    """Return each reward minus its group's mean, divided by the standard deviation of the whole batch's rewards.

        A = (R - group mean) / (batch std + eps)

    Shapes: `rewards` [P, G] -> [P, G].

    Reference: Liu et al. 2025, arXiv:2508.08221.
    """
    return centre(rewards) / safe_std(masked_variance(rewards, has_reward(rewards)), eps)


@builtin_kernel
def length_baseline(rewards: Array, mask: Array) -> Array:
    """Return each reward minus its group's length-weighted mean reward.

        A = R - sum(length * R) / sum(length)

    Shapes: `rewards` [P, G]; `mask` [P, G, T] -> [P, G].

    Reference: Hao et al. 2025, arXiv:2505.23585.
    """
    deviation = centre(rewards)
    length = mask.sum(-1) * has_reward(rewards)
    baseline = (length * deviation).sum(-1, keepdims=True) / jnp.maximum(length.sum(-1, keepdims=True), 1)
    return jnp.where(has_reward(rewards), deviation - baseline, 0.0)


@builtin_kernel
def minus_baseline(rewards: Array, baseline: Array) -> Array:
    """Return each reward minus the `baseline` that the rollout supplies, such as the reward of a greedy decode.

    Shapes: `rewards`, `baseline` [P, G] -> [P, G].
    """
    return jnp.where(has_reward(rewards - baseline), rewards - baseline, 0.0)


@builtin_kernel
def signed(correct: Array, *, right: float = 1.0, wrong: float = -1.0) -> Array:
    """Return the fixed advantage `right` for correct responses and `wrong` for the others, with no baseline.

    Shapes: `correct` [P, G] -> [P, G].
    """
    return jnp.where(correct, right, wrong).astype(jnp.float32)


@builtin_kernel
def signed_if_mixed(correct: Array, rewards: Array) -> Array:
    """Return +1 for a correct response and -1 for a wrong one, or 0 if the group does not have both outcomes.

    Shapes: `correct`, `rewards` [P, G] -> [P, G].

    Reference: Xiong et al. 2025, arXiv:2504.11343.
    """
    check_group(rewards)
    return jnp.where(any_differ(correct, has_reward(rewards)) & has_reward(rewards), signed(correct), 0.0)


@builtin_kernel
def pass_at_k(rewards: Array, *, k: int = 2) -> Array:
    """Return what each response adds to the best of k rewards, averaged over the group's subsets of size k.

        A_(i) = sum over j < i of C(j - 1, k - 2) * (R_(i) - R_(j)) / C(G, k)

    R_(1) <= ... <= R_(G) are the sorted rewards, and C is the binomial coefficient. For k = 1 the result is `loo` / G.
    A group with fewer than k rewards gets 0.

    Shapes: `rewards` [P, G] -> [P, G].

    Reference: Walder et al. 2025, arXiv:2505.15201.

    >>> pass_at_k(jnp.array([0.0, 0.0, 0.0, 3.0])).tolist()
    [0.0, 0.0, 0.0, 1.5]
    """
    check_group(rewards)
    size = rewards.shape[-1]
    count = has_reward(rewards).sum(-1, keepdims=True)
    if k > size:
        raise ValueError(f"k is {k}, but a group has {size} responses. Lower k, or use larger groups.")
    if k == 1:
        return loo(rewards) / jnp.maximum(count, 1)

    def rank_weights(n: int) -> list[float]:
        """Return the weight of each rank in a group that has `n` rewards."""
        return [math.comb(rank, k - 2) / math.comb(n, k) if rank < n and n >= k else 0.0 for rank in range(size)]

    weights_by_count = [rank_weights(n) for n in range(size + 1)]
    # `sort` puts the missing rewards last, where their weights are 0.
    gains = jnp.nan_to_num(jnp.maximum(rewards[..., None] - jnp.sort(rewards)[..., None, :], 0.0))
    return (jnp.array(weights_by_count)[count] * gains).sum(-1)


@builtin_kernel
def annealed_pass_at_k(rewards: Array, progress: Array, *, k: int = 2, share: float = 0.5) -> Array:
    """Return `pass_at_k` for the first `share` of the run, and the same with k = 1 from then on.

    Shapes: `rewards` [P, G]; `progress` a scalar -> [P, G].

    Reference: Walder et al. 2025, arXiv:2505.15201.
    """
    return jnp.where(progress < share, pass_at_k(rewards, k=k), pass_at_k(rewards, k=1))


@builtin_kernel
def component_zscores(components: Array, component_weights: Array, *, eps: float = 1e-6) -> Array:
    """Standardise each reward function's scores within the group, and return their weighted sum.

        A = sum over k of weight_k * zscore(R_k)

    Shapes: `components` [P, G, K]; `component_weights` [K] -> [P, G].

    Reference: Liu et al. 2026, arXiv:2601.05242.
    """
    return (zscore(components.mT, eps=eps).mT * component_weights).sum(-1)


@builtin_kernel
def beta_normalised(components: Array, component_weights: Array) -> Array:
    """Return the centred rewards, divided by a Beta density that is fitted to the batch's pass rates.

    With m and v the mean and variance of the groups' pass rates p, and n = m (1 - m) / v - 1:

        A = (R - p) / Beta(p; 1 + n m / 3, 1 + n (1 - m) / 3)

    Each reward function is clipped to [0, 1] and fitted separately, and the weighted results are averaged.

    Shapes: `components` [P, G, K]; `component_weights` [K] -> [P, G].

    Reference: Xiao et al. 2025, arXiv:2506.02864.
    """
    return _beta_normalised(components, component_weights)


@builtin_kernel
def win_rates(rewards: Array) -> Array:
    """Return each response's Bradley-Terry win rate against its group, itself included. This is the default `win_rate`.

    win_rate_i = mean over j of sigmoid(R_i - R_j)
    """
    wins = masked_mean(jax.nn.sigmoid(pair_gaps(rewards)), has_reward(rewards)[..., None, :], -1)[..., 0]
    return jnp.where(has_reward(rewards), wins, jnp.nan)


@builtin_kernel
def preferred(win_rate: Array) -> Array:
    """Return the win rate minus one half, which is Nash-MD's advantage.

    Shapes: `win_rate` [P, G] -> [P, G].

    Reference: Munos et al. 2023, arXiv:2312.00886.
    """
    return jnp.nan_to_num(win_rate - 0.5)


# Advantages from the rewards of part of a group.


@builtin_kernel
def concise_zscore(rewards: Array, mask: Array, *, fraction: float = 0.5, efficiency: bool = False) -> Array:
    """Return `zscore` among the shortest `fraction` of each group, and 0 for the other responses.

    With `efficiency`, the kept responses are those with the most reward per token. At least two responses are kept, and
    ties go to the earlier response.

    Shapes: `rewards` [P, G]; `mask` [P, G, T] -> [P, G].

    Reference: Shrivastava et al. 2025, arXiv:2508.09726.

    >>> concise_zscore([1, 1, 0, 0], [[1, 1], [1, 0], [1, 0], [1, 1]]).round(2).tolist()  # doctest: +NUMBER
    [0.0, 0.71, -0.71, 0.0]
    """
    return _zscore_of_most_concise(rewards, mask, count_in_group(rewards, fraction), efficiency)


@dataclasses.dataclass(frozen=True, kw_only=True)
class AdaptiveConcise:
    """A stateful `advantage` like `concise_zscore`, which keeps fewer responses for an easier prompt.

    A group's mean reward is ranked among those of the last `window` groups, with ties counting half. A group in the
    lower two quartiles keeps `fraction` of its responses, one in the third quartile 3/4 of that, and one in the top
    quartile half of it: by default 8, 8, 6 and 4 of 16. Until `warmup` groups have been seen, every group keeps
    `fraction`.

    Shapes: `rewards` [P, G]; `mask` [P, G, T] -> [P, G].

    Reference: arXiv:2508.09726.
    """

    fraction: float = 0.5
    efficiency: bool = False
    window: int = 1024
    warmup: int = 16

    def __post_init__(self) -> None:
        check_settings("AdaptiveConcise", vars(self))
        if self.warmup > self.window:
            raise ValueError(f"AdaptiveConcise's warmup is {self.warmup}. It must be at most window, {self.window}.")

    def init(self) -> InitialState:
        """Return an empty history. The last `count` entries of `means` [window] will hold the groups' mean rewards."""
        return {"count": 0.0, "means": jnp.zeros(self.window)}

    @builtin_kernel
    def __call__(self, rewards: Array, mask: Array, state: State) -> Array:
        """Return the advantages, with each group's difficulty judged against the history in `state`."""
        signs = jnp.sign(masked_mean(rewards, has_reward(rewards), -1) - state["means"])
        twice_rank = jnp.where(self._filled_slots(state), signs + 1, 0).sum(-1, keepdims=True)
        quartile = jnp.minimum(2 * twice_rank // jnp.maximum(state["count"], 1), 3)
        quartile *= state["count"] >= self.warmup  # During the warm-up, every group counts as hardest.
        counts = jnp.array([count_in_group(rewards, self.fraction * share) for share in _SHARE_KEPT_BY_QUARTILE])
        return _zscore_of_most_concise(rewards, mask, counts[quartile.astype(jnp.int32)], self.efficiency)

    @builtin_kernel
    def update(self, rewards: Array, state: State) -> State:
        """Return the history with this batch's groups appended, and the oldest groups dropped.

        Shapes: `rewards` [P, G].
        """
        valid = jnp.concatenate([self._filled_slots(state), has_reward(rewards).any(-1).ravel()])
        means = jnp.concatenate([state["means"], masked_mean(rewards, has_reward(rewards), -1).ravel()])
        newest = jnp.argsort(valid, stable=True)[-self.window :]
        return {"count": valid[newest].sum().astype(jnp.float32), "means": means[newest]}

    def _filled_slots(self, state: State) -> Array:
        return jnp.arange(self.window) >= self.window - state["count"]


@builtin_kernel
def split_zscore(rewards: Array, roles: Array | None = None) -> Array:
    """Return `zscore` computed separately for a group's responses of role 0 and for its other responses.

    RePO uses this to standardise new and replayed responses apart. Without `roles`, it is `zscore`.

    Shapes: `rewards`, `roles` [P, G] -> [P, G].

    Reference: Li et al. 2025, arXiv:2506.09340.
    """
    if roles is None:
        return zscore(rewards)
    return zscore(jnp.where(roles == 0, rewards, jnp.nan)) + zscore(jnp.where(roles == 0, jnp.nan, rewards))


@builtin_kernel
def zero_if_truncated(advantage: Array, truncated: Array | None = None) -> Array:
    """Set the advantage of each truncated response to 0. This kernel goes in `adjustments`.

    The response still counts in its group's baseline and in the loss's denominators.

    Shapes: `advantage` [P, G, T or 1]; `truncated` [P, G] -> [P, G, T or 1].
    """
    return advantage if truncated is None else jnp.where(truncated[..., None], 0.0, advantage)


# Advantages for a policy that plays several roles, with one baseline for each role.


@builtin_kernel
def role_zscore(rewards: Array, roles: Array, *, eps: float = 1e-6) -> Array:
    """Return each reward standardised among the whole batch's responses of the same role, as TRR++ does.

    Shapes: `rewards`, `roles` [P, G] -> [P, G].

    Reference: Zhao et al. 2025, arXiv:2505.03335.

    >>> role_zscore(jnp.array([1.0, 0.0, 2.0, 9.0]), jnp.array([0, 0, 0, 1]), eps=0.0).tolist()
    [0.0, -1.0, 1.0, 0.0]
    """
    valid = has_reward(rewards).ravel()
    size = rewards.size
    role_index = jnp.unique(roles.ravel(), return_inverse=True, size=size)[1]

    def role_sum(values: Array) -> Array:
        return jax.ops.segment_sum(jnp.where(valid, values, 0.0), role_index, size)[role_index]

    # Subtracting the role's highest reward first makes equal rewards give exactly 0.
    highest = jax.ops.segment_max(jnp.where(valid, rewards.ravel(), -jnp.inf), role_index, size)[role_index]
    shifted = rewards.ravel() - highest
    count = role_sum(jnp.ones(size))
    deviation = jnp.where(valid, shifted - role_sum(shifted) / jnp.maximum(count, 1), 0.0)
    role_variance = role_sum(deviation**2) / jnp.maximum(count - 1, 1)
    return (deviation / safe_std(role_variance, eps)).reshape(rewards.shape)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RoleBaseline:
    """SPIRAL's stateful `advantage`, which keeps a running mean reward b for each of the roles 0 and 1.

    Both baselines start at 0. The games are taken in order, and for each game:

        A = R - b[role],   and then   b[role] = decay * b[role] + (1 - decay) * R

    Shapes: `rewards`, `roles` [P, G] -> [P, G].

    Reference: Liu et al. 2025, arXiv:2506.24119.
    """

    decay: float = 0.95

    def __post_init__(self) -> None:
        if not is_traced(self.decay) and not 0 <= self.decay <= 1:
            raise ValueError(f"RoleBaseline's decay is {self.decay}. It must be from 0 to 1.")

    def init(self) -> dict[str, float]:
        """Return a baseline of 0 for each role."""
        return dict.fromkeys(_ROLE_KEYS, 0.0)

    @builtin_kernel
    def __call__(self, rewards: Array, roles: Array, state: State) -> Array:
        """Return the advantages against the running baselines."""
        return self._scan_games(rewards, roles, state)[1].reshape(rewards.shape)

    @builtin_kernel
    def update(self, rewards: Array, roles: Array, state: State) -> State:
        """Return the baselines after this batch's games.

        Shapes: `rewards`, `roles` [P, G].
        """
        return dict(zip(_ROLE_KEYS, self._scan_games(rewards, roles, state)[0], strict=True))

    def _scan_games(self, rewards: Array, roles: Array, state: State) -> tuple[Array, Array]:
        """Return the final baselines [2], and each game's advantage [P * G]."""

        def play(baselines: Array, game: tuple[Array, Array]) -> tuple[Array, Array]:
            reward, role = game
            advantage = jnp.where(has_reward(reward), reward - baselines[role], 0.0)
            return baselines.at[role].add((1 - self.decay) * advantage), advantage

        baselines = jnp.array([state[key] for key in _ROLE_KEYS], jnp.float32)
        return jax.lax.scan(play, baselines, (rewards.ravel(), roles.ravel()))


# Adjustments, which each take an advantage and return a new one.


@builtin_kernel
def whiten(advantage: Array, mask: Array) -> Array:
    """Standardise the advantages over all the batch's tokens, so that long responses count more.

        A' = (A - mean(A)) / sqrt(var(A) + 1e-8)

    Shapes: `advantage` [P, G, T or 1]; `mask` [P, G, T] -> [P, G, T].
    """
    return masked_centre(advantage, mask) * jax.lax.rsqrt(masked_variance(advantage, mask) + 1e-8)


@builtin_kernel
def batch_zscore(advantage: Array, mask: Array, *, eps: float = 1e-6) -> Array:
    """Standardise the advantages over the batch's responses, counting each response once.

    A response with no token to train on is left out.

    Shapes: `advantage` [P, G, 1]; `mask` [P, G, T] -> [P, G, 1].
    """
    if advantage.shape[-1:] != (1,):
        raise ValueError(
            f"advantage has shape {advantage.shape}, but must be one per response. For tokens, use whiten."
        )
    valid = mask.any(-1, keepdims=True)
    return masked_centre(advantage, valid) / safe_std(masked_variance(advantage, valid), eps)


@per_minibatch
@builtin_kernel
def minibatch_zscore(advantage: Array, mask: Array, *, eps: float = 1e-6) -> Array:
    """Apply `batch_zscore` within each minibatch, and not over the whole batch.

    Shapes: `advantage` [P, G, 1]; `mask` [P, G, T] -> [P, G, 1].

    Reference: Mistral AI 2025, arXiv:2506.10910.
    """
    return batch_zscore(advantage, mask, eps=eps)


@builtin_kernel
def over_group_std(advantage: Array, rewards: Array, *, eps: float = 1e-6) -> Array:
    """Divide the advantages by the standard deviation of their group's rewards.

    Shapes: `advantage` [P, G, T or 1]; `rewards` [P, G] -> [P, G, T or 1].
    """
    return advantage / safe_std(masked_variance(rewards, has_reward(rewards), -1), eps)[..., None]


@builtin_kernel
def plus_margin(advantage: Array, rewards: Array, baseline: Array, *, low: float = 0.2, high: float = 0.28) -> Array:
    """Add each response's clipped margin over `baseline`, so that a group of equal rewards can still give a gradient.

        A' = A + clip(R - baseline, -low, high)

    Shapes: `advantage` [P, G, T or 1]; `rewards`, `baseline` [P, G] -> [P, G, T or 1].

    Reference: Xiong et al. 2025, arXiv:2505.14264.
    """
    return advantage + jnp.clip(jnp.nan_to_num(rewards - baseline), -low, high)[..., None]


@builtin_kernel
def plus_entropy(advantage: Array, entropy: Array, *, alpha: float = 0.4, kappa: float = 2.0) -> Array:
    """Add a bounded entropy bonus to each token's advantage. With `kappa` above 1, the advantage keeps its sign.

        A' = A + min(alpha * H, |A| / kappa)

    Shapes: `advantage` [P, G, T or 1]; `entropy` [P, G, T] -> [P, G, T].

    Reference: Cheng et al. 2025, arXiv:2506.14758.
    """
    return advantage + jnp.minimum(alpha * jax.lax.stop_gradient(entropy), jnp.abs(advantage) / kappa)


@builtin_kernel
def minus_kl(advantage: Array, old_logp: Array, ref_logp: Array, *, beta: float = 1.0) -> Array:
    """Subtract each token's own log-ratio to the reference. Unlike with `kl_cost`, later tokens are not counted.

        A' = A - beta * (log pi_old - log pi_ref)

    Shapes: `advantage` [P, G, T or 1]; `old_logp`, `ref_logp` [P, G, T] -> [P, G, T].
    """
    return advantage - beta * (old_logp - ref_logp)


@builtin_kernel
def discounted(advantage: Array, mask: Array, *, gamma: float = 1.0) -> Array:
    """Multiply each token's advantage by `gamma` once for each token that follows it.

    Shapes: `advantage` [P, G, T or 1]; `mask` [P, G, T] -> [P, G, T].
    """
    return advantage * gamma ** tokens_after(mask)


@builtin_kernel
def imitating(advantage: Array, origin: Array | None = None, *, weight: float = 1.0) -> Array:
    """Set the advantage of demonstration tokens to `weight`, so that `plain` gives their negative log-likelihood.

    Shapes: `advantage` [P, G, T or 1]; `origin` [P, G, T] -> [P, G, T].
    """
    return advantage if origin is None else jnp.where(origin == Origin.DEMONSTRATION, weight, advantage)


@builtin_kernel
def token_credited(advantage: Array, values: Array, correct: Array, mask: Array) -> Array:
    """Scale each token's advantage by how strongly a token-level reward model already predicts the outcome.

    With p the sigmoid of the mean of `values` up to the token:

        A' = A * max(2p - 1, 0) if the response is correct, and A * max(1 - 2p, 0) otherwise

    Shapes: `advantage` [P, G, T or 1]; `values`, `mask` [P, G, T]; `correct` [P, G] -> [P, G, T].

    Reference: Lyu et al. 2025, arXiv:2502.06781.
    """
    belief = 2 * jax.nn.sigmoid(jax.lax.stop_gradient(values).cumsum(-1) / jnp.maximum(mask.cumsum(-1), 1)) - 1
    return advantage * jnp.maximum(jnp.where(correct[..., None], belief, -belief), 0.0)


@builtin_kernel
def by_difficulty(advantage: Array, correct: Array, rewards: Array) -> Array:
    """Reweight the advantages so that success counts more on hard prompts, and failure counts more on easy prompts.

    With p the group's pass rate and w(x) = 0.4 + 1.1 * sigmoid(10 * (0.75 - x)):

        A' = A * w(p) if A > 0, and A * w(1 - p) otherwise

    Shapes: `advantage` [P, G, T or 1]; `correct`, `rewards` [P, G] -> [P, G, T or 1].

    Reference: Zhang and Zuo 2025, arXiv:2504.09696.
    """
    pass_rate = masked_mean(correct, has_reward(rewards), -1)[..., None]
    outcome_rate = jnp.where(advantage > 0, pass_rate, 1 - pass_rate)
    return advantage * (0.4 + 1.1 * jax.nn.sigmoid(10 * (0.75 - outcome_rate)))


@jax.jit  # The density is dozens of operations, and an eager call would compile each of them separately.
def _beta_normalised(components: Array, component_weights: Array) -> Array:
    def normalise(rewards: Array) -> Array:
        valid = has_reward(rewards).any(-1, keepdims=True)
        pass_rates = masked_mean(rewards, has_reward(rewards), -1)
        rate_mean = masked_mean(pass_rates, valid)
        rate_variance = masked_variance(pass_rates, valid)
        # With a smaller variance, the density is too narrow to evaluate in float32.
        concentration = jnp.where(rate_variance > 1e-8, rate_mean * (1 - rate_mean) / rate_variance - 1, 0.0)
        failure_mean = 1 - rate_mean
        alpha = jnp.maximum(1 + concentration * rate_mean / 3, 1.0)
        beta = jnp.maximum(1 + concentration * failure_mean / 3, 1.0)
        log_density = jax.scipy.stats.beta.logpdf(jnp.clip(pass_rates, 1e-6, 1 - 1e-6), alpha, beta)
        return centre(rewards) * jnp.minimum(jnp.exp(-log_density), 1e6)

    return (jax.vmap(normalise, -1, -1)(jnp.clip(components, 0, 1)) * component_weights).mean(-1)


def _zscore_of_most_concise(rewards: Array, mask: Array, count: Array | int, efficiency: bool) -> Array:
    """Return `zscore` among the `count` shortest responses of each group, or those with the most reward per token."""
    length = mask.sum(-1)
    valid = has_reward(rewards) & (length > 0)
    sort_key = -rewards / jnp.maximum(length, 1) if efficiency else length
    return zscore(jnp.where(valid & (ranks(sort_key, valid) < count), rewards, jnp.nan))
