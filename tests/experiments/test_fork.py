import json
import shutil
from pathlib import Path

import numpy as np
import optax
import pytest
import tiny
from orbax.checkpoint import v1 as ocp

import jaxrl_llm as jr
from jaxrl_llm.cli.main import main
from jaxrl_llm.config.method_config import build_method
from jaxrl_llm.experiments.stored_run import StoredRun
from jaxrl_llm.runs import commits
from jaxrl_llm.runs.folder import saved_config, saved_steps
from jaxrl_llm.storage.checksums import checksums

pytestmark = pytest.mark.slow
FIXTURE = Path(__file__).parents[1] / "fixtures/format-1"


def fork(*arguments):
    return main(["fork", *map(str, arguments)])


def arrays(run, step):
    return ocp.load_checkpointables(run / "checkpoints" / str(step))


def host(run, step):
    state = json.loads((run / "checkpoints" / str(step) / "host.json").read_text())
    return state | {"queue": [json.loads(text)[0] for text in state["queue"]]}  # The rest holds timings.


def movement(run, step):
    return tiny.flat(arrays(run, step)["params"]) - tiny.flat(arrays(run, step - 1)["params"])


def prompts(run, step):
    return [line["prompt"] for line in tiny.lines(run / "samples.jsonl") if line["step"] == step]


def assert_identical(run, other, step):
    assert arrays(run, step).keys() == arrays(other, step).keys()
    np.testing.assert_array_equal(tiny.flat(arrays(run, step)), tiny.flat(arrays(other, step)))
    assert host(run, step) == host(other, step)
    assert tiny.untimed(tiny.lines(run / "metrics.jsonl")) == tiny.untimed(tiny.lines(other / "metrics.jsonl"))
    assert tiny.lines(run / "samples.jsonl") == tiny.lines(other / "samples.jsonl")


@pytest.mark.parametrize("step", [2, pytest.param(1, id="1, which has no checkpoint")])
def test_a_fork_with_no_change_is_its_parent_bit_for_bit(elaborate, step, tmp_path, capsys):
    before = checksums(elaborate)
    assert fork(f"{elaborate}@{step}", tmp_path / "new") == 0
    assert_identical(tmp_path / "new", elaborate, 4)
    assert tiny.lines(tmp_path / "new/evaluations.jsonl") == tiny.lines(elaborate / "evaluations.jsonl")
    assert {name.split("-")[0] for name in arrays(elaborate, 4)["auxiliary"]} == {"critic", "reference"}
    assert host(elaborate, 4)["queue"]
    assert host(elaborate, 4)["kernels"]
    record = saved_config(tmp_path / "new")["record"]
    assert record["parent"] == {"run": str(elaborate), "step": step}
    assert record["started"] != saved_config(elaborate)["record"]["started"]  # or a tracker would join the two
    assert checksums(elaborate) == before
    assert "afresh" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("rate", "factor"),
    [("0.005", 0.5), ("{name: linear_schedule, init_value: 0.06, end_value: 0.0}", 2)],  # 0.06 * (1 - 2 / 3) = 0.02
)
def test_a_new_learning_rate_scales_the_step_that_the_parents_moments_give(plain, rate, factor, tmp_path):
    assert fork(f"{plain}@2", tmp_path / "new", f"optimizer.learning_rate={rate}") == 0
    tiny.assert_close(movement(tmp_path / "new", 3), factor * movement(plain, 3), 1e-4)
    assert tiny.lines(tmp_path / "new/metrics.jsonl")[-1]["learning_rate"] == pytest.approx(factor * 1e-2)


def injected(learning_rate):
    return optax.inject_hyperparams(optax.adam)(learning_rate)


def test_a_learning_rate_that_the_optimizers_state_holds_changes_too(keys, tmp_path):
    run = tmp_path / "run"
    jr.train(**keys | {"optimizer": {"name": injected, "learning_rate": 1e-2}, "steps": 2, "output": run})
    jr.fork(f"{run}@1", tmp_path / "new", optimizer={"learning_rate": 3e-2})
    tiny.assert_close(movement(tmp_path / "new", 2), 3 * movement(run, 2), 1e-4)


def test_another_optimizer_starts_afresh(plain, tmp_path, capsys):
    assert fork(f"{plain}@2", tmp_path / "new", "optimizer.name=sgd", "optimizer.max_grad_norm=null") == 0
    assert "The optimizer is of another kind" in capsys.readouterr().err
    norm = tiny.lines(plain / "metrics.jsonl")[-1]["grad_norm"]
    assert np.linalg.norm(movement(tmp_path / "new", 3)) == pytest.approx(1e-2 * norm, rel=1e-4)


