"""Keeping text as text where it spells one of the tokenizer's special tokens, such as `<|im_end|>`.

One chat template, and what it can show. Templates disagree on roles and calls, so each is tried to find out.

From a prompt to the text that the model sees.
"""

import contextlib
import dataclasses
import datetime
import functools
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from jaxrl_llm.data.conversations import REASONING, JsonText, Message, described
from jaxrl_llm.errors import ConfigError, summary

BREAK = "\ufdd0"  # No token may span it, and it is not tokenised. Unicode keeps this character for such uses.
STAND_IN = "\ue000turn\ue000"  # It takes the place of a turn's text, to show where a template puts that.
_TAG_MARKERS = re.compile(r"<.+>|\[.+\]")


def escaped(tokenizer: Any, text: str, tags: bool = True) -> str:
    """Return the text with a `BREAK` inside each special token that it spells.

    With `tags`, that includes added tokens which are not flagged as special, such as Qwen's `<tool_call>`.
    """
    pattern = marker_pattern(tokenizer, tags)
    while (broken := pattern.sub(lambda found: found[0][0] + BREAK + found[0][1:], text)) != text:
        text = broken  # One marker may hold another.
    return text


@functools.lru_cache(maxsize=16)
def marker_pattern(tokenizer: Any, tags: bool = True) -> re.Pattern[str]:
    """Return a pattern that matches any special token or, with `tags`, any added token that looks like a tag."""
    added = tokenizer.added_tokens_decoder.values()
    names = [token.content for token in added if token.special or (tags and _TAG_MARKERS.fullmatch(token.content))]
    return re.compile("|".join(re.escape(name) for name in names if len(name) > 1) or "(?!)")


@functools.lru_cache(maxsize=16)
def anchor_of(tokenizer: Any) -> str:
    """Return text to put before a continuation, so that SentencePiece adds no space to its first word."""
    return "\x01" if len(tokenizer.encode("\x01", add_special_tokens=False)) > 1 else ""


def continuing_ids(tokenizer: Any, text: str) -> list[int]:
    """Return the ids of text that continues other text."""

    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False, verbose=False)

    anchor = anchor_of(tokenizer)
    lead, whole = encode(anchor), encode(anchor + text)
    return whole[len(lead) :] if whole[: len(lead)] == lead else encode(text)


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


Prompt = str | list[dict[str, Any]]
_TRUSTED = ("system", "developer", "assistant")  # Their turns may spell special tokens on purpose.
_REASONING = re.compile("reasoning|thinking")
_TAG_CHAT = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")
_CLOCK = re.compile(r"""strftime_now\((["'])(.*?)\1\)""")  # it would change the prompts of a run resumed tomorrow


@dataclasses.dataclass(frozen=True)
class Chat:
    chat: bool = True  # whether plain text becomes a user turn
    system: str | None = None  # for prompts that have no system turn
    template_args: dict[str, Any] = dataclasses.field(default_factory=dict)  # such as enable_thinking
    now: datetime.datetime = dataclasses.field(default_factory=datetime.datetime.now)  # for templates with a date


