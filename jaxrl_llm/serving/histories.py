"""This module turns a request's messages into token ids, without tokenising any sampled text again.

A client sends its whole conversation with each request, as text. Text does not determine the tokens that the policy
sampled, so each reply's tokens are stored under a digest of the conversation that ends with that reply. The
digest covers the ids of its images, so a request that finds those tokens holds every image among them.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from jaxrl_llm.data.assistant_turns import reply_ids
from jaxrl_llm.data.chat_templates import Prompt, Renderer
from jaxrl_llm.data.conversations import REASONING, Message
from jaxrl_llm.data.passages import is_surely_over, prompt_passage, tokenise
from jaxrl_llm.data.row_formats import Record
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.serving.api_errors import too_long
from jaxrl_llm.serving.bounded_store import BoundedStore
from jaxrl_llm.serving.replies import Reply


class _History(NamedTuple):
    """A conversation through one of the policy's replies."""

    ids: np.ndarray  # [T] These are the request's ids, and then the sampled tokens.
    written_ids: dict[str, str]  # This maps the id that a client knows a call by to the id that the policy wrote.


class Histories:
    """The tokens of a session's conversations. In every method, `arguments` are the chat template's variables."""

    def __init__(self, render: Renderer, context: int, max_bytes: float) -> None:
        self._render = render
        self._context = context
        self._store: BoundedStore[_History] = BoundedStore(max_bytes)

    def add(self, messages: list[Message], arguments: Mapping[str, object], reply: Reply, ids: list[int]) -> None:
        """Remember that `messages` followed by `reply` have the tokens `ids`."""
        history = _History(np.array(ids, np.int64), reply.written_ids)
        *_, before = _digests(messages, arguments)
        for ending in {"", reply.stop}:  # Many harnesses put the stop string back.
            echo = reply.message | {"content": reply.message["content"] + ending}
            self._store.put(_extended(before, echo), history, history.ids.nbytes)

    def chat_ids(self, messages: list[Message], arguments: Mapping[str, object]) -> list[int]:
        """Return the ids of a conversation, which start with those of its latest known reply if that is sound."""
        text = "".join(message.get("name", "") + message["content"] for message in messages)
        self._check_length(text, least_tokens=len(messages))
        digests = list(_digests(messages, arguments))
        for turns in range(len(messages), 0, -1):
            history = self._store.get(digests[turns])
            if history is not None:
                continued = self._continued(history, messages[turns:], arguments)
                return continued or self._spliced(history, self._rendered(messages, arguments))
        return self._rendered(messages, arguments)

    def text_ids(self, text: str) -> list[int]:
        """Return the ids of a plain prompt, to which no chat template applies."""
        return self._rendered(text, {})

    def _continued(self, history: _History, new: list[Message], arguments: Mapping[str, object]) -> list[int] | None:
        """Return the ids of a history and `new` messages as a built-in episode has them, or None if it has no way."""
        if not new or any(message["role"] == "assistant" for message in new):
            return None
        last_token = int(history.ids[-1])
        replies = [_with_written_id(message, history.written_ids) for message in new]
        try:
            ids = reply_ids(self._render, replies, last_token in self._render.stop_ids, arguments, last_token)
        except ConfigError:  # The template may still render the conversation as a whole.
            return None
        instructions = [message["content"].strip() for message in new if message["role"] in ("system", "developer")]
        if not all(instruction in self._text(ids) for instruction in instructions):  # Some templates move these first.
            return None
        return history.ids.tolist() + ids

    def _spliced(self, history: _History, ids: list[int]) -> list[int]:
        """Return freshly rendered `ids` with the history's own tokens at their start, if both spell the same text."""
        end_token = history.ids[-1]
        positions = np.flatnonzero(np.array(ids) == end_token)
        ends = np.count_nonzero(history.ids == end_token)
        if end_token not in self._render.stop_ids or len(positions) < ends:
            return ids
        cut = positions[ends - 1] + 1
        known = history.ids.tolist()
        return known + ids[cut:] if self._text(ids[:cut]) == self._text(known) else ids

    def _rendered(self, prompt: Prompt, arguments: Mapping[str, object]) -> list[int]:
        """Return the ids that a dataset's row with this prompt would have."""
        record = Record({}, prompt, template_args=dict(arguments), plain=isinstance(prompt, str))
        passage = prompt_passage(self._render, record)
        self._check_length(passage.text)
        return next(tokenise(self._render, [passage])).ids.tolist()

    def _check_length(self, text: str, least_tokens: int = 0) -> None:
        """Refuse a prompt that is far too long, without tokenising all of it. The policy checks the exact limit."""
        if least_tokens > self._context or is_surely_over(self._render.tokenizer, text, self._context):
            raise too_long(f"This model's maximum context length is {self._context} tokens. Shorten the prompt.")

    def _text(self, ids: list[int]) -> str:
        """Return the text of the ids that are not an image's."""
        return self._render.tokenizer.decode([token for token in ids if token >= 0], clean_up_tokenization_spaces=False)


def _with_written_id(message: Message, written_ids: dict[str, str]) -> Message:
    """Return a tool's result with the id that the policy wrote for its call, if any, in place of the server's id."""
    if message["role"] != "tool":
        return message
    return message | {"tool_call_id": written_ids.get(message.get("tool_call_id", ""), "")}


def _digests(messages: list[Message], arguments: Mapping[str, object]) -> Iterator[str]:
    """Yield a digest of each prefix of the conversation, starting with the prefix that has no messages."""
    digest = hashlib.sha256(json.dumps(sorted(arguments.items()), default=str).encode()).hexdigest()
    yield digest
    for message in messages:
        digest = _extended(digest, message)
        yield digest


def _extended(digest: str, message: Message) -> str:
    """Return the digest of a conversation with one more message. Clients often trim a reply, so that is ignored."""
    compared: object = message
    if message["role"] == "assistant":
        compared = [message["content"].strip(), message.get(REASONING, "").strip(), message.get("tool_calls")]
    text = json.dumps(compared, sort_keys=True, default=lambda image: image.id)
    return hashlib.sha256((digest + text).encode()).hexdigest()
