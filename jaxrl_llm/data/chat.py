"""From a prompt to the text that the model sees."""

import contextlib
import dataclasses
import datetime
import re
from collections.abc import Iterator, Mapping
from typing import Any

from jaxrl_llm.data.conversations import JsonText, Message, described
from jaxrl_llm.data.markers import escaped
from jaxrl_llm.data.templates import Lost, Template, template_of
from jaxrl_llm.errors import ConfigError, summary

Prompt = str | list[dict[str, Any]]
_TRUSTED = ("system", "developer", "assistant")  # Their turns may spell special tokens on purpose.
_REASONING = re.compile("reasoning|thinking")
_TAG = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")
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
        self.openings = tuple(_TAG.findall(probe.partition("Hello")[0]))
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
