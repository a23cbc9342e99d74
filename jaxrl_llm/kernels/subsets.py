"""Advantages that are taken over only some of a group's responses."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxrl_llm.kernels.advantages import zscore
from jaxrl_llm.kernels.checks import builtin_kernel, check_settings
from jaxrl_llm.kernels.selection import ranks, share_of_group
from jaxrl_llm.kernels.statistics import mean, scored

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
