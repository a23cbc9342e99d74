"""This module renders prompts and conversations as text with the model's chat template.

`Renderer` is the entry point, for both training data and generation. Chat templates differ in the roles and tool call
formats that they support, so `Template` probes each template with small conversations and adapts messages to it.
`escaped` keeps a special token that a message spells, such as `<|im_end|>`, from being tokenised as that token.
"""

import contextlib
import dataclasses
import datetime
import functools
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from jaxrl_llm.data.conversations import BREAK, IMAGE_TAG, IMAGES, REASONING, JsonText, Message, images_in, tool_schemas
from jaxrl_llm.data.image_tokens import with_image_tokens
from jaxrl_llm.data.readers import Tokenizer
from jaxrl_llm.data.thinking_formats import MISTRAL_OPEN
from jaxrl_llm.errors import ConfigError, summary
from jaxrl_llm.models.vision.vision_files import VisionFiles

Prompt = str | list[Message]
CallStyle = Literal["mapping", "text"]  # A template takes a tool call's arguments as a dict or as JSON text.

PLACEHOLDER = "\ue000turn\ue000"  # This replaces a turn's text, to show where a template puts the text.

_TRUSTED_ROLES = ("system", "developer", "assistant")  # Their turns may spell special tokens on purpose.
_CALL_LIST_TOKENS = ("<|tool_call|>", "<|/tool_call|>")  # Phi-4-mini has both tokens, and Granite 3 has the first.
_TAG_TOKEN = re.compile(r"<.+>|\[.+\]")
_ROLE_TAG = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")
_MENTIONS_REASONING = re.compile("reasoning|thinking")
_CLOCK_CALL = re.compile(r"""strftime_now\((["'])(.*?)\1\)""")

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


def escaped(tokenizer: Tokenizer, text: str, tags: bool = True) -> str:
    """Return the text with a `BREAK` inside each special token that it spells.

    With `tags`, that includes added tokens which are not flagged as special, such as Qwen's `<tool_call>`.
    """
    pattern = marker_pattern(tokenizer, tags)
    while pattern.search(text):  # One special token may contain another, so a single pass is not enough.
        text = pattern.sub(lambda match: match[0][0] + BREAK + match[0][1:], text)
    return text


@functools.lru_cache(maxsize=16)
def marker_pattern(tokenizer: Tokenizer, tags: bool = True) -> re.Pattern[str]:
    """Return a pattern that matches any special token or, with `tags`, any added token that looks like a tag."""
    added = tokenizer.added_tokens_decoder.values()
    names = [token.content for token in added if token.special or (tags and _TAG_TOKEN.fullmatch(token.content))]
    return re.compile("|".join(re.escape(name) for name in names if len(name) > 1) or "(?!)")


@functools.lru_cache(maxsize=16)
def continuation_anchor(tokenizer: Tokenizer) -> str:
    """Return text to put before a continuation, so that SentencePiece adds no space to its first word."""
    return "\x01" if len(tokenizer.encode("\x01", add_special_tokens=False)) > 1 else ""


def continuing_ids(tokenizer: Tokenizer, text: str) -> list[int]:
    """Return the token ids of `text` as a continuation of earlier text, with no space added before its first word."""

    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False, verbose=False)

    _, ids = encode_after(encode, [continuation_anchor(tokenizer)], text)
    return ids


def encode_after(encode: Callable[[str], list[int]], contexts: Iterable[str], text: str) -> tuple[str, list[int]]:
    """Return the first context whose tokens stay intact when `text` follows it, and the ids of `text` after it.

    If a token would span the boundary with every context, `text` is tokenised alone and the context is empty.
    """
    for context in contexts:
        context_ids = encode(context)
        ids = encode(context + text)
        if ids[: len(context_ids)] == context_ids:
            return context, ids[len(context_ids) :]
    return "", encode(text)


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
    first, *following = message["content"].split(IMAGE_TAG) if IMAGES in message else [message["content"]]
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
        merged += [{"role": role, "content": separator.join(turn["content"] for turn in turns)}] if matches else turns
    return merged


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


