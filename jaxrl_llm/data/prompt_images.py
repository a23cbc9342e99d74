"""This module puts a row's images into its prompt, from the columns `image` and `images` or from content parts.

A message with images has the tag `<image>` in its text wherever one stands, and lists them in order under `images`.
"""

from collections.abc import Iterator

from jaxrl_llm.data.cells import is_blank, parsed
from jaxrl_llm.data.chat_templates import Prompt
from jaxrl_llm.data.conversations import IMAGE_TAG, IMAGES, Message, images_in
from jaxrl_llm.data.readers import Row, normalised_name
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.models.vision.images import Image, read_image

_COLUMNS = ("image", "images")


def with_images(prompt: Prompt, row: Row) -> Prompt:
    """Return the prompt with each of its images, and of the row's, read and checked as an `Image`.

    The row's images fill the content parts that have no image of their own, or else the `<image>` tags in the user's
    text. With neither, they come before the text of the first user turn, as in TRL.
    """
    from_columns = column_images(row)
    if not from_columns and not images_in(prompt):
        return prompt
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not images_in(messages):
        messages = _with_places(messages, len(from_columns))
    given = images_in(messages)
    places = sum(source is None for source in given)
    is_repeated = not places and len(from_columns) in (0, len(given))  # The column may repeat the parts' own images.
    if places != len(from_columns) and not is_repeated:
        raise ConfigError(
            f"has {len(from_columns)} images in its columns 'image' and 'images', but its prompt has places for "
            f"{places}. Give it one content part or {IMAGE_TAG} tag for each image."
        )
    remaining = iter(from_columns)
    return [_with_images_read(message, remaining) if IMAGES in message else message for message in messages]


def column_images(row: Row) -> list[object]:
    """Return what the row's image columns hold, unread. Their names may be in any case, and a cell may be empty."""
    filled = {}
    for name in row:
        cell = parsed(row[name]) if normalised_name(name) in _COLUMNS else None
        sources = [source for source in (cell if isinstance(cell, list | tuple) else [cell]) if not is_blank(source)]
        if sources:
            filled[name] = sources
    if len(filled) > 1:
        raise ConfigError(f"has images in both {' and '.join(map(repr, filled))}. Keep one, and rename the other.")
    return next(iter(filled.values()), [])


def prompt_to_json(prompt: Prompt) -> Prompt:
    """Return a prompt in which each image is a path or a `data:` URL."""
    if isinstance(prompt, str):
        return prompt
    return [
        message | {IMAGES: [Image.as_text(image) for image in message[IMAGES]]} if IMAGES in message else message
        for message in prompt
    ]


def prompt_from_json(saved: Prompt) -> Prompt:
    """Return the prompt that `prompt_to_json` turned into `saved`."""
    return with_images(saved, {})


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


def _with_images_read(message: Message, from_columns: Iterator[object]) -> Message:
    sources = [next(from_columns) if source is None else source for source in message[IMAGES]]
    return message | {IMAGES: [read_image(source) for source in sources]}
