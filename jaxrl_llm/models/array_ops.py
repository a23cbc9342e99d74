"""Matrix products, in the layout that the hardware computes fastest.

Adding rows at indices that may repeat, quickly and in a fixed order.

Exact resume needs a GPU's sums in a fixed order. XLA gets that by turning a scatter into a loop over its indices, one
at a time, unless they are known to be unique. So on a GPU the rows of each index are summed first.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from jaxrl_llm.models.tuning import tuning


def precision(operand: Array) -> jax.lax.Precision | None:
    """Accelerators would round float32 inputs unasked."""
    return jax.lax.Precision.HIGHEST if operand.dtype == jnp.float32 else None


def contract(equation: str, left: Array, right: Array) -> Array:
    """Return a product in the precision of `right`, summed in float32. Its backward products are computed likewise."""
    if right.dtype == jnp.float32:
        return plain_contract(equation, left, right)
    return _narrow_contract(equation, left.astype(right.dtype), right)


def plain_contract(equation: str, left: Array, right: Array) -> Array:
    """Return the same product, for hand-written passes. JAX's own gradient of it would have float32 operands."""
    left = left.astype(right.dtype)
    return jnp.einsum(equation, left, right, precision=precision(right), preferred_element_type=jnp.float32)


def _backward_products(equation: str, operands: tuple[Array, Array], d_result: Array) -> tuple[Array, Array]:
    """Round the result's float32 gradient to the operands' dtype, so that neither operand has to be widened."""
    left, right = operands
    left_axes, right_axes, result_axes = equation.replace("->", ",").split(",")
    d_left = plain_contract(f"{result_axes},{right_axes}->{left_axes}", d_result, right)
    d_right = plain_contract(f"{result_axes},{left_axes}->{right_axes}", d_result, left)
    return d_left.astype(left.dtype), d_right.astype(right.dtype)


_narrow_contract = jax.custom_vjp(plain_contract, nondiff_argnums=(0,))
_narrow_contract.defvjp(lambda equation, *operands: (plain_contract(equation, *operands), operands), _backward_products)


def through_forward_rules(function: Callable[..., Any], *inputs: Any) -> Any:
    """Call `function` so that forward mode can differentiate it, even if it calls `contract`.

    JAX refuses forward mode on a `custom_vjp`, but `jax.vjp` replaces each with its forward rule.
    """
    return jax.vjp(function, *inputs)[0]


def soft_cap(x: Array, cap: float | None) -> Array:
    return cap * jnp.tanh(x / cap) if cap else x


@dataclasses.dataclass(frozen=True)
class Tokens:
    """Activations as products take them. On one CPU that is a matrix: a row per token or, for a few, a column each.

    Across devices they keep their axes, since merging two that are split would move data.
    """

    shape: tuple[int, ...]
    flat: tuple[int, ...]
    features: int  # the axis of features
    dtype: str

    @classmethod
    def of(cls, x: Array, mesh: Mesh, dtype: str) -> "Tokens":
        shape, count, tuned = x.shape[:-1], math.prod(x.shape[:-1]), tuning(mesh)
        if not tuned.flat:
            return cls(shape, shape, -1, dtype)
        return cls(shape, (count,), 0 if count <= tuned.weights_on_left else -1, dtype)

    def flatten(self, x: Array) -> Array:
        rows = x.reshape(*self.flat, -1)
        return rows if self.features else jax.lax.optimization_barrier(rows.T)  # or XLA would undo the transposes

    def restore(self, flat: Array) -> Array:
        return (flat if self.features else jax.lax.optimization_barrier(flat).T).reshape(*self.shape, -1)

    def vector(self, features: Array) -> Array:
        return features if self.features else features[:, None]

    def product(self, weight: Array, flat: Array) -> Array:
        """In float32."""
        weight, flat = weight.astype(self.dtype), flat.astype(self.dtype)
        return contract("...i,oi->...o", flat, weight) if self.features else contract("oi,in->on", weight, flat)


def add_rows(total: Array, indices: Array, rows: Array) -> Array:
    """Return `total` with `rows` [N, ...] added at `indices` [N]. An index past the end adds nothing."""
    return jax.lax.platform_dependent(total, indices, rows, cuda=add_sorted, default=_add_directly)


def _add_directly(total: Array, indices: Array, rows: Array) -> Array:
    return total.at[indices].add(rows.astype(total.dtype), mode="drop", wrap_negative_indices=False)


def add_sorted(total: Array, indices: Array, rows: Array) -> Array:
    """Return the same by sorting. Each round doubles the neighbours that a row has summed of those with its index."""
    places = jnp.arange(len(indices))
    indices, order = jax.lax.sort_key_val(indices, places)

    def double(power: Array, sums: Array) -> Array:
        earlier = places - (1 << power)
        same = (earlier >= 0) & (indices[earlier] == indices)
        return sums + jnp.where(jnp.expand_dims(same, range(1, sums.ndim)), jnp.roll(sums, 1 << power, 0), 0)

    in_order = rows.at[order].get(mode="promise_in_bounds", unique_indices=True).astype(jnp.float32)
    sums = jax.lax.fori_loop(0, (len(indices) - 1).bit_length(), double, in_order)
    last = (indices != jnp.roll(indices, -1)) | (places == len(indices) - 1)
    targets = jnp.where(last & (indices < len(total)), indices, len(total) + places)
    return total.at[targets].add(sums.astype(total.dtype), mode="drop", unique_indices=True)


@jax.custom_vjp
def take_rows(table: Array, indices: Array) -> Array:
    """Return `table[indices]`, with a gradient that is added by `add_rows`."""
    return table[indices]


def _backward_scatter(saved: tuple[Array, Array], d_rows: Array) -> tuple[Array, None]:
    like, indices = saved
    shape = (len(like), *like.shape[2:])
    return add_rows(jnp.zeros(shape, like.dtype), indices.ravel(), d_rows.reshape(-1, *shape[1:])), None


def _forward(table: Array, indices: Array) -> tuple[Array, tuple[Array, Array]]:
    """An empty array remembers the table's shape, so that the table itself need not be kept."""
    return table[indices], (jnp.zeros((len(table), 0, *table.shape[1:]), table.dtype), indices)


take_rows.defvjp(_forward, _backward_scatter)
