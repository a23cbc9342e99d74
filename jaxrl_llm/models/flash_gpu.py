"""Flash attention over packed rows, as Mosaic GPU kernels for Hopper GPUs.

The kernels make the same block-sparse sweeps as those in `flash_tpu`: one side's block stays fixed while the other
side's live blocks move past it, and scores have the fixed side first. Exponentials are in base 2, which is what the
hardware computes.

A thread block owns one fixed block of one head. One of its warpgroups copies the moving blocks into shared memory, a
step ahead. Each of the other warpgroups carries float32 state for 64 of the fixed tokens. No sum crosses thread blocks,
so the order of additions is the same in every run.

A side's operands are matrices [R, L, heads, H] and vectors [R, heads or 1, L], by name. If the moving side has more
heads, a fixed block visits every head of its group. Padding is zeros.

Axes: R rows, L tokens, Lq of which are queries, K key heads, Q query heads per key head, H head size.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, Ref, lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxrl_llm.models.attention_mask import HIDDEN, Mask, full_blocks, live_blocks
from jaxrl_llm.models.attention_sinks import add_sinks, sink_gradient

_TILE = 64  # A warpgroup has this many tokens, and the head size is padded to a multiple of it.
_STAGES = 2  # This many moving blocks are in shared memory at once.
_COPYING_REGISTERS = 40  # The copying warpgroup keeps this many registers, and leaves the rest to the others.
_SMALL_HEAD = 128  # Up to this head size, two float32 sums of a block fit in registers.
_LOG2_E = math.log2(math.e)
# The running maximum starts far above HIDDEN, so that a masked score has no weight even before any key is visible.
_INITIAL_MAX = HIDDEN / 2**10
# Tensor cores read 16-bit matrices from shared memory in this layout.
_SWIZZLED = (plgpu.TilingTransform((8, _TILE)), plgpu.SwizzleTransform(128))  # type: ignore[abstract]
_MATRIX_LAYOUT = plgpu.Layout.WGMMA
_FIXED_VECTOR_LAYOUT = _MATRIX_LAYOUT.reduce(1)
_MOVING_VECTOR_LAYOUT = _MATRIX_LAYOUT.reduce(0)

_State = tuple[Array, ...]
_Operand = Any  # An array or, inside a kernel, one of Pallas's several types of reference to an array.
_Side = dict[str, _Operand]


class _Options(NamedTuple):
    cap: float | None
    interpret: plgpu.InterpretGPUParams | None


class _Kernel(NamedTuple):
    """What a sweep computes. Its state is `sums` matrices [64, H], which start at zero, and then some vectors [64].

    Attributes:
        step: `step(state, fixed, moving, partly_masked)` returns the next state. Matrices are given as references to
            shared memory, and vectors as `_broadcast_fixed` and `_broadcast_moving` take them.
        vectors: The initial value of each of the state's vectors.
        finish: Takes the last state, and returns the outputs: `sums` matrices, and then `vector_outputs` vectors.
    """

    name: str
    sums: int
    step: Callable[[_State, _Side, _Side, Array], _State]
    vectors: tuple[float, ...] = ()
    finish: Callable[[_State], _State] = tuple
    vector_outputs: int = 0


class _Schedule(NamedTuple):
    """The order in which a sweep visits pairs of blocks."""

    fixed_order: Array  # [R, fixed blocks] the fixed blocks, in the order in which they start
    moving_order: Array  # [R, fixed blocks, moving blocks] the moving blocks, in the order in which they are visited
    live: Array  # [R, fixed blocks] how many moving blocks are visited
    masked: Array  # [R, fixed blocks] how many of the visited blocks are partly masked


def flash_attention(
    q: Array,
    k: Array,
    v: Array,
    positions: Array,
    end: Array,
    first_query: Array,
    window: Array | None,
    *,
    cap: float | None,
    sinks: Array | None = None,
    ahead: Array | None = None,
    interpret: plgpu.InterpretGPUParams | None = None,
) -> Array:
    """Return attention [R, Lq, K, Q, H] on one device, in bfloat16 and for head sizes of up to 256.

    The arguments are those of `flash_tpu.flash_attention`. Pass `interpret` to emulate the kernels on a CPU.
    """
    flat_heads = q.reshape(*q.shape[:2], -1, q.shape[-1])
    mask = Mask(positions, end, first_query, window, ahead)
    if sinks is not None:
        sinks = sinks.reshape(1, -1, 1)
    return _attend(_Options(cap, interpret), flat_heads, k, v, sinks, mask).reshape(q.shape)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(options: _Options, q: Array, k: Array, v: Array, sinks: Array | None, mask: Mask) -> Array:
    """Attend with queries [R, Lq, K * Q, H] and sinks [1, K * Q, 1]. The result has the queries' shape."""
    return _forward(options, q, k, v, sinks, mask)[0]


