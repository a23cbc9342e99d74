"""This module adapts messages to what one chat template supports.

Chat templates differ in their roles, tool call formats and content parts, so `Template` probes each template with
small conversations.
"""

import functools
import itertools
import json
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from jaxrl_llm.data.conversations import (
    IMAGES,
    REASONING,
    JsonText,
    Message,
    continued,
    images_in,
    texts_around_images,
    with_content,
    without_images,
)
from jaxrl_llm.data.readers import Tokenizer
from jaxrl_llm.data.thinking_formats import MISTRAL_OPEN

CallStyle = Literal["mapping", "text"]  # A template takes a tool call's arguments as a dict or as JSON text.

_CALL_LIST_TOKENS = ("<|tool_call|>", "<|/tool_call|>")  # Phi-4-mini has both tokens, and Granite 3 has the first.
_MOST_SHAPES = 4096  # `Template.lost` remembers its result for this many shapes of conversation.

_SENTINEL = "Zq{}qZ"  # Probes look for this text, which no template writes, escapes or trims.
_SENTINELS = re.compile(r"Zq([\d.]+)qZ")
_PROBE_TEXT = _SENTINEL.format(0)
_PROBE_QUESTION: Message = {"role": "user", "content": "Hello"}
_PROBE_SCHEMA = {"type": "object", "properties": {"x": {"type": "string", "description": "A word."}}, "required": ["x"]}
_PROBE_TOOL = {
    "type": "function",
    "function": {"name": "probe", "description": _PROBE_TEXT, "parameters": _PROBE_SCHEMA},
}


def call_id(number: int) -> str:
    """Return an id for a tool call that has none. Some templates require nine letters and digits."""
    return f"call{number:05}"


class Omission(NamedTuple):
    """A turn's text, or one of its tool calls, that the chat template leaves out."""

    turn: int
    is_call: bool


@functools.lru_cache(maxsize=32)
def template_of(tokenizer: Tokenizer, text: str) -> "Template":
    """Return the `Template` for this Jinja source. It is cached, so that each template is probed only once."""
    return Template(tokenizer, text)


