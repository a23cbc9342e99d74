"""Run the quick start as a user would, and print its table: quickstart.py [SEED...] [--methods NAME...]."""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# Two minibatches, so that the clips act. Once the task is learned no group has a signal, and refilling only costs time.
_REFILLED = ["minibatches=2", "method.refill.rounds=3"]
OVERRIDES = {"dapo": _REFILLED, "cispo": _REFILLED, "gspo": ["minibatches=2"], "ppo": ["passes=1"]}


def main(seeds: list[str], methods: list[str]) -> None:
    print("| Method | Seed | Before | After | Wall clock |\n|---|---|---|---|---|", flush=True)
    for method, seed in itertools.product(methods, seeds):
        with tempfile.TemporaryDirectory() as folder:
            start, keys = time.time(), [f"seed={seed}", f"output={folder}", f"method.name={method}"]
            command = [sys.executable, "-m", "jaxrl_llm", "train", "quickstart", *keys, *OVERRIDES.get(method, [])]
            subprocess.run(command, stdout=sys.stderr, check=True)
            seconds = time.time() - start
            lines = Path(folder, "metrics.jsonl").read_text().splitlines()
        before, after = (json.loads(lines[place])["eval/reward"] for place in (0, -1))
        print(f"| {method} | {seed} | {before:.1%} | {after:.1%} | {seconds:.0f} s |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", default=list("01234"))
    parser.add_argument("--methods", nargs="+", default=["grpo"])
    main(**vars(parser.parse_args()))
