"""This module generates tasks from reasoning-gym (Stojanovski et al. 2025, arXiv:2505.24760) in worker processes."""

import functools
import importlib.util
from collections.abc import Mapping
from pathlib import Path

from jaxrl_llm.data.gym_worker import TaskInfo
from jaxrl_llm.errors import ConfigError, suggest
from jaxrl_llm.runtime.worker_pool import Pool

workers = Pool(Path(__file__).with_name("gym_worker.py"))


def generate(task: str, settings: Mapping[str, object], seed: int, size: int) -> list[tuple[str, object, str]]:
    """Return `size` problems. Each is a question, its answer if that is unique, and the data that its checker needs."""
    check_task(task)
    allowed = [name for name in _catalogue()[task]["settings"] if name not in ("seed", "size")]
    for name in settings:
        if name not in allowed:
            raise ConfigError(f"The task {task} has no setting {name!r}. {suggest(name, allowed)}".strip())
    reply, worker_error = workers.call("generate", (task, settings, seed, size), 0)
    problems, error = reply or ([], worker_error)
    if error:
        raise ConfigError(f"reasoning-gym cannot make the task {task} ({error}). Check its settings.")
    return problems


@functools.cache
def _catalogue() -> dict[str, TaskInfo]:
    """Return the tasks of the installed reasoning-gym, by name."""
    if importlib.util.find_spec("reasoning_gym") is None:
        raise ConfigError("reasoning-gym is not installed. Run: pip install 'jaxrl-llm[gym]'")
    catalogue, worker_error = workers.call("catalogue", (), 0)
    if worker_error:
        raise ConfigError("This version of reasoning-gym cannot be read. Run: pip install 'jaxrl-llm[gym]'")
    return catalogue


def check_task(task: str) -> None:
    """Raise `ConfigError` if reasoning-gym has no such task, or if the task is unsafe or useless to train on."""
    tasks = _catalogue()
    if task not in tasks:
        raise ConfigError(f"reasoning-gym has no task {task!r}. {suggest(task, tasks)}")
    refusal = tasks[task]["refusal"]
    if refusal:
        raise ConfigError(f"reasoning-gym's task {task} is refused: {refusal}. Choose another task.")
