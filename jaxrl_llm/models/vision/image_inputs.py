"""What the decoder is given for the image tokens of its rows, and how the host works that out from their ids.

Axes: R rows, L tokens in a row, K levels of an image token's embeddings.
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_llm.errors import ConfigError
from jaxrl_llm.models.sharding import sharding
from jaxrl_llm.models.vision.images import IMAGE_TOKEN, Image
from jaxrl_llm.models.vision.vision_model import Layout
from jaxrl_llm.runtime import hosts

if TYPE_CHECKING:
    from jaxrl_llm.models.network import Network
    from jaxrl_llm.models.vision.image_encoder import ImageEncoder

_AXES = 3  # Multimodal RoPE turns by a token's time, row and column.


class ImageInputs(NamedTuple):
    """The decoder's inputs for rows that may have images.

    Attributes:
        embeddings: [R, L, K, width] each image token's embeddings, and 0 for any other token.
        offsets: [R, L, 3] what multimodal RoPE adds to each token's position, on each of its axes.
        ahead: [R, L] how many later tokens each token attends to, or None if the model's attention is always causal.
    """

    embeddings: Any
    offsets: Any
    ahead: Any = None

    @property
    def levels(self) -> int:
        """Return K, which is above 1 if the tower also adds to the outputs of some layers (DeepStack)."""
        return self.embeddings.shape[-2]

    def in_place_of(self, embedded: Array, tokens: Array) -> Array:
        """Return the first layer's input [R, L, width]: an image token's first level, and `embedded` elsewhere."""
        return jnp.where(tokens[..., None] == IMAGE_TOKEN, self.embeddings[..., 0, :], embedded)

    def after_layer(self, number: Array | int, hidden: Array) -> Array:
        """Return the output [R, L, width] of the layer `number`, with the next level added if there is one."""
        level = jax.lax.dynamic_index_in_dim(self.embeddings, number + 1, -2, keepdims=False)
        return hidden + jnp.where(number + 1 < self.levels, level, 0)


class TokenSpan(NamedTuple):
    """The tokens from `start` to `stop` of a packed row or of a single sequence, on the host.

    Attributes:
        ids: [L] the ids of the whole row, in which an image token has its image's id.
        end: [L] where each token's subtree ends.
    """

    ids: np.ndarray
    end: np.ndarray
    start: int
    stop: int

    @classmethod
    def of_sequence(cls, ids: Sequence[int] | np.ndarray, start: int, stop: int) -> Self:
        """Return a span of a sequence that has no branches."""
        length = len(ids)
        return cls(np.array(ids, np.int64), np.full(length, length), start, stop)


class _Occurrences(NamedTuple):
    """The tokens that one image has in a row, which may hold the image several times."""

    image: Image
    layout: Layout
    places: np.ndarray  # Each token's index in the row.
    indices: np.ndarray  # Each token's index in its image.


def has_image_tokens(ids: Sequence[int] | np.ndarray) -> bool:
    """Return whether any of the ids is an image's."""
    return len(ids) > 0 and bool(np.min(ids) < 0)


def image_inputs(network: "Network", rows: Sequence[Sequence[TokenSpan]], length: int) -> ImageInputs:
    """Return the inputs, on the devices, for rows of `length` tokens. Each row starts with its spans, end to end."""
    shapes = abstract_image_inputs(network, len(rows), length)
    embeddings = np.zeros(shapes.embeddings.shape, shapes.embeddings.dtype)
    offsets = np.zeros(shapes.offsets.shape, np.int32)
    wanted = [np.unique(span.ids[span.start : span.stop]) for spans in rows for span in spans]
    images = [Image.with_id(image_id) for ids in wanted for image_id in ids[ids < 0].tolist()]
    encoded = _encoder(network).embeddings(images, network.mesh)
    for row, spans in enumerate(rows):
        first = 0
        for span in spans:
            last = first + span.stop - span.start
            occurrences = list(image_occurrences(network, span.ids))
            offsets[row, first:last] = _offsets(span, occurrences)[span.start : span.stop]
            for image, _, places, indices in occurrences:
                inside = (span.start <= places) & (places < span.stop)
                if inside.any():
                    embeddings[row, places[inside] - span.start + first] = encoded[image][indices[inside]]
            first = last
    ahead = None if shapes.ahead is None else _ahead(network, rows, length)
    return hosts.place(ImageInputs(embeddings, offsets, ahead), shapes.embeddings.sharding)


