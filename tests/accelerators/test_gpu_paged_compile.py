"""Paged attention through XLA's GPU compiler and the CUDA assembler, with no GPU: `make test-compilers`."""

import re
from functools import partial

import jax
import pytest
from accelerators.test_gpu_compile import mesh_of  # Skips this file too if the compiler is not installed.

from jaxrl_llm.models.architecture import Dimensions
from jaxrl_llm.models.decoder import Decoder
from jaxrl_llm.sampler.paged.choice import paged_kernel
from jaxrl_llm.sampler.paged.ragged_batch import PagedBatch, PageShape

LAYERS = 2


@pytest.mark.parametrize("program", ["decode", "feed"])
@pytest.mark.parametrize(
    ("chip", "page", "group", "window", "cap"),
    [
        ("H100", PageShape(64, 8, 128, "bfloat16"), 2, None, None),
        ("H100", PageShape(64, 3, 64, "bfloat16"), 3, None, None),
        ("H100", PageShape(128, 4, 256, "bfloat16"), 2, 4096, 50.0),
        ("H100", PageShape(64, 4, 128, "float8_e4m3fn"), 7, None, None),
        ("H100", PageShape(64, 2, 64, "float8_e4m3fn"), 16, 4096, None),
        ("H100", PageShape(64, 1, 256, "float8_e4m3fn"), 8, 512, 50.0),
        ("A100", PageShape(64, 8, 128, "bfloat16"), 2, None, None),
    ],
)
def test_paged_attention_compiles_and_updates_the_pool_in_place(chip, page, group, window, cap, program):
    mesh = mesh_of(chip)
    dimensions = Dimensions(vocab=8, width=8, context=32_768, layers=())
    network = Decoder(architecture=dimensions, dtype="bfloat16", mesh=mesh, attention="flash", capacity=None)
    kernel = paged_kernel(network, page, group)

    def step(q, pool, batch):
        updated = []
        for pages in pool:
            sinks = q[0, :, :, 0].astype("float32") if page.head_size == 64 else None  # As in gpt-oss.
            q, pages = kernel.attend(q, q[:, :, 0], q[:, :, -1], pages, batch, window=window, cap=cap, sinks=sinks)
            updated.append(pages)
        return q, updated, batch._replace(lengths=batch.lengths + (batch.lengths > 0))

    @partial(jax.jit, donate_argnums=1)
    @partial(jax.shard_map, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    def run(*state):
        if program == "feed":
            return step(*state)
        return jax.lax.while_loop(lambda state: state[2].lengths.max() < 1000, lambda state: step(*state), state)

    array = partial(jax.ShapeDtypeStruct, sharding=jax.NamedSharding(mesh, jax.P()))
    tokens, sequences = (2048, 64) if program == "feed" else (256, 256)
    q = array((tokens, page.heads, group, page.head_size), "bfloat16")
    pages = tuple(array(x.shape, x.dtype) for x in kernel.page_arrays(16_384, page))
    starts = array((sequences + 1,), "int32") if program == "feed" else None
    batch = PagedBatch(array((sequences, 320), "int32"), array((sequences,), "int32"), starts)
    if program == "feed" and page.head_size == 256:  # As in Gemma 3 with images.
        batch = batch._replace(ahead=array((tokens,), "int32"))
    with jax.set_mesh(mesh):
        compiled = run.lower(q, [pages] * LAYERS, batch).compile()

    kernels = re.findall('custom_call_target="mosaic_gpu', compiled.as_text())
    assert len(kernels) == (LAYERS if chip == "H100" else 0)
    sizes = [x.size * x.dtype.itemsize for x in pages]
    memory = compiled.memory_analysis()
    assert memory.alias_size_in_bytes == LAYERS * sum(sizes)
    assert memory.temp_size_in_bytes < min(sizes) / 2
