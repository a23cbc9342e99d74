"""The tensors of one safetensors file, as objects that read only the part that is asked for.

The safetensors library cannot give 8-bit floats to NumPy, so those are read from a memory map of the file. The format
is an 8-byte little-endian length, a JSON header of that length, and then the tensors' bytes in row-major order.
"""

import contextlib
import dataclasses
import functools
import json
from pathlib import Path
from types import EllipsisType
from typing import Protocol

import jax.numpy as jnp
import numpy as np
from safetensors import safe_open

type Index = EllipsisType | slice | tuple[slice, ...]

FLOATS = ("F64", "F32", "F16", "BF16")
_BYTE_FLOATS = {"F8_E4M3": jnp.float8_e4m3fn, "F8_E5M2": jnp.float8_e5m2, "F8_E8M0": jnp.float8_e8m0fnu}
_LENGTH_BYTES = 8


class StoredTensor(Protocol):
    """A tensor in an open safetensors file. Indexing reads only the requested part."""

    def get_shape(self) -> list[int]: ...

    def get_dtype(self) -> str: ...

    def __getitem__(self, index: Index, /) -> np.ndarray: ...


@dataclasses.dataclass(frozen=True)
class _ByteFloats:
    """A stored tensor of 8-bit floats. Indexing returns their values in float32."""

    codes: np.ndarray  # A view of the file's bytes, with the tensor's shape.
    dtype: str

    def get_shape(self) -> list[int]:
        return list(self.codes.shape)

    def get_dtype(self) -> str:
        return self.dtype

    def __getitem__(self, index: Index, /) -> np.ndarray:
        codes = self.codes[index]
        values = _values(self.dtype)[codes]
        return np.asarray(values)


@functools.cache
def _values(dtype: str) -> np.ndarray:
    """Return the float32 value [256] of each byte. Looking a byte up is faster than converting it."""
    return np.arange(256, dtype=np.uint8).view(_BYTE_FLOATS[dtype]).astype(np.float32)


def open_tensors(file: Path, stack: contextlib.ExitStack) -> dict[str, StoredTensor]:
    """Return each tensor of a file under its stored name, unread. `stack` closes the file."""
    opened = stack.enter_context(safe_open(file, "numpy"))  # This also checks the header against the file's size.
    tensors: dict[str, StoredTensor] = {name: opened.get_slice(name) for name in opened.offset_keys()}
    byte_floats = [name for name, tensor in tensors.items() if tensor.get_dtype() in _BYTE_FLOATS]
    if not byte_floats:
        return tensors

    content = np.asarray(np.memmap(file, np.uint8, "r"))
    header_end = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES].tobytes(), "little")
    header = json.loads(content[_LENGTH_BYTES:header_end].tobytes())
    for name in byte_floats:
        start, stop = header[name]["data_offsets"]
        codes = content[header_end + start : header_end + stop].reshape(header[name]["shape"])
        tensors[name] = _ByteFloats(codes, header[name]["dtype"])
    return tensors
