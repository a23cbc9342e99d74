"""Reading a Hugging Face config into an `Architecture`, which is the first step of opening a model.

This file reads the keys that all families share, and `families.py` declares what is particular to each family.
A setting that the decoder would compute wrongly is refused by name.
"""

import copy
import difflib
import os
from typing import Any

from jaxrl_llm.errors import ConfigError, summary
from jaxrl_llm.models.architecture import Architecture
from jaxrl_llm.models.families import FAMILIES, Config, Family, Fields
from jaxrl_llm.models.rope import Rope

NNX_MODEL_TYPE = "flax_nnx"  # The model_type in a folder that was saved from a user's Flax NNX module.
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_new": "gelu", "gelu_pytorch_tanh": "gelu"}
_SIZES = ("vocab", "width", "mlp", "heads", "kv_heads", "head_size", "context", "layers")


def text_config(config: Config) -> dict[str, Any]:
    """Return the language model's config, with transformers' defaults filled in and outdated keys renamed."""
    model_type = config.get("model_type")
    if model_type == NNX_MODEL_TYPE:
        raise ConfigError(
            "The model was saved from a Flax NNX module, whose code is not in its folder. "
            "Build the module again, and pass it to jr.load as `like`."
        )
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        nearest = difflib.get_close_matches(str(model_type), FAMILIES, n=1)
        hint = f" The nearest family that works is {nearest[0]}." if nearest else ""
        raise ConfigError(
            f"The model's model_type is {model_type!r}, which is not supported.{hint} Supported: {', '.join(FAMILIES)}."
        )
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # transformers would warn that PyTorch is missing.
    from transformers import CONFIG_MAPPING

    try:
        return CONFIG_MAPPING[model_type].from_dict(copy.deepcopy(dict(config))).get_text_config().to_dict()
    except Exception as error:  # transformers' validators raise many types of exception.
        cause = summary(error.__cause__ or error)
        raise ConfigError(f"The model's config.json is not valid ({cause}). Save it again with transformers.") from None


def read_architecture(config: Config) -> Architecture:
    """Return the architecture for a config that `text_config` returned."""
    model_type = config["model_type"]
    family = FAMILIES[model_type]
    for key in family.must_be_off:
        if config.get(key):
            raise ConfigError(
                f"The model's {key} is {config[key]!r}, which is not supported for {model_type}. "
                f"Use a model that does not set {key}."
            )
    config = {family.renamed_keys.get(key, key): value for key, value in config.items()}
    try:
        common = _common_fields(config, family)
        architecture = Architecture(**{**common, **family.fields(config, common)})
    except ConfigError:
        raise
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise ConfigError(f"The model's config.json is not valid ({summary(error)}). Save it again.") from None
    if min(getattr(architecture, size) for size in _SIZES) < 1 or architecture.heads % architecture.kv_heads:
        sizes = ", ".join(f"{size}={getattr(architecture, size)}" for size in _SIZES)
        raise ConfigError(
            f"The model's config.json has sizes that are not positive, or heads that do not divide evenly among the "
            f"KV heads ({sizes}). Correct the file, or save it again with transformers."
        )
    if architecture.experts and not 0 < architecture.active_experts <= architecture.experts:
        raise ConfigError(
            f"The model's num_experts_per_tok is {architecture.active_experts}, but it has {architecture.experts} "
            "experts. Correct its config.json, or save it again with transformers."
        )
    return architecture


def _common_fields(config: Config, family: Family) -> Fields:
    """Return the `Architecture` fields that come from the config keys that all families share."""
    width = config["hidden_size"]
    heads = config["num_attention_heads"]
    activation = config[family.activation_key]
    if activation not in _ACTIVATIONS:
        raise ConfigError(
            f"The model's {family.activation_key} is {activation!r}. Supported: {', '.join(_ACTIVATIONS)}."
        )
    layer_types = config.get("layer_types") or ["sliding_attention"] * config["num_hidden_layers"]
    unknown = set(layer_types) - {"full_attention", "sliding_attention"}
    if unknown:
        raise ConfigError(
            f"The model's layer_types has {unknown.pop()!r}. Only full and sliding attention are supported."
        )

    head_size = config.get("head_dim") or width // heads
    context = config["max_position_embeddings"]
    ropes: tuple[Rope, ...] = ()
    if not family.weights.positions:
        settings = [_rope_settings(config, family, layer_type) for layer_type in layer_types]
        ropes = tuple(Rope.from_config(rope, head_size) for rope in settings)
        context = min(_context(rope, context) for rope in settings)

    window = config.get("sliding_window") if family.sliding_window else None
    windows = tuple(
        window if layer_type == "sliding_attention" and window and window < context else None
        for layer_type in layer_types
    )
    biased: tuple[str, ...] = ()
    if config.get("attention_bias"):
        biased += ("q", "k", "v", "o")
    if config.get("mlp_bias"):
        biased += ("gate", "up", "down")
    return {
        "family": config["model_type"],
        "vocab": config["vocab_size"],
        "width": width,
        "mlp": config.get("intermediate_size"),
        "heads": heads,
        "kv_heads": config.get("num_key_value_heads") or heads,
        "head_size": head_size,
        "context": context,
        "windows": windows,
        "activation": _ACTIVATIONS[activation],
        "attention_scale": head_size**-0.5,
        "norm_eps": config["rms_norm_eps"],
        "tied": config["tie_word_embeddings"],
        "ropes": ropes,
        "biased": biased,
        "qk_norm": family.qk_norm,
    }


def _rope_settings(config: Config, family: Family, layer_type: str) -> Config:
    """Return the RoPE settings of one type of layer, with the scaling factor filled in if the config implies it."""
    parameters = config.get("rope_parameters") or {}  # Gemma 3 and OLMo 3 have an entry for each type of layer.
    rope = dict(parameters.get(layer_type) or parameters)
    if rope.get("partial_rotary_factor", 1) != 1 and not family.partial_rope:
        raise ConfigError(
            f"The model's partial_rotary_factor is {rope['partial_rotary_factor']}, but {config['model_type']} applies "
            "RoPE to whole heads. Use a model whose factor is 1."
        )
    if rope["rope_type"] in ("yarn", "longrope") and not rope.get("factor"):
        rope["factor"] = config["max_position_embeddings"] / rope["original_max_position_embeddings"]
    return rope


def _context(rope: Config, declared: int) -> int:
    """Return the most tokens that a layer with these RoPE settings can read, given max_position_embeddings."""
    if rope["rope_type"] == "yarn":
        return max(declared, int(rope["factor"] * rope["original_max_position_embeddings"]))
    if rope["rope_type"] == "longrope":
        # Past this length transformers changes the frequencies of every token, including those already sampled.
        return min(declared, rope["original_max_position_embeddings"])
    return declared
