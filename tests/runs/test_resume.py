import functools
import json
import operator
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import optax
import pytest
import tiny
import yaml

import jaxrl_llm as jr
from jaxrl_llm.cli.main import main
from jaxrl_llm.config.judge_config import describe_judge
from jaxrl_llm.config.method_config import build_method
from jaxrl_llm.config.resume import check_resume
from jaxrl_llm.config.reward_config import describe_reward
from jaxrl_llm.runs.folder import saved_steps

pytestmark = pytest.mark.slow


@pytest.mark.quick
def test_six_steps_equal_three_and_three_bit_for_bit(job, tmp_path):
    """Step 3 ends an epoch, the reference is loaded again, and the schedule keeps the horizon it began with."""
    schedule = {"name": "linear_schedule", "init_value": 1e-2, "end_value": 4e-3}
    job |= {"method": "grpo", "optimizer": {"learning_rate": schedule}, "steps": 3, "output": tmp_path}
    jr.train(**job)
    resumed = jr.train(**job | {"steps": 6})
    whole = jr.train(
        **job | {"steps": 6, "output": None, "optimizer": {"learning_rate": schedule | {"transition_steps": 3}}}
    )
    np.testing.assert_array_equal(tiny.flat(resumed.params), tiny.flat(whole.params))
    assert tiny.untimed(resumed.metrics) == tiny.untimed(whole.metrics)
    assert [m["learning_rate"] for m in resumed.metrics] == pytest.approx([1e-2, 8e-3, 6e-3, 4e-3, 4e-3, 4e-3])
    assert jr.train(**job | {"steps": 6}).metrics == resumed.metrics  # a finished run does no more


KILLER = """
import os, signal, threading, time
from pathlib import Path

def mid_save():
    while not list(Path("run/checkpoints").glob("4.*")):
        time.sleep(0.0005)
    os.kill(os.getpid(), signal.SIGKILL)

def callback(metrics):
    how = os.environ.get("HOW")
    if how == "mid-save" and metrics["step"] == 4:
        threading.Thread(target=mid_save).start()
    elif how == "SIGKILL" and metrics["step"] == 6 or how == "SIGTERM" and metrics["step"] == 3:
        os.kill(os.getpid(), getattr(signal, how))
"""


@pytest.mark.parametrize(
    ("how", "status", "steps"),
    [("SIGTERM", 128 + signal.SIGTERM, [3]), ("SIGKILL", -signal.SIGKILL, [2, 4]), ("mid-save", -signal.SIGKILL, [2])],
)
def test_the_same_command_resumes_a_killed_process_bit_for_bit(job, tmp_path, monkeypatch, how, status, steps):
    monkeypatch.chdir(tmp_path)
    Path("killer.py").write_text(KILLER)
    Path("rows.json").write_text(json.dumps(tiny.ROWS))
    job |= {"data": {"train": "rows.json", "eval": "rows.json"}, "reward": f"{tiny.__file__}:vowels", "steps": 7}
    job |= {"checkpoint": {"every": 2, "keep": 1}, "callbacks": "killer.py:callback", "output": "run"}
    Path("job.yaml").write_text(yaml.safe_dump(job))
    with monkeypatch.context() as patch:
        patch.setenv("HOW", how)
        killed = subprocess.run([sys.executable, "-m", "jaxrl_llm", "train", "job.yaml"], timeout=300)
    assert killed.returncode == status
    assert saved_steps(Path("run"))[-1] in steps
    assert not Path("run/model").exists()
    with Path("run/metrics.jsonl").open("a") as log:
        log.write('{"step": 7, "lo')

    assert main(["train", "job.yaml"]) == main(["train", "job.yaml", "output=whole"]) == 0
    assert Path("run/model/model.safetensors").read_bytes() == Path("whole/model/model.safetensors").read_bytes()
    assert tiny.untimed(tiny.lines(Path("run/metrics.jsonl"))) == tiny.untimed(tiny.lines(Path("whole/metrics.jsonl")))
    assert Path("run/samples.jsonl").read_text() == Path("whole/samples.jsonl").read_text()
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["7"]


