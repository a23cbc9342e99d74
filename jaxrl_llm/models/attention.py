"""Chooses the attention kernel for the learner's packed rows, and runs it on every device of the mesh.

`attention_mask` says which keys a query sees. Each device attends with its own rows, heads and slice of the queries.
Only the `sequence` mesh axis moves data: it all-gathers a layer's keys and values, which grouped-query attention keeps
small.

Axes: R rows, L tokens, K key heads, Q query heads per key head, H head size.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from jaxrl_llm.models.blockwise_attention import blockwise_attention
from jaxrl_llm.models.network import Network
from jaxrl_llm.models.sharding import per_device, sharding
from jaxrl_llm.models.tuning import default_attention, first_device, is_hopper, platform, tuning

KERNELS = ("flash", "blockwise")
_MAX_GPU_HEAD_SIZE = 256  # A tensor core's matmul has at most this many columns.
_FLASH_BACKENDS = {"gpu": "Mosaic GPU", "tpu": "Pallas TPU", "cpu": "Pallas TPU, interpreted"}


def packed_attention(
    positions: Array, end: Array, mesh: Mesh, kernel: str, cap: float | None, ahead: Array | None = None
) -> Callable[..., Array]:
    """Return a function `attend(q, k, v, sinks, window)` for rows with these `positions` and `end` [R, L].

    The function takes scaled queries [R, L, K, Q, H] and keys and values [R, L, K, H], as `Attention.group_heads`
    returns them. The attention sinks [K, Q] and the size of the sliding window are optional. Its result has the shape
    of the queries. `ahead` [R, L] is the number of later tokens that each token sees, if any token sees some.
    """

    def attend_on_device(
        q: Array, k: Array, v: Array, sinks: Array | None, window: Array | None, rows: tuple[Array, Array, Array | None]
    ) -> Array:
        positions, end, ahead = rows
        queries_are_sharded = q.shape[1] < k.shape[1]
        first_query = jax.lax.axis_index("sequence") * q.shape[1] if queries_are_sharded else jnp.int32(0)
        operands = (q, k, v, positions, end, first_query, window)
        if _why_no_flash(mesh, kernel, q.dtype.name, q.shape[-1]):
            return blockwise_attention(*operands, cap=cap, blocks=tuning(mesh).blockwise, sinks=sinks, ahead=ahead)
        # The flash kernels are imported here because Pallas is slow to import.
        if platform(mesh) == "gpu":
            from jaxrl_llm.models import flash_gpu

            return flash_gpu.flash_attention(*operands, cap=cap, sinks=sinks, ahead=ahead)
        from jaxrl_llm.models import flash_tpu

        interpret = platform(mesh) == "cpu"
        return flash_tpu.flash_attention(
            *operands, cap=cap, blocks=tuning(mesh).flash, sinks=sinks, ahead=ahead, interpret=interpret
        )

    def attend(q: Array, k: Array, v: Array, sinks: Array | None = None, window: Array | None = None) -> Array:
        rows = (positions, end, ahead)
        if mesh.size == 1:
            return attend_on_device(q, k, v, sinks, window, rows)
        query_spec = sharding(mesh, "rows length heads", k.shape).spec
        key_spec = sharding(mesh, "rows _ heads", k.shape).spec
        row_spec = sharding(mesh, "rows", k.shape).spec
        in_specs = (query_spec, key_spec, key_spec, PartitionSpec(key_spec[2]), PartitionSpec(), row_spec)
        return per_device(attend_on_device, mesh, in_specs, query_spec)(q, k, v, sinks, window, rows)

    return attend


def attention_choice(network: Network) -> tuple[str, str | None]:
    """Return the name of the learner's attention kernel and, if an accelerator gets the slow kernel, the reason."""
    mesh = network.mesh
    largest_head = max(attention.head_size for attention in network.architecture.attentions)
    reason = _why_no_flash(mesh, network.attention, network.dtype, largest_head)
    if reason:
        return "blockwise (plain XLA)", None if platform(mesh) == "cpu" else reason
    return f"flash ({_FLASH_BACKENDS[platform(mesh)]})", None


def _why_no_flash(mesh: Mesh, kernel: str, dtype: str, head_size: int) -> str | None:
    """Return why attention must run in plain XLA, or None if a flash kernel can run."""
    device = first_device(mesh).device_kind
    on_gpu = platform(mesh) == "gpu"
    if on_gpu and not is_hopper(mesh):
        return f"The flash kernel needs a Hopper GPU, such as an H100 or H200, and this device is {device}."
    if kernel == "blockwise" and default_attention(mesh) == "flash":
        return "model.attention is set to blockwise."
    if kernel == "blockwise":
        return f"The flash kernel has never been compiled for {device}. Set model.attention=flash to try it."
    if on_gpu and dtype != "bfloat16":
        return f"The GPU's flash kernel computes in bfloat16, and model.dtype is {dtype}."
    if on_gpu and head_size > _MAX_GPU_HEAD_SIZE:
        return f"The GPU's flash kernel takes heads of up to {_MAX_GPU_HEAD_SIZE}, and this model has {head_size}."
    return None
