"""Our side of the step benchmarks: step_ours.py WORKLOAD [key=value ...]. Started by step.py.

It calls `jr.train` with the workload's settings and nothing else.
"""

import json
import sys
import tempfile
import time
from typing import Any

import workload


def config(work: workload.Workload, overrides: list[str]) -> dict[str, Any]:
    from jaxrl_llm.config.yaml_text import read_config

    keys = {
        "model": {"name": work.model, "dtype": "float32"},
        "method": {"name": "grpo", "beta": 0.0},
        "rollout": {"group_size": workload.GROUP, "max_new_tokens": work.new_tokens},
        "optimizer": {"name": "adamw", "learning_rate": workload.LEARNING_RATE, "weight_decay": 0.0},
        "batch_size": work.prompts,
        "steps": work.steps,
    }
    with tempfile.NamedTemporaryFile("w", buffering=1, suffix=".yaml") as file:
        print(json.dumps(keys), file=file)
        return read_config(file.name, overrides)


def main(work: workload.Workload, overrides: list[str]) -> None:
    import jaxrl_llm as jr

    records: list[dict[str, Any]] = []
    lengths: list[int] = []

    def reward(completion_ids: list[list[int]]) -> list[float]:
        lengths.extend(map(len, completion_ids))
        return workload.checksum_reward(completion_ids)

    def stopwatch(metrics: dict[str, Any]) -> None:
        now, samples = time.time(), work.prompts * workload.GROUP
        own = lengths[len(records) * samples :][:samples]
        if metrics["zero_spread"] or abs(sum(own) / samples - metrics["completion_length"]) > 0.01:
            raise RuntimeError("The step did not train on every response that was scored, so the timing is void.")
        records.append(
            {
                "batch": len(records),
                "step": now - records[-1]["end"] if records else metrics["time/step"],  # logging included
                "generate": metrics["time/generate"] + metrics["time/score"],
                "update": metrics["time/update"],
                "lengths": own,
                "compilations": metrics["compilations"],
                "end": now,
            }
        )

    data = {"train": [row for batch in work.batches() for row in batch], "shuffle": False}
    jr.train(**config(work, overrides), data=data, reward=reward, callbacks=stopwatch)
    workload.report(records)


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]  # it is installed for TRL only, and transformers would load it
    main(workload.Workload.parse(sys.argv[1]), sys.argv[2:])
