"""Moving weights to other devices, and offloading arrays to host memory.

A transfer between meshes avoids host memory. JAX copies a shard directly between devices only if the destination wants
exactly that shard. So each weight is split in the same way on both meshes, into a number of parts that divides both,
and is resharded once it has arrived. Between hosts, JAX also needs as many devices on each side of a transfer, and a
transfer can hang if the processes that take part differ from one to the next. So there every weight goes from the first
devices of one mesh to the first devices of the other, which then pass it on.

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
        destination = _transfer_sharding(mesh, array.shape, parts)
        split = _resharded(array, target.dtype, source) if source.addressable_devices else None
        arrived = jax.device_put(_first_part(split, target, source, parts), _on_first(destination, parts))
        if destination.addressable_devices:
            arrived = _spread(arrived, destination, parts)
            target = jax.block_until_ready(_resharded(arrived, target.dtype, target.sharding))
        assert meet is not None
        meet()  # A sender cannot tell by itself when a weight has arrived.
        return target

    return jax.tree.map_with_path(send_between_hosts if meet else send, weights)


def _on_first(whole: NamedSharding, count: int) -> NamedSharding:
    """Return a transfer sharding cut down to its first `count` devices, which hold whole copies of the array."""
    devices = whole.mesh.devices
    return NamedSharding(Mesh(devices[: count // devices.shape[1]], whole.mesh.axis_names), whole.spec)


def _first_part(array: Array | None, like: jax.ShapeDtypeStruct, whole: NamedSharding, count: int) -> Array:
    """Return, without copying, the array on the first `count` devices of `whole`. It is None on other hosts."""
    first = _on_first(whole, count)
    shards = [] if array is None else array.addressable_shards
    local = [shard.data for shard in shards if shard.device in first.device_set]
    return jax.make_array_from_single_device_arrays(like.shape, first, local, dtype=like.dtype)


def _spread(arrived: Array, whole: NamedSharding, count: int) -> Array:
    """Return an array that is on the first `count` devices of `whole`, on all of its devices.

    One program cannot read some devices and write others. So the other devices hold zeros, as further rows of a stack.
    """
    devices = whole.mesh.devices.reshape(-1, *_on_first(whole, count).mesh.devices.shape)
    stacked = NamedSharding(Mesh(devices, ("rows", *whole.mesh.axis_names)), PartitionSpec("rows", *whole.spec))
    shape = (len(devices), *arrived.shape)
    held = {shard.device: shard.data[None] for shard in arrived.addressable_shards}
    shards = [
        held[device] if device in held else jnp.zeros(stacked.shard_shape(shape), arrived.dtype, device=device)
        for device in stacked.mesh.local_devices
    ]
    return _first_row_program(whole)(jax.make_array_from_single_device_arrays(shape, stacked, shards))


@functools.lru_cache(maxsize=256)
def _first_row_program(sharding: NamedSharding) -> Callable[[Array], Array]:
    """Return a jitted function that gives the first row of a stack, with `sharding`."""
    return jax.jit(lambda stack: stack[0], out_shardings=sharding)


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
