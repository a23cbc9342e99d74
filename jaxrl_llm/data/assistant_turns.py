"""What the model must write for each of the assistant's turns, and the prompt behind which it must write it.

The rule is that a trained turn stands behind exactly the prompt that generation would see, and holds all of its
message's text, reasoning and calls. A conversation that cannot be rendered so is refused.

The ids to append to a response so that the policy sees something new, with all before them left as it is.
"""

import dataclasses
import re
import reprlib
from collections.abc import Mapping
from typing import Any

from jaxrl_llm.data.cells import common_length
from jaxrl_llm.data.chat_templates import BREAK, CALL_ID, STAND_IN, Renderer, continuing_ids, escaped, marker_pattern
from jaxrl_llm.data.conversations import REASONING, Message
from jaxrl_llm.errors import ConfigError

_OPEN = "<think>"
_CLOSE = "</think>"
_INLINE = re.compile(rf".*?{_CLOSE}\s*", re.DOTALL)
_HALF_MARKER = re.compile(r"[<\[][^<>\[\]\s]{0,64}\Z")  # Two renderings may part in the middle of a marker.
_OPENING = 64  # The most characters that open a turn.
_OTHER_TEMPLATE = "Change that turn, or set data.template."


@dataclasses.dataclass(frozen=True)
class Conversation:
    """Messages that are ready to render.

    Attributes:
        render: The model's renderer.
        messages: All the turns, with special tokens' text escaped.
        arguments: The row's variables for the template.
        added: How many of the first turns are not among the row's messages, as a system prompt may be.
    """

    render: Renderer
    messages: list[Message]
    arguments: Mapping[str, Any]
    added: int = 0

    def check_shown(self, turns: int, opening: bool = True) -> None:
        """Refuse if the template leaves out any of the first `turns` turns.

        As history, the assistant's reasoning and its text beside a call may go, as they do in generation.
        """
        for lost in self.render.lost(self.messages[:turns], self.arguments, opening):
            if lost.is_call:
                raise self._refusal(lost.turn, "leaves out one of its calls", _OTHER_TEMPLATE)
            if not self.messages[lost.turn].get("tool_calls"):
                raise self._refusal(lost.turn, "leaves it out", "Give it another role, or set data.template.")

    def check_whole(self, text: str) -> None:
        """Refuse unless `text`, which renders all the turns at once, has all that the assistant wrote."""
        for turn, message in enumerate(self.messages):
            if message["role"] == "assistant" and not _holds(text, message):
                advice = "Choose a method that trains the assistant's turns, such as sft, or set data.template."
                raise self._refusal(turn, "leaves out its reasoning or text when all turns stand together", advice)

    def prompt(self, turn: int) -> str:
        """Return what generation would see before a turn."""
        return self.render.opened(self.messages[:turn], self.arguments)

    def target(self, turn: int, prompt: str) -> str:
        """Return what the model must write for a turn behind its `prompt`, up to the token that ends it."""
        message = self.messages[turn]
        if _thinking_and_answer(message)[0] and prompt.rstrip().endswith(_CLOSE):
            raise self._thinking_refusal(turn)
        whole = self._ending_with(turn, message)
        opened = prompt if whole.startswith(prompt) else self._opening_in_finished(turn, prompt)
        written = whole[len(opened) :]
        if not (whole.startswith(opened) and _holds(written, message) and _fits_thinking(prompt, written, message)):
            written = self._assembled(turn, prompt)
        if not _holds(written, message):
            raise self._refusal(turn, "leaves out its text", _OTHER_TEMPLATE)
        lost = self.render.lost(self.messages[: turn + 1], self.arguments, False) if message.get("tool_calls") else ()
        if (turn, True) in lost:
            raise self._refusal(turn, "leaves out one of its calls", _OTHER_TEMPLATE)
        return self._to_its_end(written, message)

    def completion(self, prompt: str, text: str) -> str:
        """Return what the model must write to finish the last turn, which is the assistant's, with `text`."""
        turn = len(self.messages) - 1
        finished = self.messages[turn] | {"content": self.messages[turn]["content"] + text}
        whole = self._ending_with(turn, finished)
        said = {"role": "assistant", "content": text}
        written = whole[len(prompt) :]
        if not (whole.startswith(prompt) and _holds(written, said)):
            written = text + self._ending_with(turn, said | {"content": STAND_IN}).partition(STAND_IN)[2]
        return self._to_its_end(written, said)

    def _opening_in_finished(self, turn: int, prompt: str) -> str:
        """Return a finished conversation up to where its last turn is opened as the prompt opens it.

        That differs from the prompt if the template writes the history otherwise once the turn is there. If the turn's
        opening differs too, it returns the prompt.
        """
        markers = marker_pattern(self.render.tokenizer).finditer(prompt, max(len(prompt) - _OPENING, 0))
        ending = prompt[max((found.start() for found in markers), default=-8) :]
        before, found, after = self._head(turn).rpartition(ending)
        is_last = found and len(after) <= _OPENING and self.messages[turn - 1]["content"].strip() not in after
        return before + found if is_last else prompt

    def _head(self, turn: int) -> str:
        """Return all that the template writes before the text of a plain turn, when that is the last."""
        return self._ending_with(turn, {"role": "assistant", "content": STAND_IN}).partition(STAND_IN)[0]

    def _assembled(self, turn: int, prompt: str) -> str:
        """Return a turn that the template does not write behind its prompt: the row's own words, in its markers."""
        message = self.messages[turn]
        inline = _inline_thinking(message["content"])
        answer = message["content"][len(inline) :]
        bare = {key: value for key, value in message.items() if key != REASONING}
        head = self._head(turn)
        whole = self._ending_with(turn, bare | {"content": STAND_IN if answer.strip() else ""})
        start = common_length(whole, head)
        if start < len(head):
            start = len(_HALF_MARKER.sub("", whole[:start]))
        earlier = self.messages[turn - 1]["content"].strip()
        if earlier in head and earlier not in whole[:start]:
            raise self._refusal(turn, "does not show where it starts", _OTHER_TEMPLATE)
        body = whole[start:].replace(STAND_IN, answer)

        reasoning = (message.get(REASONING) or "").strip()
        closing = re.search(rf"\n?{_CLOSE}\s*$", head[-32:])
        ended = reasoning + (closing[0] if closing else f"\n{_CLOSE}\n\n")
        if prompt.rstrip().endswith(_OPEN):
            if not inline and answer.lstrip().startswith(_OPEN):  # Its thinking never ends.
                return _after_opening(body, prompt)
            return (ended if reasoning or not inline else "") + _after_opening(inline, prompt) + body
        if reasoning and self.render.has_own_reasoning(self.arguments):
            raise self._thinking_refusal(turn)
        space = head[len(head.rstrip()) :] if prompt.endswith(head.rstrip()[-8:]) else ""
        return space + (f"{_OPEN}\n{ended}" if reasoning else "") + inline + body

    def _to_its_end(self, written: str, message: Message) -> str:
        """Return it without what follows the token at which generation stops."""
        ends = tuple(self.render.ends)
        stop = max((written.rfind(end) + len(end) for end in ends if end in written), default=len(written))
        shorter = written[:stop]
        while _holds(shorter, message):
            written = shorter
            last = next((end for end in ends if written.endswith(end)), None)
            shorter = written.removesuffix(last or "").rstrip()
            if last is None or not shorter.endswith(ends):
                break
        return written

    def _ending_with(self, turn: int, message: Message) -> str:
        return self.render.apply([*self.messages[:turn], message], self.arguments)

    def _thinking_refusal(self, turn: int) -> ConfigError:
        advice = "Turn its thinking on, as with data.template_args.enable_thinking, or remove the reasoning."
        return self._refusal(turn, "leaves no place for its reasoning", advice)

    def _refusal(self, turn: int, fault: str, advice: str) -> ConfigError:
        message = self.messages[turn]
        name = f"turn {turn + 1 - self.added}" if turn >= self.added else "its system prompt"
        shown = f"role {message['role']!r}, {reprlib.repr(message['content'])}"
        return ConfigError(f"has {name} ({shown}), but the chat template {fault}. {advice}")


