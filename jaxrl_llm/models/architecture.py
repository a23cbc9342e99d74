"""What a model computes, and the table of its weights.

An `Architecture` holds a model's sizes and the choices in which families differ. `weight_table` lists every weight of
an architecture with its shape, its logical axes and its name in a Hugging Face checkpoint. Loading, sharding and
exporting all walk that table.
"""

import dataclasses
import functools
import re
from typing import Any

from jaxrl_llm.models.families import FAMILIES, Config, LatentAttention, QkNorm, SigmoidRouting
from jaxrl_llm.models.rope import Rope

Table = dict[str, Any]  # A pytree with the structure of the parameters, whose leaves are `Weight` records.
# These projections can also run as one fused matmul.
JOINED = {"qkv": ("q", "k", "v"), "gate_up": ("gate", "up"), "shared_gate_up": ("shared_gate", "shared_up")}
BUFFERS = ("router_bias",)  # These are stored with the weights, but never trained.

_Projections = dict[str, tuple[tuple[int, ...], str]]  # The shape [out, in] and the logical axes of each projection.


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
    shared_mlp: int = 0  # The hidden size of an MLP that every token takes beside its experts.
    dense_layers: int = 0  # How many first layers of a mixture of experts have a dense MLP instead.
    dense_mlp: int = 0  # The hidden size of those layers' MLP.

    @property
    def layers(self) -> int:
        """Return the number of layers."""
        return len(self.windows)

    @property
    def uniform_spans(self) -> list[range]:
        """Return the runs of consecutive layers that have the same weights, and so can share one scan."""
        return [span for span in (range(self.dense_layers), range(self.dense_layers, self.layers)) if span]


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
    qk_norm: QkNorm = None
    latent: LatentAttention | None = None  # With this, `kv_heads` is 1 and `head_size` is what a token's cache holds.
    embed_scale: float = 1.0
    residual_scale: float = 1.0  # A factor on the output of attention and of the MLP.
    logit_scale: float = 1.0
    logit_cap: float | None = None
    normalise_gates: bool = False  # Whether a token's routing weights are rescaled to sum to 1.
    sigmoid_routing: SigmoidRouting | None = None  # Without this, the router takes a softmax.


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
    first_layer: int = 0  # The layer that a stack starts with.
    quantize: str | None = None  # The form in which the weight is held, if it is part of a quantised base.

    @property
    def layers(self) -> range:
        """Return the layers that a stacked weight covers."""
        return range(self.first_layer, self.first_layer + self.shape[0])

    def stored_name(self, *position: int) -> str:
        """Return the checkpoint's name for the tensor at a position on the stacked axes."""
        if not position:
            return self.stored_as
        return self.stored_as.format(self.first_layer + position[0], *position[1:])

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

    def stacked(weights: dict[str, Weight], layers: range) -> dict[str, Weight]:
        return {
            name: Weight(
                stored_as=f"{names.layer}.{weight.stored_as}",
                shape=(len(layers), *weight.shape),
                axes=f"_ {weight.axes}",
                transposed=weight.transposed,
                first_layer=layers.start,
            )
            for name, weight in weights.items()
            if layers
        }

    all_layers = range(architecture.layers)
    table["layers"] = stacked(_attention_and_norm_weights(architecture), all_layers)
    if architecture.experts:
        dense_layers = architecture.dense_layers
        table["layers"] |= stacked(_mlp_weights(architecture, architecture.dense_mlp), all_layers[:dense_layers])
        table["layers"] |= stacked(_expert_weights(architecture), all_layers[dense_layers:])
    else:
        table["layers"] |= stacked(_mlp_weights(architecture, architecture.mlp), all_layers)
    return table


def canonical(name: str, config: Config) -> str | None:
    """Return the weight table's name for a checkpoint's tensor, or None if it is not a weight of the language model."""
    if re.search(r"rotary|\.attn\.(masked_)?bias$|vision_tower\.|multi_modal_projector\.", name):
        return None
    if name.startswith(_prediction_layers(config)):
        return None
    family = FAMILIES.get(config["model_type"])
    prefix = family.weights.optional_prefix if family else None
    if prefix and not re.match(rf"(target_)?({prefix}|score|classifier|\w+_head)\.", name):
        return f"{prefix}.{name}"
    return name.replace("language_model.", "")  # A model with a vision tower has this in its names.


def _prediction_layers(config: Config) -> tuple[str, ...]:
    """Return the name prefixes of the multi-token prediction layers, which follow the model's own and do not run."""
    count = config.get("num_nextn_predict_layers") or config.get("num_mtp_layers") or 0
    return tuple(f"model.layers.{config['num_hidden_layers'] + extra}." for extra in range(count))


