"""FP8 checkpoints, whose weights are dequantised as they are read.

Such a checkpoint stores a matrix as 8-bit floats, beside a tensor of scales. Each scale multiplies one block of the
matrix. A block may be a tile, part of a row, a whole row or the whole matrix.
"""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from jaxrl_llm.errors import ConfigError
from jaxrl_llm.models.families.family import Config
from jaxrl_llm.models.stored_tensors import FLOATS, Index, StoredTensor

KEY = "quantization_config"
_DEFAULT_BLOCK = (128, 128)  # The default of transformers' FineGrainedFP8Config.
_WEIGHT_DTYPES = ("F8_E4M3", "F8_E5M2")
_SCALE_DTYPES = (*FLOATS, "F8_E8M0", "U8")
_SCALE_SUFFIXES = ("_scale_inv", "_scale")  # Despite their names, both multiply the stored weight.
# These scales are for quantising activations and the KV cache, which are not quantised here.
_UNUSED_SCALES = ("activation_scale", ".input_scale", ".k_scale", ".v_scale")


@dataclasses.dataclass(frozen=True)
class Fp8:
    """How a checkpoint's weights are quantised.

    Attributes:
        tiles: The rows and columns of each size of tile that the config names. A matrix's last tiles may be cut short,
            so the number of scales does not reveal their size.
    """

    tiles: tuple[tuple[int, int], ...] = ()


def read_fp8(config: Config) -> Fp8 | None:
    """Return how a config.json says that the weights are quantised, or None.

    MXFP4 also gives None, since its tensors describe themselves (see `fused_experts`). Any other scheme is refused.
    """
    text = config.get("text_config")
    settings = config.get(KEY) or (text.get(KEY) if isinstance(text, Mapping) else None)
    if not settings:
        return None
    method = settings.get("quant_method") if isinstance(settings, Mapping) else None
    if method == "mxfp4":
        return None
    if method == "fp8":
        _require(settings, "expert_dtype", "fp8")
        tiles = [settings.get("weight_block_size", _DEFAULT_BLOCK)]
    elif method == "compressed-tensors":
        tiles = _compressed_tensors_tiles(settings)
    else:
        _refuse("quant_method", method)
    return Fp8(tuple(_checked_tile(tile) for tile in tiles if tile is not None))


def without_quantisation(config: Config) -> dict[str, Any]:
    """Return a copy of a config.json that describes the dequantised model."""
    plain = {key: value for key, value in config.items() if key != KEY}
    if (config.get(KEY) or {}).get("quant_method") == "mxfp4" and "torch_dtype" not in config:
        plain.setdefault("dtype", "bfloat16")  # gpt-oss's config names no dtype. bfloat16 holds MXFP4 exactly.
    if isinstance(plain.get("text_config"), Mapping):
        plain["text_config"] = without_quantisation(plain["text_config"])
    return plain


def _compressed_tensors_tiles(settings: Config) -> list[object]:
    """Return each group's size of tile, or raise unless the groups are plain FP8 matrices with scales."""
    if settings.get("format") != "float-quantized":
        _refuse("format", settings.get("format"))
    for key in ("sparsity_config", "transform_config"):
        if settings.get(key):
            _refuse(key, settings[key])
    groups = settings.get("config_groups")
    if not isinstance(groups, Mapping):
        _refuse("config_groups", groups)
    tiles = []
    for group in groups.values():
        weights = group.get("weights") if isinstance(group, Mapping) else None
        if isinstance(weights, Mapping):
            _require(weights, "num_bits", 8)
            _require(weights, "type", "float")
            _require(weights, "symmetric", True)
            tiles.append(weights.get("block_structure"))
    return tiles


def _checked_tile(tile: object) -> tuple[int, int]:
    """Return a tile's rows and columns, or raise if the config gives anything but two positive integers."""
    if not (isinstance(tile, list | tuple) and len(tile) == 2 and all(type(n) is int and n > 0 for n in tile)):
        raise ConfigError(
            f"The model's {KEY} has blocks of size {tile!r}, which is not two positive integers. Correct config.json."
        )
    return tile[0], tile[1]


def _require(settings: Config, key: str, value: object) -> None:
    """Refuse the model if `settings` gives `key` another value."""
    if settings.get(key, value) != value:
        _refuse(key, settings[key])


