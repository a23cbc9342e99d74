"""Moving weights to other devices, and offloading arrays to host memory.

A transfer between meshes avoids host memory. JAX copies a shard directly between devices only if the destination wants
exactly that shard. So each weight is split in the same way on both meshes, into a number of parts that divides both,
and is resharded once it has arrived. Between hosts, JAX also needs as many devices on each side of a transfer, so there
each copy of those parts is sent by itself.

Offloading keeps the optimizer's state and the reference's weights in host memory while they are not in use. An
offloaded array keeps its sharding and changes only its memory kind, so each host holds its own devices' shards.
"""

import functools
import math
from collections.abc import Callable, Collection

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jaxrl_llm.models.network import Network, Params, with_adapter
from jaxrl_llm.models.sharding import PyTree, device_bytes

PARTS = ("optimizer", "reference")  # The values that the config's `offload` key may list.
HOST = "pinned_host"  # The kind of host memory that a device reads and writes directly.
_MOMENTS = 2  # The optimizer's state is counted as this many copies of the trained weights.


def send_weights(
    weights: Params | None, network: Network, mesh: Mesh, meet: Callable[[], None] | None = None
) -> PyTree:
    """Return some of a network's weights on `mesh`, with the dtypes and shardings that the network would have there.

    If `mesh` is on other hosts, the hosts of both meshes call this, and `meet` must wait for all of them. The receiving
    hosts give abstract `weights`, and the sending hosts get an abstract result.
    """
    moved = network.on(mesh)
    abstract = with_adapter(moved.abstract_params(), moved.abstract_frozen()) if moved.lora else moved.abstract_frozen()
    targets = dict(jax.tree.leaves_with_path(abstract))
    parts = math.gcd(network.mesh.size, mesh.size)

    def send(path: tuple, array: Array) -> Array:
        target = targets[path]
        split = _resharded(array, target.dtype, _transfer_sharding(network.mesh, array.shape, parts))
        arrived = jax.device_put(split, _transfer_sharding(mesh, array.shape, parts))
        # Waiting here keeps only one weight in flight at a time.
        return jax.block_until_ready(_resharded(arrived, target.dtype, target.sharding))

    def send_between_hosts(path: tuple, array: Array) -> Array | jax.ShapeDtypeStruct:
        target = targets[path]
        source = _transfer_sharding(network.mesh, array.shape, parts)
        split = _resharded(array, target.dtype, source) if source.addressable_devices else None
        arrived = _cross_hosts(split, target, source, _transfer_sharding(mesh, array.shape, parts))
        if split is None:
            target = jax.block_until_ready(_resharded(arrived, target.dtype, target.sharding))
        assert meet is not None
        meet()  # A sender cannot tell by itself when a weight has arrived.
        return target

    return jax.tree.map_with_path(send_between_hosts if meet else send, weights)


def _cross_hosts(
    array: Array | None, like: jax.ShapeDtypeStruct, source: NamedSharding, destination: NamedSharding
) -> Array:
    """Return an array with the transfer sharding `destination`. It has the sharding `source`, or is None if not here.

    The source's copies take turns to supply the destination's.
    """
    shards = {shard.device: shard.data for shard in array.addressable_shards} if array is not None else {}

    def one_copy(whole: NamedSharding, number: int) -> NamedSharding:
        devices = whole.mesh.devices
        return NamedSharding(Mesh(devices[number % len(devices)], ("parts",)), whole.spec)

    def assembled(sharding: NamedSharding) -> Array:
        local = [shards[device] for device in sharding.mesh.local_devices]
        return jax.make_array_from_single_device_arrays(like.shape, sharding, local, dtype=like.dtype)

    copies = range(destination.mesh.shape["copies"])
    sent = [assembled(one_copy(source, number)) for number in copies]
    arrived = jax.device_put(sent, [one_copy(destination, number) for number in copies])
    shards |= {shard.device: shard.data for copy in arrived for shard in copy.addressable_shards}
    return assembled(destination)


def _transfer_sharding(mesh: Mesh, shape: tuple[int, ...], parts: int) -> NamedSharding:
    """Return a sharding that splits one axis of `shape` into the largest possible divisor of `parts`."""
    axis = max(range(len(shape)), key=lambda axis: (math.gcd(shape[axis], parts), axis), default=None)
    parts = 1 if axis is None else math.gcd(shape[axis], parts)
    spec = PartitionSpec(*("parts" if index == axis else None for index in range(len(shape))))
    return NamedSharding(Mesh(mesh.devices.reshape(-1, parts), ("copies", "parts")), spec)


def _resharded(array: Array, dtype: DTypeLike, sharding: NamedSharding) -> Array:
    return _resharding_program(sharding)(array, dtype)


@functools.lru_cache(maxsize=256)
def _resharding_program(sharding: NamedSharding) -> Callable[[Array, DTypeLike], Array]:
    """Return a jitted function that casts an array to a dtype and gives it `sharding`."""
    return jax.jit(jnp.array, static_argnums=1, out_shardings=sharding)


def freed_bytes(parts: Collection[str], policy: Network, reference: Network | None) -> int:
    """Return the bytes per device that offloading `parts` frees for activations and the KV cache."""
    freed = _MOMENTS * device_bytes(policy.abstract_params()) if "optimizer" in parts else 0
    if reference and "reference" in parts:
        freed += device_bytes(reference.abstract_frozen())
    return freed


def to_host(tree: PyTree) -> PyTree:
    """Return arrays, or their abstract shapes, in host memory. Scalars such as a step count stay on the device."""

    def move(leaf: Array | jax.ShapeDtypeStruct) -> Array | jax.ShapeDtypeStruct:
        if leaf.size <= 1:
            return leaf
        sharding = leaf.sharding.with_memory_kind(HOST)
        return (
            leaf.update(sharding=sharding) if isinstance(leaf, jax.ShapeDtypeStruct) else jax.device_put(leaf, sharding)
        )

    return jax.tree.map(move, tree)


def to_device(tree: PyTree) -> PyTree:
    """Return a copy on the devices of each array that is in host memory. It lasts as long as the caller keeps it."""
    return jax.tree.map(lambda leaf: jax.device_put(leaf, jax.memory.Space.Device) if _is_on_host(leaf) else leaf, tree)


def host_bytes(tree: PyTree) -> int:
    """Return how much of one device's share of some arrays, abstract or not, is in host memory."""
    return device_bytes([leaf for leaf in jax.tree.leaves(tree) if _is_on_host(leaf)])


def _is_on_host(leaf: Array | jax.ShapeDtypeStruct) -> bool:
    return jax.typeof(leaf).memory_space == jax.memory.Space.Host
