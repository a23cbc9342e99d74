"""From token rewards [..., T] to one advantage a token. A masked token is skipped, as if it were not there."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.kernels.checks import builtin_kernel
from jaxrl_llm.kernels.statistics import bounded, check_group, lengths, tokens_after


@builtin_kernel
def on_last_token(rewards: Array, mask: Array) -> Array:
    """Token rewards that are 0 but for each response's last token.

    >>> on_last_token(2.0, [1, 1, 0]).tolist()
    [0.0, 2.0, 0.0]
    """
    return jnp.where(mask & (tokens_after(mask) == 0), jnp.nan_to_num(rewards)[..., None], 0.0)


@builtin_kernel
def returns(token_rewards: Array, mask: Array, *, gamma: float = 1.0) -> Array:
    """The discounted sum of the rewards from each token on."""
    return gae(token_rewards, jnp.zeros_like(token_rewards), mask, gamma=gamma, lam=1.0)


@builtin_kernel
def gae(token_rewards: Array, values: Array, mask: Array, *, gamma: float = 1.0, lam: float = 0.95) -> Array:
    """Generalised advantage estimation (Schulman et al. 2016, arXiv:1506.02438). The value after the end is 0.

        delta_t = reward_t + gamma * V_(t+1) - V_t,   A_t = delta_t + gamma * lam * A_(t+1)

    >>> gae([0, 0, 1], [0, 0, 0], [1, 0, 1], lam=0.5).tolist()
    [0.5, 0.0, 1.0]
    """
    return _gae(token_rewards, jax.lax.stop_gradient(values), mask, gamma, lam)


@jax.jit  # or each call outside jit would compile the scan again
def _gae(token_rewards: Array, values: Array, mask: Array, gamma: float, lam: float | Array) -> Array:
    def step(after: tuple[Array, Array], now: tuple[Array, ...]) -> tuple[tuple[Array, Array], Array]:
        (next_value, next_advantage), (reward, value, live) = after, now
        advantage = reward + gamma * next_value - value + gamma * lam * next_advantage
        return (jnp.where(live, value, next_value), jnp.where(live, advantage, next_advantage)), live * advantage

    by_time = tuple(jnp.moveaxis(x, -1, 0) for x in (token_rewards, values, mask))
    zero = jnp.zeros(mask.shape[:-1], jnp.float32)
    return jnp.moveaxis(jax.lax.scan(step, (zero, zero), by_time, reverse=True)[1], 0, -1)


@builtin_kernel
def length_adaptive_gae(
    token_rewards: Array, values: Array, mask: Array, *, gamma: float = 1.0, alpha: float = 0.05
) -> Array:
    """`gae` with lam = 1 - 1 / (alpha * length), and at least 0 (Yue et al. 2025, arXiv:2504.05118)."""
    lam = jnp.maximum(1 - 1 / (alpha * lengths(mask)[..., 0]), 0.0)
    return gae(token_rewards, values, mask, gamma=gamma, lam=lam)


@builtin_kernel
def gae_targets(token_rewards: Array, values: Array, mask: Array, *, gamma: float = 1.0, lam: float = 0.95) -> Array:
    """A critic's targets, `gae` plus the values. With lam = 1 they are the returns."""
    return gae(token_rewards, values, mask, gamma=gamma, lam=lam) + jax.lax.stop_gradient(values)


@builtin_kernel
def optimal_token_baseline(
    token_rewards: Array,
    old_logp: Array,
    collision: Array,
    mask: Array,
    sampler_logp: Array | None = None,
    *,
    cap: float | None = None,
) -> Array:
    """The return, less the group's mean return at that step weighted by gradient size (arXiv:2602.07078).

        W_t = sum over s <= t of (1 - 2 p_s + sum of p^2),   baseline_t = sum(W_t * return_t) / sum(W_t)

    Steps count a response's own tokens, so tool output shifts nothing. A response that has outlasted the rest of its
    group has no baseline. Set `cap` beside `truncated_is`, whose squared weight then scales each term of W.

    Args:
        token_rewards: [..., G, T], as are the other arrays.
    """
    check_group(mask, "mask", -2)
    # At least (1 - p)^2. Rounding takes it below 0 for a certain token, and weights of both signs would cancel.
    chance = jnp.exp(jnp.minimum(old_logp, 0.0))
    energy = jnp.maximum(1 - 2 * chance + jax.lax.stop_gradient(collision), jnp.square(1 - chance))
    if cap is not None and sampler_logp is not None:
        energy *= jnp.square(jnp.minimum(jnp.exp(bounded(old_logp - sampler_logp)), cap))
    order = jnp.argsort(~mask, stable=True)
    gains, energy, live = (jnp.take_along_axis(x, order, -1) for x in (returns(token_rewards, mask), energy, mask))
    weights = live * energy.cumsum(-1)
    baseline = (weights * gains).sum(-2, keepdims=True) / (weights.sum(-2, keepdims=True) + 1e-8)
    advantage = live * (gains - jnp.where(live.sum(-2, keepdims=True) > 1, baseline, 0.0))
    return jnp.take_along_axis(advantage, jnp.argsort(order), -1)
