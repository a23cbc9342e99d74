"""A block-sparse loop as one TPU kernel: each fixed block meets its live moving blocks, carrying float32 state.

Operands are pytrees of matrices [R, K, G, L, H] and vectors [R, K, G, L]: R rows, K heads, G members of a head's
group, L tokens. K or G may be 1 and is then shared. A fixed block meets every member of the moving group. Inside
the kernel a matrix is [block, H], a fixed vector a column and a moving vector a row. Padding is zeros.

Flash attention (Dao 2023, arXiv:2307.08691) over packed rows, as Pallas kernels for TPUs.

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
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu

from jaxrl_llm.errors import ConfigError
from jaxrl_llm.models.blockwise_attention import HIDDEN, Mask, live_blocks

State = tuple[Array, ...]
LANES = 128  # a TPU moves vectors in multiples of this
TPU_SCALARS = 2**18 - 2**12  # int32s in 1 MiB of scalar memory, less the compiler's share


class Kernel(NamedTuple):
    name: str
    start: Callable[[int, int], State]  # given a fixed matrix's block shape; each part has that shape or is a column
    step: Callable[[State, Any, Any], State]  # given a fixed and a moving block
    finish: Callable[[State], State]  # the outputs' blocks: matrices, or columns for vectors


class _Plan(NamedTuple):
    sizes: tuple[int, int]  # tokens in a fixed and in a moving block
    counts: tuple[int, ...]  # fixed and moving blocks in a row
    pairs: Array  # flat indices into [R, fixed blocks, moving blocks], the live ones first and in order
    starts: Array  # [R * fixed blocks + 1] where each fixed block's pairs begin


def sweep(
    kernel: Kernel,
    fixed: Any,
    moving: Any,
    live: Callable[[int, int], Array],
    blocks: tuple[int, int],
    interpret: bool,
) -> list[Array]:
    """Run `kernel`, whose outputs are laid out like the fixed operands. A block that meets nothing gives zeros.

    Args:
        fixed, moving: The first leaf of each is a matrix with all of that side's heads and members.
        live: From the two block sizes to [R, fixed blocks, moving blocks], true for the pairs that meet.
        blocks: Upper bounds on the two sizes, which give way only to the hardware's smallest block.
    """
    length, width = _lead(fixed).shape[3:]
    sizes = _block_size(length, blocks[0]), _block_size(_lead(moving).shape[3], blocks[1])

    def pad(size: int, x: Array) -> Array:
        return jnp.pad(x, [(0, 0), (0, 0), (0, 0), (0, -x.shape[3] % size), (0, 0)][: x.ndim])

    fixed, moving = jax.tree.map(partial(pad, sizes[0]), fixed), jax.tree.map(partial(pad, sizes[1]), moving)
    table = live(*sizes)
    places = jnp.where(table.ravel(), table.cumsum(dtype=jnp.int32) - 1, table.size)
    pairs = jnp.zeros(table.size, jnp.int32).at[places].set(lax.iota(jnp.int32, table.size), mode="drop")
    plan = _Plan(sizes, table.shape[1:], pairs, jnp.pad(table.sum(-1).cumsum(dtype=jnp.int32), (1, 0)))
    shapes = [
        jax.ShapeDtypeStruct(_lead(fixed).shape[: 4 if x.shape[1] == 1 else 5], x.dtype)
        for x in jax.eval_shape(lambda: kernel.finish(kernel.start(sizes[0], width)))
    ]
    outs = _launch(kernel, plan, fixed, moving, shapes, interpret)
    met = jnp.repeat(table.any(-1), sizes[0], -1)[:, None, None, :length]  # a TPU never writes the other blocks
    return [
        jnp.where(met, x[..., :length], 0) if x.ndim == 4 else jnp.where(met[..., None], x[..., :length, :], 0)
        for x in outs
    ]


def _lead(side: Any) -> Array:
    return jax.tree.leaves(side)[0]


def _head(x: Any, row: Any, head: Any, member: Any) -> tuple:
    """Where x keeps that head, along axes that it may share."""
    return row, head if x.shape[1] > 1 else 0, member if x.shape[2] > 1 else 0


def _block_size(length: int, bound: int) -> int:
    """The smallest block that needs no more blocks than the bound does."""
    return pl.cdiv(length, pl.cdiv(length, max(1, bound // LANES) * LANES) * LANES) * LANES


def _launch(kernel: Kernel, plan: _Plan, fixed: Any, moving: Any, shapes: list, interpret: bool) -> list[Array]:
    """The grid walks the list of live pairs, so no step is idle however uneven the fixed blocks' shares are."""
    (_, heads, members, _, width), visitors = _lead(fixed).shape, _lead(moving).shape[2]
    size, (across, along) = plan.sizes[0], plan.counts
    if plan.pairs.size + plan.starts.size > TPU_SCALARS:
        raise ConfigError(
            f"A device's rows make {plan.pairs.size} pairs of attention blocks, but a TPU can list only {TPU_SCALARS}. "
            "Raise mesh.sequence, lower microbatch_tokens or batch_size, or set model.attention=blockwise."
        )

    def spec(side: int, x: Any) -> pl.BlockSpec:
        def at(head: Array, member: Array, turn: Array, visitor: Array, pairs: Any, _: Any) -> tuple:
            owner = lax.div(pairs[turn], along)
            block = lax.rem(pairs[turn], along) if side else lax.rem(owner, across)
            place = _head(x, lax.div(owner, across), head, visitor if side else member)
            return (*place, 0, block) if x.ndim == 4 else (*place, block, 0)

        return pl.BlockSpec((None,) * 3 + ((1, plan.sizes[side]) if x.ndim == 4 else (plan.sizes[side], width)), at)

    def body(pairs: Any, starts: Any, own: Any, other: Any, *refs: Any) -> None:
        *outs, state, turned = refs
        turn, visitor = pl.program_id(2), pl.program_id(3)
        owner, (leaves, tree) = lax.div(pairs[turn], along), jax.tree.flatten(own)
        columns = dict(zip((at for at, ref in enumerate(leaves) if ref.shape[0] == 1), turned, strict=True))

        def keep(values: State) -> None:
            for ref, value in zip(state, values, strict=True):
                ref[...] = value

        @pl.when((turn == starts[owner]) & (visitor == 0))
        def _() -> None:
            keep(kernel.start(size, width))
            for at, column in columns.items():
                column[...] = leaves[at][...].T

        block = jax.tree.unflatten(tree, [columns.get(at, ref)[...] for at, ref in enumerate(leaves)])
        keep(kernel.step(tuple(ref[...] for ref in state), block, jax.tree.map(lambda ref: ref[...], other)))

        @pl.when((turn + 1 == starts[owner + 1]) & (visitor == visitors - 1))
        def _() -> None:
            for ref, value in zip(outs, kernel.finish(tuple(ref[...] for ref in state)), strict=True):
                ref[...] = value.T if value.shape[1] == 1 else value

    def stored(x: Any) -> tuple[int, ...]:
        """Vectors travel as rows, since main memory would pad a column to 128 times its size."""
        return (*x.shape[:3], 1, x.shape[3]) if x.ndim == 4 else x.shape

    grid = tpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=2,
        grid=(heads, members, plan.starts[-1], visitors),
        in_specs=[jax.tree.map(partial(spec, 0), fixed), jax.tree.map(partial(spec, 1), moving)],
        out_specs=[spec(0, x) for x in shapes],
        scratch_shapes=[
            [tpu.VMEM(x.shape, x.dtype) for x in jax.eval_shape(lambda: kernel.start(size, width))],
            [tpu.VMEM((size, 1), x.dtype) for x in jax.tree.leaves(fixed) if x.ndim == 4],
        ],
    )
    outs = pl.pallas_call(
        body,
        [jax.ShapeDtypeStruct(stored(x), x.dtype) for x in shapes],
        grid_spec=grid,
        compiler_params=tpu.CompilerParams(dimension_semantics=("parallel", "parallel", "arbitrary", "arbitrary")),
        interpret=interpret,
        name=kernel.name,
    )(plan.pairs, plan.starts, *jax.tree.map(lambda x: x.reshape(stored(x)), (fixed, moving)))
    return [out.reshape(x.shape) for out, x in zip(outs, shapes, strict=True)]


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
