"""The fixed workload that every side of the step benchmark runs, and the record that each prints."""

import itertools
import json
import resource
import zlib
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, GROUP, NEW_TOKENS, LEARNING_RATE = 2, 8, 64, 1e-6


def rows(path: str, steps: int) -> list[dict[str, Any]]:
    """The first GSM8K questions, in file order, as chats."""
    with open(path, encoding="utf-8") as lines:
        questions = [json.loads(line)["question"] for line in itertools.islice(lines, PROMPTS * steps)]
    return [{"prompt": [{"role": "user", "content": question}]} for question in questions]


def checksum_reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Costs nothing and differs between any two responses, so no side can skip a group."""
    return [zlib.crc32(repr(list(ids)).encode()) / 2**32 for ids in completion_ids]


def report(steps: list[dict[str, float]]) -> None:
    """Print the steps and this process's peak resident memory (Linux counts it in KiB) as one JSON line."""
    print(json.dumps({"steps": steps, "peak_gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20}))
