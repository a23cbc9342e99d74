"""The supported model families, with one declaration for each.

A `Family` says how a `model_type` of transformers differs from Llama: in the keys of its config, in its norms, in the
names of its weights and in the fields of its `Architecture`. To add a family that the decoder can already compute, add
one entry to `FAMILIES`, at the end of this file.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal

from jaxrl_llm.errors import ConfigError
from jaxrl_llm.models.rope import Rope

Config = Mapping[str, Any]  # The contents of a config.json.
Fields = Mapping[str, Any]  # Keyword arguments of `Architecture`.

# Each of these maps the decoder's name for a norm to the norm's module in a layer of a Hugging Face checkpoint.
# The decoder applies "attention_norm" and "mlp_norm" to a block's input, and the two "post" norms to its output.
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


@dataclasses.dataclass(frozen=True, kw_only=True)
class WeightNames:
    """The names of a family's modules in a Hugging Face checkpoint. The defaults are Llama's.

    Attributes:
        embed: The token embeddings.
        positions: The learned position embeddings. A family that has them does not use RoPE.
        final_norm: The norm after the last layer.
        layer: One layer, with {} for its index.
        projections: The module of each of a layer's projections. "qkv" stands for "q", "k" and "v" in one matrix.
            An MLP without "gate" is not gated.
        transposed: Whether the projections are stored as [in, out], and not as [out, in].
        token_classifier: The head of the family's `ForTokenClassification` class.
        optional_prefix: A first part of the names above that some checkpoints leave out.
    """

    embed: str = "model.embed_tokens"
    positions: str | None = None
    final_norm: str = "model.norm"
    layer: str = "model.layers.{}"
    projections: Mapping[str, str] = dataclasses.field(default_factory=LLAMA_PROJECTIONS.copy)
    transposed: bool = False
    token_classifier: str = "score"
    optional_prefix: str | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """How one family of models differs from Llama.

    Attributes:
        class_prefix: The start of the family's class names in transformers, such as "Qwen3" in `Qwen3ForCausalLM`.
        renamed_keys: Llama's name for each config key that this family names differently.
        version_4_keys: The name that transformers 4 reads for each config key that transformers 5 renamed.
        activation_key: The config key that names the MLP's activation function.
        must_be_off: The config keys that the decoder does not implement. A model that sets one is refused.
        sliding_window: Whether the family obeys the config key `sliding_window`.
        norms: The norms of a layer, such as `PRE_NORMS`.
        qk_norm: Whether queries and keys are normalised, and if so, each head by itself or all heads together.
        weights: The names of the family's weights.
        fields: Returns the `Architecture` fields in which the family differs. It receives the config, and the fields
            that were read from the keys that all families share.
    """

    class_prefix: str
    renamed_keys: Mapping[str, str] = dataclasses.field(default_factory=dict)
    version_4_keys: Mapping[str, str] = dataclasses.field(default_factory=dict)
    activation_key: str = "hidden_act"
    must_be_off: tuple[str, ...] = ()
    sliding_window: bool = False
    norms: Mapping[str, str] = dataclasses.field(default_factory=PRE_NORMS.copy)
    qk_norm: Literal["per_head", "all_heads"] | None = None
    weights: WeightNames = dataclasses.field(default_factory=WeightNames)
    fields: Callable[[Config, Fields], Fields] = lambda config, common: {}


def _smollm3_fields(config: Config, common: Fields) -> Fields:
    uses_rope = config["no_rope_layers"]  # Despite its name, this key is 1 for each layer that does use RoPE.
    no_rotation = Rope((0.0,) * (common["head_size"] // 2))
    return {"ropes": tuple(rope if uses_rope[layer] else no_rotation for layer, rope in enumerate(common["ropes"]))}


def _qwen3_moe_fields(config: Config, common: Fields) -> Fields:
    if config["decoder_sparse_step"] != 1:
        raise ConfigError(
            f"The model's decoder_sparse_step is {config['decoder_sparse_step']!r}, so some of its layers have no "
            "experts. Only experts in every layer are supported. Use a model whose decoder_sparse_step is 1."
        )
    return {
        "mlp": config["moe_intermediate_size"],
        "experts": config["num_local_experts"],
        "active_experts": config["num_experts_per_tok"],
        "normalise_gates": config["norm_topk_prob"],
    }


def _gemma_fields(config: Config, common: Fields) -> Fields:
    return {
        "norm": "shifted",
        "embed_scale": common["width"] ** 0.5,
        "attention_scale": config["query_pre_attn_scalar"] ** -0.5,
        "attention_cap": config["attn_logit_softcapping"],
        "logit_cap": config["final_logit_softcapping"],
    }


def _gpt2_fields(config: Config, common: Fields) -> Fields:
    return {
        "norm": "layer",
        "kv_heads": common["heads"],
        "head_size": common["width"] // common["heads"],
        "mlp": config["n_inner"] or 4 * common["width"],
        "biased": ("qkv", "o", "up", "down"),
        "attention_scale": common["attention_scale"] if config["scale_attn_weights"] else 1.0,
    }


# The keys are values of `model_type` in a config.json.
FAMILIES: Mapping[str, Family] = {
    "llama": Family(class_prefix="Llama"),
    "smollm3": Family(class_prefix="SmolLM3", sliding_window=True, fields=_smollm3_fields),
    "mistral": Family(
        class_prefix="Mistral",
        must_be_off=("layer_types",),
        sliding_window=True,
        fields=lambda config, common: {"biased": ()},
    ),
    "qwen2": Family(
        class_prefix="Qwen2",
        sliding_window=True,
        fields=lambda config, common: {"biased": ("q", "k", "v")},
    ),
    "qwen3": Family(class_prefix="Qwen3", sliding_window=True, qk_norm="per_head"),
    "qwen3_moe": Family(
        class_prefix="Qwen3Moe",
        version_4_keys={"num_local_experts": "num_experts"},
        must_be_off=("mlp_only_layers",),
        sliding_window=True,
        qk_norm="per_head",
        fields=_qwen3_moe_fields,
    ),
    "gemma2": Family(
        class_prefix="Gemma2",
        activation_key="hidden_activation",
        must_be_off=("use_bidirectional_attention",),
        sliding_window=True,
        norms=PRE_AND_POST_NORMS,
        fields=_gemma_fields,
    ),
    # This is Gemma 3 with a vision tower. Only its language model is loaded, and that is a "gemma3_text".
    "gemma3": Family(class_prefix="Gemma3"),
    "gemma3_text": Family(
        class_prefix="Gemma3Text",
        activation_key="hidden_activation",
        must_be_off=("use_bidirectional_attention", "attn_logit_softcapping"),
        sliding_window=True,
        norms=PRE_AND_POST_NORMS,
        qk_norm="per_head",
        fields=_gemma_fields,
    ),
    "olmo2": Family(class_prefix="Olmo2", norms=POST_NORMS, qk_norm="all_heads"),
    "gpt2": Family(
        class_prefix="GPT2",
        renamed_keys={
            "n_embd": "hidden_size",
            "n_head": "num_attention_heads",
            "n_layer": "num_hidden_layers",
            "n_positions": "max_position_embeddings",
            "layer_norm_epsilon": "rms_norm_eps",
        },
        activation_key="activation_function",
        must_be_off=("add_cross_attention", "scale_attn_by_inverse_layer_idx"),
        norms={"attention_norm": "ln_1", "mlp_norm": "ln_2"},
        weights=WeightNames(
            embed="transformer.wte",
            positions="transformer.wpe",
            final_norm="transformer.ln_f",
            layer="transformer.h.{}",
            projections={"o": "attn.c_proj", "up": "mlp.c_fc", "down": "mlp.c_proj", "qkv": "attn.c_attn"},
            transposed=True,
            token_classifier="classifier",
            optional_prefix="transformer",
        ),
        fields=_gpt2_fields,
    ),
}
