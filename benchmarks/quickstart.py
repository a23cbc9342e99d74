"""Run the quick start on several seeds, as a user would, and print its table: quickstart.py [SEED...]."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def main(seeds: list[str]) -> None:
    print("| Seed | Before | After | Wall clock |\n|---|---|---|---|", flush=True)
    for seed in seeds:
        with tempfile.TemporaryDirectory() as folder:
            start = time.time()
            command = [sys.executable, "-m", "jaxrl_llm", "train", "quickstart", f"seed={seed}", f"output={folder}"]
            subprocess.run(command, stdout=sys.stderr, check=True)
            seconds = time.time() - start
            lines = Path(folder, "metrics.jsonl").read_text().splitlines()
        before, after = (json.loads(lines[place])["eval/reward"] for place in (0, -1))
        print(f"| {seed} | {before:.1%} | {after:.1%} | {seconds:.0f} s |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or list("01234"))
