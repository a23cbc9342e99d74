"""Time and memory from launch to step 1 of SFT on many conversations, beside TRL: loading.py GSM8K.jsonl [ROWS].

Each launch is a process of its own, with empty data caches. TRL's time ends when its trainer has prepared the data.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import workload

FEW = 1000
MAX_TOKENS = 1024


class Launch(NamedTuple):
    """What one process took."""

    seconds: float
    megabytes: float  # The peak RSS of the main process.


def write_conversations(gsm8k: str, path: Path, count: int) -> None:
    """Write GSM8K's problems over and over, each with a number that makes it new."""
    problems = [json.loads(line) for line in Path(gsm8k).read_text().splitlines()]
    with path.open("w") as file:
        for number in range(count):
            problem = problems[number % len(problems)]
            question = {"role": "user", "content": f"{number}. {problem['question']}"}
            answer = {"role": "assistant", "content": f"{number}. {problem['answer']}"}
            print(json.dumps({"messages": [question, answer]}), file=file)


def ours(path: str) -> None:
    """Train for one step."""
    import jaxrl_llm as jr

    data = {"train": path, "max_tokens": MAX_TOKENS}
    jr.train(model=workload.MODEL, method="sft", data=data, steps=1, log={"quiet": True})


def trl(path: str) -> None:
    """Prepare the data on all the cores, and take no step."""
    import datasets
    import trl

    rows = datasets.load_dataset("json", data_files=path, split="train")
    cores = len(os.sched_getaffinity(0))
    settings = trl.SFTConfig(f"{path}.out", max_length=MAX_TOKENS, dataset_num_proc=cores, use_cpu=True, bf16=False)
    trl.SFTTrainer(workload.MODEL, settings, train_dataset=rows)


def launch(side: str, path: Path) -> Launch:
    """Run one side in a new process, whose data caches are beside `path`."""
    caches = {"HF_DATASETS_CACHE": str(path.parent / "datasets"), "XDG_CACHE_HOME": str(path.parent / "cache")}
    caches["HF_HOME"] = os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface"))
    if side == "ours":  # Torch is installed for TRL only, and transformers would load it.
        without_torch = str(Path(__file__).parents[1] / "tests/without_torch")
        caches["PYTHONPATH"] = os.pathsep.join(filter(None, [without_torch, os.environ.get("PYTHONPATH")]))
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, __file__, f"--{side}", str(path)], env=os.environ | caches)
    return Launch(time.perf_counter() - start, float(output.split()[-1]))


def main(gsm8k: str, count: int) -> None:
    """Print a table of the launches."""
    print("| Launch | Rows | Time | Peak RSS |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for rows in (FEW, count):
            write_conversations(gsm8k, Path(scratch) / f"{rows}.jsonl", rows)
        launches = [("ours", "First", FEW), ("ours", "Second", FEW), ("ours", "First", count)]
        launches += [("ours", "Second", count), ("trl", "TRL, without a step", count)]
        for side, name, rows in launches:
            seconds, megabytes = launch(side, Path(scratch) / f"{rows}.jsonl")
            print(f"| {name} | {rows:,} | {seconds:.1f} s | {megabytes:,.0f} MB |", flush=True)


if __name__ == "__main__":
    if side := {"--ours": ours, "--trl": trl}.get(sys.argv[1]):
        side(sys.argv[2])
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000)
    else:
        main(sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 1_000_000)
