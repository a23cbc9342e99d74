"""Reading an image from a cell, and the id by which token sequences refer to it.

Every token of an image has the image's id in place of a token id. The id is a negative hash of the pixels. So the
packer and the prefix cache, which compare ids, share a prefix only if its images are the same too.
"""

import base64
import contextlib
import hashlib
import io
import itertools
import os
import re
import reprlib
import threading
import urllib.parse
import weakref
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import PIL.Image
import PIL.ImageOps
import xxhash

from jaxrl_llm.errors import ConfigError, TrainingError, summary
from jaxrl_llm.storage.web_files import fetched, without_credentials

MOST_PIXELS = 64_000_000
IMAGE_TOKEN = -1  # On a device, where ids have 32 bits, every image token has this id.
IMAGE_KEYS = ("bytes", "image", "image_url", "url", "path")  # A mapping's image is under the first that it has.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # Some of Pillow's other formats run a program.
_DATA_URL = re.compile(r"data:[^,]*;base64,", re.IGNORECASE)
_REMOTE_URL = re.compile(r"\w+://")

type Source = Path | bytes | PIL.Image.Image


class AllowedUrl(str):
    """An http or https URL that `read_image` may fetch. No other text is fetched, nor any text made from this one."""


class Image:
    """An image that has been checked. Only its source is kept, so its pixels are decoded when they are needed.

    Images with the same pixels are equal, and `with_id` finds one of them for as long as any prompt holds one.

    Attributes:
        id: The negative number that stands for each of the image's tokens.
        size: The width and height, as a viewer shows the image.
        source: An absolute path, the bytes of a file, or a PIL image.
    """

    def __init__(self, id: int, size: tuple[int, int], source: Source) -> None:
        self.id = id
        self.size = size
        self.source = source
        with _LOCK:
            self._equals = _IN_USE.setdefault(id, weakref.WeakValueDictionary())
            self._equals[next(_SERIAL_NUMBERS)] = self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Image) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"<image of {self.size[0]}x{self.size[1]} pixels, {-self.id:016x}>"

    def __reduce__(self) -> tuple[object, ...]:
        return Image, (self.id, self.size, self.source)

    @staticmethod
    def with_id(id: int) -> "Image":
        """Return the image that an id stands for. Of equal images, it is the one that has been held the longest."""
        with _LOCK:
            equals = _IN_USE.get(id)
            image = next(iter(equals.values()), None) if equals else None
        if image is None:
            raise TrainingError(
                "A sequence has the tokens of an image that no prompt holds. Keep an example's prompt with its ids."
            )
        return image

    def open(self) -> PIL.Image.Image:
        """Return the pixels as an RGB PIL image."""
        pixels = _decoded(self.source)
        if _id_of(pixels) != self.id:
            raise ConfigError(f"{_name(self.source)} has changed since it was read. Put the old image back.")
        return pixels

    def as_text(self) -> str:
        """Return a path or a `data:` URL, from which `read_image` gives this image again."""
        return str(self.source) if isinstance(self.source, Path) else self.as_data_url()

    def as_data_url(self) -> str:
        """Return a `data:` URL with the image's own file or, if it has none, with its pixels as a PNG."""
        if isinstance(self.source, PIL.Image.Image):
            file = io.BytesIO()
            self.open().save(file, "PNG", compress_level=1)
            content = file.getvalue()
        else:
            content = self.source if isinstance(self.source, bytes) else self.source.read_bytes()
        with PIL.Image.open(io.BytesIO(content), formats=_FORMATS) as opened:
            return f"data:{opened.get_format_mimetype()};base64,{base64.b64encode(content).decode()}"


# For each id, this has the images that are in use, oldest first. They alone keep their entry alive.
_IN_USE = weakref.WeakValueDictionary[int, weakref.WeakValueDictionary[int, Image]]()
_SERIAL_NUMBERS = itertools.count()
_LOCK = threading.Lock()
# This has the id and the size of each file that has been checked, by its digest. Splitting off a held-out share reads
# every image, and tokenising then reads it again.
_CHECKED: dict[bytes, tuple[int, tuple[int, int]]] = {}
_MOST_CHECKED = 200_000


