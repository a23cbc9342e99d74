"""The learner's attention kernels against attention with a dense mask. The Pallas kernels are emulated on the CPU."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu
from jax.sharding import Mesh
from numpy.testing import assert_allclose

from jaxrl_llm.models import flash_gpu
from jaxrl_llm.models.attention_mask import Mask, full_blocks, live_blocks
from jaxrl_llm.models.blockwise_attention import blockwise_attention
from jaxrl_llm.models.flash_tpu import flash_attention
from jaxrl_llm.models.packing import pack
from jaxrl_llm.models.sharding import MeshShape

pytestmark = pytest.mark.slow

KERNELS = {
    "tpu": partial(flash_attention, blocks=(128, 256), interpret=True),
    "gpu": partial(flash_gpu.flash_attention, interpret=mosaic_gpu.InterpretGPUParams(detect_races=True)),
}
ALL_KERNELS = KERNELS | {"blockwise": partial(blockwise_attention, blocks=(8, 16))}
jit = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})  # compiling is most of the time


def packed(rows, length):
    """Return positions and ends for rows that hold two groups, with a fork inside a response, and then padding."""
    found = []
    for seed in range(rows):
        random = np.random.default_rng(seed)
        prompts = [[n, *random.integers(5, 48, random.integers(length // 16, length // 8))] for n in (1, 2)]
        tokens = random.integers(0, 48, (2, 3, length // 8))
        tokens[0, 1, : length // 20] = tokens[0, 0, : length // 20]
        wanted = np.arange(length // 8) < random.integers(length // 12, length // 8, (2, 3, 1))
        ((row, *_),) = pack(prompts, tokens, wanted, MeshShape(fsdp=1).build(), 4096)
        used = min(length, row.end.shape[1])
        positions, end = np.zeros(length, np.int32), np.arange(1, length + 1, dtype=np.int32)
        positions[:used], end[:used] = np.asarray(row.positions)[0, :used], np.asarray(row.end)[0, :used]
        found.append((positions, end))
    return tuple(np.stack(x) for x in zip(*found, strict=True))


def visible(positions, end, window, ahead=0):
    """Return the dense mask [R, queries, keys]."""
    place = np.arange(end.shape[1])
    near = positions[:, :, None] - positions[:, None] < (window or np.inf)
    return (place <= (place + ahead)[..., None]) & (place[:, None] < end[:, None]) & near


def dense(q, k, v, mask, cap=None, sinks=None):
    scores = jnp.einsum("rqkgh,rskh->rkgqs", q, k)
    scores = scores if cap is None else cap * jnp.tanh(scores / cap)
    scores = jnp.where(mask[:, None, None], scores, -jnp.inf)
    if sinks is not None:
        scores = jnp.concatenate([scores, jnp.broadcast_to(sinks[..., None, None], (*scores.shape[:-1], 1))], -1)
    return jnp.einsum("rkgqs,rskh->rqkgh", jax.nn.softmax(scores)[..., : k.shape[1]], v)


def operands(rows, count, length, heads, group, width, dtype=np.float32):
    """Return random queries, keys, values and the output's gradient."""
    random, shapes = np.random.default_rng(0), [(rows, count, heads, group, width), (rows, length, heads, width)]
    q, k, v, d_out = (random.normal(size=shapes[n]) for n in (0, 1, 1, 0))
    return [x.astype(dtype) for x in (2 * q / width**0.5, k, v, d_out)]


def with_gradients(attend, *arrays):
    *inputs, d_out = arrays
    out, pull = jax.vjp(attend, *inputs)
    return out, *pull(d_out)


def flash(platform, arrays, positions, end, first, window, cap=None):
    def run(arrays, *mask):
        return with_gradients(lambda *x: KERNELS[platform](*x, *mask, cap=cap), *arrays)

    return jax.device_get(jit(run)(arrays, positions, end, first, window))


@pytest.mark.parametrize(
    ("platform", "shape", "first", "window", "cap", "dtype"),
    [
        pytest.param("tpu", (2, 272, 544, 2, 2, 24), 272, 40, 3.0, jnp.float32, marks=pytest.mark.quick),
        pytest.param("gpu", (2, 72, 216, 2, 2, 24), 72, 20, 3.0, jnp.bfloat16, marks=pytest.mark.quick),
        ("tpu", (1, 384, 384, 1, 2, 80), 0, None, None, jnp.bfloat16),
        ("gpu", (1, 384, 384, 1, 1, 80), 0, None, None, jnp.bfloat16),
        ("gpu", (1, 80, 160, 1, 1, 256), 0, None, None, jnp.bfloat16),  # wide heads, and keys that no query sees
    ],
)
def test_values_and_gradients_match_a_dense_mask(platform, shape, first, window, cap, dtype):
    (positions, end), arrays = packed(shape[0], shape[2]), operands(*shape, dtype)
    reference = partial(dense, mask=visible(positions, end, window)[:, first : first + shape[1]], cap=cap)
    expected = jit(partial(with_gradients, reference))(*(x.astype(np.float32) for x in arrays))
    for found, wanted in zip(flash(platform, arrays, positions, end, first, window, cap), expected, strict=True):
        assert found.dtype == dtype
        tolerance = (1e-2 if dtype == jnp.bfloat16 else 1e-5) * np.abs(wanted).max()
        assert_allclose(found.astype(np.float32), wanted, atol=tolerance)