class Renderer:
    def __init__(self, tokenizer: Any, settings: Chat, stop_ids: tuple[int, ...] = ()) -> None:
        self.tokenizer, self.settings, self.stop_ids = tokenizer, settings, stop_ids
        self.ends = [end for token in stop_ids if (end := tokenizer.decode([token]))]
        self._templates = [self._open_template(None), self._open_template([])] if tokenizer.chat_template else []
        self.wraps = settings.chat and bool(self._templates)
        if not self.wraps and settings.system:
            raise ConfigError("system is set, but it needs a chat template and chat: true. Put it in the prompts.")
        self.bos = [i for i in tokenizer.encode("a")[:1] if i == tokenizer.bos_token_id]
        probe = self.apply([{"role": "user", "content": "Hello"}], opening=True) if self.wraps else ""
        self.openings = tuple(_TAG_CHAT.findall(probe.partition("Hello")[0]))
        self._opened: tuple[list[Message], Any, str] = ([], None, "")
        self.ending = probe.rpartition("Hello")[2].strip()

    def is_plain(self, prompt: Prompt) -> bool:
        """Whether it is used as it is: there is no template to apply, or that has been done."""
        return isinstance(prompt, str) and (
            not self.wraps
            or prompt.lstrip().startswith(self.openings)
            or (bool(self.ending) and prompt.rstrip().endswith(self.ending))
        )

    def text(self, prompt: Prompt, system: str | None = None, arguments: Mapping[str, Any] | None = None) -> str:
        """Up to where the response starts. If the last turn is the assistant's, the response continues it."""
        if self.is_plain(prompt):
            return str(prompt)
        messages = self.messages(prompt, system)
        unfinished = messages[-1]["role"] == "assistant"
        return self.apply(messages, arguments, opening=not unfinished, unfinished=unfinished)

    def messages(self, prompt: Prompt, system: str | None = None) -> list[Message]:
        """With a system turn, if it has none: the row's own `system`, or else the run's."""
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if (system := system or self.settings.system) and messages[0]["role"] not in ("system", "developer"):
            return [{"role": "system", "content": system}, *messages]
        return messages

    def opened(self, messages: list[Message], arguments: Mapping[str, Any]) -> str:
        """With the opening of an assistant's turn. The last is kept, since each response of a row asks for it."""
        last = self._opened
        if last[1] is not arguments or last[0] != messages:
            last = self._opened = (messages, arguments, self.apply(messages, arguments, opening=True))
        return last[2]

    def apply(
        self,
        messages: list[Message],
        arguments: Mapping[str, Any] | None = None,
        opening: bool = False,
        unfinished: bool = False,
    ) -> str:
        """The template, with the `opening` of an assistant's turn after the messages, or the last left `unfinished`."""
        with self._reporting():
            variables = self._variables(arguments)
            return self.template(variables)(messages, variables, opening, unfinished)

    def lost(self, messages: list[Message], arguments: Mapping[str, Any], opening: bool) -> tuple[Lost, ...]:
        """Return the texts and calls that `apply` would leave out."""
        with self._reporting():
            variables = self._variables(arguments)
            return self.template(variables).lost(messages, variables, opening)

    def has_own_reasoning(self, arguments: Mapping[str, Any]) -> bool:
        """Return whether the template marks reasoning in a way of its own, and not with `<think>`."""
        text = self.template(self._variables(arguments)).text
        return "</think>" not in text and _REASONING.search(text) is not None

    def escaped(self, messages: list[Message]) -> list[Message]:
        """Return the messages with any special token in a user's or a tool's turn marked as text."""

        def as_text(message: Message) -> Message:
            content = escaped(self.tokenizer, message["content"], tags=message["role"] == "tool")
            return message | {"content": JsonText(content) if isinstance(message["content"], JsonText) else content}

        return [message if message["role"] in _TRUSTED else as_text(message) for message in messages]

    def template(self, arguments: Mapping[str, Any]) -> Template:
        """Return the tokenizer's template or, as transformers does, its one named `tool_use` if there are tools."""
        if not self._templates:
            raise ConfigError(
                "The prompt is a list of messages, but the model has no chat template. Set data.template."
            )
        return self._templates[bool(arguments.get("tools"))]

    def _open_template(self, tools: list[Any] | None) -> Template:
        text = self.tokenizer.get_chat_template(tools=tools)
        return template_of(self.tokenizer, _CLOCK.sub(lambda call: repr(self.settings.now.strftime(call[2])), text))

    def _variables(self, arguments: Mapping[str, Any] | None) -> dict[str, Any]:
        variables = {**self.settings.template_args, **(arguments or {})}
        return variables | {"tools": described(variables["tools"])} if variables.get("tools") else variables

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except ConfigError:
            raise
        except Exception as error:  # a template is a program, and may raise anything
            raise ConfigError(f"The chat template refused the prompt ({summary(error)}). Change either.") from None


def is_prompt(value: Any) -> bool:
    """Text that is not blank, or messages that each have a role, and content or tool calls."""
    if isinstance(value, str):
        return bool(value.strip())

    def is_message(item: Any) -> bool:
        return isinstance(item, Mapping) and "role" in item and bool({"content", "tool_calls"} & item.keys())

    return isinstance(value, list) and bool(value) and all(map(is_message, value))


def with_note(prompt: Prompt, note: str) -> Prompt:
    """With a paragraph added to the text, or to the last turn of the user's."""
    if isinstance(prompt, str):
        return f"{prompt}\n\n{note}"
    last = max((place for place, message in enumerate(prompt) if message["role"] == "user"), default=len(prompt) - 1)
    return [m | {"content": f"{m['content']}\n\n{note}"} if place == last else m for place, m in enumerate(prompt)]
