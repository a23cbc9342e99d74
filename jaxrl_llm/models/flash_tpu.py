"""Flash attention (Dao 2023, arXiv:2307.08691) over packed rows, as three Pallas kernels for TPUs.

Each kernel is a block-sparse sweep. One side's block stays fixed and carries float32 state, while the other side's
blocks move past it. Blocks that the mask hides are skipped. The queries are fixed for the output and for their own
gradient, and the keys are fixed for the gradients of keys and values. Scores have the fixed side first, so no sweep
transposes them.

A side's operands are matrices [R, K, G, L, H] and vectors [R, K, G, L]. An operand whose K or G is 1 is shared along
that axis. A fixed block visits every member of the moving side's group. Inside a kernel, a matrix is [block, H], a
fixed vector is a column and a moving vector is a row. Padding is zeros.

Axes: R rows, L tokens, Lq of which are queries, K key heads, Q query heads per key head, G members of a head's group
(Q for queries, 1 for keys), H head size.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, Ref, ShapeDtypeStruct, lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu

from jaxrl_llm.errors import ConfigError
from jaxrl_llm.models.attention_mask import HIDDEN, Mask, live_blocks
from jaxrl_llm.models.attention_sinks import add_sinks, sink_gradient

_LANES = 128  # A TPU moves vectors in multiples of this length.
_MAX_SCALARS = 2**18 - 2**12  # The int32s that fit in 1 MiB of scalar memory, less the compiler's share.

_State = tuple[Array, ...]


class _Options(NamedTuple):
    cap: float | None
    blocks: tuple[int, int]
    interpret: bool


class _Queries(NamedTuple):
    """The operands of the query side. The last three are only for the backward pass."""

    q: Array  # [R, K, Q, Lq, H]
    place: Array  # [R, 1, 1, Lq] the index in the row
    horizon: Array | None  # [R, 1, 1, Lq] the greatest depth that is outside the sliding window
    last_key: Array | None  # [R, 1, 1, Lq] the index of the last visible key, if that may be after the query
    d_out: Array | None = None  # [R, K, Q, Lq, H]
    logsumexp: Array | None = None  # [R, K, Q, Lq]
    delta: Array | None = None  # [R, K, Q, Lq] the mean, under the softmax, of the weights' gradient


class _Keys(NamedTuple):
    """The operands of the key side."""

    k: Array  # [R, K, 1, L, H]
    v: Array  # [R, K, 1, L, H]
    place: Array  # [R, 1, 1, L] the index in the row
    end: Array  # [R, 1, 1, L]
    depth: Array | None  # [R, 1, 1, L], only with a sliding window


_Side = _Queries | _Keys


class _Kernel(NamedTuple):
    """What a sweep computes.

    Attributes:
        start: Takes the shape of a fixed matrix's block, and returns state arrays that have that shape or are columns.
        step: Takes the state, a fixed block and a moving block, and returns the next state.
        finish: Takes the last state, and returns a block of each output: a matrix, or a column for a vector.
    """

    name: str
    start: Callable[[int, int], _State]
    step: Callable[..., _State]
    finish: Callable[[_State], _State]


class _Schedule(NamedTuple):
    """The pairs of a fixed and a moving block that a sweep visits."""

    sizes: tuple[int, int]  # the tokens in a fixed and in a moving block
    counts: tuple[int, ...]  # the fixed and the moving blocks in a row
    pairs: Array  # flat indices into [R, fixed blocks, moving blocks], with the live pairs first and in order
    starts: Array  # [R * fixed blocks + 1] where each fixed block's pairs begin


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
    blocks: tuple[int, int],
    sinks: Array | None = None,
    ahead: Array | None = None,
    interpret: bool = False,
) -> Array:
    """Return attention on one device. Key k is visible to query q when k <= q < end[k] and k is within the window.

    Args:
        q: [R, Lq, K, Q, H] scaled queries, in bfloat16 or float32. The result has this shape and dtype.
        k, v: [R, L, K, H] the whole row's keys and values.
        positions: [R, L] each token's depth in a forest that is laid out depth first.
        end: [R, L] where each token's subtree ends.
        first_query: [] the first query's index in the row.
        window: [] if given, a key is visible only when positions[q] - positions[k] < window.
        cap: If given, scores become cap * tanh(scores / cap).
        blocks: The most queries and the most keys in a block. A TPU takes at least 128 of each.
        sinks: [K, Q] if given, each query head's attention sink, in float32.
        ahead: [R, L] if given, each token also sees this many of the tokens that follow it.
        interpret: Whether to emulate the kernels, as a CPU must.
    """
    if sinks is not None:
        sinks = sinks[None, :, :, None]
    mask = Mask(positions, end, first_query, window, ahead)
    return _attend(_Options(cap, blocks, interpret), q, k, v, sinks, mask)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(options: _Options, q: Array, k: Array, v: Array, sinks: Array | None, mask: Mask) -> Array:
    """Attend with sinks [1, K, Q, 1], which broadcast against a vector of the query side."""
    return _forward(options, q, k, v, sinks, mask)[0]


def _forward(options: _Options, q: Array, k: Array, v: Array, sinks: Array | None, mask: Mask) -> tuple[Array, tuple]:
    """Return the attention output, computed by an online softmax, and the residuals for `_backward`."""

    def start(size: int, width: int) -> _State:
        zeros = jnp.zeros((size, 1), jnp.float32)
        return jnp.zeros((size, width), jnp.float32), zeros + HIDDEN, zeros

    def step(state: _State, queries: _Queries, keys: _Keys) -> _State:
        out, max_score, sum_exp = state
        scores, _ = _scores(_dot(queries.q, keys.k, 1), queries, keys, options.cap)
        new_max = jnp.maximum(max_score, scores.max(1, keepdims=True))
        weights = jnp.exp(scores - new_max)
        rescale = jnp.exp(max_score - new_max)
        out = rescale * out + _dot(weights, keys.v, 0)
        return out, new_max, rescale * sum_exp + weights.sum(1, keepdims=True)

    def finish(state: _State) -> _State:
        out, max_score, sum_exp = state
        return (out / sum_exp).astype(q.dtype), max_score + jnp.log(sum_exp)

    kernel = _Kernel("attention", start, step, finish)
    queries, keys = _sides(q, k, v, mask)
    live = partial(live_blocks, mask, q.shape[1])
    out, logsumexp = _sweep(kernel, queries, keys, live, options.blocks, options.interpret)
    if sinks is not None:
        out, logsumexp = add_sinks(out, logsumexp, sinks)
    out, logsumexp = checkpoint_name((jnp.moveaxis(out, 3, 1), logsumexp), "attention")
    return out, (q, k, v, sinks, mask, out, logsumexp)


def _backward(options: _Options, residuals: tuple, d_out: Array) -> tuple[Array, Array, Array, Array | None, None]:
    """Return the gradients of q, k, v and the sinks."""
    q, k, v, sinks, mask, out, logsumexp = residuals
    queries, keys = _sides(q, k, v, mask)
    delta = jnp.moveaxis((d_out.astype(jnp.float32) * out).sum(-1), 1, 3)
    queries = queries._replace(d_out=jnp.moveaxis(d_out, 1, 3), logsumexp=logsumexp, delta=delta)

    def softmax_backward(products: Array, d_weights: Array, queries: _Queries, keys: _Keys) -> tuple[Array, Array]:
        """Return the softmax's weights, and the gradient of the query-key products."""
        assert queries.logsumexp is not None
        assert queries.delta is not None
        scores, cap_derivative = _scores(products, queries, keys, options.cap)
        weights = jnp.exp(scores - queries.logsumexp)
        return weights, weights * (d_weights - queries.delta) * cap_derivative

    def query_step(state: _State, queries: _Queries, keys: _Keys) -> _State:
        assert queries.d_out is not None
        _, d_products = softmax_backward(_dot(queries.q, keys.k, 1), _dot(queries.d_out, keys.v, 1), queries, keys)
        return (state[0] + _dot(d_products, keys.k, 0),)

    def key_step(state: _State, keys: _Keys, queries: _Queries) -> _State:
        assert queries.d_out is not None
        d_k, d_v = state
        products = _dot(keys.k, queries.q, 1)
        weights, d_products = softmax_backward(products, _dot(keys.v, queries.d_out, 1), queries, keys)
        return d_k + _dot(d_products, queries.q, 0), d_v + _dot(weights, queries.d_out, 0)

    def summing_kernel(name: str, count: int, step: Callable[..., _State]) -> _Kernel:
        """Return a kernel whose state is `count` sums that start at zero."""

        def start(size: int, width: int) -> _State:
            return (jnp.zeros((size, width), jnp.float32),) * count

        return _Kernel(name, start, step, finish=lambda state: tuple(total.astype(q.dtype) for total in state))

    live_by_query = partial(live_blocks, mask, q.shape[1])

    def live_by_key(key_block: int, query_block: int) -> Array:
        return live_by_query(query_block, key_block).swapaxes(1, 2)

    sweep = partial(_sweep, interpret=options.interpret)
    (d_q,) = sweep(summing_kernel("attention_dq", 1, query_step), queries, keys, live_by_query, options.blocks)
    d_k, d_v = sweep(summing_kernel("attention_dkv", 2, key_step), keys, queries, live_by_key, options.blocks[::-1])
    d_sinks = None if sinks is None else sink_gradient(sinks, logsumexp, delta)
    return jnp.moveaxis(d_q, 3, 1), d_k[:, :, 0].swapaxes(1, 2), d_v[:, :, 0].swapaxes(1, 2), d_sinks, None