def test_a_checkpoint_from_four_devices_goes_on_on_one(job, tmp_path):
    job |= {"optimizer": {"name": "sgd", "learning_rate": 0.1, "momentum": 0.9}}
    jr.train(**job | {"mesh": {"fsdp": 4}, "steps": 1, "output": tmp_path})
    resumed = jr.train(**job | {"output": tmp_path, "microbatch_tokens": 128})
    assert len(resumed.params["embed"].sharding.device_set) == 1
    tiny.assert_close(resumed.params, jr.train(**job).params)


@pytest.fixture
def used(job, tmp_path):
    job |= {"output": tmp_path / "run", "method": "grpo", "model": shutil.copytree(job["model"], tmp_path / "start")}
    jr.train(**job)
    return job["output"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_another_config_is_refused_with_the_keys_that_differ_and_nothing_is_touched(job, used, no_weights):
    before = contents(used)
    with pytest.raises(jr.ConfigError, match=r"method\.beta: was 0\.04, now 0\.1\n  seed: was 0, now 1\n"):
        jr.train(**job | {"seed": 1, "method": {"name": "grpo", "beta": 0.1}, "steps": 9})
    with pytest.raises(jr.ConfigError, match=r"data\.train: its rows"):
        jr.train(**job | {"data": [tiny.ROWS[0] | {"answer": "new"}, *tiny.ROWS[1:]]})
    with pytest.raises(jr.ConfigError, match="has reached step 2"):
        jr.train(**job | {"steps": 1})
    assert contents(used) == before


def test_a_reference_that_has_changed_is_refused(job, used):
    tiny.write_model(job["model"], seed=5)
    with pytest.raises(jr.ConfigError, match="have changed since"):
        jr.train(**job | {"steps": 3})


def test_a_run_opens_without_the_model_that_it_started_from(job, used):
    shutil.rmtree(job["model"])
    np.testing.assert_array_equal(tiny.flat(jr.load(used).params), tiny.flat(jr.load(used / "model").params))


def test_a_newer_format_is_refused(job, used):
    config = used / "config.yaml"
    config.write_text(config.read_text().replace("format: 2", "format: 99"))
    with pytest.raises(jr.ConfigError, match="has format 99"):
        jr.train(**job)


def test_a_folder_of_other_files_or_of_a_live_run_is_refused(job, tmp_path):
    (tmp_path / "config.yaml").write_text("mine: true")
    with pytest.raises(jr.ConfigError, match=r"holds a config\.yaml that is not a run's"):
        jr.train(**job, output=tmp_path)
    job |= {"output": tmp_path / "run"}
    with pytest.raises(jr.ConfigError, match="Another run is using"):
        jr.train(**job, callbacks=lambda metrics: jr.train(**job))


def test_another_process_holds_a_folder_until_it_is_killed(job, tmp_path):
    code = "from jaxrl_llm.runs import folder\nwith folder.claim(folder.Path.cwd()): input('held\\n')"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, **pipes) as holder:
        assert holder.stdout.readline() == b"held\n"
        (tmp_path / "checkpoints/2.partial").mkdir(parents=True)
        (tmp_path / "config.yaml").write_text("record: {format: 1}")
        before = sorted(tmp_path.rglob("*")), contents(tmp_path)
        with pytest.raises(jr.ConfigError, match="Another run is using"):
            jr.train(**job, output=tmp_path)
        assert (sorted(tmp_path.rglob("*")), contents(tmp_path)) == before
        holder.kill()
    assert jr.train(**job, output=tmp_path).step == 2


def test_a_run_that_failed_before_any_result_can_be_corrected_in_place(job, tmp_path):
    data = {"train": tiny.ROWS, "eval": tiny.ROWS[:2]}
    with pytest.raises(jr.RewardError):
        jr.train(**job | {"data": data, "reward": lambda: [0, 1]}, output=tmp_path)  # passes evaluation only
    assert jr.train(**job, output=tmp_path).step == 2


