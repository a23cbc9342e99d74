"""Time a GRPO step beside TRL, Tunix and the floor, each in its own process, for docs/explanation/performance.md.

It runs only on Linux.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import step_trl
import step_tunix
from huggingface_hub.constants import HF_HOME
from workload import GROUP, Workload, model_folder

Result = dict[str, Any]
Steps = list[dict[str, Any]]

WORKLOADS = {"fixed": {"steps": 8}, "uneven": {"steps": 3, "prompts": 4, "new_tokens": 256}}
# TRL at its best as installed, and at its best with patches.
BEST_TRL = {
    "fixed": ["micro4", "micro4+mkl+onednn+response_logits"],
    "uneven": ["micro2+static_cache", "micro2+static_cache+mkl+onednn+response_logits"],
}
# The peers are given these. We are not: `jr.train` looks after its own heap.
TUNED_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**36)}
TUNED_JAX = TUNED_ALLOCATOR | {"MALLOC_ARENA_MAX": "1", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}


def measure(script: str, *arguments: Any, environment: dict[str, str], python: str = sys.executable) -> Result:
    launched, environment = time.time(), os.environ | {"JAX_PLATFORMS": "cpu"} | environment
    command = [python, str(Path(__file__).with_name(script)), *map(str, arguments)]
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    result = json.loads(output.splitlines()[-1]) | {"launched": launched}
    print(script, *arguments, json.dumps(result), file=sys.stderr, flush=True)
    return result


def time_ours(work: Workload, cache: str, *overrides: str) -> Result:
    """Its `timed` holds the steps that are compared."""
    environment = {"XDG_CACHE_HOME": cache, "HF_HOME": HF_HOME}  # our own compilation cache moves, and the model stays
    result = measure("step_ours.py", work, *overrides, environment=environment)
    if result["steps"][-1]["compilations"] != result["steps"][0]["compilations"]:
        sys.exit("A step after the first compiled a program, so the timing is void.")
    return result | {"timed": result["steps"][work.timed.start :]}


@contextlib.contextmanager
def unlocked_mkl() -> Iterator[dict[str, str]]:
    """An environment in which PyTorch's MKL takes the processor for Intel's. On others it shuns its fastest kernels."""
    with tempfile.TemporaryDirectory() as folder:
        source, library = b"int mkl_serv_intel_cpu_true(void) { return 1; }", f"{folder}/intel.so"
        subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=source, check=True)
        yield {"LD_PRELOAD": library}


def time_floor(data: str, steps: Steps) -> Result:
    counts = json.dumps([{key: step[key] for key in ("batch", "lengths")} for step in steps])
    with unlocked_mkl() as preload:
        return measure("floor.py", data, counts, environment=TUNED_JAX | preload)


def time_trl(work: Workload, variant: str, python: str = sys.executable) -> Result:
    settings = variant.split("+")
    with unlocked_mkl() if "mkl" in settings else contextlib.nullcontext({}) as preload:
        return measure("step_trl.py", work, *settings, environment=TUNED_ALLOCATOR | preload, python=python)


def time_tunix(work: Workload, steps: int, variant: str, cache: str, python: str) -> Result:
    environment = TUNED_JAX | {"JAX_COMPILATION_CACHE_DIR": cache}
    return measure("step_tunix.py", work, steps, *variant.split("+"), environment=environment, python=python)


def table(header: list[str], rows: Iterable[list[str]]) -> None:
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|", *(f"| {' | '.join(row)} |" for row in rows), sep="\n")
    print()


def print_steps(sides: dict[str, Steps], per_token: bool) -> None:
    """Medians of the steps or, where each side's responses are of other lengths, totals over their tokens."""

    def cost(steps: Steps, key: str = "step") -> float:
        if per_token:
            return 1000 * sum(step[key] for step in steps) / sum(sum(step["lengths"]) for step in steps)
        return statistics.median(step[key] for step in steps)

    def row(name: str, steps: Steps) -> list[str]:
        lengths = [length for step in steps for length in step["lengths"]]
        spread = (min(lengths), *statistics.quantiles(lengths, method="inclusive"), max(lengths))
        return [
            name,
            *(f"{cost(steps, key):.2f} {'ms' if per_token else 's'}" for key in ("step", "generate", "update")),
            *(f"{cost(steps) / cost(sides[unit]):.2f}x" for unit in ("jaxrl-llm", "Floor")),
            f"{statistics.mean(lengths):.1f} ({', '.join(f'{length:.0f}' for length in spread)})",
        ]

    header = ["", "Step, per token" if per_token else "Step", "Generate", "Update", "To ours", "To the floor"]
    table([*header, "Mean length (least, quartiles, most)"], (row(*side) for side in sides.items()))


