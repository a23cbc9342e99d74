"""Games of two players: environments with a player to move.

Answering twice.
"""

import math
import random
import re
from typing import Any, Protocol, runtime_checkable

from jaxrl_llm.data.transcripts import Environment, Step
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.parts import Part, name_of, spec_of
from jaxrl_llm.rewards.failures import NOT_THE_RESPONSES_FAULT
from jaxrl_llm.rewards.response_text import answer_part
from jaxrl_llm.rewards.specification import Reward
from jaxrl_llm.rollouts.tool_calls import awaited


@runtime_checkable
class Game(Environment, Protocol):
    """Player 0 moves first, and `reset` returns its prompt.

    A step's observation is for the `player` who moves next, and the first that player 1 gets is its prompt. A step's
    reward is the mover's, and the other player gets minus that.
    """

    player: int


_CARDS = ("jack", "queen", "king")
_RULES = (
    "We play {} hand(s) of Kuhn poker, and whoever then has more chips wins. The deck is a jack, a queen and a king, "
    "from low to high. In a hand we each put in a chip and get a card, and we take turns to open. You check, or bet "
    "a chip; after a bet, the other player calls or folds. Unless one of us folds, the higher card takes the pot. End "
    "each reply with your move in square brackets. Any other reply loses the game.\n"
)


class KuhnPoker:
    """Kuhn's poker, for 1 to the player with more chips after `hands`, or 0 for a tie. An illegal move loses."""

    def __init__(self, *, hands: int = 4) -> None:
        if hands < 1:
            raise ConfigError(f"KuhnPoker's hands is {hands}. It must be 1 or more.")
        self.hands, self.player = hands, 0

    def reset(self, seed: int) -> str:
        self.random, self.hand, self.lead = random.Random(seed), 0, 0  # player 0's chips, less those it began with
        self.unseen = [[_RULES.format(self.hands)] for _ in range(2)]
        self._deal()
        return self._news()

    def step(self, action: str) -> Step:
        mover, move = self.player, ["", *re.findall(r"\[(check|bet|call|fold)\]", answer_part(action).lower())][-1]
        if move not in self._legal:
            return Step(reward=-1.0)
        self.moves.append(move)
        self.player = 1 - mover
        self.unseen[self.player].append(f"I {move}.")
        if move in ("call", "fold") or self.moves == ["check", "check"]:
            self._settle(move)
            if self.hand == self.hands:
                return Step(reward=float((self.lead > 0) - (self.lead < 0)) * (-1 if mover else 1))
            self._deal()
        return Step(self._news())

    @property
    def _legal(self) -> tuple[str, str]:
        return ("call", "fold") if "bet" in self.moves else ("check", "bet")

    def _deal(self) -> None:
        self.cards, self.moves, self.player = self.random.sample(range(3), 2), list[str](), self.hand % 2
        self.hand += 1
        for lines, card in zip(self.unseen, self.cards, strict=True):
            lines.append(f"Hand {self.hand}: you have the {_CARDS[card]}.")

    def _settle(self, move: str) -> None:
        winner = self.player if move == "fold" else int(self.cards[1] > self.cards[0])
        self.lead += (2 if move == "call" else 1) * (-1 if winner else 1)
        for player, lines in enumerate(self.unseen):
            shown = "" if move == "fold" else f"I had the {_CARDS[self.cards[1 - player]]}. "
            chips = -self.lead if player else self.lead
            lines.append(f"{shown}{'You' if player == winner else 'I'} take the pot. You stand at {chips:+} chips.")

    def _news(self) -> str:
        lines, self.unseen[self.player] = self.unseen[self.player], []
        return "\n".join([*lines, "Your move: [{}] or [{}].".format(*self._legal)])


_AGAIN = "Check your answer above, which may or may not be right. Then give your final answer in full."


class SelfCorrection:
    """The policy answers, is asked to check itself with no hint of whether it was right, and answers again.

    The run's rewards see the second answer. With a `reward` of its own, the turns get r1 and r2 + bonus * (r2 - r1).
    """

    def __init__(self, *, reward: Part | None = None, bonus: float = 0.0, instruction: str = _AGAIN) -> None:
        if bonus and reward is None:
            raise ConfigError("SelfCorrection's bonus compares the two answers. Set its reward, or leave bonus out.")
        self.reward, self.rewarded, self.bonus, self.instruction = reward, reward is not None, bonus, instruction
        self.columns = [name for name in spec_of(reward).required if name not in _TEXTS] if reward else []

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