def _forward(options: _Options, q: Array, k: Array, v: Array, sinks: Array | None, mask: Mask) -> tuple[Array, tuple]:
    """Return the attention output, computed by an online softmax, and the residuals for `_backward`."""

    def step(state: _State, queries: _Side, keys: _Side, partly_masked: Array) -> _State:
        out, max_score, sum_exp = state
        (scores,) = _matmuls((queries["q"], keys["k"]))
        scores, _ = _apply_cap(scores, options.cap)
        scores = _apply_mask(scores, queries, keys, partly_masked)
        new_max = jnp.maximum(max_score, scores.max(1) * _LOG2_E)
        weights = jnp.exp2(scores * _LOG2_E - _broadcast_fixed(new_max, scores))
        rescale = jnp.exp2(max_score - new_max)
        sum_exp = rescale * sum_exp + weights.sum(1)
        (out,) = _accumulate((out * _broadcast_fixed(rescale, out), weights, keys["v"]))
        return out, new_max, sum_exp

    def finish(state: _State) -> _State:
        out, max_score, sum_exp = state
        return out * _broadcast_fixed(1 / sum_exp, out), max_score + jnp.log(sum_exp) * _LOG2_E

    kernel = _Kernel("attention", sums=1, vectors=(_INITIAL_MAX, 0.0), step=step, finish=finish, vector_outputs=1)
    sizes = (128, 128) if q.shape[-1] <= _SMALL_HEAD else (128, 64)
    live, full = _block_tables(mask, q.shape[1], *sizes)
    queries, keys = _sides(q, k, v, mask)
    out, log2_sum_exp = _sweep(kernel, queries, keys, live, full, sizes, options.interpret)
    if sinks is not None:
        out, logsumexp = add_sinks(out, log2_sum_exp.mT / _LOG2_E, sinks.mT)
        log2_sum_exp = logsumexp.mT * _LOG2_E
    out, log2_sum_exp = checkpoint_name((out, log2_sum_exp), "attention")
    return out, (q, k, v, sinks, mask, out, log2_sum_exp)


def _backward(options: _Options, residuals: tuple, d_out: Array) -> tuple[Array | None, ...]:
    """Return the gradients of q, k, v and the sinks."""
    q, k, v, sinks, mask, out, log2_sum_exp = residuals
    queries, keys = _sides(q, k, v, mask)
    # This is the mean, under the softmax, of the weights' gradient.
    mean_d_weights = (d_out.astype(jnp.float32) * out).sum(-1).mT
    queries |= {"d_out": d_out, "log2_sum_exp": log2_sum_exp, "expected_d_weights": mean_d_weights}

    def softmax_backward(queries: _Side, keys: _Side, partly_masked: Array, keys_fixed: bool) -> tuple[Array, Array]:
        """Return the softmax's weights, and the gradient of the scores before the cap."""
        if keys_fixed:
            scores, d_weights = _matmuls((keys["k"], queries["q"]), (keys["v"], queries["d_out"]))
        else:
            scores, d_weights = _matmuls((queries["q"], keys["k"]), (queries["d_out"], keys["v"]))
        scores, cap_derivative = _apply_cap(scores, options.cap)
        per_query = _broadcast_moving if keys_fixed else _broadcast_fixed
        centred = d_weights - per_query(queries["expected_d_weights"], scores)
        if cap_derivative is not None:  # This comes before the mask, to free the derivative's registers by then.
            centred *= cap_derivative
        scores = _apply_mask(scores, queries, keys, partly_masked, keys_fixed)
        weights = jnp.exp2(scores * _LOG2_E - per_query(queries["log2_sum_exp"], scores))
        return weights, weights * centred

    def query_step(state: _State, queries: _Side, keys: _Side, partly_masked: Array) -> _State:
        _, d_scores = softmax_backward(queries, keys, partly_masked, keys_fixed=False)
        return _accumulate((state[0], d_scores, keys["k"]))

    def key_step(names: str, state: _State, keys: _Side, queries: _Side, partly_masked: Array) -> _State:
        """Add to the gradients that `names` lists: "k", "v" or "kv"."""
        weights, d_scores = softmax_backward(queries, keys, partly_masked, keys_fixed=True)
        factors = {"k": (d_scores, queries["q"]), "v": (weights, queries["d_out"])}
        return _accumulate(*((total, *factors[name]) for total, name in zip(state, names, strict=True)))

    small_heads = q.shape[-1] <= _SMALL_HEAD
    sizes = (128, 64) if small_heads else (64, 64)  # Two fixed matrices of large heads fill the shared memory sooner.
    sweep = partial(_sweep, sizes=sizes, interpret=options.interpret)
    live, full = _block_tables(mask, q.shape[1], *sizes)
    gradients = sweep(_Kernel("attention_dq", 1, query_step), queries, keys, live, full)
    live, full = (table.mT for table in _block_tables(mask, q.shape[1], *sizes[::-1]))
    for names in ["kv"] if small_heads else ["k", "v"]:
        kernel = _Kernel(f"attention_d{names}", len(names), partial(key_step, names))
        gradients += sweep(kernel, keys, queries, live, full)
    d_sinks = None if sinks is None else sink_gradient(sinks, log2_sum_exp / _LOG2_E, mean_d_weights)
    return *gradients, d_sinks, None