_attend.defvjp(_forward, _backward)


def _sides(q: Array, k: Array, v: Array, mask: Mask) -> tuple[_Queries, _Keys]:
    """Return the operands of the queries and of the keys, in a sweep's layout."""
    indices = mask.indices()
    depth = None
    horizon = None
    if mask.window is not None:
        depth = mask.positions[:, None, None]
        horizon = mask.at_queries(mask.positions, q.shape[1])[:, None, None] - mask.window
    k = k.swapaxes(1, 2)[:, :, None]
    v = v.swapaxes(1, 2)[:, :, None]
    keys = _Keys(k, v, indices[:, None, None], mask.end[:, None, None], depth)
    last_keys = mask.last_keys(q.shape[1])
    last_key = None if last_keys is None else last_keys[:, None, None]
    queries = _Queries(jnp.moveaxis(q, 1, 3), mask.at_queries(indices, q.shape[1])[:, None, None], horizon, last_key)
    return queries, keys


def _dot(left: Array, right: Array, axis: int) -> Array:
    """Contract the columns of `left` with `axis` of `right`, in the precision of `right`, to a float32 matrix."""
    # By default, an accelerator rounds float32 operands to a lower precision.
    precision = lax.Precision.HIGHEST if right.dtype == jnp.float32 else lax.Precision.DEFAULT
    return lax.dot_general(left.astype(right.dtype), right, (((1,), (axis,)), ((), ())), precision, jnp.float32)


