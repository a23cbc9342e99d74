"""Advantages for a policy that plays several parts, each with a baseline of its own. A NaN reward gets 0."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.kernels.checks import builtin_kernel
from jaxrl_llm.kernels.statistics import divisor, scored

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
