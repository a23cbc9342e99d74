"""The supported model families, with one declaration for each.

A `Family` says how a `model_type` of transformers differs from Llama: in the keys of its config, in its norms, in the
names of its weights and in the fields of its `Architecture`. To add a family that the decoder can already compute, add
one entry to `FAMILIES`, at the end of this file.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from jaxrl_llm.errors import ConfigError
from jaxrl_llm.models.rope import Rope, yarn_magnitude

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
QkNorm = Literal["per_head", "all_heads"] | None


class LatentAttention(NamedTuple):
    """The sizes of multi-head latent attention, in which all heads' keys and values come from one short vector."""

    rank: int  # The size of that vector.
    query_rank: int | None  # The size of a like vector for the queries, or None if they are projected directly.
    key_size: int  # The features of a head's key that come from the vector.
    rope_size: int  # The further features of a key, which RoPE rotates and all heads share.
    value_size: int
    interleaved_rope: bool  # Whether RoPE pairs neighbouring features, and not the two halves.


class SigmoidRouting(NamedTuple):
    """DeepSeek-V3's router (arXiv:2412.19437), which scores experts by a sigmoid and chooses in the best groups."""

    groups: int
    chosen_groups: int
    scale: float  # A factor on the gates.


@dataclasses.dataclass(frozen=True, kw_only=True)
class WeightNames:
    """The names of a family's modules in a Hugging Face checkpoint. The defaults are Llama's.

    Attributes:
        embed: The token embeddings.
        positions: The learned position embeddings. A family that has them does not use RoPE.
        final_norm: The norm after the last layer.
        layer: One layer, with {} for its index.
        projections: The module of each of a layer's projections. "qkv" stands for "q", "k" and "v" in one matrix,
            and "gate_up" for "gate" and "up". An MLP with no gate is not gated.
        router: The router of a mixture of experts.
        experts: The modules of an expert's gate, up and down projections, with {} for the expert's index.
        transposed: Whether the projections are stored as [in, out], and not as [out, in].
        token_classifier: The head of the family's `ForTokenClassification` class.
        optional_prefix: A first part of the names above that some checkpoints leave out.
    """

    embed: str = "model.embed_tokens"
    positions: str | None = None
    final_norm: str = "model.norm"
    layer: str = "model.layers.{}"
    projections: Mapping[str, str] = dataclasses.field(default_factory=LLAMA_PROJECTIONS.copy)
    router: str = "mlp.gate"
    experts: tuple[str, ...] = ("mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj", "mlp.experts.{}.down_proj")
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
        partial_rope: Whether the family obeys the config key `partial_rotary_factor`.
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
    partial_rope: bool = False
    norms: Mapping[str, str] = dataclasses.field(default_factory=PRE_NORMS.copy)
    qk_norm: QkNorm = None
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


def _mixtral_fields(config: Config, common: Fields) -> Fields:
    return {
        "experts": config["num_local_experts"],
        "active_experts": config["num_experts_per_tok"],
        "normalise_gates": True,
        "biased": (),
    }


def _ministral3_fields(config: Config, common: Fields) -> Fields:
    settings = config["rope_parameters"]
    growth = (float(settings["llama_4_scaling_beta"]), int(settings["original_max_position_embeddings"]))
    return {"ropes": tuple(rope._replace(query_growth=growth) for rope in common["ropes"]), "biased": ()}


def _granite_fields(config: Config, common: Fields) -> Fields:
    return {
        "embed_scale": config["embedding_multiplier"],
        "attention_scale": config["attention_multiplier"],
        "residual_scale": config["residual_multiplier"],
        "logit_scale": 1 / config["logits_scaling"],
    }


