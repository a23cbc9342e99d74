"""Llama, and the families that differ little from it: SmolLM3, Mistral, Mixtral, OLMo, Phi-3 and Granite."""

from jaxrl_llm.models.families.family import Config, Family, Fields
from jaxrl_llm.models.layers.feed_forward import Experts
from jaxrl_llm.models.layers.layer_table import POST_NORMS, WeightNames
from jaxrl_llm.models.layers.self_attention import Attention
from jaxrl_llm.models.rope import Rope
from jaxrl_llm.models.routing import Router


def _without_biases(config: Config) -> Fields:
    return {"biased": ()}


def _smollm3_mixer(config: Config, number: int, attention: Attention) -> Attention:
    uses_rope = config["no_rope_layers"][number]  # Despite its name, this key is 1 for a layer that does use RoPE.
    return attention if uses_rope else attention.replace(rope=Rope((0.0,) * (attention.head_size // 2)))


def _ministral3_mixer(config: Config, number: int, attention: Attention) -> Attention:
    assert attention.rope is not None
    settings = config["rope_parameters"]
    growth = (float(settings["llama_4_scaling_beta"]), int(settings["original_max_position_embeddings"]))
    return attention.replace(rope=attention.rope._replace(query_growth=growth))


def _mixtral_experts(config: Config, number: int) -> Experts:
    return Experts(
        count=config["num_local_experts"],
        active=config["num_experts_per_tok"],
        size=config["intermediate_size"],
        router=Router(normalise=True),
    )


def _granite_fields(config: Config) -> Fields:
    return {
        "embed_scale": config["embedding_multiplier"],
        "residual_scale": config["residual_multiplier"],
        "logit_scale": 1 / config["logits_scaling"],
    }


FAMILIES = {
    "llama": Family(class_prefix="Llama"),
    "smollm3": Family(class_prefix="SmolLM3", sliding_window=True, mixer=_smollm3_mixer),
    # These two are a Llama with a vision tower.
    "idefics3": Family(class_prefix="Idefics3", language_model="text_model", processor_template=True),
    "smolvlm": Family(class_prefix="SmolVLM", language_model="text_model", processor_template=True),
    "mistral": Family(
        class_prefix="Mistral", must_be_off=("layer_types",), sliding_window=True, fields=_without_biases
    ),
    # This is a Mistral with a vision tower. Its language model is a "mistral" or a "ministral3".
    "mistral3": Family(class_prefix="Mistral3"),
    "ministral3": Family(
        class_prefix="Ministral3",
        must_be_off=("layer_types",),
        sliding_window=True,
        mixer=_ministral3_mixer,
        fields=_without_biases,
    ),
    "mixtral": Family(
        class_prefix="Mixtral",
        must_be_off=("layer_types",),
        sliding_window=True,
        weights=WeightNames(
            router="block_sparse_moe.gate", experts="block_sparse_moe.experts", expert_projections=("w1", "w3", "w2")
        ),
        feed_forward=_mixtral_experts,
        fields=_without_biases,
    ),
    "olmo2": Family(class_prefix="Olmo2", qk_norm="all_heads", weights=WeightNames(norms=POST_NORMS)),
    "olmo3": Family(
        class_prefix="Olmo3", sliding_window=True, qk_norm="all_heads", weights=WeightNames(norms=POST_NORMS)
    ),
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
        fields=_without_biases,
    ),
    "granite": Family(
        class_prefix="Granite",
        mixer=lambda config, number, attention: attention.replace(scale=config["attention_multiplier"]),
        fields=_granite_fields,
    ),
}
