"""This module marks the image URLs of a row as ones that may be fetched, for `data.fetch_images`.

Nothing is fetched here. A marked URL is fetched when its image is read, so a stream or a tokenising worker fetches only
the images that it uses. A marked URL equals its text, so a reward and the digest of the data see no difference.
"""

import re
from collections.abc import Callable, Mapping

from jaxrl_llm.data.cells import parsed
from jaxrl_llm.data.conversations import is_image_part, is_message
from jaxrl_llm.data.readers import Row, normalised_name
from jaxrl_llm.models.vision.images import AllowedUrl

_WEB_URL = re.compile(r"\s*https?://", re.IGNORECASE)
_MENTIONS_URL = re.compile(r"https?:\\?/", re.IGNORECASE)  # JSON text may escape each slash.
_IMAGE_COLUMNS = ("image", "images")
_USER_ROLES = ("user", "human")


def with_allowed_urls(row: Row) -> Row:
    """Return the row with an `AllowedUrl` for each URL in its image columns, or among the images of a user's turn."""
    return {
        name: _in_cell(cell, _in_images if normalised_name(name) in _IMAGE_COLUMNS else _in_messages)
        for name, cell in row.items()
    }


def _in_cell(cell: object, mark: Callable[[object], object]) -> object:
    """Return a cell with its URLs marked. One that spells a list, as in a CSV file, is parsed only if it has any."""
    if isinstance(cell, str) and not _MENTIONS_URL.search(cell):
        return cell
    marked = mark(parsed(cell))
    return marked if _has_mark(marked) else cell


def _in_images(value: object) -> object:
    """Mark every URL in an image, a content part or a list of them."""
    if isinstance(value, Mapping):
        return {key: _in_images(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_in_images, value))
    return AllowedUrl(value) if isinstance(value, str) and _WEB_URL.match(value) else value


def _in_messages(value: object) -> object:
    """Mark the images of users' messages. Other turns hold what a model or a tool wrote."""
    if isinstance(value, list | tuple):
        return list(map(_in_messages, value))
    if not isinstance(value, Mapping) or not is_message(value):
        return value
    if str(value.get("from", value.get("role"))).strip().lower() not in _USER_ROLES:
        return value
    message = dict(value)
    for key, item in value.items():
        if key == "images":
            message[key] = _in_cell(item, _in_images)
        elif key in ("content", "value") and isinstance(item, list):
            message[key] = [_in_images(part) if is_image_part(part) else part for part in item]
    return message


def _has_mark(value: object) -> bool:
    if isinstance(value, dict):
        return any(map(_has_mark, value.values()))
    return any(map(_has_mark, value)) if isinstance(value, list) else isinstance(value, AllowedUrl)
