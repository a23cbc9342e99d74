"""The interface of one family's way of seeing: how an image is written in a prompt, and how it is encoded.

Axes: N tokens of an image, K levels of an image token's embeddings.
"""

import abc
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
import PIL.Image
from jax.typing import ArrayLike

from jaxrl_llm.models.families.family import Config

TowerWeights = dict[str, Any]  # A plain pytree of arrays.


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
    def weights(self, tensors: Mapping[str, np.ndarray]) -> TowerWeights:
        """Return the weights that `encode` reads, from the towers' tensors under their names without "model."."""

    @abc.abstractmethod
    def encode(self, weights: TowerWeights, image: PIL.Image.Image) -> ArrayLike:
        """Return the embeddings [N, K, width] of an RGB image, computed on the weights' device and in their dtype."""
