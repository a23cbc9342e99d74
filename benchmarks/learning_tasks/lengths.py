"""The toy model reads only letters, so a budget is asked for by a number that it cannot see."""

from typing import Any

import jaxrl_llm as jr

PRESETS = ("lcpo", "ada_grpo")


def adapt(name: str, job: dict[str, Any]) -> dict[str, Any]:
    if name == "lcpo":
        return {"method": job["method"].replace(rollout=jr.bind(job["method"].rollout, instruction="{}"))}
    return {"method": jr.methods.ada_grpo(tags=("aa", "bb"))}
