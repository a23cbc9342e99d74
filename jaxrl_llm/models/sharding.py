"""Arranging devices: the `mesh` key.

The one table from logical axes to the mesh's.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax import Array
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jaxrl_llm.errors import ConfigError


@dataclasses.dataclass(frozen=True)
class MeshShape:
    """How many devices each axis spans. One may be -1, for all that are left. Later axes get nearer devices.

    Attributes:
        data: Splits rows. Each part holds all the weights.
        fsdp: Splits rows, weights and the optimizer. A layer's weights are gathered as it runs.
        expert: Splits rows and experts, and other weights as `fsdp` does. It must divide the number of experts.
        sequence: Splits each row's tokens, and weights as `fsdp` does.
        tensor: Splits heads, MLPs and the vocabulary. It should divide the heads.
    """

    data: int = 1
    fsdp: int = -1
    expert: int = 1
    sequence: int = 1
    tensor: int = 1

    def build(self, devices: Sequence[Any] | None = None) -> Mesh:
        devices = list(jax.devices() if devices is None else devices)
        sizes = resolve(dataclasses.asdict(self), len(devices), "mesh")
        shape, slices = tuple(sizes.values()), count_slices(devices)
        if math.prod(shape) < len(devices) and len({device.process_index for device in devices}) > 1:
            raise ConfigError(
                f"mesh is {sizes}, which leaves some of the {len(devices)} devices out. Set an axis to -1."
            )
        if slices == 1 or math.prod(shape) < len(devices):
            grid = mesh_utils.create_device_mesh(shape, devices[: math.prod(shape)], allow_split_physical_axes=True)
            return Mesh(grid, tuple(sizes))
        between = []  # the slow network between slices goes to the axes that talk least
        for size in shape:
            between.append(math.gcd(size, slices))
            slices //= between[-1]
        within = [size // part for size, part in zip(shape, between, strict=True)]
        grid = mesh_utils.create_hybrid_device_mesh(within, between, devices, allow_split_physical_axes=True)
        return Mesh(grid, tuple(sizes))


def resolve(sizes: Mapping[str, int], count: int, key: str) -> dict[str, int]:
    """The sizes with -1 filled in, for `count` devices."""
    free = [axis for axis, size in sizes.items() if size == -1]
    if len(free) > 1 or any(size < 1 and size != -1 for size in sizes.values()):
        raise ConfigError(f"{key} is {sizes}. Each size must be positive, except that one may be -1.")
    fixed = abs(math.prod(sizes.values()))
    if fixed > count or (free and count % fixed):
        raise ConfigError(
            f"{key} is {sizes}, which does not fit the {count} device(s) that there are. "
            f"Choose sizes whose product divides {count}."
        )
    return {axis: count // fixed if size == -1 else size for axis, size in sizes.items()}


def count_slices(devices: Sequence[Any]) -> int:
    """Groups of devices with fast links among them: TPU slices, or GPU hosts."""
    return len({getattr(device, "slice_index", 0) for device in devices})


def reshaped(mesh: Any, sizes: Mapping[str, int]) -> Any:
    """The same devices in the same order, so that one program can read arrays on either mesh."""
    shape = tuple(sizes.get(axis, 1) for axis in mesh.axis_names)
    if isinstance(mesh, AbstractMesh):
        return AbstractMesh(shape, mesh.axis_names, mesh.axis_types, abstract_device=mesh.abstract_device)
    return Mesh(mesh.devices.reshape(shape), mesh.axis_names)


Rules = Mapping[str, tuple[str, ...]]

# A logical axis that is not listed is never split.
STORED: Rules = {
    "rows": ("data", "fsdp", "expert"),
    "copies": ("data",),  # rows, split only among devices that hold the same weights
    "length": ("sequence",),
    "stretches": ("data", "fsdp", "expert", "sequence"),  # rows that are cut into their devices' parts
    "embed": ("fsdp", "expert", "sequence"),
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),
    "samples": ("tensor",),
    "experts": ("expert",),
}
GATHERED: Rules = {**STORED, "embed": ()}  # weights as a product reads them


def row_shards(mesh: Mesh) -> int:
    """Into how many parts the mesh splits a batch."""
    return math.prod(mesh.shape[axis] for axis in STORED["rows"])


def sharding(mesh: Mesh, axes: str = "", shape: Sequence[int] = (), rules: Rules = STORED) -> NamedSharding:
    """The sharding for logical `axes`, such as "rows _ heads".

    A mesh axis goes to the first logical one that names it, and is left out where it does not divide the size.
    """
    used: set[str] = set()

    def split(axis: str, size: int) -> tuple[str, ...] | None:
        names = []
        for name in rules.get(axis, ()):
            if name not in used and mesh.shape[name] > 1 and size % mesh.shape[name] == 0:
                names.append(name)
                size //= mesh.shape[name]
        used.update(names)
        return tuple(names) or None

    return NamedSharding(mesh, PartitionSpec(*map(split, axes.split(), shape)))


def constrain(array: Array, mesh: Mesh, axes: str, rules: Rules = STORED) -> Array:
    return jax.lax.with_sharding_constraint(array, sharding(mesh, axes, array.shape, rules))


def per_device(function: Callable[..., Any], mesh: Mesh, inputs: Any, outputs: Any) -> Callable[..., Any]:
    """`function`, run on each device's share of its arguments, which are split as the partition specs say."""
    return jax.shard_map(function, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)


def shardings_of(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, tree)


def device_bytes(tree: Any) -> int:
    """What one device holds of some arrays, abstract or not."""
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))
