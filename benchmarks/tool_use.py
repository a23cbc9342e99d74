"""Train the calculator recipes as a user would, and print their table: tool_use.py FOLDER [key=value ...].

The overrides go to the RL stage. The same command again reuses what is finished.
"""

import json
import logging
import sys
from pathlib import Path
from typing import Any

import jaxrl_llm as jr
from jaxrl_llm.config.yaml_text import read_config


def row(label: str, metrics: dict[str, Any]) -> None:
    calls = metrics.get("eval/rollout/calls", 0.0) - metrics.get("eval/rollout/failed_calls", 0.0)
    print(f"| {label} | {metrics['eval/reward']:.1%} | {calls:.2f} | {metrics['eval/truncated']:.0%} |", flush=True)


def main(folder: Path, overrides: list[str]) -> None:
    logging.getLogger("jaxrl_llm").setLevel(logging.ERROR)
    sft = read_config("calculator_sft", [f"output={folder / 'sft'}"])
    rl = read_config("calculator", [f"model.name={folder / 'sft/model'}", f"output={folder / 'rl'}", *overrides])
    print("| Model | Accuracy | Good calls a problem | Cut off |\n|---|---|---|---|", flush=True)
    for label, keys in {"Untrained, no tools": {"tools": [], "episode": None}, "Untrained, with tools": {}}.items():
        if not (kept := folder / f"{'without' if keys else 'with'}_tools.json").exists():
            folder.mkdir(parents=True, exist_ok=True)
            kept.write_text(json.dumps(jr.evaluate(**rl | {"model": sft["model"]} | keys)))
        row(label, json.loads(kept.read_text()))
    if not (folder / "sft/model").exists():
        jr.train(**sft)
    metrics = jr.train(**rl).metrics
    row("After SFT", metrics[0])
    row("After SFT and RL", metrics[-1])


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
