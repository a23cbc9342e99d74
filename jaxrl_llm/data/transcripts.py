"""What an environment is, and the record of an episode in one."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

Observation = str | list[dict[str, Any]]  # text, or messages
Stop = str | tuple[str, str]  # a pair's second string ends a turn only after its first


class Call(NamedTuple):
    """One use of a tool."""

    name: str  # empty if the call could not be read
    arguments: dict[str, Any]
    result: str  # or the error message
    failed: bool = False


class Step(NamedTuple):
    """An environment's answer to a turn."""

    observation: Observation | None = None  # text is a user's turn; None ends the episode
    reward: float | None = None  # for this turn
    inline: bool = False  # whether the text goes into the policy's own message, which the policy then continues
    calls: Sequence[Call] = ()


@runtime_checkable
class Environment(Protocol):
    """Each episode has an instance of its own. Either method may be `async`.

    It may also have `stop`, strings that end a turn; `tools`, schemas for the chat template; `rewarded`,
    false if it gives no reward; and `close()`.
    """

    def reset(self, *args: Any, **kwargs: Any) -> Observation | None:
        """Begin, and return the prompt, or None for the data's.

        It receives by keyword what it names: `prompt`, any column of the data, and `seed`. A group's episodes have one
        seed, and must return one prompt.
        """

    def step(self, action: str) -> Step:
        """Answer the text of the policy's turn."""


class Turn(NamedTuple):
    """What the policy wrote, and what came of it."""

    text: str
    observation: Observation | None = None  # None if the policy was told nothing
    reward: float | None = None
    calls: Sequence[Call] = ()


class Episode(NamedTuple):
    """One response of several turns, as a reward that names `episodes` gets it."""

    turns: Sequence[Turn]
    messages: Sequence[dict[str, Any]]  # all that follows the prompt
    failure: str = ""  # why the environment could not go on

    @property
    def calls(self) -> list[Call]:
        return [call for turn in self.turns for call in turn.calls]
