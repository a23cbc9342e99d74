"""A task language, a game and a judge in which any text makes sense."""

import dataclasses
import zlib

from jaxrl_llm.environments import Step
from jaxrl_llm.rollouts import Puzzle, TaskLanguage

PRESETS = ["absolute_zero", "debate", "spiral"]


def bit(text):
    return zlib.crc32(text.encode()) % 2


@dataclasses.dataclass(frozen=True)
class Parity(TaskLanguage):
    """A program's output is one bit of a hash of it and its input."""

    def seed(self):
        return Puzzle("p", "ab", [str(bit("pa")), str(bit("pb"))])

    def proposing(self, kind, topic, references):
        return f"{kind[0]} {topic} {' '.join(each.program for each in references)}"

    def proposal(self, kind, response):
        return Puzzle(response[0], [response, response[1:]][: 1 + (kind == "induction")]) if response[1:] else None

    def solving(self, kind, puzzle):
        return " ".join([kind[0], puzzle.program, *puzzle.inputs, *puzzle.outputs])

    def answer(self, kind, response):
        return str(bit(response)) if kind == "deduction" else response or None

    def run(self, puzzles):
        return [[str(bit(puzzle.program + text)) for text in puzzle.inputs] for puzzle in puzzles]


class Echo:
    """Each is told the start of the other's move. The third move ends it."""

    def __init__(self):
        self.player, self.moves = 0, []

    def reset(self, prompt, seed):
        return f"{prompt} {seed % 7}"

    def step(self, action):
        self.moves.append(action)
        self.player = 1 - self.player
        return Step(f"{action[:1]}?") if len(self.moves) < 3 else Step(reward=2.0 * bit("".join(self.moves)) - 1)


def judge(conversations):
    return [str(1 + bit(turns[-1]["content"])) for turns in conversations]


def own(name, job):
    settings = {
        "absolute_zero": {"language": Parity(), "samples": 4, "fill": 1},
        "spiral": {"game": Echo, "max_turn_tokens": 3},
        "debate": {"speeches": 1, "brief": "{mine}"},
    }
    changes = {"method": job["method"] | {"rollout": job["method"]["rollout"] | settings[name]}}
    if name == "absolute_zero":
        changes["rollout"] = job["rollout"] | {"group_size": 1, "stop": list("aeiou")}
    if name == "debate":
        rows = [row | {"answers": ["yes", "no"]} for row in job["data"]["train"]]
        changes |= {"data": job["data"] | {"train": rows}, "judge": judge}
    return changes
