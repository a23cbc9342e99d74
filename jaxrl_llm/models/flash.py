"""Flash attention (Dao 2023, arXiv:2307.08691) over packed rows, as Pallas kernels for TPUs.

Three sweeps make it: blocks of queries meet keys for the output and again for the queries' gradient, and blocks of
keys meet queries for the other two gradients. Scores have the fixed side first, so no sweep transposes them.

Axes: R rows, L tokens, Lq of them queries, K key heads, Q query heads per key head, H head size.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jaxrl_llm.models.blockwise import HIDDEN
from jaxrl_llm.models.live_blocks import Mask, live_blocks
from jaxrl_llm.models.sweep import Kernel, State, sweep


class _Options(NamedTuple):
    cap: float | None
    blocks: tuple[int, int]
    sweep: Callable[..., list[Array]]


class _Queries(NamedTuple):
    q: Array
    place: Array
    horizon: Array | None  # keys at this depth or less are outside the window
    d_out: Array | None = None
    log_mass: Array | None = None
    expected: Array | None = None  # the mean, under the softmax, of the weights' gradient


class _Keys(NamedTuple):
    k: Array
    v: Array
    place: Array
    end: Array
    depth: Array | None


def flash_attention(
    q: Array,
    k: Array,
    v: Array,
    positions: Array,
    end: Array,
    first: Array,
    window: Array | None,
    *,
    cap: float | None,
    blocks: tuple[int, int],
    interpret: bool = False,
) -> Array:
    """Attention on one device, where key k is visible to query q when k <= q < end[k] and it is within the window.

    Args:
        q: [R, Lq, K, Q, H] scaled queries, in bfloat16 or float32. The result has this shape and dtype.
        k, v: [R, L, K, H] the whole row's keys and values.
        positions: [R, L] each token's depth in a forest laid out depth first.
        end: [R, L] where each token's subtree ends.
        first: [] the first query's place in the row.
        window: [] if given, a key is visible only when positions[q] - positions[k] < window.
        cap: If given, scores become cap * tanh(scores / cap).
        blocks: Most queries and most keys in a block. A TPU takes at least 128 of each.
        interpret: Emulate the kernels, as a CPU must.
    """
    options = _Options(cap, blocks, partial(sweep, interpret=interpret))
    return _attend(options, q, k, v, (positions, end, first, window))


def _dot(left: Array, right: Array, axis: int) -> Array:
    """Sum over left's columns and `axis` of right, in right's precision. Accelerators would round float32 unasked."""
    precision = lax.Precision.HIGHEST if right.dtype == jnp.float32 else lax.Precision.DEFAULT
    return lax.dot_general(left.astype(right.dtype), right, (((1,), (axis,)), ((), ())), precision, jnp.float32)


def _scores(products: Array, queries: _Queries, keys: _Keys, cap: float | None) -> tuple[Array, Array | float]:
    """Capped and masked scores, and the cap's slope."""
    visible = (keys.place <= queries.place) & (queries.place < keys.end)
    if keys.depth is not None and queries.horizon is not None:
        visible &= keys.depth > queries.horizon
    if cap is None:
        return jnp.where(visible, products, HIDDEN), 1.0
    squashed = jnp.tanh(products * (1 / cap))
    return jnp.where(visible, cap * squashed, HIDDEN), 1 - squashed * squashed


def _sides(q: Array, k: Array, v: Array, mask: Mask) -> tuple[_Queries, _Keys]:
    positions, end, first, window = mask
    places = lax.broadcasted_iota(jnp.int32, end.shape, 1)

    def own(x: Array) -> Array:
        return lax.dynamic_slice_in_dim(x, first, q.shape[1], 1)[:, None, None]

    depth, horizon = (None, None) if window is None else (positions[:, None, None], own(positions) - window)
    k, v = k.swapaxes(1, 2)[:, :, None], v.swapaxes(1, 2)[:, :, None]
    keys = _Keys(k, v, places[:, None, None], end[:, None, None], depth)
    return _Queries(jnp.moveaxis(q, 1, 3), own(places), horizon), keys


