"""A model's shape, read from a Hugging Face config, and the table of its weights."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxrl_llm.errors import ConfigError

_ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


class Weight(NamedTuple):
    """One parameter. A layer's weights are stacked on a first axis that `shape` and `axes` leave out."""

    stored_as: str  # the name in safetensors; {} stands for the layer
    shape: tuple[int, ...]
    axes: str


@dataclasses.dataclass(frozen=True)
class Architecture:
    vocab: int
    width: int
    mlp: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    context: int
    norm_eps: float
    tied: bool
    attention_bias: bool
    mlp_bias: bool
    rope_frequencies: tuple[float, ...] = dataclasses.field(repr=False)

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Architecture":
        """Read a config.json. Whatever the decoder would get wrong is refused by name."""
        for key, supported in {"model_type": "llama", "hidden_act": "silu"}.items():
            if config.get(key, "silu") != supported:
                raise ConfigError(f"The model's {key} is {config.get(key)!r}. Only {supported!r} is supported.")
        if config.get("quantization_config"):
            raise ConfigError("The model has a quantization_config. Use its unquantised weights.")
        try:
            heads = config["num_attention_heads"]
            head_size = config.get("head_dim") or config["hidden_size"] // heads
            return cls(
                vocab=config["vocab_size"],
                width=config["hidden_size"],
                mlp=config["intermediate_size"],
                layers=config["num_hidden_layers"],
                heads=heads,
                kv_heads=config.get("num_key_value_heads") or heads,
                head_size=head_size,
                context=config.get("max_position_embeddings", 2048),
                norm_eps=config.get("rms_norm_eps", 1e-6),
                tied=config.get("tie_word_embeddings", False),
                attention_bias=config.get("attention_bias", False),
                mlp_bias=config.get("mlp_bias", False),
                rope_frequencies=tuple(_rope_frequencies(config, head_size).tolist()),
            )
        except KeyError as error:
            raise ConfigError(f"The model's config.json lacks {error}. Save it again with transformers.") from None

    def outer_weights(self) -> dict[str, Weight]:
        table = {
            "embed": Weight("model.embed_tokens.weight", (self.vocab, self.width), "vocab embed"),
            "norm": Weight("model.norm.weight", (self.width,), "_"),
        }
        return table if self.tied else table | {"head": table["embed"]._replace(stored_as="lm_head.weight")}

    def layer_weights(self) -> dict[str, Weight]:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        table = {
            "attention_norm": Weight("model.layers.{}.input_layernorm.weight", (self.width,), "_"),
            "mlp_norm": Weight("model.layers.{}.post_attention_layernorm.weight", (self.width,), "_"),
        }
        for module, biased, name, shape, axes in (
            ("self_attn", self.attention_bias, "q", (queries, self.width), "heads embed"),
            ("self_attn", self.attention_bias, "k", (keys, self.width), "heads embed"),
            ("self_attn", self.attention_bias, "v", (keys, self.width), "heads embed"),
            ("self_attn", self.attention_bias, "o", (self.width, queries), "embed heads"),
            ("mlp", self.mlp_bias, "gate", (self.mlp, self.width), "mlp embed"),
            ("mlp", self.mlp_bias, "up", (self.mlp, self.width), "mlp embed"),
            ("mlp", self.mlp_bias, "down", (self.width, self.mlp), "embed mlp"),
        ):
            stem = f"model.layers.{{}}.{module}.{name}_proj"
            table[name] = Weight(f"{stem}.weight", shape, axes)
            if biased:
                table[f"{name}_bias"] = Weight(f"{stem}.bias", shape[:1], "_")
        return table


def _rope_frequencies(config: Mapping[str, Any], head_size: int) -> np.ndarray:
    """Radians per position, in float32 like transformers. Its version 5 moved both keys into `rope_parameters`."""
    rope = {"rope_theta": config.get("rope_theta", 1e4)} | (config.get("rope_parameters") or {})
    rope |= config.get("rope_scaling") or {}
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in _ROPE_KEYS:
        raise ConfigError(f"The model's RoPE type is {kind!r}. Supported: {', '.join(_ROPE_KEYS)}.")
    if rope.get("partial_rotary_factor", config.get("partial_rotary_factor", 1)) != 1:
        raise ConfigError("The model has a partial_rotary_factor. Only RoPE on the whole head is supported.")
    exponents = np.arange(0, head_size, 2, dtype=np.float32) / head_size
    frequencies = 1 / (float(rope["rope_theta"]) ** exponents.astype(np.float64)).astype(np.float32)
    if kind == "linear":
        return frequencies / rope["factor"]
    if kind == "llama3":  # slow dimensions are stretched, fast ones kept, and those between blended
        factor, low, high, context = (rope[key] for key in _ROPE_KEYS[kind])
        kept = np.clip((context * frequencies / (2 * np.pi) - low) / (high - low), 0, 1)
        return frequencies * (kept + (1 - kept) / factor)
    return frequencies
