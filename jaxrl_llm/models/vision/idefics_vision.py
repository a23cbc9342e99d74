"""The vision tower of Idefics3 and SmolVLM: a SigLIP encoder over square tiles, and a projection of merged patches.

The processor cuts an image into tiles of one size, and adds a tile with the whole image. So one compiled program serves
every image.

Axes: S pixels along a tile's side, N tokens.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
from jax import Array

from jaxrl_llm.errors import ConfigError
from jaxrl_llm.models.families.family import Config
from jaxrl_llm.models.vision.siglip import SiglipSizes, siglip_features, siglip_table
from jaxrl_llm.models.vision.tower_layers import linear
from jaxrl_llm.models.vision.tower_table import TowerWeights, module
from jaxrl_llm.models.vision.vision_model import Layout, Piece, TowerSize, VisionModel
from jaxrl_llm.models.weight_table import Table

_BOUNDARY = "<fake_token_around_image>"
_WHOLE_IMAGE = "<global-img>"
_PROJECTION = "connector.modality_projection.proj"


class _Sizes(NamedTuple):
    """What the tower's compiled program depends on."""

    encoder: SiglipSizes
    merge: int  # The patches along the side of the square that becomes one token.


class Idefics3(VisionModel):
    """The vision model of `idefics3` checkpoints, which include the first SmolVLM models."""

    processor_class = "Idefics3ImageProcessorPil"

    def __init__(self, config: Config, processor: Any) -> None:
        super().__init__(config, processor)
        self.sizes = _Sizes(SiglipSizes.of(config["vision_config"]), merge=config["scale_factor"])
        self.tile = processor.max_image_size["longest_edge"]
        token_side = self.sizes.encoder.patch * self.sizes.merge
        if self.tile < token_side or self.tile % token_side:
            raise ConfigError(
                f"The image processor's max_image_size is {self.tile}, but a token covers {token_side} pixels on each "
                f"side. Set it to a multiple of {token_side}."
            )
        if processor.do_resize and not processor.size.get("longest_edge"):
            raise ConfigError(f"The image processor's size is {dict(processor.size)}. Give it a longest_edge.")
        self.tile_tokens = (self.tile // token_side) ** 2

    @property
    def processor_settings(self) -> dict[str, Any]:
        """Return the number of tokens of a tile, which transformers' processor does not work out for itself."""
        return {"image_seq_len": self.tile_tokens}

    def layout(self, width: int, height: int) -> Layout:
        """Return the tiles row by row, each after a tag with its place, and then the whole image."""
        rows, columns = self._tiles(width, height)
        parts: list[str | int] = []
        for row in range(1, rows + 1):
            for column in range(1, columns + 1):
                parts += [f"{_BOUNDARY}<row_{row}_col_{column}>", self.tile_tokens]
            parts.append("\n\n" if row == rows else "\n")
        return Layout((*parts, _BOUNDARY + _WHOLE_IMAGE, self.tile_tokens, _BOUNDARY))

    def _tiles(self, width: int, height: int) -> tuple[int, int]:
        """Return the rows and columns of tiles, which are 0 if the image is not split.

        The processor's own `get_number_of_image_patches` is wrong if its size is not a multiple of a tile's.
        """
        from transformers.models.idefics3.image_processing_pil_idefics3 import get_resize_output_image_size

        if not self.processor.do_image_splitting:
            return 0, 0
        if self.processor.do_resize:
            no_pixels = np.empty((0, height, width))
            height, width = get_resize_output_image_size(no_pixels, self.processor.size["longest_edge"])
        # The longer side grows to whole tiles. The shorter side grows in proportion, and then to whole tiles too.
        aspect_ratio = width / height
        if width >= height:
            columns = math.ceil(width / self.tile)
            rows = math.ceil(int(columns * self.tile / aspect_ratio) / self.tile)
        else:
            rows = math.ceil(height / self.tile)
            columns = math.ceil(int(rows * self.tile * aspect_ratio) / self.tile)
        return (rows, columns) if rows * columns > 1 else (0, 0)

    def table(self) -> Table:
        """Return the table of the encoder and the projection."""
        tower = self.config["vision_config"]
        shape = (self.config["text_config"]["hidden_size"], tower["hidden_size"] * self.sizes.merge**2)
        return siglip_table(tower, "vision_model.") | module(_PROJECTION, *shape, bias=False)

    def pieces(self, image: PIL.Image.Image) -> list[Piece]:
        """Return the image's tiles."""
        (tiles,) = self.processor(images=[[image]], return_tensors="np")["pixel_values"]
        return [Piece(_encode_tile, self.sizes, tile, np.arange(self.tile_tokens)) for tile in tiles]

    def size(self, tokens: int) -> TowerSize:
        """Return the sizes of the tiles that have so many tokens."""
        patches = self.tile_tokens * self.sizes.merge**2
        return TowerSize(self.config["vision_config"]["hidden_size"], patches, math.ceil(tokens / self.tile_tokens))


class SmolVlm(Idefics3):
    """The vision model of `smolvlm` checkpoints, such as SmolVLM2."""

    processor_class = "SmolVLMImageProcessorPil"


VISION_MODELS: dict[str, type[VisionModel]] = {"idefics3": Idefics3, "smolvlm": SmolVlm}


def _encode_tile(sizes: _Sizes, weights: TowerWeights, pixels: Array) -> Array:
    """Return the embeddings [N, 1, width] of a tile [3, S, S]. A patch takes the nearest position that was trained."""
    side = pixels.shape[-1] // sizes.encoder.patch
    trained_side = math.isqrt(len(weights["positions"]))
    nearest = np.arange(side) * trained_side // side
    positions = weights["positions"][(nearest[:, None] * trained_side + nearest).ravel()]
    hidden = siglip_features(sizes.encoder, weights | {"positions": positions}, pixels)
    tokens = side // sizes.merge
    squares = hidden.reshape(tokens, sizes.merge, tokens, sizes.merge, -1).swapaxes(1, 2)
    return linear(weights, _PROJECTION, squares.reshape(tokens * tokens, 1, -1))
