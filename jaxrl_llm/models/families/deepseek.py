"""DeepSeek-V3 and GLM-4.5, which have dense first layers and then layers of shared and sigmoid-routed experts."""

from jaxrl_llm.models.families.family import Config, Family
from jaxrl_llm.models.layers.feed_forward import Dense, Experts
from jaxrl_llm.models.layers.latent_attention import LatentAttention
from jaxrl_llm.models.layers.layer import FeedForward
from jaxrl_llm.models.layers.layer_table import LLAMA_PROJECTIONS, WeightNames, shared_projections
from jaxrl_llm.models.layers.self_attention import Attention
from jaxrl_llm.models.rope import yarn_magnitude
from jaxrl_llm.models.routing import Router

_PROJECTIONS = LLAMA_PROJECTIONS | shared_projections("mlp.shared_experts")
_LATENT_PROJECTIONS = {
    "q_down": "self_attn.q_a_proj",
    "q_up": "self_attn.q_b_proj",
    "kv_down": "self_attn.kv_a_proj_with_mqa",
    "kv_up": "self_attn.kv_b_proj",
}


def _feed_forward(config: Config, number: int) -> FeedForward:
    if number < (config["first_k_dense_replace"] or 0):
        return Dense(config["intermediate_size"])
    router = Router(
        normalise=bool(config["norm_topk_prob"]),
        sigmoid=True,
        groups=config["n_group"] or 1,
        chosen_groups=config["topk_group"] or 1,
        scale=config["routed_scaling_factor"],
    )
    if config["n_routed_experts"] % router.groups:
        raise ValueError(f"its {config['n_routed_experts']} experts cannot form n_group={router.groups} equal groups")
    return Experts(
        count=config["n_routed_experts"],
        active=config["num_experts_per_tok"],
        size=config["moe_intermediate_size"],
        router=router,
        shared_size=config["n_shared_experts"] * config["moe_intermediate_size"],
    )


def _latent_attention(config: Config, number: int, attention: Attention) -> LatentAttention:
    scale = (config["qk_nope_head_dim"] + config["qk_rope_head_dim"]) ** -0.5
    rope = config["rope_parameters"]
    if rope["rope_type"] != "default" and rope.get("mscale_all_dim"):
        scale *= yarn_magnitude(rope["factor"], rope["mscale_all_dim"]) ** 2
    return LatentAttention(
        heads=attention.heads,
        kv_heads=1,
        head_size=config["kv_lora_rank"] + config["qk_rope_head_dim"],
        scale=scale,
        rope=attention.rope,
        rank=config["kv_lora_rank"],
        query_rank=config["q_lora_rank"],
        key_size=config["qk_nope_head_dim"],
        value_size=config["v_head_dim"],
        interleaved_rope=bool(config["rope_interleave"]),
    )


def _glm4_moe_mixer(config: Config, number: int, attention: Attention) -> Attention:
    return attention.replace(qk_norm="per_head" if config["use_qk_norm"] else None)


FAMILIES = {
    "deepseek_v3": Family(
        class_prefix="DeepseekV3",
        weights=WeightNames(projections=_PROJECTIONS | _LATENT_PROJECTIONS),
        mixer=_latent_attention,
        feed_forward=_feed_forward,
        fields=lambda config: {"biased": ("q_down", "kv_down", "o") if config["attention_bias"] else ()},
    ),
    "glm4_moe": Family(
        class_prefix="Glm4Moe",
        partial_rope=True,
        weights=WeightNames(projections=_PROJECTIONS),
        mixer=_glm4_moe_mixer,
        feed_forward=_feed_forward,
        fields=lambda config: {"biased": ("q", "k", "v") if config["attention_bias"] else ()},
    ),
}
