"""One transformer layer: attention, which is plain or latent, and then an MLP, which is dense or a mixture of experts.

An optional operation, such as a bias or a norm, runs if its weight is among the layer's weights. The learner and the
sampler run the same code, and differ only in the `attend` function that they pass.

Axes: R rows, E experts, A experts chosen per token, H heads.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jaxrl_llm.models import experts
from jaxrl_llm.models.architecture import JOINED, Architecture
from jaxrl_llm.models.array_ops import MatmulLayout, contract
from jaxrl_llm.models.attention import group_heads, key_heads
from jaxrl_llm.models.network import Attend, LayerCache, Network, Params
from jaxrl_llm.models.rope import Rotation, rotate
from jaxrl_llm.models.routing import route
from jaxrl_llm.models.sharding import constrain
from jaxrl_llm.models.tuning import tuning

_ACTIVATIONS = {"silu": jax.nn.silu, "gelu": jax.nn.gelu}
_LATENT_NORM_EPS = 1e-6  # transformers uses this for latent attention's two norms, whatever rms_norm_eps is.


class LayerOutput(NamedTuple):
    """What a layer returns. The last two fields are None if the layer has no experts."""

    hidden: Array  # [R, ..., width]
    cache: LayerCache
    routes: Array | None = None  # [R, ..., A] the chosen experts
    router_probabilities: Array | None = None  # [R, ..., E]


@dataclasses.dataclass(frozen=True)
class Layer:
    """One layer's gathered weights, with the network that says how to compute with them."""

    network: Network
    architecture: Architecture
    weights: Params

    def __call__(self, hidden: Array, rotation: Rotation | None, attend: Attend, replay: Array | None) -> LayerOutput:
        """Run the layer on `hidden` [R, ..., width]. `replay` [R, ..., A] fixes the choice of experts."""
        layout = MatmulLayout.of(hidden, self.network.mesh, self.network.dtype)
        attention = self._latent_attention if self.architecture.latent else self._attention
        update, cache = attention(layout, self.norm("attention_norm", hidden), rotation, attend)
        hidden = self._add_residual("attention", hidden, update)

        normed = self.norm("mlp_norm", hidden)
        if "router" not in self.weights:
            return LayerOutput(self._add_residual("mlp", hidden, self._dense_mlp(layout, normed)), cache)
        update, routes, probabilities = self._expert_mlp(normed, replay)
        if "shared_down" in self.weights:
            update += self._dense_mlp(layout, normed, prefix="shared_")
        return LayerOutput(self._add_residual("mlp", hidden, update), cache, routes, probabilities)

    def norm(self, name: str, hidden: Array, eps: float | None = None) -> Array:
        """Apply the norm `name`, if it exists, to each slice of the last axis that is as long as its scale."""
        if name not in self.weights:
            return hidden
        kind = self.architecture.norm
        scale = self.weights[name]
        leading = () if tuning(self.network.mesh).flat else hidden.shape[:-1]
        normed = hidden.astype(jnp.float32).reshape(*leading, -1, len(scale))
        if kind == "layer":
            normed -= normed.mean(-1, keepdims=True)
        normed *= jax.lax.rsqrt(jnp.square(normed).mean(-1, keepdims=True) + (eps or self.architecture.norm_eps))
        normed *= (1 + scale) if kind == "shifted" else scale
        if kind == "layer":
            normed += self.weights[f"{name}_bias"]
        return normed.astype(self.network.dtype).reshape(hidden.shape)

    def _add_residual(self, name: str, residual: Array, update: Array) -> Array:
        update = self.norm(f"{name}_post_norm", checkpoint_name(update, "product"))
        if self.architecture.residual_scale != 1:
            update = (update * jnp.float32(self.architecture.residual_scale)).astype(update.dtype)
        return constrain(residual + update, self.network.mesh, "rows length")

    def _attention(
        self, layout: MatmulLayout, hidden: Array, rotation: Rotation | None, attend: Attend
    ) -> tuple[Array, LayerCache]:
        """Return the output [R, ..., width] of grouped-query attention, and what `attend` cached."""

        def split_heads(name: str, projected: Array) -> Array:
            normed = self.norm(f"{name}_norm", layout.restore(projected))
            return normed.reshape(*hidden.shape[:-1], -1, self.architecture.head_size)

        qkv = checkpoint_name(self._project(layout, "qkv", layout.flatten(hidden)), "product")
        q, k, v = map(split_heads, ("q", "k", "v"), qkv)
        if rotation:
            q = rotate(q, rotation)
            k = rotate(k, rotation)
            if rotation.query_scale is not None:
                q *= rotation.query_scale
        attended, cache = self._attend(attend, q, k, v)
        return self._linear(layout, "o", attended), cache

    def _latent_attention(
        self, layout: MatmulLayout, hidden: Array, rotation: Rotation | None, attend: Attend
    ) -> tuple[Array, LayerCache]:
        """Return the output of multi-head latent attention (arXiv:2405.04434), and what `attend` cached.

        The matrix that would expand the latent into each head's key is applied to the queries instead, and the matrix
        for the values is applied after attention. So attention sees one shared head, and only the latent is cached.
        """
        latent = self.architecture.latent
        assert latent is not None
        assert rotation is not None

        def saved_linear(name: str, inputs: Array) -> Array:
            return checkpoint_name(self._linear(layout, name, inputs), "product")

        def rotated(features: Array) -> Array:
            if latent.interleaved_rope:
                features = jnp.concatenate([features[..., 0::2], features[..., 1::2]], -1)
            return rotate(features, rotation)

        if latent.query_rank:
            q = saved_linear("q_up", self.norm("q_down_norm", saved_linear("q_down", hidden), _LATENT_NORM_EPS))
        else:
            q = saved_linear("q", hidden)
        q = q.reshape(*hidden.shape[:-1], self.architecture.heads, -1)
        q_content, q_position = jnp.split(q, [latent.key_size], -1)
        q = jnp.concatenate([self._through_key_expansion(q_content), rotated(q_position)], -1)

        compressed, k_position = jnp.split(saved_linear("kv_down", hidden)[..., None, :], [latent.rank], -1)
        compressed = self.norm("kv_down_norm", compressed, _LATENT_NORM_EPS)
        k = jnp.concatenate([compressed, rotated(k_position)], -1).astype(self.network.dtype)

        attended, cache = self._attend(attend, q, k, k)
        attended = attended.reshape(q.shape)[..., : latent.rank]
        return self._linear(layout, "o", self._through_value_expansion(attended)), cache

    def _expansion(self, name: str) -> list[Array]:
        """Return the key part and the value part, each [H, size, in], of the latent's expansion or of its adapter."""
        assert self.architecture.latent
        weight = self.weights[name]
        by_head = weight.reshape(self.architecture.heads, -1, weight.shape[-1])
        return jnp.split(by_head, [self.architecture.latent.key_size], 1)

    def _through_key_expansion(self, q: Array) -> Array:
        """Return queries [..., H, rank] whose products with the latent equal those of `q` with the expanded keys."""
        result = contract("...hk,hkc->...hc", q, self._expansion("kv_up")[0])
        if self.network.lora and "kv_up_a" in self.weights:
            low_rank = contract("...hk,hkr->...hr", q, self._expansion("kv_up_b")[0])
            result += self.network.lora.scale * contract("...r,rc->...c", low_rank, self.weights["kv_up_a"])
        return result

    def _through_value_expansion(self, attended: Array) -> Array:
        """Return each head's output [..., H, value size], given its weighted sum [..., H, rank] of the latents."""
        result = contract("...hc,hvc->...hv", attended, self._expansion("kv_up")[1])
        if self.network.lora and "kv_up_a" in self.weights:
            low_rank = contract("...c,rc->...r", attended, self.weights["kv_up_a"])
            result += self.network.lora.scale * contract("...hr,hvr->...hv", low_rank, self._expansion("kv_up_b")[1])
        return result

    def _attend(self, attend: Attend, q: Array, k: Array, v: Array) -> tuple[Array, LayerCache]:
        """Scale the queries, and call `attend`. Each array is [R, ..., heads, head size]."""
        q = (q * jnp.float32(self.architecture.attention_scale)).astype(self.network.dtype)
        k = k.astype(self.network.dtype)
        return attend(*group_heads(q, k, v, key_heads(self.architecture, self.network.mesh)))

    def _dense_mlp(self, layout: MatmulLayout, hidden: Array, prefix: str = "") -> Array:
        """Return the output [R, ..., width] of the MLP whose weights' names start with `prefix`. It may be gated."""
        activation = _ACTIVATIONS[self.architecture.activation]
        if f"{prefix}gate" in self.weights or f"{prefix}gate_up" in self.weights:
            gate, up = checkpoint_name(self._project(layout, f"{prefix}gate_up", layout.flatten(hidden)), "product")
            inner = activation(gate) * up
        else:
            (up,) = checkpoint_name(self._project(layout, f"{prefix}up", layout.flatten(hidden)), "product")
            inner = activation(up)
        (output,) = self._project(layout, f"{prefix}down", inner)
        return layout.restore(output)

    def _expert_mlp(self, hidden: Array, replay: Array | None) -> tuple[Array, Array, Array]:
        """Return the MoE output [R, ..., width], the chosen experts [R, ..., A] and the router's probabilities."""
        architecture = self.architecture
        weights = self.weights
        mesh = self.network.mesh
        hidden = constrain(hidden, mesh, "rows length")
        logits = constrain(contract("...i,ei->...e", hidden, weights["router"]), mesh, "rows length")
        chosen, gates, probabilities = route(logits, weights.get("router_bias"), architecture, replay)
        matrices = (weights["expert_gate"], weights["expert_up"], weights["expert_down"])
        activation = _ACTIVATIONS[architecture.activation]
        kernel, _ = experts.experts_choice(self.network)
        output = experts.mix(hidden, chosen, gates, matrices, activation, mesh, kernel == experts.GPU_KERNEL)
        return output, chosen.astype(experts.route_dtype(architecture)), probabilities

    def _linear(self, layout: MatmulLayout, name: str, inputs: Array) -> Array:
        """Apply the linear layer `name` to the features of `inputs` [R, ..., features]."""
        (output,) = self._project(layout, name, layout.flatten(inputs))
        return layout.restore(output)

    def _project(self, layout: MatmulLayout, name: str, inputs: Array) -> list[Array]:
        """Apply the linear layer `name`, with its bias and LoRA adapter, to inputs that are in `layout`.

        A fused name such as "qkv" gives one output for each of its parts, whether or not the weights are fused.
        """
        weights = self.weights
        lora = self.network.lora

        def add_bias_and_adapter(name: str, output: Array) -> Array:
            if f"{name}_bias" in weights:
                output += layout.broadcastable(weights[f"{name}_bias"])
            # The adapter is never merged into the weight here, because bfloat16 would round it away.
            if lora and f"{name}_a" in weights:
                low_rank = layout.matmul(weights[f"{name}_a"], inputs)
                output += lora.scale * layout.matmul(weights[f"{name}_b"], low_rank)
            return output

        parts = JOINED.get(name, (name,))
        if name in JOINED and name in weights:
            query_size = self.architecture.heads * self.architecture.head_size
            key_size = self.architecture.kv_heads * self.architecture.head_size
            sizes = [query_size, key_size, key_size] if name == "qkv" else [len(weights[name]) // 2] * 2
            fused = add_bias_and_adapter(name, layout.matmul(weights[name], inputs))
            outputs = list(jax.lax.split(fused, sizes, layout.feature_axis % fused.ndim))
        else:
            outputs = [layout.matmul(weights[part], inputs) for part in parts]
        return [
            add_bias_and_adapter(part, output).astype(self.network.dtype)
            for part, output in zip(parts, outputs, strict=True)
        ]
