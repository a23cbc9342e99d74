"""Tasks from reasoning-gym (Stojanovski et al. 2025, arXiv:2505.24760), scored by their own checkers.

A reward from plain text: the response predicts how it goes on.
"""

import re
import reprlib
from typing import Any

from jaxrl_llm.data import gym
from jaxrl_llm.data.cells import WORD, common_length, is_blank
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.parts import traits
from jaxrl_llm.rewards.reporting import Noted
from jaxrl_llm.rewards.response_text import answer_part, conclusion, last_block, last_box
from jaxrl_llm.runtime.worker_pool import check_timeout


def _check_gym(gym_task: list[Any], timeout: float) -> None:
    check_timeout(timeout)
    for task in (task for task in gym_task if not is_blank(task)):
        if not (found := isinstance(task, str) and re.match(r"\('(\w+)', \{", task)):
            raise ConfigError(f"gym_task has {reprlib.repr(task)}. Make the rows with jaxrl_llm.data.tasks:gym_tasks.")
        gym.check_task(found[1])


@traits(finds_own_text=True, parallel=True, check=_check_gym)
def gym_answer(responses: list[str], gym_task: list[Any], *, partial: bool = True, timeout: float = 5.0) -> Noted:
    """The score, from 0 to 1, that a task's checker gives the last `<answer>` block, or else the answer part.

    The rows come from `jaxrl_llm.data.tasks.gym_tasks`; any other gives None. An empty answer gives 0, and so does one
    that makes the checker raise, crash or run out of time.

    Args:
        partial: Whether to keep the part marks that many checkers give.
        timeout: As for `math_answer`.
    """
    _check_gym(gym_task, timeout)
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


def _check_corpus(first_words: int | None) -> None:
    if first_words is not None and first_words < 1:
        raise ConfigError(f"continuation's first_words is {first_words}. Set it to 1 or more, or leave it out.")


@traits(finds_own_text=True, parallel=True, check=_check_corpus)
def continuation(
    responses: list[str], continuation: list[Any], *, first_words: int | None = None
) -> list[float | None]:
    r"""Reinforcement pre-training (Dong et al. 2025, arXiv:2506.08007, eq. 3): 1 if the text goes on as predicted.

    The prediction is the last `<answer>` block, else the last box, else the whole answer part. It must be one or more
    whole words that begin the column `continuation`. The paper has tokens for words; here spacing is ignored.

    Args:
        first_words: Give instead the share of this many words that are right before the first mistake, whatever
            follows them. It suits a base model, which does not stop by itself.

    >>> continuation([r"\boxed{on the}", "on th", "on a"], ["on the mat."] * 3)
    [1.0, 0.0, 0.0]
    >>> continuation(["on the rug and slept"], ["on the mat."], first_words=4)
    [0.5]
    """
    _check_corpus(first_words)

    def score(response: str, truth: Any) -> float | None:
        if is_blank(truth):
            return None
        text = answer_part(response)
        guess = WORD.findall(next(x for x in (last_block(text), last_box(text), text) if x is not None))
        words = WORD.findall(str(truth))[:first_words]
        right = common_length(guess, words)
        return right / len(words) if first_words else float(0 < right == len(guess))

    return [score(response, truth) for response, truth in zip(responses, continuation, strict=True)]
