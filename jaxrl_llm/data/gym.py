"""Making reasoning-gym's tasks (Stojanovski et al. 2025, arXiv:2505.24760) in worker processes."""

import functools
import importlib.util
from pathlib import Path
from typing import Any

from jaxrl_llm.errors import ConfigError, suggest
from jaxrl_llm.runtime.worker_pool import Pool

workers = Pool(Path(__file__).with_name("gym_worker.py"))


def generate(task: str, settings: dict[str, Any], seed: int, size: int) -> list[tuple[str, Any, str]]:
    """Each question, its answer if it has but one, and what its checker needs."""
    check_task(task)
    known = [name for name in _catalogue()[task]["settings"] if name not in ("seed", "size")]
    if unknown := [name for name in settings if name not in known]:
        raise ConfigError(f"The task {task} has no setting {unknown[0]!r}. {suggest(unknown[0], known)}".strip())
    reply, note = workers.call("generate", (task, settings, seed, size), 0)
    rows, complaint = reply or ([], note)
    if complaint:
        raise ConfigError(f"reasoning-gym cannot make the task {task} ({complaint}). Check its settings.")
    return rows


@functools.cache
def _catalogue() -> dict[str, dict[str, Any]]:
    if importlib.util.find_spec("reasoning_gym") is None:
        raise ConfigError("reasoning-gym is not installed. Run: pip install 'jaxrl-llm[gym]'")
    catalogue, note = workers.call("catalogue", (), 0)
    if note:
        raise ConfigError("This version of reasoning-gym cannot be read. Run: pip install 'jaxrl-llm[gym]'")
    return catalogue


def check_task(task: str) -> None:
    if task not in (tasks := _catalogue()):
        raise ConfigError(f"reasoning-gym has no task {task!r}. {suggest(task, tasks)}")
    if refusal := tasks[task]["refusal"]:
        raise ConfigError(f"reasoning-gym's task {task} is refused: {refusal}. Choose another.")
