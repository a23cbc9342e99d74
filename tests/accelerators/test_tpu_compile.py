"""The loop's programs through the TPU compiler. It needs the tpu extra but no TPU: `make test-compilers`."""

import importlib.util
import math
import re

import numpy as np
import pytest
import tiny
import yaml

from jaxrl_llm.cli.main import main
from jaxrl_llm.config.schema import parse
from jaxrl_llm.plan.estimates import CompiledMemory
from jaxrl_llm.plan.hardware import Hardware
from jaxrl_llm.plan.workload import Workload

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="the tpu extra is not installed")
SIZES = {"vocab_size": 1024, "hidden_size": 1024, "intermediate_size": 512, "head_dim": 128}
JOB = {"batch_size": 4, "rollout": {"group_size": 4, "max_new_tokens": 128}, "microbatch_tokens": 256}


def workload(folder, hardware, **keys):
    return Workload.of(parse(JOB | {"model": folder} | keys), Hardware.named(hardware), 64)


def largest_exchange(program):
    """Return the largest number of elements in the result of any collective."""
    results = re.findall(
        r"= (.*?) (?:all-\w+(?:-all)?|reduce-scatter|collective-permute)(?:-start)?\(", program.as_text()
    )
    shapes = [shape for result in results for shape in re.findall(r"\[([\d,]+)\]", result)]
    return max(math.prod(map(int, shape.split(","))) for shape in shapes)


@pytest.mark.parametrize(
    ("family", "settings", "hardware", "mesh", "decoding"),
    [
        ("gemma2", {"sliding_window": 100}, "2xv5e-4", {"data": 2, "sequence": 2}, {"tensor": 4}),
        (
            "qwen3_moe",
            tiny.EXPERTS | {"moe_intermediate_size": 256},
            "v5p-8",
            {"expert": 2},
            {"expert": 2, "tensor": 2},
        ),
    ],
)
def test_both_programs_compile_and_decoding_moves_no_weights_or_cache(
    tmp_path, family, settings, hardware, mesh, decoding
):
    folder = tiny.write_family(tmp_path, family, **SIZES | settings)
    programs = CompiledMemory(workload(folder, hardware, mesh=mesh, rollout=JOB["rollout"] | {"mesh": decoding}))
    assert 0 < max((programs.sampling() | programs.update()).values()) < programs.work.decoder.capacity
    assert (programs.work.decoder.dtype, programs.work.decoder.attention) == ("bfloat16", "flash")
    gradient = programs.compiled["gradient"].as_text()
    assert "attention_dkv" in gradient
    assert ("ragged" in gradient) == (family == "qwen3_moe")
    # Every sample's hidden state. The smallest matrix, or one layer's cache of one group, is four times that.
    assert (
        largest_exchange(programs.compiled["decode"]) <= 4 * 4 * 1024 < largest_exchange(programs.compiled["gradient"])
    )
    slices = np.vectorize(lambda device: getattr(device, "slice_index", 0))(programs.work.sampler.network.mesh.devices)
    assert (np.arange(len(slices)) == slices.T).all()


def test_a_critic_and_a_trust_regions_curvature_compile(tmp_path):
    method = {"name": "trpo", "critic": {"reads": "mean", "layers": 2}}
    programs = CompiledMemory(workload(tiny.write_family(tmp_path, "llama", **SIZES), "v5e-4", method=method))
    assert 0 < programs.update()["update"] < programs.work.decoder.capacity
    assert "attention_dkv" in programs.compiled["gradient"].as_text()
    assert "attention_dkv" not in programs.compiled["curvature"].as_text()


@pytest.mark.parametrize("method", ["tdpo", "ilql", "reward_model"])
def test_a_second_models_logits_and_each_kind_of_head_compile(tmp_path, method):
    folder, rollout = tiny.write_family(tmp_path, "llama", **SIZES), JOB["rollout"] | {"group_size": None}
    programs = CompiledMemory(workload(folder, "v5e-4", method=method, rollout=rollout))
    assert 0 < programs.update()["update"] < programs.work.decoder.capacity
    assert "attention_dkv" in programs.compiled["gradient"].as_text()


def test_parameters_and_optimizer_take_one_over_chips(tmp_path):
    folder, sizes = tiny.write_family(tmp_path, "qwen3", **SIZES), {}
    for chips in (1, 4, 16):
        learner = workload(folder, f"v5e-{chips}").learner.policy
        (params, optimizer), scalar = learner.abstract, np.float32(0)
        sizes[chips] = (
            learner.apply.lower(params, optimizer, params, scalar, scalar)
            .compile()
            .memory_analysis()
            .output_size_in_bytes
        )
    whole = 3 * 4 * sum(weight.size for weight in tiny.read(folder).values())
    assert [chips * size / whole for chips, size in sizes.items()] == pytest.approx([1, 1, 1], abs=0.03)


def test_a_cache_that_outgrows_the_chip_is_reported_with_what_to_change(tmp_path, capsys):
    job = JOB | {"model": str(tiny.write_family(tmp_path, "llama", **SIZES)), "batch_size": 4096}
    rollout = {"group_size": 8, "max_new_tokens": 512, "slots": 2**15, "cache_tokens": 2**30}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job | {"rollout": rollout}))
    assert main(["plan", str(tmp_path / "job.yaml"), "--hardware", "v5e-1", "--prompt-tokens", "8"]) == 1
    text = capsys.readouterr().out
    assert re.search(r"by the TPU compiler.*peak in decode +[\d.]+ GiB or more.*peak in update", text, re.DOTALL)
    assert "whose cache takes 36.50 GiB, lower" in text  # 4096 * (1 + 8 * 9) + 2 pages of 64 tokens of 2 KiB
