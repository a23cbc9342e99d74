"""Gated DeltaNet (Yang et al. 2024, arXiv:2412.06464), the recurrent mixer of Qwen3.5 and Qwen3-Next.

The layer projects each token to a query, a key and a value, passes those through a short causal convolution, and then
reads and writes a matrix of fixed size in place of a KV cache. `delta_rule.py` computes that recurrence.

Axes: R rows, K key heads, G value heads per key head, F the features of a key head with those of its value heads.
"""

import dataclasses
from collections.abc import Mapping
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.models.delta_rule import CHUNK, DeltaInputs
from jaxrl_llm.models.layers.layer_table import LayerTable, Projections, Weights
from jaxrl_llm.models.layers.layer_weights import Context, LayerWeights
from jaxrl_llm.models.weight_table import Weight


@dataclasses.dataclass(frozen=True, kw_only=True)
class GatedDelta:
    """One layer's Gated DeltaNet."""

    heads: int  # The number of heads that queries and keys have.
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # The convolution sees this many tokens, the newest included.

    @property
    def kind(self) -> Self:
        """Return this part itself, since a scan over layers takes none of its fields as inputs."""
        return self

    @property
    def group(self) -> int:
        """Return G, the number of value heads that share a key head."""
        return self.value_heads // self.heads

    @property
    def features(self) -> int:
        """Return F, the number of features that the convolution has for each key head."""
        return 2 * self.key_size + self.group * self.value_size

    def weights(self, table: LayerTable) -> Weights:
        """Return the table of this part's weights. A family has either four input projections, or two fused ones."""
        width = table.width
        convolved = self.heads * self.features
        values = self.value_heads * self.value_size
        projections: Projections = {
            "delta_qkv": ((convolved, width), "heads embed"),
            "delta_z": ((values, width), "heads embed"),
            "delta_beta": ((self.value_heads, width), "_ embed"),
            "delta_decay": ((self.value_heads, width), "_ embed"),
            "delta_qkvz": ((convolved + values, width), "heads embed"),
            "delta_beta_decay": ((2 * self.value_heads, width), "_ embed"),
            "delta_out": ((width, values), "embed heads"),
        }
        return table.projections(projections) | {
            "delta_conv": Weight("linear_attn.conv1d.weight", (convolved, 1, self.taps), "_ _ _"),
            "delta_log_rate": Weight("linear_attn.A_log", (self.value_heads,), "_"),
            "delta_time_offset": Weight("linear_attn.dt_bias", (self.value_heads,), "_"),
            "delta_norm": Weight("linear_attn.norm.weight", (self.value_size,), "_"),
        }

    def __call__(self, weights: LayerWeights, hidden: Array, context: Context) -> tuple[Array, None]:
        """Return the output [R, ..., width]. The layer has no keys and values for later layers to read."""
        arrays = weights.arrays
        token_shape = hidden.shape[:-1]

        def by_head(name: str) -> Array:
            return weights.saved_linear(name, hidden).reshape(*token_shape, self.heads, -1)

        if "delta_qkvz" in arrays:  # These two projections already keep each key head's features together.
            features, z = jnp.split(by_head("delta_qkvz"), [self.features], -1)
            beta, time = jnp.split(by_head("delta_beta_decay"), 2, -1)
        else:
            features = self._group_by_head(weights.saved_linear("delta_qkv", hidden))
            z = by_head("delta_z")
            beta = by_head("delta_beta")
            time = by_head("delta_decay")

        rate = jnp.exp(arrays["delta_log_rate"]).reshape(self.heads, -1)
        time_step = jax.nn.softplus(time.astype(jnp.float32) + arrays["delta_time_offset"].reshape(self.heads, -1))
        inputs = DeltaInputs(
            features=features,
            beta=jax.nn.sigmoid(beta.astype(jnp.float32)),
            log_decay=-rate * time_step,
            filters=self._group_by_head(arrays["delta_conv"][:, 0].T),
        )
        output = weights.norm("delta_norm", context.mix(inputs).reshape(*token_shape, -1), kind="rms")
        return weights.linear("delta_out", output * jax.nn.silu(z.reshape(output.shape))), None

    def flops(self, tokens: float, pairs: float) -> float:
        """Return the FLOPs of mixing `tokens` tokens. Each reads the state twice and writes it once, at any length."""
        return 6 * tokens * self.value_heads * self.key_size * self.value_size

    def saved_numbers(self, axes: Mapping[str, int]) -> int:
        """Return how many numbers per token a device keeps for the backward pass, on a mesh with these `axes`."""
        return (self.heads * self.features + self.value_heads * (self.value_size + 2)) // axes["tensor"]

    def working_numbers(self, axes: Mapping[str, int]) -> int:
        """Return how many numbers per token a device holds while this part's forward and backward passes run.

        Each value head has some vectors, some rows of the chunk's square matrices, and its share of the chunk's state.
        Those have gradients too, and many are in float32, where they take the room of two numbers.
        """
        per_head = 2 * (self.key_size + self.value_size + CHUNK) + self.key_size * self.value_size // CHUNK
        return 3 * self.saved_numbers(axes) + 4 * self.value_heads * per_head // axes["tensor"]

    def _group_by_head(self, joined: Array) -> Array:
        """Return [..., K, F], given [..., K * F] with all the queries first, then the keys and then the values."""
        keys = self.heads * self.key_size
        parts = jnp.split(joined, [keys, 2 * keys], -1)
        return jnp.concatenate([part.reshape(*joined.shape[:-1], self.heads, -1) for part in parts], -1)
