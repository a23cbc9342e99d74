import json

import numpy as np
import observing
import pairs
import pytest
import yaml

import jaxrl_llm as jr
from jaxrl_llm.cli.main import main

pytestmark = pytest.mark.slow


@pytest.fixture
def compare(keys, tmp_path, capsys):
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(keys | {"output": str(tmp_path / "run")}))

    def compare(*arguments):
        status = main(["methods", *arguments, "--on", str(tmp_path / "config.yaml")])
        said = capsys.readouterr()
        assert not (tmp_path / "run").exists()
        return said.err if status else json.loads(said.out) if "--json" in arguments else said.out

    return compare


def test_the_cosine_and_the_norms_are_those_of_two_real_steps(compare, keys, model):
    found = compare("grpo", "dr_grpo", "minibatches=1", "--json")
    job = keys | observing.SGD | observing.ONE_UPDATE | {"checkpoint": {}}
    first, second = (observing.change(model, jr.train(**job | {"method": m})) for m in (keys["method"], "dr_grpo"))
    norms = [np.linalg.norm(first), np.linalg.norm(second)]
    np.testing.assert_allclose(found["norms"], norms, rtol=1e-4)
    assert found["cosine"] == pytest.approx(first @ second / np.prod(norms), abs=1e-4)
    assert found["tokens_differing"] == 1
    assert found["parts"].keys() == {"advantage", "weights"}
    assert found["no_effect"] == [["clip_low=0.2", "clip_high=0.2"]] * 2


def test_a_clip_range_acts_only_with_several_updates(compare):
    narrow = "{name: grpo, beta: 0.0, clip_low: 0.02, clip_high: 0.02}"
    said = compare("grpo", narrow)
    assert "is 1.0000." in said
    assert "differs at 0% of the tokens" in said
    assert "the second grpo that have no effect on this batch: clip_low=0.02, clip_high=0.02." in said

    found = compare("grpo", narrow, "passes=2", "optimizer.learning_rate=0.001", "--json")
    assert found["no_effect"][1] == []
    assert found["parts"] == {"surrogate": pytest.approx(1)}
    assert 0 < found["tokens_differing"] < 1


def test_offline_methods_are_compared_too(compare, tmp_path):
    """At the reference, DPO's gradient is proportional to beta."""
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs.PAIRS)))
    data = (f"data={tmp_path / 'pairs.jsonl'}", "reward=null", "rollout=null", "batch_size=4")
    found = compare("{name: dpo, beta: 0.1}", "{name: dpo, beta: 0.3}", *data, "--json")
    assert found["cosine"] == pytest.approx(1)
    assert found["norms"][1] / found["norms"][0] == pytest.approx(3)
    assert (found["tokens_differing"], found["tokens_differing_beyond_scale"]) == (1, 0)
    assert found["no_effect"] == [[], []]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["grpo", "dpo"], "the first trains on prompts and the second on pairs"),
        (["grpo"], "compares two methods, and was given 1"),
        (["grpo", "dapoo"], "Did you mean 'dapo'"),
    ],
)
def test_methods_that_share_no_batch_are_refused(compare, arguments, message, no_weights):
    assert message in compare(*arguments)
