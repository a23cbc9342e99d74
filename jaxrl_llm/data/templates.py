"""One chat template, and what it can show. Templates disagree on roles and calls, so each is tried to find out."""

import functools
import itertools
import json
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from jaxrl_llm.data.conversations import REASONING, JsonText, Message

CallStyle = Literal["mapping", "text"]  # The form in which a template wants a call's arguments.
_MARK = "Zq{}qZ"  # Text that no template writes, escapes or trims.
_MARKS = re.compile(r"Zq([\d.]+)qZ")
_ASKED: Message = {"role": "user", "content": "Hello"}
_SHOWN = _MARK.format(0)
CALL_ID = "call00000"  # Some templates want nine letters and digits.
_SCHEMA = {"type": "object", "properties": {"x": {"type": "string", "description": "A word."}}, "required": ["x"]}
_TOOL = {"type": "function", "function": {"name": "probe", "description": _SHOWN, "parameters": _SCHEMA}}


class Lost(NamedTuple):
    """A part of a conversation that the template leaves out."""

    turn: int
    is_call: bool


@functools.lru_cache(maxsize=32)
def template_of(tokenizer: Any, text: str) -> "Template":
    return Template(tokenizer, text)


class Template:
    """Renders messages, after putting them in the form that this template reads."""

    def __init__(self, tokenizer: Any, text: str) -> None:
        self.tokenizer = tokenizer
        self.text = text
        self._lost: dict[Any, tuple[Lost, ...]] = {}

    def __call__(
        self, messages: list[Message], arguments: Mapping[str, Any], opening: bool = False, unfinished: bool = False
    ) -> str:
        """Return the messages with the `opening` of an assistant's turn, or with the last turn left `unfinished`."""
        if arguments.get("tools") and not self._shows_tools:
            messages = _with_tools_as_text(messages, arguments["tools"])
            arguments = {name: value for name, value in arguments.items() if name != "tools"}
        return self._render(self._adapted(messages), arguments, opening, unfinished)

    def lost(self, messages: list[Message], arguments: Mapping[str, Any], opening: bool) -> tuple[Lost, ...]:
        """Return the texts and calls that rendering leaves out.

        They are found by rendering marks in their place, once for each shape of conversation.
        """
        turns = tuple((m["role"], bool(m["content"].strip()), len(m.get("tool_calls") or ())) for m in messages)
        settings = tuple((name, value) for name, value in arguments.items() if isinstance(value, bool))
        shape = hash((turns, settings, bool(arguments.get("tools")), opening))
        if shape not in self._lost:
            marked = [_marked(message, turn) for turn, message in enumerate(messages)]
            shown = set(_MARKS.findall(self(marked, arguments, opening)))
            missing = [mark for mark in _MARKS.findall(repr(marked)) if mark not in shown]
            self._lost[shape] = tuple(Lost(int(mark.partition(".")[0]), "." in mark) for mark in missing)
        return self._lost[shape]

    @functools.cached_property
    def call_style(self) -> CallStyle | None:
        """The first style in which the template writes a call's arguments properly, or None if it writes no calls."""
        styles: tuple[CallStyle, ...] = ("mapping", "text")
        for style in styles:
            text = self._tried([_ASKED, _styled(_calling(), style)], tools=[_TOOL] if "tools" in self.text else None)
            if _MARK.format(1) in text and "{'x'" not in text:  # That would be Python's spelling, and not JSON.
                return style
        return None

    @functools.cached_property
    def _shows_tools(self) -> bool:
        text = self._tried([_ASKED], tools=[_TOOL])
        return "probe" in text or _SHOWN in text

    @functools.cached_property
    def _shows_developer(self) -> bool:
        return _SHOWN in self._tried([{"role": "developer", "content": _SHOWN}, _ASKED])

    @functools.cached_property
    def _shows_results(self) -> bool:
        calling = _styled(_calling(), self.call_style)
        result = {"role": "tool", "content": _SHOWN}
        if self.call_style:
            return _SHOWN in self._tried([_ASKED, calling, result | {"name": "probe", "tool_call_id": CALL_ID}])
        return _SHOWN in self._tried([_ASKED, calling, result, result | {"content": "1"}])

    @functools.cached_property
    def _encodes_results(self) -> bool:
        """Whether it writes every result as JSON, so that text is quoted."""
        result = {"role": "tool", "content": f'"{_SHOWN}"', "name": "probe", "tool_call_id": CALL_ID}
        return f'\\"{_SHOWN}' in self._tried([_ASKED, _styled(_calling(), self.call_style), result])

    def _adapted(self, messages: list[Message]) -> list[Message]:
        roles = {message["role"] for message in messages}
        if "developer" in roles and not self._shows_developer:
            messages = _renamed(messages, ("developer", "system"), "system", "\n\n")
        if "tool" in roles and not self._shows_results:
            messages = _renamed(messages, ("tool",), "user", "\n")
        elif "tool" in roles and self._encodes_results:
            messages = [m | {"content": json.loads(m["content"])} if _has_object(m) else m for m in messages]
        return [_styled(message, self.call_style) if message.get("tool_calls") else message for message in messages]

    def _render(self, messages: list[Message], arguments: Mapping[str, Any], opening: bool, unfinished: bool) -> str:
        return self.tokenizer.apply_chat_template(
            messages,
            chat_template=self.text,
            tokenize=False,
            add_generation_prompt=opening,
            continue_final_message=unfinished,
            **arguments,
        )

    def _tried(self, messages: list[Message], **arguments: Any) -> str:
        try:
            return self._render(messages, arguments, False, False)
        except Exception:  # A template is a program, and may raise anything.
            return ""


