"""What a model is told of a Python function.

Messages in one form, from the several in which conversations are published.

A message has a `role` and text as its `content`. The assistant's may add `reasoning_content`, and `tool_calls` that
each have a `function` with a `name` and a mapping of `arguments`.
"""

import functools
import inspect
import json
import re
import typing
from collections.abc import Mapping
from typing import Any

from jaxrl_llm.data.cells import as_text, parsed, wrong
from jaxrl_llm.errors import ConfigError, summary
from jaxrl_llm.parts import Part, name_of, spec_of, unbind


def arguments_of(tool: Part) -> dict[str, inspect.Parameter]:
    """Those that are the model's to give. Keyword-only ones and bound ones are the run's settings."""
    return {name: p for name, p in spec_of(tool).parameters.items() if p.kind is not p.KEYWORD_ONLY}


def schema(tool: Part) -> dict[str, Any]:
    """From its signature and docstring, by transformers."""
    function, names = unbind(tool)[0], tuple(arguments_of(tool))
    return (_described if isinstance(function, typing.Hashable) else _described.__wrapped__)(
        function, name_of(tool), names
    )


@functools.lru_cache(maxsize=256)
def _described(function: Part, name: str, shown: tuple[str, ...]) -> dict[str, Any]:
    from transformers.utils.chat_template_utils import get_json_schema

    def stand_in() -> None: ...

    try:
        hints = typing.get_type_hints(function if inspect.isroutine(function) else type(function).__call__)
        stand_in.__name__, stand_in.__doc__ = name, inspect.getdoc(function)
        stand_in.__annotations__ = {key: hint for key, hint in hints.items() if key in (*shown, "return")}
        vars(stand_in)["__signature__"] = inspect.Signature([spec_of(function).parameters[key] for key in shown])
        return get_json_schema(stand_in)
    except Exception as error:  # an annotation may be anything
        raise ConfigError(
            f"Tool {name} cannot be described to the model ({summary(error)}). Give it a docstring, and each argument "
            "a type and a line under `Args:`."
        ) from None


Message = dict[str, Any]
REASONING = "reasoning_content"
_REASONING_KEYS = (REASONING, "thinking", "reasoning")

_CALLING = "function_call"  # The role of a turn whose text is a call, in JSON.
_ROLES = dict.fromkeys(("gpt", "chatgpt", "bot", "model"), "assistant")
_ROLES |= dict.fromkeys(("observation", "function_response", "function", "tool_response"), "tool")
_ROLES |= {"human": "user", "tool_call": _CALLING}
_WEIGHT_KEYS = ("weight", "loss", "loss_scale", "train")  # As OpenAI, ms-swift and Axolotl name it.
_SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")
_STORED = re.compile(r"""\s*\[?\s*\{\s*["'](role|content|from|value)["']\s*:""")  # messages in a CSV's cell
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


class JsonText(str):
    """A tool's result that was given as an object, which a template that encodes results must not encode again."""


def as_content(value: Any, column: str) -> str | list[Message]:
    """Return text, or messages. One message alone is a list of one."""
    if isinstance(value, str) and not _STORED.match(value):
        return value
    items = [found] if isinstance(found := parsed(value), Mapping) else found
    if isinstance(value, str):
        if isinstance(items, str) and value.strip()[0] + value.strip()[-2:] == "[}]":
            raise wrong(value, column, "It looks like a list of messages, but is not valid JSON.")
        if not (isinstance(items, list) and all(map(is_message, items))):  # such as an answer in JSON
            return value
    if not isinstance(items, list | tuple):
        return as_text(items, column)
    if not items:
        raise wrong(value, column, "It must hold a message.")
    messages: list[Message] = []
    for item in items:
        message = _message(item, column)
        if message["role"] != _CALLING:
            messages.append(message)
        elif messages and messages[-1]["role"] == "assistant" and item.get("role") == "tool_call":
            messages[-1] = _joined(messages[-1], _calling_turn(message, column))  # ms-swift has one for each call.
        else:
            messages.append(_calling_turn(message, column))
    return messages


def is_message(item: Any) -> bool:
    return isinstance(item, Mapping) and (
        ("from" in item and "value" in item)
        or (isinstance(item.get("role"), str) and bool(item.keys() & {"content", "tool_calls", "function_call"}))
    )


def is_trained(message: Message) -> bool:
    """Return whether a message is the assistant's, and is not marked as mere context."""
    if message["role"] != "assistant":
        return False
    for key in _WEIGHT_KEYS:
        if message.get(key, 1) not in (0, 1):
            raise ConfigError(f"has a turn whose {key} is {message[key]!r}. Set it to 1 to train on the turn, or to 0.")
    return all(message.get(key, 1) for key in _WEIGHT_KEYS)


