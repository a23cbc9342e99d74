import zlib
from pathlib import Path

import tiny

PRESETS = ["bilevel_rlhf", "co_optimized", "rlaif", "rlmt", "safe_rlhf", "self_rewarding"]
SETTINGS = {"co_optimized": {"beta": 0.04}, "rlmt": {"beta": 0.04}, "self_rewarding": {"judge": None}}
REPLIES = {"rlaif": "{}", "self_rewarding": "<points>{}</points>", "co_optimized": "wrong {}"}


def judge(conversations, form):
    return [form.format(1 + zlib.crc32(turns[-1]["content"].encode()) % 5) for turns in conversations]


def spaces(responses):
    """It sees the ends of a response, which its answer lacks."""
    return [3.0 * (text != text.strip()) for text in responses]


def shared(name, job):
    if name == "co_optimized":
        model = tiny.write_reward_model(Path(job["model"]).with_name("rater"))
        return {"reward": [model, {"name": job["reward"][0], "weight": 0}]}
    return name == "rlmt" and {"reward": [job["reward"][0], spaces]}


def own(name, job):
    return name in REPLIES and {"judge": {"name": judge, "form": REPLIES[name]}}
