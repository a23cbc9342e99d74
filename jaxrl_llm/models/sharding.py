"""The mesh, and the one table from logical axes to its axes."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import jax
from jax import Array
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxrl_llm.errors import ConfigError

Rules = Mapping[str, tuple[str, ...]]

# A logical axis that is not listed is never split.
TRAINING: Rules = {
    "rows": ("data", "fsdp"),
    "embed": ("fsdp",),
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),
}
DECODING: Rules = {**TRAINING, "embed": ()}  # gather the weights once a step, not once a token


@dataclasses.dataclass(frozen=True)
class MeshShape:
    """How many devices each axis spans. One may be -1, for all that are left."""

    data: int = 1
    fsdp: int = -1
    tensor: int = 1

    def build(self) -> Mesh:
        sizes, count = dataclasses.asdict(self), jax.device_count()
        free = [axis for axis, size in sizes.items() if size == -1]
        if len(free) > 1 or any(size < 1 and size != -1 for size in sizes.values()):
            raise ConfigError(f"mesh is {sizes}. Each size must be positive, except that one may be -1.")
        fixed = abs(math.prod(sizes.values()))
        if fixed > count or (free and count % fixed):
            raise ConfigError(
                f"mesh is {sizes}, which does not fit the {count} device(s) that JAX sees. "
                f"Choose sizes whose product divides {count}."
            )
        shape = tuple(count // fixed if size == -1 else size for size in sizes.values())
        return jax.make_mesh(shape, tuple(sizes), (AxisType.Auto,) * 3, devices=jax.devices()[: math.prod(shape)])


def row_shards(mesh: Mesh) -> int:
    """Into how many parts the mesh splits a batch."""
    return math.prod(mesh.shape[axis] for axis in TRAINING["rows"])


def sharding(mesh: Mesh, axes: str = "", shape: Sequence[int] = (), rules: Rules = TRAINING) -> NamedSharding:
    """The sharding for logical `axes`, such as "rows _ heads". An axis that does not divide evenly stays whole."""

    def split(axis: str, size: int) -> tuple[str, ...] | None:
        names = tuple(name for name in rules.get(axis, ()) if mesh.shape[name] > 1)
        return names if names and size % math.prod(mesh.shape[name] for name in names) == 0 else None

    return NamedSharding(mesh, PartitionSpec(*map(split, axes.split(), shape)))


def constrain(array: Array, mesh: Mesh, axes: str, rules: Rules = TRAINING) -> Array:
    return jax.lax.with_sharding_constraint(array, sharding(mesh, axes, array.shape, rules))