_attend.defvjp(_forward, _backward)


def _sides(q: Array, k: Array, v: Array, mask: Mask) -> tuple[_Side, _Side]:
    """Return the operands of the queries and the keys. A key within the window is deeper than the query's horizon."""
    indices = mask.indices()
    queries = {"q": q, "place": mask.at_queries(indices, q.shape[1])[:, None]}
    keys = {"k": k, "v": v, "place": indices[:, None], "end": mask.end[:, None]}
    if mask.window is not None:
        queries["horizon"] = mask.at_queries(mask.positions, q.shape[1])[:, None] - mask.window
        keys["depth"] = mask.positions[:, None]
    last_keys = mask.last_keys(q.shape[1])
    if last_keys is not None:
        queries["last_key"] = last_keys[:, None]
    return queries, keys


def _block_tables(mask: Mask, query_count: int, query_block: int, key_block: int) -> tuple[Array, Array]:
    """Return which pairs of blocks are live and which are wholly visible, each as [R, query blocks, key blocks]."""
    return live_blocks(mask, query_count, query_block, key_block), full_blocks(
        mask, query_count, query_block, key_block
    )


def _apply_cap(scores: Array, cap: float | None) -> tuple[Array, Array | None]:
    """Return the soft-capped scores and, if there is a cap, its derivative."""
    if cap is None:
        return scores, None
    squashed = jnp.tanh(scores * (1 / cap))
    return cap * squashed, 1 - squashed * squashed


def _apply_mask(scores: Array, queries: _Side, keys: _Side, partly_masked: Array, keys_fixed: bool = False) -> Array:
    """Replace masked scores by HIDDEN. Most blocks are wholly visible, and skip the comparisons."""
    per_query = _broadcast_moving if keys_fixed else _broadcast_fixed
    per_key = _broadcast_fixed if keys_fixed else _broadcast_moving

    def masked() -> Array:
        place = per_query(queries["place"], scores)
        last_key = per_query(queries["last_key"], scores) if "last_key" in queries else place
        visible = (per_key(keys["place"], scores) <= last_key) & (place < per_key(keys["end"], scores))
        if "depth" in keys:
            visible &= per_key(keys["depth"], scores) > per_query(queries["horizon"], scores)
        return jnp.where(visible, scores, HIDDEN)

    return lax.cond(partly_masked, masked, lambda: scores)


def _broadcast_fixed(vector: _Operand, like: Array) -> Array:
    """Broadcast a vector with one entry for each fixed token to the shape of `like`."""
    return lax.broadcast_in_dim(vector, like.shape, [0])


def _broadcast_moving(vector: _Operand, like: Array) -> Array:
    """Load a vector with one entry for each moving token, and broadcast it to the shape of `like`."""
    return lax.broadcast_in_dim(plgpu.load(vector, layout=_MOVING_VECTOR_LAYOUT), like.shape, [1])


