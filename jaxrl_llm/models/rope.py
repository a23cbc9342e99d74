"""Rotary position embeddings (RoPE), with the linear, Llama 3, YaRN and LongRoPE scalings that extend a context.

Multimodal RoPE (Wang et al. 2024, arXiv:2409.12191) gives each token a time, a row and a column, and turns each
frequency by one of the three. A text token's three coordinates are equal.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_llm.errors import ConfigError

_ROPE_TYPES = ("default", "linear", "llama3", "yarn", "longrope", "proportional")

_RopeConfig = Mapping[str, Any]  # The JSON under `rope_parameters` in a Hugging Face config.


class Rotation(NamedTuple):
    """What RoPE does to the tokens at some positions [...]."""

    cos: Array  # [..., 1, rotated features / 2]
    sin: Array  # [..., 1, rotated features / 2]
    query_scale: Array | None = None  # [..., 1, 1] a factor on the queries


class Rope(NamedTuple):
    """One layer's rotary embedding."""

    frequencies: tuple[float, ...]  # radians per position, for each rotated pair of features in a head
    magnitude: float = 1.0  # a factor on the cosines and sines
    query_growth: tuple[float, int] | None = None  # (b, n): queries are scaled by 1 + b * log(1 + position // n)
    axes: tuple[int, ...] | None = None  # the coordinate that turns each frequency: 0 is time, 1 the row, 2 the column

    @classmethod
    def from_config(cls, rope: _RopeConfig, head_size: int) -> Self:
        """Return the embedding that a config's `rope_parameters` describe, computed in float32 as transformers does."""
        rope_type = rope["rope_type"]
        if rope_type not in _ROPE_TYPES:
            raise ConfigError(
                f"The model's RoPE type is {rope_type!r}, which the decoder does not implement. "
                f"Use a model with one of these types: {', '.join(_ROPE_TYPES)}."
            )
        size = int(head_size * rope.get("partial_rotary_factor", 1))
        if rope_type == "proportional":  # Gemma 4 pairs all of a head's features, but rotates only the fastest pairs.
            whole = cls.from_config({"rope_type": "default", "rope_theta": rope["rope_theta"]}, head_size)
            fastest = np.array(whole.frequencies[: size // 2], np.float32) / rope.get("factor", 1)
            return cls(tuple(np.pad(fastest, (0, head_size // 2 - len(fastest))).tolist()))
        exponents = np.arange(0, size, 2, dtype=np.float32) / size
        frequencies = 1 / (float(rope["rope_theta"]) ** exponents.astype(np.float64)).astype(np.float32)
        if rope_type == "default":
            return cls(tuple(frequencies.tolist()))
        if rope_type == "longrope":  # These factors hold within the original context, to which the model is limited.
            stretch = math.log(max(rope["factor"], 1)) / math.log(rope["original_max_position_embeddings"])
            magnitude = rope.get("attention_factor") or math.sqrt(1 + stretch)
            return cls(tuple((frequencies / np.array(rope["short_factor"], np.float32)).tolist()), magnitude)

        # A frequency is kept where `kept` is 1, divided by the factor where it is 0, and blended in between.
        kept = np.zeros_like(frequencies)
        magnitude = 1.0
        if rope_type == "llama3":
            rotations = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
            low = rope["low_freq_factor"]
            kept = np.clip((rotations - low) / (rope["high_freq_factor"] - low), 0, 1)
        elif rope_type == "yarn":
            kept, magnitude = _yarn(rope, size)
        return cls(tuple((frequencies * (kept + (1 - kept) / rope["factor"])).tolist()), magnitude)

    def with_sections(self, sections: Sequence[int]) -> Self:
        """Return a multimodal RoPE whose runs of frequencies, of these lengths, go to each coordinate in turn."""
        axes = tuple(number % 3 for number, length in enumerate(sections) for _ in range(length))
        if len(axes) != len(self.frequencies):
            raise ValueError(f"its mrope_section is {sections}, but a head has {len(self.frequencies)} frequencies")
        return self._replace(axes=axes)

    def with_interleaved_sections(self, sections: Sequence[int]) -> Self:
        """Return a multimodal RoPE whose frequencies go to the time, the row and the column in turn.

        The row takes at most `sections[1]` frequencies and the column at most `sections[2]`. Time takes the rest.
        """
        if len(sections) != 3:
            raise ValueError(f"its mrope_section is {sections}, which is not three numbers")
        turns = (divmod(index, 3) for index in range(len(self.frequencies)))
        return self._replace(axes=tuple(axis if turn < sections[axis] else 0 for turn, axis in turns))

    def rotation(self, positions: Array, coordinates: Array | None = None) -> Rotation:
        """Return the cosines and sines for tokens at `positions` [...].

        A multimodal RoPE turns by `coordinates` [..., 3] instead, if they are given. Any other RoPE ignores them.
        """
        if coordinates is None or self.axes is None:
            steps = positions[..., None, None]
        else:
            steps = jnp.choose(np.array(self.axes), jnp.split(coordinates[..., None, :], 3, -1), mode="clip")
        angles = steps * jnp.array(self.frequencies, jnp.float32)
        # Without one array behind a barrier, the CPU compiler recomputes these for every head of every unrolled layer.
        both = jax.lax.optimization_barrier(self.magnitude * jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], -1))
        query_scale = None
        if self.query_growth:
            rate, period = self.query_growth
            query_scale = 1 + rate * jnp.log1p((positions[..., None, None] // period).astype(jnp.float32))
        return Rotation(both[..., : len(self.frequencies)], both[..., len(self.frequencies) :], query_scale)


def rotate(heads: Array, rotation: Rotation) -> Array:
    """Rotate the first features of queries or keys [..., heads, head_size], which are usually all the features.

    Each feature in the first half of those is paired with the same feature in the second half.
    """
    cos, sin, _ = rotation
    pairs = cos.shape[-1]
    first, second, unrotated = jnp.split(heads, [pairs, 2 * pairs], -1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, unrotated], -1)


def yarn_magnitude(factor: float, weight: float = 1.0) -> float:
    """Return the factor by which YaRN scales queries and keys when it stretches the context by `factor`."""
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _yarn(rope: _RopeConfig, head_size: int) -> tuple[np.ndarray, float]:
    """Return how much of each frequency [head_size / 2] YaRN keeps, and its magnitude.

    This follows Peng et al. 2023 (arXiv:2309.00071). As in their code, the blend is linear in the frequency's index.
    """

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
    magnitude = yarn_magnitude(rope["factor"])
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        magnitude = yarn_magnitude(rope["factor"], rope["mscale"])
        magnitude /= yarn_magnitude(rope["factor"], rope["mscale_all_dim"])
    return 1 - interpolated, rope.get("attention_factor") or magnitude
