"""Our side of the SFT and DPO benchmark: offline_ours.py DATA_FOLDER TASK STEPS. Started by offline.py.

It calls `jr.train` with the workload's settings and nothing else: no tuning, no environment variables.
"""

import sys
import time
from typing import Any

import offline_workload
import workload

import jaxrl_llm as jr


def main(folder: str, task: str, steps: int) -> None:
    records: list[dict[str, float]] = []

    def stopwatch(metrics: dict[str, Any]) -> None:
        now = time.time()
        step = now - records[-1]["end"] if records else metrics["time/step"]  # logging included
        records.append({"step": step, "loss": metrics["loss"], "compilations": metrics["compilations"], "end": now})

    jr.train(
        model={"name": workload.MODEL, "dtype": "float32"},
        data={"train": offline_workload.rows(task, folder, steps * offline_workload.BATCH), "shuffle": False},
        method={"name": "dpo", "beta": offline_workload.BETA} if task == "dpo" else "sft",
        optimizer={"name": "adamw", "learning_rate": offline_workload.LEARNING_RATE, "weight_decay": 0.0},
        batch_size=offline_workload.BATCH,
        steps=steps,
        callbacks=stopwatch,
        log={"quiet": True},
    )
    workload.report(records)


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]  # it is installed for TRL only, and transformers would load it
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