def abstract_image_inputs(network: "Network", rows: int, length: int) -> ImageInputs:
    """Return the shapes, dtypes and shardings of what `image_inputs` returns."""
    layout = sharding(network.mesh, "rows", (rows,))
    shape = (rows, length, _encoder(network).vision.model.levels, network.architecture.width)
    return ImageInputs(
        embeddings=jax.ShapeDtypeStruct(shape, jnp.dtype(network.dtype), sharding=layout),
        offsets=jax.ShapeDtypeStruct((rows, length, _AXES), np.int32, sharding=layout),
        ahead=jax.ShapeDtypeStruct((rows, length), np.int32, sharding=layout) if two_way_tokens(network) else None,
    )


def two_way_tokens(network: "Network") -> int:
    """Return how many image tokens in a row attend to each other both ways, or 0 if attention is always causal.

    A model that attends both ways gives the same number of tokens to every image, and to every crop of an image.
    """
    if not (network.architecture.two_way_images and network.vision):
        return 0
    return network.vision.model.layout(1, 1).tokens


def rope_offset(network: "Network", prompt: Sequence[int]) -> int:
    """Return what must be added to the position of any token after `prompt` to give its position for RoPE."""
    if not has_image_tokens(prompt):
        return 0
    span = TokenSpan.of_sequence([*prompt, 0], 0, 0)
    offsets = _offsets(span, list(image_occurrences(network, span.ids)))
    return int(offsets[-1, 0])


def _encoder(network: "Network") -> "ImageEncoder":
    if network.image_encoder is None:
        raise ConfigError("A prompt has an image, but a model that reads it has no vision tower. Choose one that has.")
    return network.image_encoder


def image_occurrences(network: "Network", ids: np.ndarray) -> Iterator[_Occurrences]:
    """Yield the tokens of each different image in `ids` [L]. Sequences part only between images, so each is whole."""
    for image_id in np.unique(ids[ids < 0]).tolist():
        image = Image.with_id(image_id)
        layout = _encoder(network).vision.model.layout(*image.size)
        places = np.flatnonzero(ids == image_id)
        if len(places) % layout.tokens:
            raise ConfigError(
                f"A sequence has {len(places)} tokens of {image}, but the model gives it {layout.tokens}. Keep an "
                "image's tokens whole, and give every model that reads them the same image processor."
            )
        yield _Occurrences(image, layout, places, np.arange(len(places)) % layout.tokens)


def _ahead(network: "Network", rows: Sequence[Sequence[TokenSpan]], length: int) -> np.ndarray:
    """Return how many later tokens each token attends to, [R, L]. They are the rest of its image, or of its crop."""
    size = two_way_tokens(network)
    ahead = np.zeros((len(rows), length), np.int32)
    for row, spans in zip(ahead, rows, strict=True):
        first = 0
        for span in spans:
            is_image = span.ids < 0
            remaining = np.where(is_image, -is_image.cumsum() % size, 0)[span.start : span.stop]
            row[first : first + len(remaining)] = remaining
            first += len(remaining)
    return ahead


def _offsets(span: TokenSpan, occurrences: list[_Occurrences]) -> np.ndarray:
    """Return the RoPE offsets [L, 3] of the span's whole row.

    The tokens of an image with a grid all take the position of the first, plus their row or column on those axes. The
    image advances the text after it by the grid's longer side, and not by its number of tokens.
    """
    offsets = np.zeros((len(span.ids), _AXES), np.int64)
    shifts = np.zeros(len(span.ids) + 1, np.int64)
    for _, layout, places, indices in occurrences:
        if layout.grid:
            row, column = np.divmod(indices, layout.grid[1])
            offsets[places] = np.stack([-indices, row - indices, column - indices], -1)
            # The shift enters the running sum after the image's last token, and leaves where that token's subtree ends.
            last_places = places[indices == layout.tokens - 1]
            shift = max(layout.grid) - layout.tokens
            np.add.at(shifts, last_places + 1, shift)
            np.subtract.at(shifts, span.end[last_places], shift)
    return offsets + shifts.cumsum()[:-1, None]
