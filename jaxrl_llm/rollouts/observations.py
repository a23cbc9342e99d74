"""This module reads the images that tools and environments return, and fits an observation to what the policy can take.

Only an object is ever read as an image. Text stays text, whatever it spells.
"""

import functools
import io
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import PIL.Image

from jaxrl_llm.data.assistant_turns import inline_ids, truncate_middle
from jaxrl_llm.data.conversations import (
    IMAGE_TAG,
    IMAGES,
    UNSEEN_IMAGE,
    Message,
    image_of,
    images_in,
    is_image_part,
    texts_around_images,
    with_content,
    with_content_parts,
    without_images,
)
from jaxrl_llm.data.readers import Tokenizer
from jaxrl_llm.data.transcripts import Observation
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.models.vision.images import Image, read_image
from jaxrl_llm.models.vision.vision_files import VisionFiles

type ContentPart = Mapping[str, Any]

_IMAGE_OBJECTS = (PIL.Image.Image, Image, bytes, bytearray, os.PathLike)


class ResultWithImages(str):
    """The text of a tool's result, in which each image is `[image]`.

    Attributes:
        parts: The result's content parts, whose images have been read.
    """

    parts: list[ContentPart]

    @classmethod
    def of(cls, parts: list[ContentPart]) -> Self:
        """Return the result that consists of `parts`."""
        result = cls("".join(UNSEEN_IMAGE if is_image_part(part) else part["text"] for part in parts))
        result.parts = parts
        return result


def content_parts(value: object) -> list[ContentPart] | None:
    """Return an image, or a list of images, texts and content parts, as content parts, and anything else as None."""
    items: Sequence[Any] = value if isinstance(value, list | tuple) else [value]
    if all(isinstance(item, str) for item in items) or (isinstance(value, Mapping) and not is_image_part(value)):
        return None
    parts: list[ContentPart] = []
    for item in items:
        if isinstance(item, str):
            parts.append({"type": "text", "text": item})
        elif isinstance(item, PIL.Image.Image | Image):
            parts.append({"type": "image", "image": item})
        elif is_image_part(item) or _is_text_part(item):
            parts.append(item)
        else:
            return None
    return parts


def tool_result(value: object) -> str | None:
    """Return a tool's result as text that keeps its images, or None unless it is an image or content parts.

    A part whose image is a string is data, and is not read, since the model may have chosen that string.
    """
    parts = content_parts(value)
    if parts is None or not all(isinstance(image_of(part), _IMAGE_OBJECTS) for part in filter(is_image_part, parts)):
        return None
    if not any(map(is_image_part, parts)):
        return "".join(part["text"] for part in parts)
    try:
        read = [{"type": "image", "image": snapshot(image_of(part))} if is_image_part(part) else part for part in parts]
    except ConfigError as error:  # The model's arguments may be the cause, as with an empty crop, so the run goes on.
        raise ValueError(str(error)) from None
    return ResultWithImages.of(read)


def read_observation(value: Any) -> Any:
    """Return what an environment returned, with its images read and its content parts joined into text.

    An image, or content parts with one, become a user's message. A value of no known form is returned as it is.
    """
    if parts := content_parts(value):
        message = _read_message({"role": "user", "content": parts})
        return [message] if IMAGES in message else message["content"]
    if isinstance(value, list):
        return [_read_message(dict(item)) if isinstance(item, Mapping) else item for item in value]
    return value


def snapshot(source: object) -> Image:
    """Return an image that holds its own bytes, since its maker may draw on the same canvas or file again."""
    if isinstance(source, Image):
        return source
    image = read_image(source.copy() if isinstance(source, PIL.Image.Image) else source)
    if isinstance(image.source, bytes):
        return image
    if isinstance(image.source, Path):
        return read_image(image.source.read_bytes())
    file = io.BytesIO()
    pixels = image.open()
    pixels.info.clear()  # Reading has applied the rotation and the transparency already.
    pixels.save(file, "PNG", compress_level=1)
    return Image(image.id, image.size, file.getvalue())


def as_seen(observation: Observation, vision: VisionFiles | None) -> Observation:
    """Return an observation as a model with this `vision` gets it.

    A model that cannot see reads `[image]` in a tool's result. For any other image, this raises `ConfigError`.
    """
    if isinstance(observation, str) or not images_in(observation):
        return observation
    try:
        if vision is None:
            raise ConfigError(
                "The environment gave an image, but the model has no vision tower. Choose a model that has one, or "
                "have the environment give text."
            )
        vision.check_supported()
    except ConfigError:
        if images_in([message for message in observation if message["role"] != "tool"]):
            raise
        _warn_of_unseen_image()
        return [without_images(message) for message in observation]
    return observation


def truncated(tokenizer: Tokenizer, observation: Observation, max_tokens: int) -> Observation:
    """Return an observation in which each message has about `max_tokens` tokens of text at most. Images stay whole."""
    if isinstance(observation, str):
        return truncate_middle(tokenizer, observation, max_tokens)
    return [_truncated_message(tokenizer, message, max_tokens) for message in observation]


def _truncated_message(tokenizer: Tokenizer, message: Message, max_tokens: int) -> Message:
    """Return a message whose texts share `max_tokens`. A long text also gets what the shorter texts leave."""
    texts = texts_around_images(message)
    left = max_tokens
    for done, index in enumerate(sorted(range(len(texts)), key=lambda index: len(texts[index]))):
        share = max(left // (len(texts) - done), 1)
        texts[index] = truncate_middle(tokenizer, texts[index], share)
        if done + 1 < len(texts):
            left -= min(len(inline_ids(tokenizer, texts[index])), share)
    return with_content(message, texts, images_in([message]))


def _read_message(message: Message) -> Message:
    """Return a message whose content is text, with a snapshot of each of its images."""
    if parts := content_parts(message.get("content")):
        message = with_content_parts(message, parts)
    if IMAGES not in message:
        return message
    if message.get("role") not in ("user", "tool"):
        raise ConfigError(
            f"The environment gave an image in a message of the role {message.get('role')!r}. Give that message the "
            "role 'user' or 'tool'."
        )
    tags = str(message.get("content")).count(IMAGE_TAG)
    if tags != len(message[IMAGES]):
        raise ConfigError(
            f"The environment gave a message with {len(message[IMAGES])} images and {tags} {IMAGE_TAG} tags. Keep one "
            "tag for each of its image_parts, or give its content as a list of content parts."
        )
    return message | {IMAGES: [snapshot(source) for source in message[IMAGES]]}


def _is_text_part(item: object) -> bool:
    """Return whether `item` is a content part with text, and has no other field that joining the texts would lose."""
    if not isinstance(item, Mapping) or item.keys() != {"type", "text"}:
        return False
    return item["type"] == "text" and isinstance(item["text"], str)


@functools.cache
def _warn_of_unseen_image() -> None:
    message = "A tool returned an image, which the model cannot see. The model reads %s in its place."
    logging.getLogger(__name__).warning(message, UNSEEN_IMAGE)
