"""A block-sparse loop as one Mosaic GPU kernel for Hopper: each fixed block meets its live moving blocks.

A thread block owns one fixed block of one head. One of its warpgroups copies the moving blocks into shared memory, a
step ahead. Each of the others carries float32 state for 64 of the fixed tokens. No sum crosses thread blocks, so
the order of additions is the same in every run.

A side's operands are matrices [R, L, heads, H] and vectors [R, heads or 1, L], by name. If the moving side has more
heads, a fixed block meets every head of its group. Padding is zeros.

Flash attention over packed rows on Hopper GPUs, as three Mosaic GPU kernels.

The kernels make the same three sweeps as the TPU's in `flash`, and `sweep_gpu` runs them. Scores have the fixed side
first. Exponentials are in base 2, which is what the hardware computes.

Axes: R rows, L tokens, Lq of them queries, K key heads, Q query heads per key head, H head size.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxrl_llm.models.blockwise_attention import HIDDEN, Mask, full_blocks, live_blocks

State = tuple[Array, ...]
Side = dict[str, Any]

_TILE = 64  # a warpgroup's tokens, and the multiple to which heads are padded
_STAGES = 2  # moving blocks in shared memory at once
_COPYING_REGISTERS = 40  # what the copying warpgroup keeps, leaving the rest to the others
# The layout in which tensor cores read 16-bit matrices from shared memory.
_SWIZZLED = (plgpu.TilingTransform((8, _TILE)), plgpu.SwizzleTransform(128))  # type: ignore[abstract]
_MATRIX = plgpu.Layout.WGMMA
_PER_FIXED = _MATRIX.reduce(1)
_PER_MOVING = _MATRIX.reduce(0)


class Kernel(NamedTuple):
    """What a sweep computes. The state is `sums` matrices [64, H], which start at zero, and then some vectors [64].

    Attributes:
        step: `(state, fixed, moving, partly_hidden)` gives the next state. Matrices are given as references to shared
            memory, and vectors as `along_fixed` and `along_moving` take them.
        vectors: The first value of each of the state's vectors.
        finish: From the last state to the outputs: `sums` matrices, and then `vector_outputs` vectors.
    """

    name: str
    sums: int
    step: Callable[[State, Side, Side, Array], State]
    vectors: tuple[float, ...] = ()
    finish: Callable[[State], State] = tuple
    vector_outputs: int = 0


class _Plan(NamedTuple):
    schedule: Any  # [R, fixed blocks] the fixed blocks, in the order in which they start
    order: Any  # [R, fixed blocks, moving blocks] the moving blocks, in the order in which a fixed block meets them
    live: Any  # [R, fixed blocks] how many of them it meets
    masked: Any  # [R, fixed blocks] how many of those are partly hidden


def along_fixed(vector: Array, like: Array) -> Array:
    """Repeat a vector with one entry for each fixed token, to the shape of `like`."""
    return lax.broadcast_in_dim(vector, like.shape, [0])


def along_moving(ref: Any, like: Array) -> Array:
    """Load a vector with one entry for each moving token, and repeat it to the shape of `like`."""
    return lax.broadcast_in_dim(plgpu.load(ref, layout=_PER_MOVING), like.shape, [1])


def products(*pairs: tuple[Any, Any]) -> State:
    """Return fixed @ moving.T in float32, for each pair of a fixed and a moving matrix."""

    def multiply(*results: Any) -> State:
        for result, (fixed, moving) in zip(results, pairs, strict=True):
            plgpu.wgmma(result, fixed, moving.transpose((1, 0)))
        return tuple(result[...] for result in results)

    return pl.run_scoped(multiply, *(plgpu.ACC((_TILE, moving.shape[0]), jnp.float32) for _, moving in pairs))


def add_product(*terms: tuple[Array, Array, Any]) -> State:
    """Return total + weights @ moving, for each such triple. The weights are rounded to the moving matrix's dtype."""

    def add(weights: Array, moving: Any, total: Any) -> None:
        plgpu.wgmma(total, weights, moving)

    return tuple(
        pl.run_state(partial(add, weights.astype(moving.dtype), moving))(plgpu.ACC.init(total))
        for total, weights, moving in terms
    )


def sweep(
    kernel: Kernel, fixed: Side, moving: Side, live: Array, full: Array, sizes: tuple[int, int], interpret: Any
) -> list[Array]:
    """Run `kernel`, whose outputs are laid out like the fixed operands.

    Args:
        live: [R, fixed blocks, moving blocks], true for the pairs that meet.
        full: The same shape, true for the pairs in which the mask hides nothing.
        sizes: Tokens in a fixed and in a moving block, both multiples of 64.
        interpret: None, or the settings of Mosaic GPU's interpreter.
    """
    length, width = _matrices(fixed)[0].shape[1::2]

    def pad(size: int, x: Array) -> Array:
        if x.ndim == 3:
            return jnp.pad(x, ((0, 0), (0, 0), (0, -x.shape[2] % size)))
        return jnp.pad(x, ((0, 0), (0, -x.shape[1] % size), (0, 0), (0, -width % _TILE)))

    fixed = jax.tree.map(partial(pad, sizes[0]), fixed)
    moving = jax.tree.map(partial(pad, sizes[1]), moving)
    # Each fixed block's list has the partly hidden blocks first, then the wholly visible, then those that it skips.
    order = jnp.argsort(jnp.where(live, full.astype(jnp.int32), 2), axis=-1, stable=True)
    meetings = live.sum(-1)
    # The busiest fixed blocks start first, so that none of them is left to run alone at the end.
    plan = _Plan(jnp.argsort(-meetings, axis=-1), order, meetings, (live & ~full).sum(-1))
    outs = _launch(kernel, plan, fixed, moving, sizes, interpret)
    return [x[..., :length] if x.ndim == 3 else x[:, :length, :, :width] for x in outs]


