"""Samples per second of the code rewards, and their verdicts: sandbox.py HumanEval.jsonl.gz, or mbpp.jsonl."""

import gzip
import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

from jaxrl_llm.parts import traits_of
from jaxrl_llm.rewards import io_tests, unit_tests

REPEATS, PROGRAMS, CASES = 3, 32, 20


def measure(label: str, reward: Callable[..., Any], responses: list[str], **keys: Any) -> None:
    """Each call starts and ends its own sandboxes, as in a step of training."""
    seconds = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        scores = reward(responses, **keys)
        seconds.append(time.perf_counter() - start)
    passed, failed = scores.count(1.0), scores.count(0.0)
    print(f"{label}: {passed} pass, {failed} fail; {len(responses) / statistics.median(seconds):.1f} samples/s")


def mbpp(rows: list[dict[str, Any]]) -> None:
    columns = {name: [row[name] for row in rows] for name in ("test_list", "test_setup_code")}
    scores = unit_tests([row["code"] for row in rows], **columns)
    others = [row["task_id"] for row, score in zip(rows, scores, strict=True) if score != 1]
    print(f"MBPP, reference solutions: {scores.count(1.0)} of {len(rows)} pass, all but {others}")


def humaneval(rows: list[dict[str, Any]]) -> None:
    columns = {name: [row[name] for row in rows] for name in ("prompt", "test", "entry_point")}
    solutions = [row["canonical_solution"] for row in rows]
    start = time.perf_counter()
    traits_of(unit_tests).check(**columns)
    print(f"The check before training: {time.perf_counter() - start:.2f} s")
    measure("HumanEval, canonical", unit_tests, solutions, **columns)
    measure("HumanEval, canonical, one worker", unit_tests, solutions, **columns, workers=1)
    measure("HumanEval, canonical, unsafe", unit_tests, solutions, **columns, sandbox="unsafe")
    measure("HumanEval, empty bodies", unit_tests, ["    pass\n"] * len(rows), **columns)
    cases = {"inputs": [f"{n} {n}" for n in range(CASES)], "outputs": [str(2 * n) for n in range(CASES)]}
    adders = ["print(sum(map(int, input().split())))"] * PROGRAMS
    measure(f"A sum, {CASES} cases on stdin", io_tests, adders, input_output=[cases] * PROGRAMS)


if __name__ == "__main__":
    with (gzip.open if sys.argv[1].endswith(".gz") else open)(sys.argv[1], "rb") as file:
        dataset = [json.loads(line) for line in file]
    (mbpp if "test_list" in dataset[0] else humaneval)(dataset)