def test_a_new_method_adds_a_critic_a_reference_and_state_and_keeps_the_place_in_the_data(plain, tmp_path, capsys):
    new = tmp_path / "new"
    method = "method={name: ppo, costs: [AdaptiveKL], prompts: Unsolved}"
    assert fork(f"{plain}@2", new, method, "passes=1", "minibatches=1") == 0
    said = capsys.readouterr().err
    for notice in ("no such critic", "had no reference", "state of AdaptiveKL", "prompt source is another"):
        assert notice in said
    assert prompts(new, 3) == prompts(plain, 3)
    np.testing.assert_array_equal(tiny.flat(arrays(new, 2)["optimizer"]), tiny.flat(arrays(plain, 2)["optimizer"]))
    line = tiny.lines(new / "metrics.jsonl")[-1]
    assert line["critic/grad_norm"] > 0
    assert line["kl"] > 0  # The reference is the parent's start, which the policy has left.


def test_a_new_method_drops_what_it_has_no_use_for_and_keeps_the_reference_and_the_schedule(elaborate, tmp_path):
    new = tmp_path / "new"
    run = jr.fork(f"{elaborate}@2", new, method="grpo", reward=[lambda responses: list(map(len, responses))], passes=1)
    assert {name.split("-")[0] for name in arrays(new, 4)["auxiliary"]} == {"reference"}
    reference = {name: array for name, array in arrays(elaborate, 2)["auxiliary"].items() if name[0] == "r"}
    np.testing.assert_array_equal(tiny.flat(arrays(new, 4)["auxiliary"]), tiny.flat(reference))
    assert not host(new, 4)["kernels"]
    assert "reward/vowels" not in run.metrics[3]  # The batch that was sampled ahead had the old reward.
    # Step 3 now has updates 4 and 5 of 8, in place of 8 to 11 of 16.
    assert run.metrics[3]["learning_rate"] == pytest.approx(np.mean(5e-3 * (1 + np.cos(np.pi * np.array([4, 5]) / 8))))
    assert [int(count) for name, count in arrays(new, 4)["optimizer"].items() if name == "2-count"] == [8]


def test_changed_data_starts_at_its_beginning_and_the_fork_outlives_its_parent(plain, tmp_path, capsys):
    parent = shutil.copytree(plain, tmp_path / "parent")
    new = tmp_path / "new"
    (tmp_path / "other.jsonl").write_text("\n".join(json.dumps({"prompt": f"new {n}"}) for n in range(6)))
    command = (parent, new, f"data={tmp_path / 'other.jsonl'}", "data.shuffle=false")
    assert fork(*command, "steps=4") == 0
    assert "starts at its beginning" in capsys.readouterr().err
    shutil.rmtree(parent)
    assert fork(*command, "steps=5") == 0
    assert main(["train", str(new / "config.yaml"), "steps=6"]) == 0
    assert [prompt for step in (4, 5, 6) for prompt in prompts(new, step)] == [f"new {n}" for n in range(6)]
    assert tiny.lines(new / "metrics.jsonl")[:3] == tiny.lines(plain / "metrics.jsonl")
    assert saved_config(new)["record"]["parent"] == {"run": str(parent), "step": 3}
    assert fork(*command, "seed=1") == 1
    assert "seed: was 0, now 1" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("at", "overrides", "message"),
    [
        ("", [], "would train nothing. Raise steps"),
        ("@9", [], "has reached only step 3"),
        ("@0", [], "Step 0 is the start"),
        ("@last", [], "write a step's number or best"),
        ("@best", [], "has no checkpoint 'best'"),
        ("@2", ["model.lora.rank=2"], "but model.lora was None"),
        ("@2", ["output=elsewhere"], "output is set"),
        ("@2", ["optimizer.learning_rte=1"], "Did you mean 'learning_rate'"),
        ("@2", ["epochs=9", "batch_size=3"], "Set steps to the step at which the fork is to end"),
    ],
)
def test_a_fork_that_cannot_be_is_refused_and_leaves_no_folder(plain, at, overrides, message, tmp_path, capsys):
    assert fork(f"{plain}{at}", tmp_path / "new", *overrides) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "new").exists()


