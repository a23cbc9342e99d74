"""Arranging devices in a mesh, and sharding arrays over that mesh.

`MeshShape` is the config's `mesh` key. The rest of the package describes an array by its logical axes, such as "rows _
heads", and the one table `STORED` maps each logical axis to the mesh axes that split it.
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

Rules = Mapping[str, tuple[str, ...]]  # The mesh axes that split each logical axis.
PyTree = Any

# A logical axis that is not listed here, such as "_", is never split.
STORED: Rules = {
    # The rows of a batch.
    "rows": ("data", "fsdp", "expert"),
    # The rows of a batch, split only among data-parallel replicas, each of which holds all the weights.
    "copies": ("data",),
    # The tokens of a row.
    "length": ("sequence",),
    # Chunks of rows: the rows and their sequence-parallel parts, flattened into one axis.
    "stretches": ("data", "fsdp", "expert", "sequence"),
    # The model's width in a weight, which is the axis that FSDP shards.
    "embed": ("fsdp", "expert", "sequence"),
    # The attention heads.
    "heads": ("tensor",),
    # The heads of a recurrent layer, whose rows cannot be split along their length.
    "recurrent_heads": ("tensor", "sequence"),
    # The hidden units of an MLP.
    "mlp": ("tensor",),
    # The vocabulary.
    "vocab": ("tensor",),
    # The sequences that are being decoded. Drawing a token needs the whole vocabulary, so the sampler splits these.
    "samples": ("tensor",),
    # The experts of a layer.
    "experts": ("expert",),
}
GATHERED: Rules = {**STORED, "embed": ()}  # The layout of weights after FSDP's all-gather, as a matmul reads them.


@dataclasses.dataclass(frozen=True)
class MeshShape:
    """How many devices each axis of the mesh spans.

    One axis may be -1, which takes all remaining devices. Later axes are given devices that are closer together.

    Attributes:
        data: Data parallelism, which splits the rows of a batch. Each replica holds all the weights.
        fsdp: Splits the rows, the weights and the optimizer's state. A layer's weights are gathered when it runs.
        expert: Splits rows and experts, and other weights as `fsdp` does. It must divide the number of experts.
        sequence: Splits each row's tokens, and weights as `fsdp` does.
        tensor: Splits heads, MLPs and the vocabulary. It should divide the heads.
    """

    data: int = 1
    fsdp: int = -1
    expert: int = 1
    sequence: int = 1
    tensor: int = 1

    def build(self, devices: Sequence[jax.Device] | None = None) -> Mesh:
        """Return a mesh of this shape over `devices`, which by default are all of JAX's devices."""
        devices = list(jax.devices() if devices is None else devices)
        sizes = resolve(dataclasses.asdict(self), len(devices), "mesh")
        shape = tuple(sizes.values())
        slices = count_slices(devices)
        if math.prod(shape) < len(devices) and len({device.process_index for device in devices}) > 1:
            raise ConfigError(
                f"mesh is {sizes}, which leaves some of the {len(devices)} devices out. "
                "A run on several hosts must use every device. Set an axis to -1."
            )
        if slices == 1 or math.prod(shape) < len(devices):
            grid = mesh_utils.create_device_mesh(shape, devices[: math.prod(shape)], allow_split_physical_axes=True)
            return Mesh(grid, tuple(sizes))
        # The network between slices is slow, so it goes to the earliest axes, which communicate least.
        between = []
        for size in shape:
            between.append(math.gcd(size, slices))
            slices //= between[-1]
        within = [size // part for size, part in zip(shape, between, strict=True)]
        grid = mesh_utils.create_hybrid_device_mesh(within, between, devices, allow_split_physical_axes=True)
        return Mesh(grid, tuple(sizes))


def resolve(sizes: Mapping[str, int], count: int, key: str) -> dict[str, int]:
    """Return the axis sizes for `count` devices, with -1 filled in. `key` names the setting in errors."""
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


def count_slices(devices: Sequence[jax.Device]) -> int:
    """Return the number of groups of devices with fast links among them: TPU slices, or GPU hosts."""
    return len({getattr(device, "slice_index", 0) for device in devices})


def reshaped(mesh: Mesh | AbstractMesh, sizes: Mapping[str, int]) -> Any:
    """Return a mesh of the same type with other axis sizes.

    It has the same devices in the same order, so one program can read arrays on either mesh.
    """
    shape = tuple(sizes.get(axis, 1) for axis in mesh.axis_names)
    if isinstance(mesh, AbstractMesh):
        return AbstractMesh(shape, mesh.axis_names, mesh.axis_types, abstract_device=mesh.abstract_device)
    return Mesh(mesh.devices.reshape(shape), mesh.axis_names)


def row_shards(mesh: Mesh) -> int:
    """Return the number of shards into which the mesh splits the rows of a batch."""
    return math.prod(mesh.shape[axis] for axis in STORED["rows"])


def sharding(mesh: Mesh, axes: str = "", shape: Sequence[int] = (), rules: Rules = STORED) -> NamedSharding:
    """Return the sharding of an array with this shape and these logical axes, such as "rows _ heads".

    A mesh axis splits the first logical axis that names it. It skips a logical axis whose size it does not divide.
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
    """Return `array`, constrained to the sharding of its logical axes."""
    return jax.lax.with_sharding_constraint(array, sharding(mesh, axes, array.shape, rules))


def per_device[T](function: Callable[..., T], mesh: Mesh, inputs: PyTree, outputs: PyTree) -> Callable[..., T]:
    """Return `function` under `shard_map`, with the partition specs `inputs` and `outputs`."""
    return jax.shard_map(function, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)


def shardings_of(tree: PyTree) -> PyTree:
    """Return the sharding of each array in a pytree."""
    return jax.tree.map(lambda leaf: leaf.sharding, tree)


def device_bytes(tree: PyTree) -> int:
    """Return how many bytes of a pytree's arrays one device holds. The arrays may be abstract."""
    return sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
