"""A block-sparse loop as one Mosaic GPU kernel for Hopper: each fixed block meets its live moving blocks.

A thread block owns one fixed block of one head. One of its warpgroups copies the moving blocks into shared memory, a
step ahead. Each of the others carries float32 state for 64 of the fixed tokens. No sum crosses thread blocks, so
the order of additions is the same in every run.

A side's operands are matrices [R, L, heads, H] and vectors [R, heads or 1, L], by name. If the moving side has more
heads, a fixed block meets every head of its group. Padding is zeros.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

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
