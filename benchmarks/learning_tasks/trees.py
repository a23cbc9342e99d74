"""The toy model reads only letters, so a step ends at an "a", and so does thinking."""

from typing import Any

import numpy as np

import jaxrl_llm as jr

PRESETS = ("vineppo", "s_grpo")

SETTINGS = {"vineppo": {"separator": "a", "width": 72}, "s_grpo": {"interruption": "a", "closing": "a"}}


def after_thinking(responses: list[str], answer: list[str], truncated: list[bool]) -> list[float]:
    """Early exits all share their first letter, so for them the answer must follow the thinking."""
    rows = zip(responses, answer, truncated, strict=True)
    return [float(text.partition("a")[2].startswith(gold) and not cut) for text, gold, cut in rows]


def overthinking(job: dict[str, Any]) -> dict[str, Any]:
    """The paper's setting: a model that knows the answer, and here repeats it for so long that it is often cut off."""
    data = {name: [row for row in rows if row["answer"] != "a"] for name, rows in job["data"].items()}
    random = np.random.default_rng(job["seed"])
    rows = [
        row | {"completion": row["answer"] * min(random.geometric(0.15), 12) + "a" + row["answer"]}
        for row in data["train"] * 8
    ]
    keys = {"method": "sft", "data": {"train": rows}, "reward": None, "rollout": {}, "batch_size": 16, "minibatches": 1}
    start = jr.train(**job | keys | {"steps": 150, "optimizer": {"name": "adamw", "learning_rate": 5e-3}})
    return {"model": start, "data": data, "reward": after_thinking}


def adapt(name: str, job: dict[str, Any]) -> dict[str, Any]:
    method = job["method"].replace(rollout=jr.bind(job["method"].rollout, **SETTINGS[name]))
    return {"method": method} | (overthinking(job) if name == "s_grpo" else {})
