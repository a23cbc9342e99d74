"""The block sizes, layouts and other choices that depend on the hardware. None changes a result beyond rounding.

The CPU's values are measured (docs/explanation/performance.md). The accelerators' values have not been timed.
"""

import dataclasses
import math

import jax
from jax.sharding import AbstractDevice, AbstractMesh, Mesh

# The flash kernel has been compiled for these TPUs.
_FLASH_TPUS = ("TPU v4", "TPU v5 lite", "TPU v5", "TPU v6 lite", "TPU7x")
# An abstract device has only a name, so its compute capability is looked up here.
_CAPABILITIES = {"A100": "8.0", "H100": "9.0", "H200": "9.0", "B200": "10.0"}


@dataclasses.dataclass(frozen=True)
class Tuning:
    """The choices for one kind of hardware.

    Attributes:
        dtype: The dtype of computation, unless the user names one.
        blockwise: The queries per block and the keys per chunk, in plain XLA attention.
        flash: The queries and the keys per block, in the TPU's flash kernel.
        head_chunk: The number of tokens per device whose logits are in memory at once.
        kept_logits: A device with at most this many logits keeps them for the backward pass. More are recomputed.
        row_step: A device's share of a packed row is a multiple of this many tokens.
        microbatch_overhead: The time that one more microbatch takes to read and gather the weights, in tokens.
        flat: Whether matmuls and sums are much faster on plain matrices, with no operand transposed.
        weights_on_left: Up to this many tokens, a matmul is faster as W @ x.T.
        ragged_rows: Without a GPU's kernel, the experts' matmuls use XLA's `ragged_dot` up to this many rows.
        slots: The decode batch size beyond which the time per token no longer falls.
        fewest_slots: The decode batch size below which a decode step is no faster.
        chunk: The number of decode steps that run before the host gives free slots to waiting sequences.
        page: The number of tokens in a page of the KV cache.
        feed: The number of tokens that are worth prefilling at once.
    """

    dtype: str
    blockwise: tuple[int, int]
    flash: tuple[int, int]
    head_chunk: int
    kept_logits: int
    row_step: int
    microbatch_overhead: int
    flat: bool
    weights_on_left: int
    ragged_rows: float
    slots: int
    fewest_slots: int
    chunk: int
    page: int
    feed: int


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


def first_device(mesh: Mesh | AbstractMesh) -> jax.Device | AbstractDevice:
    """Return a device of the mesh, or the description of one if the mesh is abstract."""
    return mesh.abstract_device if isinstance(mesh, AbstractMesh) else mesh.devices.flat[0]


def platform(mesh: Mesh | AbstractMesh) -> str:
    """Return the kind of the mesh's devices: "cpu", "tpu" or "gpu"."""
    name = first_device(mesh).platform
    return name if name in ("cpu", "tpu") else "gpu"


def tuning(mesh: Mesh | AbstractMesh) -> Tuning:
    """Return the choices for the mesh's hardware."""
    if platform(mesh) == "cpu" and mesh.size > 1:  # Simulated devices use the accelerators' layouts, to test them.
        return dataclasses.replace(_CPU, flat=False)
    return {"cpu": _CPU, "tpu": _TPU, "gpu": _GPU}[platform(mesh)]


def compute_capability(mesh: Mesh | AbstractMesh) -> str | None:
    """Return an NVIDIA GPU's compute capability, such as "9.0", or None for any other device."""
    device = first_device(mesh)
    named = (capability for name, capability in _CAPABILITIES.items() if name in device.device_kind)
    return getattr(device, "compute_capability", None) or next(named, None)


def is_hopper(mesh: Mesh | AbstractMesh) -> bool:
    """Return whether the devices are GPUs of the H100's generation."""
    return compute_capability(mesh) == "9.0"


def default_attention(mesh: Mesh | AbstractMesh) -> str:
    """Return "flash" on the chips that have kernels, and "blockwise" on any other."""
    return "flash" if first_device(mesh).device_kind in _FLASH_TPUS or is_hopper(mesh) else "blockwise"


def bucket(length: int, smallest: int, per_doubling: int = 1) -> int:
    """Round `length` up to one of a few sizes, so that few programs have to be compiled.

    There are `per_doubling` sizes for each doubling of the length, but no two are less than `smallest` apart.

    >>> [bucket(n, 64) for n in (1, 65, 129)], bucket(1100, 128, per_doubling=8)
    ([64, 128, 256], 1152)
    """
    step = max(smallest, 2 ** (max(length, 1).bit_length() - 1) // per_doubling)
    return max(1, math.ceil(length / step)) * step
