"""`rollout.devices` on processes of its own: real processes on loopback, against one process with two devices."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import tiny
import yaml

import jaxrl_llm as jr
from jaxrl_llm.config.device_config import split_devices
from jaxrl_llm.config.schema import parse
from jaxrl_llm.runs.folder import saved_steps

pytestmark = pytest.mark.slow

TRAIN = [sys.executable, "-m", "jaxrl_llm", "train", "job.yaml"]
PATIENCE = 240
PARTS = """
import json, os, signal, jax, tiny
from pathlib import Path

def fault(place):
    '''Do what FAULT asks, if it names this place.'''
    where, _, how = os.environ.get("FAULT", "").partition("=")
    if where == place and how == "raise":
        raise KeyError("only here")
    if where == place:
        os.kill(os.getpid(), getattr(signal, how))

def reward(responses, trainer_state):
    with open(f"scored{jax.process_index()}of{jax.process_count()}", "a") as log:
        print(len(responses), file=log)
    if jax.process_index() > 0:
        fault(f"reward{trainer_state.global_step + 1}")
    return tiny.vowels(responses)

def callback(metrics):
    '''Note the addresses on which this process listens.'''
    ours = {os.path.realpath(path).rpartition("[")[2].rstrip("]") for path in Path("/proc/self/fd").iterdir()}
    rows = [line.split() for path in Path("/proc/net").glob("tcp*") for line in path.read_text().splitlines()]
    Path("listening").write_text(json.dumps([row[1] for row in rows if row[3] == "0A" and row[9] in ours]))
    fault(f"callback{metrics['step']}")
"""


@pytest.fixture
def job(job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("parts.py").write_text(PARTS)
    Path("rows.json").write_text(json.dumps(tiny.ROWS))
    job |= {"data": {"train": "rows.json", "eval": "rows.json"}, "reward": "parts.py:reward", "batch_size": 3}
    job |= {"rollout": job["rollout"] | {"lag": 1, "devices": 1}, "eval": {"limit": 1}, "checkpoint": {"every": 1}}
    return job | {"callbacks": "parts.py:callback", "output": "run"}


def launch(job, fault="", processes=2, devices=1):
    """Return each process's exit status and output. No launcher ends them, and no heartbeat is missed in time."""
    Path("job.yaml").write_text(yaml.safe_dump(job))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        shared = f"coordinator: '127.0.0.1:{probe.getsockname()[1]}', processes: {processes}, timeout: {2 * PATIENCE}"
    environment = os.environ | {"FAULT": fault, "JAX_NUM_CPU_DEVICES": str(devices)}
    logs = [Path(f"log{number}") for number in range(processes)]
    running = []
    try:
        for number, log in enumerate(logs):
            with log.open("w") as file:
                command = [*TRAIN, f"distributed={{{shared}, process: {number}}}"]
                running.append(subprocess.Popen(command, env=environment, stdout=file, stderr=file))
        statuses = [process.wait(PATIENCE) for process in running]
    finally:
        for process in running:
            process.kill()
    return statuses, [log.read_text() for log in logs]


def assert_same_as_one_process(job):
    alone = jr.train(**job | {"output": "alone"})
    assert all(line["grad_norm"] > 0 for line in alone.metrics[1:])
    assert tiny.untimed(tiny.lines(Path("run/metrics.jsonl"))) == tiny.untimed(tiny.lines(Path("alone/metrics.jsonl")))
    for name in ("samples.jsonl", "model/model.safetensors"):
        assert Path("run", name).read_bytes() == Path("alone", name).read_bytes()
    ours, theirs = (jr.load(name, mesh={"fsdp": 1}).params for name in ("run", "alone"))
    np.testing.assert_array_equal(tiny.flat(ours), tiny.flat(theirs))


def test_a_sampler_and_a_trainer_give_one_processs_bits_through_an_error_and_the_death_of_either(job):
    job |= {"steps": 7, "method": {"name": "grpo", "beta": 0.04}}

    statuses, logs = launch(job, "reward3=raise")  # Batch 3 is collected during step 2, which is then saved.
    assert statuses == [1, 1], logs
    assert all("On the sampling hosts: Reward reward raised KeyError" in log for log in logs), logs
    assert all("Traceback" not in log for log in logs), logs
    assert saved_steps(Path("run"))[-1] == 2
    assert Path("scored0of2").read_text().split() == ["1"]  # The trainer scored only the held-out row.
    assert Path("scored1of2").read_text().split() == ["12"] * 3
    assert {address.split(":")[0][-8:] for address in json.loads(Path("listening").read_text())} == {"0100007F"}

    statuses, logs = launch(job, "reward5=SIGKILL")
    assert statuses == [1, -signal.SIGKILL], logs
    assert "error: Process 0 has lost contact with another process" in logs[0]

    statuses, logs = launch(job, "callback6=SIGKILL")
    assert statuses[0] == -signal.SIGKILL, logs
    assert statuses[1] != 0

    statuses, logs = launch(job)
    assert statuses == [0, 0], logs
    assert_same_as_one_process(job)


def test_a_signal_to_the_sampler_saves_a_lora_run_whose_curriculum_then_resumes(job):
    job |= {"steps": 3, "checkpoint": {"every": 10}, "model": {"name": job["model"], "lora": {"rank": 2}}}
    job["method"] = {"name": "grpo", "beta": 0.0, "prompts": "Retrying"}

    statuses, logs = launch(job, "reward2=SIGTERM")
    assert statuses == [128 + signal.SIGTERM] * 2, logs
    assert saved_steps(Path("run")) == [1]

    statuses, logs = launch(job)
    assert statuses == [0, 0], logs
    assert_same_as_one_process(job)


def test_a_process_cannot_be_on_both_sides_and_a_loaded_model_cannot_be_split(job, model, monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(jax, "local_device_count", lambda: 4)
    with pytest.raises(jr.ConfigError, match=r"rollout\.devices is 1.*Set it to a multiple of 4"):
        split_devices(parse(job))
    with pytest.raises(jr.ConfigError, match="Save the model, and name its folder"):
        split_devices(parse(job | {"model": model, "rollout": {"lag": 1, "devices": 4}}))
