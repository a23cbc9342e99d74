"""A rubric and a scripted judge for `ruscarl`."""

import re
from typing import Any

import jaxrl_llm as jr

PRESETS = ("ruscarl",)


def judge(conversations: list[list[dict[str, str]]]) -> list[str]:
    """A criterion is a pattern that the response must match."""

    def reply(text: str) -> str:
        response, pattern = (re.findall(rf"<{tag}>\n(.*)\n</{tag}>", text)[-1] for tag in ("response", "criterion"))
        return "yes" if re.fullmatch(pattern, response) else "no"

    return [reply(turns[-1]["content"]) for turns in conversations]


def adapt(name: str, job: dict[str, Any]) -> dict[str, Any]:
    rows = [row | {"rubric": [row["answer"] + ".*", ".{0,5}"]} for row in job["data"]["train"]]
    rollout = jr.bind(job["method"].rollout, instruction="{}")  # the toy model reads only four letters
    return {"data": job["data"] | {"train": rows}, "judge": judge, "method": job["method"].replace(rollout=rollout)}
