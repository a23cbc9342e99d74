"""The array operations that layers are built from: matmuls with a set precision and layout, and deterministic scatters.

Exact resume needs a GPU to add in a fixed order. XLA achieves that by turning a scatter into a loop over its indices,
one at a time, unless the indices are known to be unique. So on a GPU, `add_rows` first sums the rows of each index.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from jaxrl_llm.models.tuning import tuning


def precision(operand: Array) -> jax.lax.Precision | None:
    """Return the matmul precision that keeps an accelerator from rounding a float32 operand, as it does by default."""
    return jax.lax.Precision.HIGHEST if operand.dtype == jnp.float32 else None


def contract(equation: str, left: Array, right: Array) -> Array:
    """Return an einsum in the precision of `right`, accumulated in float32. The backward matmuls work the same way."""
    if right.dtype == jnp.float32:
        return plain_contract(equation, left, right)
    return _low_precision_contract(equation, left.astype(right.dtype), right)


def plain_contract(equation: str, left: Array, right: Array) -> Array:
    """Return the einsum of `contract` without its custom gradient, for code that has a hand-written backward pass.

    JAX's own gradient of this function would multiply float32 operands.
    """
    left = left.astype(right.dtype)
    return jnp.einsum(equation, left, right, precision=precision(right), preferred_element_type=jnp.float32)


def _contract_forward(equation: str, left: Array, right: Array) -> tuple[Array, tuple[Array, Array]]:
    return plain_contract(equation, left, right), (left, right)


def _contract_backward(equation: str, operands: tuple[Array, Array], d_result: Array) -> tuple[Array, Array]:
    """Round the result's float32 gradient to the operands' dtype, so that neither operand has to be upcast."""
    left, right = operands
    left_axes, right_axes, result_axes = equation.replace("->", ",").split(",")
    d_left = plain_contract(f"{result_axes},{right_axes}->{left_axes}", d_result, right)
    d_right = plain_contract(f"{result_axes},{left_axes}->{right_axes}", d_result, left)
    return d_left.astype(left.dtype), d_right.astype(right.dtype)


_low_precision_contract = jax.custom_vjp(plain_contract, nondiff_argnums=(0,))
_low_precision_contract.defvjp(_contract_forward, _contract_backward)


def through_forward_rules[Result](function: Callable[..., Result], *inputs: object) -> Result:
    """Call `function` so that forward mode can differentiate it, even if it calls `contract`.

    JAX refuses forward mode on a `custom_vjp`, but `jax.vjp` replaces each `custom_vjp` with its forward rule.
    """
    return jax.vjp(function, *inputs)[0]


def soft_cap(values: Array, cap: float | None) -> Array:
    """Return cap * tanh(values / cap), or the values unchanged if there is no cap."""
    return cap * jnp.tanh(values / cap) if cap else values


@dataclasses.dataclass(frozen=True)
class MatmulLayout:
    """The layout of activations [..., features] in which the hardware multiplies them by weights fastest.

    On one CPU device that is a matrix with a row for each token or, for a few tokens, a column for each. Elsewhere the
    activations keep their axes, since merging two sharded axes would move data between devices.
    """

    token_shape: tuple[int, ...]  # the activations' axes before the features
    flat_shape: tuple[int, ...]  # what those axes are reshaped to
    feature_axis: int  # 0 if each token is a column, and otherwise -1
    dtype: str

    @classmethod
    def of(cls, activations: Array, mesh: Mesh, dtype: str) -> Self:
        """Return the layout for the tokens of `activations` [..., features] on this hardware."""
        shape = activations.shape[:-1]
        if not tuning(mesh).flat:
            return cls(shape, shape, -1, dtype)
        count = math.prod(shape)
        return cls(shape, (count,), 0 if count <= tuning(mesh).weights_on_left else -1, dtype)

    def flatten(self, activations: Array) -> Array:
        """Return `activations` [..., features] in this layout."""
        rows = activations.reshape(*self.flat_shape, -1)
        if self.feature_axis == 0:
            return jax.lax.optimization_barrier(rows.T)  # Without the barrier, XLA would undo the transposes.
        return rows

    def restore(self, flat: Array) -> Array:
        """Return activations that are in this layout as [..., features]."""
        if self.feature_axis == 0:
            flat = jax.lax.optimization_barrier(flat).T
        return flat.reshape(*self.token_shape, -1)

    def broadcastable(self, bias: Array) -> Array:
        """Return `bias` [features] in a shape that can be added to activations in this layout."""
        return bias[:, None] if self.feature_axis == 0 else bias

    def matmul(self, weight: Array, flat: Array) -> Array:
        """Apply `weight` [out, in] to activations in this layout. The result is float32, and in this layout too."""
        weight = weight.astype(self.dtype)
        flat = flat.astype(self.dtype)
        if self.feature_axis == 0:
            return contract("oi,in->on", weight, flat)
        return contract("...i,oi->...o", flat, weight)


def add_rows(total: Array, indices: Array, rows: Array) -> Array:
    """Return `total` with `rows` [N, ...] added at `indices` [N]. Indices may repeat, and those past the end add 0."""
    return jax.lax.platform_dependent(total, indices, rows, cuda=add_sorted, default=_add_directly)


def _add_directly(total: Array, indices: Array, rows: Array) -> Array:
    return total.at[indices].add(rows.astype(total.dtype), mode="drop", wrap_negative_indices=False)


def add_sorted(total: Array, indices: Array, rows: Array) -> Array:
    """Compute `add_rows` by sorting the rows, taking a segmented prefix sum, and scattering to unique indices."""
    ranks = jnp.arange(len(indices))
    indices, order = jax.lax.sort_key_val(indices, ranks)

    def double_span(power: Array, sums: Array) -> Array:
        """Double the number of earlier rows with the same index that each row's sum covers."""
        earlier = ranks - (1 << power)
        same_index = (earlier >= 0) & (indices[earlier] == indices)
        return sums + jnp.where(jnp.expand_dims(same_index, range(1, sums.ndim)), jnp.roll(sums, 1 << power, 0), 0)

    sorted_rows = rows.at[order].get(mode="promise_in_bounds", unique_indices=True).astype(jnp.float32)
    sums = jax.lax.fori_loop(0, (len(indices) - 1).bit_length(), double_span, sorted_rows)
    # The last row of each index has the whole sum. The other rows go to distinct indices past the end.
    is_last = (indices != jnp.roll(indices, -1)) | (ranks == len(indices) - 1)
    targets = jnp.where(is_last & (indices < len(total)), indices, len(total) + ranks)
    return total.at[targets].add(sums.astype(total.dtype), mode="drop", unique_indices=True)


@jax.custom_vjp
def take_rows(table: Array, indices: Array) -> Array:
    """Return `table[indices]`, with a gradient that is scattered by `add_rows`."""
    return table[indices]


def _take_rows_forward(table: Array, indices: Array) -> tuple[Array, tuple[Array, Array]]:
    """Save an empty array that records the table's shape and dtype, so that the table itself need not be kept."""
    return table[indices], (jnp.zeros((len(table), 0, *table.shape[1:]), table.dtype), indices)


def _take_rows_backward(residuals: tuple[Array, Array], d_rows: Array) -> tuple[Array, None]:
    empty, indices = residuals
    row_shape = empty.shape[2:]
    zeros = jnp.zeros((len(empty), *row_shape), empty.dtype)
    return add_rows(zeros, indices.ravel(), d_rows.reshape(-1, *row_shape)), None


take_rows.defvjp(_take_rows_forward, _take_rows_backward)
