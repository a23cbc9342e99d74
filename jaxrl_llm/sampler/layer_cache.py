"""What the sampler keeps on the devices for one layer, and the kind that attention needs: pages of keys and values.

A layer's cache is a tuple of arrays. Their first axis counts either pages, which sequences share through prefix
caching, or states, of which each running sequence has one to itself. Each device has its own arrays, and JAX sees them
joined along that axis.

Axes: D replicas, T new tokens of a replica, W slots of a replica, K key heads, Q query heads per key head, H head size.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxrl_llm.models.sharding import PyTree, per_device, sharding
from jaxrl_llm.sampler.paged.choice import PagedKernel
from jaxrl_llm.sampler.paged.ragged_batch import PagedBatch, PageShape

Arrays = tuple[Array, ...]
Shapes = tuple[jax.ShapeDtypeStruct, ...]


def cache_sharding(mesh: Mesh) -> NamedSharding:
    """Return the sharding of a cache's arrays, which splits their first axis over all devices."""
    split = tuple(axis for axis, size in mesh.shape.items() if size > 1)
    return NamedSharding(mesh, PartitionSpec(split or None))


def on_each_device[Result](
    function: Callable[..., Result], mesh: Mesh, inputs: PyTree, outputs: PyTree
) -> Callable[..., Result]:
    """Return `function` mapped over the devices. Otherwise XLA might move whole caches between them."""
    return per_device(function, mesh, inputs, outputs) if mesh.size > 1 else function


def shape_bytes(shapes: Shapes) -> int:
    """Return the bytes that arrays of these shapes take."""
    return sum(shape.size * shape.dtype.itemsize for shape in shapes)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerCache(abc.ABC):
    """The layout of one layer's cache, without its arrays."""

    mesh: Mesh

    @property
    @abc.abstractmethod
    def state_span(self) -> int:
        """The entries of the first axis that one state takes, or 0 if the cache is made of shared pages."""

    @abc.abstractmethod
    def shapes(self, pages: int, states: int) -> Shapes:
        """Return the shapes of one device's arrays, in a pool with this many pages and states."""

    @abc.abstractmethod
    def mix(self, arrays: Arrays, batch: PagedBatch, *inputs: Any) -> tuple[Array, Arrays]:
        """Return the result of the layer's `Mix` on `inputs`, and the updated arrays. `batch` has a leading axis D."""

    @abc.abstractmethod
    def bytes_read(self, context: np.ndarray | int) -> np.ndarray | int:
        """Return the bytes that a device reads to decode one token of a sequence with `context` tokens."""

    def before_decoding(self, arrays: Arrays, state_numbers: Array, lengths: Array) -> Arrays:
        """Return the arrays that the decode loop updates, for slots with these states and lengths, both [D, W]."""
        return arrays

    def after_decoding(self, arrays: Arrays, updated: Arrays, state_numbers: Array) -> Arrays:
        """Return the cache's arrays, given what the decode loop made of the result of `before_decoding`."""
        return updated


@dataclasses.dataclass(frozen=True, kw_only=True)
class PagedCache(LayerCache):
    """The keys and values of one layer of attention, in the layout that its kernel needs.

    With `ring_pages`, a sequence has that many pages as part of its state, and writes them in a circle. That holds a
    sliding window in a fixed space, however long the sequence grows.
    """

    kernel: PagedKernel
    page: PageShape
    dtype: str  # This is the dtype of computation. The cache's dtype is `page.dtype`.
    window: int | None
    cap: float | None
    ring_pages: int = 0

    @property
    def state_span(self) -> int:
        """The pages that one state takes, or 0 without rings."""
        return self.ring_pages

    def shapes(self, pages: int, states: int) -> Shapes:
        """Return the shapes of one device's arrays, in a pool with this many pages and states."""
        return self.kernel.page_arrays(states * self.ring_pages if self.ring_pages else pages, self.page)

    def bytes_read(self, context: np.ndarray | int) -> np.ndarray | int:
        """Return the bytes of the keys and values that a token sees, in a sequence with `context` tokens."""
        token_bytes = shape_bytes(self.kernel.page_arrays(1, self.page)) // self.page.tokens
        return token_bytes * (np.minimum(context, self.window) if self.window else context)

    @functools.partial(jax.jit, static_argnums=0)  # Jit saves a trace for each layer.
    def mix(
        self, arrays: Arrays, batch: PagedBatch, q: Array, k: Array, v: Array, sinks: Array | None = None
    ) -> tuple[Array, Arrays]:
        """Write k and v [D, T, K, H] to their pages, and attend with q [D, T, K, Q, H] and any `sinks` [K, Q]."""

        def local(qkv: Arrays, sinks: Array | None, arrays: Arrays, batch: PagedBatch) -> tuple[Array, Arrays]:
            batch = jax.tree.map(lambda array: array[0], batch)
            if self.ring_pages:
                ranks = jnp.arange(batch.table.shape[1])
                batch = batch._replace(table=batch.state_numbers[:, None] * self.ring_pages + ranks % self.ring_pages)
            inputs = (array[0].astype(self.dtype) for array in qkv)
            out, arrays = self.kernel.attend(*inputs, arrays, batch, window=self.window, cap=self.cap, sinks=sinks)
            return out[None].astype(q.dtype), tuple(arrays)

        cache = cache_sharding(self.mesh).spec
        heads = sharding(self.mesh, "rows _ heads", k.shape).spec
        inputs = (heads, PartitionSpec(heads[2]), cache, PartitionSpec(heads[0]))
        return on_each_device(local, self.mesh, inputs, (heads, cache))((q, k, v), sinks, arrays, batch)
