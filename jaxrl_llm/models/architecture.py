"""What a model computes, and the table of its weights.

An `Architecture` holds a model's sizes and the choices in which families differ. `weight_table` lists every weight of
an architecture with its shape, its logical axes and its name in a Hugging Face checkpoint. Loading, sharding and
exporting all walk that table.
"""

import dataclasses
import functools
import re
from typing import Any

from jaxrl_llm.models.families import FAMILIES
from jaxrl_llm.models.rope import Rope

Table = dict[str, Any]  # A pytree with the structure of the parameters, whose leaves are `Weight` records.
JOINED = {"qkv": ("q", "k", "v"), "gate_up": ("gate", "up")}  # Projections that can also run as one fused matmul.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dimensions:
    """The sizes that the training loop and the sampler need to know of any model."""

    vocab: int
    width: int
    mlp: int  # The hidden size of the MLP, or of one expert in a mixture of experts.
    heads: int
    kv_heads: int
    head_size: int
    context: int
    windows: tuple[int | None, ...]  # How many tokens a query sees in each layer, itself included. None means all.
    attention_cap: float | None = None
    experts: int = 0
    active_experts: int = 0  # How many experts each token is routed to.

    @property
    def layers(self) -> int:
        """Return the number of layers."""
        return len(self.windows)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture(Dimensions):
    """Everything that the decoder needs to know to compute a Hugging Face model."""

    family: str  # A model_type of transformers, and a key of `FAMILIES`.
    activation: str
    attention_scale: float
    norm_eps: float
    tied: bool  # Whether the output head shares the token embeddings.
    ropes: tuple[Rope, ...] = dataclasses.field(repr=False)  # One for each layer, or empty with learned positions.
    biased: tuple[str, ...] = ()  # The projections that add a bias.
    norm: str = "rms"  # "rms" is RMSNorm, "shifted" is RMSNorm that scales by 1 + weight, and "layer" is LayerNorm.
    embed_scale: float = 1.0
    logit_cap: float | None = None
    normalise_gates: bool = False  # Whether a token's routing weights are rescaled to sum to 1.


@dataclasses.dataclass(frozen=True)
class Weight:
    """One parameter: its name in a checkpoint, its shape and its logical axes.

    The layers, and the experts of a layer, are stacked into one array. Each {} in `stored_as` stands for an index on a
    stacked leading axis: first the layer, then the expert.
    """

    stored_as: str
    shape: tuple[int, ...]
    axes: str  # The logical axes, separated by spaces. `sharding.py` explains each.
    transposed: bool = False  # Whether the checkpoint stores the transpose.

    @property
    def stacked(self) -> int:
        """Return the number of stacked leading axes."""
        return self.stored_as.count("{}")

    @property
    def is_matrix(self) -> bool:
        """Return whether each stored tensor is a matrix. Vectors stay in float32 at any precision."""
        return len(self.shape) - self.stacked > 1

    def last_axes(self, count: int) -> str:
        """Return the last `count` logical axes, such as those of one layer of a stacked weight."""
        return " ".join(self.axes.split()[len(self.shape) - count :])


@functools.cache
def weight_table(architecture: Architecture) -> Table:
    """Return the table of an architecture's weights. Matrices are [out, in], and layers are stacked on a first axis."""
    names = FAMILIES[architecture.family].weights
    width = architecture.width
    embed = Weight(f"{names.embed}.weight", (architecture.vocab, width), "vocab embed")
    table: Table = {"embed": embed} | _norm_weights(architecture, "norm", names.final_norm, width)
    if not architecture.tied:
        table["head"] = dataclasses.replace(embed, stored_as="lm_head.weight")
    if names.positions:
        table["positions"] = Weight(f"{names.positions}.weight", (architecture.context, width), "_ embed")
    table["layers"] = {
        name: Weight(
            stored_as=f"{names.layer}.{weight.stored_as}",
            shape=(architecture.layers, *weight.shape),
            axes=f"_ {weight.axes}",
            transposed=weight.transposed,
        )
        for name, weight in _layer_weights(architecture).items()
    }
    return table


def canonical(name: str, family: str) -> str | None:
    """Return the weight table's name for a checkpoint's tensor, or None if it is not a weight of the language model."""
    if re.search(r"rotary|\.attn\.(masked_)?bias$|vision_tower\.|multi_modal_projector\.", name):
        return None
    prefix = FAMILIES[family].weights.optional_prefix if family in FAMILIES else None
    if prefix and not re.match(rf"(target_)?({prefix}|score|classifier|\w+_head)\.", name):
        return f"{prefix}.{name}"
    return name.replace("language_model.", "")  # Gemma 3 has this in its names when it has a vision tower.


def _layer_weights(architecture: Architecture) -> dict[str, Weight]:
    """Return the weights of one layer, with names that are relative to the layer."""
    family = FAMILIES[architecture.family]
    width = architecture.width
    query_size = architecture.heads * architecture.head_size
    key_size = architecture.kv_heads * architecture.head_size

    table: dict[str, Weight] = {}
    for name, module in family.norms.items():
        table |= _norm_weights(architecture, name, module, width)
    if family.qk_norm:
        for name, full_size in (("q_norm", query_size), ("k_norm", key_size)):
            size = full_size if family.qk_norm == "all_heads" else architecture.head_size
            table |= _norm_weights(architecture, name, f"self_attn.{name}", size)

    shapes_and_axes = {
        "q": ((query_size, width), "heads embed"),
        "k": ((key_size, width), "heads embed"),
        "v": ((key_size, width), "heads embed"),
        "qkv": ((query_size + 2 * key_size, width), "heads embed"),
        "o": ((width, query_size), "embed heads"),
        "gate": ((architecture.mlp, width), "mlp embed"),
        "up": ((architecture.mlp, width), "mlp embed"),
        "down": ((width, architecture.mlp), "embed mlp"),
    }
    projections = dict(family.weights.projections)
    if architecture.experts:
        table["router"] = Weight("mlp.gate.weight", (architecture.experts, width), "_ embed")
        for name in ("gate", "up", "down"):
            del projections[name]
            shape, axes = shapes_and_axes[name]
            stored_as = f"mlp.experts.{{}}.{name}_proj.weight"
            table[f"expert_{name}"] = Weight(stored_as, (architecture.experts, *shape), f"experts {axes}")
    for name, module in projections.items():
        shape, axes = shapes_and_axes[name]
        table[name] = Weight(f"{module}.weight", shape, axes, transposed=family.weights.transposed)
        if name in architecture.biased:
            table[f"{name}_bias"] = Weight(f"{module}.bias", shape[:1], "_")
    return table


def _norm_weights(architecture: Architecture, name: str, module: str, size: int) -> dict[str, Weight]:
    """Return the scale of a norm, and its bias if it is a LayerNorm."""
    weights = {name: Weight(f"{module}.weight", (size,), "_")}
    if architecture.norm == "layer":
        weights[f"{name}_bias"] = Weight(f"{module}.bias", (size,), "_")
    return weights
