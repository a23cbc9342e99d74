"""The Qwen families. Qwen3-Next and Qwen3.5 are hybrids, with recurrent layers between their layers of attention."""

import dataclasses

from jaxrl_llm.models.families.family import Config, Family
from jaxrl_llm.models.layers.feed_forward import Dense, Experts
from jaxrl_llm.models.layers.gated_delta import GatedDelta
from jaxrl_llm.models.layers.layer import FeedForward, Mixer
from jaxrl_llm.models.layers.layer_table import LLAMA_PROJECTIONS, WeightNames, shared_projections
from jaxrl_llm.models.layers.self_attention import Attention
from jaxrl_llm.models.routing import Router

_HYBRID_PROJECTIONS = {
    **LLAMA_PROJECTIONS,
    **shared_projections("mlp.shared_expert"),
    "shared_output_gate": "mlp.shared_expert_gate",
    "delta_out": "linear_attn.out_proj",
}
_SEPARATE_INPUTS = {
    "delta_qkv": "linear_attn.in_proj_qkv",
    "delta_z": "linear_attn.in_proj_z",
    "delta_beta": "linear_attn.in_proj_b",
    "delta_decay": "linear_attn.in_proj_a",
}
_FUSED_INPUTS = {"delta_qkvz": "linear_attn.in_proj_qkvz", "delta_beta_decay": "linear_attn.in_proj_ba"}


def _is_dense(config: Config, number: int) -> bool:
    return number in (config["mlp_only_layers"] or ()) or (number + 1) % config["decoder_sparse_step"] != 0


def _qwen3_moe_feed_forward(config: Config, number: int) -> FeedForward:
    if _is_dense(config, number):
        return Dense(config["intermediate_size"])
    return Experts(
        count=config["num_local_experts"],
        active=config["num_experts_per_tok"],
        size=config["moe_intermediate_size"],
        router=Router(normalise=config["norm_topk_prob"]),
    )


def _hybrid_experts(config: Config, normalise: bool) -> Experts:
    return Experts(
        count=config["num_experts"],
        active=config["num_experts_per_tok"],
        size=config["moe_intermediate_size"],
        router=Router(normalise=normalise),
        shared_size=config["shared_expert_intermediate_size"],
    )


def _qwen3_next_feed_forward(config: Config, number: int) -> FeedForward:
    if _is_dense(config, number) or not config["num_experts"]:
        return Dense(config["intermediate_size"])
    return _hybrid_experts(config, config["norm_topk_prob"])


def _with_mrope(config: Config, attention: Attention, default_sections: list[int], interleaved: bool) -> Attention:
    """Return the attention with multimodal RoPE. As in transformers, the family decides whether it is interleaved."""
    rope = attention.rope
    assert rope is not None
    sections = config["rope_parameters"].get("mrope_section", default_sections)
    split = rope.with_interleaved_sections if interleaved else rope.with_sections
    return attention.replace(rope=split(sections))


def _hybrid_mixer(config: Config, number: int, attention: Attention) -> Mixer:
    if config["layer_types"][number] == "full_attention":
        return attention.replace(gated=True)
    mixer = GatedDelta(
        heads=config["linear_num_key_heads"],
        value_heads=config["linear_num_value_heads"],
        key_size=config["linear_key_head_dim"],
        value_size=config["linear_value_head_dim"],
        taps=config["linear_conv_kernel_dim"],
    )
    if config["hidden_act"] != "silu":
        raise ValueError(f"its hidden_act is {config['hidden_act']!r}, and recurrent layers need 'silu'")
    if min(dataclasses.astuple(mixer)) < 1 or mixer.value_heads % mixer.heads:
        raise ValueError(f"{mixer} has a size below 1, or value heads that do not divide evenly among its heads")
    return mixer


def _qwen3_5_mixer(config: Config, number: int, attention: Attention) -> Mixer:
    return _hybrid_mixer(config, number, _with_mrope(config, attention, [11, 11, 10], interleaved=True))


_QWEN2 = Family(class_prefix="Qwen2", sliding_window=True, fields=lambda config: {"biased": ("q", "k", "v")})
_QWEN3_5 = Family(
    class_prefix="Qwen3_5Text",
    in_version_4=False,
    layer_types=("full_attention", "linear_attention"),
    partial_rope=True,
    qk_norm="per_head",
    weights=WeightNames(projections=_HYBRID_PROJECTIONS | _SEPARATE_INPUTS),
    mixer=_qwen3_5_mixer,
    fields=lambda config: {"norm": "shifted"},
)

FAMILIES = {
    "qwen2": _QWEN2,
    "qwen2_5_vl": Family(class_prefix="Qwen2_5_VL", processor_template=True),
    "qwen2_5_vl_text": dataclasses.replace(
        _QWEN2,
        class_prefix="Qwen2_5_VLText",
        mixer=lambda config, number, attention: _with_mrope(config, attention, [16, 24, 24], interleaved=False),
    ),
    "qwen3": Family(class_prefix="Qwen3", sliding_window=True, qk_norm="per_head"),
    "qwen3_vl": Family(class_prefix="Qwen3VL", processor_template=True),
    "qwen3_vl_text": Family(
        class_prefix="Qwen3VLText",
        qk_norm="per_head",
        mixer=lambda config, number, attention: _with_mrope(config, attention, [24, 20, 20], interleaved=True),
    ),
    "qwen3_moe": Family(
        class_prefix="Qwen3Moe",
        version_4_keys={"num_local_experts": "num_experts"},
        sliding_window=True,
        qk_norm="per_head",
        feed_forward=_qwen3_moe_feed_forward,
    ),
    "qwen3_next": dataclasses.replace(
        _QWEN3_5,
        class_prefix="Qwen3Next",
        in_version_4=True,
        weights=WeightNames(projections=_HYBRID_PROJECTIONS | _FUSED_INPUTS),
        mixer=_hybrid_mixer,
        feed_forward=_qwen3_next_feed_forward,
    ),
    "qwen3_5": Family(class_prefix="Qwen3_5"),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe": Family(class_prefix="Qwen3_5Moe"),
    "qwen3_5_moe_text": dataclasses.replace(
        _QWEN3_5,
        class_prefix="Qwen3_5MoeText",
        feed_forward=lambda config, number: _hybrid_experts(config, normalise=True),
    ),
}
