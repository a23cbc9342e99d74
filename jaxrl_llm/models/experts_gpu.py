"""The experts' grouped matmul on Hopper GPUs, computed by Tokamax's Mosaic GPU kernels.

Axes: N rows, which are sorted by expert, E experts, I input features, O output features.
"""

import jax
import jax.numpy as jnp
import tokamax
from jax import Array
from jax.lax import RaggedDotDimensionNumbers

_BLOCK = 128  # The kernel for the weights' gradient sums this many rows at a time.
_ROWS_BY_WEIGHT = RaggedDotDimensionNumbers((((1,), (1,)), ((), ())), (0,), (0,))  # [N, I] and [E, I, O] give [N, O].
_ROWS_BY_ROWS = RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), (0,), ())  # [N, I] and [N, O] give [E, I, O].


def ragged_dot(rows: Array, weight: Array, sizes: Array) -> Array:
    """Return `jax.lax.ragged_dot` [N, O] of bfloat16 `rows` [N, I] and `weight` [E, I, O], in groups of `sizes` [E].

    The result is undefined for rows that are in no group.
    """
    padded = jnp.pad(rows, ((0, -len(rows) % _BLOCK), (0, 0)))
    return _matmul(padded, weight, sizes)[: len(rows)]


def _call_tokamax(left: Array, right: Array, sizes: Array, axes: RaggedDotDimensionNumbers) -> Array:
    """Call Tokamax with its default block sizes. Its autotuning cache logs a long warning for each shape it lacks."""
    with tokamax.config.ignore_autotuning_cache(True):
        return tokamax.ragged_dot_general(left, right, sizes, axes, implementation="mosaic")


@jax.custom_vjp
def _matmul(rows: Array, weight: Array, sizes: Array) -> Array:
    """Multiply with a custom gradient, since Tokamax's own would be traced outside `_call_tokamax`'s context."""
    return _call_tokamax(rows, weight, sizes, _ROWS_BY_WEIGHT)


def _forward(rows: Array, weight: Array, sizes: Array) -> tuple[Array, tuple[Array, Array, Array]]:
    return _matmul.fun(rows, weight, sizes), (rows, weight, sizes)


def _backward(inputs: tuple[Array, Array, Array], d_result: Array) -> tuple[Array, Array, None]:
    rows, weight, sizes = inputs
    d_weight = _call_tokamax(rows, d_result, sizes, _ROWS_BY_ROWS)
    return _matmul(d_result, weight.mT, sizes), d_weight, None


_matmul.defvjp(_forward, _backward)
