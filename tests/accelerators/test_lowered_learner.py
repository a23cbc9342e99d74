"""The learner's gradient as it is lowered for TPUs and GPUs, which needs neither the chips nor their compilers."""

import dataclasses
import functools
import re
import sys

import jax
import jax.numpy as jnp
import lowered
import pytest
from learner_programs import VOCAB, gradient, network

from jaxrl_llm.models import tuning
from jaxrl_llm.models.attention import attention_choice, packed_attention
from jaxrl_llm.models.experts import experts_choice
from jaxrl_llm.models.heads import Heads
from jaxrl_llm.models.lora import Lora
from jaxrl_llm.models.sharding import MeshShape
from jaxrl_llm.models.token_outputs import ValueHead
from jaxrl_llm.plan.hardware import Hardware

pytestmark = pytest.mark.slow

ATTENTION = {"attention", "attention_dq", "attention_dkv"}
WIDE_ATTENTION = {"attention", "attention_dq", "attention_dk", "attention_dv"}
GPU_EXPERTS = {"ragged_dot_sm90", "ragged_contracting_dim_dot_sm90"}
Q_HEADS = Heads(rates="token", twin=True, target_rate=0.1)


@pytest.fixture(autouse=True)
def _chunked_head(monkeypatch):
    """A real vocabulary takes the head's loop, so this small one must too."""
    for name in ("_TPU", "_GPU"):
        monkeypatch.setattr(tuning, name, dataclasses.replace(getattr(tuning, name), kept_logits=0))


def mesh_of(hardware, **axes):
    return Hardware.named(hardware).abstract_mesh(MeshShape(**axes))


def lowered_gradient(decoder, **options):
    jitted, arguments = gradient(decoder, 2048, **options)
    return lowered.lower(jitted, decoder.mesh, *arguments)


def operand_types(text):
    return {types[:2] for types in lowered.matmul_types(text)}


@pytest.mark.parametrize("hardware", ["v5e-8", "v6e-8", "h100-8"])
@pytest.mark.parametrize(
    ("family", "axes"), [("qwen3", {}), ("gemma2", {"sequence": 2, "tensor": 2}), ("qwen3_moe", {"expert": 2})], ids=str
)
def test_the_gradient_calls_the_kernels_and_multiplies_only_bfloat16(hardware, family, axes):
    decoder = network(family, mesh_of(hardware, **axes))
    text = lowered_gradient(decoder)
    assert operand_types(text) == {("bf16", "bf16")}
    dense = "\n".join(line for line in text.splitlines() if "ragged_dot" not in line)
    assert {result for *_, result in lowered.matmul_types(dense)} == {"f32"}
    on_gpu = {"qwen3": ATTENTION, "gemma2": WIDE_ATTENTION, "qwen3_moe": ATTENTION | GPU_EXPERTS}[family]
    assert set(lowered.kernel_names(text)) == (on_gpu if hardware == "h100-8" else ATTENTION)
    assert ("chlo.ragged_dot" in text) == (family == "qwen3_moe" and hardware != "h100-8")
    assert attention_choice(decoder)[1] is None
    assert experts_choice(decoder)[1] is None


@pytest.mark.parametrize(
    ("family", "fields", "options"),
    [
        pytest.param("qwen3_moe", {"attention": "blockwise"}, {}, id="plain XLA"),
        pytest.param("qwen3", {"lora": Lora(rank=8, targets=("q", "down"))}, {}, id="LoRA"),
        pytest.param("qwen3", {}, {"names": ("values",), "probe": ValueHead(layers=2)}, id="probe"),
        pytest.param("qwen3", {"heads": Heads()}, {"names": ("values",)}, id="reward head"),
        pytest.param("qwen3", {"heads": Q_HEADS}, {"names": Q_HEADS.outputs}, id="Q heads"),
    ],
)
def test_every_other_part_multiplies_only_bfloat16(family, fields, options):
    text = lowered_gradient(network(family, mesh_of("h100"), **fields), **options)
    assert operand_types(text) == {("bf16", "bf16")}
    assert bool(lowered.kernel_names(text)) == ("attention" not in fields)


