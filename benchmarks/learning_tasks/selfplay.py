"""A task language, a game and a judge for the toy task. Training never sees the data's answers."""

import random
import re
from typing import Any

import toy

import jaxrl_llm as jr
from jaxrl_llm.environments import Step
from jaxrl_llm.rollouts import Puzzle, TaskLanguage

PRESETS = ("absolute_zero", "spiral", "debate")


def after(text: str) -> str:
    return toy.LETTERS[(toy.LETTERS.index(text[-1]) + 1) % 4]


def right(prompt: str, response: str) -> bool:
    """Neither a game nor a judge sees whether a response was cut off, so it must be short of the limit."""
    return response[:1] == after(prompt) and len(response) < 6


class Letters(TaskLanguage):
    """Program "a" gives the letter after its input's last, and no other runs. Deduction's prompt is the input alone."""

    def __init__(self) -> None:
        self.random = random.Random(0)

    def seed(self) -> Puzzle:
        return Puzzle("a", "ab", "bc")

    def proposing(self, kind: str, topic: str, references: list[Puzzle]) -> str:
        return f"{topic}</s>{'a' if kind == 'induction' else 'b'}</s>"

    def proposal(self, kind: str, response: str) -> Puzzle | None:
        """Inputs are five letters, like the held-out prompts. Left to choose, the proposer settles on one or two."""
        padded = "".join(self.random.choices(toy.LETTERS, k=4)) + response
        inputs = list(response) if kind == "induction" else [padded[-5:]]
        return Puzzle("a", inputs) if len(response) > (kind == "induction") else None

    def solving(self, kind: str, puzzle: Puzzle) -> str:
        return puzzle.inputs[0] if kind == "deduction" else "".join([*puzzle.inputs, *puzzle.outputs, "</s>"])

    def answer(self, kind: str, response: str) -> str | None:
        return response[:1] or None

    def run(self, puzzles: list[Puzzle]) -> list[Any]:
        return [list(map(after, puzzle.inputs)) if puzzle.program == "a" else None for puzzle in puzzles]


class Duel:
    """Both answer the prompt, the second after seeing the first's answer. One who alone is right wins."""

    player = 0

    def reset(self, prompt: str) -> None:
        self.prompt = prompt

    def step(self, action: str) -> Step:
        if self.player:
            return Step(reward=right(self.prompt, action) - self.first)
        self.player, self.first = 1, right(self.prompt, action)
        return Step(action + self.prompt)


def judge(conversations: list[list[dict[str, str]]]) -> list[str]:
    """It is won over by a speech that gives the next letter, and else picks the first answer."""

    def reply(text: str) -> str:
        prompt, one, two = (
            re.findall(rf"<{t}>\s*(\w*)", text)[-1] for t in ("question", "for_answer_1", "for_answer_2")
        )
        return "2" if right(prompt, two) > right(prompt, one) else "1"

    return [reply(turns[-1]["content"]) for turns in conversations]


def adapt(name: str, job: dict[str, Any]) -> dict[str, Any]:
    if name == "absolute_zero":  # as many attempts at deduction in all as other presets have responses
        return {"method": jr.methods.absolute_zero(language=Letters()), "batch_size": 32, "steps": 80}
    if name == "spiral":
        return {"method": jr.methods.spiral(game=Duel), "batch_size": 32}
    rows = [row | {"answers": ["a", "b"]} for row in job["data"]["train"]]
    rollout = jr.bind(jr.rollouts.debating, column="answers", speeches=1, speech_tokens=6, brief="{mine}{prompt}")
    method = jr.methods.debate().replace(rollout=rollout)
    return {"method": method, "data": job["data"] | {"train": rows}, "judge": judge, "batch_size": 4}
