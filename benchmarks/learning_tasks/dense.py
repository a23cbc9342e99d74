"""A scripted process reward, beside the outcome."""

from typing import Any

PRESETS = ("cot_ro", "pure")


def first_step(response_steps: list[list[str]], responses: list[str], answer: list[str]) -> list[list[float]]:
    """Steps end at an "a". The first is right if the response starts well, and the others are harmless."""
    rows = zip(response_steps, responses, answer, strict=True)
    return [[1.0 if text.startswith(gold) else -1.0] + [0.5] * (len(steps) - 1) for steps, text, gold in rows]


def adapt(name: str, job: dict[str, Any]) -> dict[str, Any]:
    steps = {"name": first_step, "step_separator": "a", "weight": 0.2}
    return {"reward": [job["reward"], steps]}
