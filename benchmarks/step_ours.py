"""Our side of the step benchmark: step_ours.py GSM8K_TRAIN.jsonl STEPS. Started by step.py.

It calls `jr.train` with the workload's settings and nothing else: no tuning, no environment variables.
"""

import sys
import time
from typing import Any

import jax
import workload

import jaxrl_llm as jr


def main(path: str, steps: int) -> None:
    records: list[dict[str, float]] = []
    compilations: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, _, **__: compilations.append(event) if event.endswith("backend_compile_duration") else None
    )

    def stopwatch(metrics: dict[str, Any]) -> None:
        now = time.time()
        records.append(
            {
                "step": now - records[-1]["end"] if records else metrics["time/step"],  # logging included
                "generate": metrics["time/generate"] + metrics["time/score"],
                "update": metrics["time/update"],
                "length": metrics["completion_length"],
                "zero_spread": metrics["zero_spread"],
                "compilations": len(compilations),
                "end": now,
            }
        )
        compilations.clear()

    jr.train(
        model={"name": workload.MODEL, "dtype": "float32"},
        data={"train": workload.rows(path, steps), "shuffle": False},
        reward=workload.checksum_reward,
        method={"name": "grpo", "beta": 0.0},
        rollout={"group_size": workload.GROUP, "max_new_tokens": workload.NEW_TOKENS},
        optimizer={"name": "adamw", "learning_rate": workload.LEARNING_RATE},
        batch_size=workload.PROMPTS,
        steps=steps,
        callbacks=stopwatch,
    )
    workload.report(records)


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]  # it is installed for TRL only, and transformers would load it
    main(sys.argv[1], int(sys.argv[2]))
