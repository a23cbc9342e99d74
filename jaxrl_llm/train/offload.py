"""Holding the optimizer's state and the reference's weights in host memory while they are not in use.

An offloaded array keeps its sharding and changes only its memory kind, so each host holds its own devices' shares.
"""

from collections.abc import Collection
from typing import Any

import jax

from jaxrl_llm.models.network import Network
from jaxrl_llm.models.sharding import device_bytes

PARTS = ("optimizer", "reference")
HOST = "pinned_host"  # the memory kind that a device reads and writes directly
_MOMENTS = 2  # of `memory.COPIES`, those that stand for the optimizer's state


def freed_bytes(parts: Collection[str], policy: Network, reference: Network | None) -> int:
    """Return the bytes of a device that offloading `parts` adds to the budgets of the activations and the KV cache."""
    freed = _MOMENTS * device_bytes(policy.abstract_params()) if "optimizer" in parts else 0
    if reference and "reference" in parts:
        freed += device_bytes(reference.abstract_frozen())
    return freed


def to_host(tree: Any) -> Any:
    """Return arrays, or their abstract shapes, in host memory. Scalars such as a step count stay on the device."""

    def move(x: Any) -> Any:
        if x.size <= 1:
            return x
        there = x.sharding.with_memory_kind(HOST)
        return x.update(sharding=there) if isinstance(x, jax.ShapeDtypeStruct) else jax.device_put(x, there)

    return jax.tree.map(move, tree)


def to_device(tree: Any) -> Any:
    """Return a copy on the devices of each array that is in host memory. It lasts as long as the caller keeps it."""
    return jax.tree.map(lambda x: jax.device_put(x, jax.memory.Space.Device) if _is_on_host(x) else x, tree)


def host_bytes(tree: Any) -> int:
    """Return how much of one device's share of some arrays, abstract or not, is in host memory."""
    return device_bytes([x for x in jax.tree.leaves(tree) if _is_on_host(x)])


def _is_on_host(x: Any) -> bool:
    return jax.typeof(x).memory_space == jax.memory.Space.Host
