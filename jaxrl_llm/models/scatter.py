"""Adding rows at indices that may repeat, quickly and in a fixed order.

Exact resume needs a GPU's sums in a fixed order. XLA gets that by turning a scatter into a loop over its indices, one
at a time, unless they are known to be unique. So on a GPU the rows of each index are summed first.
"""

import jax
import jax.numpy as jnp
from jax import Array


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


def _backward(saved: tuple[Array, Array], d_rows: Array) -> tuple[Array, None]:
    like, indices = saved
    shape = (len(like), *like.shape[2:])
    return add_rows(jnp.zeros(shape, like.dtype), indices.ravel(), d_rows.reshape(-1, *shape[1:])), None


def _forward(table: Array, indices: Array) -> tuple[Array, tuple[Array, Array]]:
    """An empty array remembers the table's shape, so that the table itself need not be kept."""
    return table[indices], (jnp.zeros((len(table), 0, *table.shape[1:]), table.dtype), indices)


take_rows.defvjp(_forward, _backward)
