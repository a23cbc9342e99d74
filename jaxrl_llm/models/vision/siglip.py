"""The SigLIP encoder (Zhai et al. 2023, arXiv:2303.15343), which the towers of Idefics3, SmolVLM and Gemma 3 share.

Axes: S pixels along a square image's side, N patches.
"""

from typing import NamedTuple, Self

from jax import Array

from jaxrl_llm.models.families.family import Config
from jaxrl_llm.models.vision.tower_layers import activation, attend, layer_norm, linear, scan_layers
from jaxrl_llm.models.vision.tower_table import TowerWeights, module, stacked_layers, stored_under, tensor
from jaxrl_llm.models.weight_table import Table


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


def siglip_table(tower: Config, prefix: str) -> Table:
    """Return the table of the encoder that a `vision_config` describes, whose tensors' names start with `prefix`."""
    width = tower["hidden_size"]
    units = tower["intermediate_size"]
    patch = tower["patch_size"]
    layer = module("layer_norm1", width) | module("layer_norm2", width)
    layer |= module("mlp.fc1", units, width) | module("mlp.fc2", width, units)
    for name in ("q", "k", "v", "out"):
        layer |= module(f"self_attn.{name}_proj", width, width)
    table = module("embeddings.patch_embedding", width, tower["num_channels"], patch, patch)
    table["positions"] = tensor("embeddings.position_embedding.weight", (tower["image_size"] // patch) ** 2, width)
    table |= stacked_layers("encoder.layers.", tower["num_hidden_layers"], layer) | module("post_layernorm", width)
    return stored_under(prefix, table)


def siglip_features(sizes: SiglipSizes, weights: TowerWeights, pixels: Array) -> Array:
    """Return the features [N, width] of the patches of an image [3, S, S], row by row.

    `weights["positions"]` has an embedding for each patch. Pixels beyond the last whole patch are ignored.
    """
    side = pixels.shape[-1] // sizes.patch
    covered = pixels[:, : side * sizes.patch, : side * sizes.patch]
    patches = covered.reshape(-1, side, sizes.patch, side, sizes.patch).transpose(1, 3, 0, 2, 4)
    hidden = linear(weights, "embeddings.patch_embedding", patches.reshape(side * side, -1)) + weights["positions"]

    def run_layer(hidden: Array, layer: TowerWeights) -> Array:
        inputs = layer_norm(layer, "layer_norm1", hidden, sizes.eps)
        projected = [linear(layer, f"self_attn.{name}_proj", inputs) for name in "qkv"]
        queries, keys, values = (array.reshape(len(hidden), sizes.heads, -1) for array in projected)
        hidden += linear(layer, "self_attn.out_proj", attend(queries, keys, values))
        inputs = layer_norm(layer, "layer_norm2", hidden, sizes.eps)
        units = activation(sizes.activation)(linear(layer, "mlp.fc1", inputs))
        return hidden + linear(layer, "mlp.fc2", units)

    hidden = scan_layers(run_layer, hidden, weights["layers"])
    return layer_norm(weights, "post_layernorm", hidden, sizes.eps)
