"""Runs that the experiments' tests share, and only read. Their configs name files, so a command can rebuild them."""

import json

import pytest
import tiny

import jaxrl_llm as jr


@pytest.fixture(scope="session")
def keys(folder, tmp_path_factory):
    rows = tmp_path_factory.mktemp("rows") / "rows.jsonl"
    rows.write_text("\n".join(map(json.dumps, tiny.ROWS)))
    return {
        "model": str(folder),
        "data": {"train": str(rows)},
        "reward": "tiny:vowels",
        "method": {"name": "grpo", "beta": 0.0},
        "rollout": {"group_size": 4, "max_new_tokens": 8},
        "optimizer": {"name": "adamw", "learning_rate": 1e-2},
        "mesh": {"fsdp": 1},
        "steps": 3,
        "checkpoint": {"every": 1, "keep": 3, "export": False},
        "log": {"quiet": True},
    }


@pytest.fixture(scope="session")
def plain(keys, tmp_path_factory):
    """Three steps of GRPO, each with a checkpoint."""
    output = tmp_path_factory.mktemp("plain")
    jr.train(**keys, output=str(output))
    return output


@pytest.fixture(scope="session")
def elaborate(keys, tmp_path_factory):
    """Four steps with every kind of state, four updates in each, and checkpoints of steps 2 and 4."""
    output = tmp_path_factory.mktemp("elaborate")
    changes = {
        "model": {"name": keys["model"], "lora": {"rank": 2, "targets": ["q", "down"]}},
        "data": keys["data"] | {"eval": keys["data"]["train"]},
        "method": {"name": "ppo", "costs": ["AdaptiveKL"], "resets": {"every": 2, "optimizer": False}},
        "rollout": keys["rollout"] | {"lag": 1},
        "optimizer": {"name": "adamw", "learning_rate": {"name": "cosine_decay_schedule", "init_value": 1e-2}},
        "eval": {"every": 2, "limit": 2},
        "checkpoint": {"every": 2, "export": False},
    }
    jr.train(**keys | changes | {"passes": 2, "minibatches": 2, "steps": 4}, output=str(output))
    return output
