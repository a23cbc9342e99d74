"""Reading a Hugging Face config into an `Architecture`, which is the first step of opening a model.

This file reads the keys that all families share, and `families/` declares what is particular to each family.
A setting that the decoder would compute wrongly is refused by name.
"""

import copy
import difflib
import json
import os
from pathlib import Path
from typing import Any

from jaxrl_llm.errors import ConfigError, summary
from jaxrl_llm.models.architecture import Architecture
from jaxrl_llm.models.families import FAMILIES
from jaxrl_llm.models.families.family import Config, Family, Fields
from jaxrl_llm.models.layers.layer import Layer
from jaxrl_llm.models.layers.self_attention import Attention
from jaxrl_llm.models.rope import Rope

NNX_MODEL_TYPE = "flax_nnx"  # The model_type in a folder that was saved from a user's Flax NNX module.
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_new": "gelu", "gelu_pytorch_tanh": "gelu"}


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in a file, or raise `ConfigError` if the file holds none."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"{path} cannot be read ({summary(error)}). Download or save it again.") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{path} does not hold a JSON object. Download or save it again.")
    return content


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
        whole = CONFIG_MAPPING[model_type].from_dict(copy.deepcopy(dict(config)))
        text = whole.get_text_config().to_dict()
    except Exception as error:  # transformers' validators raise many types of exception.
        cause = summary(error.__cause__ or error)
        raise ConfigError(f"The model's config.json is not valid ({cause}). Save it again with transformers.") from None
    if not getattr(whole, "tie_word_embeddings", True):  # A multimodal model's own key overrules its language model's.
        text["tie_word_embeddings"] = False
    text.setdefault("tie_word_embeddings", getattr(whole, "tie_word_embeddings", False))  # Qwen's VL models lack it.
    return text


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
        architecture = Architecture(**{**_common_fields(config, family), **family.fields(config)})
    except ConfigError:
        raise
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise ConfigError(f"The model's config.json is not valid ({summary(error)}). Save it again.") from None
    _check_sizes(architecture)
    return architecture


def _check_sizes(architecture: Architecture) -> None:
    """Raise `ConfigError` if the sizes cannot describe a model."""
    if architecture.layers and not architecture.attentions:
        raise ConfigError(
            "The model's layer_types has no layer of attention. Only hybrids of recurrent layers and attention are "
            "supported. Use such a model."
        )
    sizes = {name: getattr(architecture, name) for name in ("vocab", "width", "context", "depth")}
    groups_are_even = True
    for layer in architecture.kinds:
        sizes["mlp"] = min(layer.feed_forward.size, sizes.get("mlp", layer.feed_forward.size))
        if isinstance(layer.mixer, Attention) and groups_are_even and min(sizes.values()) > 0:
            sizes |= {name: getattr(layer.mixer, name) for name in ("heads", "kv_heads", "head_size")}
            groups_are_even = layer.mixer.heads % layer.mixer.kv_heads == 0
    if min(sizes.values()) < 1 or not groups_are_even:
        listed = ", ".join(f"{name}={size}" for name, size in sizes.items())
        raise ConfigError(
            f"The model's config.json has sizes that are not positive, or heads that do not divide evenly among the "
            f"KV heads ({listed}). Correct the file, or save it again with transformers."
        )
    if architecture.mixtures and not 0 < architecture.active_experts <= architecture.experts:
        raise ConfigError(
            f"The model's num_experts_per_tok is {architecture.active_experts}, but it has {architecture.experts} "
            "experts. Correct its config.json, or save it again with transformers."
        )


def _common_fields(config: Config, family: Family) -> Fields:
    """Return the `Architecture` fields that come from the config keys that all families share."""
    activation = config[family.activation_key]
    if activation not in _ACTIVATIONS:
        raise ConfigError(
            f"The model's {family.activation_key} is {activation!r}. Supported: {', '.join(_ACTIVATIONS)}."
        )
    layer_types = config.get("layer_types") or ["sliding_attention"] * config["num_hidden_layers"]
    unknown = set(layer_types) - set(family.layer_types)
    if unknown:
        raise ConfigError(
            f"The model's layer_types has {unknown.pop()!r}. Only {' and '.join(family.layer_types)} are supported "
            f"for {config['model_type']}."
        )

    context = config["max_position_embeddings"]
    if not family.weights.positions:
        context = min(_context(_rope_settings(config, family, layer_type), context) for layer_type in layer_types)
    overrides = {int(number): keys for number, keys in (config.get("per_layer_config") or {}).items()}
    layers = []
    for number, layer_type in enumerate(layer_types):
        own = {**config, **overrides.get(number, {})}
        attention = _attention(own, family, layer_type, context)
        layers.append(Layer(family.mixer(own, number, attention), family.feed_forward(own, number)))

    biased: tuple[str, ...] = ()
    if config.get("attention_bias"):
        biased += ("q", "k", "v", "o")
    if config.get("mlp_bias"):
        biased += ("gate", "up", "down")
    return {
        "family": config["model_type"],
        "vocab": config["vocab_size"],
        "width": config["hidden_size"],
        "context": context,
        "layers": tuple(layers),
        "activation": _ACTIVATIONS[activation],
        "norm_eps": config["rms_norm_eps"],
        "tied": config["tie_word_embeddings"],
        "biased": biased,
    }


def _attention(config: Config, family: Family, layer_type: str, context: int) -> Attention:
    """Return the attention that the config keys of all families describe for one type of layer."""
    heads = config["num_attention_heads"]
    head_size = config.get("head_dim") or config["hidden_size"] // heads
    window = config.get("sliding_window") if family.sliding_window and layer_type == "sliding_attention" else None
    rope = None
    if not family.weights.positions:
        rope = Rope.from_config(_rope_settings(config, family, layer_type), head_size)
    return Attention(
        heads=heads,
        kv_heads=config.get("num_key_value_heads") or heads,
        head_size=head_size,
        scale=head_size**-0.5,
        window=window if window and window < context else None,
        rope=rope,
        qk_norm=family.qk_norm,
    )


def _rope_settings(config: Config, family: Family, layer_type: str) -> Config:
    """Return the RoPE settings of one type of layer, with the scaling factor filled in if the config implies it."""
    parameters = config.get("rope_parameters") or {}  # Gemma 3 and OLMo 3 have an entry for each type of layer.
    rope = dict(parameters.get(layer_type) or parameters)
    if rope.get("partial_rotary_factor", 1) != 1 and not (family.partial_rope or rope["rope_type"] == "proportional"):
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
