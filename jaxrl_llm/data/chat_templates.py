"""This module renders prompts and conversations as text with the model's chat template.

`Renderer` is the entry point, for both training data and generation. `template_adaptation.py` fits messages to each
template. `escaped` keeps a special token that a message spells, such as `<|im_end|>`, from being tokenised as one.
"""

import contextlib
import dataclasses
import datetime
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from jaxrl_llm.data.conversations import (
    BREAK,
    IMAGE_TAG,
    JsonText,
    Message,
    continued,
    images_in,
    texts_around_images,
    tool_schemas,
)
from jaxrl_llm.data.image_tokens import with_image_tokens
from jaxrl_llm.data.readers import Tokenizer
from jaxrl_llm.data.template_adaptation import Omission, Template, template_of
from jaxrl_llm.errors import ConfigError, summary
from jaxrl_llm.models.vision.vision_files import VisionFiles

Prompt = str | list[Message]

PLACEHOLDER = "\ue000turn\ue000"  # This replaces a turn's text, to show where a template puts the text.

_TRUSTED_ROLES = ("system", "developer", "assistant")  # Their turns may spell special tokens on purpose.
_TAG_TOKEN = re.compile(r"<.+>|\[.+\]")
_ROLE_TAG = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")
_MENTIONS_REASONING = re.compile("reasoning|thinking")
_CLOCK_CALL = re.compile(r"""strftime_now\((["'])(.*?)\1\)""")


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
            texts = texts_around_images(message)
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


def with_note(prompt: Prompt, note: str | Message) -> Prompt:
    """Return the prompt with a paragraph added to its text or its last user turn. A message may add images too."""
    if isinstance(prompt, str) and isinstance(note, str):
        return f"{prompt}\n\n{note}"
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    addition = {"content": note} if isinstance(note, str) else note
    user_turns = [turn for turn, message in enumerate(prompt) if message["role"] == "user"]
    last = max(user_turns, default=len(prompt) - 1)
    return [continued(message, addition, "\n\n") if turn == last else message for turn, message in enumerate(prompt)]
