"""The paged KV cache on the devices: its arrays, attention over its pages, and copies between its pages.

Each device has its own pool of pages, in the layout that its attention kernel needs. JAX sees the devices' pools joined
along the first axis. `prefix_cache` keeps track of what each page holds.

Axes: D replicas, T new tokens of a replica, W pages to copy, K key heads, Q query heads per key head, H head size.
"""

import dataclasses
import functools
from collections.abc import Callable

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

Pool = list[Pages]  # A pool has one entry per layer.
Specs = PartitionSpec | tuple[PartitionSpec, ...]
CACHE_DTYPES = {"float8": "float8_e4m3fn"}


@dataclasses.dataclass(frozen=True)
class PoolLayout:
    """Everything that the compiled programs must know about a pool, except its number of pages."""

    mesh: Mesh
    kernel: PagedKernel
    page: PageShape
    layers: int
    dtype: str  # This is the dtype of computation. The cache's dtype is `page.dtype`.

    @classmethod
    def of(cls, network: Network, cache_dtype: str | None = None) -> "PoolLayout":
        """Return the layout for a network, with the fastest paged-attention kernel that supports it."""
        architecture = network.architecture
        heads = key_heads(architecture, network.mesh)
        tensor = network.mesh.shape["tensor"]
        page = PageShape(
            tokens=tuning(network.mesh).page,
            heads=heads if heads % tensor else heads // tensor,
            head_size=architecture.head_size,
            dtype=CACHE_DTYPES[cache_dtype] if cache_dtype else network.dtype,
        )
        return cls(network.mesh, paged_kernel(network, page), page, architecture.layers, network.dtype)

    @property
    def sharding(self) -> NamedSharding:
        """The sharding of a pool's arrays, which splits their first axis over all devices."""
        split = tuple(axis for axis, size in self.mesh.shape.items() if size > 1)
        return NamedSharding(self.mesh, PartitionSpec(split or None))

    @property
    def token_bytes(self) -> int:
        """The bytes of one token's keys and values on a device, with any padding that the kernel needs."""
        arrays = self.kernel.page_arrays(1, self.page)
        return self.layers * sum(array.size * array.dtype.itemsize for array in arrays) // self.page.tokens

    def abstract(self, pages: int) -> list[tuple[jax.ShapeDtypeStruct, ...]]:
        """Return the shapes and shardings of a pool that has `pages` pages on each device."""
        layer = tuple(
            jax.ShapeDtypeStruct((self.mesh.size * len(array), *array.shape[1:]), array.dtype, sharding=self.sharding)
            for array in self.kernel.page_arrays(pages, self.page)
        )
        return [layer] * self.layers

    def placed[Tree](self, pool: Tree) -> Tree:
        """Constrain a pool's or a layer's sharding, so that any program accepts any other's result."""
        return jax.lax.with_sharding_constraint(pool, self.sharding)

    def on_each_device[Result](
        self, function: Callable[..., Result], inputs: Specs, outputs: Specs
    ) -> Callable[..., Result]:
        """Return `function` mapped over the devices. Otherwise XLA might move whole pools between them."""
        return per_device(function, self.mesh, inputs, outputs) if self.mesh.size > 1 else function


@functools.partial(jax.jit, static_argnums=(0, 1))
def blank_layer(layout: PoolLayout, pages: int) -> Pages:
    """Return one layer of a pool, filled with zeros."""
    return layout.placed(tuple(jnp.zeros(array.shape, array.dtype) for array in layout.abstract(pages)[0]))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def copy_pages(layout: PoolLayout, pages: Pages, sources: Array, targets: Array) -> Pages:
    """Copy one layer's pages `sources` [D, W] over its pages `targets` [D, W]."""

    def local(pages: Pages, sources: Array, targets: Array) -> Pages:
        return tuple(
            array.at[targets[0]].set(array[sources[0]], mode="promise_in_bounds", unique_indices=True)
            for array in pages
        )

    pool = layout.sharding.spec
    rows = sharding(layout.mesh, "rows", sources.shape).spec
    return layout.placed(layout.on_each_device(local, (pool, rows, rows), pool)(pages, sources, targets))


@functools.partial(jax.jit, static_argnames=("layout", "window", "cap"))  # Jit saves a trace for each layer.
def paged_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    pages: Pages,
    batch: PagedBatch,
    layout: PoolLayout,
    window: int | None,
    cap: float | None,
) -> tuple[Array, Pages]:
    """Write k and v [D, T, K, H] to one layer's pages, and attend with q [D, T, K, Q, H].

    Return the result [D, T, K, Q, H] and the updated pages. The arrays of `batch` also have a leading axis D.
    """

    def local(q: Array, k: Array, v: Array, pages: Pages, batch: PagedBatch) -> tuple[Array, Pages]:
        local_batch = jax.tree.map(lambda array: array[0], batch)
        inputs = (array[0].astype(layout.dtype) for array in (q, k, v))
        out, pages = layout.kernel.attend(*inputs, pages, local_batch, window=window, cap=cap)
        return out[None].astype(q.dtype), tuple(pages)

    pool = layout.sharding.spec
    heads = sharding(layout.mesh, "rows _ heads", k.shape).spec
    rows = sharding(layout.mesh, "rows", k.shape).spec
    return layout.on_each_device(local, (heads, heads, heads, pool, rows), (heads, pool))(q, k, v, pages, batch)