def _refuse(key: str, value: object) -> NoReturn:
    raise ConfigError(
        f"In the model's {KEY}, {key} is {value!r}, which is not supported. Only FP8 and MXFP4 weights can be loaded, "
        "with quant_method 'fp8' or 'mxfp4', or compressed-tensors' format 'float-quantized'. "
        "Use the model's unquantised weights."
    )


@dataclasses.dataclass(frozen=True)
class Dequantised:
    """A stored FP8 tensor with its scales. Indexing reads only the requested part of both, and returns float32."""

    values: StoredTensor
    scales: StoredTensor
    block: tuple[int, ...] | None  # The extent of one scale along each axis. None means one scale for the tensor.

    def get_shape(self) -> list[int]:
        """Return the shape of the whole tensor."""
        return self.values.get_shape()

    def get_dtype(self) -> str:
        """Return safetensors' name for the dtype that indexing returns."""
        return "F32"

    def __getitem__(self, index: Index, /) -> np.ndarray:
        if self.block is None:
            return self.values[index] * self._read_scales(...).reshape(())
        cuts = index if isinstance(index, tuple) else (index,) if isinstance(index, slice) else ()
        cuts += (slice(None),) * (len(self.block) - len(cuts))
        # For each axis, this is the number of the block that each requested position lies in.
        blocks = [
            np.arange(size)[cut] // extent for size, cut, extent in zip(self.get_shape(), cuts, self.block, strict=True)
        ]
        scales = self._read_scales(tuple(slice(int(numbers[0]), int(numbers[-1]) + 1) for numbers in blocks))
        for axis, numbers in reversed(list(enumerate(blocks))):
            if scales.shape[axis] > 1:
                scales = scales.take(numbers - numbers[0], axis)
        return self.values[index] * scales

    def _read_scales(self, index: Index) -> np.ndarray:
        """Return some of the scales in float32. A scale that is stored as a plain byte is a biased power of two."""
        scales = self.scales[index].astype(np.float32)
        return np.exp2(scales - 127) if self.scales.get_dtype() == "U8" else scales


def dequantised(folder: Path, tensors: dict[str, StoredTensor], fp8: Fp8 | None) -> dict[str, StoredTensor]:
    """Return a checkpoint's tensors with each FP8 tensor joined to its scales. Nothing is read yet."""
    if fp8 is None:
        return tensors
    joined = {name: tensor for name, tensor in tensors.items() if not name.endswith(_UNUSED_SCALES)}
    for name, tensor in tensors.items():
        if tensor.get_dtype() not in _WEIGHT_DTYPES or name.endswith(_SCALE_SUFFIXES):
            continue
        scale_name = next((name + suffix for suffix in _SCALE_SUFFIXES if name + suffix in joined), None)
        if scale_name is None:
            raise ConfigError(
                f"In {folder}, {name} is stored as {tensor.get_dtype()}, but neither {name}_scale_inv nor "
                f"{name}_scale is there. Download the model again, or use its unquantised weights."
            )
        scales = joined.pop(scale_name)
        is_single = math.prod(scales.get_shape()) == 1
        block = None if is_single else _block(tensor.get_shape(), scales.get_shape(), fp8)
        if scales.get_dtype() not in _SCALE_DTYPES or not (is_single or block):
            raise ConfigError(
                f"In {folder}, {scale_name} is {scales.get_dtype()} of shape {tuple(scales.get_shape())}, which is not "
                f"one float for each block of a weight of shape {tuple(tensor.get_shape())}. Use matching files."
            )
        joined[name] = Dequantised(tensor, scales, block)
    return joined


def _block(shape: list[int], grid: list[int], fp8: Fp8) -> tuple[int, ...] | None:
    """Return the extent of a block along each axis, or None if scales of shape `grid` do not fit a tensor of `shape`.

    A tile that the config names comes first. Otherwise, as in transformers, the blocks divide the tensor evenly.
    """
    if len(grid) != len(shape):
        return None
    for tile in fp8.tiles if len(shape) >= 2 else ():
        block = (1,) * (len(shape) - 2) + tile
        if [math.ceil(size / extent) for size, extent in zip(shape, block, strict=True)] == grid:
            return block
    if any(count == 0 or size % count for size, count in zip(shape, grid, strict=True)):
        return None
    return tuple(size // count for size, count in zip(shape, grid, strict=True))
