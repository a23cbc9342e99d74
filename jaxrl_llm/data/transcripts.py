"""This module defines the protocol for environments, and the records that describe an episode."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

Observation = str | list[dict[str, Any]]  # An observation is text or a list of messages.
Stop = str | tuple[str, str]  # In a pair of stop strings, the second ends a turn only after the first has appeared.


class Call(NamedTuple):
    """One tool call and its result.

    Attributes:
        name: The tool's name, or an empty string if the call could not be parsed.
        arguments: The arguments that the model gave.
        result: The tool's output, with `[image]` for each image, or the error message if the call failed.
        failed: Whether the call failed.
    """

    name: str
    arguments: dict[str, Any]
    result: str
    failed: bool = False


class Step(NamedTuple):
    """An environment's reply to one turn of the policy.

    Attributes:
        observation: What the policy sees next. Text, a PIL image or a list of content parts becomes a user turn.
            Messages are added as they are, and None ends the episode.
        reward: The reward for this turn, if there is one.
        inline: Whether the text is inserted into the policy's own message, which the policy then continues.
        calls: The tool calls that were run for this turn.
    """

    observation: Any = None  # Once the step has been read, this is an `Observation` or None.
    reward: float | None = None
    inline: bool = False
    calls: Sequence[Call] = ()


@runtime_checkable
class Environment(Protocol):
    """The protocol for a multi-turn environment. Each episode has its own instance, and either method may be `async`.

    An environment may also have `stop` (strings that end a turn), `tools` (schemas for the chat template), `rewarded`
    (False if it gives no reward), `columns` (the dataset's columns that it reads beyond those that `reset` names) and a
    `close()` method.
    """

    def reset(self, *args: Any, **kwargs: Any) -> Observation | None:
        """Start an episode and return its prompt, or return None to use the dataset's prompt. It may have images.

        The method receives, by keyword, whichever of these it names: `prompt`, `seed` and any column of the data. All
        the episodes of a group get the same seed, and must return the same prompt.
        """

    def step(self, action: str) -> Step:
        """Return the environment's reply to `action`, which is the text of the policy's turn."""


class Turn(NamedTuple):
    """One turn of the policy, with the observation, reward and tool calls that followed it."""

    text: str
    observation: Observation | None = None  # This is None if the policy received no observation.
    reward: float | None = None
    calls: Sequence[Call] = ()


class Episode(NamedTuple):
    """One multi-turn response. A reward function receives these records if it has a parameter `episodes`."""

    turns: Sequence[Turn]
    messages: Sequence[dict[str, Any]]  # These are all the messages after the prompt.
    failure: str = ""  # If the environment could not continue, this says why.
    environment: Any = None  # While the episode is scored, this is its environment, if this process played it.

    @property
    def calls(self) -> list[Call]:
        """Return the tool calls of all the turns, in order."""
        return [call for turn in self.turns for call in turn.calls]
