"""Answering twice."""

import math
from typing import Any

from jaxrl_llm.environments.calls import awaited
from jaxrl_llm.environments.protocol import Step
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.parts import Part, name_of, required
from jaxrl_llm.rewards.entries import Reward
from jaxrl_llm.rewards.failures import NOT_THE_RESPONSES_FAULT

_AGAIN = "Check your answer above, which may or may not be right. Then give your final answer in full."


class SelfCorrection:
    """The policy answers, is asked to check itself with no hint of whether it was right, and answers again.

    The run's rewards see the second answer. With a `reward` of its own, the turns get r1 and r2 + bonus * (r2 - r1).
    """

    def __init__(self, *, reward: Part | None = None, bonus: float = 0.0, instruction: str = _AGAIN) -> None:
        if bonus and reward is None:
            raise ConfigError("SelfCorrection's bonus compares the two answers. Set its reward, or leave bonus out.")
        self.reward, self.rewarded, self.bonus, self.instruction = reward, reward is not None, bonus, instruction
        self.columns = [name for name in required(reward) if name not in _TEXTS] if reward else []

    def reset(self, prompt: Any, **row: Any) -> None:
        self.prompt, self.row, self.scores = prompt, row, list[float | None]()

    def step(self, action: str) -> Step:
        self.scores.append(self._score(action))
        if len(self.scores) == 1:
            return Step(self.instruction, self.scores[0])
        first, second = self.scores
        return Step(None, second if first is None or second is None else second + self.bonus * (second - first))

    def _score(self, text: str) -> float | None:
        """None too for a prompt that has no row, outside training."""
        if self.reward is None or not self.row.keys() >= set(self.columns):
            return None
        completion = text if isinstance(self.prompt, str) else [{"role": "assistant", "content": text}]
        offered = self.row | dict(zip(_TEXTS, (self.prompt, completion, text), strict=True))
        names = Reward(name_of(self.reward), self.reward).receives(list(offered))
        scores = awaited(self.reward(**{name: [offered[name]] for name in names}))
        (score,) = scores
        (note,) = getattr(scores, "notes", [""])
        if score is None and note and note not in NOT_THE_RESPONSES_FAULT:  # The episode then gets the worst score.
            raise RuntimeError(f"the reward could not score the answer ({note})")
        return None if score is None or math.isnan(score) else float(score)


_TEXTS = ("prompts", "completions", "responses")
