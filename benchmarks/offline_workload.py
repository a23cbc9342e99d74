"""The fixed rows that every side of the SFT and DPO benchmark trains on."""

import itertools
import json
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

BATCH, LEARNING_RATE, BETA = 8, 1e-5, 0.1

Row = dict[str, list[dict[str, str]]]


def chat(prompt: str, **responses: str) -> Row:
    answers = {column: [{"role": "assistant", "content": text}] for column, text in responses.items()}
    return {"prompt": [{"role": "user", "content": prompt}], **answers}


def request(record: dict[str, Any]) -> str:
    return "\n\n".join(filter(None, (record["instruction"], record["input"])))


def gsm8k(folder: Path) -> list[Row]:
    with open(folder / "gsm8k/train.jsonl", encoding="utf-8") as lines:
        return [chat(record["question"], completion=record["answer"]) for record in map(json.loads, lines)]


def instructions(folder: Path) -> list[Row]:
    records = json.loads((folder / "instructions/instruction-data.json").read_bytes())
    return [chat(request(record), completion=record["output"]) for record in records]


def pandalm(folder: Path) -> list[Row]:
    """Pairs by majority vote, one for each prompt, so that no side gains from repeats."""
    records = json.loads((folder / "pandalm/testset-v1.json").read_bytes())
    random.Random(0).shuffle(records)
    pairs: dict[str, Row] = {}
    for record in records:
        first, second = record["response1"], record["response2"]
        if not all(isinstance(text, str) and text.strip() for text in (first, second)):  # some are JSON booleans
            continue
        votes = [record[f"annotator{i}"] for i in (1, 2, 3)]
        if first != second and max(votes.count(1), votes.count(2)) >= 2:
            chosen, rejected = (first, second) if votes.count(1) >= 2 else (second, first)
            pairs.setdefault(request(record), chat(request(record), chosen=chosen, rejected=rejected))
    return list(pairs.values())


TASKS: dict[str, Callable[[Path], list[Row]]] = {"sft": gsm8k, "sft_short": instructions, "dpo": pandalm}


def rows(task: str, data_folder: str | Path, count: int) -> list[Row]:
    """The task's first `count` rows, in TRL's conversational form. If it has fewer, they come again as new rows."""
    return list(itertools.islice(itertools.cycle(TASKS[task](Path(data_folder))), count))
