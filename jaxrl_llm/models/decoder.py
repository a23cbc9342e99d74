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
JOINABLE = (("q", "k", "v"), ("gate", "up"))  # weights that a layer also takes stacked, under a name like "gate+up"


@dataclasses.dataclass(frozen=True)
class Decoder:
    """An architecture, a precision and a mesh: all that a compiled program depends on."""

    architecture: Architecture
    dtype: str
    mesh: Mesh

    def hidden(self, params: Params, tokens: Array, positions: Array, end: Array) -> tuple[Array, Any]:
        """Final hidden states [R, L, width] of packed rows [R, L], and each layer's keys and values."""
        plan, rotation = schedule(end, *tuning(self.mesh).attention), self.rotation(positions)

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
        tokens = self._tokens(hidden)
        return tokens.restore(tokens.product(params["head" if "head" in params else "embed"], tokens.flatten(hidden)))

    def layer(self, weights: Params, x: Array, rotation: tuple[Array, Array], attend: Attend) -> tuple[Array, Any]:
        """One block on x [R, ..., width]. The learner and the sampler differ only in `attend`."""
        kv_heads, size, tokens = self.architecture.kv_heads, self.architecture.head_size, self._tokens(x)

        def project(x: Array, *names: str) -> list[Array]:
            if (joined := "+".join(names)) in weights:
                sizes = [self.architecture.layer_weights()[name].shape[0] for name in names]
                ys = list(jax.lax.split(tokens.product(weights[joined], x), sizes, tokens.features))
            else:
                ys = [tokens.product(weights[name], x) for name in names]
            if f"{names[0]}_bias" in weights:
                ys = [y + tokens.vector(weights[f"{name}_bias"]) for name, y in zip(names, ys, strict=True)]
            return [y.astype(self.dtype) for y in ys]

        normed = tokens.flatten(self.norm(weights["attention_norm"], x))
        q, k, v = (tokens.restore(y).reshape(*x.shape[:-1], -1, size) for y in project(normed, "q", "k", "v"))
        q = (_rotate(q, rotation) * size**-0.5).astype(self.dtype).reshape(*x.shape[:-1], kv_heads, -1, size)
        attended, cache = attend(q, _rotate(k, rotation).astype(self.dtype), v)
        x = checkpoint_name(x + tokens.restore(*project(tokens.flatten(attended), "o")), "product")
        gate, up = checkpoint_name(project(tokens.flatten(self.norm(weights["mlp_norm"], x)), "gate", "up"), "product")
        return constrain(x + tokens.restore(*project(jax.nn.silu(gate) * up, "down")), self.mesh, "rows"), cache

    def norm(self, scale: Array, x: Array) -> Array:
        flat = x.astype(jnp.float32).reshape(-1, x.shape[-1])  # a CPU reduces more axes ten times as slowly
        inverse = jax.lax.rsqrt(jnp.square(flat).mean(-1, keepdims=True) + self.architecture.norm_eps)
        return (flat * inverse * scale).astype(self.dtype).reshape(x.shape)

    def rotation(self, positions: Array) -> tuple[Array, Array]:
        """RoPE's cosines and sines, [..., 1, head_size / 2]."""
        angles = positions[..., None, None] * jnp.array(self.architecture.rope_frequencies, jnp.float32)
        return jnp.cos(angles), jnp.sin(angles)

    def activation_bytes(self) -> int:
        """What the backward pass keeps for one token."""
        a = self.architecture
        floats = 2 * a.width + 2 * (a.heads + a.kv_heads) * a.head_size + 2 * a.mlp
        return a.layers * floats * jnp.dtype(self.dtype).itemsize

    def _tokens(self, x: Array) -> "_Tokens":
        narrow = math.prod(x.shape[:-1]) <= tuning(self.mesh).weights_on_left
        return _Tokens(x.shape[:-1], 0 if narrow else 1, self.dtype)


@dataclasses.dataclass(frozen=True)
class _Tokens:
    """Activations as one matrix, which is how products are fastest: a row per token or, for a few, a column each."""

    shape: tuple[int, ...]
    features: int  # the matrix's axis of features
    dtype: str

    def flatten(self, x: Array) -> Array:
        rows = x.reshape(math.prod(self.shape), -1)
        return rows if self.features else jax.lax.optimization_barrier(rows.T)  # or XLA would undo the transposes

    def restore(self, matrix: Array) -> Array:
        return (matrix if self.features else jax.lax.optimization_barrier(matrix).T).reshape(*self.shape, -1)

    def vector(self, features: Array) -> Array:
        return jnp.expand_dims(features, 1 - self.features)

    def product(self, weight: Array, matrix: Array) -> Array:
        """In float32."""
        weight, matrix = weight.astype(self.dtype), matrix.astype(self.dtype)
        return contract("ni,oi->no", matrix, weight) if self.features else contract("oi,in->on", weight, matrix)


def _rotate(x: Array, rotation: tuple[Array, Array]) -> Array:
    (cos, sin), (first, second) = rotation, jnp.split(x, 2, -1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)
