"""Holding a LoRA run's frozen base in 8-bit integers or in NF4 (Dettmers et al. 2023, arXiv:2305.14314).

Each row of a matrix is cut into blocks, and each block is divided by its largest magnitude and then rounded. A layer's
matrices are dequantised just before the layer runs, so the matmuls are the usual ones.
"""

import dataclasses
import functools
import math
from statistics import NormalDist
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.sharding import Mesh

from jaxrl_llm.models.sharding import Rules, sharding, shardings_of
from jaxrl_llm.models.weight_table import Table, Weight, role

KINDS = ("int8", "nf4")
_BLOCK = 64  # The most weights that share a scale.
_INT8_LIMIT = 127
# These are small, and their rounding would change a token's experts or a whole sequence's recurrent state.
_NEVER_QUANTIZED = ("router", "positions", "delta_conv", "delta_beta", "delta_decay", "delta_beta_decay")


def _nf4_levels() -> np.ndarray:
    """Return NF4's 16 values: evenly spaced quantiles of a normal distribution, scaled to [-1, 1], with an exact 0."""
    outermost = 1 - (1 / 30 + 1 / 32) / 2
    below = [-NormalDist().inv_cdf(share) for share in np.linspace(outermost, 0.5, 8)[:-1]]
    above = [NormalDist().inv_cdf(share) for share in np.linspace(0.5, outermost, 9)]
    return (np.array(below + above) / above[-1]).astype(np.float32)


NF4_LEVELS = _nf4_levels()


class Quantized(struct.PyTreeNode):
    """A quantised matrix [..., out, in], or a stack of them. Indexing selects along the axes before the last."""

    codes: Array  # int8 [..., out, in], or for NF4 uint8 [..., out, in / 2] with two neighbours in each byte
    scales: Array  # float32 [..., out, blocks]
    checksums: Array  # uint32 [..., out, 1] the sum of each original row's bits in bfloat16, which identifies the base

    def __getitem__(self, index: Any) -> "Quantized":
        return jax.tree.map(lambda array: array[index], self)

    @property
    def is_nf4(self) -> bool:
        """Whether the codes are NF4's, and not 8-bit integers."""
        return self.codes.dtype == jnp.uint8

    @property
    def shape(self) -> tuple[int, ...]:
        """Return the shape of the original array."""
        return (*self.codes.shape[:-1], self.codes.shape[-1] * (2 if self.is_nf4 else 1))


def is_quantized(node: object) -> bool:
    """Return whether a node of a pytree is a `Quantized`. Pass this as `is_leaf` to keep each one whole."""
    return isinstance(node, Quantized)


def quantized_table(table: Table, kind: str) -> Table:
    """Return a model's table with its matrices marked to be held in the form `kind`."""

    def mark(path: jax.tree_util.KeyPath, weight: Weight) -> Weight:
        is_exempt = role(jax.tree_util.keystr(path[-1:], simple=True)) in _NEVER_QUANTIZED
        is_packable = weight.is_matrix and weight.shape[-1] % 2 == 0
        return dataclasses.replace(weight, quantize=kind) if is_packable and not is_exempt else weight

    return jax.tree.map_with_path(mark, table)


def abstract_quantized(weight: Weight, mesh: Mesh, rules: Rules) -> Quantized:
    """Return the shapes, dtypes and shardings of a weight that `quantized_table` marked."""
    *rows, inputs = weight.shape

    def describe(columns: int, dtype: str) -> Any:
        shape = (*rows, columns)
        return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype), sharding=sharding(mesh, weight.axes, shape, rules))

    codes = describe(inputs // 2, "uint8") if weight.quantize == "nf4" else describe(inputs, "int8")
    return Quantized(codes, describe(inputs // math.gcd(inputs, _BLOCK), "float32"), describe(1, "uint32"))


def unquantized_shapes(abstract: Any) -> Any:
    """Return abstract weights in which a float32 array stands for each `Quantized`."""

    def widen(leaf: Any) -> jax.ShapeDtypeStruct:
        if not is_quantized(leaf):
            return leaf
        return jax.ShapeDtypeStruct(leaf.shape, jnp.float32, sharding=leaf.codes.sharding)

    return jax.tree.map(widen, abstract, is_leaf=is_quantized)


def quantize(array: Array, like: Quantized) -> Quantized:
    """Return `array` [..., out, in] in the form, and with the shardings, of the abstract `like`."""
    return _quantizer(like.is_nf4, like.scales.shape[-1], shardings_of(like))(array)


def dequantize(weight: Array | Quantized, dtype: str) -> Array:
    """Return the values [..., out, in] of a quantised weight in `dtype`. A plain array is returned as it is."""
    if not isinstance(weight, Quantized):
        return weight
    if weight.is_nf4:
        codes = jnp.stack([weight.codes & 15, weight.codes >> 4], -1)
        # A chain of selections is elementwise, whereas a table look-up would be a gather, which is slow on a TPU.
        values = jax.lax.select_n(codes, *[jnp.full(codes.shape, level) for level in NF4_LEVELS])
    else:
        values = weight.codes.astype(jnp.float32)
    blocks = values.reshape(*weight.scales.shape, -1) * weight.scales[..., None]
    return blocks.astype(dtype).reshape(weight.shape)


@functools.lru_cache(maxsize=64)
def _quantizer(nf4: bool, block_count: int, shardings: Quantized) -> jax.stages.Wrapped:
    def run(array: Array) -> Quantized:
        blocks = array.astype(jnp.float32).reshape(*array.shape[:-1], block_count, -1)
        largest = jnp.abs(blocks).max(-1)
        scaled = (blocks / jnp.where(largest > 0, largest, 1)[..., None]).reshape(array.shape)
        bits = jax.lax.bitcast_convert_type(array.astype(jnp.bfloat16), jnp.uint16)
        checksums = bits.sum(-1, dtype=jnp.uint32, keepdims=True)
        if not nf4:
            return Quantized(jnp.round(scaled * _INT8_LIMIT).astype(jnp.int8), largest / _INT8_LIMIT, checksums)
        midpoints = (NF4_LEVELS[:-1] + NF4_LEVELS[1:]) / 2
        codes = functools.reduce(jnp.add, [(scaled > midpoint).astype(jnp.uint8) for midpoint in midpoints])
        return Quantized(codes[..., 0::2] | (codes[..., 1::2] << 4), largest, checksums)

    return jax.jit(run, out_shardings=shardings)
