"""Tasks that need no labelled data: the quick start's, reasoning-gym's, and continuing a text."""

import functools
import itertools
import random
import re
from collections.abc import Sequence
from typing import Any

from jaxrl_llm.data import gym
from jaxrl_llm.data.cells import WORD
from jaxrl_llm.errors import ConfigError, suggest

__all__ = ["gym_environments", "gym_tasks", "right_city", "split_text", "who_lives_where"]  # configs name these

_PEOPLE = ("Anna", "Ben", "Clara", "David", "Emma", "Frank", "Grace", "Henry", "Julia", "Leo", "Maria", "Tom")
_CITIES = ("Paris", "Rome", "London", "Berlin", "Madrid", "Tokyo", "Cairo", "Boston", "Vienna", "Dublin")
_HELD_OUT = 128
_MOST_TASKS = 2**21  # of a seed and split
_CONTINUE = "Predict the next words of this text, and put them between <answer> and </answer>.\n\n{text}"
_ANSWER = "Put your final answer between <answer> and </answer>."


def who_lives_where(split: str = "train") -> list[dict[str, Any]]:
    """Rows such as "Anna lives in Paris. Ben lives in Rome. Where does Ben live?".

    No pair of facts in the 128 `test` rows appears in `train`, in either order. Half ask about each person.
    """
    if split not in ("train", "test"):
        raise ConfigError(f"who_lives_where has no split {split!r}. Choose train or test.")
    worlds = list(itertools.product(itertools.combinations(_PEOPLE, 2), itertools.permutations(_CITIES, 2)))
    chance = random.Random(0)
    chance.shuffle(worlds)
    rows = []
    for number, (people, cities) in enumerate(worlds[: _HELD_OUT + 1024]):
        facts = chance.sample(list(zip(people, cities, strict=True)), 2)
        (person, city), (_, other) = facts[number % 2], facts[1 - number % 2]
        story = " ".join(f"{name} lives in {place}." for name, place in facts)
        rows.append({"prompt": f"{story} Where does {person} live?", "city": city, "other_city": other})
    return rows[:_HELD_OUT] if split == "test" else rows[_HELD_OUT:]


def right_city(responses: list[str], truncated: list[bool], city: list[str], other_city: list[str]) -> list[float]:
    """1 if the reply names the right city and not the other, and then stops."""
    words = [re.findall(r"\w+", response) for response in responses]
    return [
        float(right in said and wrong not in said and not cut)
        for said, cut, right, wrong in zip(words, truncated, city, other_city, strict=True)
    ]


def gym_tasks(
    task: str,
    *,
    split: str = "train",
    size: int = 1000,
    seed: int = 0,
    instruction: str = _ANSWER,
    **settings: Any,
) -> list[dict[str, Any]]:
    """Rows of one of reasoning-gym's tasks, for the reward `gym_answer`. `settings` are the task's own."""
    if split not in ("train", "test"):
        raise ConfigError(f"gym_tasks has no split {split!r}. Choose train or test.")
    if not (1 <= size <= _MOST_TASKS and 0 <= seed < 1000):
        raise ConfigError(f"gym_tasks has size {size} and seed {seed}. Use 1 to {_MOST_TASKS}, and 0 to 999.")
    first = (2 * seed + (split == "test")) * _MOST_TASKS  # it seeds row n with seed + n, so near seeds share rows
    return _gym_rows(task, settings, first, size, instruction)


def gym_environments(tasks: Sequence[str]) -> list[dict[str, Any]]:
    """A row for each of reasoning-gym's tasks, which names it as an `environment` for the rollout `generated`."""
    return [
        gym_tasks(task, size=1)[0] | {"environment": task} for task in ([tasks] if isinstance(tasks, str) else tasks)
    ]


def gym_problem(task: str, level: int, seed: int) -> dict[str, Any] | None:
    """A row like those of `gym_tasks`, at a level of the task's curriculum. No seed is one of a `test` split's.

    Above level 0 it is None where the task cannot make one.
    """
    block, place = divmod(seed, _MOST_TASKS)
    try:
        return _gym_rows(task, _gym_level(task, level), (2 * (block % 1000)) * _MOST_TASKS + place, 1, _ANSWER)[0]
    except ConfigError:
        if level == 0:
            raise
        return None


@functools.cache
def _gym_level(task: str, level: int) -> dict[str, Any]:
    gym_tasks(task, size=1)  # which explains a wrong name, or a missing extra
    settings = gym.workers.call("settings", (task, level), 0)[0]
    if settings is None:
        raise ConfigError(f"reasoning-gym has no usable curriculum for the task {task}. Choose another.")
    return settings


def _gym_rows(task: str, settings: dict[str, Any], seed: int, size: int, instruction: str) -> list[dict[str, Any]]:
    return [
        {"prompt": f"{question.rstrip()}\n\n{instruction}".rstrip(), "gym_solution": answer, "gym_task": entry}
        for question, answer, entry in gym.generate(task, settings, seed, size)
    ]


def split_text(
    row: dict[str, Any],
    *,
    column: str = "text",
    cuts: int = 1,
    sentences: bool = False,
    min_words: int = 8,
    max_words: int = 256,
    next_words: int = 64,
    template: str = _CONTINUE,
) -> list[dict[str, str]]:
    """For `data.map`: a text as `prompt` and `continuation`, for the reward `continuation`.

    Args:
        cuts: How many rows to make of it at most. The places are random, and depend on the text alone.
        sentences: Whether to cut only where a sentence or line starts, as RLPT does (Li et al. 2025, arXiv:2509.19249).
        min_words: The fewest words before a cut. A shorter text is dropped. A punctuation mark counts as a word.
        max_words: The most words that a prompt shows.
        next_words: The most words of a continuation.
        template: The prompt, with `{text}` for the words before the cut.

    >>> split_text({"text": "It rained. We left."}, sentences=True, min_words=1, template="{text}")
    [{'prompt': 'It rained.', 'continuation': 'We left.'}]
    """
    if min(cuts, min_words, max_words, next_words) < 1 or "{text}" not in template:
        raise ConfigError("split_text needs cuts and numbers of words of 1 or more, and {text} in its template")
    if column not in row:
        raise ConfigError(f"split_text finds no column {column!r}. {suggest(column, row)}")
    text = "" if row[column] is None else str(row[column])
    words = list(WORD.finditer(text))

    def may_cut(place: int) -> bool:
        gap, before = text[words[place - 1].end() : words[place].start()], words[place - 1][0]
        ended = "\n" in gap or before in "。！？" or (before in ".!?।" and bool(gap))  # noqa: RUF001
        return words[place][0][0].isalnum() and (ended or not sentences)

    places = list(filter(may_cut, range(min_words, len(words))))
    chosen = random.Random(text.encode(errors="replace")).sample(places, min(cuts, len(places)))
    return [
        {
            "prompt": template.replace("{text}", text[words[max(cut - max_words, 0)].start() : words[cut - 1].end()]),
            "continuation": text[words[cut].start() : words[min(cut + next_words, len(words)) - 1].end()],
        }
        for cut in sorted(chosen)
    ]
