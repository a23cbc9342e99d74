"""This module converts published conversation formats to one message format, and Python functions to tool schemas.

A message has a `role`, and text as its `content`. An assistant message may also have `reasoning_content` and
`tool_calls`. Each tool call has a `function` with a `name` and a mapping of `arguments`. A user's or a tool's message
may have `image_parts`, with one entry for each `<image>` in its text.
"""

import functools
import inspect
import json
import re
import typing
from collections.abc import Mapping, Sequence
from typing import Any

from jaxrl_llm.data.cells import as_text, cell_error, parsed
from jaxrl_llm.errors import ConfigError, summary
from jaxrl_llm.models.vision.images import IMAGE_KEYS
from jaxrl_llm.parts import Part, name_of, spec_of, unbind

Message = dict[str, Any]

# Text is split at this Unicode noncharacter before tokenising, so no token spans it and it yields no token itself.
BREAK = "\ufdd0"
IMAGE_TAG = "<image>"
IMAGES = "image_parts"
UNSEEN_IMAGE = "[image]"  # This stands for an image wherever only text can be shown.
_IMAGE_PARTS = ("image", "image_url", "input_image")  # transformers, and OpenAI's two APIs, use these types of part.

REASONING = "reasoning_content"
_REASONING_KEYS = (REASONING, "thinking", "reasoning")
_WEIGHT_KEYS = ("weight", "loss", "loss_scale", "train")  # OpenAI, ms-swift and Axolotl use these for a turn's weight.
_CALL_ROLE = "function_call"  # A turn with this role has a tool call, in JSON, as its text.
_ROLES = {
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("observation", "function_response", "function", "tool_response"), "tool"),
    "human": "user",
    "tool_call": _CALL_ROLE,
}
_SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")
# This matches the start of messages that are stored as text, as in a CSV cell.
_SERIALISED_MESSAGES = re.compile(r"""\s*\[?\s*\{\s*["'](role|content|from|value)["']\s*:""")
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


def tool_parameters(tool: Part) -> dict[str, inspect.Parameter]:
    """Return the parameters that the model fills in. Keyword-only and bound parameters are the run's settings."""
    return {
        name: parameter
        for name, parameter in spec_of(tool).parameters.items()
        if parameter.kind is not parameter.KEYWORD_ONLY
    }


def schema(tool: Part) -> dict[str, Any]:
    """Return a tool's JSON schema, which transformers derives from the tool's signature and docstring."""
    function, _ = unbind(tool)
    build = _cached_schema if isinstance(function, typing.Hashable) else _cached_schema.__wrapped__
    return build(function, name_of(tool), tuple(tool_parameters(tool)))


@functools.lru_cache(maxsize=256)
def _cached_schema(function: Part, name: str, shown: tuple[str, ...]) -> dict[str, Any]:
    """Return the schema of `function` with only the `shown` parameters.

    transformers accepts only a function, so it is given a new, empty function with the reduced signature.
    """
    from transformers.utils.chat_template_utils import get_json_schema

    def stand_in() -> None: ...

    try:
        hints = typing.get_type_hints(function if inspect.isroutine(function) else type(function).__call__)
        stand_in.__name__ = name
        stand_in.__doc__ = inspect.getdoc(function)
        stand_in.__annotations__ = {key: hint for key, hint in hints.items() if key in (*shown, "return")}
        vars(stand_in)["__signature__"] = inspect.Signature([spec_of(function).parameters[key] for key in shown])
        return get_json_schema(stand_in)
    except Exception as error:  # Evaluating an annotation may raise anything.
        raise ConfigError(
            f"Tool {name} cannot be described to the model ({summary(error)}). Give it a docstring, and each argument "
            "a type and a line under `Args:`."
        ) from None


class JsonText(str):
    """A tool result that was an object and is now JSON text. A template must not JSON-encode it a second time.

    Attributes:
        parts: The result itself, if it is content parts with an image. Only a model that sees reads it as such.
    """

    parts: Sequence[Mapping[str, Any]] = ()


def as_content(value: object, column: str) -> str | list[Message]:
    """Return a cell as text or as a list of normalised messages. A single message becomes a list of one."""
    if isinstance(value, str) and not _SERIALISED_MESSAGES.match(value):
        return value
    items = parsed(value)
    if isinstance(items, Mapping):
        items = [items]
    if isinstance(value, str):
        if isinstance(items, str) and value.strip()[0] + value.strip()[-2:] == "[}]":
            raise cell_error(value, column, "It looks like a list of messages, but is not valid JSON.")
        if not (isinstance(items, list) and all(map(is_message, items))):  # It may be an answer written in JSON.
            return value
    if not isinstance(items, list | tuple):
        return as_text(items, column)
    if not items:
        raise cell_error(value, column, "It must hold a message.")
    messages: list[Message] = []
    for item in items:
        message = _normalised_message(item, column)
        if message["role"] != _CALL_ROLE:
            messages.append(message)
        elif messages and messages[-1]["role"] == "assistant" and item.get("role") == "tool_call":
            # ms-swift writes a separate message for each call of one turn.
            messages[-1] = _merged_turns(messages[-1], _calling_turn(message, column))
        else:
            messages.append(_calling_turn(message, column))
    return messages


