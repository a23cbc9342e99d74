"""Flash attention over packed rows on Hopper GPUs, as three Mosaic GPU kernels.

The kernels make the same three sweeps as the TPU's in `flash`, and `sweep_gpu` runs them. Scores have the fixed side
first. Exponentials are in base 2, which is what the hardware computes.

Axes: R rows, L tokens, Lq of them queries, K key heads, Q query heads per key head, H head size.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jaxrl_llm.models.blockwise import HIDDEN
from jaxrl_llm.models.live_blocks import Mask, full_blocks, live_blocks
from jaxrl_llm.models.sweep_gpu import Kernel, Side, State, add_product, along_fixed, along_moving, products, sweep

_LOG2_E = math.log2(math.e)
_NARROW = 128  # up to this head size, two float32 sums of a block fit in registers
# Far above HIDDEN, so that a hidden score has no weight even before its query has met a visible key.
_LOWEST_TOP = HIDDEN / 2**10


class _Options(NamedTuple):
    cap: float | None
    interpret: Any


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
    interpret: Any = None,
) -> Array:
    """Attend on one device, with the arguments of `flash.flash_attention`, in bfloat16 and with heads of up to 256.

    `interpret` takes Mosaic GPU's `InterpretGPUParams`, to emulate the kernels on a CPU.
    """
    heads = q.reshape(*q.shape[:2], -1, q.shape[-1])
    return _attend(_Options(cap, interpret), heads, k, v, (positions, end, first, window)).reshape(q.shape)


def _sides(q: Array, k: Array, v: Array, mask: Mask) -> tuple[Side, Side]:
    """Return the queries' operands and the keys'. Keys at a query's horizon or shallower are outside its window."""
    positions, end, first, window = mask
    places = lax.broadcasted_iota(jnp.int32, end.shape, 1)

    def own(x: Array) -> Array:
        return lax.dynamic_slice_in_dim(x, first, q.shape[1], 1)[:, None]

    queries = {"q": q, "place": own(places)}
    keys = {"k": k, "v": v, "place": places[:, None], "end": end[:, None]}
    if window is not None:
        queries["horizon"] = own(positions) - window
        keys["depth"] = positions[:, None]
    return queries, keys


def _capped(scores: Array, cap: float | None) -> tuple[Array, Array | None]:
    """Return the capped scores, and the cap's slope if there is a cap."""
    if cap is None:
        return scores, None
    squashed = jnp.tanh(scores * (1 / cap))
    return cap * squashed, 1 - squashed * squashed


def _masked(scores: Array, queries: Side, keys: Side, partly_hidden: Array, keys_fixed: bool = False) -> Array:
    """Hide the scores that the mask hides. Most blocks are wholly visible, and skip the comparisons."""
    of_query, of_key = (along_moving, along_fixed) if keys_fixed else (along_fixed, along_moving)

    def hide() -> Array:
        place = of_query(queries["place"], scores)
        visible = (of_key(keys["place"], scores) <= place) & (place < of_key(keys["end"], scores))
        if "depth" in keys:
            visible &= of_key(keys["depth"], scores) > of_query(queries["horizon"], scores)
        return jnp.where(visible, scores, HIDDEN)

    return lax.cond(partly_hidden, hide, lambda: scores)


def _blocks(mask: Mask, count: int, queries: int, keys: int) -> tuple[Array, Array]:
    return live_blocks(mask, count, queries, keys), full_blocks(mask, count, queries, keys)


def _forward(options: _Options, q: Array, k: Array, v: Array, mask: Mask) -> tuple[Array, tuple]:
    def step(state: State, queries: Side, keys: Side, partly_hidden: Array) -> State:
        out, top, mass = state
        (scores,) = products((queries["q"], keys["k"]))
        scores = _masked(_capped(scores, options.cap)[0], queries, keys, partly_hidden)
        new_top = jnp.maximum(top, scores.max(1) * _LOG2_E)
        weights = jnp.exp2(scores * _LOG2_E - along_fixed(new_top, scores))
        fade = jnp.exp2(top - new_top)
        mass = fade * mass + weights.sum(1)
        (out,) = add_product((out * along_fixed(fade, out), weights, keys["v"]))
        return out, new_top, mass

    def finish(state: State) -> State:
        out, top, mass = state
        return out * along_fixed(1 / mass, out), top + jnp.log(mass) * _LOG2_E

    kernel = Kernel("attention", sums=1, vectors=(_LOWEST_TOP, 0.0), step=step, finish=finish, vector_outputs=1)
    sizes = (128, 128) if q.shape[-1] <= _NARROW else (128, 64)
    blocks = _blocks(mask, q.shape[1], *sizes)
    results = sweep(kernel, *_sides(q, k, v, mask), *blocks, sizes, options.interpret)
    out, log2_mass = checkpoint_name(results, "attention")
    return out, (q, k, v, mask, out, log2_mass)


def _backward(options: _Options, saved: tuple, d_out: Array) -> tuple:
    q, k, v, mask, out, log2_mass = saved
    queries, keys = _sides(q, k, v, mask)
    expected = (d_out.astype(jnp.float32) * out).sum(-1).mT  # the mean, under the softmax, of the weights' gradient
    queries |= {"d_out": d_out, "log2_mass": log2_mass, "expected": expected}

    def pull(queries: Side, keys: Side, partly_hidden: Array, keys_fixed: bool) -> tuple[Array, Array]:
        """Return the softmax's weights, and the gradient of the scores before the cap."""
        pairs = (queries["q"], keys["k"]), (queries["d_out"], keys["v"])
        scores, d_weights = products(*(pair[::-1] if keys_fixed else pair for pair in pairs))
        scores, slope = _capped(scores, options.cap)
        of_query = along_moving if keys_fixed else along_fixed
        excess = d_weights - of_query(queries["expected"], scores)
        if slope is not None:  # before the mask, so that the slope's registers are free by then
            excess *= slope
        scores = _masked(scores, queries, keys, partly_hidden, keys_fixed)
        weights = jnp.exp2(scores * _LOG2_E - of_query(queries["log2_mass"], scores))
        return weights, weights * excess

    def to_queries(state: State, queries: Side, keys: Side, partly_hidden: Array) -> State:
        _, d_scores = pull(queries, keys, partly_hidden, keys_fixed=False)
        return add_product((state[0], d_scores, keys["k"]))

    def to_keys(wanted: str, state: State, keys: Side, queries: Side, partly_hidden: Array) -> State:
        weights, d_scores = pull(queries, keys, partly_hidden, keys_fixed=True)
        factors = {"k": (d_scores, queries["q"]), "v": (weights, queries["d_out"])}
        return add_product(*((total, *factors[name]) for total, name in zip(state, wanted, strict=True)))

    narrow = q.shape[-1] <= _NARROW
    sizes = (128, 64) if narrow else (64, 64)  # two fixed matrices of wide heads fill the shared memory sooner
    run = partial(sweep, sizes=sizes, interpret=options.interpret)
    (d_q,) = run(Kernel("attention_dq", 1, to_queries), queries, keys, *_blocks(mask, q.shape[1], *sizes))
    by_key = [table.mT for table in _blocks(mask, q.shape[1], *sizes[::-1])]
    gradients = []
    for wanted in ["kv"] if narrow else ["k", "v"]:
        gradients += run(Kernel(f"attention_d{wanted}", len(wanted), partial(to_keys, wanted)), keys, queries, *by_key)
    return d_q, *gradients, None


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(options: _Options, q: Array, k: Array, v: Array, mask: Mask) -> Array:
    return _forward(options, q, k, v, mask)[0]


_attend.defvjp(_forward, _backward)
