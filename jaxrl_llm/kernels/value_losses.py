"""Losses for a critic.

Offline Q-learning's losses, [..., T]. The next state is the next trained token's, and the last has none.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.kernels.protocol import builtin_kernel, per_response
from jaxrl_llm.kernels.statistics import mean, next_flagged, tokens_after
from jaxrl_llm.parts import traits


@traits(multi_update_settings=("clip",))
@per_response
@builtin_kernel
def value_loss(values: Array, targets: Array, old_values: Array | None = None, *, clip: float | None = None) -> Array:
    """Half the squared error, [..., T]. With `clip`, the worse of that and the error of a value held near the old one.

    >>> value_loss([2.0], [3.0], [0.0], clip=1.0).tolist()
    [2.0]
    """
    error = jnp.square(values - targets)
    if clip is None or old_values is None:
        return error / 2
    held = jnp.square(old_values + jnp.clip(values - old_values, -clip, clip) - targets)
    return jnp.where((jnp.abs(values - old_values) > clip) & (held > error), held, error) / 2


@per_response
@builtin_kernel
def outcome_loss(values: Array, correct: Array, mask: Array) -> Array:
    """Cross-entropy of the outcome against the sigmoid of the response's mean value, [..., 1] (arXiv:2502.06781)."""
    logit = mean(values, mask, -1)
    return jax.nn.softplus(jnp.where(correct[..., None], -logit, logit))


def _following(x: Array, mask: Array) -> Array:
    """x at the next trained token, or 0. It takes no gradient."""
    later = jnp.roll(next_flagged(mask), -1, -1).at[..., -1].set(mask.shape[-1])
    return jnp.take_along_axis(jax.lax.stop_gradient(x), later, -1, mode="fill", fill_value=0.0)


def _expectile(error: Array, tau: float) -> Array:
    return jnp.where(error < 0, 1 - tau, tau) * jnp.square(error)


@per_response
@builtin_kernel
def twin_bellman(
    q: Array, twin_q: Array, values: Array, token_rewards: Array, mask: Array, *, gamma: float = 0.99
) -> Array:
    """The sum over both heads of (r + gamma * V(next) - Q)^2 (Snell et al. 2022, arXiv:2206.11871)."""
    aim = token_rewards + gamma * _following(values, mask)
    return jnp.square(aim - q) + jnp.square(aim - twin_q)


@per_response
@builtin_kernel
def greedy_bellman(q: Array, target_max: Array, token_rewards: Array, mask: Array, *, gamma: float = 0.99) -> Array:
    """(r + gamma * the target's best Q at the next state - Q)^2 / 2 (Kumar et al. 2020, arXiv:2006.04779)."""
    return jnp.square(token_rewards + gamma * _following(target_max, mask) - q) / 2


@per_response
@builtin_kernel
def conservative(q_gap: Array, *, alpha: float = 1.0) -> Array:
    """For `penalties`: alpha * (logsumexp(Q) - Q), which holds down the Q of tokens that the data lacks."""
    return alpha * q_gap


@per_response
@builtin_kernel
def expectile_loss(values: Array, target_q: Array, *, tau: float = 0.7) -> Array:
    """For a critic: fits V to the `tau` expectile of the target's Q (Kostrikov et al. 2021, arXiv:2110.06169)."""
    return _expectile(jax.lax.stop_gradient(target_q) - values, tau)


@per_response
@builtin_kernel
def step_bellman(q: Array, values: Array, token_rewards: Array, mask: Array, *, gamma: float = 0.99) -> Array:
    """(sig(q) - (label + gamma * sig(V(next))) / 2)^2 at each step's end (Qi et al. 2024, arXiv:2410.08048).

    `q` and `values` are logits, read after the step. The last step is fitted to its label.
    """
    onward = (token_rewards + gamma * jax.nn.sigmoid(jax.lax.stop_gradient(values))) / 2
    return jnp.square(jax.nn.sigmoid(q) - jnp.where(tokens_after(mask) > 0, onward, token_rewards))


@per_response
@builtin_kernel
def step_expectile(values: Array, target_q: Array, mask: Array, *, tau: float = 0.9) -> Array:
    """For a critic: fits sig(V) after a step to the `tau` expectile of the next step's sig(target Q)."""
    error = jax.nn.sigmoid(_following(target_q, mask)) - jax.nn.sigmoid(values)
    return (tokens_after(mask) > 0) * _expectile(error, tau)
