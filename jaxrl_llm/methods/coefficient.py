"""What a method does to each token, whatever its formula."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl_llm.methods.arrays import apply, per_token
from jaxrl_llm.methods.derived import derive
from jaxrl_llm.methods.inputs import check_inputs
from jaxrl_llm.methods.loss import loss_of
from jaxrl_llm.methods.method import Method


def gradient_coefficient(
    method: Method, logp: ArrayLike, *, mask: ArrayLike, weighted: bool = False, **arrays: Any
) -> Array:
    """The coefficient c of each token's log-prob gradient, [P, G, T]: -grad(loss) = sum(w * c * grad(logp)).

    w is the method's `weights`, and c is 0 where that is. A term on the whole distribution, such as an entropy bonus,
    has no coefficient. The arguments are those of `method.loss`; with `weighted`, the result is w * c.

    >>> from jaxrl_llm.methods import dapo
    >>> ratios = jnp.array([[[0.5, 1.25, 1.5]]])
    >>> gradient_coefficient(dapo(), jnp.log(ratios), mask=ratios > 0, old_logp=0 * ratios, advantage=[[1]]).round(2)
    Array([[[0.5 , 1.25, 0.  ]]], dtype=float32)
    """
    check_inputs(method, arrays)
    logp = jnp.asarray(logp, jnp.float32)
    push = _push(method, logp, arrays | {"mask": mask})
    if weighted:
        return push
    known = derive(method, arrays | {"logp": logp, "mask": mask})
    weights = per_token("weights", apply(method.weights, known), known["mask"])
    return jnp.where(weights != 0, push / jnp.where(weights != 0, weights, 1.0), 0.0)


def clip_fraction(method: Method, logp: Array, **arrays: Any) -> Array:
    """The share of the trained tokens that have an advantage, and that the surrogate or a correction silences."""
    bare = method.replace(penalties=(), terms=())
    known = derive(bare, arrays | {"logp": logp})
    trained = known["mask"] & (per_token("weights", apply(bare.weights, known), known["mask"]) != 0)
    silent = (known["advantage"] != 0) & (_push(bare, logp, arrays) == 0)
    return (trained & silent).sum() / jnp.maximum(trained.sum(), 1)


def _push(method: Method, logp: Array, arrays: dict[str, Any]) -> Array:
    """Return minus the loss's gradient with respect to the log-probs."""
    return 0.0 - jax.grad(lambda x: loss_of(method, arrays | {"logp": x})[0])(logp)
