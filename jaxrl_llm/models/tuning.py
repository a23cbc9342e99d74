"""Every choice that depends on the hardware. None changes a result beyond rounding.

The CPU's figures are measured (docs/performance.md). The accelerators' are untested starting points.
"""

import dataclasses
import math

from jax.sharding import Mesh


@dataclasses.dataclass(frozen=True)
class Tuning:
    dtype: str  # of computation, unless the user names one
    attention: tuple[int, int]  # queries per block, and keys per round
    head_chunk: int  # tokens per row whose logits exist at once
    kept_logits: int  # a row with at most this many keeps them for the backward pass
    row_buckets: int  # row lengths per doubling: more means less padding and more compilations
    weights_on_left: int  # up to this many tokens, a product is faster as W @ x.T


_CPU = Tuning(
    dtype="float32", attention=(64, 128), head_chunk=256, kept_logits=2**26, row_buckets=8, weights_on_left=64
)
_ACCELERATOR = Tuning(
    dtype="bfloat16", attention=(256, 512), head_chunk=1024, kept_logits=2**26, row_buckets=2, weights_on_left=0
)


def tuning(mesh: Mesh) -> Tuning:
    return _CPU if mesh.devices.flat[0].platform == "cpu" else _ACCELERATOR


def bucket(length: int, smallest: int, per_doubling: int = 1) -> int:
    """The first length at or above `length` that programs are compiled for.

    >>> [bucket(n, 64) for n in (1, 65, 129)], bucket(1100, 128, per_doubling=8)
    ([64, 128, 256], 1152)
    """
    step = max(smallest, 2 ** (max(length, 1).bit_length() - 1) // per_doubling)
    return max(1, math.ceil(length / step)) * step