def _inline_thinking(content: str) -> str:
    """Return the start of a text up to the end of its thinking, or nothing if it has none."""
    found = _INLINE.match(content) if _CLOSE in content else None
    return found[0] if found else ""


def _thinking_and_answer(message: Message) -> tuple[list[str], str]:
    inline = _inline_thinking(message["content"])
    thoughts = [message.get(REASONING) or "", inline.strip().removeprefix(_OPEN).removesuffix(_CLOSE)]
    return [thought.strip() for thought in thoughts if thought.strip()], message["content"][len(inline) :].strip()


def _holds(text: str, message: Message) -> bool:
    """Return whether a rendering has the message's reasoning, and after that its answer."""
    thoughts, answer = _thinking_and_answer(message)
    for part in (*thoughts, answer):
        if part not in text:
            return False
        text = text[text.index(part) + len(part) :]
    return True


def _fits_thinking(prompt: str, written: str, message: Message) -> bool:
    """Return whether a turn closes the thinking that its prompt opened, if it did, and does not open it again."""
    if not prompt.rstrip().endswith(_OPEN):
        return True
    thoughts, answer = _thinking_and_answer(message)
    own = sum(part.count(_OPEN) for part in (*thoughts, answer))
    return _CLOSE in written and written.count(_OPEN) <= own