def _matmuls(*pairs: tuple[_Operand, _Operand]) -> _State:
    """Return fixed @ moving.T in float32, for each pair of a fixed and a moving matrix."""

    def multiply(*results: _Operand) -> _State:
        for result, (fixed, moving) in zip(results, pairs, strict=True):
            plgpu.wgmma(result, fixed, moving.transpose((1, 0)))
        return tuple(result[...] for result in results)

    return pl.run_scoped(multiply, *(plgpu.ACC((_TILE, moving.shape[0]), jnp.float32) for _, moving in pairs))


def _accumulate(*terms: tuple[Array, Array, _Operand]) -> _State:
    """Return total + weights @ moving, for each such triple. The weights are rounded to the moving matrix's dtype."""

    def add(weights: Array, moving: _Operand, total: _Operand) -> None:
        plgpu.wgmma(total, weights, moving)

    return tuple(
        pl.run_state(partial(add, weights.astype(moving.dtype), moving))(plgpu.ACC.init(total))
        for total, weights, moving in terms
    )


def _sweep(
    kernel: _Kernel,
    fixed: _Side,
    moving: _Side,
    live: Array,
    full: Array,
    sizes: tuple[int, int],
    interpret: plgpu.InterpretGPUParams | None,
) -> list[Array]:
    """Run `kernel`, whose outputs are laid out like the fixed operands.

    Args:
        live: [R, fixed blocks, moving blocks], true for the pairs to visit.
        full: The same shape, true for the pairs in which the mask hides nothing.
        sizes: The tokens in a fixed and in a moving block, both multiples of 64.
    """
    _, length, _, width = _first_matrix(fixed).shape

    def pad(size: int, operand: Array) -> Array:
        if _is_matrix(operand):
            return jnp.pad(operand, ((0, 0), (0, -operand.shape[1] % size), (0, 0), (0, -width % _TILE)))
        return jnp.pad(operand, ((0, 0), (0, 0), (0, -operand.shape[2] % size)))

    fixed = jax.tree.map(partial(pad, sizes[0]), fixed)
    moving = jax.tree.map(partial(pad, sizes[1]), moving)
    # Each fixed block lists the partly masked blocks first, then the wholly visible blocks, then those that it skips.
    moving_order = jnp.argsort(jnp.where(live, full.astype(jnp.int32), 2), axis=-1, stable=True)
    live_counts = live.sum(-1)
    # The busiest fixed blocks start first, so that none of them is left to run alone at the end.
    fixed_order = jnp.argsort(-live_counts, axis=-1)
    schedule = _Schedule(fixed_order, moving_order, live_counts, masked=(live & ~full).sum(-1))
    outputs = _launch(kernel, schedule, fixed, moving, sizes, interpret)
    return [output[:, :length, :, :width] if _is_matrix(output) else output[..., :length] for output in outputs]