def print_launches(runs: dict[str, Result], work: Workload) -> None:
    def row(name: str, run: Result) -> list[str]:
        steps = run["steps"][: work.steps]
        first, last = (f"{step['end'] - run['launched']:.1f} s" for step in (steps[0], steps[-1]))
        each = ", ".join(f"{step['step']:.1f}" for step in steps)
        return [name, first, last if len(steps) == work.steps else "", each, f"{run['peak_gib']:.2f} GiB"]

    header = ["", "Launch to end of step 1", f"To end of step {work.steps}", "Each step, s", "Peak RSS"]
    table(header, (row(*run) for run in runs.items()))


def print_medians(runs: dict[str, Result], work: Workload) -> None:
    """Print each side's median step beside ours, and then its times from launch."""

    def median(name: str, key: str) -> float:
        return statistics.median(runs[name]["steps"][number][key] for number in work.timed)

    def row(name: str) -> list[str]:
        phases = [f"{median(name, key):.1f} s" for key in ("step", "generate", "update")]
        return [name, *phases, f"{median(name, 'step') / median('jaxrl-llm', 'step'):.2f}x"]

    print(f"{work.prompts} prompts x {GROUP} samples x up to {work.new_tokens} tokens.\n")
    table(["", "Step", "Generate", "Update", "To ours"], map(row, runs))
    print("From launch, with every compilation counted:\n")
    print_launches(runs, work)


def variant_of(*names: str) -> Callable[[str], str]:
    def check(variant: str) -> str:
        if not set(variant.split("+")) <= set(names):
            raise argparse.ArgumentTypeError(f"{variant!r} must join some of {', '.join(names)} with +")
        return variant

    return check


def main() -> None:
    parser, trl = argparse.ArgumentParser(description=__doc__), variant_of(*step_trl.OPTIONS, *step_trl.PATCHES, "mkl")
    parser.add_argument("data", help="GSM8K's train.jsonl")
    parser.add_argument("--workload", choices=WORKLOADS, default="fixed")
    parser.add_argument("--steps", type=int, help="in place of the workload's")
    parser.add_argument("--new-tokens", type=int, help="in place of the workload's")
    parser.add_argument("--ours", nargs="+", action="append", default=[], metavar="KEY=VALUE", help="adds a row")
    parser.add_argument("--trl", nargs="*", type=trl, help="a row each, such as micro2+mkl; default: its best")
    parser.add_argument("--trl-python", default=sys.executable, help="of another environment that has TRL")
    parser.add_argument("--tunix", nargs="+", type=variant_of(*step_tunix.OPTIONS), default=["micro8"])
    parser.add_argument("--tunix-python", help="of an environment that has Tunix, which is otherwise left out")
    options = parser.parse_args()
    given = {key: value for key in ("steps", "new_tokens") if (value := getattr(options, key))}
    work = Workload(options.data, **WORKLOADS[options.workload] | given)
    model_folder()  # so that no side's launch includes a download

    with tempfile.TemporaryDirectory() as caches:
        ours = time_ours(work, f"{caches}/ours")
        floor, sides = time_floor(work.data, ours["timed"]), {"jaxrl-llm": ours["timed"]}
        warm = time_ours(work, f"{caches}/ours", "steps=1")
        runs = {"jaxrl-llm, cold cache": ours, "jaxrl-llm, warm cache": warm}
        for number, overrides in enumerate(options.ours):
            name, run = f"jaxrl-llm, `{' '.join(overrides)}`", time_ours(work, f"{caches}/{number}", *overrides)
            runs[f"{name}, cold cache"], sides[name] = run, run["timed"]
        for variant in BEST_TRL[options.workload] if options.trl is None else options.trl:
            name, run = f"TRL, `{variant}`", time_trl(work, variant, options.trl_python)
            runs[name], sides[name] = run, [run["steps"][step] for step in work.timed]
        for variant in options.tunix if options.tunix_python else ():
            name, where = f"Tunix, `{variant}`", (variant, f"{caches}/{variant}", options.tunix_python)
            run = runs[f"{name}, cold cache"] = time_tunix(work, work.steps, *where)
            runs[f"{name}, warm cache"] = time_tunix(work, 1, *where)
            sides[name] = [run["steps"][step] for step in work.timed]

    for name, key in (("Floor", "floor"), ("XLA's matrix products alone", "products")):
        sides[name] = [step[key] for step in floor["steps"]]
    print(f"{work.prompts} prompts x {GROUP} samples x up to {work.new_tokens} tokens.")
    print(f"The batches of steps {[step + 1 for step in work.timed]}:\n")
    print_steps(sides, per_token=options.workload == "uneven")
    parts = {
        name: statistics.mean(step["parts"][name] for step in floor["steps"]) for name in floor["steps"][0]["parts"]
    }
    for name, (flops, read) in floor["ceilings"].items():
        print(f"At best, {name} multiplies at {flops / 1e9:.0f} GFLOP/s and reads {read / 1e9:.1f} GB/s.")
    listed = ", ".join(f"{name} {seconds:.2f} s" for name, seconds in parts.items())
    print(f"The floor takes the highest of each. Its mean parts: {listed}.\n")
    print("From launch, with every compilation counted:\n")
    print_launches(runs, work)


if __name__ == "__main__":
    main()
