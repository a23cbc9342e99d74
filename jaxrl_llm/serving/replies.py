"""This module reads the policy's tokens as an assistant message, with its reasoning, content and tool calls.

A stream reads the tokens so far. It holds back any text that may yet become a stop string, a tag or a tool call, so
the pieces that it sends add up to the message that a plain request gets.
"""

import base64
import dataclasses
import functools
import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jaxrl_llm.data.call_formats import TextArguments, WrittenCall, written_calls
from jaxrl_llm.data.chat_templates import Renderer
from jaxrl_llm.data.conversations import REASONING, Message
from jaxrl_llm.data.image_tokens import readable
from jaxrl_llm.data.json_scanning import object_at
from jaxrl_llm.data.readers import Tokenizer
from jaxrl_llm.data.thinking_formats import (
    GEMMA_CLOSE,
    GEMMA_OPEN,
    MISTRAL_CLOSE,
    MISTRAL_OPEN,
    closes_thinking,
    decode_with_think_tags,
    thinking_format,
)
from jaxrl_llm.serving.api_errors import Json

_OPEN = "<think>"
_CLOSE = "</think>"
_PROMPT_TAIL_TOKENS = 32  # A tag that opens thinking is looked for in this many of the prompt's last tokens.
_THINKING_END = re.compile("|".join(map(re.escape, (_CLOSE, MISTRAL_CLOSE, GEMMA_CLOSE, "<|end|>"))))

# In the formats of `call_formats`, a turn's calls start with one of these tags or with a JSON object.
_CALL_TAGS = (
    "<tool_call>",
    "<|tool_call",
    "<|python_tag|>",
    "[TOOL_CALLS]",
    "<function=",
    "<function_calls>",
    "<\uff5ctool▁call",
    "<\uff5cDSML\uff5c",
    "to=functions.",
)
_CALL_START = re.compile("|".join(map(re.escape, _CALL_TAGS)) + r'|(?:```\w*+\s*+)?(?:\[\s*+)?(?P<json>\{)\s*+"')
_PARTIAL_JSON_START = re.compile(r"(?:`{1,3}\w*+\s*+)?(?:\[\s*+)?(?:\{\s*+)?\Z")


class Reply(NamedTuple):
    """A finished turn of the policy.

    Attributes:
        message: The assistant message that the client gets.
        text: The turn as rewards read it.
        stop: The stop string that was cut from the message, or "".
        written_ids: For each call to which the policy gave an id, that id, by the call's id in `message`.
    """

    message: Message
    text: str
    stop: str
    written_ids: dict[str, str]


