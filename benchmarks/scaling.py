"""How our step's time and memory grow with the samples and their length, beside the arithmetic. Linux only.

Each size runs in its own process with a cold compilation cache. It takes one batch until a step compiles nothing.
"""

import argparse
import dataclasses
import json
import tempfile
from pathlib import Path

from step import table, time_floor, time_ours
from workload import GROUP, NEW_TOKENS, Workload, model_folder

UNUSED_TOKEN = "<empty_output>"


def write_endless(folder: Path) -> None:
    """The same model, but its end token is one that it does not write, so every response fills its room."""
    source = Path(model_folder())
    added = json.loads((source / "tokenizer.json").read_text())["added_tokens"]
    end = {"eos_token_id": next(token["id"] for token in added if token["content"] == UNUSED_TOKEN)}
    changes = {"config.json": end, "generation_config.json": end, "tokenizer_config.json": {"eos_token": UNUSED_TOKEN}}
    for name, change in changes.items():
        (folder / name).write_text(json.dumps(json.loads((source / name).read_text()) | change))
    for name in ("tokenizer.json", "model.safetensors"):
        (folder / name).symlink_to(source / name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="GSM8K's train.jsonl")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--factor", type=int, default=10)
    parser.add_argument("--new-tokens", type=int, default=NEW_TOKENS, help="of the smallest size")
    options = parser.parse_args()
    base, runs, sizes = Workload(options.data, 2, new_tokens=options.new_tokens), {}, {}
    works = [
        dataclasses.replace(base, **{key: getattr(base, key) * options.factor}) for key in ("prompts", "new_tokens")
    ]

    with tempfile.TemporaryDirectory() as folder:
        write_endless(Path(folder))
        for work in (base, *works):
            with tempfile.TemporaryDirectory() as cache:
                run = time_ours(work, cache, f"model.name={folder}", *options.overrides)
            if min(run["timed"][0]["lengths"]) < work.new_tokens:
                raise SystemExit("A response stopped early, so the timing is void.")
            runs[f"{work.prompts} x {GROUP} x {work.new_tokens}"] = run["timed"][0] | {"peak_gib": run["peak_gib"]}

    for (name, run), least in zip(runs.items(), time_floor(options.data, [*runs.values()])["steps"], strict=True):
        sizes[name] = {
            "Step, s": run["step"],
            "Generate, s": run["generate"],
            "Update, s": run["update"],
            "TFLOP": least["flops"] / 1e12,
            "Floor, s": least["floor"]["step"],
            "Peak RSS, GiB": run["peak_gib"],
            "Weights, gradients, moments and KV, GiB": least["bytes"] / 2**30,
        }
    first = next(iter(sizes.values()))
    rows = (
        [name, *(f"{size[key]:.2f} ({size[key] / first[key]:.2f}x)" for key in first)] for name, size in sizes.items()
    )
    table(["Prompts x samples x tokens", *first], rows)


if __name__ == "__main__":
    main()
