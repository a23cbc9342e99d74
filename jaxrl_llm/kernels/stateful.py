"""Kernels that remember. `init` gives named numbers, which a call reads as `state` and `update` renews each step."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.kernels.checks import builtin_kernel, check_settings
from jaxrl_llm.kernels.statistics import bounded, divisor, mean, scored, variance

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
