"""How Qwen2.5-VL, Qwen3-VL and Qwen3.5 see: their images' layouts, and the inputs of the towers in `qwen_tower.py`.

All that depends on an image's shape is computed here on the host. The tokens are padded to a power of two, so a tower
compiles once for each such size.

Axes: P patches, N tokens, K levels of a token's embeddings.
"""

import abc
import math
from typing import Any

import numpy as np
import PIL.Image

from jaxrl_llm.errors import ConfigError
from jaxrl_llm.models.families.family import Config
from jaxrl_llm.models.rope import Rope
from jaxrl_llm.models.tuning import bucket
from jaxrl_llm.models.vision.qwen_tower import Patches, Tower, deepstack_tower, windowed_tower
from jaxrl_llm.models.vision.tower_layers import activation
from jaxrl_llm.models.vision.tower_table import module, stacked_layers, stored_under, tensor
from jaxrl_llm.models.vision.vision_model import Layout, Piece, TowerSize, VisionModel
from jaxrl_llm.models.weight_table import Table

_FEWEST_TOKENS = 64  # Smaller images share one program, since compiling another would cost more than the padding.
# The tower's config key for each setting of the processor that must agree with it.
_SHARED_SETTINGS = {
    "patch_size": "patch_size",
    "temporal_patch_size": "temporal_patch_size",
    "merge_size": "spatial_merge_size",
}


