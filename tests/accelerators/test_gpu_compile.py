"""The attention kernels and the loop's programs through XLA's GPU compiler, with no GPU: `make test-compilers`."""

import re
from functools import partial
from importlib.metadata import distributions

import jax
import lowered
import pytest
import tiny
from jax.experimental import topologies
from learner_programs import VOCAB, gradient, network

from jaxrl_llm.config.schema import parse
from jaxrl_llm.models.experts import Linear, grouped_mlp
from jaxrl_llm.models.flash_gpu import flash_attention
from jaxrl_llm.models.sharding import MeshShape
from jaxrl_llm.plan.estimates import CompiledMemory
from jaxrl_llm.plan.hardware import Hardware
from jaxrl_llm.plan.workload import Workload

if not all(list(distributions(name=name)) for name in ("jax-cuda13-plugin", "jax-cuda13-pjrt", "nvidia-cuda-nvcc")):
    pytest.skip("the cuda extra is not installed", allow_module_level=True)

# Compute capability, and KiB of shared memory for a program. The compiler refuses a kernel that needs more.
CHIPS = {
    "A100": ("major: 8", 163),
    "H100": ("major: 9 feature_extension: ACCELERATED_FEATURES", 227),
    "B200": ("major: 10 feature_extension: ACCELERATED_FEATURES", 227),
}


def mesh_of(chip, count=1):
    """The figures that CHIPS does not give only guide how XLA fuses the code around the kernels."""
    capability, shared = CHIPS[chip]
    target = f"""
        platform_name: "CUDA" device_description_str: "NVIDIA {chip}"
        gpu_device_info {{
            cuda_compute_capability {{ {capability} }}
            shared_memory_per_block_optin: {shared * 1024} shared_memory_per_core: {(shared + 1) * 1024}
            shared_memory_per_block: 49152 registers_per_core_limit: 65536 registers_per_block_limit: 65536
            threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 1536
            block_dim_limit_x: {2**31 - 1} block_dim_limit_y: 65535 block_dim_limit_z: 65535
            core_count: 100 fpus_per_core: 64 clock_rate_ghz: 1.5
            device_memory_size: {2**34} memory_bandwidth: {2**40} l2_cache_size: {2**25}
        }}"""
    devices = topologies.get_topology_desc(platform="cuda", target_config=target, topology=f"1x1x{count}").devices
    return jax.sharding.Mesh(devices, "device")


@pytest.mark.parametrize(
    ("length", "width", "cap", "has_sinks", "kernels"),
    [(32768, 128, None, False, 3), (16, 80, 50.0, False, 3), (1536, 64, None, True, 3), (4096, 256, 50.0, False, 4)],
)
def test_a_rematerialised_step_compiles_to_kernels_that_fit_in_registers(
    length, width, cap, has_sinks, kernels, monkeypatch, capfd
):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")

    @partial(jax.checkpoint, policy=jax.checkpoint_policies.save_only_these_names("attention"))
    @partial(jax.shard_map, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    def attend(q, k, v, sinks, positions, end, first, window, ahead):
        window = window if cap else None
        return flash_attention(q, k, v, positions, end, first, window, cap=cap, sinks=sinks, ahead=ahead)

    mesh = mesh_of("H100")
    array = partial(jax.ShapeDtypeStruct, sharding=jax.NamedSharding(mesh, jax.P()))
    q, k = array((2, length, 2, 3, width), "bfloat16"), array((2, length, 2, width), "bfloat16")
    row, scalar = array((2, length), "int32"), array((), "int32")
    sinks = array((2, 3), "float32") if has_sinks else None
    ahead = row if width == 256 else None  # As in Gemma 3 with images.
    with jax.set_mesh(mesh):
        step = jax.jit(jax.value_and_grad(lambda *x: attend(*x).sum(), (0, 1, 2, 3)))
        program = step.lower(q, k, k, sinks, row, row, scalar, scalar, ahead).compile()
    assert lowered.custom_calls(program.as_text()).count("mosaic_gpu_v2") == kernels
    spilled = [int(size) for size in re.findall(r"frame, (\d+) bytes spill stores", "".join(capfd.readouterr()))]
    assert len(spilled) == kernels
    assert max(spilled) <= (0 if width <= 128 else 256)  # bytes a thread


@pytest.mark.parametrize(("rows", "width", "mlp"), [(8, 64, 64), (4096, 2048, 192)])
def test_the_experts_kernels_compile_for_sizes_that_fill_no_whole_block(rows, width, mlp):
    def total(x, weights, sizes):
        return grouped_mlp(x, tuple(map(Linear, weights)), sizes, tiny.swiglu, 0, gpu_kernel=True).sum()

    mesh = mesh_of("H100")
    array = partial(jax.ShapeDtypeStruct, dtype="bfloat16", sharding=jax.NamedSharding(mesh, jax.P()))
    weights = array((128, width, mlp)), array((128, width, mlp)), array((128, mlp, width))
    with lowered.described(mesh):
        step = jax.jit(jax.value_and_grad(total, (0, 1)))
        program = step.lower(array((rows, width)), weights, array((128,), dtype="int32")).compile()
    assert lowered.custom_calls(program.as_text()).count("mosaic_gpu_v2") == 3 * 3


def test_eight_gpus_gather_the_head_once_and_reduce_scatter_its_gradient_once():
    mesh = MeshShape().build(list(mesh_of("H100", 8).devices))
    jitted, arguments = gradient(network("qwen3", mesh, {"tie_word_embeddings": False}), 2**16)
    text = jitted.lower(*arguments).compile().as_text()
    logits = rf"\b{VOCAB}\]"
    assert sum(bool(re.search(logits, loop)) for loop in lowered.loops(text)) == 2
    assert not lowered.collectives_in_loops(text, logits)
    of_head = [c.kind for c in lowered.collectives(text) if re.search(rf"\[({VOCAB},256|256,{VOCAB})\]", c.line)]
    assert sorted(of_head) == ["all-gather", "reduce-scatter"]


def test_both_programs_compile_and_a_token_does_not_pay_for_every_expert(tmp_path, monkeypatch):
    monkeypatch.setattr(Hardware, "mesh", lambda self, shape: shape.build(list(mesh_of("H100").devices)))
    sizes = tiny.EXPERTS | {"num_experts": 64, "hidden_size": 256, "head_dim": 128, "moe_intermediate_size": 128}
    job = {"model": tiny.write_family(tmp_path, "qwen3_moe", **sizes), "batch_size": 8, "microbatch_tokens": 16_384}
    programs = CompiledMemory(Workload.of(parse(job), Hardware.named("h100"), 64))
    length = programs.work.rows[0]
    assert (programs.work.decoder.attention, length > 8192) == ("flash", True)
    with lowered.described(programs.work.decoder.mesh):
        peaks = programs.sampling() | programs.update()
    assert max(peaks.values()) < 64 * length * 2 * 256 * 2  # a copy for each
