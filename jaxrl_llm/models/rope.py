"""Rotary position embeddings (RoPE), with the linear, Llama 3 and YaRN scalings that extend a model's context."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_llm.errors import ConfigError

_ROPE_TYPES = ("default", "linear", "llama3", "yarn")

Rotation = tuple[Array, Array]  # The cosines and the sines, each [..., 1, head_size / 2].
_RopeConfig = Mapping[str, Any]  # The JSON under `rope_parameters` in a Hugging Face config.


class Rope(NamedTuple):
    """One layer's rotary embedding."""

    frequencies: tuple[float, ...]  # radians per position, for each pair of features in a head
    magnitude: float = 1.0  # YaRN's factor on the cosines and sines

    @classmethod
    def from_config(cls, rope: _RopeConfig, head_size: int) -> Self:
        """Return the embedding that a config's `rope_parameters` describe, computed in float32 as transformers does."""
        rope_type = rope["rope_type"]
        if rope_type not in _ROPE_TYPES:
            raise ConfigError(
                f"The model's RoPE type is {rope_type!r}, which the decoder does not implement. "
                f"Use a model with one of these types: {', '.join(_ROPE_TYPES)}."
            )
        if rope.get("partial_rotary_factor", 1) != 1:
            raise ConfigError(
                f"The model's partial_rotary_factor is {rope['partial_rotary_factor']}, but the decoder applies RoPE "
                "only to whole heads. Use a model whose factor is 1."
            )
        exponents = np.arange(0, head_size, 2, dtype=np.float32) / head_size
        frequencies = 1 / (float(rope["rope_theta"]) ** exponents.astype(np.float64)).astype(np.float32)
        if rope_type == "default":
            return cls(tuple(frequencies.tolist()))

        # A frequency is kept where `kept` is 1, divided by the factor where it is 0, and blended in between.
        kept = np.zeros_like(frequencies)
        magnitude = 1.0
        if rope_type == "llama3":
            rotations = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
            low = rope["low_freq_factor"]
            kept = np.clip((rotations - low) / (rope["high_freq_factor"] - low), 0, 1)
        elif rope_type == "yarn":
            kept, magnitude = _yarn(rope, head_size)
        return cls(tuple((frequencies * (kept + (1 - kept) / rope["factor"])).tolist()), magnitude)

    def rotation(self, positions: Array) -> Rotation:
        """Return the cosines and sines for tokens at `positions` [...]."""
        angles = positions[..., None, None] * jnp.array(self.frequencies, jnp.float32)
        # Without one array behind a barrier, the CPU compiler recomputes these for every head of every unrolled layer.
        both = jax.lax.optimization_barrier(self.magnitude * jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], -1))
        return both[..., : len(self.frequencies)], both[..., len(self.frequencies) :]


def rotate(heads: Array, rotation: Rotation) -> Array:
    """Rotate queries or keys [..., heads, head_size], pairing each feature of a head's first half with its second."""
    cos, sin = rotation
    first, second = jnp.split(heads, 2, -1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def _yarn(rope: _RopeConfig, head_size: int) -> tuple[np.ndarray, float]:
    """Return how much of each frequency [head_size / 2] YaRN keeps, and its magnitude.

    This follows Peng et al. 2023 (arXiv:2309.00071). As in their code, the blend is linear in the frequency's index.
    """
    if rope.get("mscale") or not rope["factor"]:
        raise ConfigError(
            f"The model's YaRN settings have mscale={rope.get('mscale')} and factor={rope['factor']}, but the decoder "
            "implements only a plain factor. Use a model that has a factor and no mscale."
        )

    def index_of(rotations: float) -> float:
        """Return the index of the frequency that makes so many rotations over the original context."""
        context = rope["original_max_position_embeddings"]
        return head_size / 2 * math.log(context / math.tau / rotations, rope["rope_theta"])

    fast = index_of(rope.get("beta_fast") or 32)
    slow = index_of(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        fast = math.floor(fast)
        slow = math.ceil(slow)
    fast = max(fast, 0)
    slow = min(slow, head_size - 1)
    interpolated = np.clip((np.arange(head_size // 2, dtype=np.float32) - fast) / ((slow - fast) or 1e-3), 0, 1)
    magnitude = rope.get("attention_factor") or 1 + 0.1 * math.log(max(rope["factor"], 1))
    return 1 - interpolated, magnitude
