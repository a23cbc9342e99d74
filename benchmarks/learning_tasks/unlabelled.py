"""Agreement and confidence can only sharpen what a model half knows, so these start from a short GRPO run."""

from typing import Any

import jaxrl_llm as jr

PRESETS = ("ttrl", "empo", "intuitor", "em_rl", "em_ft")


def adapt(name: str, job: dict[str, Any]) -> dict[str, Any]:
    start = {"method": jr.methods.dr_grpo(), "rollout": job["rollout"] | {"group_size": 8}, "batch_size": 8}
    return {"model": jr.train(**job | start | {"minibatches": 2, "steps": 40})}