@dataclasses.dataclass(frozen=True)
class ReplyReader:
    """Reads the completions of one request.

    Attributes:
        render: The model's renderer.
        ids: The request's ids.
        stop: The request's stop strings.
        tools: The schema of each callable tool's parameters, by the tool's name. With none, no call is looked for.
        one_call: Whether only a turn's first call is returned.
        plain: Whether the prompt is plain text, so that thinking stays in the content.
    """

    render: Renderer
    ids: list[int]
    stop: tuple[str, ...] = ()
    tools: dict[str, Json] = dataclasses.field(default_factory=dict)
    one_call: bool = False
    plain: bool = False

    def finished(self, tokens: list[int]) -> Reply:
        """Return the reply that a whole completion makes."""
        raw, stop = self._raw(tokens)
        calls = self._calls(raw)
        if calls:
            raw = raw[: self._calls_start(raw, tokens, certain=True)].rstrip()
        reasoning, content = self._split(raw, tokens)
        message: Message = {"role": "assistant", "content": content}
        if reasoning:
            message[REASONING] = reasoning
        written_ids = {}
        for number, call in enumerate(calls):
            identifier = _call_id(self.ids + tokens, number)
            function = {"name": call.name, "arguments": call.arguments}
            message.setdefault("tool_calls", []).append({"id": identifier, "type": "function", "function": function})
            if call.id:
                written_ids[identifier] = call.id
        text = decode_with_think_tags(self.render.tokenizer, self._without_end(tokens))
        if self._opening and not closes_thinking(text):
            text = _OPEN + text
        return Reply(message, text, stop, written_ids)

    def so_far(self, tokens: list[int]) -> tuple[str, str]:
        """Return as much of an unfinished completion's reasoning and content as no later token can change."""
        raw, _ = self._raw(tokens)
        raw = raw.rstrip("\ufffd")  # The last character may lack some of its bytes.
        raw = raw[: _partial_start(raw, self.stop)]
        if self.tools:
            raw = raw[: _partial_start(raw, _CALL_TAGS)]
            raw = raw[: self._calls_start(raw, tokens, certain=False)]
        raw = raw[: _partial_start(raw, (_OPEN, _CLOSE, GEMMA_OPEN))]
        raw = raw.rstrip() if self.tools else raw  # Whitespace before a call is not content.
        reasoning, content = self._split(raw, tokens)
        return reasoning, content if content.strip() else ""  # Thinking may yet follow the whitespace.

    @functools.cached_property
    def _opening(self) -> str:
        """Return the tag with which the prompt opens thinking, or "" if it does not."""
        tail = readable(self.render.tokenizer, self.ids[-_PROMPT_TAIL_TOKENS:]).rstrip()
        return next((tag for tag in (_OPEN, MISTRAL_OPEN, GEMMA_OPEN) if tail.endswith(tag)), "")

    def _without_end(self, tokens: list[int]) -> list[int]:
        return tokens[:-1] if tokens and tokens[-1] in self.render.stop_ids else tokens

    def _raw(self, tokens: list[int]) -> tuple[str, str]:
        """Return a turn's text with its special tokens, up to the first stop string, and that stop string or ""."""
        text = self.render.tokenizer.decode(self._without_end(tokens), clean_up_tokenization_spaces=False)
        end, stop = min(((text.find(stop), stop) for stop in self.stop if stop in text), default=(len(text), ""))
        return ("" if self.plain else self._opening) + text[:end], stop

    def _readable(self, raw: str, tokens: list[int]) -> str:
        """Return a part of a turn's raw text without its special tokens, and with thinking between `<think>` tags."""
        hidden = _hidden_tokens(self.render.tokenizer)
        for token in hidden.keys() & self._without_end(tokens):
            raw = raw.replace(hidden[token], "")
        own_format = thinking_format(self.render.tokenizer)
        return own_format.translate(raw) if own_format else raw

    def _split(self, raw: str, tokens: list[int]) -> tuple[str, str]:
        """Return the reasoning that starts a turn, and the content after it."""
        text = self._readable(raw, tokens)
        if self.plain or not text.lstrip().startswith(_OPEN):
            return "", text
        reasoning, _, content = text.partition(_CLOSE)
        return reasoning.replace(_OPEN, "").strip(), content.lstrip()

    def _calls(self, raw: str) -> list[WrittenCall]:
        """Return a turn's calls, or none at all if one is malformed, so that the client sees what was written."""
        attempts, _ = written_calls(raw, self.tools) if self.tools else ([], "")
        calls = []
        for call in attempts:
            if call is None:
                return []
            arguments = call.arguments
            if isinstance(arguments, TextArguments):
                arguments = arguments.typed(_with_plain_properties(self.tools.get(call.name, {})))
            if not isinstance(arguments, dict) or not _is_strict_json([call.name, arguments]):
                return []
            calls.append(call._replace(arguments=arguments))
        return calls[:1] if self.one_call else calls

    def _calls_start(self, raw: str, tokens: list[int], certain: bool) -> int:
        """Return where a turn's calls start. Unless `certain`, that is the first place where they might."""
        position = 0
        if self._readable(raw, tokens).lstrip().startswith(_OPEN):
            end = _THINKING_END.search(raw)
            position = end.end() if end else len(raw)
        while start := _CALL_START.search(raw, position):
            if not certain or not start["json"]:
                return start.start()
            _, reached = object_at(raw, start.start("json"))
            if any(written_calls(raw[start.start("json") : reached], self.tools)[0]):
                return start.start()
            position = start.end()
        partial = None if certain else _PARTIAL_JSON_START.search(raw, position)
        return partial.start() if partial else len(raw)


@functools.lru_cache(maxsize=16)
def _hidden_tokens(tokenizer: Tokenizer) -> dict[int, str]:
    """Return the text of each special token that a client does not see, by its id."""
    own_format = thinking_format(tokenizer)
    kept = own_format.tokens if own_format else ()
    added = tokenizer.added_tokens_decoder.items()
    return {number: token.content for number, token in added if token.special and token.content not in kept}


def _partial_start(text: str, tags: Iterable[str]) -> int:
    """Return where the longest ending of `text` starts that is the start of a tag, but not all of it.

    >>> _partial_start("a </thi", ["</think>"]), _partial_start("a </think>", ["</think>"])
    (2, 10)
    """
    lengths = (length for tag in tags for length in range(1, len(tag)) if text.endswith(tag[:length]))
    return len(text) - max(lengths, default=0)


def _with_plain_properties(parameters: Json) -> Json:
    """Return a client's schema with only the properties that are objects. JSON Schema also allows `true` there."""
    properties = parameters.get("properties")
    pairs = properties.items() if isinstance(properties, dict) else ()
    return {"properties": {name: schema for name, schema in pairs if isinstance(schema, dict)}}


def _is_strict_json(value: object) -> bool:
    """Return whether every client can read the value, which rules out NaN and lone surrogates."""
    try:
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        return False
    return True


def _call_id(ids: Sequence[int], number: int) -> str:
    """Return a call's id, of nine letters and digits as some templates require.

    A template may show the id to the policy, so it is a digest of the tokens, which a repeated run also has.
    """
    return base64.b32encode(hashlib.sha256(repr((ids, number)).encode()).digest())[:9].decode()
