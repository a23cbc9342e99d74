"""The Gemma families."""

from jaxrl_llm.errors import ConfigError
from jaxrl_llm.models.families.family import Config, Family, Fields
from jaxrl_llm.models.layers.feed_forward import Dense, ParallelExperts
from jaxrl_llm.models.layers.layer import FeedForward
from jaxrl_llm.models.layers.layer_table import LLAMA_PROJECTIONS, PRE_AND_POST_NORMS, WeightNames, shared_projections
from jaxrl_llm.models.layers.self_attention import Attention
from jaxrl_llm.models.routing import Router

_GEMMA4_PROJECTIONS = {
    **LLAMA_PROJECTIONS,
    **shared_projections("mlp"),
    "input_gate": "per_layer_input_gate",
    "input_out": "per_layer_projection",
}


def _gemma_mixer(config: Config, number: int, attention: Attention) -> Attention:
    return attention.replace(scale=config["query_pre_attn_scalar"] ** -0.5, cap=config["attn_logit_softcapping"])


def _gemma_fields(config: Config) -> Fields:
    return {
        "norm": "shifted",
        "embed_scale": config["hidden_size"] ** 0.5,
        "logit_cap": config["final_logit_softcapping"],
    }


def _gemma3_fields(config: Config) -> Fields:
    return {**_gemma_fields(config), "two_way_images": True}


def _sources(config: Config) -> dict[int, int]:
    """Return the layer whose keys and values each of the last layers reads: the nearest of its type that has any."""
    depth = config["num_hidden_layers"]
    first_reader = depth - (config.get("num_kv_shared_layers") or 0)
    types = config.get("layer_types") or ()
    last_of_type = {layer_type: number for number, layer_type in enumerate(types[:first_reader])}
    return {number: last_of_type[types[number]] for number in range(first_reader, len(types))}


def _gemma4_mixer(config: Config, number: int, attention: Attention) -> Attention:
    sources = _sources(config)
    return attention.replace(
        scale=1.0,
        value_norm=True,
        keys_are_values=config["attention_k_eq_v"] and config["layer_types"][number] == "full_attention",
        source=sources.get(number),
        shared_as=number if number in sources.values() else None,
    )


def _gemma4_feed_forward(config: Config, number: int) -> FeedForward:
    is_wide = config["use_double_wide_mlp"] and number in _sources(config)
    size = config["intermediate_size"] * (2 if is_wide else 1)
    if not config["enable_moe_block"]:
        return Dense(size)
    return ParallelExperts(
        count=config["num_experts"],
        active=config["top_k_experts"],
        size=config["moe_intermediate_size"],
        router=Router(normalise=True),
        shared_size=size,
    )


def _gemma4_fields(config: Config) -> Fields:
    if config["use_bidirectional_attention"] == "all":
        raise ConfigError(
            "The model's use_bidirectional_attention is 'all', so its text attends to later tokens and it cannot "
            "generate. Use a causal model."
        )
    input_size = config["hidden_size_per_layer_input"] or 0
    input_vocab = config["vocab_size_per_layer_input"]
    if input_size and input_vocab < config["vocab_size"]:
        raise ConfigError(
            f"The model's vocab_size_per_layer_input is {input_vocab}, so some of its {config['vocab_size']} tokens "
            "have no per-layer embedding. Resize both embeddings together."
        )
    return {
        **_gemma_fields(config),
        "norm": "rms",
        "scaled_layers": True,
        "layer_input_size": input_size,
        "layer_input_vocab": input_vocab,
    }


def _gemma4_unused_tensors(config: Config) -> tuple[str, ...]:
    """Return the key and value weights that published checkpoints store for the layers that read another's."""
    return tuple(f"model.layers.{number}.self_attn.{name}_" for number in _sources(config) for name in ("k", "v"))


FAMILIES = {
    "gemma2": Family(
        class_prefix="Gemma2",
        activation_key="hidden_activation",
        must_be_off=("use_bidirectional_attention",),
        sliding_window=True,
        weights=WeightNames(norms=PRE_AND_POST_NORMS),
        mixer=_gemma_mixer,
        fields=_gemma_fields,
    ),
    "gemma3": Family(class_prefix="Gemma3"),
    "gemma3_text": Family(
        class_prefix="Gemma3Text",
        activation_key="hidden_activation",
        must_be_off=("use_bidirectional_attention", "attn_logit_softcapping"),
        sliding_window=True,
        qk_norm="per_head",
        weights=WeightNames(norms=PRE_AND_POST_NORMS),
        mixer=_gemma_mixer,
        fields=_gemma3_fields,
    ),
    "gemma4": Family(class_prefix="Gemma4"),
    "gemma4_text": Family(
        class_prefix="Gemma4Text",
        in_version_4=False,
        activation_key="hidden_activation",
        sliding_window=True,
        qk_norm="per_head",
        weights=WeightNames(
            norms=PRE_AND_POST_NORMS,
            projections=_GEMMA4_PROJECTIONS,
            router="router.proj",
            experts="experts",
            fusion="concatenated",
        ),
        mixer=_gemma4_mixer,
        feed_forward=_gemma4_feed_forward,
        fields=_gemma4_fields,
        unused_tensors=_gemma4_unused_tensors,
    ),
}