def test_a_streamed_fork_keeps_its_place_unless_the_order_changes(keys, tmp_path, caplog):
    run = tmp_path / "run"
    jr.train(**keys | {"data": keys["data"] | {"streaming": True, "max_prompt_tokens": 20}, "steps": 2}, output=run)
    jr.fork(f"{run}@1", tmp_path / "same")
    assert_identical(tmp_path / "same", run, 2)
    jr.fork(f"{run}@1", tmp_path / "other", seed=1)
    assert "streamed in another order" in caplog.text
    assert host(tmp_path / "other", 2)["prompts"]["rows"] == 2


def test_a_new_schedule_spans_the_forks_steps(plain, tmp_path):
    run = jr.fork(plain, tmp_path / "new", optimizer={"schedule": "linear"}, steps=4)
    assert run.metrics[-1]["learning_rate"] == pytest.approx(1e-2 / 4)


def test_a_new_name_replaces_a_method_that_was_passed_as_an_object(keys, tmp_path):
    jr.train(**keys | {"method": jr.methods.grpo(beta=0.0), "steps": 1, "output": tmp_path / "run"})
    forked = StoredRun.open(tmp_path / "run").keys([("method.name", "dr_grpo")])
    assert build_method(forked["method"])[0] == jr.methods.dr_grpo()


def test_a_fork_never_overwrites_a_run(plain, elaborate, capsys):
    for target in (plain, elaborate):
        assert fork(f"{plain}@2", target) == 1
        assert "holds another run" in capsys.readouterr().err


def test_a_fork_that_fails_or_is_killed_as_it_begins_is_begun_again(plain, tmp_path, monkeypatch, capsys):
    new = tmp_path / "new"

    def fail(*_):
        shutil.copytree(new, tmp_path / "killed")
        raise OSError("no room")

    with monkeypatch.context() as patch:
        patch.setattr(commits, "commit", fail)
        assert fork(f"{plain}@2", new) == 1
    assert not new.exists()
    (tmp_path / "killed").rename(new)
    assert main(["train", str(new / "config.yaml")]) == 1  # which must not train from step 0
    assert "run the fork command again" in capsys.readouterr().err
    assert fork(f"{plain}@2", new) == 0
    assert_identical(new, plain, 3)


def test_a_step_that_cannot_be_trained_again_exactly_is_refused(plain, tmp_path, capsys):
    run = shutil.copytree(plain, tmp_path / "run")
    shutil.rmtree(run / "checkpoints/2")
    lines = tiny.lines(run / "metrics.jsonl")
    lines[1]["grad_norm"] *= 1.001
    (run / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert fork(f"{run}@2", tmp_path / "new") == 1
    assert "The steps that have a checkpoint are: 1, 3." in capsys.readouterr().err


def test_a_lagged_run_that_failed_is_forked_from_its_unfinished_step(keys, tmp_path):
    calls = []

    def fragile(responses):
        calls.append(1)
        if len(calls) == 3:  # Batch 3 is collected during step 2.
            raise ValueError("down")
        return tiny.vowels(responses)

    job = keys | {"reward": fragile, "rollout": keys["rollout"] | {"lag": 1}, "checkpoint": {"export": False}}
    with pytest.raises(jr.RewardError):
        jr.train(**job, output=tmp_path / "run")
    assert saved_steps(tmp_path / "run") == [2]
    with pytest.raises(jr.ConfigError, match=r"does not hold the value of reward\.0\.name"):
        jr.fork(tmp_path / "run", tmp_path / "new")
    jr.fork(tmp_path / "run", tmp_path / "new", reward=fragile)
    jr.train(**job, output=tmp_path / "run")
    assert_identical(tmp_path / "new", tmp_path / "run", 3)


def test_a_run_of_format_1_is_forked_with_its_objects_passed_again(tmp_path, capsys):
    about = json.loads((FIXTURE / "about.json").read_text())
    assert fork(FIXTURE / "lora", tmp_path / "new", "steps=3") == 1
    assert "does not hold the value of model.name, data.train, data.eval" in capsys.readouterr().err

    start = jr.load(FIXTURE / "lora/base", mesh={"fsdp": 1})
    given = {"model": start, "data": about["lora"]["job"]["data"]}
    jr.fork(FIXTURE / "lora", tmp_path / "new", **given, steps=3, checkpoint={"export": True})
    found = tiny.logp(tiny.read(tmp_path / "new/model"), about["prompt"], about["response"])
    np.testing.assert_allclose(found, about["lora"]["next_logp"], atol=1e-3)
    assert checksums(tmp_path / "new/base") == checksums(FIXTURE / "lora/base")
