"""A run's state at one step, from which a fork reads only the arrays that its own job has a use for."""

import dataclasses
import functools
from collections.abc import Callable

import jax

from jaxrl_llm.models.network import Params
from jaxrl_llm.runs import checkpoint
from jaxrl_llm.runs.recovery import Extras, read_host
from jaxrl_llm.runs.state import HostState, PyTree, State
from jaxrl_llm.runtime import hosts
from jaxrl_llm.storage import Location

Shapes = dict[str, tuple[int, ...]]  # By the name under which a checkpoint stores each array.


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A state that is in a checkpoint or in memory.

    Attributes:
        host: The part of the state that is not arrays.
        extras: What a checkpoint holds beside the state.
        shapes: The arrays' shapes in each of a checkpoint's trees: "params", "optimizer" and "auxiliary".
        read: Given a tree's name and some of its arrays in abstract form, returns those arrays.
    """

    host: HostState
    extras: Extras
    shapes: dict[str, Shapes]
    read: Callable[[str, Params], Params]

    @classmethod
    def of_checkpoint(cls, run: Location, step: int) -> "Snapshot":
        """Return the state in a checkpoint. No array is read yet."""
        host, extras = hosts.agreed(lambda: (read_host(run, step), Extras.read(run, step)))
        shapes = {name: shapes_of(tree) for name, tree in checkpoint.stored_shapes(run, step).items()}
        return cls(host, extras, shapes, functools.partial(checkpoint.read_part, run, step))

    @classmethod
    def of_state(cls, state: State, code: dict[str, str]) -> "Snapshot":
        """Return a state that is in memory. `code` has the digests of the functions that it was trained with."""
        trees = checkpoint.stored_trees(state)

        def place(leaf: jax.ShapeDtypeStruct, array: jax.Array) -> jax.Array:
            return jax.device_put(array if array.dtype == leaf.dtype else array.astype(leaf.dtype), leaf.sharding)

        def read(name: str, abstract: Params) -> Params:
            return jax.tree.map(place, abstract, {key: trees[name][key] for key in abstract})

        return cls(state.host, Extras(code), {name: shapes_of(tree) for name, tree in trees.items()}, read)

    def under(self, name: str, prefix: str) -> Shapes:
        """Return the shapes of a tree's arrays whose names start with `prefix`, without that prefix."""
        shapes = self.shapes.get(name, {})
        return {key.removeprefix(prefix): shape for key, shape in shapes.items() if key.startswith(prefix)}

    def filled(self, name: str, prefix: str, tree: PyTree) -> PyTree:
        """Return `tree` with each abstract array read from the stored array of that path under `prefix`."""
        leaves = {prefix + checkpoint.stored_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}
        wanted = {key: leaf for key, leaf in leaves.items() if isinstance(leaf, jax.ShapeDtypeStruct)}
        leaves |= self.read(name, wanted) if wanted else {}
        return jax.tree.map_with_path(lambda path, _: leaves[prefix + checkpoint.stored_name(path)], tree)


def shapes_of(tree: PyTree) -> Shapes:
    """Return the shape of each of a tree's arrays, by the name under which a checkpoint would store it."""
    return {checkpoint.stored_name(path): tuple(leaf.shape) for path, leaf in jax.tree.leaves_with_path(tree)}
