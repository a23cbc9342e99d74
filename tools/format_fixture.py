"""Make tests/fixtures/format-N: two tiny run folders, which every later version must load and resume.

Run it once for each format, before its release. To remake a released one would hide the very break that it is for.
"""

import getpass
import json
import os
import shutil
import socket
import sys
import tempfile
from pathlib import Path

import jaxrl_llm as jr
from jaxrl_llm.runs.folder import CHECKSUMS_FILE, FORMAT
from jaxrl_llm.storage.checksums import checksums

TESTS = Path(__file__).resolve().parents[1] / "tests"
sys.path.insert(0, str(TESTS))
import tiny  # noqa: E402

PROMPT, RESPONSE = [1, 3, 23, 5, 29, 4], [5, 9, 40, 13, 2]
SHARED = {
    "data": {"train": tiny.ROWS, "eval": tiny.ROWS[:2]},
    "reward": "tiny:vowels",
    "rollout": {"group_size": 4, "max_new_tokens": 8},
    "mesh": {"fsdp": 1},
    "steps": 2,
    "checkpoint": {"every": None, "export": False},
    "log": {"quiet": True},
}
JOBS = {
    # Every weight's name and layout. Moments for them all would triple its size.
    "full": SHARED | {"method": {"name": "grpo", "beta": 0.0}, "optimizer": {"name": "sgd", "learning_rate": 0.1}},
    # An adapter and its base, moments, a critic, a reference that was reset, and a batch that was sampled ahead.
    "lora": SHARED
    | {
        "model": {"lora": {"rank": 2, "targets": ["q", "down"]}},
        "method": {"name": "ppo", "beta": 0.1, "resets": {"every": 2, "optimizer": False}},
        "optimizer": {"name": "adamw", "learning_rate": 1e-2},
        "rollout": SHARED["rollout"] | {"lag": 1},
    },
}


def logp(run: jr.Run) -> list[float]:
    """By the tests' own forward pass."""
    run.save("export", overwrite=True)
    return tiny.logp(tiny.read(Path("export")), PROMPT, RESPONSE).tolist()


def scrub(run: Path) -> None:
    """Orbax notes where it wrote. The adapter's folder does too, and its format is PEFT's, not ours."""
    shutil.rmtree(run / "adapter", ignore_errors=True)
    (run / ".lock").unlink()
    for note in run.rglob("commit_success.txt"):
        note.write_text("Checkpoint commit was successful")
    for seal in run.glob(f"checkpoints/*/{CHECKSUMS_FILE}"):
        seal.write_text(json.dumps(checksums(seal.parent, list(json.loads(seal.read_text())))))
    for path in filter(Path.is_file, run.rglob("*")):
        for private in (os.getcwd(), str(TESTS.parent), socket.gethostname(), f"/{getpass.getuser()}"):
            if len(private) > 4 and private.encode() in path.read_bytes():  # a shorter one occurs by chance
                sys.exit(f"{path} holds {private!r}.")


def main() -> None:
    target, about = TESTS / "fixtures" / f"format-{FORMAT}", {"prompt": PROMPT, "response": RESPONSE}
    start = jr.load(tiny.write_model(Path("start")), mesh={"fsdp": 1})  # in memory, so that the run keeps it as base/
    for name, job in JOBS.items():
        keys = job | {"model": job.get("model", {}) | {"name": start}, "output": name}
        about[name] = {"job": job, "logp": logp(jr.train(**keys))}
        shutil.copytree(name, kept := Path("fixture", name))
        scrub(kept)
        if job["rollout"].get("lag"):  # the next batch is in the checkpoint, so no draw decides the next weights
            about[name]["next_logp"] = logp(jr.train(**keys | {"steps": 3}))
    Path("fixture/about.json").write_text(json.dumps(about) + "\n")
    shutil.rmtree(target, ignore_errors=True)
    shutil.copytree("fixture", target)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        main()
