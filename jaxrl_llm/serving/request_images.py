"""This module decodes the images of a request, away from the event loop.

An image comes only as a `data:` URL, so no client can make the server read a file or call another host.
"""

import asyncio
import hashlib
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from jaxrl_llm.data.conversations import IMAGES, Message, images_in
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.models.vision.images import Image, data_url_content, read_image
from jaxrl_llm.models.vision.vision_files import VisionFiles
from jaxrl_llm.serving.api_errors import ApiError, unsupported

# These limits apply to the images of one conversation together.
MAX_IMAGES = 256
MAX_PIXELS = 512_000_000
MAX_IMAGE_BYTES = 64 << 20

# A small file can decode to hundreds of megabytes, so the process decodes one image at a time.
_DECODING = ThreadPoolExecutor(1, "images")


class SentImage(NamedTuple):
    """An image that has not been decoded. `param` is the path of its content part in the request."""

    url: str
    param: str


class ImageReader:
    """Decodes one session's images. An image that the session still holds is not decoded when it is sent again."""

    def __init__(self, vision: VisionFiles | None) -> None:
        self._vision = vision
        self._held = weakref.WeakValueDictionary[bytes, Image]()  # The keys are digests of URLs.

    async def decoded(self, messages: list[Message], param: str) -> list[Message]:
        """Return the messages with an `Image` for each `SentImage`. `param` is their path in the request."""
        sent = images_in(messages)
        if len(sent) > MAX_IMAGES:
            raise ApiError(f"The conversation has {len(sent)} images. Send at most {MAX_IMAGES}.", param)
        images: list[Image] = []
        for image in sent:
            if isinstance(image, SentImage):
                image = await asyncio.get_running_loop().run_in_executor(_DECODING, self._read, image)
            images.append(image)
            _check_totals(images, param)
        remaining = iter(images)
        return [
            turn | {IMAGES: [next(remaining) for _ in turn[IMAGES]]} if IMAGES in turn else turn for turn in messages
        ]

    def _read(self, sent: SentImage) -> Image:
        """Return a checked image, or raise the API's 400."""
        if self._vision is None:
            raise unsupported(sent.param, "It is an image, but the model has no vision tower. Send only text.")
        key = hashlib.sha256(sent.url.encode()).digest()
        if image := self._held.get(key):
            return image
        try:
            model = self._vision.model
            content = data_url_content(sent.url)
            if content is None:
                raise ConfigError(
                    "The server reads no file and fetches no URL for a client. Send the image itself, as "
                    "data:image/png;base64,..."
                )
            image = read_image(content)
            model.layout(*image.size)
        except ConfigError as error:
            raise ApiError(f"{sent.param} cannot be used. {error}", sent.param, code="invalid_image") from None
        except ValueError as error:
            message = f"The image processor refuses {sent.param} ({error}). Crop it, or leave it out."
            raise ApiError(message, sent.param, code="invalid_image") from None
        self._held[key] = image
        return image


def held_bytes(images: list[Image]) -> int:
    """Return the memory that the files of some images take. An image that is there twice counts once."""
    return sum(len(image.source) for image in set(images) if isinstance(image.source, bytes))


def _check_totals(images: list[Image], param: str) -> None:
    """Refuse a conversation whose images would take too long to decode, or too much memory to store."""
    if sum(image.size[0] * image.size[1] for image in images) > MAX_PIXELS:
        raise ApiError(f"The conversation's images have over {MAX_PIXELS:,} pixels. Send fewer or smaller ones.", param)
    if held_bytes(images) > MAX_IMAGE_BYTES:
        message = f"The conversation's images take over {MAX_IMAGE_BYTES >> 20} MiB. Send fewer or smaller ones."
        raise ApiError(message, param)
