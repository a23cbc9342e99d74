"""Diagnostics that show how hard a method pushes each token, found by differentiating its loss.

They work for any method, whatever its formula. Axes are P prompts, G responses to each prompt and T tokens.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl_llm.methods.arrays import NamedArrays, call_per_token
from jaxrl_llm.methods.derived import derive_arrays
from jaxrl_llm.methods.loss import loss_of
from jaxrl_llm.methods.method import Method, check_inputs


def gradient_coefficient(
    method: Method, logp: ArrayLike, *, mask: ArrayLike, weighted: bool = False, **arrays: Any
) -> Array:
    """Return the coefficient c [P, G, T] of each token's log-prob gradient in the method's update.

        -grad(loss) = sum(w * c * grad(logp))

    w is the method's `weights`, and c is 0 wherever w is 0. With `weighted`, the result is w * c. The other arguments
    are those of `method.loss`. A term on the whole distribution, such as an entropy bonus, has no coefficient.

    >>> from jaxrl_llm.methods import dapo
    >>> ratios = jnp.array([[[0.5, 1.25, 1.5]]])
    >>> gradient_coefficient(dapo(), jnp.log(ratios), mask=ratios > 0, old_logp=0 * ratios, advantage=[[1]]).round(2)
    Array([[[0.5 , 1.25, 0.  ]]], dtype=float32)
    """
    check_inputs(method, arrays)
    logp = jnp.asarray(logp, jnp.float32)
    weighted_coefficient = _negative_gradient(method, logp, arrays | {"mask": mask})
    if weighted:
        return weighted_coefficient
    weights = call_per_token(method.weights, derive_arrays(method, arrays | {"logp": logp, "mask": mask}), "weights")
    return jnp.where(weights != 0, weighted_coefficient / jnp.where(weights != 0, weights, 1.0), 0.0)


def clip_fraction(method: Method, logp: Array, **inputs: Any) -> Array:
    """Return the share of trained tokens that have an advantage but get no gradient, given `logp` [P, G, T].

    Those are the tokens that the surrogate has clipped or that a correction has dropped.
    """
    surrogate_only = method.replace(penalties=(), terms=())
    unread = set(method.needs.columns) - set(surrogate_only.needs.columns)
    inputs = {name: array for name, array in inputs.items() if name not in unread}
    arrays = derive_arrays(surrogate_only, inputs | {"logp": logp})
    trained = arrays["mask"] & (call_per_token(surrogate_only.weights, arrays, "weights") != 0)
    clipped = (arrays["advantage"] != 0) & (_negative_gradient(surrogate_only, logp, inputs) == 0)
    return (trained & clipped).sum() / jnp.maximum(trained.sum(), 1)


def _negative_gradient(method: Method, logp: Array, inputs: NamedArrays) -> Array:
    """Return minus the loss's gradient [P, G, T] with respect to the log-probs."""

    def loss(logp: Array) -> Array:
        return loss_of(method, inputs | {"logp": logp})[0]

    return 0.0 - jax.grad(loss)(logp)  # Negation would turn a gradient of 0 into -0.