class Template:
    """One chat template, which adapts messages to the roles and tool call format that it supports."""

    def __init__(self, tokenizer: Tokenizer, text: str) -> None:
        self.tokenizer = tokenizer
        self.text = text
        self._lost: dict[int, tuple[Omission, ...]] = {}

    def __call__(
        self, messages: list[Message], arguments: Mapping[str, object], opening: bool = False, unfinished: bool = False
    ) -> str:
        """Return the rendered messages. `opening` adds the generation prompt; `unfinished` leaves the last turn
        open.
        """
        if arguments.get("tools") and not self._shows_tools:
            with_tools = _with_tools_as_field if self._shows_tools_field else _with_tools_as_text
            messages = with_tools(messages, arguments["tools"])
            arguments = {name: value for name, value in arguments.items() if name != "tools"}
        return self._render(self._adapted(messages), arguments, opening, unfinished)

    def lost(self, messages: list[Message], arguments: Mapping[str, object], opening: bool) -> tuple[Omission, ...]:
        """Return the texts and tool calls that rendering leaves out.

        They are found by rendering sentinels in their place. The result is cached for each shape of conversation.
        """
        turns = tuple(
            (message["role"], bool(message["content"].strip()), len(message.get("tool_calls") or ()))
            for message in messages
        )
        settings = tuple((name, value) for name, value in arguments.items() if isinstance(value, bool))
        shape = hash((turns, settings, bool(arguments.get("tools")), opening))
        known = self._lost
        if shape not in known:
            if len(known) >= _MOST_SHAPES:  # A server sees new shapes for as long as it runs.
                self._lost = {}
            marked = [_with_sentinels(message, turn) for turn, message in enumerate(messages)]
            shown = set(_SENTINELS.findall(self(marked, arguments, opening)))
            missing = [sentinel for sentinel in _SENTINELS.findall(repr(marked)) if sentinel not in shown]
            known[shape] = tuple(Omission(int(sentinel.partition(".")[0]), "." in sentinel) for sentinel in missing)
        return known[shape]

    @functools.cached_property
    def call_style(self) -> CallStyle | None:
        """Return the first style in which the template writes tool calls as valid JSON, or None if there is none."""
        styles: tuple[CallStyle, ...] = ("mapping", "text")
        for style in styles:
            tools = [_PROBE_TOOL] if "tools" in self.text else None
            text = self._probe([_PROBE_QUESTION, _with_call_style(_probe_call(), style)], tools=tools)
            if _SENTINEL.format(1) in text and "{'x'" not in text:  # Single quotes show a Python dict, not JSON.
                return style
        return None

    @functools.cached_property
    def writes_text_after_results(self) -> bool:
        """Return whether the template puts a turn's text after the results of its calls, as Gemma 4's does."""
        calling = _with_call_style(_probe_call(), self.call_style) | {"content": _SENTINEL.format(2)}
        result = {"role": "tool", "content": _PROBE_TEXT, "name": "probe", "tool_call_id": call_id(0)}
        return _SENTINEL.format(2) in self._probe([_PROBE_QUESTION, calling, result]).partition(_PROBE_TEXT)[2]

    @functools.cached_property
    def _shows_tools(self) -> bool:
        text = self._probe([_PROBE_QUESTION], tools=[_PROBE_TOOL])
        return "probe" in text or _PROBE_TEXT in text

    @functools.cached_property
    def _shows_tools_field(self) -> bool:
        """Return whether the template takes the tools as text in the system turn's `tools`, as Phi-4-mini's does."""
        return _PROBE_TEXT in self._probe([{"role": "system", "content": "", "tools": _PROBE_TEXT}, _PROBE_QUESTION])

    @functools.cached_property
    def _call_list_tokens(self) -> list[str]:
        """Return the tokens that the model writes around a JSON list of calls, if it has such tokens."""
        added = self.tokenizer.get_added_vocab()
        return list(itertools.takewhile(added.__contains__, _CALL_LIST_TOKENS))

    @functools.cached_property
    def _needs_call_ids(self) -> bool:
        """Return whether the template rejects calls without ids, or then names a result after the wrong call."""
        if not self.call_style:
            return False
        calls = [{"type": "function", "function": {"name": name, "arguments": {}}} for name in (_PROBE_TEXT, "probe")]
        calling = _with_call_style({"role": "assistant", "content": "", "tool_calls": calls}, self.call_style)
        messages = [_PROBE_QUESTION, calling, {"role": "tool", "content": "1"}, {"role": "tool", "content": "2"}]
        return self._probe(messages).count(_PROBE_TEXT) < self._probe(_with_call_ids(messages)).count(_PROBE_TEXT)

    @functools.cached_property
    def _takes_thinking_parts(self) -> bool:
        """Return whether the template shows reasoning only if it is a part of the content, as Ministral 3's does."""
        if MISTRAL_OPEN not in self.text:
            return False
        answer = {"role": "assistant", "content": "1", REASONING: _PROBE_TEXT}
        shows_field = _PROBE_TEXT in self._probe([_PROBE_QUESTION, answer])
        return not shows_field and _PROBE_TEXT in self._probe([_PROBE_QUESTION, _with_thinking_part(answer)])

    @functools.cached_property
    def _takes_only_parts(self) -> bool:
        """Return whether the template shows a message's text only if it is a list of parts, as some of SmolVLM's do."""
        question = {"role": "user", "content": _PROBE_TEXT}
        if "image" not in self.text or _PROBE_TEXT in self._probe([question]):
            return False
        return _PROBE_TEXT in self._probe([_with_parts(question)])

    @functools.cached_property
    def _shows_developer(self) -> bool:
        return _PROBE_TEXT in self._probe([{"role": "developer", "content": _PROBE_TEXT}, _PROBE_QUESTION])

    @functools.cached_property
    def _shows_results(self) -> bool:
        """Return whether the template renders turns whose role is `tool`."""
        calling = _with_call_style(_probe_call(), self.call_style)
        result = {"role": "tool", "content": _PROBE_TEXT}
        if self.call_style:
            results = [result | {"name": "probe", "tool_call_id": call_id(0)}]
        else:  # A template that requires alternating roles fails on two results in a row.
            results = [result, result | {"content": "1"}]
        return _PROBE_TEXT in self._probe([_PROBE_QUESTION, calling, *results])

    @functools.cached_property
    def _shows_images_in_results(self) -> bool:
        """Return whether the template renders an image among the content parts of a tool's result."""
        calling = _with_call_style(_probe_call(), self.call_style)
        result = {"role": "tool", "name": "probe", "tool_call_id": call_id(0)}
        text = {"type": "text", "text": _PROBE_TEXT}
        without, shown = (
            self._probe([_PROBE_QUESTION, calling, result | {"content": parts}])
            for parts in ([text], [text, {"type": "image"}])
        )
        prints_the_list = re.search(r"""["']image["']\s*}""", shown)
        return _PROBE_TEXT in shown and shown != without and not prints_the_list

    @functools.cached_property
    def _encodes_results(self) -> bool:
        """Return whether the template JSON-encodes every tool result, so that text is put in quotes."""
        result = {"role": "tool", "content": f'"{_PROBE_TEXT}"', "name": "probe", "tool_call_id": call_id(0)}
        calling = _with_call_style(_probe_call(), self.call_style)
        return f'\\"{_PROBE_TEXT}' in self._probe([_PROBE_QUESTION, calling, result])

    def _adapted(self, messages: list[Message]) -> list[Message]:
        """Return the messages in the roles and the tool call style that this template supports."""
        roles = {message["role"] for message in messages}
        if "developer" in roles and not self._shows_developer:
            messages = _merged_as_role(messages, ("developer", "system"), "system", "\n\n")
        if "tool" in roles and not self._shows_results:
            messages = _merged_as_role(messages, ("tool",), "user", "\n")
        elif "tool" in roles and self._encodes_results:
            messages = [
                turn | {"content": json.loads(turn["content"])} if _has_json_result(turn) else turn for turn in messages
            ]
        if any(IMAGES in turn and turn["role"] == "tool" for turn in messages) and not self._shows_images_in_results:
            messages = _with_images_after_results(messages)
        if any(message.get("tool_calls") for message in messages):
            if self._needs_call_ids:
                messages = _with_call_ids(messages)
            messages = [self._with_own_calls(turn) if turn.get("tool_calls") else turn for turn in messages]
        if self._takes_thinking_parts:
            messages = [_with_thinking_part(turn) if turn.get(REASONING) else turn for turn in messages]
        return [_with_parts(turn) if IMAGES in turn or self._takes_only_parts else turn for turn in messages]

    def _with_own_calls(self, message: Message) -> Message:
        """Return a turn with its tool calls in the form that the template, or else the model, expects."""
        if self.call_style or not self._call_list_tokens:
            return _with_call_style(message, self.call_style)
        opening, *closing = self._call_list_tokens
        calls = json.dumps([call["function"] for call in message["tool_calls"]], ensure_ascii=False)
        without_calls = {key: value for key, value in message.items() if key != "tool_calls"}
        return without_calls | {"content": "".join([message["content"], opening, calls, *closing])}

    def _render(self, messages: list[Message], arguments: Mapping[str, object], opening: bool, unfinished: bool) -> str:
        return self.tokenizer.apply_chat_template(
            messages,
            chat_template=self.text,
            tokenize=False,
            add_generation_prompt=opening,
            continue_final_message=unfinished,
            **arguments,
        )

    def _probe(self, messages: list[Message], **arguments: object) -> str:
        """Return the rendering of a test conversation, or an empty string if the template rejects it."""
        try:
            return self._render(messages, arguments, opening=False, unfinished=False)
        except Exception:  # A template is a program, and may raise anything.
            return ""


