"""Advantages [..., G, T] from a score for each step, or each token."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.kernels.advantages import loo
from jaxrl_llm.kernels.checks import builtin_kernel
from jaxrl_llm.kernels.credit import on_last_token, returns
from jaxrl_llm.kernels.protocol import per_response
from jaxrl_llm.kernels.statistics import (
    ROUNDING,
    centred,
    check_group,
    divisor,
    last_flagged,
    mean,
    tokens_after,
    variance,
)


@builtin_kernel
def on_steps(rewards: Array, step_rewards: Array, mask: Array) -> Array:
    """Token rewards with each step's on its own last token, and what else the reward holds on the response's.

    >>> on_steps(3.0, [0.5, 0.0, 1.5], [1, 1, 1]).tolist()
    [0.5, 0.0, 2.5]
    """
    return step_rewards + on_last_token(_outcome(rewards, step_rewards), mask)


@builtin_kernel
def step_zscores(token_rewards: Array, mask: Array, step_ends: Array | None = None, *, eps: float = 1e-6) -> Array:
    """The sum of the steps to come, standardised over all the group's (Shao et al. 2024, arXiv:2402.03300, 4.1.3).

    A response's last token ends a step, so with no others this is `zscore`. A step has all its tokens' rewards.

    >>> round(step_zscores([[1, 0, 1], [0, 0, 4]], [[1] * 3] * 2, [[0, 1, 0], [0] * 3])[0, 0].item(), 3)
    -1.155
    """
    check_group(mask, "mask", -2)
    ends = mask & ((tokens_after(mask) == 0) | (False if step_ends is None else step_ends))
    inside = jnp.where(ends, 0.0, token_rewards).cumsum(-1)  # such as costs, which go to their step
    before = jnp.roll(last_flagged(ends), 1, -1).at[..., 0].set(-1)
    totals = token_rewards + (inside - jnp.where(before < 0, 0.0, jnp.take_along_axis(inside, before, -1)))
    flat, live = (x.reshape(*mask.shape[:-2], -1) for x in (totals, ends))
    return returns((centred(flat, live, -1) / divisor(variance(flat, live, -1), eps)).reshape(mask.shape), mask)


@builtin_kernel
def worst_step_credit(
    rewards: Array, step_rewards: Array, step_ends: Array, mask: Array, max_length: Array, *, temperature: float = 0.1
) -> Array:
    """Returns in which only the worst step counts, as `temperature` falls (Cheng et al. 2025, arXiv:2504.15275).

        R_t = sum over s >= t of u_s * softmax(-u / temperature)_s,   A_t = R_t - b + `loo` of the rest of the reward

    b is the mean over the group's other responses of their R, summed over the tokens and divided by `max_length`.
    A response with no token is in neither baseline, since its steps cannot be told from the rest of its reward.
    """
    shares = jax.nn.softmax(jnp.where(step_ends & mask, -step_rewards / temperature, -1e30))
    gains = returns(step_rewards * shares, mask)
    baseline = _of_others(gains.sum(-1) / max_length, mask)
    outcome = loo(jnp.where(mask.any(-1), _outcome(rewards, step_rewards), jnp.nan))
    return mask * (gains + (outcome - baseline)[..., None])


@builtin_kernel
def implicit_credit(rewards: Array, values: Array, ref_logp: Array, mask: Array, *, beta: float = 0.05) -> Array:
    """PRIME's (Cui et al. 2025, arXiv:2502.01456), for `values` that are a second model's log-probs.

    u = beta * (values - ref_logp),   A_t = sum over s >= t of (u_s - the others' mean u) + `loo` of the rewards
    """
    u = beta * (jax.lax.stop_gradient(values) - ref_logp)
    return returns(u - _of_others(mean(u, mask, -1)[..., 0], mask)[..., None], mask) + mask * loo(rewards)[..., None]


@per_response
@builtin_kernel
def implicit_outcome_loss(values: Array, ref_logp: Array, correct: Array, *, beta: float = 0.05) -> Array:
    """For that model: cross-entropy of the outcome against sig(sum of u), [..., 1] (arXiv:2412.01981)."""
    logit = beta * (values - ref_logp).sum(-1, keepdims=True)
    return jax.nn.softplus(jnp.where(correct[..., None], -logit, logit))


def _outcome(rewards: Array, step_rewards: Array) -> Array:
    """The reward without its steps'. What rounding leaves must not be standardised into a signal."""
    rest = rewards - step_rewards.sum(-1)
    return jnp.where(jnp.abs(rest) <= ROUNDING * jnp.abs(step_rewards).sum(-1), 0.0, rest)


def _of_others(x: Array, mask: Array) -> Array:
    """For each response, the mean over the others that have a token."""
    live = mask.any(-1)
    return ((x * live).sum(-1, keepdims=True) - x * live) / jnp.maximum(live.sum(-1, keepdims=True) - 1, 1)
