"""What packing wastes on real lengths. No model runs, and an abstract mesh stands for accelerators.

python benchmarks/packing.py path/to/data   # the folder that holds gsm8k, instructions and pandalm
"""

import argparse
import itertools
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import offline_workload
from transformers import AutoTokenizer

from jaxrl_llm.data.examples import Example, Response
from jaxrl_llm.models.bin_packing import RowShapes
from jaxrl_llm.models.packing import lay_out
from jaxrl_llm.models.sharding import MeshShape
from jaxrl_llm.plan.hardware import Hardware
from jaxrl_llm.training.lengths import Responses, expected_lengths

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CPU_LIMIT, ACCELERATOR_LIMIT = 1400, 16_384  # about the default microbatch_tokens for that model
SOLVERS = ("6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification")

Batch = tuple[list[list[int]], np.ndarray, np.ndarray]  # prompts, tokens and which are wanted


class Case(NamedTuple):
    name: str
    batches: Iterator[Batch]
    steps: int = 100
    shards: int = 0  # of accelerators, or none for one CPU
    together: bool = False
    sampled: bool = True


class Data:
    def __init__(self, folder: Path) -> None:
        self.folder, self.tokenizer = folder, AutoTokenizer.from_pretrained(MODEL)
        with open(folder / "gsm8k/example_model_solutions.jsonl", encoding="utf-8") as lines:
            records = list(map(json.loads, lines))
        self.prompts = [self.prompt(offline_workload.chat(record["question"])) for record in records]
        self.lengths = np.array([[len(self.response(r[name]["solution"])) for name in SOLVERS] for r in records])

    def prompt(self, row: offline_workload.Row) -> list[int]:
        return self.tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, return_dict=False)

    def response(self, text: str) -> list[int]:
        return [*self.tokenizer.encode(text), self.tokenizer.eos_token_id]

    def sampled(self, prompts: int, most: int, scale: int = 1) -> Iterator[Batch]:
        """Groups of 8 random responses, each about `scale` times as long as one of its question's four solutions."""
        random = np.random.default_rng(0)
        while True:
            chosen = random.choice(len(self.prompts), prompts, replace=prompts > len(self.prompts))
            lengths = self.lengths[chosen].repeat(2, 1) * scale * random.uniform(0.9, 1.1, (prompts, 8))
            tokens = random.integers(0, 49_152, (prompts, 8, most), np.uint16)
            yield [self.prompts[i] for i in chosen], tokens, np.arange(most) < lengths.astype(int)[..., None]

    def given(self, task: str) -> Iterator[Batch]:
        """Batches of 8 rows, in a new order each epoch."""
        rows, random = offline_workload.TASKS[task](self.folder), np.random.default_rng(0)
        while True:
            for chosen in random.permutation(len(rows))[: len(rows) // 8 * 8].reshape(-1, 8):
                columns = [[m[0]["content"] for name, m in rows[i].items() if name != "prompt"] for i in chosen]
                responses = [list(map(self.response, texts)) for texts in columns]
                wanted = np.arange(2048) < np.array([list(map(len, group)) for group in responses])[..., None]
                tokens = np.zeros(wanted.shape, np.int32)
                tokens[wanted] = [token for group in responses for response in group for token in response]
                yield [self.prompt(rows[i]) for i in chosen], tokens, wanted


def distinct_tokens(prompts: list[list[int]], tokens: np.ndarray, wanted: np.ndarray) -> int:
    """What one endless row would hold."""
    places = np.ndindex(wanted.shape[:2])
    paths = sorted(np.append(prompts[p], tokens[p, g][wanted[p, g]]).astype(">u4").tobytes() for p, g in places)
    total = 0
    for a, b in itertools.pairwise(np.frombuffer(path, ">u4") for path in [b"", *paths]):
        total += len(b) - np.append(a[: len(b)] != b[: len(a)], True).argmax()
    return total


def settled(case: Case, batches: list[Batch], mesh: Any) -> RowShapes:
    """Return the shapes that a run on these rows would take. It does not know the lengths of what it will sample."""
    examples = []
    for prompts, _, wanted in batches:
        for prompt, group in zip(prompts, wanted, strict=True):
            given = () if case.sampled else tuple(Response(own[own], own[own], 1.0, "", None) for own in group)
            examples.append(Example(len(examples), "", np.array(prompt), {}, "", given=given))
    size, group, limit = batches[0][2].shape
    lengths = expected_lengths(examples, Responses(group * case.sampled, limit, 0), size, 1)
    return RowShapes.settled(lengths, ACCELERATOR_LIMIT if case.shards else CPU_LIMIT, mesh, case.together)


def measure(case: Case) -> str:
    mesh: Any = MeshShape(fsdp=1).build()
    if case.shards:
        mesh = Hardware.named(f"h100-{case.shards}").abstract_mesh(MeshShape())
    batches = list(itertools.islice(case.batches, case.steps))
    shapes = settled(case, batches, mesh)
    seconds, distinct, sums = 0.0, 0, []
    for batch in batches:
        start = time.perf_counter()
        microbatches = lay_out(*batch, mesh, shapes, together=case.together)
        seconds += time.perf_counter() - start
        distinct += distinct_tokens(*batch)
        for rows, *_ in microbatches:
            used = (rows.places.max(1) + 1) * (rows.counts > 0)
            pairs = rows.positions.sum(1, dtype=np.int64) + used
            most = len(used) * used.max(), len(used) * pairs.max()
            sums.append((rows.tokens.size, used.sum(), pairs.sum(), *most, rows.labels.size, rows.counts.sum()))
    room, used, pairs, most_used, most_pairs, target_room, targets = np.sum(sums, 0)
    cells = (
        case.name,
        case.shards or "CPU",
        case.steps,
        f"{len(sums) / case.steps:.1f}",
        f"{1 - used / room:.1%}",
        f"{(used - distinct) / room:.1%}",
        "" if case.shards else f"{1 - targets / target_room:.0%}",
        f"{most_used / used:.2f}, {most_pairs / pairs:.2f}" if case.shards else "",
        ", ".join(map(str, shapes.lengths)),
        f"{1000 * seconds / case.steps:,.1f} ms",
    )
    return "| " + " | ".join(map(str, cells)) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data = Data(parser.parse_args().data)
    print(
        "| Batch | Devices | Steps | Microbatches | Padding | Repeated prefix | Spare logits "
        "| Busiest / mean: tokens, attention | Row lengths | Host time |\n" + "|---" * 10 + "|"
    )
    for case in (
        Case("2 x 8, up to 64", data.sampled(2, 64)),
        Case("4 x 8, up to 256", data.sampled(4, 256)),
        Case("SFT, GSM8K", data.given("sft"), sampled=False),
        Case("SFT, short instructions", data.given("sft_short"), sampled=False),
        Case("DPO, PandaLM", data.given("dpo"), together=True, sampled=False),
        Case("8 x 8, tenfold", data.sampled(8, 4096, 10), shards=8),
        Case("64 x 8, tenfold", data.sampled(64, 4096, 10), 20, shards=64),
        Case("256 x 8, tenfold", data.sampled(256, 4096, 10), 5, shards=256),
    ):
        print(measure(case), flush=True)


if __name__ == "__main__":
    main()
