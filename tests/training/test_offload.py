"""Offloading. A CPU has both memory kinds, so where an array lives can be seen here, but not what that saves."""

import dataclasses
import json
import re

import jax
import numpy as np
import optax
import pytest
import tiny
import yaml
from pairs import PAIRS

import jaxrl_llm as jr
from jaxrl_llm.models.sharding import MeshShape
from jaxrl_llm.plan.hardware import Hardware
from jaxrl_llm.training.loop import Loop
from jaxrl_llm.training.optimizer import Optimizer, Trainee

pytestmark = pytest.mark.slow

BOTH = ["optimizer", "reference"]


@pytest.fixture
def job(job):
    return job | {"method": {"name": "grpo", "beta": 0.1}, "mesh": {"fsdp": 2}, "steps": 4}


@pytest.fixture
def homes(monkeypatch):
    """After each step, the memory kinds of the policy, of the optimizers' arrays and of the reference."""
    seen, advance = [], Loop._advance

    def watched(loop, *arguments):
        last = advance(loop, *arguments)
        optimizers = loop.models.state.optimizer, loop.models.state.auxiliary.get("critic", {}).get("optimizer")
        trees = (
            loop.models.state.params,
            optimizers,
            (loop.models.frozen.reference, loop.models.state.auxiliary.get("reference")),
        )
        seen.append([{x.sharding.memory_kind for x in jax.tree.leaves(tree) if x.size > 1} for tree in trees])
        return last

    monkeypatch.setattr(Loop, "_advance", watched)
    return seen


def assert_identical(ours, theirs):
    np.testing.assert_array_equal(tiny.flat(ours.params), tiny.flat(theirs.params))
    assert tiny.untimed(ours.metrics) == tiny.untimed(theirs.metrics)
    assert ours.metrics[-1]["grad_norm"] > 0


def test_results_keep_their_bits_and_the_setting_may_change_at_any_resume(job, homes, tmp_path):
    plain = jr.train(**job)
    homes.clear()
    whole = jr.train(**job, offload=BOTH)
    assert_identical(whole, plain)
    assert homes == [[{"device"}, {"pinned_host"}, {"pinned_host"}]] * 4
    assert whole.metrics[-1]["compilations"] == whole.metrics[0]["compilations"]

    homes.clear()
    for steps, parts in enumerate([BOTH, "optimizer", "reference", BOTH], 1):
        resumed = jr.train(**job | {"steps": steps}, offload=parts, output=tmp_path)
    assert_identical(resumed, plain)
    assert homes[1:3] == [[{"device"}, {"pinned_host"}, {"device"}], [{"device"}, {"device"}, {"pinned_host"}]]


@pytest.mark.presets
@pytest.mark.parametrize("case", ["resets", "critic", "lora", "lag"])
def test_it_holds_for_what_else_a_run_may_have(job, homes, tmp_path, case):
    job |= {
        "resets": {"method": job["method"] | {"resets": {"every": 2}}},
        "critic": {"method": {"name": "rlhf", "critic": {"warmup": 0}}},
        "lora": {"model": {"name": job["model"], "lora": {"rank": 2}}, "reference": job["model"]},
        "lag": {"rollout": job["rollout"] | {"lag": 1}},
    }[case]
    plain = jr.train(**job)
    homes.clear()
    jr.train(**job | {"steps": 3}, offload=BOTH, output=tmp_path)
    assert_identical(jr.train(**job, offload=BOTH, output=tmp_path), plain)
    assert homes == [[{"device"}, {"pinned_host"}, {"pinned_host"}]] * 4


def test_a_run_from_before_the_setting_resumes_with_it(job, tmp_path):
    jr.train(**job | {"steps": 1}, output=tmp_path)
    saved = yaml.safe_load((tmp_path / "config.yaml").read_text())
    del saved["offload"]
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(saved))
    assert jr.train(**job | {"steps": 2}, offload=BOTH, output=tmp_path).step == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"offload": "optimiser"}, "Did you mean 'optimizer'"),
        ({"offload": "optimizer", "optimizer": "sgd"}, "this optimizer keeps no arrays"),
        ({"offload": "optimizer", "method": "trpo"}, "takes its own steps"),
        ({"offload": "reference", "method": "dr_grpo"}, "reads no reference"),
        ({"offload": "reference", "model": {"lora": {"rank": 2}}}, "shares the policy's frozen weights"),
        (
            {
                "offload": "reference",
                "method": "distill",
                "reference": {},
                "reward": None,
                "data": {"train": PAIRS},
                "rollout": None,
            },
            "inside the gradient",
        ),
        ({"offload": "reference", "method": "nash_md", "rollout": {"max_new_tokens": 8}}, "samples from the reference"),
    ],
)
def test_it_is_refused_where_it_would_free_nothing(job, no_weights, changes, message):
    models = {key: {"name": job["model"]} | changes[key] for key in ("model", "reference") if key in changes}
    with pytest.raises(jr.ConfigError, match=message):
        jr.train(**job | changes | models)


@pytest.mark.parametrize(("hardware", "platform"), [("v5e-8", "tpu"), ("h100-8", "cuda")])
def test_the_optimizer_lowers_for_accelerators_with_its_moments_in_host_memory(model, hardware, platform):
    mesh = Hardware.named(hardware).abstract_mesh(MeshShape())
    params = dataclasses.replace(model.decoder, mesh=mesh).abstract_params()
    trainee = Trainee(Optimizer(optax.adamw(1e-3), offloaded=True), params, mesh, frozen={})
    state, scalar = trainee.abstract[1], jax.ShapeDtypeStruct((), "float32")
    moments = 2 * len(jax.tree.leaves(params))
    for program, arguments, on_host in [
        (trainee.init, (params,), (0, moments)),
        (trainee.apply, (params, state, params, scalar, scalar), (moments, moments)),
        (trainee.reset, (params, state), (moments, moments)),
    ]:
        text = program.trace(*arguments).lower(lowering_platforms=(platform,)).as_text()
        sides = re.search(r"func.func public @main(.*)", text)[1].split(" -> ")
        assert tuple(side.count(json.dumps("pinned_host")) for side in sides) == on_host