def _has_object(message: Message) -> bool:
    return isinstance(message["content"], JsonText)


def _calling() -> Message:
    function = {"name": "probe", "arguments": {"x": _MARK.format(1)}}
    return {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"type": "function", "id": CALL_ID, "function": function}],
    }


def _marked(message: Message, turn: int) -> Message:
    """Return the message with a mark as its text and as each call's argument, and without its reasoning."""
    marked = {key: value for key, value in message.items() if key != REASONING}
    if message["content"].strip():
        marked["content"] = _MARK.format(turn)
    if message.get("tool_calls"):
        marked["tool_calls"] = [
            call | {"function": call["function"] | {"arguments": {"x": _MARK.format(f"{turn}.{number}")}}}
            for number, call in enumerate(message["tool_calls"])
        ]
    return marked


def _styled(message: Message, style: CallStyle | None) -> Message:
    """Return a turn that calls tools in a template's style. Without a style, the calls become the turn's text."""
    calls = message["tool_calls"]
    if style is None:
        lines = [message["content"], *(json.dumps(call["function"], ensure_ascii=False) for call in calls)]
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        return rest | {"content": "\n".join(filter(None, lines))}
    if style == "text":
        texts = [json.dumps(call["function"]["arguments"], ensure_ascii=False) for call in calls]
        calls = [c | {"function": c["function"] | {"arguments": text}} for c, text in zip(calls, texts, strict=True)]
    return message | {"tool_calls": calls}


def _renamed(messages: list[Message], roles: tuple[str, ...], role: str, separator: str) -> list[Message]:
    """Return the messages with each run of turns that have one of `roles` as a single turn of `role`."""
    merged: list[Message] = []
    for matches, run in itertools.groupby(messages, lambda message: message["role"] in roles):
        turns = list(run)
        merged += [{"role": role, "content": separator.join(turn["content"] for turn in turns)}] if matches else turns
    return merged


def _with_tools_as_text(messages: list[Message], tools: list[Any]) -> list[Message]:
    """Return the messages with the tools' schemas in the system turn, as JSON."""
    offer = f"Tools: {json.dumps(tools, ensure_ascii=False, default=str)}"
    first = messages[0]
    if first["role"] in ("system", "developer"):
        return [first | {"content": f"{first['content']}\n\n{offer}"}, *messages[1:]]
    return [{"role": "system", "content": offer}, *messages]
