"""Reading a judge's reply: a bare label, the log-probs of one, or a verdict after reasoning.

What a reward may ask of a judge, and the judge that is a Python function.
"""

import abc
import dataclasses
import math
import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from jaxrl_llm.errors import RewardError
from jaxrl_llm.parts import name_of
from jaxrl_llm.runtime.waiting import waiting_for

_AFTER_VERDICT = r"(?:[\s*_.!]|</\w+>)*+"  # no quotation mark
_ENDING = 80  # characters in which no other verdict may stand, as in RM-R1's reward


class Token(NamedTuple):
    """One that a server wrote, and the log-probs of the likeliest at its place, with its own among them."""

    text: str
    options: Mapping[str, float]


def said(reply: str) -> str:
    """What follows the judge's own thinking. Nothing does, if that is never closed."""
    text = reply.rpartition("</think>")[2]
    return "" if "<think>" in text else text.strip()


def is_still_thinking(reply: str) -> bool:
    """Return whether the reply ends inside a think block."""
    return "<think>" in reply.rpartition("</think>")[2]


def written_chances(reply: str, labels: Sequence[str]) -> list[float] | None:
    """1 for the label that is the reply's first line. A word may also be followed by a comma or a stop, and more.

    >>> [written_chances(reply, ["1", "10"]) for reply in ("**10**/10", "1.", "1. First", "1 or 10")]
    [[0.0, 1.0], [1.0, 0.0], None, None]
    """
    line = re.sub(r"[*_]", "", said(reply).partition("\n")[0]).strip().casefold()
    tails = [r"(?:[.,!].*)?" if label.isalpha() else r"(?:/\d+)?\.?" for label in labels]
    found = [re.fullmatch(re.escape(label.casefold()) + tail, line) for label, tail in zip(labels, tails, strict=True)]
    return [float(bool(match)) for match in found] if sum(map(bool, found)) == 1 else None


def token_chances(tokens: Sequence[Token], labels: Sequence[str]) -> list[float] | None:
    """Follows the written tokens for as long as they may become a label. At each, the others take their share.

    A "1" that was not written may have gone on to "10". It is left out, unless "10" is seen to be a token itself.
    """
    names, weights = [label.casefold() for label in labels], [0.0] * len(labels)
    start = max((place + 1 for place, token in enumerate(tokens) if "</think>" in token.text), default=0)
    prefix, reach = "", 1.0

    def bare(text: str) -> str:
        return text.lstrip(" \n\t*_").casefold()

    def longer(text: str) -> set[str]:
        return {name for name in names if name != text and name.startswith(text)}

    for token in tokens[start:]:
        if not prefix and not bare(token.text):
            continue
        seen = {bare(prefix + option) for option in token.options}
        for option, logp in token.options.items():
            text, chance = bare(prefix + option), reach * math.exp(min(logp, 0.0))
            word = re.match(r"\w*", text)[0]  # type: ignore[index]
            ended = word != text or text == prefix  # an end token has no text, or is spelled as a tag
            if option == token.text and longer(text) and not ended:
                continue
            if word in names and (ended or longer(word) <= seen):
                weights[names.index(word)] += chance
        text = bare(prefix + token.text)
        if not longer(text) or text == prefix:
            break
        prefix, reach = text, reach * math.exp(min(token.options[token.text], 0.0))
    else:
        if prefix in names:  # the server did not list the end token
            weights[names.index(prefix)] += reach
    return [weight / sum(weights) for weight in weights] if sum(weights) > 0 else None


def verdict_pattern(form: str, labels: Sequence[str]) -> str:
    """Matches `form` with a label, its one group, in place of the `{}`. To be used ignoring case."""
    before, after = (r"\s*+".join(map(re.escape, part.split())) for part in form.split("{}"))
    return rf"{before}\s*+({'|'.join(map(re.escape, labels))})(?!\w|\.\d)\s*+{after}"


def verdict(reply: str, form: str, labels: Sequence[str]) -> int | None:
    """The place in `labels` of the verdict that ends the reply, unless another stands just before it.

    >>> replies = "So: **[[b]]**", "[[A]] or [[B]]", 'It says "[[A]]"', "[[A]], I think"
    >>> [verdict(reply, "[[{}]]", ["A", "B"]) for reply in replies]
    [1, None, None, None]
    """
    text = said(reply)
    found = list(re.finditer(verdict_pattern(form, labels), text, re.IGNORECASE))
    if not found or not re.fullmatch(_AFTER_VERDICT, text[found[-1].end() :]):
        return None
    if text[: found[-1].start()].rpartition("\n")[2].lstrip().startswith(">"):  # a quotation, in Markdown
        return None
    named = {match[1].casefold() for match in found if match.start() >= found[-1].end() - _ENDING}
    names = [label.casefold() for label in labels]
    return names.index(min(named)) if len(named) == 1 and named <= set(names) else None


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
