"""Grouped-query attention, the mixer of most layers.

Axes: R rows, K key heads, Q query heads per key head, H head size.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Literal, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh

from jaxrl_llm.models.layers.layer_table import LayerTable, Projections, Weights
from jaxrl_llm.models.layers.layer_weights import Context, KeysAndValues, LayerWeights
from jaxrl_llm.models.rope import Rope, rotate
from jaxrl_llm.models.weight_table import Weight

QkNorm = Literal["per_head", "all_heads"] | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Attention:
    """One layer's attention.

    Attributes:
        heads: The number of query heads.
        kv_heads: The number of heads that keys and values have, and that the sampler caches.
        head_size: The features of one head.
        scale: A factor on the scores.
        window: How many tokens a query sees, itself included. None means all.
        cap: The soft cap of the scores.
        rope: The rotary embedding, or None if the model learns its positions.
        qk_norm: Whether queries and keys are normalised, and if so, each head by itself or all heads together.
        value_norm: Whether each head's values are normalised, without a learned scale.
        keys_are_values: Whether one projection gives both the keys and the values.
        gated: Whether the query projection also gives a gate, whose sigmoid multiplies each head's output.
        sinks: Whether each head has a learned logit that takes part of the softmax.
        source: The number of an earlier layer whose keys and values this layer reads, having none of its own.
        shared_as: This layer's own number, if it is the `source` of later layers.
    """

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int | None = None
    cap: float | None = None
    rope: Rope | None = None
    qk_norm: QkNorm = None
    value_norm: bool = False
    keys_are_values: bool = False
    gated: bool = False
    sinks: bool = False
    source: int | None = None
    shared_as: int | None = None

    def replace(self, **changes: object) -> Self:
        """Return a copy with some fields changed."""
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]

    @property
    def kind(self) -> Self:
        """Return a copy without the window and the RoPE, which a scan over layers can take as inputs."""
        return self.replace(window=None, rope=None)

    def weights(self, table: LayerTable) -> Weights:
        """Return the table of this part's weights."""
        query_size, key_size, _ = self._projected_sizes
        output_size = self.heads * self.head_size
        norm_sizes = {"q_norm": output_size}
        projections: Projections = {
            "q": ((query_size, table.width), "heads embed"),
            "o": ((table.width, output_size), "embed heads"),
        }
        if self.source is None:
            norm_sizes["k_norm"] = key_size
            projections["k"] = ((key_size, table.width), "heads embed")
        if self._projects_values:
            projections["v"] = projections["k"]
            projections["qkv"] = ((query_size + 2 * key_size, table.width), "heads embed")

        weights: Weights = {}
        for name, size in norm_sizes.items() if self.qk_norm else ():
            weights |= table.norm(name, f"self_attn.{name}", size if self.qk_norm == "all_heads" else self.head_size)
        if self.sinks:
            weights["sinks"] = Weight("self_attn.sinks", (self.heads,), "_")
        return weights | table.projections(projections)

    def __call__(self, weights: LayerWeights, hidden: Array, context: Context) -> tuple[Array, KeysAndValues | None]:
        """Return the output [R, ..., width], and the keys and values if later layers read them."""
        layout = weights.layout
        token_shape = hidden.shape[:-1]
        rotation = context.rotation

        def split_heads(projected: Array) -> Array:
            return projected.reshape(*token_shape, -1, self.head_size)

        flat = layout.flatten(hidden)
        if self._projects_values:
            products = weights.project("qkv", flat, self._projected_sizes)
        else:
            products = [weights.project(name, flat)[0] for name in ("q", "k") if name in weights.arrays]
        q, *keys_and_values = map(layout.restore, checkpoint_name(products, "product"))

        gate = None
        if self.gated:
            q, gate = jnp.split(q.reshape(*token_shape, self.heads, -1), 2, -1)
            q = q.reshape(*token_shape, -1)
        q = split_heads(weights.norm("q_norm", q))
        if rotation:
            q = rotate(q, rotation)
            if rotation.query_scale is not None:
                q *= rotation.query_scale

        if context.shared:
            k, v = context.shared
        else:
            k = split_heads(weights.norm("k_norm", keys_and_values[0]))
            k = (rotate(k, rotation) if rotation else k).astype(weights.network.dtype)
            v = split_heads(keys_and_values[-1])
            v = weights.unscaled_norm(v) if self.value_norm else v

        attended = self.attend(weights, context, q, k, v)
        if gate is not None:
            attended = attended.reshape(gate.shape) * jax.nn.sigmoid(gate)
        return weights.linear("o", attended), None if self.shared_as is None else (k, v)

    def attend(self, weights: LayerWeights, context: Context, q: Array, k: Array, v: Array) -> Array:
        """Scale the queries, and return the attention [R, ..., K, Q, H]. Each input is [R, ..., heads, H]."""
        q = (q * jnp.float32(self.scale)).astype(weights.network.dtype)
        q, k, v = self.group_heads(q, k, v, weights.network.mesh)
        sinks = weights.arrays["sinks"].reshape(q.shape[-3:-1]) if self.sinks else None
        return context.mix(q, k, v, sinks)

    def key_heads(self, mesh: Mesh) -> int:
        """Return K, the number of key heads that attention works with on this mesh.

        If the `tensor` axis does not divide the key heads, they are repeated so that each device gets whole heads,
        provided that the query heads still divide evenly among them.
        """
        repeated = math.lcm(self.kv_heads, mesh.shape["tensor"])
        return self.kv_heads if self.heads % repeated else repeated

    def group_heads(self, q: Array, k: Array, v: Array, mesh: Mesh) -> tuple[Array, Array, Array]:
        """Return queries [..., K, Q, H] and keys and values [..., K, H], given each as [..., heads, H]."""
        count = self.key_heads(mesh)
        if count != self.kv_heads:
            k = k.repeat(count // self.kv_heads, -2)
            v = v.repeat(count // self.kv_heads, -2)
        return q.reshape(*q.shape[:-2], count, -1, q.shape[-1]), k, v

    def flops(self, tokens: float, pairs: float) -> float:
        """Return the FLOPs of mixing `tokens` tokens, which without a window would see `pairs` keys in all."""
        visible = min(pairs, tokens * self.window) if self.window else pairs
        return 4 * visible * self.heads * self.head_size

    def saved_numbers(self, axes: Mapping[str, int]) -> int:
        """Return how many numbers per token a device keeps for the backward pass, on a mesh with these `axes`."""
        query_size, key_size, value_size = self._projected_sizes
        return (query_size + key_size + value_size + self.heads * self.head_size) // axes["tensor"]

    def working_numbers(self, axes: Mapping[str, int]) -> int:
        """Return how many numbers per token a device holds while this part's forward and backward passes run."""
        return 3 * self.saved_numbers(axes) + 4 * axes["sequence"] * self.kv_heads * self.head_size

    @property
    def _projects_values(self) -> bool:
        return self.source is None and not self.keys_are_values

    @property
    def _projected_sizes(self) -> tuple[int, int, int]:
        """Return the features of the query, key and value projections. The first includes any gate."""
        key_size = self.kv_heads * self.head_size
        return (2 if self.gated else 1) * self.heads * self.head_size, key_size, key_size
