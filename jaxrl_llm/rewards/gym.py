"""Tasks from reasoning-gym (Stojanovski et al. 2025, arXiv:2505.24760), scored by their own checkers."""

import re
import reprlib
from typing import Any

from jaxrl_llm.data import gym
from jaxrl_llm.data.cells import is_blank
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.rewards.notes import Noted
from jaxrl_llm.rewards.pool import check_timeout
from jaxrl_llm.rewards.text import conclusion


def gym_answer(responses: list[str], gym_task: list[Any], *, partial: bool = True, timeout: float = 5.0) -> Noted:
    """The score, from 0 to 1, that a task's checker gives the last `<answer>` block, or else the answer part.

    The rows come from `jaxrl_llm.data.tasks.gym_tasks`; any other gives None. An empty answer gives 0, and so does one
    that makes the checker raise, crash or run out of time.

    Args:
        partial: Whether to keep the part marks that many checkers give.
        timeout: As for `math_answer`.
    """
    _check(gym_task, timeout)
    jobs = list(zip(gym_task, map(conclusion, responses), strict=True))
    asked = [(task, answer) for task, answer in jobs if answer and not is_blank(task)]
    replies = dict(zip(asked, gym.workers.map("score", asked, timeout), strict=True))

    def score(task: Any, answer: str) -> tuple[float | None, str]:
        if is_blank(task):
            return None, ""
        if not answer:
            return 0.0, "no_answer"
        reply, note = replies[task, answer]
        if note:
            return 0.0, note
        result, complaint = reply
        if complaint:
            raise RuntimeError(f"reasoning-gym cannot score {reprlib.repr(task)} ({complaint})")
        return (0.0, "malformed") if result is None else (result if partial else float(result >= 1), "")

    return Noted(score(*job) for job in jobs)


def _check(gym_task: list[Any], timeout: float) -> None:
    check_timeout(timeout)
    for task in (task for task in gym_task if not is_blank(task)):
        if not (found := isinstance(task, str) and re.match(r"\('(\w+)', \{", task)):
            raise ConfigError(f"gym_task has {reprlib.repr(task)}. Make the rows with jaxrl_llm.data.tasks:gym_tasks.")
        gym.check_task(found[1])


vars(gym_answer).update(parallel=True, check=_check)