@pytest.mark.parametrize("hardware", ["v5e-8", "v6e-8", "h100-8"])
def test_no_loop_moves_the_head_between_shardings(hardware):
    """The partitioner makes a collective of each such move. The head's loops are the only ones that hold logits."""
    decoder = network("qwen3", mesh_of(hardware, sequence=2), {"tie_word_embeddings": False})
    loops = [loop for loop in lowered.lowered_loops(lowered_gradient(decoder)) if f"x{VOCAB}xf32>" in loop]
    assert len(loops) == 2
    assert not any(re.search(rf"sharding_constraint.*tensor<{VOCAB}x", loop) for loop in loops)


def test_float32_stays_float32():
    text = lowered_gradient(network("qwen3_moe", mesh_of("h100"), dtype="float32"))
    assert operand_types(text) == {("f32", "f32")}
    assert not lowered.kernel_names(text)


def test_a_gpu_decodes_experts_with_the_kernel():
    decoder = network("qwen3_moe", mesh_of("h100"))
    tokens = jax.ShapeDtypeStruct((1, 64, 1), jnp.int32)

    def step(weights, tokens):
        mixes = [lambda q, k, v, sinks: q] * decoder.architecture.depth
        return decoder.step(decoder.decoding_weights(weights), tokens, tokens, mixes).hidden

    text = lowered.lower(jax.jit(step), decoder.mesh, decoder.abstract_params(), tokens)
    assert set(lowered.kernel_names(text)) == {"ragged_dot_sm90"}


@pytest.mark.parametrize(
    ("hardware", "sizes", "fields", "attention", "experts"),
    [
        ("a100", {}, {}, "needs a Hopper GPU.*A100", "only on Hopper.*A100"),
        ("b200", {}, {"attention": "flash"}, "needs a Hopper GPU.*B200", "only on Hopper.*B200"),
        ("h200", {}, {"dtype": "float32"}, "model.dtype is float32", "dtype is float32"),
        ("h100", {}, {"attention": "blockwise"}, "is set to blockwise", "is set to blockwise"),
        ("h100", {"head_dim": 512}, {}, "this model has 512", None),
        ("h100", {"moe_intermediate_size": 96}, {}, None, "256 by 96"),
        ("v5e-8", {}, {"attention": "blockwise"}, "is set to blockwise", None),
    ],
)
def test_a_slow_kernel_comes_with_its_reason(hardware, sizes, fields, attention, experts):
    decoder = network("qwen3_moe", mesh_of(hardware), sizes, **fields)
    for (name, reason), pattern in ((attention_choice(decoder), attention), (experts_choice(decoder), experts)):
        assert ("plain XLA" in name) == bool(pattern)
        assert re.search(pattern, reason) if pattern else reason is None


def test_an_unknown_tpu_and_a_missing_package_are_reasons_and_a_cpu_needs_none(monkeypatch):
    known = mesh_of("v5e-8")
    future = jax.sharding.AbstractDevice("TPU v9", 1, "tpu")
    unknown = jax.sharding.AbstractMesh(known.axis_sizes, known.axis_names, known.axis_types, abstract_device=future)
    assert "never been compiled for TPU v9" in attention_choice(network("qwen3", unknown))[1]
    on_cpu = network("qwen3_moe", MeshShape().build())
    assert (attention_choice(on_cpu)[1], experts_choice(on_cpu)[1]) == (None, None)
    monkeypatch.setitem(sys.modules, "tokamax", None)
    assert "tokamax package cannot be imported" in experts_choice(network("qwen3_moe", mesh_of("h100")))[1]


@pytest.mark.parametrize(("hardware", "kernels"), [("v5e-8", ATTENTION), ("h100-8", WIDE_ATTENTION)])
def test_two_way_attention_within_images_still_calls_the_flash_kernels(hardware, kernels):
    mesh = mesh_of(hardware, sequence=2, tensor=2)

    def total(q, k, v, positions, end, ahead, window):
        return packed_attention(positions, end, mesh, "flash", None, ahead)(q, k, v, window=window).sum()

    array = functools.partial(jax.ShapeDtypeStruct, sharding=jax.NamedSharding(mesh, jax.P()))
    q, k = array((2, 2048, 4, 2, 256), "bfloat16"), array((2, 2048, 4, 256), "bfloat16")
    rows = [array((2, 2048), "int32")] * 3
    text = lowered.lower(jax.jit(jax.grad(total, (0, 1, 2))), mesh, q, k, k, *rows, array((), "int32"))
    assert set(lowered.kernel_names(text)) == kernels