def _launch(
    kernel: _Kernel,
    schedule: _Schedule,
    fixed: _Side,
    moving: _Side,
    sizes: tuple[int, int],
    interpret: plgpu.InterpretGPUParams | None,
) -> list[Array]:
    """Launch one thread block for each row, fixed block and fixed head. The operands are padded to whole blocks."""
    fixed_size, moving_size = sizes
    matrix = _first_matrix(fixed)
    rows, length, heads, width = matrix.shape
    moving_heads = _first_matrix(moving).shape[2]
    group_size = max(1, moving_heads // heads)  # One fixed head visits this many moving heads.
    workers = fixed_size // _TILE  # This counts the warpgroups that compute.

    def body(schedule: _Schedule, fixed: _Side, moving: _Side, *refs: _Operand) -> None:
        *outputs, shared_matrices, barriers = refs
        row, turn, head, worker = map(lax.axis_index, ("row", "turn", "head", "warpgroup"))
        block = schedule.fixed_order[row, turn]
        steps = schedule.live[row, block] * group_size
        masked_steps = schedule.masked[row, block] * group_size
        first_moving_head = lax.div(head * moving_heads, heads)
        tokens = pl.ds(block * fixed_size + worker * _TILE, _TILE)

        def block_spec(operand: Ref) -> plgpu.BlockSpec:
            def index_map(step: Array) -> tuple:
                moving_block = schedule.moving_order[row, block, lax.div(step, group_size)]
                moving_head = first_moving_head + lax.rem(step, group_size)
                if _is_matrix(operand):
                    return row, moving_block, moving_head, 0
                return row, moving_head if operand.shape[1] > 1 else 0, moving_block

            if _is_matrix(operand):
                return plgpu.BlockSpec((None, moving_size, None, width), index_map, transforms=_SWIZZLED)
            return plgpu.BlockSpec((None, None, moving_size), index_map)

        def compute(pipeline: Callable[[tuple[_State, _Side]], tuple[_State, _Side]]) -> None:
            """Load one warpgroup's fixed operands, run the loop over the moving blocks, and store the results."""
            for name, ref in shared_matrices.items():
                plgpu.copy_gmem_to_smem(fixed[name].at[row, tokens, head], ref.at[worker], barriers.at[worker])
            vectors = {}
            for name, ref in fixed.items():
                if name not in shared_matrices:
                    source = ref.at[row, head if ref.shape[1] > 1 else 0, tokens]
                    vectors[name] = plgpu.load(source, layout=_FIXED_VECTOR_LAYOUT, optimized=False)
            state = _initial_state(kernel, width)
            plgpu.barrier_wait(barriers.at[worker])
            state, _ = pipeline((state, vectors))
            results = kernel.finish(state)

            # The fixed matrices are no longer needed, so the results are copied out through their shared memory.
            buffers = [ref.at[worker] for ref in shared_matrices.values()][: kernel.sums]
            for buffer, result in zip(buffers, results, strict=False):
                buffer[...] = result.astype(buffer.dtype)
            plgpu.commit_smem()
            for buffer, output in zip(buffers, outputs, strict=False):
                plgpu.copy_smem_to_gmem(buffer, output.at[row, tokens, head])
            for result, output in zip(results[kernel.sums :], outputs[kernel.sums :], strict=True):
                output[row, head, tokens] = result
            plgpu.wait_smem_to_gmem(0)

        def visit(index: tuple[Array], moving_block: _Side, carry: tuple[_State, _Side]) -> tuple[_State, _Side]:
            state, vectors = carry
            fixed_block = vectors | {name: ref.at[worker] for name, ref in shared_matrices.items()}
            state = kernel.step(state, fixed_block, moving_block, index[0] < masked_steps)
            plgpu.commit_smem()  # The step must have read the vectors before the next copy overwrites them.
            return state, vectors

        plgpu.emit_pipeline_warp_specialized(
            visit,  # type: ignore[arg-type]
            grid=(steps,),
            in_specs=[{name: block_spec(ref) for name, ref in moving.items()}],  # type: ignore[list-item]
            max_concurrent_steps=_STAGES,
            num_compute_wgs=workers,
            memory_registers=_COPYING_REGISTERS,
            wg_axis="warpgroup",
            compute_context=compute,
        )(moving)

    shapes = [jax.ShapeDtypeStruct(matrix.shape, matrix.dtype)] * kernel.sums
    shapes += [jax.ShapeDtypeStruct((rows, heads, length), jnp.float32)] * kernel.vector_outputs
    scratch = {
        name: plgpu.SMEM((workers, _TILE, width), operand.dtype, transforms=_SWIZZLED)
        for name, operand in fixed.items()
        if _is_matrix(operand)
    }
    return plgpu.kernel(
        body,
        out_type=shapes,
        scratch_types=[scratch, plgpu.Barrier(num_arrivals=len(scratch), num_barriers=workers)],
        grid=(rows, length // fixed_size, heads),
        grid_names=("row", "turn", "head"),
        num_threads=workers + 1,
        thread_name="warpgroup",
        kernel_name=kernel.name,
        compiler_params=plgpu.CompilerParams(approx_math=True),
        interpret=interpret,
    )(schedule, fixed, moving)


def _initial_state(kernel: _Kernel, width: int) -> _State:
    """Return one warpgroup's state before it has visited any block."""
    sums = [plgpu.layout_cast(jnp.zeros((_TILE, width), jnp.float32), _MATRIX_LAYOUT) for _ in range(kernel.sums)]
    vectors = [plgpu.layout_cast(jnp.full(_TILE, value, jnp.float32), _FIXED_VECTOR_LAYOUT) for value in kernel.vectors]
    return *sums, *vectors


def _is_matrix(operand: Array | Ref) -> bool:
    return operand.ndim == 4


def _first_matrix(side: _Side) -> Array:
    return next(side[name] for name in sorted(side) if _is_matrix(side[name]))
