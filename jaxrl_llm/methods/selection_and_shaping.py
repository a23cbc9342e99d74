"""The end of scoring: applying a method's `correct`, `select` and `shaping` kernels to a batch's rewards.

The loop calls these functions before the update, and `Method.loss` does not call them. Axes are P prompts and G
responses to each prompt.
"""

import jax.numpy as jnp
from jax import Array

from jaxrl_llm.errors import ConfigError
from jaxrl_llm.methods.arrays import (
    NamedArrays,
    call_kernel,
    call_per_response,
    call_update,
    is_stateful,
    prepare_arrays,
    with_metrics,
)
from jaxrl_llm.methods.method import Method
from jaxrl_llm.parts import Part, name_of


def select_responses(method: Method, inputs: NamedArrays) -> dict[str, Array]:
    """Return the masks `correct` and `keep`, both [P, G], which are decided from the rewards before any shaping."""
    arrays = _prepare_with_dropped(method, inputs)
    arrays["correct"] = _response_mask(method.correct, arrays)
    for kernel in method.select:
        arrays["keep"] = arrays["keep"] & _response_mask(kernel, arrays)
    return {"correct": arrays["correct"], "keep": arrays["keep"]}


def shape_rewards(method: Method, inputs: NamedArrays) -> NamedArrays:
    """Return the shaped `rewards` [P, G], and the `state` after updating the stateful kernels of scoring."""
    arrays = _prepare_with_dropped(method, inputs)
    state = dict(inputs["state"])
    for kernel in (*method.select, *method.shaping):
        if is_stateful(kernel):
            state[name_of(kernel)] = call_update(kernel, arrays)
        if kernel in method.shaping:
            arrays["rewards"] = call_per_response(kernel, arrays)
    return {"rewards": arrays["rewards"], "state": state}


def _prepare_with_dropped(method: Method, inputs: NamedArrays) -> NamedArrays:
    """Prepare the arrays without masking the responses that `keep` drops.

    A dropped response still counts in its group's baseline, so a shaping kernel must still see its length.
    """
    return prepare_arrays(inputs | {"keep": None}, method.needs.columns) | {"keep": inputs["keep"]}


def _response_mask(kernel: Part, arrays: NamedArrays) -> Array:
    """Return a kernel's result as a boolean array [P, G]."""
    result, metrics = with_metrics(call_kernel)(kernel, arrays)
    if metrics:
        raise ConfigError(f"{name_of(kernel)} returns metrics, which a kernel in `select` or `correct` cannot log.")
    return jnp.broadcast_to(jnp.asarray(result, bool), arrays["rewards"].shape)
