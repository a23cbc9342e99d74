"""The SigLIP encoder (Zhai et al. 2023, arXiv:2303.15343), which the towers of Idefics3, SmolVLM and Gemma 3 share.

Axes: S pixels along a square image's side, N patches.
"""

from collections.abc import Mapping
from typing import NamedTuple, Self

import jax
import numpy as np
from jax import Array

from jaxrl_llm.models.families.family import Config
from jaxrl_llm.models.vision.tower_layers import activation, attend, layer_norm, linear, stacked, under
from jaxrl_llm.models.vision.vision_model import TowerWeights


class SiglipSizes(NamedTuple):
    """What the encoder's compiled program depends on."""

    patch: int  # The pixels along a patch's side.
    heads: int
    activation: str
    eps: float

    @classmethod
    def of(cls, tower: Config) -> Self:
        """Return the sizes in a `vision_config`, or raise `ConfigError` if its activation is not supported."""
        activation(tower["hidden_act"])
        return cls(
            patch=tower["patch_size"],
            heads=tower["num_attention_heads"],
            activation=tower["hidden_act"],
            eps=tower["layer_norm_eps"],
        )


def siglip_weights(tensors: Mapping[str, np.ndarray], prefix: str, depth: int) -> TowerWeights:
    """Return the weights of the encoder whose tensors' names start with `prefix`, with its layers stacked."""
    return {
        **under(tensors, f"{prefix}embeddings.patch_"),
        **under(tensors, f"{prefix}post_"),
        "positions": tensors[f"{prefix}embeddings.position_embedding.weight"],
        "layers": stacked(tensors, f"{prefix}encoder.layers.", depth),
    }


def siglip_features(sizes: SiglipSizes, weights: TowerWeights, pixels: Array) -> Array:
    """Return the features [N, width] of the patches of an image [3, S, S], row by row.

    `weights["positions"]` has an embedding for each patch. Pixels beyond the last whole patch are ignored.
    """
    side = pixels.shape[-1] // sizes.patch
    covered = pixels[:, : side * sizes.patch, : side * sizes.patch]
    patches = covered.reshape(-1, side, sizes.patch, side, sizes.patch).transpose(1, 3, 0, 2, 4)
    hidden = linear(weights, "embedding", patches.reshape(side * side, -1)) + weights["positions"]

    def run_layer(hidden: Array, layer: TowerWeights) -> tuple[Array, None]:
        inputs = layer_norm(layer, "layer_norm1", hidden, sizes.eps)
        projected = [linear(layer, f"self_attn.{name}_proj", inputs) for name in "qkv"]
        queries, keys, values = (array.reshape(len(hidden), sizes.heads, -1) for array in projected)
        hidden += linear(layer, "self_attn.out_proj", attend(queries, keys, values))
        inputs = layer_norm(layer, "layer_norm2", hidden, sizes.eps)
        units = activation(sizes.activation)(linear(layer, "mlp.fc1", inputs))
        return hidden + linear(layer, "mlp.fc2", units), None

    hidden, _ = jax.lax.scan(run_layer, hidden, weights["layers"])
    return layer_norm(weights, "layernorm", hidden, sizes.eps)