@pytest.mark.parametrize(("best", "step"), [("reward", 2), ("-reward", 3)])
def test_the_best_step_is_kept_beside_the_newest(job, tmp_path, best, step):
    def reward(trainer_state):
        return [[5, 9, 1, 4, 3, 2][trainer_state.global_step] + tie / 100 for tie in range(8)]

    weights = {}
    job |= {"reward": reward, "checkpoint": {"every": 1, "keep": 2, "best": best}, "output": tmp_path}
    job |= {"callbacks": lambda metrics, run: weights.update({run.step: tiny.flat(run.params)})}
    jr.train(**job | {"steps": 4})
    jr.train(**job | {"steps": 6})
    assert saved_steps(tmp_path) == [step, 5, 6]
    for checkpoint, expected in (("best", step), (5, 5)):  # each saved while the next update reused its memory
        np.testing.assert_array_equal(tiny.flat(jr.load(tmp_path, checkpoint=checkpoint).params), weights[expected])


def test_a_finished_run_without_its_checkpoints_is_not_started_over(job, used):
    shutil.rmtree(used / "checkpoints")
    before = contents(used)
    with pytest.raises(jr.ConfigError, match="no checkpoint"):
        jr.train(**job)
    assert contents(used) == before


@pytest.mark.parametrize("make", [optax.adamw, lambda rate: {"learning_rate": optax.cosine_decay_schedule(rate, 9)}])
def test_an_optimizer_or_schedule_object_with_other_settings_is_refused(job, tmp_path, make):
    jr.train(**job | {"optimizer": make(1e-2)}, output=tmp_path)
    with pytest.raises(jr.ConfigError, match=r"optimizer\.\w+: was"):
        jr.train(**job | {"optimizer": make(2e-2)}, output=tmp_path)


def test_a_setting_that_is_newer_than_the_run_counts_as_its_default(job, used):
    config = yaml.safe_load((used / "config.yaml").read_text())
    del config["moe"], config["tools"], config["method"]["beta"], config["model"]["lora"], config["episode"]
    del config["data"]["shuffle"], config["rollout"]["correction"], config["microbatch_tokens"]
    (used / "config.yaml").write_text(yaml.safe_dump(config))
    assert jr.train(**job | {"steps": 3}).step == 3


def described(key, value):
    if key == "reward":
        return {key: [describe_reward(value)]}
    return {key: describe_judge(value) if key == "judge" else build_method(value)[1]}


@pytest.mark.parametrize(
    ("key", "value", "path", "other"),
    [
        ("method", "dapo", ["clip_high"], 0.5),
        ("method", {"name": "grpo", "prompts": "Retrying"}, ["prompts", -1], 7),
        ("method", jr.methods.ppo(), ["sparsity"], 0.5),
        ("method", jr.methods.ppo(), ["critic", "warmup"], 3),
        ("method", jr.methods.ppo(), ["surrogate", "high"], 0.5),
        ("judge", "policy", ["template_args"], {"a": 1}),
        ("judge", "some/model", ["chat"], False),
        ("judge", {"url": "http://127.0.0.1:9/v1", "model": "m"}, ["label_tokens"], 99),
        ("reward", "exact_match", [0, "weight"], 2.0),
        ("reward", {"name": "exact_match", "gate": {"name": "a"}}, [0, "gate", "above"], 0.5),
    ],
)
def test_so_it_does_in_every_section_and_another_value_is_refused(key, value, path, other, tmp_path):
    old, new = (described(key, value) | {"record": {"data": ""}, "steps": 1} for _ in range(2))
    older, newer = (functools.reduce(operator.getitem, path[:-1], config[key]) for config in (old, new))
    name = list(older)[-1] if path[-1] == -1 else path[-1]
    del older[name]
    check_resume(tmp_path, old, new)
    newer[name] = other
    with pytest.raises(jr.ConfigError, match=f"{name}.*: was"):
        check_resume(tmp_path, old, new)


def test_a_rewards_own_judge_may_be_given_more_time(tmp_path):
    def config(**judge):
        return {"reward": [{"name": "rating", "judge": judge}], "record": {"data": ""}, "steps": 1}

    check_resume(tmp_path, config(timeout=1, model="a"), config(timeout=2, model="a"))
    with pytest.raises(jr.ConfigError, match=r"reward.0.judge.model: was"):
        check_resume(tmp_path, config(timeout=1, model="a"), config(timeout=1, model="b"))