def _attention_and_norm_weights(architecture: Architecture) -> dict[str, Weight]:
    """Return the weights that every layer has, with names that are relative to the layer."""
    width = architecture.width
    query_size = architecture.heads * architecture.head_size
    key_size = architecture.kv_heads * architecture.head_size

    table: dict[str, Weight] = {}
    for name, module in FAMILIES[architecture.family].norms.items():
        table |= _norm_weights(architecture, name, module, width)
    if architecture.latent:
        return table | _latent_attention_weights(architecture, architecture.latent)
    if architecture.qk_norm:
        for name, full_size in (("q_norm", query_size), ("k_norm", key_size)):
            size = full_size if architecture.qk_norm == "all_heads" else architecture.head_size
            table |= _norm_weights(architecture, name, f"self_attn.{name}", size)
    projections: _Projections = {
        "q": ((query_size, width), "heads embed"),
        "k": ((key_size, width), "heads embed"),
        "v": ((key_size, width), "heads embed"),
        "qkv": ((query_size + 2 * key_size, width), "heads embed"),
        "o": ((width, query_size), "embed heads"),
    }
    return table | _projection_weights(architecture, projections)


def _latent_attention_weights(architecture: Architecture, latent: LatentAttention) -> dict[str, Weight]:
    width = architecture.width
    heads = architecture.heads
    query_size = heads * (latent.key_size + latent.rope_size)
    table = _norm_weights(architecture, "kv_down_norm", "self_attn.kv_a_layernorm", latent.rank)
    projections: _Projections = {
        "kv_down": ((latent.rank + latent.rope_size, width), "_ embed"),
        "kv_up": ((heads * (latent.key_size + latent.value_size), latent.rank), "heads embed"),
        "o": ((width, heads * latent.value_size), "embed heads"),
    }
    if latent.query_rank:
        table |= _norm_weights(architecture, "q_down_norm", "self_attn.q_a_layernorm", latent.query_rank)
        projections["q_down"] = ((latent.query_rank, width), "_ embed")
        projections["q_up"] = ((query_size, latent.query_rank), "heads embed")
    else:
        projections["q"] = ((query_size, width), "heads embed")
    return table | _projection_weights(architecture, projections)


def _mlp_weights(architecture: Architecture, size: int) -> dict[str, Weight]:
    """Return the weights of a dense MLP with `size` hidden units."""
    fused: _Projections = {"gate_up": ((2 * size, architecture.width), "mlp embed")}
    return _projection_weights(architecture, _gated_mlp(architecture.width, size) | fused)


def _expert_weights(architecture: Architecture) -> dict[str, Weight]:
    """Return the weights of a layer's router, its experts and any shared MLP."""
    names = FAMILIES[architecture.family].weights
    count = architecture.experts
    table = {"router": Weight(f"{names.router}.weight", (count, architecture.width), "_ embed")}
    if architecture.sigmoid_routing:
        table["router_bias"] = Weight(f"{names.router}.e_score_correction_bias", (count,), "_")
    projections = _gated_mlp(architecture.width, architecture.mlp)
    for module, (name, (shape, axes)) in zip(names.experts, projections.items(), strict=True):
        table[f"expert_{name}"] = Weight(f"{module}.weight", (count, *shape), f"experts {axes}")
    if architecture.shared_mlp:
        for name, (shape, axes) in _gated_mlp(architecture.width, architecture.shared_mlp).items():
            table[f"shared_{name}"] = Weight(f"mlp.shared_experts.{name}_proj.weight", shape, axes)
    return table


def _gated_mlp(width: int, size: int) -> _Projections:
    return {
        "gate": ((size, width), "mlp embed"),
        "up": ((size, width), "mlp embed"),
        "down": ((width, size), "embed mlp"),
    }


def _projection_weights(architecture: Architecture, projections: _Projections) -> dict[str, Weight]:
    """Return the weights and biases of those of the projections that the family has."""
    names = FAMILIES[architecture.family].weights
    table = {}
    for name, module in names.projections.items():
        if name in projections:
            shape, axes = projections[name]
            table[name] = Weight(f"{module}.weight", shape, axes, transposed=names.transposed)
            if name in architecture.biased:
                table[f"{name}_bias"] = Weight(f"{module}.bias", shape[:1], "_")
    return table


def _norm_weights(architecture: Architecture, name: str, module: str, size: int) -> dict[str, Weight]:
    """Return the scale of a norm, and its bias if it is a LayerNorm."""
    weights = {name: Weight(f"{module}.weight", (size,), "_")}
    if architecture.norm == "layer":
        weights[f"{name}_bias"] = Weight(f"{module}.bias", (size,), "_")
    return weights
