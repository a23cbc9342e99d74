"""`model.freeze`, and the router's bias, which is always frozen."""

import numpy as np
import pytest
import tiny
from observing import observed

import jaxrl_llm as jr

pytestmark = pytest.mark.slow

PATTERNS = ["embed_tokens", "layers.0.mlp", "*norm"]


def is_frozen(name):
    return "embed_tokens" in name or name.startswith("model.layers.0.mlp.") or "norm" in name


def changes(run, start, folder):
    run.save(folder)
    return {name: before - tiny.read(folder)[name] for name, before in tiny.read(start).items()}


def test_frozen_weights_get_no_gradient_and_the_others_keep_theirs(job, folder, tmp_path):
    method = jr.methods.grpo(beta=0)
    whole = changes(observed(job, method)[0], folder, tmp_path / "whole")
    run, _ = observed(job | {"model": {"name": folder, "freeze": PATTERNS}}, method)
    expected = {name: change * (not is_frozen(name)) for name, change in whole.items()}
    tiny.assert_close(changes(run, folder, tmp_path / "part"), expected)
    assert run.metrics[0]["grad_norm"] == pytest.approx(np.linalg.norm(tiny.flat(expected)), rel=1e-4)


@pytest.mark.parametrize("optimizer", ["adamw", "schedule_free_adamw"])
def test_weight_decay_moves_no_frozen_weight(job, folder, tmp_path, optimizer):
    job |= {"optimizer": {"name": optimizer, "learning_rate": 0.01, "weight_decay": 0.5}}
    run = jr.train(**job | {"model": {"name": folder, "freeze": PATTERNS}})
    for name, change in changes(run, folder, tmp_path).items():
        assert (np.abs(change).max() < 1e-6) == is_frozen(name), name


def test_a_routers_bias_is_never_trained(job, tmp_path):
    folder = tiny.write_family(tmp_path / "start", "glm4_moe", **tiny.SIGMOID_EXPERTS)
    job |= {"model": folder, "moe": {"balance": 0.1}}
    job |= {"optimizer": {"name": "adamw", "learning_rate": 0.01, "weight_decay": 0.5}}
    found = changes(jr.train(**job), folder, tmp_path / "trained")
    unchanged = [name for name, change in found.items() if not change.any()]
    assert sorted(unchanged) == [f"model.layers.{layer}.mlp.gate.e_score_correction_bias" for layer in (1, 2)]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"freeze": ["embed"]}, "'embed', which matches none.*model.embed_tokens.weight"),
        ({"freeze": ["*"]}, "leaves no weight to train"),
        ({"freeze": ["embed_tokens"], "lora": {"rank": 2}}, "matches none of the weights that would be trained"),
    ],
)
def test_a_pattern_that_cannot_be_meant_is_refused(job, folder, no_weights, keys, message):
    with pytest.raises(jr.ConfigError, match=message):
        jr.train(**job | {"model": {"name": folder} | keys})
