"""Every choice that depends on the hardware. None changes a result beyond rounding.

The CPU's figures are measured (docs/explanation/performance.md). The accelerators' have not been timed.
"""

import dataclasses
import math
from typing import Any

from jax.sharding import AbstractMesh


@dataclasses.dataclass(frozen=True)
class Tuning:
    dtype: str  # of computation, unless the user names one
    blockwise: tuple[int, int]  # queries per block, and keys per round
    flash: tuple[int, int]  # queries and keys per block of the TPU's kernel
    head_chunk: int  # tokens per device whose logits exist at once
    kept_logits: int  # a device with at most this many keeps them for the backward pass
    row_step: int  # a device's share of a row is a multiple of this
    microbatch_overhead: int  # tokens that take as long as one more microbatch does, to read and gather weights
    flat: bool  # whether products and sums are much faster on plain matrices, with no operand transposed
    weights_on_left: int  # up to this many tokens, a product is faster as W @ x.T
    ragged_rows: float  # without a GPU's kernel, experts' products go to XLA's ragged_dot up to this many rows
    slots: int  # responses decoded at once, beyond which a token is no faster
    fewest_slots: int  # below which a step of decoding is no faster
    chunk: int  # tokens that the slots draw before the host fills the free ones
    page: int  # tokens of a page of the cache
    feed: int  # given tokens that are worth computing at once


_CPU = Tuning(
    dtype="float32",
    blockwise=(64, 64),
    flash=(128, 128),
    head_chunk=256,
    kept_logits=80_000_000,
    row_step=64,
    microbatch_overhead=48,
    flat=True,
    weights_on_left=64,
    ragged_rows=64,
    slots=64,
    fewest_slots=16,
    chunk=32,
    page=64,
    feed=256,
)
_TPU = Tuning(
    dtype="bfloat16",
    blockwise=(512, 512),
    flash=(512, 512),
    head_chunk=1024,
    kept_logits=2**26,
    row_step=512,
    microbatch_overhead=512,
    flat=False,
    weights_on_left=0,
    ragged_rows=math.inf,
    slots=256,
    fewest_slots=16,
    chunk=64,
    page=64,
    feed=2048,
)
_GPU = dataclasses.replace(_TPU, ragged_rows=512)

# The TPUs that the flash kernel has been compiled for.
_FLASH_TPUS = ("TPU v4", "TPU v5 lite", "TPU v5", "TPU v6 lite", "TPU7x")
# An abstract device has only a name.
_CAPABILITIES = {"A100": "8.0", "H100": "9.0", "H200": "9.0", "B200": "10.0"}


def first_device(mesh: Any) -> Any:
    """Return a device of the mesh, or the description of one if the mesh is abstract."""
    return mesh.abstract_device if isinstance(mesh, AbstractMesh) else mesh.devices.flat[0]


def platform(mesh: Any) -> str:
    """Return cpu, tpu or gpu."""
    name = first_device(mesh).platform
    return name if name in ("cpu", "tpu") else "gpu"


def tuning(mesh: Any) -> Tuning:
    if platform(mesh) == "cpu" and mesh.size > 1:  # simulated devices rehearse the accelerators' layouts
        return dataclasses.replace(_CPU, flat=False)
    return {"cpu": _CPU, "tpu": _TPU, "gpu": _GPU}[platform(mesh)]


def compute_capability(mesh: Any) -> str | None:
    """Return an NVIDIA GPU's compute capability, such as "9.0", or None for any other device."""
    device = first_device(mesh)
    named = (capability for name, capability in _CAPABILITIES.items() if name in device.device_kind)
    return getattr(device, "compute_capability", None) or next(named, None)


def is_hopper(mesh: Any) -> bool:
    """Return whether the devices are GPUs of the H100's generation."""
    return compute_capability(mesh) == "9.0"


def default_attention(mesh: Any) -> str:
    """Return "flash" on the chips that have kernels, and "blockwise" on any other."""
    return "flash" if first_device(mesh).device_kind in _FLASH_TPUS or is_hopper(mesh) else "blockwise"


def bucket(length: int, smallest: int, per_doubling: int = 1) -> int:
    """The first length at or above `length` that programs are compiled for.

    >>> [bucket(n, 64) for n in (1, 65, 129)], bucket(1100, 128, per_doubling=8)
    ([64, 128, 256], 1152)
    """
    step = max(smallest, 2 ** (max(length, 1).bit_length() - 1) // per_doubling)
    return max(1, math.ceil(length / step)) * step