def read_image(value: object) -> Image:
    """Decode and check an image, or raise `ConfigError`.

    `value` is a PIL image, a path, a file's bytes, a `data:` URL, an `AllowedUrl`, or a mapping with one of those,
    such as the `{"bytes": ..., "path": ...}` of `datasets`.
    """
    if isinstance(value, Image):
        return value
    source = _source(value)
    digest = _file_digest(source)
    facts = _CHECKED.get(digest)
    if facts is None:
        pixels = _decoded(source)
        facts = (_id_of(pixels), pixels.size)
        if len(_CHECKED) >= _MOST_CHECKED:
            _CHECKED.clear()
        if digest:
            _CHECKED[digest] = facts
    return Image(*facts, source)


def _file_digest(source: Source) -> bytes:
    """Return a hash of the source's file, or nothing if it has none that can be read."""
    if isinstance(source, bytes):
        return xxhash.xxh3_128_digest(source)
    if isinstance(source, Path):
        with contextlib.suppress(OSError), source.open("rb") as file:
            return hashlib.file_digest(file, xxhash.xxh3_128).digest()  # type: ignore[arg-type]
    return b""


def data_url_content(text: str) -> bytes | None:
    """Return the bytes that a `data:` URL holds in base64, or None if the text is no such URL."""
    header = _DATA_URL.match(text)
    try:
        return base64.b64decode(text[header.end() :]) if header else None
    except ValueError as error:
        raise ConfigError(f"The image's data: URL is not valid ({summary(error)}). Encode it again.") from None


def _id_of(pixels: PIL.Image.Image) -> int:
    return -2 - (xxhash.xxh3_64_intdigest(pixels.tobytes(), seed=pixels.width) >> 2)


def _source(value: object) -> Source:
    if isinstance(value, Mapping):
        keys = [key for key in IMAGE_KEYS if value.get(key) is not None]
        return _source(value[keys[0]] if keys else None)
    if isinstance(value, PIL.Image.Image):
        return value
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    if not isinstance(value, str | os.PathLike):
        raise ConfigError(f"{reprlib.repr(value)} is not an image. Give a path, bytes, a data: URL or a PIL image.")
    text = str(value).strip()
    if isinstance(value, AllowedUrl):
        return fetched(text, check=lambda content: _decoded(content, f"The image {without_credentials(text)}"))
    if (content := data_url_content(text)) is not None:
        return content
    if text.startswith("file://"):
        text = urllib.parse.unquote(text.removeprefix("file://"))
    if _REMOTE_URL.match(text):
        raise ConfigError(
            f"The image {without_credentials(text)!r} is a URL, and no URL is fetched here. Download it and give its "
            "path or, for an http or https URL in a row's image column or user turn, set data.fetch_images to true."
        )
    path = os.path.abspath(os.path.expanduser(text))
    if not os.path.isfile(path):
        raise ConfigError(
            f"The image {text!r:.200} is not a file. Paths start from {Path.cwd()}. Correct the path or, if the column "
            "holds something else, give it another name with data.rename."
        )
    return Path(path)


def _decoded(source: Source, name: str | None = None) -> PIL.Image.Image:
    """Return the source's first frame in RGB. `name` is what an error calls the image."""
    name = name or _name(source)
    try:
        if isinstance(source, PIL.Image.Image):
            return _as_shown(source)
        with PIL.Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=_FORMATS) as opened:
            return _as_shown(opened)
    except PIL.UnidentifiedImageError:
        raise ConfigError(f"{name} is not in a known format. Save it as {', '.join(_FORMATS)}.") from None
    except Exception as error:  # Pillow's decoders raise many types of exception.
        raise ConfigError(f"{name} cannot be read ({summary(error)}). Save it again, or leave it out.") from None


def _as_shown(image: PIL.Image.Image) -> PIL.Image.Image:
    """Return an image as a viewer shows it: upright, with 8 bits for each colour, and on white if it is transparent."""
    if not 0 < image.width * image.height <= MOST_PIXELS:
        raise ValueError(f"it has {image.width}x{image.height} pixels, and the limit is {MOST_PIXELS:,}")
    if image.mode == "F":
        raise ValueError("its pixels are floating-point numbers, whose range is not known")
    image = PIL.ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey at 255.
        grey = np.asarray(image).clip(0, 65535) / 257
        image = PIL.Image.fromarray(grey.round().astype(np.uint8))
    if image.has_transparency_data:
        image = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _name(source: Source) -> str:
    return f"The image {str(source)!r}" if isinstance(source, Path) else "The image"
