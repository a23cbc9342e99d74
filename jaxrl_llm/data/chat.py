"""From a prompt to the ids that the model sees."""

import dataclasses
import datetime
import re
from collections.abc import Mapping
from typing import Any

from jaxrl_llm.errors import ConfigError, summary

Prompt = str | list[dict[str, Any]]
_TAG = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")
_CLOCK = re.compile(r"""strftime_now\((["'])(.*?)\1\)""")  # it would change the prompts of a run resumed tomorrow


@dataclasses.dataclass(frozen=True)
class Chat:
    chat: bool = True  # whether plain text becomes a user turn
    system: str | None = None  # for prompts that have no system turn
    template_args: dict[str, Any] = dataclasses.field(default_factory=dict)  # such as enable_thinking
    now: datetime.datetime = dataclasses.field(default_factory=datetime.datetime.now)  # for templates with a date


class Renderer:
    def __init__(self, tokenizer: Any, settings: Chat) -> None:
        self.tokenizer, self.settings = tokenizer, settings
        template = tokenizer.get_chat_template() if tokenizer.chat_template else ""
        self.template = _CLOCK.sub(lambda call: repr(settings.now.strftime(call[2])), template)
        self.wraps = settings.chat and bool(self.template)
        if not self.wraps and settings.system:
            raise ConfigError("system is set, but it needs a chat template and chat: true. Put it in the prompts.")
        self.bos = [i for i in tokenizer.encode("a")[:1] if i == tokenizer.bos_token_id]
        probe = self._template([{"role": "user", "content": "Hello"}]) if self.wraps else ""
        self.openings = tuple(_TAG.findall(probe.partition("Hello")[0]))
        self.ending = probe.rpartition("Hello")[2].strip()

    def __call__(self, prompt: Prompt) -> tuple[str, list[int]]:
        """The text and its ids. A template decides about BOS; plain text has one if the model uses one."""
        if isinstance(prompt, str) and (not self.wraps or self._is_rendered(prompt)):
            ids = self.tokenizer.encode(prompt, add_special_tokens=False, verbose=False)
            return prompt, ids if ids[:1] == self.bos else self.bos + ids
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if self.settings.system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self.settings.system}, *messages]
        text = self._template(messages)
        return text, self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _is_rendered(self, text: str) -> bool:
        return text.lstrip().startswith(self.openings) or (bool(self.ending) and text.rstrip().endswith(self.ending))

    def _template(self, messages: list[dict[str, Any]]) -> str:
        if not self.template:
            raise ConfigError(
                "The prompt is a list of messages, but the model has no chat template. Set data.template."
            )
        unfinished = messages[-1]["role"] == "assistant"  # the response continues that turn
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                chat_template=self.template,
                tokenize=False,
                add_generation_prompt=not unfinished,
                continue_final_message=unfinished,
                **self.settings.template_args,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise ConfigError(f"The chat template refused the prompt ({summary(error)}). Change either.") from None


def is_prompt(value: Any) -> bool:
    """Text that is not blank, or messages that each have a role, and content or tool calls."""
    if isinstance(value, str):
        return bool(value.strip())

    def is_message(item: Any) -> bool:
        return isinstance(item, Mapping) and "role" in item and bool({"content", "tool_calls"} & item.keys())

    return isinstance(value, list) and bool(value) and all(map(is_message, value))