class _QwenVision(VisionModel):
    """What the families share: the image processor, and the order and coordinates of its patches."""

    processor_class = "Qwen2VLImageProcessorPil"

    def __init__(self, config: Config, processor: Any) -> None:
        super().__init__(config, processor)
        self._vision: Config = config["vision_config"]
        self._merge: int = self._vision["spatial_merge_size"]
        _check_processor(processor, self._vision)
        width = config["text_config"]["hidden_size"]
        if self._vision["out_hidden_size"] != width:
            raise ConfigError(
                f"The vision tower's out_hidden_size is {self._vision['out_hidden_size']}, but the language model's "
                f"hidden_size is {width}. Correct the model's config.json."
            )
        activation(self._vision["hidden_act"])
        self._tower = Tower(
            heads=self._vision["num_heads"],
            activation=self._vision["hidden_act"],
            rope=_axial_rope(self._vision),
            patches_per_token=self._merge**2,
        )

    def layout(self, width: int, height: int) -> Layout:
        """Return a token for each square of patches in the image, once the processor has resized it."""
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        side = self.processor.patch_size * self._merge
        if self.processor.do_resize:
            limits = self.processor.size
            height, width = smart_resize(height, width, side, limits["shortest_edge"], limits["longest_edge"])
        if height % side or width % side:
            raise ValueError(f"the processor's do_resize is false, so each side must be a multiple of {side} pixels")
        rows = height // side
        columns = width // side
        return Layout((rows * columns,), (rows, columns))

    def table(self) -> Table:
        """Return the table of the tower's weights."""
        vision = self._vision
        width = vision["hidden_size"]
        patch = (vision["in_channels"], vision["temporal_patch_size"], vision["patch_size"], vision["patch_size"])
        outer, layer = self._own_tables(width, patch)
        layer |= module("attn.qkv", 3 * width, width) | module("attn.proj", width, width)
        return stored_under("visual.", outer | stacked_layers("blocks.", vision["depth"], layer))

    def size(self, tokens: int) -> TowerSize:
        """Return the sizes of the one piece that holds the whole image."""
        return TowerSize(self._vision["hidden_size"], bucket(tokens, _FEWEST_TOKENS) * self._merge**2, pieces=1)

    @abc.abstractmethod
    def _own_tables(self, width: int, patch: tuple[int, ...]) -> tuple[Table, Table]:
        """Return the tables of the weights outside the layers and of one layer, without its attention."""

    def _merger_table(self, first: str, second: str) -> Table:
        """Return the table of the two linear layers that turn a token's patches into its embedding."""
        merged = self._vision["hidden_size"] * self._merge**2
        return module(first, merged, merged) | module(second, self._vision["out_hidden_size"], merged)

    def _patches(self, image: PIL.Image.Image) -> Patches[np.ndarray]:
        """Return an image's patches without padding. Tokens go row by row, and so do the patches within a token."""
        processed = self.processor(images=[image], return_tensors="np")
        _, rows, columns = processed["image_grid_thw"][0]
        grid = np.indices((1, rows, columns), np.int32)
        squares = grid.reshape(3, rows // self._merge, self._merge, columns // self._merge, self._merge)
        coordinates = squares.transpose(1, 3, 2, 4, 0).reshape(-1, 3)
        return Patches(processed["pixel_values"], coordinates, np.ones(len(coordinates), bool))

    def _padded(self, array: np.ndarray) -> np.ndarray:
        """Return `array` [P, ...] followed by zeros, so that its number of tokens is a power of two."""
        tokens = bucket(len(array) // self._tower.patches_per_token, _FEWEST_TOKENS)
        padded = np.zeros((tokens * self._tower.patches_per_token, *array.shape[1:]), array.dtype)
        padded[: len(array)] = array
        return padded


class WindowedQwenVision(_QwenVision):
    """Qwen2.5-VL, most of whose tower's layers attend only within square windows."""

    def __init__(self, config: Config, processor: Any) -> None:
        super().__init__(config, processor)
        token_side = self._vision["patch_size"] * self._merge
        self._window_side: int = self._vision["window_size"] // token_side  # In tokens.
        if self._window_side < 1:
            raise ConfigError(
                f"The vision tower's window_size is {self._vision['window_size']}, but one token is {token_side} "
                "pixels wide. Correct the model's config.json."
            )

    def pieces(self, image: PIL.Image.Image) -> list[Piece]:
        """Return the whole image as one piece, whose patches are ordered by window."""
        patches = self._patches(image)
        _, rows, columns = patches.coordinates.T // (self._window_side * self._merge)
        windows = 1 + rows * (columns.max() + 1) + columns
        order = np.argsort(windows, kind="stable")
        padded = Patches(*(self._padded(array[order]) for array in patches))
        windows = self._padded(windows[order])
        patches_per_token = self._tower.patches_per_token
        block = min(bucket(self._window_side**2, 1) * patches_per_token, len(windows))
        full_layers = tuple(layer in self._vision["fullatt_block_indexes"] for layer in range(self._vision["depth"]))
        tower = self._tower._replace(full_layers=full_layers, block=block)
        return [Piece(windowed_tower, tower, (padded, windows), np.argsort(order[::patches_per_token]))]

    def _own_tables(self, width: int, patch: tuple[int, ...]) -> tuple[Table, Table]:
        units = self._vision["intermediate_size"]
        outer = module("patch_embed.proj", width, *patch, bias=False) | module("merger.ln_q", width, bias=False)
        outer |= self._merger_table("merger.mlp.0", "merger.mlp.2")
        layer = module("norm1", width, bias=False) | module("norm2", width, bias=False)
        layer |= module("mlp.gate_proj", units, width) | module("mlp.up_proj", units, width)
        return outer, layer | module("mlp.down_proj", width, units)


class DeepStackQwenVision(_QwenVision):
    """Qwen3-VL, whose decoder also reads some of the tower's inner layers, and Qwen3.5, whose decoder reads none."""

    def __init__(self, config: Config, processor: Any) -> None:
        super().__init__(config, processor)
        # Qwen3.5's published configs have this key too, but transformers ignores it there.
        listed = list(self._vision["deepstack_visual_indexes"]) if config["model_type"] == "qwen3_vl" else []
        deepstack = [(layer, listed.index(layer)) for layer in range(self._vision["depth"]) if layer in listed]
        self._deepstack = tuple(deepstack[: config["text_config"]["num_hidden_layers"]])

    @property
    def levels(self) -> int:
        """Return K, which counts the tower's output and each inner layer that the decoder reads."""
        return 1 + len(self._deepstack)

    def pieces(self, image: PIL.Image.Image) -> list[Piece]:
        """Return the whole image as one piece."""
        patches = self._patches(image)
        side = math.isqrt(self._vision["num_position_embeddings"])
        rows, row_shares = _interpolation(patches.coordinates[:, 1], side)
        columns, column_shares = _interpolation(patches.coordinates[:, 2], side)
        corners = (rows[:, :, None] * side + columns[:, None]).reshape(-1, 4)
        shares = (row_shares[:, :, None] * column_shares[:, None]).reshape(-1, 4)
        inputs = (Patches(*map(self._padded, patches)), self._padded(corners), self._padded(shares))
        tokens = len(corners) // self._tower.patches_per_token
        return [Piece(deepstack_tower, self._tower._replace(deepstack=self._deepstack), inputs, np.arange(tokens))]

    def _own_tables(self, width: int, patch: tuple[int, ...]) -> tuple[Table, Table]:
        units = self._vision["intermediate_size"]
        outer = module("patch_embed.proj", width, *patch)
        outer["positions"] = tensor("pos_embed.weight", self._vision["num_position_embeddings"], width)
        norm_sizes = {f"deepstack_merger_list.{number}": width * self._merge**2 for _, number in self._deepstack}
        for merger, norm_size in ({"merger": width} | norm_sizes).items():
            outer |= module(f"{merger}.norm", norm_size)
            outer |= self._merger_table(f"{merger}.linear_fc1", f"{merger}.linear_fc2")
        layer = module("norm1", width) | module("norm2", width)
        return outer, layer | module("mlp.linear_fc1", units, width) | module("mlp.linear_fc2", width, units)


def _check_processor(processor: Any, vision: Config) -> None:
    """Raise `ConfigError` if the processor cannot size an image, or if its patches are not the tower's."""
    for setting, key in _SHARED_SETTINGS.items():
        if getattr(processor, setting) != vision[key]:
            raise ConfigError(
                f"The image processor's {setting} is {getattr(processor, setting)}, but the vision tower's {key} is "
                f"{vision[key]}. Set the processor's {setting} to {vision[key]}."
            )
    if processor.do_resize and not (processor.size.get("shortest_edge") and processor.size.get("longest_edge")):
        raise ConfigError(
            f"The image processor's size is {dict(processor.size)}, which does not limit an image's pixels at both "
            "ends. Set its min_pixels and max_pixels."
        )


def _axial_rope(vision: Config) -> Rope:
    """Return the tower's RoPE. Half of a head turns by the patch's row, and half by its column at the same rates."""
    settings = vision["rope_parameters"]
    if settings["rope_type"] != "axial":
        raise ConfigError(f"The vision tower's RoPE type is {settings['rope_type']!r}. Only 'axial' is supported.")
    head_size = vision["hidden_size"] // vision["num_heads"]
    half = Rope.from_config({"rope_type": "default", "rope_theta": settings["rope_theta"]}, head_size // 2)
    count = len(half.frequencies)
    return Rope(half.frequencies * 2).with_sections((0, count, count))


def _interpolation(indices: np.ndarray, side: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the two cells [P, 2] between which each of `indices` [P] falls, and their linear weights [P, 2].

    The indices are stretched so that the first and the last fall on the first and the last of `side` cells.
    """
    places = indices * (side - 1) / max(int(indices.max()), 1)
    before = places.astype(np.int32)
    after = np.minimum(before + 1, side - 1)
    fraction = (places - before).astype(np.float32)
    cells = np.stack([before, after], -1)
    shares = np.stack([1 - fraction, fraction], -1)
    return cells, shares


VISION_MODELS: dict[str, type[VisionModel]] = {
    "qwen2_5_vl": WindowedQwenVision,
    "qwen3_vl": DeepStackQwenVision,
    "qwen3_5": DeepStackQwenVision,
    "qwen3_5_moe": DeepStackQwenVision,
}
