"""The choice of a paged-attention kernel for a network, with the reason for any fallback to plain XLA."""

import dataclasses
from collections.abc import Callable

import jax
from jax import Array

from jaxrl_llm.models.network import Network
from jaxrl_llm.models.tuning import first_device, platform
from jaxrl_llm.sampler.paged import tpu, xla
from jaxrl_llm.sampler.paged.ragged_batch import Pages, PageShape


@dataclasses.dataclass(frozen=True)
class PagedKernel:
    """One implementation of paged attention, with its own cache layout. Its functions see one device's shard.

    Attributes:
        name: The name that a run prints.
        page_arrays: `(count, page)` returns the shapes of one layer's cache, with the pages on each first axis.
        attend: `(q, k, v, pages, batch, *, window, cap, sinks)` writes the new tokens and returns `(out, pages)`.
        reason: Why an accelerator falls back to this kernel, or None if this is not a fallback.
    """

    name: str
    page_arrays: Callable[[int, PageShape], tuple[jax.ShapeDtypeStruct, ...]]
    attend: Callable[..., tuple[Array, Pages]]
    reason: str | None = None


XLA = PagedKernel("plain XLA", xla.page_arrays, xla.attend)
TPU = PagedKernel("tokamax's ragged paged attention", tpu.page_arrays, tpu.attend)


def paged_kernel(network: Network, page: PageShape, group: int) -> PagedKernel:
    """Return the fastest kernel that supports this network's devices, and `group` query heads for each key head."""
    device = first_device(network.mesh)
    if platform(network.mesh) == "cpu":
        return XLA
    if platform(network.mesh) == "tpu":
        kernel = TPU
        reason = tpu.why_unsupported(device, network.dtype, page)
    else:
        from jaxrl_llm.sampler.paged import gpu  # Importing Mosaic GPU would slow every start on other devices.

        kernel = PagedKernel("Mosaic GPU paged attention", gpu.page_arrays, gpu.attend)
        reason = gpu.why_unsupported(device, network.dtype, page, group)
    if reason is None and network.attention != "flash":
        reason = f"model.attention is {network.attention}, and the paged-attention kernel runs only with flash."
    return dataclasses.replace(XLA, reason=reason) if reason else kernel