def is_message(item: object) -> bool:
    """Return whether `item` is a message in ShareGPT's or OpenAI's format."""
    if not isinstance(item, Mapping):
        return False
    if "from" in item and "value" in item:
        return True
    return isinstance(item.get("role"), str) and bool(item.keys() & {"content", "tool_calls", "function_call"})


def is_trained(message: Message) -> bool:
    """Return whether a message is an assistant turn that is trained on, which means that it has no weight of 0."""
    if message["role"] != "assistant":
        return False
    for key in _WEIGHT_KEYS:
        if message.get(key, 1) not in (0, 1):
            raise ConfigError(f"has a turn whose {key} is {message[key]!r}. Set it to 1 to train on the turn, or to 0.")
    return all(message.get(key, 1) for key in _WEIGHT_KEYS)


def images_in(content: str | list[Message]) -> list[Any]:
    """Return the images of all the messages, in order. Text has none."""
    return [] if isinstance(content, str) else [image for message in content for image in message.get(IMAGES, ())]


def texts_around_images(message: Message) -> list[str]:
    """Return a message's text, cut at each of its images. In a message without images, a tag is only text."""
    return message["content"].split(IMAGE_TAG) if IMAGES in message else [message["content"]]


def with_content(message: Message, texts: Sequence[str], images: Sequence[object]) -> Message:
    """Return a message whose content is `texts`, with one of the `images` between each two of them.

    Anything in the texts that spells the tag of an image stays text.
    """
    if not images:
        return {key: value for key, value in message.items() if key != IMAGES} | {"content": "".join(texts)}
    escaped_texts = [text.replace(IMAGE_TAG, f"<{BREAK}{IMAGE_TAG[1:]}") for text in texts]
    return message | {"content": IMAGE_TAG.join(escaped_texts), IMAGES: list(images)}


def with_content_parts(message: Message, parts: Sequence[Mapping[str, Any]]) -> Message:
    """Return a message whose content is `parts`, each of which is an image or has a `text`. No image is read."""
    texts = [""]
    for part in parts:
        if is_image_part(part):
            texts.append("")
        else:
            texts[-1] += part["text"]
    return with_content(message, texts, [image_of(part) for part in parts if is_image_part(part)])


def without_images(message: Message) -> Message:
    """Return a message that has `[image]` in place of each image."""
    if IMAGES not in message:
        return message
    return with_content(message, [UNSEEN_IMAGE.join(texts_around_images(message))], [])


def continued(message: Message, addition: Message, separator: str = "") -> Message:
    """Return a message that goes on with `separator`, and then with the text and the images of `addition`."""
    *before, last = texts_around_images(message)
    first, *after = texts_around_images(addition)
    return with_content(message, [*before, f"{last}{separator}{first}", *after], images_in([message, addition]))


def _normalised_message(item: Any, column: str) -> Message:
    """Return a message with a standard role, text content, and standard keys for reasoning and tool calls."""
    if not is_message(item):
        raise cell_error(item, column, "A message must have 'role' and 'content', or 'from' and 'value'.")
    message = {key: value for key, value in item.items() if value is not None}
    if "from" in item and "value" in item:  # This is ShareGPT's format.
        message |= {"role": str(message.pop("from", None)), "content": message.pop("value", None)}
    role = message["role"].strip().lower()
    message["role"] = _ROLES.get(role, role)

    calls = parsed(message.pop("tool_calls", None) or message.pop("function_call", None) or [])
    if calls:
        message["tool_calls"] = [
            _normalised_call(call, column) for call in (calls if isinstance(calls, list) else [calls])
        ]
    thoughts = [message.pop(key, None) for key in _REASONING_KEYS]
    reasoning = next((thought for thought in thoughts if isinstance(thought, str) and thought), None)
    if reasoning:
        message[REASONING] = reasoning
    content = message.get("content", message.get("refusal"))
    if content is None and (calls or reasoning):
        content = ""
    if message["role"] != "tool" and isinstance(content, list) and any(map(is_image_part, content)):
        if message["role"] != "user":
            raise cell_error(message, column, "Only a user's message or a tool's result may have images.")
        parts = [part if is_image_part(part) else {"text": _content_text([part], message, column)} for part in content]
        return with_content_parts(message, parts)
    message["content"] = _content_text(content, message, column)
    return message


def is_image_part(part: object) -> bool:
    """Return whether `part` is a content part that stands for an image."""
    return isinstance(part, Mapping) and part.get("type") in _IMAGE_PARTS


def image_of(part: Mapping[str, object]) -> object:
    """Return a content part's image, unread, or None if the image is in one of the row's columns."""
    return next((part[key] for key in IMAGE_KEYS if part.get(key) is not None), None)