@pytest.mark.parametrize(("kernel", "dtype"), [("blockwise", jnp.float32), ("tpu", jnp.float32), ("gpu", jnp.bfloat16)])
def test_the_tokens_of_an_image_see_each_other_both_ways(kernel, dtype):
    """Images cross blocks and the end of the device's queries, touch each other, and are longer than the window."""
    first, count, length, window = 16, 136, 272, 20
    place = np.arange(length, dtype=np.int32)
    # Row 0 is one sequence. In row 1, two branches that each start with an image leave a trunk of 30 tokens.
    positions = np.stack([place, np.where(place < 100, place, place - 70)])
    end = np.stack([np.full_like(place, length), np.where((place >= 30) & (place < 100), 100, length)])
    ahead = np.zeros((2, length), np.int32)
    for row, start, stop in [(0, 10, 50), (0, 50, 61), (0, 140, 270), (1, 30, 99), (1, 100, 147)]:
        ahead[row, start:stop] = np.arange(stop - start)[::-1]
    arrays = operands(2, count, length, 1, 2, 8, dtype)

    def attend(q, k, v):
        return ALL_KERNELS[kernel](q, k, v, positions, end, first, window, cap=None, ahead=ahead)

    reference = partial(dense, mask=visible(positions, end, window, ahead)[:, first : first + count])
    expected = jit(partial(with_gradients, reference))(*(x.astype(np.float32) for x in arrays))
    for found, wanted in zip(jit(partial(with_gradients, attend))(*arrays), expected, strict=True):
        tolerance = (1e-2 if dtype == jnp.bfloat16 else 1e-5) * np.abs(wanted).max()
        assert_allclose(found.astype(np.float32), wanted, atol=tolerance)


SINKS = np.array([[-1.0, 0.5, 2.0], [4.0, 100.0, -100.0]], np.float32)  # The exponential of 100 overflows.


@pytest.mark.parametrize(
    ("kernel", "rows", "window", "cap", "dtype"),
    [
        ("blockwise", 2, None, None, jnp.bfloat16),
        ("tpu", 2, 5, 3.0, jnp.float32),
        ("gpu", 1, 5, 3.0, jnp.bfloat16),
    ],
)
def test_a_sink_is_one_more_column_of_the_softmax_and_has_no_value(kernel, rows, window, cap, dtype):
    positions, end = packed(rows, 64)
    *arrays, d_out = operands(rows, 32, 64, *SINKS.shape, 8, dtype)

    def attend(q, k, v, sinks):
        return ALL_KERNELS[kernel](q, k, v, positions, end, 16, window, cap=cap, sinks=sinks)

    def reference(q, k, v, sinks):
        return dense(q, k, v, visible(positions, end, window)[:, 16:48], cap, sinks)

    arguments = (*arrays, SINKS, d_out)
    results = jit(partial(with_gradients, attend))(*arguments)
    expected = jit(partial(with_gradients, reference))(*(x.astype(np.float32) for x in arguments))
    assert [x.dtype for x in results] == [dtype] * 4 + [np.float32]
    for found, wanted in zip(results, expected, strict=True):
        tolerance = (1e-2 if dtype == jnp.bfloat16 else 1e-5) * np.abs(wanted).max()
        assert_allclose(found.astype(np.float32), wanted, atol=tolerance)


def test_with_sinks_the_rematerialised_gradient_has_the_right_forward_derivative():
    """A trust region's curvature takes this derivative, always with the blockwise kernel."""
    positions, end = packed(2, 64)
    *arrays, d_out = operands(2, 64, 64, *SINKS.shape, 8)
    point = (*arrays, SINKS)
    direction = tuple(np.cos(7 * x) for x in point)

    @partial(jax.checkpoint, policy=jax.checkpoint_policies.save_only_these_names("attention"))
    def attend(q, k, v, sinks):
        return ALL_KERNELS["blockwise"](q, k, v, positions, end, 0, 5, cap=3.0, sinks=sinks)

    def reference(q, k, v, sinks):
        return dense(q, k, v, visible(positions, end, 5), 3.0, sinks)

    def derivatives(function):
        return jax.tree.leaves(jax.jvp(lambda *x: with_gradients(function, *x, d_out), point, direction))

    for found, wanted in zip(*(jit(partial(derivatives, f))() for f in (attend, reference)), strict=True):
        assert_allclose(found, wanted, atol=1e-5 * np.abs(wanted).max())