@dataclasses.dataclass(frozen=True)
class Chat:
    """The settings with which prompts are rendered.

    Attributes:
        chat: Whether a prompt in plain text becomes a user turn.
        system: The system prompt for prompts that have no system turn.
        template_args: Variables for the chat template, such as `enable_thinking`.
        now: The time that a template sees if it prints the date.
    """

    chat: bool = True
    system: str | None = None
    template_args: dict[str, Any] = dataclasses.field(default_factory=dict)
    now: datetime.datetime = dataclasses.field(default_factory=datetime.datetime.now)


class Renderer:
    """A tokenizer and its chat settings, which together turn a prompt into the text that the model sees.

    Attributes:
        vision: How the model sees, or None if the renderer refuses images.
        ends: The text of each stop token in `stop_ids`.
        wraps: Whether a prompt in plain text is wrapped in the chat template.
        bos: The BOS id if the tokenizer adds one to plain text, or else an empty list.
        openings: The tags that the template writes before a user's first message.
        ending: The text that the template writes between a user's message and the response.
    """

    def __init__(
        self, tokenizer: Tokenizer, settings: Chat, stop_ids: tuple[int, ...] = (), vision: VisionFiles | None = None
    ) -> None:
        self.tokenizer = tokenizer
        self.vision = vision
        self.settings = settings
        self.stop_ids = stop_ids
        stop_texts = [tokenizer.decode([token]) for token in stop_ids]
        self.ends = [text for text in stop_texts if text]
        # The first template is for conversations without tools, and the second for conversations with tools.
        self._templates = [self._load_template(None), self._load_template([])] if tokenizer.chat_template else []
        self.wraps = settings.chat and bool(self._templates)
        if not self.wraps and settings.system:
            raise ConfigError(
                "system is set, but it needs a chat template and chat: true. Put the system text in the prompts."
            )
        self.bos = [token for token in tokenizer.encode("a")[:1] if token == tokenizer.bos_token_id]
        probe = self.apply([{"role": "user", "content": "Hello"}], opening=True) if self.wraps else ""
        self.openings = tuple(_ROLE_TAG.findall(probe.partition("Hello")[0]))
        self.ending = probe.rpartition("Hello")[2].strip()
        self._last_opened: tuple[list[Message], Mapping[str, object] | None, str] = ([], None, "")

    def is_plain(self, prompt: Prompt) -> bool:
        """Return whether a prompt is used as it is, because no template applies or the text is already templated."""
        return isinstance(prompt, str) and (
            not self.wraps
            or prompt.lstrip().startswith(self.openings)
            or (bool(self.ending) and prompt.rstrip().endswith(self.ending))
        )

    def text(self, prompt: Prompt, system: str | None = None, arguments: Mapping[str, object] | None = None) -> str:
        """Return the prompt's text up to where the response starts. A final assistant turn is left open to continue."""
        if self.is_plain(prompt):
            return str(prompt)
        messages = self.messages(prompt, system)
        unfinished = messages[-1]["role"] == "assistant"
        return self.apply(messages, arguments, opening=not unfinished, unfinished=unfinished)

    def messages(self, prompt: Prompt, system: str | None = None) -> list[Message]:
        """Return the prompt as messages. If it has no system turn, add the row's `system`, or else the run's."""
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        system = system or self.settings.system
        if system and messages[0]["role"] not in ("system", "developer"):
            return [{"role": "system", "content": system}, *messages]
        return messages

    def opened(self, messages: list[Message], arguments: Mapping[str, object]) -> str:
        """Return the messages followed by the generation prompt, which opens an assistant turn.

        The last result is cached, because every response of a row needs the same prompt.
        """
        last_messages, last_arguments, text = self._last_opened
        if last_arguments is not arguments or last_messages != messages:
            text = self.apply(messages, arguments, opening=True)
            self._last_opened = (messages, arguments, text)
        return text

    def apply(
        self,
        messages: list[Message],
        arguments: Mapping[str, object] | None = None,
        opening: bool = False,
        unfinished: bool = False,
    ) -> str:
        """Return the rendered messages. `opening` adds the generation prompt; `unfinished` leaves the last turn
        open.
        """
        images = images_in(messages)
        if images and not self.vision:
            raise ConfigError(
                "The prompt has an image, but is given to a model that cannot see it. Choose a model with a vision "
                "tower, or remove the image."
            )
        vision = self.vision.model if images and self.vision else None
        with self._template_errors():
            variables = self._variables(arguments)
            text = self.template(variables)(messages, variables, opening, unfinished)
        return with_image_tokens(text, images, vision, self.tokenizer) if vision else text

    def lost(self, messages: list[Message], arguments: Mapping[str, object], opening: bool) -> tuple[Omission, ...]:
        """Return the texts and calls that `apply` would leave out."""
        with self._template_errors():
            variables = self._variables(arguments)
            return self.template(variables).lost(messages, variables, opening)

    def has_own_reasoning(self, arguments: Mapping[str, object]) -> bool:
        """Return whether the template marks reasoning with its own syntax instead of `<think>`."""
        text = self.template(self._variables(arguments)).text
        return "</think>" not in text and _MENTIONS_REASONING.search(text) is not None

    def escaped(self, messages: list[Message]) -> list[Message]:
        """Return the messages with special tokens in user and tool turns escaped, so that they stay ordinary text."""

        def as_text(message: Message) -> Message:
            texts = message["content"].split(IMAGE_TAG) if IMAGES in message else [message["content"]]
            content = IMAGE_TAG.join(escaped(self.tokenizer, text, tags=message["role"] == "tool") for text in texts)
            return message | {"content": JsonText(content) if isinstance(message["content"], JsonText) else content}

        return [message if message["role"] in _TRUSTED_ROLES else as_text(message) for message in messages]

    def template(self, arguments: Mapping[str, object]) -> Template:
        """Return the tokenizer's template or, as transformers does, its one named `tool_use` if there are tools."""
        if not self._templates:
            raise ConfigError(
                "The prompt is a list of messages, but the model has no chat template. Set data.template."
            )
        return self._templates[bool(arguments.get("tools"))]

    def template_for(self, arguments: Mapping[str, object] | None) -> Template:
        """Return the template for a row's `arguments`, together with the run's `template_args`."""
        return self.template({**self.settings.template_args, **(arguments or {})})

    def _load_template(self, tools: list[Message] | None) -> Template:
        """Return the template with its date fixed, so that a run resumed on another day sees the same prompts."""
        text = self.tokenizer.get_chat_template(tools=tools)
        return template_of(
            self.tokenizer, _CLOCK_CALL.sub(lambda call: repr(self.settings.now.strftime(call[2])), text)
        )

    def _variables(self, arguments: Mapping[str, object] | None) -> dict[str, Any]:
        """Return the template's variables: the run's `template_args`, overridden by the row's `arguments`."""
        variables = {**self.settings.template_args, **(arguments or {})}
        return variables | {"tools": tool_schemas(variables["tools"])} if variables.get("tools") else variables

    @contextlib.contextmanager
    def _template_errors(self) -> Iterator[None]:
        """Report any exception from the chat template as a `ConfigError`."""
        try:
            yield
        except ConfigError:
            raise
        except Exception as error:  # A template is a program, and may raise anything.
            raise ConfigError(
                f"The chat template refused the prompt ({summary(error)}). Change the prompt, or set data.template."
            ) from None


def is_prompt(value: object) -> bool:
    """Return whether `value` is non-blank text, or a list of messages that have a role and content or tool calls."""
    if isinstance(value, str):
        return bool(value.strip())

    def is_message(item: object) -> bool:
        return isinstance(item, Mapping) and "role" in item and bool({"content", "tool_calls"} & item.keys())

    return isinstance(value, list) and bool(value) and all(map(is_message, value))


def with_note(prompt: Prompt, note: str) -> Prompt:
    """Return the prompt with `note` added as a paragraph to its text, or to its last user turn."""
    if isinstance(prompt, str):
        return f"{prompt}\n\n{note}"
    user_turns = [turn for turn, message in enumerate(prompt) if message["role"] == "user"]
    last = max(user_turns, default=len(prompt) - 1)
    return [
        message | {"content": f"{message['content']}\n\n{note}"} if turn == last else message
        for turn, message in enumerate(prompt)
    ]
