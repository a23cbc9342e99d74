"""The features of a run, on the families whose layers differ most from Llama's."""

import jax
import numpy as np
import pytest
import tiny
from observing import change, observed, scored

import jaxrl_llm as jr
from jaxrl_llm.environments import Step
from jaxrl_llm.kernels import Origin
from jaxrl_llm.prompts import Epochs

pytestmark = pytest.mark.slow

FAMILIES = {
    "qwen3_5_moe_text": tiny.HYBRID_EXPERTS | tiny.EXTRA_TOKEN,
    "gemma4_text": tiny.GEMMA4_EXPERTS,
    "gpt_oss": tiny.GPT_OSS,
}
ONE = {"mesh": {"fsdp": 1}}


class TwoTurns:
    def reset(self, answer):
        self.answers = iter([f"again {answer}", None])

    def step(self, action):
        return Step(next(self.answers), 0.0)


@pytest.mark.parametrize("family", FAMILIES)
def test_episodes_replay_their_routing_and_resume_exactly_on_a_quantised_base(family, job, tmp_path):
    folder = tiny.write_family(tmp_path / "base", family, **FAMILIES[family])
    job |= {
        "model": {"name": folder, "lora": {"rank": 2, "targets": ["q", "experts"]}, "quantize": "int8"},
        "environment": TwoTurns,
        "episode": {"max_turn_tokens": 3},
        "rollout": {"group_size": 4, "max_new_tokens": 32},
        "moe": {"replay": True, "balance": 0.01},
    }
    whole = jr.train(**job)
    assert [line["rollout/turns"] for line in whole.metrics] == [2, 2]
    assert max(line["sampler_gap"] for line in whole.metrics) < 1e-5
    assert all(np.any(factor) for factor in jax.tree.leaves(whole.params))

    jr.train(**job | {"output": tmp_path / "run", "steps": 1})
    resumed = jr.train(**job | {"output": tmp_path / "run"})
    np.testing.assert_array_equal(tiny.flat(resumed.params), tiny.flat(whole.params))
    expected = jr.logprobs(whole, ["say 1?"], [["abc"]])
    merged = jr.load(tmp_path / "run/model", **ONE)
    np.testing.assert_allclose(jr.logprobs(merged, ["say 1?"], [["abc"]]), expected, atol=1e-5)


def test_an_episodes_routes_are_those_of_all_its_tokens(job, tmp_path):
    folder = tiny.write_family(tmp_path, "qwen3_moe", **tiny.EXPERTS)
    batches = []

    class Watching(Epochs):
        def observe(self, state, batch):
            batches.append(batch)
            return state

    job |= {"model": folder, "environment": TwoTurns, "episode": {"max_turn_tokens": 3}, "steps": 1}
    job |= {"rollout": {"group_size": 4, "max_new_tokens": 32}, "method": job["method"] | {"prompts": Watching()}}
    jr.train(**job)
    (batch,) = batches
    assert (batch.origin == Origin.INSERTED).any(-1).all()

    model = jr.load(folder, **ONE)
    for (p, g), length in np.ndenumerate(batch.lengths):
        ids = np.concatenate([batch.examples[p].ids, batch.tokens[p, g, :length]])
        expected = tiny.run_alone(model, np.pad(ids, (0, 64 - len(ids)))).routes[0, : len(ids) - 1]
        found = np.concatenate([batch.routes.prompts[p], batch.routes.responses[p, g, :length]])
        np.testing.assert_array_equal(found, expected)


def test_an_adapter_on_experts_and_recurrent_layers_has_the_merged_models_gradient_on_a_mesh(job, tmp_path):
    folder = tiny.write_family(tmp_path / "base", "qwen3_5_moe_text", **FAMILIES["qwen3_5_moe_text"])
    start = jr.load(folder, lora={"rank": 2, "targets": ["delta_qkv", "delta_out", "experts"]}, **ONE)
    random = np.random.default_rng(0)
    start = start.replace(
        params=jax.tree.map(lambda factor: factor + random.normal(0, 0.1, factor.shape), start.params)
    )
    method = jr.methods.grpo(beta=0)
    run, (batch,) = observed(job | {"model": start}, method, mesh={"fsdp": 2, "expert": 2, "tensor": 2})

    def loss(model):
        logp, mask = scored(model, batch, 1.0)
        return method.loss(logp, mask=mask, rewards=batch.rewards)[0]

    start.save(tmp_path / "merged")
    full = jax.grad(loss)(jr.load(tmp_path / "merged", **ONE)).params["layers"]
    expected = {}
    for name, factor in start.params["layers"].items():
        target = name[:-2]
        stems = [target.replace("gate_up", half) for half in ("gate", "up")] if "gate_up" in name else [target]
        slope = 2 * np.concatenate([full[stem] for stem in stems], -2)  # By default, alpha is twice the rank.
        other = start.params["layers"][target + ("_b" if name.endswith("_a") else "_a")]
        expected[name] = other.mT @ slope if name.endswith("_a") else slope @ other.mT
        assert expected[name].shape == factor.shape
    tiny.assert_close(change(start, run), expected, 2e-4)
