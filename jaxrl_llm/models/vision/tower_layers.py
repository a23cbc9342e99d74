"""The operations that the vision towers share. Weights are found by their names in a Hugging Face checkpoint.

Axes: N patches, H heads, D features of a head.
"""

import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_llm.errors import ConfigError
from jaxrl_llm.models.array_ops import plain_contract
from jaxrl_llm.models.vision.vision_model import TowerWeights

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_pytorch_tanh": jax.nn.gelu,
    "silu": jax.nn.silu,
}
_PAIRS_AT_ONCE = 2**22  # Attention takes a few queries at a time, so that its memory does not grow with the image.


def activation(name: str) -> Callable[[Array], Array]:
    """Return the activation function that a config names, or raise `ConfigError` if there is none."""
    if name not in _ACTIVATIONS:
        raise ConfigError(f"The vision tower's hidden_act is {name!r}. Supported: {', '.join(_ACTIVATIONS)}.")
    return _ACTIVATIONS[name]


def under(tensors: Mapping[str, np.ndarray], prefix: str) -> dict[str, np.ndarray]:
    """Return the tensors whose names start with `prefix`, without that prefix."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def stacked(tensors: Mapping[str, np.ndarray], prefix: str, depth: int) -> dict[str, np.ndarray]:
    """Return the tensors of the layers "{prefix}0." to "{prefix}{depth - 1}.", stacked on a first axis for a scan."""
    names = under(tensors, f"{prefix}0.")
    return {name: np.stack([tensors[f"{prefix}{number}.{name}"] for number in range(depth)]) for name in names}


def linear(weights: TowerWeights, name: str, inputs: Array) -> Array:
    """Apply the linear layer `name` to `inputs` [..., in], with its bias if it has one."""
    matrix = weights[f"{name}.weight"]
    outputs = plain_contract("...i,oi->...o", inputs, matrix.reshape(len(matrix), -1))
    return (outputs + weights.get(f"{name}.bias", 0)).astype(matrix.dtype)


def layer_norm(weights: TowerWeights, name: str, inputs: Array, eps: float) -> Array:
    """Apply the LayerNorm `name` to `inputs` [..., width], in float32."""
    exact = inputs.astype(jnp.float32)
    normalised = jax.nn.standardize(exact, variance=exact.var(-1, keepdims=True), epsilon=eps)
    return (normalised * weights[f"{name}.weight"] + weights[f"{name}.bias"]).astype(inputs.dtype)


def attend(queries: Array, keys: Array, values: Array, is_real: Array | None = None) -> Array:
    """Return two-way attention [N, H * D] over arrays [N, H, D]. No patch sees one whose `is_real` is false."""

    def attend_from(query: Array) -> Array:
        scores = plain_contract("hd,nhd->hn", query, keys) * query.shape[-1] ** -0.5
        if is_real is not None:
            scores = jnp.where(is_real, scores, jnp.finfo(jnp.float32).min)
        return plain_contract("hn,nhd->hd", jax.nn.softmax(scores), values).astype(values.dtype)

    outputs = jax.lax.map(attend_from, queries, batch_size=min(len(queries), max(_PAIRS_AT_ONCE // len(keys), 1)))
    return outputs.reshape(len(queries), -1)