def _scores(products: Array, queries: _Queries, keys: _Keys, cap: float | None) -> tuple[Array, Array | float]:
    """Return one pair of blocks' capped and masked scores, and the derivative of the cap."""
    last_key = queries.place if queries.last_key is None else queries.last_key
    visible = (keys.place <= last_key) & (queries.place < keys.end)
    if keys.depth is not None and queries.horizon is not None:
        visible &= keys.depth > queries.horizon
    if cap is None:
        return jnp.where(visible, products, HIDDEN), 1.0
    squashed = jnp.tanh(products * (1 / cap))
    return jnp.where(visible, cap * squashed, HIDDEN), 1 - squashed * squashed


def _sweep(
    kernel: _Kernel,
    fixed: _Side,
    moving: _Side,
    live: Callable[[int, int], Array],
    blocks: tuple[int, int],
    interpret: bool,
) -> list[Array]:
    """Run `kernel`, whose outputs are laid out like the fixed operands. A block that visits nothing gives zeros.

    Args:
        fixed, moving: The first operand of each is a matrix that has all of that side's heads and group members.
        live: Takes the two block sizes, and returns [R, fixed blocks, moving blocks], true for the pairs to visit.
        blocks: Upper bounds on the two block sizes. A bound below the hardware's smallest block is raised.
    """
    length, width = fixed[0].shape[3:]
    fixed_size = _block_size(length, blocks[0])
    moving_size = _block_size(moving[0].shape[3], blocks[1])

    def pad(size: int, operand: Array) -> Array:
        return jnp.pad(operand, [(0, 0), (0, 0), (0, 0), (0, -operand.shape[3] % size), (0, 0)][: operand.ndim])

    fixed = jax.tree.map(partial(pad, fixed_size), fixed)
    moving = jax.tree.map(partial(pad, moving_size), moving)
    table = live(fixed_size, moving_size)
    ranks = jnp.where(table.ravel(), table.cumsum(dtype=jnp.int32) - 1, table.size)
    pairs = jnp.zeros(table.size, jnp.int32).at[ranks].set(lax.iota(jnp.int32, table.size), mode="drop")
    starts = jnp.pad(table.sum(-1).cumsum(dtype=jnp.int32), (1, 0))
    schedule = _Schedule((fixed_size, moving_size), table.shape[1:], pairs, starts)

    shapes = []
    for block in jax.eval_shape(lambda: kernel.finish(kernel.start(fixed_size, width))):
        is_column = block.shape[1] == 1
        shapes.append(ShapeDtypeStruct(fixed[0].shape[:4] if is_column else fixed[0].shape, block.dtype))
    outputs = _launch(kernel, schedule, fixed, moving, shapes, interpret)

    # A TPU never writes the output of a block that visits nothing.
    written = jnp.repeat(table.any(-1), fixed_size, -1)[:, None, None, :length]

    def unpad(output: Array) -> Array:
        if _is_vector(output):
            return jnp.where(written, output[..., :length], 0)
        return jnp.where(written[..., None], output[..., :length, :], 0)

    return [unpad(output) for output in outputs]