def _message(item: Any, column: str) -> Message:
    if not is_message(item):
        raise wrong(item, column, "A message must have 'role' and 'content', or 'from' and 'value'.")
    message = {key: value for key, value in item.items() if value is not None}
    if "from" in item and "value" in item:  # ShareGPT
        message |= {"role": str(message.pop("from", None)), "content": message.pop("value", None)}
    role = message["role"].strip().lower()
    message["role"] = _ROLES.get(role, role)

    calls = parsed(message.pop("tool_calls", None) or message.pop("function_call", None) or [])
    if calls:
        message["tool_calls"] = [_call(call, column) for call in (calls if isinstance(calls, list) else [calls])]
    thoughts = [message.pop(key, None) for key in _REASONING_KEYS]
    if reasoning := next((thought for thought in thoughts if isinstance(thought, str) and thought), None):
        message[REASONING] = reasoning
    said = message.get("content", message.get("refusal"))
    message["content"] = "" if said is None and (calls or message.get(REASONING)) else _text(said, message, column)
    return message


def _text(said: Any, message: Message, column: str) -> str:
    """Return a message's content as text. Most templates would print a list or a mapping as Python does, or skip it."""
    may_be_object = message["role"] in ("tool", _CALLING)
    if isinstance(said, list) and said and all(_is_text_part(part, may_be_object) for part in said):
        return "".join(part["text"] for part in said)
    if isinstance(said, list | Mapping) and may_be_object:
        return JsonText(json.dumps(said, ensure_ascii=False, default=str))
    if isinstance(said, list):
        raise wrong(said, column, "Every part of a message must have a 'text'.")
    if said is None:
        raise wrong(message, column, "A message must have some 'content', or 'tool_calls'.")
    return as_text(said, column)


def _is_text_part(part: Any, may_be_object: bool) -> bool:
    """Return whether it is a part of a message's text, as opposed to an item of a tool's result."""
    has_text = isinstance(part, Mapping) and isinstance(part.get("text"), str)
    return has_text and (not may_be_object or part.get("type") == "text")


def _call(call: Any, column: str) -> Message:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise wrong(call, column, "A tool call must have a 'name' and 'arguments'.")
    arguments = parsed(function.get("arguments", function.get("parameters")) or {})
    if not isinstance(arguments, Mapping):
        raise wrong(arguments, column, "A tool call's arguments must be an object, or valid JSON text of one.")
    identified = {"id": call["id"]} if call.get("id") else {}
    return identified | {"type": "function", "function": {"name": function["name"], "arguments": dict(arguments)}}


def _calling_turn(message: Message, column: str) -> Message:
    """Return the assistant's turn for a message whose text is one or more calls, perhaps after some thinking."""
    thinking, close, text = message["content"].rpartition("</think>")
    found = [parsed(each) for each in _TAGGED_CALL.findall(text) or [text]]
    calls = [call for each in found for call in (each if isinstance(each, list) else [each])]
    if not calls or not all(isinstance(call, Mapping) and "name" in call for call in calls):
        return message | {"role": "assistant"}
    beside = _TAGGED_CALL.sub("", text).strip() if "<tool_call>" in text else ""
    calls = [_call(call, column) for call in calls]
    return message | {"role": "assistant", "content": thinking + close + beside, "tool_calls": calls}


def _joined(first: Message, second: Message) -> Message:
    if is_trained(first) != is_trained(second):
        raise ConfigError("has a turn of which only some text or calls are to be trained on. Give them the same loss.")
    calls = [*first.get("tool_calls", ()), *second.get("tool_calls", ())]
    return second | first | {"content": first["content"] + second["content"]} | ({"tool_calls": calls} if calls else {})


def as_tools(value: Any) -> list[Any]:
    """Return the schemas in a column `tools`, or none if it holds something else."""
    tools = parsed(value)
    if isinstance(tools, str) and re.match(r"\s*\[\s*\{", tools):
        raise wrong(value, "tools", "It looks like a list of tools, but is not valid JSON.")
    tools = [parsed(tool) for tool in tools] if isinstance(tools, list) else [tools]
    return tools if all(isinstance(tool, Mapping) or callable(tool) for tool in tools) else []


def described(tools: list[Any]) -> list[Any]:
    """Return tools as templates expect them, from Python functions and from the bare schemas that ShareGPT has."""
    schemas = [schema(tool) if callable(tool) else tool for tool in tools]
    return [{"type": "function", "function": each} if _is_bare(each) else each for each in schemas]


def _is_bare(tool: Any) -> bool:
    return isinstance(tool, dict) and "function" not in tool and tool.get("type", "function") == "function"


def from_transcript(text: Any) -> list[Message] | None:
    r"""Return the turns of HH-RLHF's "\n\nHuman: ...\n\nAssistant: ...", or None for any other text."""
    if not isinstance(text, str) or not text.lstrip().startswith("Human:"):
        return None
    _, *pieces = _SPEAKER.split("\n\n" + text.lstrip())
    turns = zip(pieces[::2], pieces[1::2], strict=True)
    messages = [{"role": _ROLES.get(who.lower(), "assistant"), "content": said.strip()} for who, said in turns]
    return messages if len(messages) > 1 else None
