"""The launchers, with stand-ins for gcloud, srun and the command that they start."""

import contextlib
import fcntl
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
import yaml

from jaxrl_llm.config.schema import parse
from jaxrl_llm.config.yaml_text import read_config

TOOLS = Path(__file__).parents[2] / "tools"
TYPED = ["my job.yaml", 'data.system=It\'s $HOME; `say` "hi"\tnow', "rollout.stop=[*]"]
SSH = 'command="${@: -1}"; bash -c "${command#--command=}"'
TRAIN = r"""printf '%s\n' "$@"; echo started >> ~/starts; while [ -e ~/busy ]; do sleep 0.02; done; exit 7"""


@pytest.fixture
def launch(tmp_path):
    path = f"{tmp_path}:{os.environ['PATH']}"
    (tmp_path / ".bash_profile").write_text(f'PATH="{path}"')

    def run(script, *arguments, stand_ins, **variables):
        for name, body in stand_ins.items():
            (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
            (tmp_path / name).chmod(0o755)
        environment = {"PATH": path, "HOME": str(tmp_path)} | variables
        options = {"capture_output": True, "text": True, "timeout": 60, "start_new_session": True}
        return subprocess.run([TOOLS / script, *arguments], env=environment, **options)

    yield run
    (tmp_path / "busy").unlink(missing_ok=True)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def finished_log(home):
    def is_free():
        with (home / ".jaxrl-llm/lock").open() as lock, contextlib.suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        return False

    wait_until(is_free)
    return (home / ".jaxrl-llm/train.log").read_text().splitlines()


def test_a_tpu_job_gets_its_arguments_as_typed_and_a_retried_ssh_starts_no_second(launch, tmp_path):
    retried = f"{SSH}; flock ~/.jaxrl-llm/lock true; {SSH}"  # the second time, the job has already ended
    done = launch("launch_tpu.sh", "pod", "zone", *TYPED, stand_ins={"gcloud": retried, "jaxrl-llm": TRAIN})
    assert done.returncode == 0, done.stderr
    _, *printed, last = finished_log(tmp_path)
    assert printed == ["train", *TYPED, "distributed=true"]
    assert last.endswith("with status 7.")
    assert (tmp_path / "starts").read_text() == "started\n"


def test_a_tpu_job_outlives_its_ssh_and_keeps_out_another_until_it_is_stopped(launch, tmp_path):
    (tmp_path / "busy").touch()
    dropped = {"gcloud": f"{SSH}; kill -KILL 0", "jaxrl-llm": TRAIN}  # all that is left in the launcher's own group
    assert launch("launch_tpu.sh", "pod", "zone", "job", stand_ins=dropped).returncode == -signal.SIGKILL
    pid = tmp_path / ".jaxrl-llm/pid"
    wait_until(lambda: (tmp_path / "starts").exists() and pid.exists() and pid.read_text())

    second = launch("launch_tpu.sh", "pod", "zone", "job", stand_ins={"gcloud": SSH})
    assert (second.returncode, "a job is already running" in second.stderr) == (1, True)
    os.kill(int(pid.read_text()), signal.SIGTERM)
    assert finished_log(tmp_path)[-1].endswith(f"with status {128 + signal.SIGTERM}.")

    (tmp_path / "busy").unlink()
    assert launch("launch_tpu.sh", "pod", "zone", "job", stand_ins={}).returncode == 0
    finished_log(tmp_path)
    assert (tmp_path / "starts").read_text() == "started\n" * 2


def test_slurm_gives_each_process_its_share_of_the_node(launch):
    stand_ins = {"srun": 'while [[ $1 == --* ]]; do echo "$1"; shift; done; exec "$@"', "jaxrl-llm": TRAIN}
    done = launch("launch_slurm.sh", *TYPED, stand_ins=stand_ins, SLURM_CPUS_ON_NODE="100", SLURM_NTASKS_PER_NODE="8")
    assert done.stdout.splitlines() == ["--kill-on-bad-exit", "--cpus-per-task=12", "train", *TYPED, "distributed=true"]
    assert {"#SBATCH --exclusive", "#SBATCH --mem=0"} <= set((TOOLS / "launch_slurm.sh").read_text().splitlines())


def test_the_kubernetes_job_counts_failures_by_host_and_no_preemption():
    _, job = yaml.safe_load_all((TOOLS / "kubernetes.yaml").read_text())
    spec, (container,) = job["spec"], job["spec"]["template"]["spec"]["containers"]
    assert "backoffLimit" not in spec  # which would count every host's pod
    assert (spec["backoffLimitPerIndex"] > 0, spec["maxFailedIndexes"]) == (True, 0)
    disrupted, stopped = spec["podFailurePolicy"]["rules"]
    assert (disrupted["action"], disrupted["onPodConditions"]) == ("Ignore", [{"type": "DisruptionTarget"}])
    assert (stopped["action"], stopped["onExitCodes"]["values"]) == ("Ignore", [128 + signal.SIGTERM])

    name, *overrides = (argument.replace("$(INDEX)", "1") for argument in container["args"])
    distributed = parse(read_config(name, overrides)).distributed
    assert distributed.processes == spec["completions"] == spec["parallelism"]
    assert distributed.start_timeout > 360  # the longest that Kubernetes waits before it replaces a pod
