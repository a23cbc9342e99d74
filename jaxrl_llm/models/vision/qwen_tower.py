"""The vision transformers of Qwen2.5-VL and Qwen3-VL, as pure functions.

Both read an image at its own resolution, with RoPE over each patch's row and column. A merger then turns each square
of neighbouring patches into one token. The patches of a token are adjacent in every array.

Axes: P patches and N tokens, both with padding, H heads, D features of a head, K levels of a token's embeddings.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_llm.models.rope import Rope, Rotation, rotate
from jaxrl_llm.models.vision.tower_layers import activation, attend, layer_norm, linear, scan_layers
from jaxrl_llm.models.vision.tower_table import TowerWeights

_NORM_EPS = 1e-6  # No config key sets it.
_NO_WINDOW = -1

type _Attend = Callable[[Array, Array, Array], Array]


class Tower(NamedTuple):
    """The settings of a tower that the shapes of its weights do not give.

    Attributes:
        full_layers: For each layer of Qwen2.5-VL, whether it attends to the whole image instead of to one window.
        block: For Qwen2.5-VL, a divisor of P that no window's number of patches exceeds.
        deepstack: For each level after the first, the layer whose output it reads and the number of its merger.
    """

    heads: int
    activation: str
    rope: Rope
    patches_per_token: int
    full_layers: tuple[bool, ...] = ()
    block: int = 0
    deepstack: tuple[tuple[int, int], ...] = ()


class Patches[T](NamedTuple):
    """One image's patches. Zeros pad every array."""

    pixels: T  # [P, channels * frames * height * width]
    coordinates: T  # [P, 3] the time, which is 0, the row and the column
    is_real: T  # [P]


def windowed_tower(tower: Tower, weights: TowerWeights, inputs: tuple[Patches[Array], Array]) -> Array:
    """Return Qwen2.5-VL's embeddings [N, 1, width].

    The inputs are the patches, with those of each window adjacent, and [P] the number of each patch's window. Windows
    are numbered from 1, and padding has 0.
    """
    patches, windows = inputs
    rotation = tower.rope.rotation(patches.coordinates[:, 0], patches.coordinates)
    attend_to_all = functools.partial(attend, is_real=patches.is_real)
    attend_to_window = functools.partial(_attend_within_windows, windows=windows, block=tower.block)

    def run_layer(hidden: Array, scanned: tuple[TowerWeights, Array]) -> Array:
        layer, is_full = scanned
        attend_to = functools.partial(jax.lax.cond, is_full, attend_to_all, attend_to_window)
        hidden += _attention(layer, _rms_norm(layer, "norm1", hidden), rotation, tower.heads, attend_to)
        normed = _rms_norm(layer, "norm2", hidden)
        gate = activation(tower.activation)(linear(layer, "mlp.gate_proj", normed))
        return hidden + linear(layer, "mlp.down_proj", gate * linear(layer, "mlp.up_proj", normed))

    hidden = linear(weights, "patch_embed.proj", patches.pixels)
    hidden = scan_layers(run_layer, hidden, (weights["layers"], jnp.array(tower.full_layers)))
    tokens = _by_token(_rms_norm(weights, "merger.ln_q", hidden), tower)
    return _mlp(weights, "merger.mlp.0", "gelu", "merger.mlp.2", tokens)[:, None]


