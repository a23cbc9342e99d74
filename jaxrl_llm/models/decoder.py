"""The decoder: pure functions of a plain pytree of weights."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh

from jaxrl_llm.models.architecture import Architecture
from jaxrl_llm.models.attention import contract, packed_attention, schedule
from jaxrl_llm.models.sharding import constrain
from jaxrl_llm.models.tuning import tuning

Params = dict[str, Any]  # "embed", "norm", "head" unless tied, and "layers": each [layer, out, in], as in safetensors
Attend = Callable[[Array, Array, Array], tuple[Array, Any]]  # (q, k, v) -> (attended, whatever it caches)

# The backward pass keeps the products' results and recomputes the cheap steps between them.
_KEEP = jax.checkpoint_policies.save_only_these_names("attention", "product")
_FEW_ROWS = 64


@dataclasses.dataclass(frozen=True)
class Decoder:
    """An architecture, a precision and a mesh: all that a compiled program depends on."""

    architecture: Architecture
    dtype: str
    mesh: Mesh

    def hidden(self, params: Params, tokens: Array, positions: Array, end: Array) -> tuple[Array, Any]:
        """Final hidden states [R, L, width] of packed rows [R, L], and each layer's keys and values."""
        plan, rotation = schedule(end, tuning(self.mesh).attention_block), self.rotation(positions)

        def attend(q: Array, k: Array, v: Array) -> tuple[Array, Any]:
            return packed_attention(q, k, v, plan), (k, v)

        def layer(x: Array, weights: Params) -> tuple[Array, Any]:
            return self.layer(weights, x, rotation, attend)

        layer = jax.checkpoint(layer, policy=_KEEP, prevent_cse=False)
        x, cache = jax.lax.scan(layer, self.embed(params, tokens), params["layers"])
        return self.norm(params["norm"], x), cache

    def embed(self, params: Params, tokens: Array) -> Array:
        return constrain(params["embed"][tokens].astype(self.dtype), self.mesh, "rows")

    def logits(self, params: Params, hidden: Array) -> Array:
        """Float32 whatever the precision: bfloat16 cannot tell 20.0 from 20.06."""
        return self._product(params.get("head", params["embed"]), hidden)

    def layer(self, weights: Params, x: Array, rotation: tuple[Array, Array], attend: Attend) -> tuple[Array, Any]:
        """One block on x [R, ..., width]. The learner and the sampler differ only in `attend`."""
        kv_heads, size = self.architecture.kv_heads, self.architecture.head_size

        def linear(name: str, x: Array) -> Array:
            y = self._product(weights[name], x)
            return (y + weights[f"{name}_bias"] if f"{name}_bias" in weights else y).astype(self.dtype)

        normed = self.norm(weights["attention_norm"], x)
        q, k, v = (linear(name, normed).reshape(*x.shape[:-1], -1, size) for name in "qkv")
        q = (_rotate(q, rotation) * size**-0.5).astype(self.dtype).reshape(*x.shape[:-1], kv_heads, -1, size)
        attended, cache = attend(q, _rotate(k, rotation).astype(self.dtype), v)
        x = checkpoint_name(x + linear("o", attended.reshape(*x.shape[:-1], -1)), "product")
        normed = self.norm(weights["mlp_norm"], x)
        gate, up = checkpoint_name((linear("gate", normed), linear("up", normed)), "product")
        return constrain(x + linear("down", jax.nn.silu(gate) * up), self.mesh, "rows"), cache

    def norm(self, scale: Array, x: Array) -> Array:
        x = x.astype(jnp.float32)
        inverse = jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.architecture.norm_eps)
        return (x * inverse * scale).astype(self.dtype)

    def rotation(self, positions: Array) -> tuple[Array, Array]:
        """RoPE's cosines and sines, [..., 1, head_size / 2]."""
        angles = positions[..., None, None] * jnp.array(self.architecture.rope_frequencies, jnp.float32)
        return jax.lax.optimization_barrier((jnp.cos(angles), jnp.sin(angles)))  # or each use recomputes them

    def activation_bytes(self) -> int:
        """What the backward pass keeps for one token."""
        a = self.architecture
        floats = 2 * a.width + 2 * (a.heads + a.kv_heads) * a.head_size + 2 * a.mlp
        return a.layers * floats * jnp.dtype(self.dtype).itemsize

    def _product(self, weight: Array, x: Array) -> Array:
        """x @ weight.T, in float32."""
        weight = weight.astype(self.dtype)
        if not tuning(self.mesh).weights_on_left or math.prod(x.shape[:-1]) > _FEW_ROWS:
            return contract("...i,oi->...o", x, weight)
        columns = jax.lax.optimization_barrier(x.reshape(-1, x.shape[-1]).T)  # XLA would undo the transposes
        return jax.lax.optimization_barrier(contract("oi,in->on", weight, columns)).T.reshape(*x.shape[:-1], -1)


def _rotate(x: Array, rotation: tuple[Array, Array]) -> Array:
    (cos, sin), (first, second) = rotation, jnp.split(x, 2, -1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)
