"""The sampler's pool, which holds every layer's cache on the devices, and copies within it.

`layer_cache` describes one layer's arrays. On the host, `prefix_cache` keeps track of what each page holds, and
`state_cache` of what each state holds.

Axes: D replicas, W pages or states to copy.
"""

import dataclasses
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding

from jaxrl_llm.models.layers.layer import Mixer
from jaxrl_llm.models.layers.self_attention import Attention
from jaxrl_llm.models.network import Network
from jaxrl_llm.models.sharding import sharding
from jaxrl_llm.models.tuning import tuning
from jaxrl_llm.sampler.layer_cache import (
    Arrays,
    LayerCache,
    PagedCache,
    Shapes,
    cache_sharding,
    on_each_device,
    shape_bytes,
)
from jaxrl_llm.sampler.paged.choice import PagedKernel, paged_kernel
from jaxrl_llm.sampler.paged.ragged_batch import PageShape
from jaxrl_llm.sampler.recurrent_states import RecurrentCache

Pool = list[Arrays]  # A pool has one entry for each layer that has a cache.
CACHE_DTYPES = {"float8": "float8_e4m3fn"}


@dataclasses.dataclass(frozen=True)
class PoolLayout:
    """Everything that the compiled programs must know about a pool, except its numbers of pages and states."""

    mesh: Mesh
    caches: tuple[LayerCache, ...]  # A layer that reads an earlier layer's keys and values has no entry.

    @classmethod
    def of(cls, network: Network, cache_dtype: str | None = None) -> Self:
        """Return the layout for a network, with the fastest paged-attention kernel that supports each layer."""
        mixers = [layer.mixer for layer in network.architecture.layers if layer.has_cache]
        return cls(network.mesh, tuple(_layer_cache(network, mixer, cache_dtype) for mixer in mixers))

    @property
    def paged(self) -> list[PagedCache]:
        """The caches of the layers of attention."""
        return [cache for cache in self.caches if isinstance(cache, PagedCache)]

    @property
    def kernel(self) -> PagedKernel:
        """The paged-attention kernel to report. If only some layers fall back to a slow kernel, it is that one."""
        return max((cache.kernel for cache in self.paged), key=lambda kernel: kernel.reason is not None)

    @property
    def token_bytes(self) -> int:
        """The bytes of one token in the shared pages on a device, with any padding that the kernels need."""
        return sum(shape_bytes(cache.shapes(1, 0)) // cache.page.tokens for cache in self.paged)

    @property
    def state_bytes(self) -> int:
        """The bytes of one sequence's state on a device: that of the recurrent layers, and any rings of pages."""
        return sum(shape_bytes(cache.shapes(0, 1)) for cache in self.caches)

    @property
    def recurrent_bytes(self) -> int:
        """The recurrent layers' part of `state_bytes`."""
        return self.with_rings(0).state_bytes

    def bytes_read(self, context: np.ndarray | int) -> np.ndarray:
        """Return the bytes that a device reads from the pool for a token of a sequence with `context` tokens."""
        return np.asarray(sum(cache.bytes_read(context) for cache in self.caches))

    def with_rings(self, ring_pages: int) -> Self:
        """Return a copy in which each sequence has `ring_pages` pages in each sliding layer. 0 means shared pages."""

        def changed(cache: LayerCache) -> LayerCache:
            is_sliding = isinstance(cache, PagedCache) and cache.window
            return dataclasses.replace(cache, ring_pages=ring_pages) if is_sliding else cache  # type: ignore[call-arg]

        return dataclasses.replace(self, caches=tuple(map(changed, self.caches)))

    def abstract(self, pages: int, states: int = 0) -> list[Shapes]:
        """Return the shapes and shardings of a pool that has this many pages and states on each device."""

        def joined(local: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            shape = (self.mesh.size * len(local), *local.shape[1:])
            return jax.ShapeDtypeStruct(shape, local.dtype, sharding=cache_sharding(self.mesh))

        return [tuple(map(joined, cache.shapes(pages, states))) for cache in self.caches]

    def placed(self, pool: Pool) -> Pool:
        """Constrain a pool's sharding, so that any program accepts any other's result."""
        return jax.lax.with_sharding_constraint(pool, cache_sharding(self.mesh))


def _layer_cache(network: Network, mixer: Mixer, cache_dtype: str | None) -> LayerCache:
    """Return the layout of the cache that one of a network's mixers needs."""
    mesh = network.mesh
    if not isinstance(mixer, Attention):
        return RecurrentCache(mesh=mesh, mixer=mixer, dtype=network.dtype)
    heads = mixer.key_heads(mesh)
    tensor = mesh.shape["tensor"]
    page = PageShape(
        tokens=tuning(mesh).page,
        heads=heads if heads % tensor else heads // tensor,
        head_size=mixer.head_size,
        dtype=CACHE_DTYPES[cache_dtype] if cache_dtype else network.dtype,
    )
    kernel = paged_kernel(network, page, mixer.heads // mixer.kv_heads)
    return PagedCache(mesh=mesh, kernel=kernel, page=page, dtype=network.dtype, window=mixer.window, cap=mixer.cap)


@functools.partial(jax.jit, static_argnums=0)
def blank_layer(shapes: Shapes) -> Arrays:
    """Return one layer of a pool, filled with zeros."""
    return tuple(jax.lax.with_sharding_constraint(jnp.zeros(like.shape, like.dtype), like.sharding) for like in shapes)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def copy_entries(cache: NamedSharding, span: int, arrays: Arrays, sources: Array, targets: Array) -> Arrays:
    """Copy one layer's pages or states `sources` [D, W] over its `targets` [D, W].

    Each page or state takes `span` entries of the arrays, whose sharding is `cache`.
    """

    def local(arrays: Arrays, sources: Array, targets: Array) -> Arrays:
        sources, targets = (span * numbers[0, :, None] + jnp.arange(span) for numbers in (sources, targets))
        return tuple(
            array.at[targets.ravel()].set(array[sources.ravel()], mode="promise_in_bounds", unique_indices=True)
            for array in arrays
        )

    mesh: Any = cache.mesh
    rows = sharding(mesh, "rows", sources.shape).spec
    copied = on_each_device(local, mesh, (cache.spec, rows, rows), cache.spec)(arrays, sources, targets)
    return jax.lax.with_sharding_constraint(copied, cache)
