"""Sending weights to other devices of this host, without their passing through its memory.

JAX copies a shard from device to device only if the other side wants that very shard. So each weight is cut alike on
both sides, into a number of parts that divides both meshes, and is laid out again once it has arrived.

Holding the optimizer's state and the reference's weights in host memory while they are not in use.

An offloaded array keeps its sharding and changes only its memory kind, so each host holds its own devices' shares.
"""

import functools
import math
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxrl_llm.models.network import Network, Params, beside
from jaxrl_llm.models.sharding import device_bytes


def sent(weights: Params | None, network: Network, mesh: Mesh) -> Any:
    """Some of a network's weights, in its dtype, as it would store them on `mesh`."""
    there = network.on(mesh)
    like = beside(there.abstract_params(), there.abstract_frozen()) if there.lora else there.abstract_frozen()
    targets, parts = dict(jax.tree.leaves_with_path(like)), math.gcd(network.mesh.size, mesh.size)

    def send(path: tuple, array: Array) -> Array:
        target = targets[path]
        piecewise = _laid_out(array, target.dtype, _cut(network.mesh, array.shape, parts))
        arrived = jax.device_put(piecewise, _cut(mesh, array.shape, parts))
        return jax.block_until_ready(_laid_out(arrived, target.dtype, target.sharding))  # one in flight at a time

    return jax.tree.map_with_path(send, weights)


def _cut(mesh: Mesh, shape: tuple[int, ...], parts: int) -> NamedSharding:
    axis = max(range(len(shape)), key=lambda axis: (math.gcd(shape[axis], parts), axis), default=None)
    parts = 1 if axis is None else math.gcd(shape[axis], parts)
    spec = PartitionSpec(*("parts" if each == axis else None for each in range(len(shape))))
    return NamedSharding(Mesh(mesh.devices.reshape(-1, parts), ("copies", "parts")), spec)


def _laid_out(array: Array, dtype: Any, sharding: NamedSharding) -> Array:
    return _program(sharding)(array, dtype)


@functools.lru_cache(maxsize=256)
def _program(sharding: NamedSharding) -> Any:
    return jax.jit(jnp.array, static_argnums=1, out_shardings=sharding)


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
