"""A scripted judge that knows the task, a reward model trained on it, and a cost."""

import re
from typing import Any

import toy

import jaxrl_llm as jr

PRESETS = ("rlaif", "self_rewarding", "co_optimized", "safe_rlhf")


def judge(conversations: list[list[dict[str, str]]], right: str, wrong: str) -> list[str]:
    """It cannot see whether a response was cut off, so it wants one that is short of the limit."""

    def reply(text: str) -> str:
        prompt, response = (re.findall(rf"<{tag}>\s*(\w*)\s*</{tag}>", text)[-1] for tag in ("request", "response"))
        good = response[:1] == toy.LETTERS[(toy.LETTERS.index(prompt[-1]) + 1) % 4] and len(response) < 6
        return right if good else wrong

    return [reply(turns[-1]["content"]) for turns in conversations]


def rewrite(conversations: list[list[dict[str, str]]]) -> list[str]:
    """The same response, starting with another letter."""
    found = (re.findall(r"<response>\s*(\w*)", turns[-1]["content"])[-1] for turns in conversations)
    return [toy.LETTERS[(toy.LETTERS.index(text[0]) + 1 + n % 3) % 4] + text[1:] for n, text in enumerate(found)]


def finished(truncated: list[bool]) -> list[float]:
    """A reward model reads text, and so cannot see this."""
    return [float(not cut) for cut in truncated]


def too_long(responses: list[str]) -> list[float]:
    return [float(len(text) > 3) - 0.1 for text in responses]


def adapt(name: str, job: dict[str, Any]) -> dict[str, Any]:
    if name == "rlaif":
        return {"judge": {"name": judge, "right": "10", "wrong": "1"}}
    if name == "self_rewarding":
        scripted = {"name": judge, "right": "<points>5</points>", "wrong": "<points>0</points>"}
        return {"method": jr.methods.self_rewarding(judge=None), "judge": scripted}
    if name == "co_optimized":
        rows = toy.job(job["model"], job["seed"], 512)["data"]["train"]
        pairs = {"data": toy.with_responses(rows, "pairs", job["seed"]), "batch_size": 32, "steps": 320}
        model = jr.train(**job | pairs | {"method": "reward_model", "reward": None, "rollout": {}, "minibatches": 1})
        rewards = [model, {"name": job["reward"], "weight": 0}, {"name": finished, "weight": 5}]
        return {
            "reward": rewards,
            "judge": rewrite,
            "method": job["method"].replace(rater={"learning_rate_scale": 1.0}),
        }
    return {"reward": [job["reward"], {"name": too_long, "weight": 0}]}