def _deepseek_experts(config: Config, common: Fields) -> Fields:
    """Return the fields for dense first layers, and then layers of shared and sigmoid-routed experts."""
    dense_layers = config["first_k_dense_replace"] or 0
    if dense_layers >= config["num_hidden_layers"]:
        return {}
    routing = SigmoidRouting(config["n_group"] or 1, config["topk_group"] or 1, config["routed_scaling_factor"])
    if config["n_routed_experts"] % routing.groups:
        raise ValueError(f"its {config['n_routed_experts']} experts cannot form n_group={routing.groups} equal groups")
    return {
        "mlp": config["moe_intermediate_size"],
        "experts": config["n_routed_experts"],
        "active_experts": config["num_experts_per_tok"],
        "shared_mlp": config["n_shared_experts"] * config["moe_intermediate_size"],
        "dense_layers": dense_layers,
        "dense_mlp": common["mlp"],
        "normalise_gates": bool(config["norm_topk_prob"]),
        "sigmoid_routing": routing,
    }


def _glm4_moe_fields(config: Config, common: Fields) -> Fields:
    return {
        **_deepseek_experts(config, common),
        "biased": ("q", "k", "v") if config["attention_bias"] else (),
        "qk_norm": "per_head" if config["use_qk_norm"] else None,
    }


def _deepseek_v3_fields(config: Config, common: Fields) -> Fields:
    latent = LatentAttention(
        rank=config["kv_lora_rank"],
        query_rank=config["q_lora_rank"],
        key_size=config["qk_nope_head_dim"],
        rope_size=config["qk_rope_head_dim"],
        value_size=config["v_head_dim"],
        interleaved_rope=bool(config["rope_interleave"]),
    )
    scale = (latent.key_size + latent.rope_size) ** -0.5
    rope = config["rope_parameters"]
    if rope["rope_type"] != "default" and rope.get("mscale_all_dim"):
        scale *= yarn_magnitude(rope["factor"], rope["mscale_all_dim"]) ** 2
    return {
        **_deepseek_experts(config, common),
        "latent": latent,
        "kv_heads": 1,
        "head_size": latent.rank + latent.rope_size,
        "attention_scale": scale,
        "biased": ("q_down", "kv_down", "o") if config["attention_bias"] else (),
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
    # This is a Mistral with a vision tower. Its language model is a "mistral" or a "ministral3".
    "mistral3": Family(class_prefix="Mistral3"),
    "ministral3": Family(
        class_prefix="Ministral3",
        must_be_off=("layer_types",),
        sliding_window=True,
        fields=_ministral3_fields,
    ),
    "mixtral": Family(
        class_prefix="Mixtral",
        must_be_off=("layer_types",),
        sliding_window=True,
        weights=WeightNames(
            router="block_sparse_moe.gate",
            experts=tuple(f"block_sparse_moe.experts.{{}}.{name}" for name in ("w1", "w3", "w2")),
        ),
        fields=_mixtral_fields,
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
    "olmo3": Family(class_prefix="Olmo3", sliding_window=True, norms=POST_NORMS, qk_norm="all_heads"),
    "phi3": Family(
        class_prefix="Phi3",
        must_be_off=("layer_types",),
        sliding_window=True,
        partial_rope=True,
        weights=WeightNames(
            projections={
                "qkv": "self_attn.qkv_proj",
                "o": "self_attn.o_proj",
                "gate_up": "mlp.gate_up_proj",
                "down": "mlp.down_proj",
            }
        ),
        fields=lambda config, common: {"biased": ()},
    ),
    "granite": Family(class_prefix="Granite", fields=_granite_fields),
    "glm4_moe": Family(class_prefix="Glm4Moe", partial_rope=True, fields=_glm4_moe_fields),
    "deepseek_v3": Family(
        class_prefix="DeepseekV3",
        weights=WeightNames(
            projections={
                "q": "self_attn.q_proj",
                "q_down": "self_attn.q_a_proj",
                "q_up": "self_attn.q_b_proj",
                "kv_down": "self_attn.kv_a_proj_with_mqa",
                "kv_up": "self_attn.kv_b_proj",
                **{name: LLAMA_PROJECTIONS[name] for name in ("o", "gate", "up", "down")},
            }
        ),
        fields=_deepseek_v3_fields,
    ),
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
