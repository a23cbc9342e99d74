"""Losses that fit a critic's values, and the losses of offline Q-learning.

In Q-learning, a token's next state is the state at the next trained token, and the last token has no next state. In the
equations, r is a token's reward. The package's docstring defines the axes.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.kernels.protocol import builtin_kernel, per_response
from jaxrl_llm.kernels.statistics import masked_mean, next_flagged, tokens_after
from jaxrl_llm.parts import traits

# Losses for a critic.


@traits(multi_update_settings=("clip",))
@per_response
@builtin_kernel
def value_loss(values: Array, targets: Array, old_values: Array | None = None, *, clip: float | None = None) -> Array:
    """Return half the squared error between the critic's values and their targets.

    With `clip`, this is PPO's clipped value loss: the larger of that error and the error of a value that is clipped to
    within `clip` of the old value.

    Shapes: `values`, `targets`, `old_values` [P, G, T] -> [P, G, T].

    >>> value_loss([2.0], [3.0], [0.0], clip=1.0).tolist()
    [2.0]
    """
    error = jnp.square(values - targets)
    if clip is None or old_values is None:
        return error / 2
    clipped_error = jnp.square(old_values + jnp.clip(values - old_values, -clip, clip) - targets)
    return jnp.where((jnp.abs(values - old_values) > clip) & (clipped_error > error), clipped_error, error) / 2


@per_response
@builtin_kernel
def outcome_loss(values: Array, correct: Array, mask: Array) -> Array:
    """Return the cross-entropy of each response's correctness against the sigmoid of its mean value.

    Shapes: `values`, `mask` [P, G, T]; `correct` [P, G] -> [P, G, 1].

    Reference: arXiv:2502.06781.
    """
    logit = masked_mean(values, mask, -1)
    return jax.nn.softplus(jnp.where(correct[..., None], -logit, logit))


# Offline Q-learning.


@per_response
@builtin_kernel
def twin_bellman(
    q: Array, twin_q: Array, values: Array, token_rewards: Array, mask: Array, *, gamma: float = 0.99
) -> Array:
    """Return ILQL's Bellman error, summed over its two Q heads.

        loss = sum over both heads of (r + gamma * V(next state) - Q)^2

    Shapes: `q`, `twin_q`, `values`, `token_rewards`, `mask` [P, G, T] -> [P, G, T].

    Reference: Snell et al. 2022, arXiv:2206.11871.
    """
    target = token_rewards + gamma * _at_next_token(values, mask)
    return jnp.square(target - q) + jnp.square(target - twin_q)


@per_response
@builtin_kernel
def greedy_bellman(q: Array, target_max: Array, token_rewards: Array, mask: Array, *, gamma: float = 0.99) -> Array:
    """Return the Bellman error of Q-learning, against the target head's best token at the next state.

        loss = (r + gamma * max Q_target(next state) - Q)^2 / 2

    Shapes: `q`, `target_max`, `token_rewards`, `mask` [P, G, T] -> [P, G, T].

    Reference: Kumar et al. 2020, arXiv:2006.04779.
    """
    return jnp.square(token_rewards + gamma * _at_next_token(target_max, mask) - q) / 2


@per_response
@builtin_kernel
def conservative(q_gap: Array, *, alpha: float = 1.0) -> Array:
    """Return CQL's penalty, which holds down the Q-values of tokens that are not in the data. It goes in `penalties`.

        penalty = alpha * (logsumexp(Q) - Q of the data's token)

    Shapes: `q_gap` [P, G, T] -> [P, G, T].
    """
    return alpha * q_gap


@per_response
@builtin_kernel
def expectile_loss(values: Array, target_q: Array, *, tau: float = 0.7) -> Array:
    """Return a critic's loss that fits V to the `tau` expectile of the target heads' Q.

    Shapes: `values`, `target_q` [P, G, T] -> [P, G, T].

    Reference: Kostrikov et al. 2021, arXiv:2110.06169.
    """
    return _expectile(jax.lax.stop_gradient(target_q) - values, tau)


@per_response
@builtin_kernel
def step_bellman(q: Array, values: Array, token_rewards: Array, mask: Array, *, gamma: float = 0.99) -> Array:
    """Return VerifierQ's Bellman error at the end of each reasoning step.

        loss = (sigmoid(q) - (label + gamma * sigmoid(V(next state))) / 2)^2

    `q` and `values` are logits, which are read after the step. The last step is fitted to its label alone.

    Shapes: `q`, `values`, `token_rewards`, `mask` [P, G, T] -> [P, G, T].

    Reference: Qi et al. 2024, arXiv:2410.08048.
    """
    target = (token_rewards + gamma * jax.nn.sigmoid(jax.lax.stop_gradient(values))) / 2
    return jnp.square(jax.nn.sigmoid(q) - jnp.where(tokens_after(mask) > 0, target, token_rewards))


@per_response
@builtin_kernel
def step_expectile(values: Array, target_q: Array, mask: Array, *, tau: float = 0.9) -> Array:
    """Return a critic's loss that fits sigmoid(V) after a step to the `tau` expectile of the next sigmoid(target Q).

    Shapes: `values`, `target_q`, `mask` [P, G, T] -> [P, G, T].
    """
    error = jax.nn.sigmoid(_at_next_token(target_q, mask)) - jax.nn.sigmoid(values)
    return (tokens_after(mask) > 0) * _expectile(error, tau)


def _at_next_token(values: Array, mask: Array) -> Array:
    """Return the values [P, G, T] at the next trained token, or 0 after the last. The result takes no gradient."""
    next_token = jnp.roll(next_flagged(mask), -1, -1).at[..., -1].set(mask.shape[-1])
    return jnp.take_along_axis(jax.lax.stop_gradient(values), next_token, -1, mode="fill", fill_value=0.0)


def _expectile(error: Array, tau: float) -> Array:
    """Return the asymmetric squared error whose minimum is at the `tau` expectile."""
    return jnp.where(error < 0, 1 - tau, tau) * jnp.square(error)
