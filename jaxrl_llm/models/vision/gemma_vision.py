"""The vision tower of Gemma 3: a SigLIP encoder, and a projection of pooled patches.

The processor stretches every image to one square. With pan-and-scan, it adds crops of a long image, each stretched to
the same square. So one compiled program serves every image.

Axes: S pixels along the square's side, N tokens.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import PIL.Image
from jax import Array

from jaxrl_llm.errors import ConfigError
from jaxrl_llm.models.array_ops import contract
from jaxrl_llm.models.families.family import Config
from jaxrl_llm.models.vision.siglip import SiglipSizes, siglip_features, siglip_table
from jaxrl_llm.models.vision.tower_table import TowerWeights, tensor
from jaxrl_llm.models.vision.vision_model import Layout, Piece, TowerSize, VisionModel
from jaxrl_llm.models.weight_table import Table

_OPENING = "\n\n<start_of_image>"
_CLOSING = "<end_of_image>\n\n"
_BEFORE_WHOLE_IMAGE = "Here is the original image "
_BEFORE_CROPS = " and here are some crops to help you see better"
# Checkpoints leave these settings null, and transformers' whole processor then supplies these values.
_CROP_DEFAULTS = {
    "pan_and_scan_min_crop_size": 256,
    "pan_and_scan_max_num_crops": 4,
    "pan_and_scan_min_ratio_to_activate": 1.2,
}


class _Sizes(NamedTuple):
    """What the tower's compiled program depends on."""

    encoder: SiglipSizes
    pool: int  # The patches along the side of the square that is averaged into one token.


class Gemma3(VisionModel):
    """The vision model of `gemma3` checkpoints."""

    processor_class = "Gemma3ImageProcessorPil"

    def __init__(self, config: Config, processor: Any) -> None:
        super().__init__(config, processor)
        tower = config["vision_config"]
        side = tower["image_size"]
        if not processor.do_resize or (processor.size.get("height"), processor.size.get("width")) != (side, side):
            raise ConfigError(
                f"The image processor's size is {dict(processor.size)} and its do_resize is {processor.do_resize}, but "
                f"Gemma 3's vision tower takes only squares of {side} pixels. Keep the model's own size and do_resize."
            )
        self.square_tokens = config["mm_tokens_per_image"]
        patch_side = side // tower["patch_size"]
        token_side = math.isqrt(self.square_tokens)
        if token_side**2 != self.square_tokens or patch_side % token_side:
            raise ConfigError(
                f"The model's mm_tokens_per_image is {self.square_tokens}, but {patch_side} by {patch_side} patches "
                "cannot be pooled into that many equal squares. Correct its config.json."
            )
        self.sizes = _Sizes(SiglipSizes.of(tower), pool=patch_side // token_side)
        stored = {name: getattr(processor, name) for name in _CROP_DEFAULTS}
        self.crop_settings = _CROP_DEFAULTS | {name: value for name, value in stored.items() if value is not None}
        for name, value in self.crop_settings.items():
            if value <= 0:
                raise ConfigError(f"The image processor's {name} is {value}. Set it to a positive number.")
            setattr(processor, name, value)

    @property
    def image_token(self) -> int:
        """Return the id of `<start_of_image>`, which the chat template writes once for each image."""
        return self.config["boi_token_index"]

    def layout(self, width: int, height: int) -> Layout:
        """Return the whole image and then any crops, each between two tags and two blank lines."""
        square = (_OPENING, self.square_tokens, _CLOSING)
        crops = []
        if self.processor.do_pan_and_scan:
            no_pixels = np.empty((0, height, width))
            crops = self.processor.pan_and_scan(no_pixels, **self.crop_settings)
        if not crops:
            return Layout(square)
        return Layout((_BEFORE_WHOLE_IMAGE, *square, _BEFORE_CROPS, *(" ", *square) * len(crops)))

    def table(self) -> Table:
        """Return the table of the encoder and the projector, whose matrix is [in, out] and is no linear layer."""
        tower = self.config["vision_config"]
        widths = (tower["hidden_size"], self.config["text_config"]["hidden_size"])
        return siglip_table(tower, "vision_tower.") | {
            "pooled_norm": tensor("multi_modal_projector.mm_soft_emb_norm.weight", widths[0]),
            "projection": tensor("multi_modal_projector.mm_input_projection_weight", *widths),
        }

    def table_name(self, stored_name: str) -> str:
        """Return a tensor's name as transformers 5 has it. Version 4 has one more level of modules."""
        return super().table_name(stored_name).replace("vision_tower.vision_model.", "vision_tower.")

    def pieces(self, image: PIL.Image.Image) -> list[Piece]:
        """Return the whole image and any crops."""
        squares = self.processor(images=[image], return_tensors="np")["pixel_values"]
        return [Piece(_encode_square, self.sizes, square, np.arange(self.square_tokens)) for square in squares]

    def size(self, tokens: int) -> TowerSize:
        """Return the sizes of the squares that have so many tokens."""
        patches = self.square_tokens * self.sizes.pool**2
        return TowerSize(self.config["vision_config"]["hidden_size"], patches, math.ceil(tokens / self.square_tokens))


VISION_MODELS: dict[str, type[VisionModel]] = {"gemma3": Gemma3}


def _encode_square(sizes: _Sizes, weights: TowerWeights, pixels: Array) -> Array:
    """Return the embeddings [N, 1, width] of a square [3, S, S]."""
    hidden = siglip_features(sizes.encoder, weights, pixels).astype(jnp.float32)
    side = pixels.shape[-1] // sizes.encoder.patch // sizes.pool
    pooled = hidden.reshape(side, sizes.pool, side, sizes.pool, -1).mean((1, 3)).reshape(side * side, -1)
    normalised = pooled * jax.lax.rsqrt(jnp.square(pooled).mean(-1, keepdims=True) + sizes.encoder.eps)
    scaled = normalised * (1 + weights["pooled_norm"])
    return contract("ni,io->no", scaled, weights["projection"]).astype(weights["projection"].dtype)[:, None]
