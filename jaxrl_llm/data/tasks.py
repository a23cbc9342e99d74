"""This module provides tasks that need no labelled data: the quick start's, reasoning-gym's, and text continuation."""

import functools
import itertools
import random
import re
from collections.abc import Sequence
from typing import Any

from jaxrl_llm.data import gym
from jaxrl_llm.data.cells import WORD
from jaxrl_llm.data.readers import Row
from jaxrl_llm.errors import ConfigError, suggest

# Configs refer to these functions by name.
__all__ = ["gym_environments", "gym_tasks", "right_city", "split_text", "who_lives_where"]

_PEOPLE = ("Anna", "Ben", "Clara", "David", "Emma", "Frank", "Grace", "Henry", "Julia", "Leo", "Maria", "Tom")
_CITIES = ("Paris", "Rome", "London", "Berlin", "Madrid", "Tokyo", "Cairo", "Boston", "Vienna", "Dublin")
_TEST_ROWS = 128
_TRAIN_ROWS = 1024
_SEED_BLOCK = 2**21  # Each seed and split of `gym_tasks` has its own block of this many reasoning-gym seeds.
_CONTINUATION_PROMPT = "Predict the next words of this text, and put them between <answer> and </answer>.\n\n{text}"
_ANSWER_INSTRUCTION = "Put your final answer between <answer> and </answer>."


def who_lives_where(split: str = "train") -> list[Row]:
    """Return the quick start's rows, such as "Anna lives in Paris. Ben lives in Rome. Where does Ben live?".

    No pair of facts in the 128 `test` rows appears in `train`, in either order. Half of the rows ask about the first
    person, and half about the second.
    """
    if split not in ("train", "test"):
        raise ConfigError(f"who_lives_where has no split {split!r}. Choose train or test.")
    worlds = list(itertools.product(itertools.combinations(_PEOPLE, 2), itertools.permutations(_CITIES, 2)))
    rng = random.Random(0)
    rng.shuffle(worlds)
    rows = []
    for number, (people, cities) in enumerate(worlds[: _TEST_ROWS + _TRAIN_ROWS]):
        facts = rng.sample(list(zip(people, cities, strict=True)), 2)
        person, city = facts[number % 2]
        _, other_city = facts[1 - number % 2]
        story = " ".join(f"{name} lives in {place}." for name, place in facts)
        rows.append({"prompt": f"{story} Where does {person} live?", "city": city, "other_city": other_city})
    return rows[:_TEST_ROWS] if split == "test" else rows[_TEST_ROWS:]


def right_city(responses: list[str], truncated: list[bool], city: list[str], other_city: list[str]) -> list[float]:
    """Return 1 for each response that names the right city, does not name the other city, and is not truncated."""
    rewards = []
    for response, is_truncated, right, wrong in zip(responses, truncated, city, other_city, strict=True):
        words = re.findall(r"\w+", response)
        rewards.append(float(right in words and wrong not in words and not is_truncated))
    return rewards


def gym_tasks(
    task: str,
    *,
    split: str = "train",
    size: int = 1000,
    seed: int = 0,
    instruction: str = _ANSWER_INSTRUCTION,
    **settings: Any,
) -> list[Row]:
    """Return rows of a reasoning-gym task, for the reward `gym_answer`. `settings` are passed on to the task."""
    if split not in ("train", "test"):
        raise ConfigError(f"gym_tasks has no split {split!r}. Choose train or test.")
    if not (1 <= size <= _SEED_BLOCK and 0 <= seed < 1000):
        raise ConfigError(
            f"gym_tasks has size {size} and seed {seed}. Use 1 to {_SEED_BLOCK} for size, and 0 to 999 for seed."
        )
    # reasoning-gym seeds row n with seed + n, so nearby seeds would share rows. Separate blocks prevent that.
    first = (2 * seed + (split == "test")) * _SEED_BLOCK
    return _gym_rows(task, settings, first, size, instruction)


