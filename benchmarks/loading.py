"""Time and memory of loading pairs, at growing sizes, each in its own process: loading.py DATA_FOLDER [ROWS...]."""

import datetime
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import workload


def write_pairs(folder: str, path: Path, count: int) -> None:
    """Real pairs, over and over, each with a number that makes its prompt new."""
    rows = json.loads((Path(folder) / "instructions/instruction-data-with-preference.json").read_bytes())
    with path.open("w") as file:
        for number in range(count):
            row = rows[number % len(rows)]
            pair = {"prompt": f"{number}. {row['instruction']}", "chosen": row["chosen"], "rejected": row["rejected"]}
            print(json.dumps(pair), file=file)


def load(path: str) -> tuple[float, float, int]:
    """Seconds, the process's peak memory in GiB, and the examples: read, checked, rendered and tokenised."""
    from jaxrl_llm.config.build_task import build_task
    from jaxrl_llm.config.resume import RunStart
    from jaxrl_llm.config.schema import parse

    config, start = parse({"model": workload.MODEL, "method": "dpo", "data": path}), time.perf_counter()
    examples = build_task(config, RunStart(1, datetime.datetime.now()), training=True).examples
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, len(examples)


def main(folder: str, counts: list[int]) -> None:
    """One row comes first, to show what start-up takes."""
    print("| Rows | Time | Peak RSS | Beyond start-up, a row | |\n" + "|---" * 5 + "|")
    for count in (1, *counts):
        with tempfile.TemporaryDirectory() as scratch:
            write_pairs(folder, path := Path(scratch) / "pairs.jsonl", count)
            seconds, gib, loaded = json.loads(subprocess.check_output([sys.executable, __file__, "--load", str(path)]))
        if count == 1:
            idle, each = (seconds, gib), " | "
        else:
            each = f"{(seconds - idle[0]) / count * 1e6:.0f} µs | {(gib - idle[1]) / count * 2**20:.2f} KiB"
        print(f"| {loaded:,} | {seconds:.1f} s | {gib:.2f} GiB | {each} |", flush=True)


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]  # it is installed for TRL only, and transformers would load it
    if sys.argv[1] == "--load":
        print(json.dumps(load(sys.argv[2])))
    else:
        main(sys.argv[1], [int(count) for count in sys.argv[2:]] or [100_000, 1_000_000])
