"""The ids to append to a response so that the policy sees something new, with all before them left as it is."""

from typing import Any

from jaxrl_llm.data.chat import Renderer
from jaxrl_llm.data.conversations import Message
from jaxrl_llm.data.markers import BREAK, STAND_IN, continuing_ids, escaped
from jaxrl_llm.data.templates import CALL_ID
from jaxrl_llm.errors import ConfigError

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
