"""Multi-head latent attention (arXiv:2405.04434), in which all heads' keys and values come from one short vector.

The matrix that would expand the latent into each head's key is applied to the queries instead, and the matrix for the
values is applied after attention. So attention sees one shared head, and only the latent is cached.

Axes: R rows, H heads.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxrl_llm.models.array_ops import contract
from jaxrl_llm.models.layers.layer_table import LayerTable, Projections, Weights
from jaxrl_llm.models.layers.layer_weights import Context, LayerWeights
from jaxrl_llm.models.layers.self_attention import Attention
from jaxrl_llm.models.rope import rotate

_NORM_EPS = 1e-6  # transformers uses this for the two norms here, whatever rms_norm_eps is.


@dataclasses.dataclass(frozen=True, kw_only=True)
class LatentAttention(Attention):
    """One layer's latent attention. `kv_heads` is 1, and `head_size` is `rank` plus the features that RoPE rotates."""

    rank: int  # The size of the latent vector.
    query_rank: int | None  # The size of a like vector for the queries, or None if they are projected directly.
    key_size: int  # The features of a head's key that come from the latent.
    value_size: int
    interleaved_rope: bool  # Whether RoPE pairs neighbouring features, and not the two halves.

    def weights(self, table: LayerTable) -> Weights:
        """Return the table of this part's weights."""
        query_size = self.heads * (self.key_size + self.head_size - self.rank)
        weights = table.norm("kv_down_norm", "self_attn.kv_a_layernorm", self.rank)
        projections: Projections = {
            "kv_down": ((self.head_size, table.width), "_ embed"),
            "kv_up": ((self.heads * (self.key_size + self.value_size), self.rank), "heads embed"),
            "o": ((table.width, self.heads * self.value_size), "embed heads"),
        }
        if self.query_rank:
            weights |= table.norm("q_down_norm", "self_attn.q_a_layernorm", self.query_rank)
            projections["q_down"] = ((self.query_rank, table.width), "_ embed")
            projections["q_up"] = ((query_size, self.query_rank), "heads embed")
        else:
            projections["q"] = ((query_size, table.width), "heads embed")
        return weights | table.projections(projections)

    def __call__(self, weights: LayerWeights, hidden: Array, context: Context) -> tuple[Array, None]:
        """Return the output [R, ..., width]. No later layer reads this layer's keys and values."""

        def rotated(features: Array) -> Array:
            assert context.rotation is not None
            if self.interleaved_rope:
                features = jnp.concatenate([features[..., 0::2], features[..., 1::2]], -1)
            return rotate(features, context.rotation)

        if self.query_rank:
            compressed_query = weights.norm("q_down_norm", weights.saved_linear("q_down", hidden), _NORM_EPS)
            q = weights.saved_linear("q_up", compressed_query)
        else:
            q = weights.saved_linear("q", hidden)
        q = q.reshape(*hidden.shape[:-1], self.heads, -1)
        q_content, q_position = jnp.split(q, [self.key_size], -1)
        q = jnp.concatenate([self._through_key_expansion(weights, q_content), rotated(q_position)], -1)

        latent, k_position = jnp.split(weights.saved_linear("kv_down", hidden)[..., None, :], [self.rank], -1)
        latent = weights.norm("kv_down_norm", latent, _NORM_EPS)
        k = jnp.concatenate([latent, rotated(k_position)], -1).astype(weights.network.dtype)

        attended = self.attend(weights, context, q, k, k).reshape(q.shape)[..., : self.rank]
        return weights.linear("o", self._through_value_expansion(weights, attended)), None

    def _expansion(self, weight: Array) -> list[Array]:
        """Return the key part and the value part, each [H, size, in], of the latent's expansion or of its adapter."""
        by_head = weight.reshape(self.heads, -1, weight.shape[-1])
        return jnp.split(by_head, [self.key_size], 1)

    def _through_key_expansion(self, weights: LayerWeights, q: Array) -> Array:
        """Return queries [..., H, rank] whose products with the latent equal those of `q` with the expanded keys."""
        arrays = weights.arrays
        lora = weights.network.lora
        result = contract("...hk,hkc->...hc", q, self._expansion(arrays["kv_up"])[0])
        if lora and "kv_up_a" in arrays:
            low_rank = contract("...hk,hkr->...hr", q, self._expansion(arrays["kv_up_b"])[0])
            result += lora.scale * contract("...r,rc->...c", low_rank, arrays["kv_up_a"])
        return result

    def _through_value_expansion(self, weights: LayerWeights, attended: Array) -> Array:
        """Return each head's output [..., H, value size], given its weighted sum [..., H, rank] of the latents."""
        arrays = weights.arrays
        lora = weights.network.lora
        result = contract("...hc,hvc->...hv", attended, self._expansion(arrays["kv_up"])[1])
        if lora and "kv_up_a" in arrays:
            low_rank = contract("...c,rc->...r", attended, arrays["kv_up_a"])
            result += lora.scale * contract("...hr,hvr->...hv", low_rank, self._expansion(arrays["kv_up_b"])[1])
        return result
