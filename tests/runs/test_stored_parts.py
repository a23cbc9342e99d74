"""What parts keep in a checkpoint, written out as format 1 has it. Every later version must go on from these."""

import base64
import io
import json
import zlib

import jax
import numpy as np
import pytest
import tiny

import jaxrl_llm as jr
from jaxrl_llm.config.method_config import build_method, describe_method
from jaxrl_llm.data.examples import Example, Order
from jaxrl_llm.rewards.scoring import Scorer, TrainerState
from jaxrl_llm.rewards.specification import Reward
from jaxrl_llm.rollouts.actor import Actor
from jaxrl_llm.rollouts.batch_storage import batch_from_json, batch_to_json
from jaxrl_llm.sampler.generate import Sampler
from jaxrl_llm.sampler.sampling import Sampling

ROWS = [{"prompt": "hi", "difficulty": n, "domain": "a", "environment": "e"} for n in range(3)]
EXAMPLES = [Example(n, "hi", np.array([1, 9, 10]), row, "") for n, row in enumerate(ROWS)]


def text(values, dtype):
    np.save(file := io.BytesIO(), np.array(values, dtype))
    return base64.b64encode(zlib.compress(file.getvalue(), 1)).decode()


def array(values, dtype):
    return {"array": text(values, dtype)}


BATCH = {
    "examples": [{"example": [2, "ho", text([1, 9], "<i4")]}],
    "tokens": array([[[7, 2]]], "<i4"),
    "origin": array([[[1, 1]]], "i1"),
    "version": array([[[3, 3]]], "<i4"),
    "sampler_logp": array([[[-1, -2]]], "<f4"),
    "sampler_entropy": array([[[1, 2]]], "<f4"),
    "truncated": array([[False]], "?"),
    "group_ids": array([[0]], "<i4"),
    "keep": array([[True]], "?"),
    "responses": [["c"]],
    "rewards": array([[1.5]], "<f4"),
}
OPTIONAL = {
    "scores": {"dict": [["z", array([[1]], "<f8")], ["a", array([[0.25]], "<f8")]]},
    "notes": {"dict": [["z", array([["cut"]], "<U3")]]},
    "score_weights": {"tuple": [1.0, 2.0]},
    "routes": {"routes": [[array([[[0]]], "i1")], array([[[[[1]], [[0]]]]], "i1")]},
    "episodes": [[{"episode": [[{"role": "tool", "content": "4"}], ""]}]],
    "extras": {"dict": [["turns", array([[[0, 0]]], "<i4")]]},
    "metrics": {"dict": [["turns", array([[1]], "<i8")]]},
    "progress": 0.5,
    **dict.fromkeys(("baseline", "win_rate"), array([[0.5]], "<f4")),
    **dict.fromkeys(("estimates", "budgets", "margins"), array([0.5], "<f4")),
    **dict.fromkeys(("token_rewards", "step_rewards", "ref_logp"), array([[[0, 1]]], "<f4")),
    "step_ends": array([[[False, True]]], "?"),
    "clusters": array([[0]], "<i4"),
    "correct": array([[True]], "?"),
}


def batch_of(fields):
    return batch_from_json({"dict": list(map(list, fields.items()))}, EXAMPLES)


def test_a_stored_batch_needs_only_these_fields_and_may_have_those():
    bare, full = batch_of(BATCH), batch_of(BATCH | OPTIONAL)
    assert (bare.examples[0].row, bare.examples[0].prompt, bare.lengths.tolist()) == (ROWS[2], "ho", [[2]])
    assert full.arrays()["components"].tolist() == [[[1, 0.25]]]
    assert (BATCH | OPTIONAL).items() <= dict(batch_to_json(full)["dict"]).items()


RETIRED = {"position": 3, "size": 3, "returns": 0, "bits": "gA==", "retired": 1 / 3, "open": 1.0}  # the first is


@pytest.mark.parametrize(
    ("source", "state", "drawn"),
    [
        (jr.prompts.Epochs(), 4, 1),
        (jr.prompts.Unsolved(), RETIRED, 1),
        (jr.prompts.Curriculum(first=1.0), RETIRED, 1),
        (jr.prompts.Stages(domains=("a",)), RETIRED, 1),
        (jr.prompts.NearTarget(), {"position": 3, "target": 90.0}, 2),
        (jr.prompts.Retrying(), {"position": 3, "buffer": [[2, 1]], "waiting": 1.0}, 2),
        (jr.prompts.Levels(window=1), {"position": 1, "counts": {"e": [1, 2, 4]}, "level/e": 5.0}, 1),
        (jr.prompts.Failing(), {"draws": 3, "rates": [1.0, 0.5, 1.0], "counts": [9, 1, 9]}, 1),
        (jr.prompts.Uncertain(floor=1e-9), {"draws": 3, "rates": [0.0, 0.5, 1.0], "counts": [9, 1, 9]}, 1),
    ],
)
def test_a_source_goes_on_from_its_stored_state(source, state, drawn):
    state, (example,) = source.draw(state, Order(EXAMPLES, False, 0), 1)
    assert (example.index, example.row.get("level", 5)) == (drawn, 5)
    json.dumps(source.observe(state, batch_of(BATCH | OPTIONAL).replace(examples=[example])))


@pytest.fixture
def actor(model):
    scorer = Scorer([Reward("vowels", tiny.vowels)], [], "prompt", True)
    return Actor(Sampler(model, Sampling(8)), scorer, 4, jax.random.key(0), TrainerState(0, 1, 0.0))


def test_a_tracked_value_is_read_from_its_stored_record(actor):
    response = base64.b64encode(np.int32(7).tobytes() + np.float32(-100).tobytes()).decode()  # so far off: 0.875 stays
    memory = {"tracked": {str(n): {"value": 0.25, "weight": 8.0, "response": response} for n in range(2)}}
    assert (jr.rollouts.against_tracked(actor, EXAMPLES[:2], memory).baseline == 0.25).all()
    assert memory["tracked"]["0"]["weight"] == 0.875 * 8 + 4


def test_responses_are_replayed_from_their_stored_buffer(actor):
    kinds = {"tokens": "<i4", "origin": "i1", "version": "<i4", "sampler_logp": "<f4"}
    buffer = {name: text(np.ones((2, 8)), kind) for name, kind in kinds.items()} | {"truncated": text([1, 1], "?")}
    buffer |= {"rewards": text([3, 5], "<f4"), "/vowels": text([3, 5], "<f8")}
    batch = jr.rollouts.with_replay(actor, EXAMPLES[:2], {"replay": {"1": buffer}}, replays=2, capacity=2)
    assert (batch.rewards[1, 4:].tolist(), batch.keep[:, -1].tolist()) == ([5, 3], [False, True])


def test_no_preset_is_recorded_by_the_path_of_a_module():
    for name in jr.methods.PRESETS:
        method, described = build_method(name)
        assert "jaxrl_llm." not in json.dumps([described, describe_method(method)]), name
