"""A disk that is really full, and memory that really cannot be had."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import jax.numpy as jnp
import pytest
import tiny

import jaxrl_llm as jr
from jaxrl_llm.runs import model_source
from jaxrl_llm.sampler.generate import Sampler
from jaxrl_llm.training.learner import Learner

pytestmark = pytest.mark.slow

MOUNTED = ["unshare", "--map-root-user", "--mount", "sh", "-c", 'mount -t tmpfs -o size=4m none "$0" && exec "$@"']


def fill_at_each_write(job, disk, whole):
    """This runs in a process of its own, where `disk` is a small file system."""

    def fill(leaving=0):
        (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - leaving))

    def fails(message, leaving=0, step=None, **changes):
        """The disk fills once `step` has ended and the saves before it have, or else at once."""

        def callback(metrics):
            if metrics["step"] == step:
                while list(run.glob("checkpoints/*.partial*")):
                    time.sleep(0.01)
                fill(leaving)

        if step is None:
            fill(leaving)
        with pytest.raises(jr.Error, match=rf"{message}.*No space left on device.*Free some space") as caught:
            jr.train(**job | changes, output=run, callbacks=callback)
        assert not [*run.glob("checkpoints/*.partial*"), *run.glob(".model.*")]
        assert shutil.disk_usage(disk).free >= leaving // 2
        (disk / "filler").unlink()
        return str(caught.value)

    run = disk / "run"
    fails("config.yaml cannot be written")
    fails("jsonl cannot be written", step=1)
    assert fails("checkpoint could not be written", 2**16, step=4).endswith("resume from step 2.")
    jr.train(**job | {"checkpoint": job["checkpoint"] | {"export": False}}, output=run)
    fails("model cannot be written", 2**15)
    jr.train(**job, output=run)
    for name in ("model/model.safetensors", "samples.jsonl"):
        assert (run / name).read_bytes() == (whole / name).read_bytes()
    assert tiny.untimed(tiny.lines(run / "metrics.jsonl")) == tiny.untimed(tiny.lines(whole / "metrics.jsonl"))


def test_a_full_disk_is_named_is_left_no_fuller_and_costs_no_bit(job, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if not shutil.which("unshare") or subprocess.run([*MOUNTED, disk, "true"], capture_output=True).returncode:
        pytest.skip("a private file system cannot be mounted here")
    job |= {"reward": "tiny:vowels", "steps": 5, "checkpoint": {"every": 2, "keep": 1}}
    jr.train(**job, output=tmp_path / "whole")
    command = [*MOUNTED, disk, sys.executable, __file__, json.dumps(job), disk, tmp_path / "whole"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr, result.stderr


def too_much(*_, **__):
    """More than any address space holds."""
    return jnp.zeros(2**58, jnp.uint8).block_until_ready()


@pytest.mark.parametrize(
    ("where", "keys", "advice"),
    [
        ((model_source, "read_weights"), {}, "while weights were loaded.*mesh.fsdp"),
        ((Sampler, "generate"), {}, r"during generation.*rollout.slots \(now 4\)"),
        ((Learner, "step"), {}, r"during the update.*microbatch_tokens \(now 128\)"),
        (
            (Sampler, "generate"),
            {"data": {"train": tiny.ROWS, "eval": tiny.ROWS}},
            r"during evaluation.*eval.batch_size \(now 32\)",
        ),
    ],
)
def test_running_out_of_memory_names_the_phases_setting(job, monkeypatch, where, keys, advice):
    monkeypatch.setattr(*where, too_much)
    job["rollout"] |= {"slots": 4} if "slots" in advice else {}
    with pytest.raises(jr.TrainingError, match=f"A device ran out of memory {advice}"):
        jr.train(**job | keys, microbatch_tokens=128)


def test_so_it_does_outside_a_run(job, model, monkeypatch):
    with pytest.raises(jr.Error, match=r"out of memory while weights were loaded.*lower its rank"):
        jr.load(job["model"], mesh={"fsdp": 1}, lora={"rank": 2**44, "targets": ["k"]})
    monkeypatch.setattr(Sampler, "generate", too_much)
    with pytest.raises(jr.Error, match=r"during generation.* max_new_tokens \(now 8\), or give fewer prompts"):
        jr.generate(model, "a", max_new_tokens=8)
    with pytest.raises(jr.Error, match=r"during evaluation.*eval.batch_size \(now 3\)"):
        jr.evaluate(**job | {"data": {"eval": tiny.ROWS}, "eval": {"batch_size": 3}})


if __name__ == "__main__":
    fill_at_each_write(json.loads(sys.argv[1]), *map(Path, sys.argv[2:]))
