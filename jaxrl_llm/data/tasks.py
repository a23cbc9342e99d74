"""The quick start's task, generated so that nothing need be downloaded."""

import itertools
import random
import re
from typing import Any

from jaxrl_llm.errors import ConfigError

_PEOPLE = ("Anna", "Ben", "Clara", "David", "Emma", "Frank", "Grace", "Henry", "Julia", "Leo", "Maria", "Tom")
_CITIES = ("Paris", "Rome", "London", "Berlin", "Madrid", "Tokyo", "Cairo", "Boston", "Vienna", "Dublin")
_HELD_OUT = 128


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
