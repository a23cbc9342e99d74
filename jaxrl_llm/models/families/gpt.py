"""OpenAI's open models: GPT-2 and gpt-oss."""

from jaxrl_llm.models.families.family import Config, Family
from jaxrl_llm.models.layers.feed_forward import ClampedSwiglu, Dense, Experts
from jaxrl_llm.models.layers.layer_table import WeightNames
from jaxrl_llm.models.layers.self_attention import Attention
from jaxrl_llm.models.routing import Router


def _gpt2_mixer(config: Config, number: int, attention: Attention) -> Attention:
    head_size = config["hidden_size"] // attention.heads
    scale = head_size**-0.5 if config["scale_attn_weights"] else 1.0
    return attention.replace(kv_heads=attention.heads, head_size=head_size, scale=scale)


def _gpt_oss_experts(config: Config, number: int) -> Experts:
    return Experts(
        count=config["num_local_experts"],
        active=config["num_experts_per_tok"],
        size=config["intermediate_size"],
        router=Router(normalise=True),
        biased=True,
        # Older versions of transformers fix both numbers at these values, and have no keys for them.
        clamped=ClampedSwiglu(config.get("swiglu_limit", 7.0), config.get("swiglu_alpha", 1.702)),
    )


FAMILIES = {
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
        weights=WeightNames(
            embed="transformer.wte",
            positions="transformer.wpe",
            final_norm="transformer.ln_f",
            layer="transformer.h.{}",
            norms={"attention_norm": "ln_1", "mlp_norm": "ln_2"},
            projections={"o": "attn.c_proj", "up": "mlp.c_fc", "down": "mlp.c_proj", "qkv": "attn.c_attn"},
            transposed=True,
            token_classifier="classifier",
            optional_prefix="transformer",
        ),
        mixer=_gpt2_mixer,
        feed_forward=lambda config, number: Dense(config["n_inner"] or 4 * config["hidden_size"]),
        fields=lambda config: {"norm": "layer", "biased": ("qkv", "o", "up", "down")},
    ),
    "gpt_oss": Family(
        class_prefix="GptOss",
        sliding_window=True,
        weights=WeightNames(router="mlp.router", fusion="interleaved"),
        mixer=lambda config, number, attention: attention.replace(sinks=True),
        feed_forward=_gpt_oss_experts,
    ),
}
