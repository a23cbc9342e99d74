"""How busy the decode slots are with and without partial rollouts, on answers of uneven length: FILE is GSM8K's JSONL.

Only generation is compared. Every reward is the same, so the update has nothing to compute and the lengths stay put.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import workload

import jaxrl_llm as jr


def measure(staleness: int, options: argparse.Namespace) -> str:
    lengths: list[int] = []

    def note_lengths(completion_ids: list[list[int]]) -> list[float]:
        lengths.extend(map(len, completion_ids))
        return [0.0] * len(completion_ids)

    questions = [json.loads(line)["question"] for line in options.file.read_text().splitlines()[:256]]
    lines = jr.train(
        model=workload.MODEL,
        data={"train": [{"prompt": question} for question in questions], "shuffle": False},
        reward=note_lengths,
        method={"name": "grpo", "beta": 0.0},
        rollout={"group_size": 4, "max_new_tokens": options.new_tokens, "staleness": staleness},
        batch_size=8,
        steps=options.steps,
        log={"quiet": True},
    ).metrics
    seconds = [line["time/generate"] for line in lines]
    busy = [line["time/slots_busy"] for line in lines]
    short, long = np.percentile(lengths, [5, 95])
    cells = [
        f"{short:.0f} to {long:.0f}",
        f"{np.mean(busy):.1%}",
        f"{min(busy):.1%}",
        f"{sum(lengths) / sum(seconds):.0f}",
    ]
    return f"| {staleness} | {' | '.join(cells)} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--staleness", type=int, nargs="+", default=[0, 2])
    parser.add_argument("--new-tokens", type=int, default=512)
    parser.add_argument("--steps", type=int, default=6)
    options = parser.parse_args()
    print("| Staleness | Lengths, 5th to 95th percentile | Slots busy | In the worst step | Trained tokens a second |")
    print("|---" * 5 + "|")
    for staleness in options.staleness:
        print(measure(staleness, options), flush=True)
