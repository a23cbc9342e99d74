"""The operations that the vision towers share. Weights are found by their names in a Hugging Face checkpoint.

Axes: N patches, H heads, D features of a head.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.errors import ConfigError
from jaxrl_llm.models.array_ops import contract
from jaxrl_llm.models.vision.tower_table import TowerWeights

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_pytorch_tanh": jax.nn.gelu,
    "silu": jax.nn.silu,
}
PAIRS_AT_ONCE = 2**22  # Attention takes a few queries at a time, so that its memory does not grow with the image.


def activation(name: str) -> Callable[[Array], Array]:
    """Return the activation function that a config names, or raise `ConfigError` if there is none."""
    if name not in _ACTIVATIONS:
        raise ConfigError(f"The vision tower's hidden_act is {name!r}. Supported: {', '.join(_ACTIVATIONS)}.")
    return _ACTIVATIONS[name]


def linear(weights: TowerWeights, name: str, inputs: Array) -> Array:
    """Apply the linear layer `name` to `inputs` [..., in], with its bias and its LoRA factors if it has them."""
    matrix = weights[f"{name}.weight"]
    flat = inputs.reshape(-1, inputs.shape[-1])
    outputs = contract("ni,oi->no", flat, matrix.reshape(len(matrix), -1))
    if f"{name}.lora_a" in weights:
        reduced = contract("ni,ri->nr", flat, weights[f"{name}.lora_a"])
        outputs += contract("nr,or->no", reduced, weights[f"{name}.lora_b"])
    return (outputs + weights.get(f"{name}.bias", 0)).astype(matrix.dtype).reshape(*inputs.shape[:-1], -1)


def scan_layers[Carry](run_layer: Callable[[Carry, Any], Carry], carry: Carry, layers: Any) -> Carry:
    """Return `carry` after `run_layer` for each of the stacked `layers`. A backward pass recomputes each layer."""
    checkpointed = jax.checkpoint(run_layer, prevent_cse=False)
    return jax.lax.scan(lambda carry, layer: (checkpointed(carry, layer), None), carry, layers)[0]


def layer_norm(weights: TowerWeights, name: str, inputs: Array, eps: float) -> Array:
    """Apply the LayerNorm `name` to `inputs` [..., width], in float32."""
    exact = inputs.astype(jnp.float32)
    normalised = jax.nn.standardize(exact, variance=exact.var(-1, keepdims=True), epsilon=eps)
    return (normalised * weights[f"{name}.weight"] + weights[f"{name}.bias"]).astype(inputs.dtype)


def attend(queries: Array, keys: Array, values: Array, is_real: Array | None = None) -> Array:
    """Return two-way attention [N, H * D] over arrays [N, H, D]. No patch sees one whose `is_real` is false."""

    @jax.checkpoint  # A backward pass would otherwise keep the scores of all pairs.
    def attend_from(query: Array) -> Array:
        scores = contract("hd,nhd->hn", query, keys) * query.shape[-1] ** -0.5
        if is_real is not None:
            scores = jnp.where(is_real, scores, jnp.finfo(jnp.float32).min)
        return contract("hn,nhd->hd", jax.nn.softmax(scores), values).astype(values.dtype)

    outputs = jax.lax.map(attend_from, queries, batch_size=min(len(queries), max(PAIRS_AT_ONCE // len(keys), 1)))
    return outputs.reshape(len(queries), -1)
