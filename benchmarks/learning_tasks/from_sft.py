"""The papers of these pairwise losses start from a model that was fine-tuned on responses like the pairs' own."""

from typing import Any

import jaxrl_llm as jr

PRESETS = ("alphapo", "beta_dpo", "dpop", "f_dpo", "gpo", "ipo", "ld_dpo", "rpo", "simpo")


def adapt(name: str, job: dict[str, Any]) -> dict[str, Any]:
    """The start imitates right and wrong responses alike, so it learns their form and nothing of the answer."""
    rows = [
        {"prompt": row["prompt"], "completion": text} for row in job["data"]["train"] for text in row["completions"]
    ]
    start: dict[str, Any] = {"method": "sft", "data": {"train": rows}, "reward": None, "steps": 300}
    start["optimizer"] = {"name": "adamw", "learning_rate": 3e-3}
    return {"model": jr.train(**job | start)}