def deepstack_tower(tower: Tower, weights: TowerWeights, inputs: tuple[Patches[Array], Array, Array]) -> Array:
    """Return the embeddings [N, K, width] of Qwen3-VL, or of Qwen3.5, whose tower has no DeepStack levels.

    The inputs are the patches, [P, 4] the rows of the learned position embeddings between which each patch lies, and
    [P, 4] the weight of each of those rows.
    """
    patches, corners, shares = inputs
    deepstack = tower.deepstack
    rotation = tower.rope.rotation(patches.coordinates[:, 0], patches.coordinates)
    attend_to_all = functools.partial(attend, is_real=patches.is_real)
    read_layers = np.array([layer for layer, _ in deepstack], np.int32)

    def run_layer(carry: tuple[Array, Array], scanned: tuple[TowerWeights, Array]) -> tuple[Array, Array]:
        hidden, kept = carry
        layer, number = scanned
        normed = layer_norm(layer, "norm1", hidden, _NORM_EPS)
        hidden += _attention(layer, normed, rotation, tower.heads, attend_to_all)
        normed = layer_norm(layer, "norm2", hidden, _NORM_EPS)
        hidden += _mlp(layer, "mlp.linear_fc1", tower.activation, "mlp.linear_fc2", normed)
        kept = jnp.where((number == read_layers)[:, None, None], hidden, kept)
        return hidden, kept

    hidden = linear(weights, "patch_embed.proj", patches.pixels)
    positions = (weights["positions"][corners] * shares[..., None]).sum(1)
    hidden += positions.astype(hidden.dtype)
    kept = jnp.zeros((len(deepstack), *hidden.shape), hidden.dtype)
    numbers = jnp.arange(len(weights["layers"]["norm1.weight"]))
    hidden, kept = scan_layers(run_layer, (hidden, kept), (weights["layers"], numbers))

    # The last merger normalises each patch, but a DeepStack merger normalises a token's patches together.
    normed = {"merger": _by_token(layer_norm(weights, "merger.norm", hidden, _NORM_EPS), tower)}
    for level, (_, merger) in enumerate(deepstack):
        name = f"deepstack_merger_list.{merger}"
        normed[name] = layer_norm(weights, f"{name}.norm", _by_token(kept[level], tower), _NORM_EPS)
    levels = [_mlp(weights, f"{name}.linear_fc1", "gelu", f"{name}.linear_fc2", normed[name]) for name in normed]
    return jnp.stack(levels, 1)


def _attention(layer: TowerWeights, inputs: Array, rotation: Rotation, heads: int, attend_to: _Attend) -> Array:
    """Return the output [P, hidden] of a layer's attention."""
    fused = linear(layer, "attn.qkv", inputs).reshape(len(inputs), 3, heads, -1)
    queries, keys, values = jnp.unstack(fused, axis=1)
    queries = rotate(queries, rotation).astype(values.dtype)
    keys = rotate(keys, rotation).astype(values.dtype)
    return linear(layer, "attn.proj", attend_to(queries, keys, values))


def _attend_within_windows(queries: Array, keys: Array, values: Array, windows: Array, block: int) -> Array:
    """Return attention [P, H * D] over arrays [P, H, D], in which a patch sees only its own window.

    Windows at an image's edges are smaller, so windows do not line up with blocks. But each one lies within a block and
    its two neighbours. So the time is linear in P, and no shape depends on the image's.
    """

    def in_blocks(array: Array) -> Array:
        return array.reshape(-1, block, *array.shape[1:])

    def with_neighbours(array: Array, fill: int = 0) -> Array:
        margin = jnp.full_like(array[:block], fill)
        blocks = in_blocks(jnp.concatenate([margin, array, margin]))
        return jnp.concatenate([blocks[:-2], blocks[1:-1], blocks[2:]], 1)

    is_visible = in_blocks(windows)[:, :, None] == with_neighbours(windows, _NO_WINDOW)[:, None]
    attend_in_block = jax.vmap(attend, in_axes=(0, None, None, 0))  # Each query has a mask of its own.
    single_queries = in_blocks(queries[:, None])
    outputs = jax.vmap(attend_in_block)(single_queries, with_neighbours(keys), with_neighbours(values), is_visible)
    return outputs.reshape(len(queries), -1)


def _mlp(weights: TowerWeights, first: str, activation_name: str, second: str, inputs: Array) -> Array:
    """Apply the linear layer `first`, an activation function and the linear layer `second`."""
    return linear(weights, second, activation(activation_name)(linear(weights, first, inputs)))


def _rms_norm(weights: TowerWeights, name: str, inputs: Array) -> Array:
    """Apply the RMSNorm `name` to `inputs` [..., hidden], in float32."""
    exact = inputs.astype(jnp.float32)
    normalised = exact * jax.lax.rsqrt(jnp.square(exact).mean(-1, keepdims=True) + _NORM_EPS)
    return (normalised * weights[f"{name}.weight"]).astype(inputs.dtype)


def _by_token(hidden: Array, tower: Tower) -> Array:
    """Return `hidden` [P, hidden] with the patches of each token side by side in one row."""
    return hidden.reshape(len(hidden) // tower.patches_per_token, -1)
