"""Precision, kernels and training on a real GPU. Run these tests with `make test-gpu`."""

import json

import jax
import numpy as np
import pytest
import tiny
from observing import LONG, change, observed

import jaxrl_llm as jr
from jaxrl_llm.cli.main import main

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(jax.default_backend() != "gpu", reason="JAX sees no GPU; `make test-gpu` looks for one"),
]
ONE = {"mesh": {"fsdp": 1}}
FAMILIES = {
    "qwen3": {"head_dim": 128},
    "qwen3_moe": tiny.EXPERTS | {"hidden_size": 64, "moe_intermediate_size": 64},  # the least that the kernel takes
    "gemma2": {"sliding_window": 10, "attn_logit_softcapping": 2.0, "head_dim": 256},
}


def test_float32_is_not_rounded_and_bfloat16_is_the_default(folder):
    prompt, response = [1, 9, 10], np.random.default_rng(0).integers(3, 48, 300).tolist()
    found = jr.logprobs(jr.load(folder, dtype="float32", **ONE), [prompt], [response])[0][0, 0]
    np.testing.assert_allclose(found, tiny.logp(tiny.read(folder), prompt, response), atol=1e-4)
    assert jr.load(folder, **ONE).decoder.dtype == "bfloat16"


@pytest.mark.parametrize("family", FAMILIES)
def test_the_kernels_and_plain_xla_in_bfloat16_give_the_gradient_of_float32(job, tmp_path, family):
    folder, method = tiny.write_family(tmp_path, family, **FAMILIES[family]), jr.methods.grpo(beta=0)
    plain, (batch,) = observed(
        job | LONG | {"model": {"name": folder, "dtype": "float32", "attention": "blockwise"}}, method
    )
    assert plain.metrics[0]["sampler_gap"] < 1e-4
    start, again = jr.load(folder, **ONE), method.replace(rollout=lambda actor, examples: batch)
    for attention in ("blockwise", "flash"):
        run, _ = observed(job | LONG | {"model": {"name": folder, "dtype": "bfloat16", "attention": attention}}, again)
        tiny.assert_close(change(start, run), change(start, plain), 0.1)


def test_lora_learns_in_bfloat16_on_every_device_and_resumes(job, tmp_path):
    job |= {"model": {"name": job["model"], "dtype": "bfloat16", "lora": {"rank": 4}}, "method": "grpo", "mesh": {}}
    jr.train(**job, output=tmp_path)
    metrics = jr.train(**job | {"steps": 30}, output=tmp_path).metrics
    assert metrics[0]["kl"] < 1e-4
    assert max(line["sampler_gap"] for line in metrics) < 0.05
    assert np.mean([line["reward"] for line in metrics[-5:]]) > np.mean([line["reward"] for line in metrics[:5]]) + 0.1


def test_the_doctor_passes_at_an_accelerators_sizes(tmp_path):
    status = main(["doctor", "--into", str(tmp_path / "doctor.json")])
    checks = json.loads((tmp_path / "doctor.json").read_text())["checks"]
    assert {name: result for name, result in checks.items() if not result["passed"]} == {}
    assert checks["update speed"]["model"] == "Qwen3-0.6B"
    assert status == 0
