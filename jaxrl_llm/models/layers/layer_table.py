"""The names that a family gives to its weights, and the helpers with which a layer's parts list theirs."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING

from jaxrl_llm.models.weight_table import Fusion, Weight

if TYPE_CHECKING:
    from jaxrl_llm.models.architecture import Architecture

Weights = dict[str, Weight]  # One layer's weights by role, with stored names that are relative to the layer.
Projections = dict[str, tuple[tuple[int, int], str]]  # The shape [out, in] and the logical axes of each projection.

# Each of these maps the decoder's name for a norm to the norm's module in a layer of a Hugging Face checkpoint.
# The decoder applies "attention_norm" and "mlp_norm" to a part's input, and the two "post" norms to its output.
PRE_NORMS = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
POST_NORMS = {"attention_post_norm": "post_attention_layernorm", "mlp_post_norm": "post_feedforward_layernorm"}
PRE_AND_POST_NORMS = PRE_NORMS | POST_NORMS | {"mlp_norm": "pre_feedforward_layernorm"}

LLAMA_PROJECTIONS = {
    "q": "self_attn.q_proj",
    "k": "self_attn.k_proj",
    "v": "self_attn.v_proj",
    "o": "self_attn.o_proj",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}


def shared_projections(module: str) -> dict[str, str]:
    """Return the projections of an MLP that every token takes beside its experts, given the MLP's module."""
    return {f"shared_{name}": f"{module}.{name}_proj" for name in ("gate", "up", "down")}


@dataclasses.dataclass(frozen=True, kw_only=True)
class WeightNames:
    """The names of a family's modules in a Hugging Face checkpoint. The defaults are Llama's.

    Attributes:
        embed: The token embeddings.
        positions: The learned position embeddings. A family that has them does not use RoPE.
        final_norm: The norm after the last layer.
        layer: One layer, with {} for its index.
        norms: The norms of a layer, such as `PRE_NORMS`.
        projections: The module of each of a layer's projections. "qkv" stands for "q", "k" and "v" in one matrix,
            and "gate_up" for "gate" and "up". An MLP with no gate is not gated.
        router: The router of a mixture of experts.
        experts: The module that holds a layer's experts.
        expert_projections: The names of an expert's gate, up and down projections.
        fusion: How all of a layer's experts are joined in one tensor, if the family stores them only in that way.
        transposed: Whether the projections are stored as [in, out], and not as [out, in].
        token_classifier: The head of the family's `ForTokenClassification` class.
        optional_prefix: A first part of the names above that some checkpoints leave out.
    """

    embed: str = "model.embed_tokens"
    positions: str | None = None
    final_norm: str = "model.norm"
    layer: str = "model.layers.{}"
    norms: Mapping[str, str] = dataclasses.field(default_factory=PRE_NORMS.copy)
    projections: Mapping[str, str] = dataclasses.field(default_factory=LLAMA_PROJECTIONS.copy)
    router: str = "mlp.gate"
    experts: str = "mlp.experts"
    expert_projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    fusion: Fusion | None = None
    transposed: bool = False
    token_classifier: str = "score"
    optional_prefix: str | None = None


@dataclasses.dataclass(frozen=True)
class LayerTable:
    """What a part needs in order to list its weights: the model's shared choices, and the family's names."""

    architecture: "Architecture"
    names: WeightNames

    @property
    def width(self) -> int:
        """Return the size of the model's hidden states."""
        return self.architecture.width

    def projections(self, projections: Projections) -> Weights:
        """Return the weights and biases of those of the projections that the family has."""
        weights = {}
        for name, module in self.names.projections.items():
            if name in projections:
                shape, axes = projections[name]
                weights[name] = Weight(f"{module}.weight", shape, axes, transposed=self.names.transposed)
                if name in self.architecture.biased:
                    weights[f"{name}_bias"] = Weight(f"{module}.bias", shape[:1], "_")
        return weights

    def norm(self, name: str, module: str, size: int) -> Weights:
        """Return the scale of a norm, and its bias if it is a LayerNorm."""
        weights = {name: Weight(f"{module}.weight", (size,), "_")}
        if self.architecture.norm == "layer":
            weights[f"{name}_bias"] = Weight(f"{module}.bias", (size,), "_")
        return weights
