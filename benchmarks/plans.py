"""The plans in docs/how-to/scale.md: full GRPO with a reference, on TPUs that need not be there.

It needs the tpu extra.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from shapes import SHAPES, write_config

from jaxrl_llm.cli.main import main

JOB = {"method": "grpo", "batch_size": 64, "rollout": {"group_size": 8, "max_new_tokens": 2048}}
LONG = {"batch_size": 8, "rollout": {"group_size": 8, "max_new_tokens": 32_256}, "mesh": {"sequence": 8}}
PLANS = {
    "8b": ("Qwen3-8B", "v5e-64", {}),
    "70b": ("Llama-3.1-70B", "v5p-256", {}),
    "30b": ("Qwen3-30B-A3B", "v5p-128", {"mesh": {"expert": 8}}),
    "long": ("Qwen3-8B", "v5e-64", LONG),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=list(PLANS))
    statuses = []
    for model, hardware, changes in map(PLANS.__getitem__, parser.parse_args().names):
        with tempfile.TemporaryDirectory() as folder:
            job = Path(folder, "job.yaml")
            job.write_text(json.dumps(JOB | changes | {"model": write_config(Path(folder), SHAPES[model])}))
            print(f"\n{model}", flush=True)
            statuses.append(main(["plan", str(job), "--hardware", hardware, "--prompt-tokens", "512"]))
    sys.exit(max(statuses))