def _has_json_result(message: Message) -> bool:
    return isinstance(message["content"], JsonText)


def _probe_call() -> Message:
    """Return an assistant turn that calls the probe's tool, with a sentinel as the argument."""
    function = {"name": "probe", "arguments": {"x": _SENTINEL.format(1)}}
    return {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"type": "function", "id": call_id(0), "function": function}],
    }


def _with_sentinels(message: Message, turn: int) -> Message:
    """Return the message without its reasoning, and with sentinels in place of its text and its calls' arguments."""
    marked = {key: value for key, value in message.items() if key != REASONING}
    if message["content"].strip():
        marked["content"] = _SENTINEL.format(turn)
    if message.get("tool_calls"):
        marked["tool_calls"] = [
            call | {"function": call["function"] | {"arguments": {"x": _SENTINEL.format(f"{turn}.{number}")}}}
            for number, call in enumerate(message["tool_calls"])
        ]
    return marked


def _with_call_style(message: Message, style: CallStyle | None) -> Message:
    """Return a turn with its tool calls in a template's `style`. With no style, the calls become the turn's text."""
    calls = message["tool_calls"]
    if style is None:
        lines = [message["content"], *(json.dumps(call["function"], ensure_ascii=False) for call in calls)]
        without_calls = {key: value for key, value in message.items() if key != "tool_calls"}
        return without_calls | {"content": "\n".join(line for line in lines if line)}
    if style == "text":
        calls = []
        for call in message["tool_calls"]:
            arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
            calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls}