def _shows_images(result: object) -> bool:
    """Return whether a tool's result is content parts with an image, and not data such as the hits of a search."""

    def is_shown_image(part: Any) -> bool:
        if not is_image_part(part):
            return False
        fields = {key for key, value in part.items() if value is not None}
        source = image_of(part)
        address = source.get("url") if isinstance(source, Mapping) else source
        is_remote = isinstance(address, str) and address.startswith(("http://", "https://"))
        return fields <= {"type", "detail", *IMAGE_KEYS} and not is_remote

    if not isinstance(result, list) or not any(map(is_image_part, result)):
        return False
    return all(is_shown_image(part) or _is_text_part(part, may_be_object=True) for part in result)


def _content_text(content: object, message: Message, column: str) -> str:
    """Return a message's content as text. Most templates would print a list or a mapping as Python does, or skip it."""
    may_be_object = message["role"] in ("tool", _CALL_ROLE)
    if isinstance(content, list) and content and all(_is_text_part(part, may_be_object) for part in content):
        return "".join(part["text"] for part in content)
    if isinstance(content, list | Mapping) and may_be_object:
        text = JsonText(json.dumps(content, ensure_ascii=False, default=str))
        if message["role"] == "tool" and _shows_images(content):
            text.parts = list(content)
        return text
    if isinstance(content, list):
        raise cell_error(content, column, "Every part of a message must have a 'text', or be an image.")
    if content is None:
        raise cell_error(message, column, "A message must have some 'content', or 'tool_calls'.")
    return as_text(content, column)


def _is_text_part(part: object, may_be_object: bool) -> bool:
    """Return whether `part` is a piece of a message's text, as opposed to an item of a tool's result."""
    if not isinstance(part, Mapping) or not isinstance(part.get("text"), str):
        return False
    return not may_be_object or part.get("type") == "text"


def _normalised_call(call: Any, column: str) -> Message:
    """Return a tool call in OpenAI's format, with its arguments as a dict."""
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise cell_error(call, column, "A tool call must have a 'name' and 'arguments'.")
    arguments = parsed(function.get("arguments", function.get("parameters")) or {})
    if not isinstance(arguments, Mapping):
        raise cell_error(arguments, column, "A tool call's arguments must be an object, or valid JSON text of one.")
    identified = {"id": call["id"]} if call.get("id") else {}
    return identified | {"type": "function", "function": {"name": function["name"], "arguments": dict(arguments)}}


def _calling_turn(message: Message, column: str) -> Message:
    """Return the assistant's turn for a message whose text is one or more calls, perhaps after some thinking."""
    thinking, close, text = message["content"].rpartition("</think>")
    blocks = [parsed(block) for block in _TAGGED_CALL.findall(text) or [text]]
    calls = [call for block in blocks for call in (block if isinstance(block, list) else [block])]
    if not calls or not all(isinstance(call, Mapping) and "name" in call for call in calls):
        return message | {"role": "assistant"}
    other_text = _TAGGED_CALL.sub("", text).strip() if "<tool_call>" in text else ""
    calls = [_normalised_call(call, column) for call in calls]
    return message | {"role": "assistant", "content": thinking + close + other_text, "tool_calls": calls}


def _merged_turns(first: Message, second: Message) -> Message:
    """Return one assistant turn with the text and tool calls of both turns."""
    if is_trained(first) != is_trained(second):
        raise ConfigError("has a turn of which only some text or calls are to be trained on. Give them the same loss.")
    merged = second | first | {"content": first["content"] + second["content"]}
    calls = [*first.get("tool_calls", ()), *second.get("tool_calls", ())]
    if calls:
        merged["tool_calls"] = calls
    return merged


def as_tools(value: object) -> list[Any]:
    """Return the tools in the column `tools`, or an empty list if that column holds something else."""
    tools = parsed(value)
    if isinstance(tools, str) and re.match(r"\s*\[\s*\{", tools):
        raise cell_error(value, "tools", "It looks like a list of tools, but is not valid JSON.")
    tools = [parsed(tool) for tool in tools] if isinstance(tools, list) else [tools]
    return tools if all(isinstance(tool, Mapping) or callable(tool) for tool in tools) else []


def tool_schemas(tools: list[Any]) -> list[Any]:
    """Return tools in the format that templates expect, converting Python functions and ShareGPT's bare schemas."""
    schemas = [schema(tool) if callable(tool) else tool for tool in tools]
    return [{"type": "function", "function": tool} if _is_bare(tool) else tool for tool in schemas]


def _is_bare(tool: object) -> bool:
    """Return whether a tool's schema lacks the `{"type": "function", "function": ...}` wrapper."""
    return isinstance(tool, dict) and "function" not in tool and tool.get("type", "function") == "function"


def from_transcript(text: object) -> list[Message] | None:
    r"""Return the turns of HH-RLHF's "\n\nHuman: ...\n\nAssistant: ...", or None for any other text."""
    if not isinstance(text, str) or not text.lstrip().startswith("Human:"):
        return None
    _, *pieces = _SPEAKER.split("\n\n" + text.lstrip())
    turns = zip(pieces[::2], pieces[1::2], strict=True)
    messages = [{"role": _ROLES.get(who.lower(), "assistant"), "content": content.strip()} for who, content in turns]
    return messages if len(messages) > 1 else None