@pytest.mark.parametrize("platform", KERNELS)
def test_no_kernel_touches_a_hidden_block(platform):
    """A mask alone would let NaN through, as 0 * NaN. The forest hides it in row 0, the window in row 1."""
    positions = np.stack([np.arange(768) % 256, np.arange(768)]).astype(np.int32)
    end = np.stack([np.arange(768) // 256 * 256 + 256, np.full(768, 768)]).astype(np.int32)
    arrays = operands(2, 768, 768, 1, 1, 8, jnp.bfloat16)
    for x in arrays:
        x[:, :128] = np.nan
    for found in flash(platform, arrays, positions, end, 0, 100):
        assert np.isnan(found[:, :128]).all()
        assert np.isfinite(found[0, 256:]).all()
        assert np.isfinite(found[1, 512:]).all()


@pytest.mark.parametrize(("first", "count", "queries", "keys"), [(0, 1008, 16, 64), (336, 336, 64, 32)])
def test_the_table_keeps_every_visible_block_and_little_else(first, count, queries, keys):
    positions, end = packed(3, 1008)

    def needed(window):
        mask = visible(positions, end, window)[:, first : first + count]
        by_query = np.logical_or.reduceat(mask, np.arange(0, count, queries), 1)
        return np.logical_or.reduceat(by_query, np.arange(0, 1008, keys), 2)

    table = jit(lambda window: live_blocks(Mask(positions, end, first, window), count, queries, keys))
    assert (table(None) == needed(None)).all()
    for window in (1, 2, 17, 50, 2**30):
        assert (needed(window) <= table(window)).all()
        assert (table(window) <= needed(window + keys)).all()


@pytest.mark.parametrize("window", [None, 40, 90])
@pytest.mark.parametrize(("first", "count", "queries", "keys"), [(0, 1008, 16, 32), (336, 336, 32, 16)])
def test_a_block_skips_the_mask_exactly_when_all_of_it_is_visible(first, count, queries, keys, window):
    positions, end = packed(3, 1008)
    mask = np.pad(visible(positions, end, window)[:, first : first + count], ((0, 0), (0, 0), (0, -1008 % keys)))
    by_query = np.logical_and.reduceat(mask, np.arange(0, count, queries), 1)
    wanted = np.logical_and.reduceat(by_query, np.arange(0, 1008, keys), 2)
    assert wanted.any() or window == 40
    assert (full_blocks(Mask(positions, end, first, window), count, queries, keys) == wanted).all()


def test_sharded_queries_in_scanned_layers_keep_the_output_and_a_compact_log_mass():
    (positions, end), arrays, windows = packed(1, 96), operands(1, 96, 96, 1, 2, 8), (5, 2**30)
    mesh, split = Mesh(jax.devices()[:2], "tokens"), jax.P(None, "tokens")

    @partial(jax.checkpoint, policy=jax.checkpoint_policies.save_only_these_names("attention"))
    @partial(jax.shard_map, mesh=mesh, in_specs=(split, jax.P(), jax.P(), jax.P()), out_specs=split, check_vma=False)
    def layer(q, k, v, window):
        mask = (positions, end, 48 * jax.lax.axis_index("tokens"), window)
        return KERNELS["tpu"](q, k, v, *mask, cap=None)

    def layers(q, k, v):
        return jax.lax.scan(lambda q, window: (layer(q, k, v, window), None), q, jnp.array(windows))[0]

    def reference(q, k, v):
        return dense(dense(q, k, v, visible(positions, end, windows[0])), k, v, visible(positions, end, None))

    for found, wanted in zip(*(jit(partial(with_gradients, f))(*arrays) for f in (layers, reference)), strict=True):
        assert_allclose(found, wanted, atol=1e-5 * np.abs(wanted).max())
    saved = jax.tree.leaves(jax.eval_shape(lambda *x: jax.vjp(layer, *x, 5)[1], *arrays[:3]))
    sizes = [x.size for x in (*arrays[:3], arrays[0], arrays[0][..., 0])]
    assert sorted(x.size for x in saved if x.dtype == np.float32) == sorted(sizes)


def test_a_table_too_large_for_a_tpu_is_refused():
    q, k, row = np.zeros((1, 2**16, 1, 1, 2)), np.zeros((1, 2**16, 1, 2)), np.zeros((1, 2**16), np.int32)
    attend = partial(flash_attention, cap=None, blocks=(128, 128))
    with pytest.raises(ValueError, match="262144 pairs"):
        jax.eval_shape(attend, q, k, k, row, row, 0, None)
