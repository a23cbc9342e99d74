"""What a model computes, and the table of its weights.

An `Architecture` holds a model's layers and the choices that all of them share. `weight_table` lists every weight of an
architecture with its shape, its logical axes and its name in a Hugging Face checkpoint. Loading, sharding and
exporting all walk that table.
"""

import dataclasses
import functools
import re

from jaxrl_llm.models.families import FAMILIES
from jaxrl_llm.models.families.family import Config
from jaxrl_llm.models.layers.feed_forward import Experts
from jaxrl_llm.models.layers.layer import Layer
from jaxrl_llm.models.layers.layer_table import LayerTable
from jaxrl_llm.models.layers.self_attention import Attention
from jaxrl_llm.models.weight_table import Table, Weight, stack_key

_TOWERS = r"\b(vision_tower|vision_model|audio_tower|visual|connector|multi_modal_projector|embed_vision|embed_audio)\."
_DERIVED_TENSORS = r"rotary|\.attn\.(masked_)?bias$"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dimensions:
    """The sizes that the training loop and the sampler need to know of any model."""

    vocab: int
    width: int
    context: int
    layers: tuple[Layer, ...] = dataclasses.field(repr=False)
    two_way_images: bool = False  # Whether a token of an image also attends to the image's later tokens.

    @property
    def depth(self) -> int:
        """Return the number of layers."""
        return len(self.layers)

    @functools.cached_property
    def kinds(self) -> dict[Layer, tuple[int, ...]]:
        """Return each kind of layer with the numbers of its layers, whose weights are stacked together."""
        kinds: dict[Layer, tuple[int, ...]] = {}
        for number, layer in enumerate(self.layers):
            kinds[layer.kind] = (*kinds.get(layer.kind, ()), number)
        return kinds

    @property
    def attentions(self) -> list[Attention]:
        """Return the mixer of each layer that has attention."""
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, Attention)]

    @property
    def mixtures(self) -> list[Experts]:
        """Return the feed-forward part of each layer that has experts. All of them have the same sizes."""
        return [layer.feed_forward for layer in self.layers if isinstance(layer.feed_forward, Experts)]

    @property
    def experts(self) -> int:
        """Return how many experts a layer has, or 0 for a dense model."""
        return self.mixtures[0].count if self.mixtures else 0

    @property
    def active_experts(self) -> int:
        """Return how many experts each token is routed to, or 0 for a dense model."""
        return self.mixtures[0].active if self.mixtures else 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture(Dimensions):
    """Everything that the decoder needs to know to compute a Hugging Face model."""

    family: str  # A model_type of transformers, and a key of `FAMILIES`.
    activation: str
    norm_eps: float
    tied: bool  # Whether the output head shares the token embeddings.
    biased: tuple[str, ...] = ()  # The projections that add a bias.
    norm: str = "rms"  # "rms" is RMSNorm, "shifted" is RMSNorm that scales by 1 + weight, and "layer" is LayerNorm.
    embed_scale: float = 1.0
    residual_scale: float = 1.0  # A factor on the output of a layer's mixer and of its feed-forward part.
    scaled_layers: bool = False  # Whether each layer's output is multiplied by a number that is stored with it.
    layer_input_size: int = 0  # The size of the embedding that each token has for each layer, as in Gemma 4.
    layer_input_vocab: int = 0  # The number of tokens that have such embeddings.
    logit_scale: float = 1.0
    logit_cap: float | None = None


@functools.cache
def weight_table(architecture: Architecture) -> Table:
    """Return the table of an architecture's weights. Matrices are [out, in], and layers are stacked on a first axis."""
    names = FAMILIES[architecture.family].weights
    describe = LayerTable(architecture, names)
    width = architecture.width
    embed = Weight(f"{names.embed}.weight", (architecture.vocab, width), "vocab embed")
    table: Table = {"embed": embed} | describe.norm("norm", names.final_norm, width)
    if not architecture.tied:
        table["head"] = dataclasses.replace(embed, stored_as="lm_head.weight")
    if names.positions:
        table["positions"] = Weight(f"{names.positions}.weight", (architecture.context, width), "_ embed")
    if architecture.layer_input_size:
        size = architecture.depth * architecture.layer_input_size
        rows = architecture.layer_input_vocab
        table["input_embed"] = Weight("model.embed_tokens_per_layer.weight", (rows, size), "vocab embed")
        table["input_projection"] = Weight("model.per_layer_model_projection.weight", (size, width), "_ embed")
        table |= describe.norm("input_norm", "model.per_layer_projection_norm", architecture.layer_input_size)

    table["layers"] = {
        stack_key(name, numbers[0]): dataclasses.replace(
            weight,
            stored_as=f"{names.layer}.{weight.stored_as}",
            shape=(len(numbers), *weight.shape),
            axes=f"_ {weight.axes}",
            layers=numbers,
        )
        for kind, numbers in architecture.kinds.items()
        for name, weight in kind.weights(describe).items()
    }
    return table


def canonical(name: str, config: Config) -> str | None:
    """Return the weight table's name for a checkpoint's tensor, or None if it is not a weight of the language model."""
    if is_of_a_tower(name) or re.search(_DERIVED_TENSORS, name):
        return None
    name = text_only_name(name)
    family = FAMILIES.get(config["model_type"])
    if family is None:
        return name
    if name.startswith(_prediction_layers(config) + family.unused_tensors(config)):
        return None
    prefix = family.weights.optional_prefix
    if prefix and not re.match(rf"(target_)?({prefix}|score|classifier|\w+_head)\.", name):
        return f"{prefix}.{name}"
    return name


def is_of_a_tower(name: str) -> bool:
    """Return whether a tensor of a multimodal checkpoint belongs to an encoder of images or audio."""
    return re.search(_TOWERS, name) is not None


def text_only_name(name: str) -> str:
    """Return a tensor's name without the module in which a multimodal checkpoint keeps its language model."""
    return re.sub(r"(language|text)_model\.", "", name)


def _prediction_layers(config: Config) -> tuple[str, ...]:
    """Return the name prefixes of the multi-token prediction layers, which follow the model's own and do not run."""
    count = config.get("num_nextn_predict_layers") or config.get("num_mtp_layers") or 0
    return "mtp.", *(f"model.layers.{config['num_hidden_layers'] + extra}." for extra in range(count))
