"""Checkpoints and adapters that store all of a layer's experts in one tensor.

The weight table names each expert's tensors separately. This file presents a fused tensor under those names when it is
read, and joins them again for an export. With E experts of I hidden units in a model of width W, the formats are:

- Concatenated: `gate_up_proj` [E, 2 I, W] has the gate's rows and then the up projection's. `down_proj` is [E, W, I].
- Interleaved, as in gpt-oss: `gate_up_proj` [E, W, 2 I] alternates between the two, and `down_proj` is [E, I, W].
  Each has a `_bias` [E, out].
- MXFP4 stores the interleaved matrices as `_blocks` [E, out, in / 32, 16] of two 4-bit floats a byte, and `_scales`
  [E, out, in / 32] of powers of two.
- A PEFT adapter has `lora_A` [E * rank, in] and `lora_B` [out, rank * E]. If it adapts both matrices, the names of the
  gate and up projections' factors start with `base_layer`.
"""

import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import jax
import numpy as np

from jaxrl_llm.errors import ConfigError
from jaxrl_llm.models.stored_tensors import Index, StoredTensor
from jaxrl_llm.models.weight_table import Table, Weight

type NamedTensors = Iterable[tuple[str, np.ndarray]]

_OF_ONE_EXPERT = re.compile(r"(?P<module>.*\.experts)\.(\d+|\{\})\.(?P<matrix>\w+)_proj\.(?P<part>[\w.]+)")
_HALVES = ("gate", "up")
_FP4_VALUES = np.array([sign * value for sign in (1, -1) for value in (0, 0.5, 1, 1.5, 2, 3, 4, 6)], np.float32)
_FP4_PAIRS = _FP4_VALUES[np.stack([np.arange(256) & 15, np.arange(256) >> 4], -1)]  # The two values in each byte.
_FP4_BLOCK = 32
_EXPONENT_BIAS = 127


@dataclasses.dataclass(frozen=True)
class _Mxfp4:
    """Matrices [E, in, out] in MXFP4. Indexing by three slices reads only the requested experts and outputs."""

    blocks: StoredTensor
    scales: StoredTensor

    def get_shape(self) -> list[int]:
        experts, outputs, blocks, _ = self.blocks.get_shape()
        return [experts, blocks * _FP4_BLOCK, outputs]

    def get_dtype(self) -> str:
        return "F32"

    def __getitem__(self, index: Index, /) -> np.ndarray:
        assert isinstance(index, tuple)
        experts, inputs, outputs = index
        exponents = self.scales[experts, outputs].astype(np.int32) - _EXPONENT_BIAS
        values = np.ldexp(_FP4_PAIRS[self.blocks[experts, outputs]], exponents[..., None, None])
        return values.reshape(*values.shape[:2], -1)[..., inputs].swapaxes(1, 2)


@dataclasses.dataclass(frozen=True)
class _OneExpert:
    """One expert's matrix [out, in] or bias [out], which is read from a fused tensor."""

    fused: StoredTensor
    expert: int
    shape: tuple[int, ...]
    half: int | None  # This is 0 for the gate, 1 for the up projection, and None for the down projection.
    interleaved: bool

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def get_dtype(self) -> str:
        return self.fused.get_dtype()

    def __getitem__(self, index: Index, /) -> np.ndarray:
        assert isinstance(index, tuple)
        rows, *columns = index
        expert = slice(self.expert, self.expert + 1)
        if not self.interleaved:
            offset = (self.half or 0) * self.shape[0]
            return self.fused[expert, slice(offset + rows.start, offset + rows.stop), *columns][0]
        if self.half is None:
            return self.fused[expert, *columns, rows][0].T
        return self.fused[expert, *columns, slice(2 * rows.start, 2 * rows.stop)][0].T[self.half :: 2]


@dataclasses.dataclass(frozen=True)
class _InMemory:
    """A small tensor that has already been read."""

    array: np.ndarray
    dtype: str

    def get_shape(self) -> list[int]:
        return list(self.array.shape)

    def get_dtype(self) -> str:
        return self.dtype

    def __getitem__(self, index: Index, /) -> np.ndarray:
        return self.array[index]


