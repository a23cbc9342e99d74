"""Rewards for the tasks that `jaxrl_llm.data.tasks` generates, which need no labelled dataset.

`gym_answer` scores tasks from reasoning-gym (Stojanovski et al. 2025, arXiv:2505.24760) with their own checkers.
`continuation` scores a response's prediction of how a plain text goes on.
"""

import re
import reprlib
from collections.abc import Sequence

from jaxrl_llm.data import gym
from jaxrl_llm.data.cells import WORD, common_prefix_length, is_blank
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.parts import traits
from jaxrl_llm.rewards.reporting import Noted, Score
from jaxrl_llm.rewards.response_text import answer_part, conclusion, last_block, last_box
from jaxrl_llm.runtime.worker_pool import check_timeout


def _check_gym(gym_task: Sequence[object], timeout: float) -> None:
    check_timeout(timeout)
    for task in gym_task:
        if is_blank(task):
            continue
        match = re.match(r"\('(\w+)', \{", task) if isinstance(task, str) else None
        if match is None:
            raise ConfigError(
                f"The column gym_task has {reprlib.repr(task)}, which does not describe a reasoning-gym task. Make the "
                "rows with jaxrl_llm.data.tasks:gym_tasks."
            )
        gym.check_task(match[1])


@traits(finds_own_text=True, parallel=True, check=_check_gym)
def gym_answer(
    responses: list[str], gym_task: Sequence[object], *, partial: bool = True, timeout: float = 5.0
) -> Noted:
    """Return the score, from 0 to 1, that a task's checker gives the last `<answer>` block, or else the answer part.

    The rows come from `jaxrl_llm.data.tasks.gym_tasks`, and a row without a task gives None. An empty answer gives 0,
    and so does an answer that makes the checker raise an exception, crash or time out.

    Args:
        partial: Whether to keep the partial credit that many checkers give.
        timeout: The seconds that the checker may take on one answer.
    """
    _check_gym(gym_task, timeout)
    jobs = list(zip(gym_task, map(conclusion, responses), strict=True))
    checkable = [(task, answer) for task, answer in jobs if answer and not is_blank(task)]
    replies = dict(zip(checkable, gym.workers.map("score", checkable, timeout), strict=True))

    def score(task: object, answer: str) -> Score:
        if is_blank(task):
            return None, ""
        if not answer:
            return 0.0, "no_answer"
        reply, note = replies[task, answer]
        if note:
            return 0.0, note
        result, error = reply
        if error:
            raise RuntimeError(
                f"reasoning-gym cannot score {reprlib.repr(task)} ({error}). "
                "Make the rows again with jaxrl_llm.data.tasks:gym_tasks."
            )
        if result is None:
            return 0.0, "malformed"
        return (result if partial else float(result >= 1)), ""

    return Noted(score(*job) for job in jobs)


def _check_continuation(first_words: int | None) -> None:
    if first_words is not None and first_words < 1:
        raise ConfigError(
            f"continuation's first_words is {first_words}, so no word would be scored. Set it to 1 or more, or "
            "leave it out."
        )


@traits(finds_own_text=True, parallel=True, check=_check_continuation)
def continuation(
    responses: list[str], continuation: Sequence[object], *, first_words: int | None = None
) -> list[float | None]:
    r"""Return 1 if the text goes on as the response predicts.

    This is the reward of reinforcement pre-training (Dong et al. 2025, arXiv:2506.08007, eq. 3). The prediction is the
    last `<answer>` block, else the last box, else the whole answer part. It must be one or more whole words that begin
    the column `continuation`. The paper compares tokens, but this reward compares words and ignores spacing.

    Args:
        first_words: If set, the score is instead the share of this many words that are right before the first mistake,
            whatever follows them. This suits a base model, which does not stop by itself.

    >>> continuation([r"\boxed{on the}", "on th", "on a"], ["on the mat."] * 3)
    [1.0, 0.0, 0.0]
    >>> continuation(["on the rug and slept"], ["on the mat."], first_words=4)
    [0.5]
    """
    _check_continuation(first_words)

    def score(response: str, truth: object) -> float | None:
        if is_blank(truth):
            return None
        text = answer_part(response)
        prediction = next(part for part in (last_block(text), last_box(text), text) if part is not None)
        predicted_words = WORD.findall(prediction)
        true_words = WORD.findall(str(truth))[:first_words]
        correct = common_prefix_length(predicted_words, true_words)
        if first_words:
            return correct / len(true_words)
        return float(0 < correct == len(predicted_words))

    return [score(response, truth) for response, truth in zip(responses, continuation, strict=True)]
