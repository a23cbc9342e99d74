"""This module writes an image's tokens into rendered text, and shows them again to a reader.

In rendered text, a run of image tokens is one marker that has the image's id and the run's length. Texts with different
images therefore differ, and the code that compares and cuts texts needs to know nothing of images.
"""

import itertools
import secrets
from collections.abc import Iterable, Sequence

import numpy as np

from jaxrl_llm.data.conversations import BREAK
from jaxrl_llm.data.readers import Tokenizer
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.models.vision.image_inputs import has_image_tokens
from jaxrl_llm.models.vision.images import Image
from jaxrl_llm.models.vision.vision_model import VisionModel

_MARKER = secrets.token_hex(8)  # No row can spell this. A text is tokenised by the process that rendered it.


def with_image_tokens(text: str, images: Sequence[Image], vision: VisionModel, tokenizer: Tokenizer) -> str:
    """Return rendered text in which the token that the chat template wrote for each image is that image's layout."""
    token = tokenizer.convert_ids_to_tokens(vision.image_token)
    first, *following = text.split(token)
    if len(following) != len(images):
        raise ConfigError(
            f"The chat template wrote {token} {len(following)} times for {len(images)} images. Set data.template to "
            "one that takes content parts, and keep that token out of the system's and the assistant's turns."
        )
    pieces = [first]
    for image, after in zip(images, following, strict=True):
        try:
            parts = vision.layout(*image.size).parts
        except ValueError as error:
            raise ConfigError(f"The image processor refuses {image} ({error}). Crop it, or leave it out.") from None
        pieces += [part if isinstance(part, str) else f"{BREAK}{_MARKER}{image.id}*{part}{BREAK}" for part in parts]
        pieces.append(after)
    return "".join(pieces)


def marked_ids(piece: str) -> list[int] | None:
    """Return the ids that the text between two `BREAK`s stands for, or None if that text is no marker."""
    if not piece.startswith(_MARKER):
        return None
    image_id, count = piece.removeprefix(_MARKER).split("*")
    return [int(image_id)] * int(count)


def id_array(ids: Sequence[int]) -> np.ndarray:
    """Return ids as an array of 32 bits, or of 64 bits if any is an image's."""
    return np.array(ids, np.int64 if has_image_tokens(ids) else np.int32)


def readable(tokenizer: Tokenizer, ids: Iterable[int], skip_special_tokens: bool = False) -> str:
    """Return the text of token ids, with a note such as `[64 image tokens]` for each run of image tokens."""
    pieces = []
    for is_image, run in itertools.groupby(map(int, ids), lambda token: token < 0):
        tokens = list(run)
        if is_image:
            pieces.append(f"[{len(tokens)} image tokens]")
        else:
            pieces.append(tokenizer.decode(tokens, skip_special_tokens=skip_special_tokens))
    return "".join(pieces)
