"""Every paged-attention kernel against dense attention in NumPy, and the accelerators' kernels lowered with no chip."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.pallas import mosaic_gpu as plgpu
from jax.sharding import AbstractMesh, use_abstract_mesh

from jaxrl_llm.models.architecture import Dimensions
from jaxrl_llm.models.decoder import Decoder
from jaxrl_llm.models.sharding import MeshShape
from jaxrl_llm.plan.hardware import Hardware
from jaxrl_llm.sampler.paged import gpu, tpu
from jaxrl_llm.sampler.paged.choice import TPU, XLA, paged_kernel
from jaxrl_llm.sampler.paged.ragged_batch import SPARE_PAGE, PagedBatch, PageShape

pytestmark = pytest.mark.slow

BF16, F32, F8 = "bfloat16", "float32", "float8_e4m3fn"


@dataclasses.dataclass(frozen=True)
class Case:
    heads: int
    group: int
    head_size: int
    dtype: str = BF16
    cache: str = BF16
    window: int | None = None
    cap: float | None = None
    page_size: int = 64
    has_sinks: bool = False

    @property
    def sinks(self):
        """Every query head has a different sink, so that a wrong order of heads shows."""
        logits = np.linspace(0, 8, self.heads * self.group, dtype=np.float32)
        return logits.reshape(self.heads, self.group) if self.has_sinks else None

    @property
    def page(self):
        return PageShape(self.page_size, self.heads, self.head_size, self.cache)

    def __str__(self):
        return "-".join(str(value) for value in dataclasses.astuple(self))


def mesh_of(hardware):
    return Hardware.named(hardware).abstract_mesh(MeshShape())


def kernel_for(hardware, case, attention="flash"):
    mesh = MeshShape().build() if hardware == "cpu" else mesh_of(hardware)
    dimensions = Dimensions(vocab=8, width=8, context=32_768, layers=())
    network = Decoder(architecture=dimensions, dtype=case.dtype, mesh=mesh, attention=attention, capacity=None)
    return paged_kernel(network, case.page, case.group)


def rounded(x, dtype):
    return x.astype(jnp.dtype(dtype)).astype(np.float64)


def dense_attention(q, keys, values, case, ahead=0):
    """Return the attention of a sequence's last queries [N, K, Q, H] to all its keys and values [L, K, H]."""
    scores = np.einsum("nkqh,lkh->kqnl", q, keys)
    if case.cap:
        scores = case.cap * np.tanh(scores / case.cap)
    behind = np.arange(len(keys) - len(q), len(keys))[:, None] - np.arange(len(keys))
    scores = np.where((behind >= -np.reshape(ahead, (-1, 1))) & (behind < (case.window or len(keys))), scores, -np.inf)
    if case.has_sinks:
        scores = np.concatenate([scores, np.broadcast_to(case.sinks[..., None, None], (*scores.shape[:-1], 1))], -1)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    return np.einsum("kqnl,lkh->nkqh", weights[..., : len(keys)], values)


