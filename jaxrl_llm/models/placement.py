"""Between a microbatch's targets [R, M] and the loss's view [P, G, T], by the microbatch's own indices alone.

Responses that begin alike share targets, so several entries of the view may stand for one target.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_llm.models.scatter import add_rows

_BLOCK = 16_384  # Entries that a device moves at once.


class Placement(NamedTuple):
    """The entries of the flattened view that one microbatch holds, and the flattened target of each. On the host."""

    entries: np.ndarray
    targets: np.ndarray

    def write(self, view: np.ndarray, outputs: np.ndarray) -> None:
        """Copy the microbatch's outputs [R, M] into `view`."""
        view.put(self.entries, outputs.take(self.targets))

    def collect(self, slopes: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Return the sum of `slopes` [P, G, T] at each target, in an array of `shape` [R, M]."""
        sums = np.bincount(self.targets, slopes.take(self.entries), math.prod(shape))
        return sums.astype(np.float32).reshape(shape)


class DevicePlacement(NamedTuple):
    """The same within a program. The arrays list a whole minibatch, of which `start` to `stop` are this one's."""

    entries: Any
    targets: Any
    start: Any
    stop: Any

    @classmethod
    def whole(cls, placements: Sequence[Placement], size: int) -> "DevicePlacement":
        """Return the lists of a view that has `size` entries. Their length depends on nothing else."""
        lists = np.zeros((2, size + min(size, _BLOCK)), np.int32)
        stop = 0
        for placement in placements:
            lists[:, stop : stop + len(placement.entries)] = placement
            stop += len(placement.entries)
        return cls(lists[0], lists[1], np.int32(0), np.int32(stop))

    def write(self, view: Array, outputs: Array) -> Array:
        """Return `view` with the microbatch's outputs [R, M] in their places."""
        flat = self._moved(outputs.ravel(), view.ravel(), self.targets, self.entries, add=False)
        return flat.reshape(view.shape)

    def collect(self, slopes: Array, shape: tuple[int, ...]) -> Array:
        """Return the sum of `slopes` [P, G, T] at each target, in an array of `shape` [R, M]."""
        zeros = jnp.zeros(math.prod(shape))
        return self._moved(slopes.ravel(), zeros, self.entries, self.targets, add=True).reshape(shape)

    def _moved(self, source: Array, into: Array, origins: Array, places: Array, add: bool) -> Array:
        block = min(len(self.entries) // 2, _BLOCK)

        def move(turn: Array, into: Array) -> Array:
            first = self.start + turn * block
            own_origins, own_places = (jax.lax.dynamic_slice_in_dim(x, first, block) for x in (origins, places))
            own_places = jnp.where(first + jnp.arange(block) < self.stop, own_places, len(into) + jnp.arange(block))
            if add:
                return add_rows(into, own_places, source[own_origins])
            return into.at[own_places].set(source[own_origins], mode="drop", unique_indices=True)

        return jax.lax.fori_loop(0, -(-(self.stop - self.start) // block), move, into)