def split_experts(folder: Path, table: Table, tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Return a checkpoint's or an adapter's tensors, with any fused tensor replaced by those of its experts."""
    tensors = _with_mxfp4(folder, tensors)
    weights = [weight for weight in jax.tree.leaves(table) if _OF_ONE_EXPERT.fullmatch(weight.stored_as)]
    adapts_down = any(".down_proj.lora_" in weight.stored_as for weight in weights)
    result = dict(tensors)
    for weight in weights:
        for index in range(weight.shape[0]):
            name = _fused_name(weight.stored_name(index, 0), adapts_down)
            if name not in tensors:
                continue
            expected = _fused_shape(weight)
            if tuple(tensors[name].get_shape()) != expected:
                raise ConfigError(
                    f"In {folder}, {name} has shape {tuple(tensors[name].get_shape())}, but its config implies "
                    f"{expected}. Use matching files."
                )
            result.pop(name, None)
            parts = _split(weight, tensors[name])
            result |= {weight.stored_name(index, expert): part for expert, part in enumerate(parts)}
    return result


def fuse_experts(table: Table, tensors: NamedTensors) -> Iterator[tuple[str, np.ndarray]]:
    """Yield an export's tensors, with the experts fused if their format needs that.

    A layer's experts must come one after another, and each weight's in order.
    """
    weights = [weight for weight in jax.tree.leaves(table) if _OF_ONE_EXPERT.fullmatch(weight.stored_as)]
    if not any(weight.fusion or ".lora_" in weight.stored_as for weight in weights):
        yield from tensors
        return
    interleaved = weights[0].fusion == "interleaved"
    adapts_down = any(".down_proj.lora_" in weight.stored_as for weight in weights)
    for module, named in itertools.groupby(tensors, lambda item: _field(item[0], "module")):
        if module is None:
            yield from named
            continue
        fused: dict[str, dict[str | None, list[np.ndarray]]] = {}
        for name, tensor in named:
            fused.setdefault(_fused_name(name, adapts_down), {}).setdefault(_field(name, "matrix"), []).append(tensor)
        for name, matrices in fused.items():
            stacks = [np.stack(matrices[matrix]) for matrix in sorted(matrices, key=str)]  # The gate comes first.
            joined = _join(name, np.concatenate(stacks, 1), interleaved, has_halves="down" not in matrices)
            yield name, np.ascontiguousarray(joined)


def _field(name: str, field: str) -> str | None:
    """Return a part of the name of one expert's tensor, or None if the tensor is not one expert's."""
    match = _OF_ONE_EXPERT.fullmatch(name)
    return match[field] if match else None


def _fused_name(name: str, adapts_down: bool) -> str:
    """Return the name of the fused tensor that holds one expert's tensor."""
    module, matrix, part = (_field(name, field) for field in ("module", "matrix", "part"))
    if ".lora_" in name:
        return f"{module}.base_layer.{part}" if adapts_down and matrix == "gate_up" else f"{module}.{part}"
    return f"{module}.{'gate_up' if matrix in _HALVES else matrix}_proj{'_bias' if part == 'bias' else ''}"


def _fused_shape(weight: Weight) -> tuple[int, ...]:
    """Return the shape of the fused tensor that holds one layer of a weight."""
    _, experts, outputs, *inputs = weight.shape
    if ".lora_A." in weight.stored_as:
        return experts * outputs, *inputs
    if ".lora_B." in weight.stored_as:
        return outputs, inputs[0] * experts
    outputs *= 2 if _field(weight.stored_as, "matrix") in _HALVES else 1
    return (experts, *inputs, outputs) if weight.fusion == "interleaved" else (experts, outputs, *inputs)


def _split(weight: Weight, fused: StoredTensor) -> list[StoredTensor]:
    """Return each expert's part of a fused tensor."""
    _, experts, *shape = weight.shape
    matrix = _field(weight.stored_as, "matrix")
    interleaved = weight.fusion == "interleaved"
    if ".lora_" not in weight.stored_as:
        half = _HALVES.index(matrix) if matrix in _HALVES else None
        return [_OneExpert(fused, expert, tuple(shape), half, interleaved) for expert in range(experts)]
    if ".lora_A." in weight.stored_as:
        factors = fused[...].reshape(experts, *shape)
    else:
        factors = np.moveaxis(fused[...].reshape(*shape, experts), -1, 0)
        if interleaved and matrix == "gate_up":
            factors = np.concatenate([factors[:, 0::2], factors[:, 1::2]], 1)
    return [_InMemory(factor, fused.get_dtype()) for factor in factors]


def _join(name: str, stack: np.ndarray, interleaved: bool, has_halves: bool) -> np.ndarray:
    """Return the fused tensor `name`, given `stack` [E, out, ...] with any gate's rows before the up projection's."""
    if ".lora_A." in name:
        return stack.reshape(-1, stack.shape[-1])
    if interleaved and has_halves:
        stack = np.stack(np.split(stack, 2, 1), 2).reshape(stack.shape)
    if ".lora_B." in name:
        return np.moveaxis(stack, 0, -1).reshape(stack.shape[1], -1)
    return np.moveaxis(stack, 1, -1) if interleaved else stack


def _with_mxfp4(folder: Path, tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Return the tensors with each pair of MXFP4 blocks and scales joined. Nothing is read yet."""
    result = dict(tensors)
    for name in (name.removesuffix("_blocks") for name in tensors if name.endswith("_proj_blocks")):
        blocks = result.pop(f"{name}_blocks")
        scales = result.pop(f"{name}_scales", None)
        fits = scales is not None and blocks.get_shape() == [*scales.get_shape()[:3], _FP4_BLOCK // 2]
        if scales is None or not fits or {blocks.get_dtype(), scales.get_dtype()} != {"U8"}:
            raise ConfigError(
                f"In {folder}, {name}_blocks and {name}_scales are not MXFP4's bytes, with one scale for every "
                f"{_FP4_BLOCK // 2} bytes. Download the model again."
            )
        result[name] = _Mxfp4(blocks, scales)
    return result
