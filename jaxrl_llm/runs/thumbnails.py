"""The thumbnails in samples.jsonl.

A logged message names each of its images by the image's `repr`. The first line that names an image ends with the field
`thumbnails`, which maps that name to a JPEG file in base64. So a log that a resume or a fork cuts short still has the
thumbnail of every image that it names.
"""

import base64
import contextlib
import io
import json
from collections.abc import Container

import PIL.Image

from jaxrl_llm.data.conversations import images_in
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.models.vision.images import Image
from jaxrl_llm.runs.folder import JsonObject

LONGEST_SIDE = 192  # In pixels.
_MOST_CHARACTERS = 65_536  # Coloured noise, which compresses worst, takes under half of this.
_QUALITY = 75
_FIELD = "thumbnails"


def has_images(record: JsonObject) -> bool:
    """Return whether a group's record has an image or a thumbnail."""
    return _FIELD in record or bool(_images_of(record))


def with_thumbnails(record: JsonObject, written: Container[str] = ()) -> JsonObject:
    """Return a group's record with the thumbnails of its images, except those whose names are in `written`.

    A record that a checkpoint has stored has only names for images, and has all its thumbnails already.
    """
    thumbnails = {name: text for name, text in record.get(_FIELD, {}).items() if name not in written}
    for image in _images_of(record):
        if repr(image) not in written:
            with contextlib.suppress(ConfigError):  # A file that has gone since it was encoded must not end the run.
                thumbnails[repr(image)] = _thumbnail(image)
    without = {key: value for key, value in record.items() if key != _FIELD}
    return without | {_FIELD: thumbnails} if thumbnails else without


def names_in(record: JsonObject) -> list[str]:
    """Return the names of the images whose thumbnails a record has."""
    return list(record.get(_FIELD, ()))


def thumbnails_in(line: bytes) -> dict[str, object]:
    """Return the unchecked thumbnails of a line of the log, by name. The rest of the line is not parsed."""
    start = line.rfind(f'"{_FIELD}": {{'.encode())
    try:
        thumbnails = json.loads(b"{" + line[start:])[_FIELD] if start >= 0 else {}
    except (ValueError, RecursionError):  # The line is damaged, or the key is that of an object inside it.
        return {}
    return thumbnails if isinstance(thumbnails, dict) else {}


def is_thumbnail(text: object) -> bool:
    """Return whether a value from a log is a small JPEG file in base64."""
    if not isinstance(text, str) or len(text) > _MOST_CHARACTERS:
        return False
    try:
        with PIL.Image.open(io.BytesIO(base64.b64decode(text, validate=True)), formats=["JPEG"]) as opened:
            return max(opened.size) <= LONGEST_SIDE
    except Exception:  # Pillow's decoders raise many types of exception.
        return False


def _images_of(record: JsonObject) -> list[Image]:
    """Return each different image in a group's prompt and episodes."""
    conversations = [record.get("prompt"), *record.get("messages", ())]
    turns = [turn for turns in conversations if isinstance(turns, list) for turn in turns if isinstance(turn, dict)]
    return list(dict.fromkeys(image for image in images_in(turns) if isinstance(image, Image)))


def _thumbnail(image: Image) -> str:
    pixels = image.open()
    pixels.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    pixels.info.clear()  # Pillow would copy the file's comment.
    file = io.BytesIO()
    pixels.save(file, "JPEG", quality=_QUALITY)
    return base64.b64encode(file.getvalue()).decode()