def _after_opening(text: str, prompt: str) -> str:
    """Return text without the `<think>` and the space after it that the prompt has written already."""
    if not text.lstrip().startswith(_OPEN):
        return text
    return text.lstrip().removeprefix(_OPEN).removeprefix(prompt.rpartition(_OPEN)[2])


_GAP = " [...] "


def inline_ids(tokenizer: Any, text: str) -> list[int]:
    """Of text that continues a message. Special tokens written in it stay text."""
    return [token for piece in _broken(tokenizer, text).split(BREAK) for token in continuing_ids(tokenizer, piece)]


def reply_ids(render: Renderer, messages: list[Message], ended: bool, arguments: Any = None) -> list[int]:
    """From the end of the policy's turn to the opening of its next. If it `ended` that turn, it wrote the end token."""
    tokenizer = render.tokenizer
    if not render.wraps:
        return inline_ids(tokenizer, "".join(f"\n{message['content']}" for message in messages) + "\n")
    said: Message = {"role": "assistant", "content": STAND_IN}
    replies = [message | {"content": _broken(tokenizer, message["content"])} for message in messages]
    writes_calls = render.template({**render.settings.template_args, **(arguments or {})}).call_style is not None
    results = [reply for reply in replies if reply["role"] == "tool" and writes_calls]
    for result in results:  # such a template may refuse a result that follows no call
        function = {"name": _broken(tokenizer, result.get("name") or "tool"), "arguments": {STAND_IN: 0}}
        result |= {"name": function["name"], "tool_call_id": CALL_ID}
        said["tool_calls"] = [{"type": "function", "id": CALL_ID, "function": function}]
    start = [{"role": "user", "content": STAND_IN}]
    text = render.apply([*start, said, *replies], arguments, opening=True).rpartition(STAND_IN)[2]
    place, end = min(((text.find(end), end) for end in render.ends if end in text), default=(0, ""))
    if results and not end:
        raise ConfigError("The chat template does not mark where a turn ends. Set data.template.")
    first, *rest = text[place:].split(BREAK)
    ids = tokenizer.encode(first, add_special_tokens=False) if end else continuing_ids(tokenizer, first)
    return ids[ended and bool(end) :] + [token for piece in rest for token in continuing_ids(tokenizer, piece)]


def shortened(tokenizer: Any, text: str, tokens: int) -> str:
    """To about that many tokens, less its middle: the end has a closing tag, or a traceback's cause."""
    most = 32 * tokens  # characters, so that a huge text is never tokenised whole
    if len(text) <= 2 * most and (len(text.encode()) <= tokens or len(inline_ids(tokenizer, text)) <= tokens):
        return text
    head, tail = inline_ids(tokenizer, text[:most])[: tokens - tokens // 4], inline_ids(tokenizer, text[-most:])
    ends = (head, tail[max(len(tail) - tokens // 4, 0) :])
    return _GAP.join(tokenizer.decode(ids, clean_up_tokenization_spaces=False).strip("\ufffd") for ids in ends)


def _broken(tokenizer: Any, text: str) -> str:
    """Return text that can pass neither for one of the tokenizer's markers nor for the policy's turn."""
    return escaped(tokenizer, text).replace(STAND_IN, STAND_IN[0] + BREAK + STAND_IN[1:])
