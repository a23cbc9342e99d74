"""Attention over packed rows on the mesh, where key k is visible to query q when k <= q < end[k].

Each device attends with its own rows, heads and stretch of queries. Only the `sequence` axis moves data: it gathers
a layer's keys and values, which grouped heads keep small.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from jaxrl_llm.models.architecture import Dimensions
from jaxrl_llm.models.blockwise_attention import blockwise_attention
from jaxrl_llm.models.network import Network
from jaxrl_llm.models.sharding import per_device, sharding
from jaxrl_llm.models.tuning import default_attention, first_device, is_hopper, platform, tuning

KERNELS = ("flash", "blockwise")
_WIDEST_GPU_HEAD = 256  # the most columns that a tensor core's product may have


def attention_choice(network: Network) -> tuple[str, str | None]:
    """Return the name of the learner's attention kernel and, if an accelerator gets the slow one, the reason."""
    mesh = network.mesh
    obstacle = _obstacle(mesh, network.attention, network.dtype, network.architecture.head_size)
    if obstacle:
        return "blockwise (plain XLA)", None if platform(mesh) == "cpu" else obstacle
    backend = {"gpu": "Mosaic GPU", "tpu": "Pallas TPU", "cpu": "Pallas TPU, interpreted"}[platform(mesh)]
    return f"flash ({backend})", None


def _obstacle(mesh: Mesh, kernel: str, dtype: str, head_size: int) -> str | None:
    """Return why attention must run in plain XLA, or None if the flash kernels serve."""
    kind = first_device(mesh).device_kind
    if platform(mesh) == "gpu" and not is_hopper(mesh):
        return f"The flash kernel needs a Hopper GPU, such as an H100 or H200, and this device is {kind}."
    if kernel == "blockwise" and default_attention(mesh) == "flash":
        return "model.attention is set to blockwise."
    if kernel == "blockwise":
        return f"The flash kernel has never been compiled for {kind}. Set model.attention=flash to try it."
    if platform(mesh) == "gpu" and dtype != "bfloat16":
        return f"The GPU's flash kernel computes in bfloat16, and model.dtype is {dtype}."
    if platform(mesh) == "gpu" and head_size > _WIDEST_GPU_HEAD:
        return f"The GPU's flash kernel takes heads of up to {_WIDEST_GPU_HEAD}, and this model's have {head_size}."
    return None


def key_heads(dimensions: Dimensions, mesh: Mesh) -> int:
    """How many attention works with: where `tensor` outnumbers the model's, copies give each device a whole one."""
    wanted = math.lcm(dimensions.kv_heads, mesh.shape["tensor"])
    return dimensions.kv_heads if dimensions.heads % wanted else wanted


def grouped(q: Array, k: Array, v: Array, count: int) -> tuple[Array, Array, Array]:
    """From [..., heads, H] each to queries [..., count, Q, H], and keys and values [..., count, H]."""
    k, v = (x if x.shape[-2] == count else x.repeat(count // x.shape[-2], -2) for x in (k, v))
    return q.reshape(*q.shape[:-2], count, -1, q.shape[-1]), k, v


def packed_attention(
    positions: Array, end: Array, mesh: Mesh, kernel: str, cap: float | None
) -> Callable[[Array, Array, Array, Array | None], Array]:
    """A function of (q, k, v, window) for these rows [R, L]. The queries are scaled, and as `grouped` makes them."""

    def local(q: Array, k: Array, v: Array, window: Array | None, rows: tuple) -> Array:
        positions, end = rows
        first = jax.lax.axis_index("sequence") * q.shape[1] if q.shape[1] < k.shape[1] else jnp.int32(0)
        operands = q, k, v, positions, end, first, window
        if _obstacle(mesh, kernel, q.dtype.name, q.shape[-1]):
            return blockwise_attention(*operands, cap=cap, blocks=tuning(mesh).blockwise)
        if platform(mesh) == "gpu":
            from jaxrl_llm.models import flash_gpu  # Pallas is slow to import

            return flash_gpu.flash_attention(*operands, cap=cap)
        from jaxrl_llm.models import flash_tpu

        return flash_tpu.flash_attention(
            *operands, cap=cap, blocks=tuning(mesh).flash, interpret=platform(mesh) == "cpu"
        )

    def attend(q: Array, k: Array, v: Array, window: Array | None) -> Array:
        queries, keys, rows = (
            sharding(mesh, axes, k.shape).spec for axes in ("rows length heads", "rows _ heads", "rows")
        )
        spread = per_device(local, mesh, (queries, keys, keys, PartitionSpec(), rows), queries)
        return (local if mesh.size == 1 else spread)(q, k, v, window, (positions, end))

    return attend
