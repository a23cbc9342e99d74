"""A curriculum needs difficulties, and replay needs prompts that come round again."""

from typing import Any

PRESETS = ("adarft", "repo")


def adapt(name: str, job: dict[str, Any]) -> dict[str, Any]:
    rows = job["data"]["train"]
    if name == "adarft":  # the fewer of a prompt's letters are its last, the less else gives the answer away
        rows = [row | {"difficulty": 5 - row["prompt"].count(row["prompt"][-1])} for row in rows]
        return {"data": job["data"] | {"train": rows}}
    return {"data": job["data"] | {"train": rows[:64]}}
