"""Time SFT and DPO beside TRL's, each in its own process, and print the table of docs/explanation/performance.md.

It runs only on Linux.
"""

import argparse
import statistics
import sys

from offline_trl import BEST, VARIANTS
from step import TUNED_ALLOCATOR, measure, unlocked_mkl

COLD = {"JAX_ENABLE_COMPILATION_CACHE": "false"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="the folder that holds gsm8k, instructions and pandalm")
    parser.add_argument("--tasks", nargs="+", choices=BEST, default=list(BEST))
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--trl", nargs="+", choices=VARIANTS, help="TRL's settings to time; default: each task's best")
    parser.add_argument("--trl-python", default=sys.executable, help="of another environment that has TRL")
    options = parser.parse_args()

    times = "Our step | TRL's | Ratio | Ours from launch | TRL's | Ratio"
    print(f"| Task | TRL's settings | {times} | Peak RSS of each | Loss gap |")
    print("|---" * 10 + "|")
    for task in options.tasks:
        ours = measure("offline_ours.py", options.data, task, options.steps, environment=COLD)
        if ours["steps"][-1]["compilations"] != ours["steps"][0]["compilations"]:
            raise SystemExit(f"A step of {task} after the first compiled a program, so the timing is void.")
        for variant in options.trl or [BEST[task]]:
            with unlocked_mkl() as preload:
                arguments = (options.data, task, options.steps, variant)
                tuned = TUNED_ALLOCATOR | preload
                peer = measure("offline_trl.py", *arguments, environment=tuned, python=options.trl_python)
            means = [statistics.mean(step["step"] for step in side["steps"][1:]) for side in (ours, peer)]
            totals = [side["steps"][-1]["end"] - side["launched"] for side in (ours, peer)]
            gap = max(abs(a["loss"] - b["loss"]) for a, b in zip(ours["steps"], peer["steps"], strict=True))
            cells = [task, f"`{variant}`"]
            for own, theirs in (means, totals):
                cells += [f"{own:.1f} s", f"{theirs:.1f} s", f"{theirs / own:.2f}x"]
            cells += [f"{ours['peak_gib']:.1f} and {peer['peak_gib']:.1f} GiB", f"{gap:.0e}"]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
