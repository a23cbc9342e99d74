"""This module puts a row's images into its prompt, from the columns `image` and `images` or from its messages.

A message with images has the tag `<image>` in its text wherever one stands, and lists them under `image_parts`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxrl_llm.data.cells import is_blank, parsed
from jaxrl_llm.data.chat_templates import Prompt
from jaxrl_llm.data.conversations import IMAGE_TAG, IMAGES, JsonText, Message, images_in, with_content_parts
from jaxrl_llm.data.readers import Row, normalised_name
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.models.vision.images import Image, read_image

type Json = Any

_COLUMNS = ("image", "images")
_LISTED = "images"  # Ollama's format lists a message's images under this key.


def has_images(prompt: Prompt, row: Row) -> bool:
    """Return whether a prompt or its row gives any image. None is read."""
    messages = [] if isinstance(prompt, str) else prompt
    if _column_images(row) or images_in(prompt):
        return True
    return any(_result_parts(turn) or _sources(turn.get(_LISTED)) for turn in messages)


def with_images(prompt: Prompt, row: Row) -> Prompt:
    """Return the prompt with each of its images, and of the row's, read and checked as an `Image`.

    The row's images fill the content parts that have no image of their own, or else the `<image>` tags in the user's
    text. With neither, they come before the text of the first user turn, as in TRL.
    """
    if not has_images(prompt, row):
        return prompt
    from_columns = [read_image(source) for source in _column_images(row)]
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    messages = [_with_listed_images(message) for message in messages]
    messages = _with_each_image(messages, lambda source: None if source is None else read_image(source))
    if from_columns == images_in(messages):  # The column may repeat the messages' own images.
        return messages
    unplaced = len(from_columns) - images_in(messages).count(None)
    if unplaced > 0 and not images_in([message for message in messages if message["role"] == "user"]):
        messages = _with_places(messages, unplaced)
    places = images_in(messages).count(None)
    if places == len(from_columns):
        remaining = iter(from_columns)
        return _with_each_image(messages, lambda image: image or next(remaining))
    raise ConfigError(
        f"has {len(from_columns)} images in its columns 'image' and 'images', but its prompt has places for "
        f"{places}. Give it one content part or {IMAGE_TAG} tag for each image."
    )


def with_own_images(response: Prompt) -> Prompt:
    """Return a response with the images of its turns read. The row's columns fill no place in a response."""
    if isinstance(response, str) or not has_images(response, {}):
        return response
    messages = [_with_listed_images(message) for message in response]
    if any(source is None for source in images_in(messages)):
        raise ConfigError(
            "has a content part without an image in a response, but the columns 'image' and 'images' are for the "
            "prompt. Put the image into that part."
        )
    return _with_each_image(messages, read_image)


def prompt_to_json(prompt: Prompt) -> Prompt:
    """Return a prompt in which each image is a path or a `data:` URL."""
    return _with_each_image(prompt, Image.as_text)


def prompt_from_json(saved: Prompt) -> Prompt:
    """Return the prompt that `prompt_to_json` turned into `saved`."""
    return _with_each_image(saved, read_image)


def with_image_ids(prompt: Prompt) -> Json:
    """Return a prompt as JSON in which each image is only its id. The images must be stored or sent beside it."""
    return _with_each_image(prompt, lambda image: image.id)


def from_image_ids(saved: Json) -> Json:
    """Return the prompt that `with_image_ids` turned into `saved`. Its images must be held already."""
    return _with_each_image(saved, Image.with_id)


def _with_each_image(prompt: Prompt, change: Callable[[Any], object]) -> Any:
    if isinstance(prompt, str):
        return prompt
    return [turn | {IMAGES: list(map(change, turn[IMAGES]))} if IMAGES in turn else turn for turn in prompt]


def _sources(cell: object) -> list[object]:
    """Return the images of a cell that holds none, one or a list of them, unread."""
    value = parsed(cell)
    return [source for source in (value if isinstance(value, list | tuple) else [value]) if not is_blank(source)]


def _column_images(row: Row) -> list[object]:
    """Return what the row's image columns hold, unread. Their names may be in any case."""
    cells = {name: _sources(row[name]) for name in row if normalised_name(name) in _COLUMNS}
    filled = [name for name in cells if cells[name]]
    if len(filled) > 1:
        raise ConfigError(f"has images in both {' and '.join(map(repr, filled))}. Keep one, and rename the other.")
    return cells[filled[0]] if filled else []


def _result_parts(message: Message) -> Sequence[Mapping[str, Any]]:
    """Return the content parts of a tool's result that has an image. Any other message has none."""
    return message["content"].parts if isinstance(message.get("content"), JsonText) else ()


def _with_listed_images(message: Message) -> Message:
    """Return a message with a tag for each image that it lists. By default they come before its text."""
    if parts := _result_parts(message):
        return with_content_parts(message, parts)
    content = message["content"]
    sources = _sources(message.get(_LISTED))
    if sources and message["role"] not in ("user", "tool"):
        raise ConfigError(
            f"has an image in a turn of the role {message['role']!r}. Move it to a user's message or a tool's result."
        )
    if not sources:
        return message
    if IMAGE_TAG not in content:
        content = IMAGE_TAG * len(sources) + content
    if content.count(IMAGE_TAG) != len(sources):
        raise ConfigError(f"has a message that lists {len(sources)} images. Give its text one {IMAGE_TAG} for each.")
    return {key: value for key, value in message.items() if key != _LISTED} | {"content": content, IMAGES: sources}


def _with_places(messages: list[Message], count: int) -> list[Message]:
    """Return the messages with a place for each `<image>` tag or, if they have no tag, for `count` images."""
    user_turns = [turn for turn, message in enumerate(messages) if message["role"] == "user"]
    if not user_turns:
        raise ConfigError("has an image, but no user turn to show it in. Give one of its messages the role 'user'.")
    placed = list(messages)
    if not any(IMAGE_TAG in messages[turn]["content"] for turn in user_turns):
        first = messages[user_turns[0]]
        placed[user_turns[0]] = first | {"content": IMAGE_TAG * count + first["content"]}
    for turn in user_turns:
        tags = placed[turn]["content"].count(IMAGE_TAG)
        if tags:
            placed[turn] = placed[turn] | {IMAGES: [None] * tags}
    return placed