def _matrices(side: Side) -> list[Any]:
    return [side[name] for name in sorted(side) if side[name].ndim == 4]


def _launch(
    kernel: Kernel, plan: _Plan, fixed: Side, moving: Side, sizes: tuple[int, int], interpret: Any
) -> list[Array]:
    lead = _matrices(fixed)[0]
    rows, length, heads, width = lead.shape
    moving_heads = _matrices(moving)[0].shape[2]
    visitors = max(1, moving_heads // heads)  # moving heads that meet one fixed head
    workers = sizes[0] // _TILE

    def body(plan: _Plan, fixed: Side, moving: Side, *refs: Any) -> None:
        *outs, held, arrived = refs
        row, turn, head, worker = map(lax.axis_index, ("row", "turn", "head", "warpgroup"))
        block = plan.schedule[row, turn]
        steps = plan.live[row, block] * visitors
        masked_steps = plan.masked[row, block] * visitors
        first_visitor = lax.div(head * moving_heads, heads)
        own = pl.ds(block * sizes[0] + worker * _TILE, _TILE)

        def spec(x: Any) -> plgpu.BlockSpec:
            def at(step: Array) -> tuple:
                there = plan.order[row, block, lax.div(step, visitors)]
                visitor = first_visitor + lax.rem(step, visitors)
                return (row, there, visitor, 0) if x.ndim == 4 else (row, visitor if x.shape[1] > 1 else 0, there)

            if x.ndim == 4:
                return plgpu.BlockSpec((None, sizes[1], None, width), at, transforms=_SWIZZLED)
            return plgpu.BlockSpec((None, None, sizes[1]), at)

        def work(loop: Callable[[Any], Any]) -> None:
            for name, ref in held.items():
                plgpu.copy_gmem_to_smem(fixed[name].at[row, own, head], ref.at[worker], arrived.at[worker])
            vectors = {
                name: plgpu.load(ref.at[row, head if ref.shape[1] > 1 else 0, own], layout=_PER_FIXED, optimized=False)
                for name, ref in fixed.items()
                if name not in held
            }
            state = [plgpu.layout_cast(jnp.zeros((_TILE, width), jnp.float32), _MATRIX) for _ in range(kernel.sums)]
            state += [plgpu.layout_cast(jnp.full(_TILE, value, jnp.float32), _PER_FIXED) for value in kernel.vectors]
            plgpu.barrier_wait(arrived.at[worker])
            results = kernel.finish(loop((tuple(state), vectors))[0])

            # The fixed matrices are no longer needed, so the results leave through their shared memory.
            exits = [ref.at[worker] for ref in held.values()][: kernel.sums]
            for ref, result in zip(exits, results, strict=False):
                ref[...] = result.astype(ref.dtype)
            plgpu.commit_smem()
            for ref, out in zip(exits, outs, strict=False):
                plgpu.copy_smem_to_gmem(ref, out.at[row, own, head])
            for result, out in zip(results[kernel.sums :], outs[kernel.sums :], strict=True):
                out[row, head, own] = result
            plgpu.wait_smem_to_gmem(0)

        def meet(index: tuple[Array], visiting: Side, carry: tuple[State, Side]) -> tuple[State, Side]:
            state, vectors = carry
            mine = vectors | {name: ref.at[worker] for name, ref in held.items()}
            state = kernel.step(state, mine, visiting, index[0] < masked_steps)
            plgpu.commit_smem()  # the step's reads of vectors must precede the copy that overwrites them
            return state, vectors

        plgpu.emit_pipeline_warp_specialized(
            meet,  # type: ignore[arg-type]
            grid=(steps,),
            in_specs=[{name: spec(ref) for name, ref in moving.items()}],  # type: ignore[list-item]
            max_concurrent_steps=_STAGES,
            num_compute_wgs=workers,
            memory_registers=_COPYING_REGISTERS,
            wg_axis="warpgroup",
            compute_context=work,
        )(moving)

    shapes = [jax.ShapeDtypeStruct(lead.shape, lead.dtype)] * kernel.sums
    shapes += [jax.ShapeDtypeStruct((rows, heads, length), jnp.float32)] * kernel.vector_outputs
    held = {
        name: plgpu.SMEM((workers, _TILE, width), x.dtype, transforms=_SWIZZLED)
        for name, x in fixed.items()
        if x.ndim == 4
    }
    return plgpu.kernel(
        body,
        out_type=shapes,
        scratch_types=[held, plgpu.Barrier(num_arrivals=len(held), num_barriers=workers)],
        grid=(rows, length // sizes[0], heads),
        grid_names=("row", "turn", "head"),
        num_threads=workers + 1,
        thread_name="warpgroup",
        kernel_name=kernel.name,
        compiler_params=plgpu.CompilerParams(approx_math=True),
        interpret=interpret,
    )(plan, fixed, moving)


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
