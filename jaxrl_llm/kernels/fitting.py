"""Losses for a critic."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.kernels.checks import builtin_kernel
from jaxrl_llm.kernels.protocol import per_response
from jaxrl_llm.kernels.statistics import mean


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
