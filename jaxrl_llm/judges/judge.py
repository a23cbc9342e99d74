"""What a reward may ask of a judge, and the judge that is a Python function."""

import abc
import dataclasses
import re
import reprlib
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

from jaxrl_llm.errors import RewardError
from jaxrl_llm.judges.reading import is_still_thinking, written_chances
from jaxrl_llm.parts import name_of
from jaxrl_llm.waiting import waiting_for

Conversation = list[dict[str, str]]


class Reply(NamedTuple):
    """A judge's answer to one conversation; or None, and a note that says why. Text that was cut short has both."""

    value: Any
    note: str = ""


THINKING_TOKENS = 4096  # that a judge which thinks first may use, beyond the limit of its reply
UNREADABLE = Reply(None, "unreadable")


class Judge(abc.ABC):
    """Each call takes a batch of conversations, and returns a reply to each. A subclass needs only `write`."""

    on_mesh: ClassVar[bool] = False  # whether all hosts must call it together

    @abc.abstractmethod
    def write(
        self,
        conversations: Sequence[Conversation],
        *,
        max_new_tokens: int = 512,
        temperature: float = 0.0,
        top_p: float = 1.0,
        draw: int = 0,
    ) -> list[Reply]:
        """The next turn's text, noted "cut" if it hit the limit. Another `draw` gives other samples."""

    def chances(self, conversations: Sequence[Conversation], labels: Sequence[str]) -> list[Reply]:
        """For each of `labels`, the chance that it is the reply, given that one of them is. Case is ignored."""
        replies = list(self.write(conversations, max_new_tokens=16))
        if thinking := [n for n, (text, note) in enumerate(replies) if note == "cut" and is_still_thinking(text or "")]:
            longer = self.write([conversations[n] for n in thinking], max_new_tokens=16 + THINKING_TOKENS)
            for n, reply in zip(thinking, longer, strict=True):
                replies[n] = reply
        return [reply if reply.value is None else readable(written_chances(reply.value, labels)) for reply in replies]

    def length(self, text: str) -> int:
        """In tokens. Without a tokenizer, each word, digit and sign counts as one."""
        return len(re.findall(r"[^\W\d]+|\S", text))


def readable(value: Any) -> Reply:
    return UNREADABLE if value is None else Reply(value)


@dataclasses.dataclass(frozen=True)
class Function(Judge):
    """A function from a list of conversations to as many texts, with None where it failed. It samples as it likes.

    >>> Function(lambda conversations: ["Yes.", "Hmm"]).chances([[], []], ["yes", "no"])
    [Reply(value=[1.0, 0.0], note=''), Reply(value=None, note='unreadable')]
    """

    function: Callable[[list[Conversation]], Sequence[str | None]]

    def write(self, conversations: Sequence[Conversation], **_: Any) -> list[Reply]:  # type: ignore[override]
        count = len(conversations)
        with waiting_for(f"the judge {name_of(self.function)}"):
            texts = self.function([list(map(dict, each)) for each in conversations]) if count else []
        if not (isinstance(texts, list | tuple) and len(texts) == count) or not all(
            isinstance(text, str | None) for text in texts
        ):
            raise RewardError(
                f"Judge {name_of(self.function)} returned {reprlib.repr(texts)} for {count} conversations. "
                f"It must return a list of {count} items, each text or None."
            )
        return [Reply(text, "failed" if text is None else "") for text in texts]
