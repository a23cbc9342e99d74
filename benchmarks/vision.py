"""Time a GRPO step on pictures beside TRL's, or see what `counting` learns, for docs/explanation/performance.md.

It runs only on Linux.
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path

import step
from workload import PICTURES, Workload

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def write_model(folder: Path) -> None:
    """Link to the checkpoint's files, with a processor that makes one tile of a picture, for both sides to load."""
    import huggingface_hub

    original = Path(huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"]))
    folder.mkdir()
    for file in original.iterdir():
        if file.name == "preprocessor_config.json":
            (folder / file.name).write_text(json.dumps(json.loads(file.read_text()) | {"do_image_splitting": False}))
        else:
            (folder / file.name).symlink_to(file)


def compare_steps(steps: int, variants: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder, "model"))
        work = Workload(PICTURES, steps, new_tokens=32, model=f"{folder}/model")
        runs = {"jaxrl-llm": step.time_ours(work, f"{folder}/cache")}
        runs |= {f"TRL, `{variant}`": step.time_trl(work, f"{variant}+frozen_tower") for variant in variants}
    step.print_medians(runs, work)


def learn(shuffled: bool, seed: int) -> None:
    """Train the shipped config. With `shuffled`, each training row has another row's picture."""
    import jaxrl_llm as jr
    from jaxrl_llm.config.yaml_text import read_config
    from jaxrl_llm.data.picture_tasks import count_dots

    keys = read_config("counting", [f"seed={seed}", "output=null"])
    if shuffled:
        rows = count_dots("train")
        others = random.Random(seed).sample(rows, len(rows))
        keys["data"]["train"] = [row | {"image": other["image"]} for row, other in zip(rows, others, strict=True)]
    start = time.perf_counter()
    scores = [line["eval/reward"] for line in jr.train(**keys).metrics if "eval/reward" in line]
    print(f"Held-out accuracy went from {scores[0]:.1%} to {scores[-1]:.1%}, in {time.perf_counter() - start:.0f} s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "learn", "shuffled"])
    parser.add_argument("--steps", type=int, default=3, help="for speed")
    parser.add_argument("--trl", nargs="*", default=["micro4", "micro4+mkl+onednn+response_logits"], help="a row each")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.what == "speed":
        compare_steps(options.steps, options.trl)
    else:
        learn(options.what == "shuffled", options.seed)


if __name__ == "__main__":
    main()
