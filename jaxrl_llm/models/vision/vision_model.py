"""The interface of one family's way of seeing: how an image is written in a prompt, and how it is encoded.

Axes: M tokens of a piece, N tokens of an image, K levels of an image token's embeddings.
"""

import abc
from collections.abc import Callable, Hashable
from typing import Any, ClassVar, NamedTuple

import numpy as np
import PIL.Image
from jax import Array

from jaxrl_llm.models.families.family import Config
from jaxrl_llm.models.vision.tower_table import TowerWeights
from jaxrl_llm.models.weight_table import Table

# A tower takes its settings, its weights and the inputs of one piece, and returns the embeddings [M, K, width].
TowerFunction = Callable[[Any, TowerWeights, Any], Array]


class Piece(NamedTuple):
    """The part of an image that one call of a tower encodes: a tile, or the whole image with padding.

    Attributes:
        tower: A function that JAX can trace and differentiate. It applies every linear layer by `tower_layers.linear`.
        settings: All that its program depends on, apart from the arrays' shapes.
        inputs: A pytree of NumPy arrays.
        rows: Which of the M results are the piece's tokens, in the order that they have in the prompt.
    """

    tower: TowerFunction
    settings: Hashable
    inputs: Any
    rows: np.ndarray


class TowerSize(NamedTuple):
    """The sizes from which a tower's memory and arithmetic are estimated."""

    width: int  # The features of a patch.
    patches: int  # The patches of a piece, with its padding.
    pieces: int


class Layout(NamedTuple):
    """How one image is written in a prompt.

    Attributes:
        parts: What replaces the chat template's image token. Each part is text, or a number of image tokens.
        grid: For multimodal RoPE, the rows and columns in which the image tokens lie. They are then all in one part.
    """

    parts: tuple[str | int, ...]
    grid: tuple[int, int] | None = None

    @property
    def tokens(self) -> int:
        """Return the number of image tokens, N."""
        return sum(part for part in self.parts if isinstance(part, int))


class VisionModel(abc.ABC):
    """A family's image processor and vision tower, without weights. It can be pickled, for the tokenising workers.

    A subclass raises `ConfigError` for a config or a processor's setting that it would compute wrongly.

    Args:
        config: The whole checkpoint's config, with transformers' defaults filled in.
        processor: An instance of `processor_class`.
    """

    processor_class: ClassVar[str]  # The name in transformers of the image processor that needs no PyTorch.

    def __init__(self, config: Config, processor: Any) -> None:
        self.config = config
        self.processor = processor

    @property
    def image_token(self) -> int:
        """Return the id of the token that the chat template writes once for each image."""
        return self.config["image_token_id"]

    @property
    def levels(self) -> int:
        """Return K. Level 0 is a token's embedding, and level k + 1 is added to the output of the decoder's layer k."""
        return 1

    @property
    def processor_settings(self) -> dict[str, Any]:
        """Return the keys of processor_config.json that follow from the image processor's settings."""
        return {}

    @abc.abstractmethod
    def layout(self, width: int, height: int) -> Layout:
        """Return the layout of an image of this size, or raise `ValueError` if the processor refuses that size."""

    @abc.abstractmethod
    def table(self) -> Table:
        """Return the table of the tower's weights, whose tensors have the names that `table_name` gives."""

    def table_name(self, stored_name: str) -> str:
        """Return the name in the table of a checkpoint's tensor, which is also its name in transformers' model."""
        return stored_name.removeprefix("model.")

    @abc.abstractmethod
    def pieces(self, image: PIL.Image.Image) -> list[Piece]:
        """Preprocess an RGB image. The tokens of its pieces, end to end, are the image's N tokens."""

    @abc.abstractmethod
    def size(self, tokens: int) -> TowerSize:
        """Return the sizes of the tower's work on an image of so many tokens."""
