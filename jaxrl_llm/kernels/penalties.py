"""Per-token regularisers, each times its own weight. With u = log pi - log pi_ref.

Signals that need no label: how sure the policy is of its tokens, and how far its responses agree.

Kernels that remember. `init` gives named numbers, which a call reads as `state` and `update` renews each step.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.kernels.protocol import builtin_kernel, check_settings, per_response
from jaxrl_llm.kernels.reductions import token_mean
from jaxrl_llm.kernels.statistics import (
    ROUNDING,
    bounded,
    check_group,
    divisor,
    lengths,
    magnitude,
    mean,
    same_cluster,
    scored,
    variance,
)
from jaxrl_llm.parts import traits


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


@traits(multi_update_settings=("weight",))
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


@builtin_kernel
def uncertainty_cost(mean_logit: Array, mask: Array) -> Array:
    """For `costs`: it pays a response its mean KL(uniform || policy) (Zhao et al. 2025, arXiv:2505.19590).

    Like the authors' code it leaves out the constant, -log(vocabulary size), which a baseline removes.
    """
    return jax.lax.stop_gradient(mean_logit) / lengths(mask)


@builtin_kernel
def surprisal_cost(sampler_logp: Array) -> Array:
    """For `costs`: -log pi, which sums to an estimate of the entropy of whole responses (arXiv:2505.15134)."""
    return -sampler_logp


@per_response
@builtin_kernel
def token_entropy(entropy: Array) -> Array:
    """The entropy as it is: a loss that sharpens the policy or, in `costs`, a reward for having been sharp."""
    return entropy


@builtin_kernel
def undecided_groups(rewards: Array, *, low: float = 0.0, high: float | None = None) -> Array:
    """For `select`: groups whose clusters' entropy is strictly between two bounds, the upper by default log G.

    The rewards are each response's cluster's share of its group (Zhang et al. 2025, arXiv:2504.05812). One with less
    than 1 / G has no answer, and is a cluster by itself.
    """
    size = rewards.shape[-1]
    if size < (3 if high is None else 2) or low >= (math.log(size) if high is None else high):
        raise ValueError(f"No group of {size} has an entropy between low, {low}, and high. Widen them, or the groups.")
    spread = -jnp.log(jnp.where(scored(rewards), jnp.maximum(rewards, 1 / size), 1 / size)).mean(-1, keepdims=True)
    inside = (spread > low + ROUNDING) & (spread < (math.log(size) if high is None else high) - ROUNDING)
    return jnp.broadcast_to(inside, rewards.shape)


@builtin_kernel
def less_when_unsure(
    advantage: Array, clusters: Array, sampler_logp: Array, mask: Array, *, alpha: float = 0.02
) -> Array:
    """A * (1 - alpha * S / log G), S being the entropy of the group's clusters (Chen et al. 2025, arXiv:2505.12346).

    A response weighs in its cluster by the exponential of its mean log-prob.
    """
    check_group(clusters, "clusters")
    shares = jax.nn.softmax(jnp.where(mask.any(-1), mean(sampler_logp, mask, -1)[..., 0], -1e30))
    of_cluster = (same_cluster(clusters) * shares[..., None, :]).sum(-1)
    spread = -(shares * jnp.log(jnp.maximum(of_cluster, 1e-30))).sum(-1)
    return advantage * (1 - alpha * spread / math.log(clusters.shape[-1]))[..., None, None]


State = dict[str, Array]


class _Checked:
    def __post_init__(self) -> None:
        check_settings(type(self).__name__, vars(self))


@dataclasses.dataclass(frozen=True, kw_only=True)
class AdaptiveEntropy(_Checked):
    """For `penalties`: an entropy bonus, paid only while the mean entropy is at most `target` (arXiv:2505.22312).

    Its weight starts at 0, and each step moves by `rate`: up, to `limit`, if the entropy was under target, else down.
    """

    target: float = 0.2
    rate: float = 1e-4
    limit: float = 0.005

    def init(self) -> dict[str, float]:
        return {"weight": 0.0}

    @builtin_kernel
    def __call__(self, entropy: Array, mask: Array, state: State) -> Array:
        return -state["weight"] * (mean(jax.lax.stop_gradient(entropy), mask) <= self.target) * entropy

    @builtin_kernel
    def update(self, entropy: Array, mask: Array, state: State) -> State:
        change = jnp.where(mean(entropy, mask).sum() < self.target, self.rate, -self.rate) * mask.any()
        return {"weight": jnp.clip(state["weight"] + change, 0.0, self.limit)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class AdaptiveKL(_Checked):
    """For `costs`: `kl_cost`, with a weight that steers a response's KL to `target` (Ziegler et al. 2019).

    beta *= 1 + clip(KL / target - 1, -0.2, 0.2) * responses / horizon
    """

    beta: float = 0.02
    target: float = 6.0
    horizon: float = 10_000

    def init(self) -> dict[str, float]:
        return {"beta": self.beta}

    @builtin_kernel
    def __call__(self, old_logp: Array, ref_logp: Array, state: State) -> Array:
        return state["beta"] * (old_logp - ref_logp)

    @builtin_kernel
    def update(self, old_logp: Array, ref_logp: Array, mask: Array, state: State) -> State:
        error = jnp.clip(mean((old_logp - ref_logp).sum(-1), mask.any(-1)).sum() / self.target - 1, -0.2, 0.2)
        return {"beta": state["beta"] * jnp.maximum(1 + error * mask.any(-1).sum() / self.horizon, 0.1)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunningZscore(_Checked):
    """For `shaping`: rewards standardised by all so far, these included, within +-`clip` (arXiv:2307.04964)."""

    clip: float = 10.0

    def init(self) -> dict[str, float]:
        return {"count": 0.0, "mean": 0.0, "variance": 0.0}

    @builtin_kernel
    def __call__(self, rewards: Array, state: State) -> Array:
        seen = self.update(rewards, state)
        z = (rewards - seen["mean"]) / divisor(seen["variance"], 1e-6)
        return jnp.clip(z * (seen["variance"] > 0), -self.clip, self.clip)

    @builtin_kernel
    def update(self, rewards: Array, state: State) -> State:
        live = scored(rewards)
        count = state["count"] + live.sum()
        top = jnp.nan_to_num(jnp.nanmax(rewards))  # so that equal rewards have exactly that mean, and no variance
        new, shift = live.sum() / jnp.maximum(count, 1), top + mean(rewards - top, live).sum() - state["mean"]
        within = (1 - new) * state["variance"] + new * variance(rewards, live, ddof=0).sum()
        return {"count": count, "mean": state["mean"] + new * shift, "variance": within + new * (1 - new) * shift**2}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Lagrangian(_Checked):
    """For `shaping`: (reward - k * cost) / (1 + k), with k learned to hold the cost down (arXiv:2310.12773).

    The cost is the score of the reward at `index`, by default the last, whatever its weight. Before each step,

        log k += rate * k * (the mean of the last `window` costs - threshold),   and k <= cap
    """

    threshold: float = 0.0
    rate: float = 0.1
    initial: float = 1.0
    cap: float = 5.0
    window: int = 128
    index: int = -1

    def init(self) -> dict[str, Any]:
        return {"multiplier": self.initial, "count": 0.0, "costs": jnp.zeros(self.window)}

    @builtin_kernel
    def __call__(self, rewards: Array, components: Array, component_weights: Array, state: State) -> Array:
        k, cost = self.update(components, state)["multiplier"], jnp.nan_to_num(components[..., self.index])
        return (rewards - (component_weights[self.index] + k) * cost) / (1 + k)

    @builtin_kernel
    def update(self, components: Array, state: State) -> State:
        if (count := components.shape[-1]) < 2 or not -count <= self.index < count:
            raise ValueError(f"The cost is the reward at index {self.index}, beside another, but there are {count}.")
        new, k = components[..., self.index].ravel(), state["multiplier"]
        live = jnp.concatenate([jnp.arange(self.window) >= self.window - state["count"], scored(new)])
        last = jnp.argsort(live, stable=True)[-self.window :]
        costs, live = jnp.concatenate([state["costs"], jnp.nan_to_num(new)])[last], live[last]
        moved = k * jnp.exp(bounded(self.rate * k * mean(costs - self.threshold, live).sum()))
        return {"multiplier": jnp.minimum(moved, self.cap), "count": live.sum().astype(jnp.float32), "costs": costs}
