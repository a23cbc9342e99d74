"""Time a GRPO step beside TRL's, each in its own process, and print the table of docs/performance.md. Linux only."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from step_trl import VARIANTS

# TRL is given these. We are not: `jr.train` looks after its own heap.
TUNED_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**36)}


def measure(script: str, *arguments: Any, environment: dict[str, str]) -> dict[str, Any]:
    launched = time.time()
    command = [sys.executable, str(Path(__file__).with_name(script)), *map(str, arguments)]
    output = subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    result = json.loads(output.splitlines()[-1])
    print(script, *arguments[2:], json.dumps(result), file=sys.stderr, flush=True)
    return result | {"first_step": result["steps"][0]["end"] - launched}


def row(name: str, result: dict[str, Any], warm: list[int], ours: float) -> str:
    step, generate, update, length = (
        statistics.median(result["steps"][i][key] for i in warm) for key in ("step", "generate", "update", "length")
    )
    seconds = " | ".join(f"{value:.1f} s" for value in (step, generate, update))
    rest = f"{length:.1f} | {result['first_step']:.0f} s | {result['peak_gib']:.2f} GiB"
    return f"| {name} | {seconds} | {step / ours:.2f}x | {rest} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="GSM8K's train.jsonl")
    parser.add_argument("--steps", type=int, default=7)
    parser.add_argument("--trl", nargs="+", choices=VARIANTS, default=["micro4"], help="TRL's settings to time")
    options = parser.parse_args()

    ours = measure("step_ours.py", options.data, options.steps, environment={})
    if any(step["zero_spread"] for step in ours["steps"]):
        sys.exit("A group's rewards were all equal, so work was skipped and the timing is void.")
    warm = [i for i, step in enumerate(ours["steps"]) if not step["compilations"]]
    if not warm:
        sys.exit("Every step met a new length bucket. Raise --steps.")
    peers = {
        v: measure("step_trl.py", options.data, options.steps, v, environment=TUNED_ALLOCATOR) for v in options.trl
    }

    pace = statistics.median(ours["steps"][i]["step"] for i in warm)
    print("| | Step | Generate | Update | Step / ours | Response tokens | Launch to end of step 1 | Peak RSS |")
    print("|---" * 8 + "|")
    for name, result in {"jaxrl-llm": ours, **{f"TRL, {variant}": peer for variant, peer in peers.items()}}.items():
        print(row(name, result, warm, pace))
    print(f"\nMedians of steps {[i + 1 for i in warm]}, in which we compiled nothing.")
    for name, result in {"jaxrl-llm": ours, **peers}.items():
        print(f"{name}: steps took {[round(step['step'], 1) for step in result['steps']]} s")
    print(f"Our compilations by step: {[step['compilations'] for step in ours['steps']]}")


if __name__ == "__main__":
    main()