def _forward(options: _Options, q: Array, k: Array, v: Array, mask: Mask) -> tuple[Array, tuple]:
    def start(size: int, width: int) -> State:
        zero = jnp.zeros((size, 1), jnp.float32)
        return jnp.zeros((size, width), jnp.float32), zero + HIDDEN, zero

    def step(state: State, queries: _Queries, keys: _Keys) -> State:
        (out, top, mass), (scores, _) = state, _scores(_dot(queries.q, keys.k, 1), queries, keys, options.cap)
        new_top = jnp.maximum(top, scores.max(1, keepdims=True))
        weights, fade = jnp.exp(scores - new_top), jnp.exp(top - new_top)
        return fade * out + _dot(weights, keys.v, 0), new_top, fade * mass + weights.sum(1, keepdims=True)

    def finish(state: State) -> State:
        out, top, mass = state
        return (out / mass).astype(q.dtype), top + jnp.log(mass)

    kernel, live = Kernel("attention", start, step, finish), partial(live_blocks, mask, q.shape[1])
    out, log_mass = options.sweep(kernel, *_sides(q, k, v, mask), live, options.blocks)
    out, log_mass = checkpoint_name((jnp.moveaxis(out, 3, 1), log_mass), "attention")
    return out, (q, k, v, mask, out, log_mass)


def _backward(options: _Options, saved: tuple, d_out: Array) -> tuple:
    q, k, v, mask, out, log_mass = saved
    (queries, keys), live = _sides(q, k, v, mask), partial(live_blocks, mask, q.shape[1])
    expected = jnp.moveaxis((d_out.astype(jnp.float32) * out).sum(-1), 1, 3)
    queries = queries._replace(d_out=jnp.moveaxis(d_out, 1, 3), log_mass=log_mass, expected=expected)

    def pull(products: Array, d_weights: Array, queries: Any, keys: _Keys) -> tuple[Array, Array]:
        """The softmax's weights, and the gradient of the products."""
        scores, slope = _scores(products, queries, keys, options.cap)
        weights = jnp.exp(scores - queries.log_mass)
        return weights, weights * (d_weights - queries.expected) * slope

    def to_queries(state: State, queries: Any, keys: _Keys) -> State:
        _, d_products = pull(_dot(queries.q, keys.k, 1), _dot(queries.d_out, keys.v, 1), queries, keys)
        return (state[0] + _dot(d_products, keys.k, 0),)

    def to_keys(state: State, keys: _Keys, queries: Any) -> State:
        weights, d_products = pull(_dot(keys.k, queries.q, 1), _dot(keys.v, queries.d_out, 1), queries, keys)
        return state[0] + _dot(d_products, queries.q, 0), state[1] + _dot(weights, queries.d_out, 0)

    def sums(name: str, count: int, step: Callable[..., State]) -> Kernel:
        def finish(state: State) -> State:
            return tuple(x.astype(q.dtype) for x in state)

        return Kernel(name, lambda *shape: (jnp.zeros(shape, jnp.float32),) * count, step, finish)

    def live_by_key(fixed: int, moving: int) -> Array:
        return live(moving, fixed).swapaxes(1, 2)

    (d_q,) = options.sweep(sums("attention_dq", 1, to_queries), queries, keys, live, options.blocks)
    d_k, d_v = options.sweep(sums("attention_dkv", 2, to_keys), keys, queries, live_by_key, options.blocks[::-1])
    return jnp.moveaxis(d_q, 3, 1), d_k[:, :, 0].swapaxes(1, 2), d_v[:, :, 0].swapaxes(1, 2), None


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(options: _Options, q: Array, k: Array, v: Array, mask: Mask) -> Array:
    return _forward(options, q, k, v, mask)[0]


_attend.defvjp(_forward, _backward)
