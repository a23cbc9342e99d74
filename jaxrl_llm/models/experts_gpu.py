"""A grouped matmul on Hopper GPUs, by Tokamax's Mosaic GPU kernels. Axes: T rows, E experts, I inputs, O outputs."""

import jax
import jax.numpy as jnp
import tokamax
from jax import Array
from jax.lax import RaggedDotDimensionNumbers

_BLOCK = 128  # rows that the weights' gradient sums at a time
_BY_WEIGHT = RaggedDotDimensionNumbers((((1,), (1,)), ((), ())), (0,), (0,))  # [T, I] and [E, I, O] give [T, O]
_BY_ROWS = RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), (0,), ())  # [T, I] and [T, O] give [E, I, O]


def ragged_dot(rows: Array, weight: Array, sizes: Array) -> Array:
    """Return `jax.lax.ragged_dot` of bfloat16 operands, except that rows in no group come out undefined."""
    whole_blocks = jnp.pad(rows, ((0, -len(rows) % _BLOCK), (0, 0)))
    return _product(whole_blocks, weight, sizes)[: len(rows)]


def _kernel(left: Array, right: Array, sizes: Array, axes: RaggedDotDimensionNumbers) -> Array:
    """Call Tokamax with its default blocks. Its look-up of tuned ones logs a long warning for each shape it lacks.

    Its own gradient is traced outside this context, which is why there is one below.
    """
    with tokamax.config.ignore_autotuning_cache(True):
        return tokamax.ragged_dot_general(left, right, sizes, axes, implementation="mosaic")


@jax.custom_vjp
def _product(rows: Array, weight: Array, sizes: Array) -> Array:
    return _kernel(rows, weight, sizes, _BY_WEIGHT)


def _backward(inputs: tuple[Array, Array, Array], d_result: Array) -> tuple[Array, Array, None]:
    rows, weight, sizes = inputs
    d_weight = _kernel(rows, d_result, sizes, _BY_ROWS)
    return _product(d_result, weight.mT, sizes), d_weight, None


_product.defvjp(lambda *inputs: (_product.fun(*inputs), inputs), _backward)
