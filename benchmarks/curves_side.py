"""One side of curves.py: curves_side.py ours|trl SEED [SETTING ...]. It prints each step's mean reward and end."""

import random
import sys
import tempfile
import time
from typing import Any

import step_trl
import workload

from jaxrl_llm.config.yaml_text import read_config
from jaxrl_llm.data.tasks import right_city, who_lives_where

QUICKSTART = read_config("quickstart")
Records = list[dict[str, float]]


def ours(rows: list[dict[str, Any]], seed: int, _: list[str]) -> Records:
    sys.modules["torch"] = None  # type: ignore[assignment]  # as in a plain install
    import jaxrl_llm as jr

    records: Records = []

    def note(metrics: dict[str, Any]) -> None:
        records.append({"reward": metrics["reward"], "end": time.time()})

    changes = {"data": {"train": rows, "shuffle": False}, "seed": seed, "output": None, "log": {"quiet": True}}
    jr.train(**QUICKSTART | changes, callbacks=[note])
    return records


def trl(rows: list[dict[str, Any]], seed: int, settings: list[str]) -> Records:
    import datasets
    import transformers
    from trl import GRPOTrainer

    records: Records = []

    def reward(completions: Any, completion_ids: Any, city: Any, other_city: Any, **_: Any) -> list[float]:
        truncated = [ids[-1] != trainer.processing_class.eos_token_id for ids in completion_ids]
        rewards = right_city([turns[0]["content"] for turns in completions], truncated, city, other_city)
        records.append({"reward": sum(rewards) / len(rewards)})
        return rewards

    class Stopwatch(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            records[-1]["end"] = time.time()

    with tempfile.TemporaryDirectory() as folder:
        config = step_trl.grpo_config(
            folder,
            QUICKSTART["batch_size"] * workload.GROUP,
            settings,
            max_steps=QUICKSTART["steps"],
            max_completion_length=QUICKSTART["rollout"]["max_new_tokens"],
            learning_rate=QUICKSTART["optimizer"]["learning_rate"],
            lr_scheduler_type="constant",
            weight_decay=0.0,
            loss_type="grpo",
            seed=seed,
        )
        chats = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows]
        data = datasets.Dataset.from_list(chats)
        trainer = GRPOTrainer(workload.MODEL, reward, config, data, callbacks=[Stopwatch()])
        for name in filter(step_trl.PATCHES.__contains__, settings):
            step_trl.PATCHES[name](trainer.model)
        trainer.train()
    return records


if __name__ == "__main__":
    side, seed, rows = {"ours": ours, "trl": trl}[sys.argv[1]], int(sys.argv[2]), who_lives_where()
    random.Random(seed).shuffle(rows)
    workload.report(side(rows, seed, sys.argv[3:]))