class Pool:
    """Drives one kernel as a scheduler would, and checks each call against the keys and values that it has seen."""

    PAGES = 24
    SEQUENCES = 5
    LONGEST = 320
    TOKENS = 200

    def __init__(self, kernel, case, ring=None):
        """With `ring`, a sequence has only that many pages, and its table repeats them."""
        self.case = case
        self.ring = ring
        self.random = np.random.default_rng(0)
        self.attend = jax.jit(functools.partial(kernel.attend, window=case.window, cap=case.cap, sinks=case.sinks))
        stale = [8 * self.random.normal(size=x.shape) for x in kernel.page_arrays(self.PAGES, case.page)]
        self.pages = tuple(jnp.asarray(x, case.cache) for x in stale)
        self.free = [page for page in self.random.permutation(self.PAGES) if page != SPARE_PAGE]
        self.tables = {}
        self.seen = {}

    def fork(self, parent, child):
        """Share the parent's full pages, and copy its last one."""
        *shared, last = self.tables[parent]
        copy = self.free.pop()
        self.pages = tuple(x.at[copy].set(x[last]) for x in self.pages)
        self.tables[child] = [*shared, copy]
        self.seen[child] = self.seen[parent]

    def feed(self, images=(), **counts):
        """`images` has the range, among the call's new tokens, of each image whose tokens see each other."""
        starts = np.cumsum([0, *counts.values()] + [0] * (self.SEQUENCES - len(counts)), dtype=np.int32)
        self.check(list(counts), list(counts.values()), starts, self.TOKENS, images)

    def decode(self, *names):
        """An idle sequence's name is None."""
        self.check(names, [1] * len(names), None, self.SEQUENCES)

    def check(self, names, counts, starts, tokens, images=()):
        ahead = np.zeros(tokens, np.int32)
        for start, stop in images:
            ahead[start:stop] = np.arange(stop - start)[::-1]
        case = self.case
        q = self.random.normal(size=(tokens, case.heads, case.group, case.head_size)) * 2 / case.head_size**0.5
        q = rounded(q, case.dtype)
        new = rounded(self.random.normal(size=(2, tokens, case.heads, case.head_size)), case.dtype)
        table = np.full((self.SEQUENCES, -(-self.LONGEST // case.page_size)), SPARE_PAGE, np.int32)
        lengths = np.zeros(self.SEQUENCES, np.int32)
        expected = []
        for row, name in enumerate(names):
            if name is None:
                continue
            own = slice(sum(counts[:row]), sum(counts[: row + 1]))
            self.seen[name] = np.concatenate([self.seen.get(name, new[:, :0]), rounded(new[:, own], case.cache)], 1)
            lengths[row] = self.seen[name].shape[1]
            pages = self.tables.setdefault(name, [])
            for rank in range(len(pages), -(-lengths[row] // case.page_size)):
                pages.append(pages[rank - self.ring] if self.ring and rank >= self.ring else self.free.pop())
            table[row, : len(pages)] = pages
            expected.append((own, dense_attention(q[own], *self.seen[name], case, ahead[own])))

        before = self.pages
        arrays = (jnp.asarray(x, case.dtype) for x in (q, *new))
        batch = PagedBatch(table, lengths, starts, ahead=ahead if images else None)
        out, self.pages = self.attend(*arrays, self.pages, batch)
        assert (out.shape, out.dtype) == (q.shape, case.dtype)
        out = np.asarray(out, np.float64)
        assert np.isfinite(out).all()
        for own, values in expected:
            np.testing.assert_allclose(out[own], values, atol=2e-5 if case.dtype == F32 else 0.03)
        unused = np.setdiff1d(np.arange(self.PAGES), [SPARE_PAGE, *table.flat])
        for old, now in zip(before, self.pages, strict=True):
            np.testing.assert_array_equal(np.asarray(old, np.float32)[unused], np.asarray(now, np.float32)[unused])


def run_a_group_and_its_neighbours(pool):
    pool.feed(prompt=150, short=1, full_page=45)
    pool.fork("prompt", "sibling")
    pool.decode(None, "sibling", None, "prompt", "short")
    pool.feed(full_page=19, prompt=120, sibling=61)  # No padding.
    pool.decode("full_page", "prompt", "first_token", "sibling", None)
    pool.decode(None, None, None, None, None)


CASES = [
    Case(2, 2, 128),
    Case(3, 3, 64, window=70, cap=3.0),
    Case(1, 7, 256, cache=F8, window=130),
    Case(1, 8, 80, cache=F8, cap=3.0, page_size=128),
]


@pytest.mark.parametrize("case", [*CASES, Case(2, 1, 16, F32, F32), Case(2, 3, 16, F32, F8, 20, 3.0, 32)], ids=str)
def test_plain_xla_matches_dense_attention(case):
    run_a_group_and_its_neighbours(Pool(XLA, case))


@pytest.fixture
def interpreted_gpu(monkeypatch):
    """The interpreter fills unwritten memory with NaN, and raises on a race or a read out of bounds."""
    monkeypatch.setattr(gpu, "_THREAD_BLOCKS", 2)  # Each then runs several tasks.
    monkeypatch.setattr(gpu, "_FEWEST_BLOCKS", 2)  # Decoding then cuts these short sequences.
    with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)):
        yield gpu


@pytest.fixture
def tpu_on_reference(monkeypatch):
    """Pallas cannot interpret tokamax's kernel, so tokamax's reference takes its place under our own code."""
    tokamax = pytest.importorskip("tokamax")
    reference = functools.partial(tokamax.ops.ragged_paged_attention, implementation="reference")
    monkeypatch.setattr(tpu, "_kernel", lambda blocks: reference)

    def attend(*arguments, **keywords):
        with use_abstract_mesh(AbstractMesh((), (), abstract_device=mesh_of("v5e-1").abstract_device)):
            return tpu.attend(*arguments, **keywords)

    return dataclasses.replace(TPU, attend=attend)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_interpreted_gpu_kernel_matches_dense_attention_with_no_race(case, interpreted_gpu):
    run_a_group_and_its_neighbours(Pool(interpreted_gpu, case))


@pytest.mark.parametrize("case", [*CASES, Case(3, 1, 48, F32, F32)], ids=str)
def test_what_we_pass_to_tokamax_gives_dense_attention(case, tpu_on_reference):
    run_a_group_and_its_neighbours(Pool(tpu_on_reference, case))


@pytest.mark.parametrize("name", ["xla", "interpreted_gpu", "tpu_on_reference"])
def test_sinks_and_a_window_whose_pages_are_a_ring_match_dense_attention(name, request):
    """The window and a call's new tokens fill the two pages exactly, so one page holds both ends of the window."""
    kernel = XLA if name == "xla" else request.getfixturevalue(name)
    pool = Pool(kernel, Case(3, 2, 64, window=70, has_sinks=True), ring=2)
    pool.feed(long=120, short=3)
    pool.feed(long=59)
    pool.decode("short", None, "long", "first_token", None)
    pool.feed(short=2, long=59)
    pool.feed(long=17)
    pool.decode(None, "long", None, None, None)
    pool.decode(None, None, None, None, None)


@pytest.mark.parametrize("name", ["xla", "interpreted_gpu", "tpu_on_reference"])
def test_the_tokens_of_an_image_see_each_other_both_ways(name, request, monkeypatch):
    """The first image crosses pages and blocks, and is longer than the window. The next two touch each other."""
    monkeypatch.setattr(tpu, "_MOST_TILES", 5)  # Three sequences a call.
    kernel = XLA if name == "xla" else request.getfixturevalue(name)
    pool = Pool(kernel, Case(3, 2, 16, cache=F8, window=70, cap=3.0))
    pool.feed([(3, 140), (152, 160), (160, 168), (173, 192)], a=150, b=20, c=2, d=20)
    pool.feed([(0, 5), (30, 70)], b=9, a=70)


def test_sinks_apply_to_a_sequence_once_when_a_gpu_decodes_it_in_parts(interpreted_gpu):
    pool = Pool(interpreted_gpu, Case(1, 4, 64, cap=3.0, has_sinks=True))
    pool.feed(long=140)
    pool.decode("long", "first_token", None, None, None)


def test_tables_too_long_for_one_call_to_tokamax_are_split_or_refused(tpu_on_reference, monkeypatch):
    monkeypatch.setattr(tpu, "_MOST_TILES", 3)  # One sequence a call when feeding.
    pool = Pool(tpu_on_reference, CASES[0])
    pool.feed(a=70, b=3, c=100)
    monkeypatch.setattr(tpu, "_MOST_TILES", 1)  # Two sequences a call when decoding.
    pool.decode("c", None, "a", "d", "b")
    pool.decode("a", "b", "c", "d", None)
    with pytest.raises(ValueError, match="cannot add 200 tokens at once to sequences of 320 tokens"):
        Pool(tpu_on_reference, CASES[0]).feed(a=70)


@pytest.mark.parametrize("name", ["xla", "interpreted_gpu", "tpu_on_reference"])
def test_an_8_bit_cache_saturates(name, request):
    kernel = XLA if name == "xla" else request.getfixturevalue(name)
    pages = tuple(jnp.zeros(x.shape, x.dtype) for x in kernel.page_arrays(2, PageShape(64, 1, 64, F8)))
    large = jnp.tile(jnp.array([1e4, -1e4], BF16), (1, 1, 32))
    batch = PagedBatch(jnp.array([[1]]), jnp.array([1]))
    attend = jax.jit(functools.partial(kernel.attend, window=None, cap=None))
    out, _ = attend(jnp.ones((1, 1, 1, 64), BF16), large, large, pages, batch)
    assert out.ravel().tolist() == [448, -448] * 32


def test_on_a_gpu_decoding_reads_only_visible_pages_and_does_not_depend_on_the_batch(interpreted_gpu):
    case = Case(1, 2, 64, window=200)
    random = np.random.default_rng(0)
    q, k, v = (jnp.asarray(random.normal(size=shape), BF16) for shape in [(3, 1, 2, 64), (3, 1, 64), (3, 1, 64)])
    cache = random.normal(size=gpu.page_arrays(9, case.page)[0].shape)
    cache[[SPARE_PAGE, 1, 2, 8]] = np.nan  # The window of token 383 starts in page 3, and that token ends page 6.
    table = np.array([[1, 2, 3, 4, 5, 6, 8], [0] * 7, [3, 4, 7, 8, 0, 0, 0]], np.int32)
    attend = jax.jit(functools.partial(gpu.attend, window=case.window, cap=None))
    outs = [
        attend(q, k, v, (jnp.asarray(cache, BF16),), PagedBatch(table, np.array(lengths, np.int32)))[0]
        for lengths in ([384, 0, 130], [384, 0, 0], [0, 0, 130])
    ]
    assert jnp.isfinite(jnp.stack(outs)).all()
    assert (outs[0][0] == outs[1][0]).all()
    assert (outs[0][2] == outs[2][2]).all()


def products(jaxpr):
    """Yield the dtypes of the two operands of every matrix product, inside kernels too."""
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            yield tuple(x.aval.dtype.name for x in equation.invars)
        if equation.primitive.name == "wgmma_ref":
            yield tuple(x.aval.dtype.name for x in equation.invars[1:3])
        for value in jax.tree.leaves(equation.params):
            if hasattr(value, "eqns"):
                yield from products(value)


@pytest.mark.parametrize("program", ["decode", "feed"])
@pytest.mark.parametrize(
    ("hardware", "case"),
    [
        ("v5e-8", Case(8, 2, 128)),
        ("v5e-8", CASES[1]),
        ("v5e-8", Case(8, 8, 64, window=128, has_sinks=True)),
        ("v6e-8", Case(1, 7, 128)),
        ("v6e-8", Case(4, 2, 256, cache=F8, window=4096, cap=50.0)),
        ("h100-8", Case(8, 2, 128)),
        ("h100-8", Case(3, 7, 64, cache=F8, window=4096, cap=50.0)),
    ],
    ids=str,
)
def test_the_chips_kernel_is_lowered_and_multiplies_in_bfloat16(hardware, case, program):
    on_gpu = hardware.startswith("h100")
    if not on_gpu:
        pytest.importorskip("tokamax")
    kernel = kernel_for(hardware, case)
    attend = functools.partial(kernel.attend, window=case.window, cap=case.cap, sinks=case.sinks)

    @functools.partial(jax.jit, donate_argnums=3)
    @functools.partial(jax.shard_map, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    def run(q, k, v, pages, batch):
        if program == "feed":
            return attend(q, k, v, pages, batch)
        return jax.lax.fori_loop(0, batch.lengths[0], lambda _, x: attend(x[0], k, v, x[1], batch), (q, pages))

    mesh = mesh_of(hardware)
    array = functools.partial(jax.ShapeDtypeStruct, sharding=jax.NamedSharding(mesh, jax.P()))
    tokens, sequences = (2048, 64) if program == "feed" else (256, 256)
    q = array((tokens, case.heads, case.group, case.head_size), case.dtype)
    k = array((tokens, case.heads, case.head_size), case.dtype)
    pages = tuple(array(x.shape, x.dtype) for x in kernel.page_arrays(1000, case.page))
    starts = array((sequences + 1,), "int32") if program == "feed" else None
    batch = PagedBatch(array((sequences, 320), "int32"), array((sequences,), "int32"), starts)
    with use_abstract_mesh(mesh):
        traced = run.trace(q, k, k, pages, batch)
        text = traced.lower(lowering_platforms=("cuda" if on_gpu else "tpu",)).as_text()

    calls = re.findall(r"custom_call @(mosaic_gpu|tpu_custom_call)", text)
    # Tokamax has a kernel for decoding and one for the rest, each after a kernel that lists its tiles.
    assert calls == (["mosaic_gpu"] if on_gpu else ["tpu_custom_call"] * 4)
    assert "dot_general" not in text
    assert set(products(traced.jaxpr)) == {(BF16, BF16 if on_gpu else case.cache)}


@pytest.mark.parametrize(
    ("hardware", "case", "attention", "reason"),
    [
        ("v4-8", CASES[0], "flash", "this is a TPU v4"),
        ("v5e-8", CASES[0], "blockwise", "model.attention is blockwise"),
        ("v5e-8", Case(2, 2, 128, page_size=48), "flash", "tokens, not 48"),
        ("v5e-8", Case(2, 2, 128, F32, F8), "flash", "in float32 with a KV cache in float8_e4m3fn"),
        ("v5e-8", Case(32, 1, 256), "flash", "no room for 32 key heads of size 256"),
        ("a100", CASES[0], "flash", "not the NVIDIA A100"),
        ("b200", CASES[0], "flash", "not the NVIDIA B200"),
        ("h100", Case(2, 2, 128, F32, F32), "flash", "cannot compute in float32"),
        ("h100", Case(2, 2, 128, page_size=32), "flash", "tokens, not 32"),
        ("h100", Case(2, 2, 512), "flash", "at most 256, not 512"),
        ("h100", Case(1, 71, 64), "flash", "for each key head, not 71"),
    ],
)
def test_an_accelerator_that_falls_back_to_xla_says_why(hardware, case, attention, reason):
    if hardware.startswith("v5e"):
        pytest.importorskip("tokamax")
    kernel = kernel_for(hardware, case, attention)
    assert kernel.attend is XLA.attend
    assert reason in kernel.reason


@pytest.mark.parametrize(("hardware", "module"), [("cpu", XLA), ("h200", gpu), ("v5p-8", tpu), ("tpu7x-8", tpu)])
def test_the_choice_is_the_same_static_argument_each_time(hardware, module):
    if module is tpu:
        pytest.importorskip("tokamax")
    (kernel,) = {kernel_for(hardware, CASES[0]), kernel_for(hardware, CASES[0])}
    assert (kernel.attend, kernel.reason) == (module.attend, None)


@pytest.mark.parametrize("case", [Case(8, 2, 128), Case(8, 4, 64), Case(2, 4, 256, cache=F8)], ids=str)
@pytest.mark.parametrize("kernel", [gpu, tpu])
def test_a_page_of_common_heads_has_no_padding(kernel, case):
    (array,) = kernel.page_arrays(1, case.page)
    assert array.size == 2 * case.page_size * case.heads * case.head_size