def _launch(
    kernel: _Kernel, schedule: _Schedule, fixed: _Side, moving: _Side, shapes: list[ShapeDtypeStruct], interpret: bool
) -> list[Array]:
    """Call Pallas with a grid over the live pairs, so that no step is idle however unevenly the pairs are spread."""
    _, heads, fixed_members, _, width = fixed[0].shape
    moving_members = moving[0].shape[2]
    fixed_size = schedule.sizes[0]
    fixed_count, moving_count = schedule.counts
    if schedule.pairs.size + schedule.starts.size > _MAX_SCALARS:
        raise ConfigError(
            f"A device's rows make {schedule.pairs.size} pairs of attention blocks, but a TPU's scalar memory can list "
            f"only {_MAX_SCALARS}. Raise mesh.sequence, lower microbatch_tokens or batch_size, or set "
            "model.attention=blockwise."
        )

    def block_spec(operand: Array | ShapeDtypeStruct, moves: bool = False) -> pl.BlockSpec:
        def index_map(head: Array, fixed_member: Array, step: Array, moving_member: Array, pairs: Ref, _: Ref) -> tuple:
            fixed_block = lax.div(pairs[step], moving_count)  # This counts over all the rows.
            block = lax.rem(pairs[step], moving_count) if moves else lax.rem(fixed_block, fixed_count)
            row = lax.div(fixed_block, fixed_count)
            member = moving_member if moves else fixed_member
            leading = (row, head if operand.shape[1] > 1 else 0, member if operand.shape[2] > 1 else 0)
            return (*leading, 0, block) if _is_vector(operand) else (*leading, block, 0)

        size = schedule.sizes[1] if moves else fixed_size
        block_shape = (1, size) if _is_vector(operand) else (size, width)
        return pl.BlockSpec((None, None, None, *block_shape), index_map)

    def body(pairs: Ref, starts: Ref, fixed_refs: _Side, moving_refs: _Side, *refs: Ref) -> None:
        *output_refs, state_refs, column_refs = refs
        step = pl.program_id(2)
        moving_member = pl.program_id(3)
        fixed_block = lax.div(pairs[step], moving_count)
        leaves, structure = jax.tree.flatten(fixed_refs)
        # The fixed vectors arrive as rows, and are transposed into scratch columns once for each fixed block.
        vector_numbers = [number for number, ref in enumerate(leaves) if ref.shape[0] == 1]
        columns = dict(zip(vector_numbers, jax.tree.leaves(column_refs), strict=True))
        state = jax.tree.leaves(state_refs)

        @pl.when((step == starts[fixed_block]) & (moving_member == 0))
        def start() -> None:
            _store(state, kernel.start(fixed_size, width))
            for number, column in columns.items():
                column[...] = leaves[number][...].T

        fixed_values = jax.tree.unflatten(
            structure, [columns.get(number, ref)[...] for number, ref in enumerate(leaves)]
        )
        _store(state, kernel.step(_load(state), fixed_values, jax.tree.map(lambda ref: ref[...], moving_refs)))

        @pl.when((step + 1 == starts[fixed_block + 1]) & (moving_member == moving_members - 1))
        def finish() -> None:
            for ref, value in zip(output_refs, kernel.finish(_load(state)), strict=True):
                ref[...] = value.T if value.shape[1] == 1 else value

    grid = tpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=2,
        grid=(heads, fixed_members, schedule.starts[-1], moving_members),
        in_specs=[jax.tree.map(block_spec, fixed), jax.tree.map(partial(block_spec, moves=True), moving)],
        out_specs=[block_spec(shape) for shape in shapes],
        scratch_shapes=[
            [tpu.VMEM(part.shape, part.dtype) for part in jax.eval_shape(lambda: kernel.start(fixed_size, width))],
            [tpu.VMEM((fixed_size, 1), operand.dtype) for operand in jax.tree.leaves(fixed) if _is_vector(operand)],
        ],
    )
    operands = jax.tree.map(lambda operand: operand.reshape(_stored_shape(operand)), (fixed, moving))
    outputs = pl.pallas_call(
        body,
        [ShapeDtypeStruct(_stored_shape(shape), shape.dtype) for shape in shapes],
        grid_spec=grid,
        compiler_params=tpu.CompilerParams(dimension_semantics=("parallel", "parallel", "arbitrary", "arbitrary")),
        interpret=interpret,
        name=kernel.name,
    )(schedule.pairs, schedule.starts, *operands)
    return [output.reshape(shape.shape) for output, shape in zip(outputs, shapes, strict=True)]


def _block_size(length: int, bound: int) -> int:
    """Return the smallest block size that covers `length` tokens in no more blocks than size `bound` does."""
    block_count = pl.cdiv(length, max(1, bound // _LANES) * _LANES)
    return pl.cdiv(length, block_count * _LANES) * _LANES


def _is_vector(operand: Array | ShapeDtypeStruct) -> bool:
    return operand.ndim == 4


def _stored_shape(operand: Array | ShapeDtypeStruct) -> tuple[int, ...]:
    """Return an operand's shape in HBM. A vector is a row, since padding would make a column 128 times larger."""
    return (*operand.shape[:3], 1, operand.shape[3]) if _is_vector(operand) else operand.shape


def _load(refs: Sequence[Ref]) -> _State:
    return tuple(ref[...] for ref in refs)


def _store(refs: Sequence[Ref], values: _State) -> None:
    for ref, value in zip(refs, values, strict=True):
        ref[...] = value