def gym_environments(tasks: Sequence[str]) -> list[Row]:
    """Return one row for each reasoning-gym task, which names the task in `environment` for the rollout `generated`."""
    names = [tasks] if isinstance(tasks, str) else tasks
    return [gym_tasks(task, size=1)[0] | {"environment": task} for task in names]


def gym_problem(task: str, level: int, seed: int) -> Row | None:
    """Return one row like those of `gym_tasks`, at a `level` of the task's curriculum.

    The row's seed is never one that a `test` split uses. Above level 0, the result is None if the task cannot generate
    a problem.
    """
    block, offset = divmod(seed, _SEED_BLOCK)
    training_seed = 2 * (block % 1000) * _SEED_BLOCK + offset
    try:
        return _gym_rows(task, _gym_level_settings(task, level), training_seed, 1, _ANSWER_INSTRUCTION)[0]
    except ConfigError:
        if level == 0:
            raise
        return None


@functools.cache
def _gym_level_settings(task: str, level: int) -> dict[str, object]:
    """Return the settings of a task at a level of its curriculum."""
    gym_tasks(task, size=1)  # This raises a helpful error for an unknown task or a missing extra.
    settings = gym.workers.call("settings", (task, level), 0)[0]
    if settings is None:
        raise ConfigError(f"reasoning-gym has no usable curriculum for the task {task}. Choose another.")
    return settings


def _gym_rows(task: str, settings: dict[str, object], seed: int, size: int, instruction: str) -> list[Row]:
    return [
        {"prompt": f"{question.rstrip()}\n\n{instruction}".rstrip(), "gym_solution": answer, "gym_task": entry}
        for question, answer, entry in gym.generate(task, settings, seed, size)
    ]


def split_text(
    row: Row,
    *,
    column: str = "text",
    cuts: int = 1,
    sentences: bool = False,
    min_words: int = 8,
    max_words: int = 256,
    next_words: int = 64,
    template: str = _CONTINUATION_PROMPT,
) -> list[dict[str, str]]:
    """Split a row's text into `prompt` and `continuation`. Use it as `data.map`, with the reward `continuation`.

    Args:
        column: The column that holds the text.
        cuts: The most rows to make from one text. The cut points are random, and depend only on the text.
        sentences: Whether to cut only where a sentence or line starts, as RLPT does (Li et al. 2025, arXiv:2509.19249).
        min_words: The fewest words before a cut. A shorter text is dropped. A punctuation mark counts as a word.
        max_words: The most words that a prompt shows.
        next_words: The most words in a continuation.
        template: The prompt, with `{text}` in place of the words before the cut.

    >>> split_text({"text": "It rained. We left."}, sentences=True, min_words=1, template="{text}")
    [{'prompt': 'It rained.', 'continuation': 'We left.'}]
    """
    if min(cuts, min_words, max_words, next_words) < 1 or "{text}" not in template:
        raise ConfigError(
            f"split_text has {cuts=}, {min_words=}, {max_words=}, {next_words=} and {template=}. "
            "It needs cuts and numbers of words of 1 or more, and {text} in its template."
        )
    if column not in row:
        raise ConfigError(f"split_text finds no column {column!r}. {suggest(column, row)}")
    text = "" if row[column] is None else str(row[column])
    words = list(WORD.finditer(text))

    def may_cut(index: int) -> bool:
        gap = text[words[index - 1].end() : words[index].start()]
        before = words[index - 1][0]
        starts_sentence = "\n" in gap or before in "。！？" or (before in ".!?।" and bool(gap))  # noqa: RUF001
        return words[index][0][0].isalnum() and (starts_sentence or not sentences)

    cut_points = list(filter(may_cut, range(min_words, len(words))))
    chosen = random.Random(text.encode(errors="replace")).sample(cut_points, min(cuts, len(cut_points)))
    rows = []
    for cut in sorted(chosen):
        first_word = words[max(cut - max_words, 0)]
        last_word = words[min(cut + next_words, len(words)) - 1]
        prompt = template.replace("{text}", text[first_word.start() : words[cut - 1].end()])
        rows.append({"prompt": prompt, "continuation": text[words[cut].start() : last_word.end()]})
    return rows
