"""The pool of pages on the devices: its arrays, attention over it, and copies within it.

Each device has a pool of its own, in the layout of its kernel. To JAX, those stand end to end along the first axis.

Axes: D replicas, T new tokens of each, K key heads, Q query heads per key head, H head size.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxrl_llm.models.attention import key_heads
from jaxrl_llm.models.network import Network
from jaxrl_llm.models.sharding import per_device, sharding
from jaxrl_llm.models.tuning import tuning
from jaxrl_llm.sampler.paged.choice import PagedKernel, paged_kernel
from jaxrl_llm.sampler.paged.ragged_batch import PagedBatch, Pages, PageShape

Pool = list[Pages]  # By layer.
CACHE_DTYPES = {"float8": "float8_e4m3fn"}


@dataclasses.dataclass(frozen=True)
class PoolLayout:
    """All that the programs must know of a pool, but for its number of pages."""

    mesh: Mesh
    kernel: PagedKernel
    page: PageShape
    layers: int
    dtype: str  # Of computation.

    @classmethod
    def of(cls, network: Network, cache_dtype: str | None = None) -> "PoolLayout":
        a = network.architecture
        heads = key_heads(a, network.mesh)
        tensor = network.mesh.shape["tensor"]
        page = PageShape(
            tokens=tuning(network.mesh).page,
            heads=heads if heads % tensor else heads // tensor,
            head_size=a.head_size,
            dtype=CACHE_DTYPES[cache_dtype] if cache_dtype else network.dtype,
        )
        return cls(network.mesh, paged_kernel(network, page), page, a.layers, network.dtype)

    @property
    def sharding(self) -> NamedSharding:
        split = tuple(axis for axis, size in self.mesh.shape.items() if size > 1)
        return NamedSharding(self.mesh, PartitionSpec(split or None))

    @property
    def token_bytes(self) -> int:
        """The bytes of one token's keys and values on a device, with any padding that the kernel needs."""
        arrays = self.kernel.page_arrays(1, self.page)
        return self.layers * sum(x.size * x.dtype.itemsize for x in arrays) // self.page.tokens

    def abstract(self, pages: int) -> list[tuple[jax.ShapeDtypeStruct, ...]]:
        """Return the shapes and shardings of a pool with so many pages on each device."""
        layer = tuple(
            jax.ShapeDtypeStruct((self.mesh.size * len(x), *x.shape[1:]), x.dtype, sharding=self.sharding)
            for x in self.kernel.page_arrays(pages, self.page)
        )
        return [layer] * self.layers

    def placed(self, pool: Any) -> Any:
        """Pin the sharding, so that any program's pool can be given to any other."""
        return jax.lax.with_sharding_constraint(pool, self.sharding)

    def on_each_device(self, function: Callable[..., Any], inputs: Any, outputs: Any) -> Callable[..., Any]:
        """Left to itself, the compiler might move whole pools between devices."""
        return per_device(function, self.mesh, inputs, outputs) if self.mesh.size > 1 else function


@functools.partial(jax.jit, static_argnums=(0, 1))
def blank_layer(layout: PoolLayout, pages: int) -> Pages:
    """Return one layer of a pool, filled with zeros."""
    return layout.placed(tuple(jnp.zeros(x.shape, x.dtype) for x in layout.abstract(pages)[0]))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def copy_pages(layout: PoolLayout, pages: Pages, sources: Array, targets: Array) -> Pages:
    """Copy one layer's pages `sources` [D, W] over its pages `targets` [D, W]."""

    def local(pages: Pages, sources: Array, targets: Array) -> Pages:
        return tuple(x.at[targets[0]].set(x[sources[0]], mode="promise_in_bounds", unique_indices=True) for x in pages)

    pool = layout.sharding.spec
    rows = sharding(layout.mesh, "rows", sources.shape).spec
    return layout.placed(layout.on_each_device(local, (pool, rows, rows), pool)(pages, sources, targets))


@functools.partial(jax.jit, static_argnames=("layout", "window", "cap"))  # It is then traced once, not once a layer.
def paged_attention(
    q: Array, k: Array, v: Array, *, pages: Pages, batch: PagedBatch, layout: PoolLayout, window: int | None, cap: Any
) -> tuple[Array, Pages]:
    """Write k and v [D, T, K, H] to one layer's pages, and attend with q [D, T, K, Q, H]. `batch` has an axis D too."""

    def local(q: Array, k: Array, v: Array, pages: Pages, batch: PagedBatch) -> tuple[Array, Pages]:
        own = jax.tree.map(lambda x: x[0], batch)
        inputs = (x[0].astype(layout.dtype) for x in (q, k, v))
        out, pages = layout.kernel.attend(*inputs, pages, own, window=window, cap=cap)
        return out[None].astype(q.dtype), tuple(pages)

    pool = layout.sharding.spec
    heads = sharding(layout.mesh, "rows _ heads", k.shape).spec
    rows = sharding(layout.mesh, "rows", k.shape).spec
    return layout.on_each_device(local, (heads, heads, heads, pool, rows), (heads, pool))(q, k, v, pages, batch)