def _with_call_ids(messages: list[Message]) -> list[Message]:
    """Return the messages with an id for each call that has none. A result without an id answers the next call."""
    numbers = itertools.count()
    unanswered: list[str] = []
    identified = []
    for message in messages:
        ids: Message = {}
        if message.get("tool_calls"):
            ids["tool_calls"] = [{"id": call_id(next(numbers))} | call for call in message["tool_calls"]]
            unanswered = [call["id"] for call in ids["tool_calls"]]
        elif message["role"] == "tool" and unanswered:
            ids["tool_call_id"] = message.get("tool_call_id", unanswered[0])
            unanswered = [each for each in unanswered if each != ids["tool_call_id"]]
        identified.append(message | ids)
    return identified


def _with_thinking_part(message: Message) -> Message:
    """Return a turn whose content is a list of its reasoning and its text."""
    parts = [{"type": "thinking", "thinking": message[REASONING]}, {"type": "text", "text": message["content"]}]
    return {key: value for key, value in message.items() if key != REASONING} | {"content": parts}


def _with_parts(message: Message) -> Message:
    """Return a turn whose content is a list of its texts and its images."""
    first, *following = texts_around_images(message)
    parts = [{"type": "text", "text": first}] if first or not following else []
    for text in following:
        parts.append({"type": "image"})
        if text:
            parts.append({"type": "text", "text": text})
    return {key: value for key, value in message.items() if key != IMAGES} | {"content": parts}


def _merged_as_role(messages: list[Message], roles: tuple[str, ...], role: str, separator: str) -> list[Message]:
    """Return the messages with consecutive turns that have one of `roles` merged into a single turn of `role`."""
    merged: list[Message] = []
    for matches, run in itertools.groupby(messages, lambda message: message["role"] in roles):
        turns = list(run)
        if matches:
            whole = functools.reduce(lambda first, second: continued(first, second, separator), turns)
            turns = [with_content({"role": role}, texts_around_images(whole), images_in([whole]))]
        merged += turns
    return merged


def _with_images_after_results(messages: list[Message]) -> list[Message]:
    """Return the messages with the images of each run of tool results moved to a user's turn after that run."""
    moved: list[Message] = []
    for are_results, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        turns = list(run)
        images = images_in(turns) if are_results else []
        if images:
            turns = [without_images(turn) for turn in turns]
            turns.append(with_content({"role": "user"}, [""] * (len(images) + 1), images))
        moved += turns
    return moved


def _with_tools_as_text(messages: list[Message], tools: object) -> list[Message]:
    """Return the messages with the tools' schemas in the system turn, as JSON."""
    offer = f"Tools: {json.dumps(tools, ensure_ascii=False, default=str)}"
    first = messages[0]
    if first["role"] in ("system", "developer"):
        return [first | {"content": f"{first['content']}\n\n{offer}"}, *messages[1:]]
    return [{"role": "system", "content": offer}, *messages]


def _with_tools_as_field(messages: list[Message], tools: Any) -> list[Message]:
    """Return the messages with the tools' bare schemas as JSON in the system turn's field `tools`."""
    schemas = json.dumps([tool.get("function", tool) for tool in tools], ensure_ascii=False, default=str)
    first = messages[0]
    if first["role"] in ("system", "developer"):
        return [first | {"role": "system", "tools": schemas}, *messages[1:]]
    return [{"role": "system", "content": "", "tools": schemas}, *messages]
