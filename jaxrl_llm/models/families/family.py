"""The record that declares a model family."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from jaxrl_llm.models.layers.feed_forward import Dense
from jaxrl_llm.models.layers.layer import FeedForward, Mixer
from jaxrl_llm.models.layers.layer_table import WeightNames
from jaxrl_llm.models.layers.self_attention import Attention, QkNorm

Config = Mapping[str, Any]  # The contents of a config.json.
Fields = Mapping[str, Any]  # Keyword arguments of `Architecture`.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """How one family of models differs from Llama.

    A multimodal family declares nothing about layers, because its language model has a `model_type` of its own.

    Attributes:
        class_prefix: The start of the family's class names in transformers, such as "Qwen3" in `Qwen3ForCausalLM`.
        renamed_keys: Llama's name for each config key that this family names differently.
        in_version_4: Whether transformers 4.57 has the family, so that an export's config must suit it too.
        version_4_keys: The name that transformers 4 reads for each config key that transformers 5 renamed.
        activation_key: The config key that names the MLP's activation function.
        must_be_off: The config keys that the decoder does not implement. A model that sets one is refused.
        layer_types: The entries that the config key `layer_types` may have.
        sliding_window: Whether the family obeys the config key `sliding_window`.
        partial_rope: Whether the family obeys the config key `partial_rotary_factor`.
        qk_norm: Whether queries and keys are normalised, and if so, each head by itself or all heads together.
        weights: The names of the family's weights.
        mixer: Returns a layer's mixer, given the config, the layer's number, and the attention that the config keys
            of all families describe.
        feed_forward: Returns a layer's feed-forward part, given the config and the layer's number.
        fields: Returns the fields of `Architecture` in which the family differs, given the config.
        unused_tensors: Returns the name prefixes of tensors that a checkpoint may hold although nothing reads them.
        language_model: In a multimodal family, the name of the module that holds the language model.
        processor_template: Whether the chat template of a multimodal family's processor overrules its tokenizer's.
    """

    class_prefix: str
    renamed_keys: Mapping[str, str] = dataclasses.field(default_factory=dict)
    in_version_4: bool = True
    version_4_keys: Mapping[str, str] = dataclasses.field(default_factory=dict)
    activation_key: str = "hidden_act"
    must_be_off: tuple[str, ...] = ()
    layer_types: tuple[str, ...] = ("full_attention", "sliding_attention")
    sliding_window: bool = False
    partial_rope: bool = False
    qk_norm: QkNorm = None
    weights: WeightNames = dataclasses.field(default_factory=WeightNames)
    mixer: Callable[[Config, int, Attention], Mixer] = lambda config, number, attention: attention
    feed_forward: Callable[[Config, int], FeedForward] = lambda config, number: Dense(config["intermediate_size"])
    fields: Callable[[Config], Fields] = lambda config: {}
    unused_tensors: Callable[[Config], tuple[str, ...]] = lambda config: ()
    language_model: str = "language_model"
    processor_template: bool = False
