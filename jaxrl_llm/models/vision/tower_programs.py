"""The compiled forward and backward passes of a vision tower, in which each device takes one piece of an image.

A piece is a tile, or a whole image with padding. Every device computes with all of the tower's weights.

Axes: D devices, M tokens of a piece, N tokens of an image, K levels of an image token's embeddings.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxrl_llm.models.freezing import frozen_masks, path_names, without_gradient
from jaxrl_llm.models.sharding import per_device, sharding
from jaxrl_llm.models.vision.tower_table import TowerWeights, TrainedTower
from jaxrl_llm.models.vision.vision_model import Piece, TowerFunction
from jaxrl_llm.models.weight_table import Weight
from jaxrl_llm.runtime import hosts


class _Call(NamedTuple):
    """The pieces that one call of a program takes, which all have the same shapes."""

    numbers: list[int]  # The pieces' indices in the list that they were taken from.
    tower: TowerFunction
    settings: Hashable
    inputs: Any  # A pytree of arrays [D, ...], on the devices. Devices that are left over repeat the first piece.


@dataclasses.dataclass(frozen=True)
class TowerPasses:
    """All that a tower's compiled programs depend on, apart from a piece's function, settings and shapes.

    Attributes:
        mesh: The devices among which the pieces are shared out.
        dtype: The dtype of computation.
        trained: What is trained of the tower, or None if it is frozen.
        scale: An adapter's factor on B A.
        freeze: The patterns of the weights that get no gradient.
    """

    mesh: Mesh
    dtype: str
    trained: TrainedTower | None = None
    scale: float = 1.0
    freeze: tuple[str, ...] = ()

    def forward(self, stored: TowerWeights, own: TowerWeights, pieces: Sequence[Piece]) -> list[np.ndarray]:
        """Return each piece's embeddings [N, K, width], given the frozen weights `stored` and the trained `own`."""
        embeddings: dict[int, np.ndarray] = {}
        for numbers, tower, settings, inputs in self._calls(pieces):
            outputs = hosts.fetch(_forward_program(self, tower, settings)(stored, own, inputs))
            embeddings |= {number: outputs[device, pieces[number].rows] for device, number in enumerate(numbers)}
        return [embeddings[number] for number in range(len(pieces))]

    def backward(
        self,
        stored: TowerWeights,
        own: TowerWeights,
        pieces: Sequence[Piece],
        slopes: Sequence[np.ndarray],
        onto: TowerWeights,
    ) -> TowerWeights:
        """Return `onto` plus the gradient of `own`, given the loss's gradient [N, K, width] at each piece's output.

        `onto` is donated.
        """
        for numbers, tower, settings, inputs in self._calls(pieces):
            shape = jax.eval_shape(_forward_program(self, tower, settings), stored, own, inputs).shape
            d_outputs = np.zeros(shape, np.float32)
            for device, number in enumerate(numbers):
                d_outputs[device, pieces[number].rows] = slopes[number]
            program = _backward_program(self, tower, settings)
            # Waiting keeps queued calls from each claiming their activations' memory.
            onto = jax.block_until_ready(program(stored, own, inputs, self._by_device(d_outputs), onto))
        return onto

    def embed(
        self, tower: TowerFunction, settings: Hashable, stored: TowerWeights, own: TowerWeights, inputs: Any
    ) -> Array:
        """Return the embeddings [D, M, K, width] of one piece on each device."""

        def on_device(weights: TowerWeights, inputs: Any) -> Array:
            return tower(settings, weights, jax.tree.map(lambda array: array[0], inputs))[None]

        trained = self._for_computing(own)
        weights = stored | trained | {"layers": stored.get("layers", {}) | trained.get("layers", {})}
        split = PartitionSpec(self.mesh.axis_names)
        return per_device(on_device, self.mesh, (PartitionSpec(), split), split)(weights, inputs)

    def _for_computing(self, own: TowerWeights) -> TowerWeights:
        """Return the trained weights in the dtype of computation, with an adapter's scale folded into each B."""
        if self.trained is None:
            return {}
        table = self.trained.table
        masks = frozen_masks(table, self.freeze)

        def convert(keys: jax.tree_util.KeyPath, weight: Weight, array: Array) -> Array:
            path = path_names(keys)
            if path in masks:
                array = without_gradient(array, jnp.asarray(masks[path]))
            if path[-1].endswith(".lora_b"):
                array = array * self.scale
            return array.astype(self.dtype if weight.is_matrix else "float32")

        return jax.tree.map_with_path(convert, table, own)

    def _calls(self, pieces: Sequence[Piece]) -> Iterator[_Call]:
        """Yield the calls that cover the pieces. Every host must make them in the same order."""
        alike = collections.defaultdict(list)
        for number, piece in enumerate(pieces):
            shapes = tuple(array.shape for array in jax.tree.leaves(piece.inputs))
            alike[piece.tower, piece.settings, shapes].append(number)
        devices = self.mesh.size
        for (tower, settings, _), numbers in alike.items():
            for start in range(0, len(numbers), devices):
                taken = numbers[start : start + devices]
                padded = taken + taken[:1] * (devices - len(taken))
                inputs = jax.tree.map(lambda *arrays: np.stack(arrays), *(pieces[number].inputs for number in padded))
                yield _Call(taken, tower, settings, jax.tree.map(self._by_device, inputs))

    def _by_device(self, array: np.ndarray) -> Array:
        """Return an array [D, ...] with one row on each device."""
        split = NamedSharding(self.mesh, PartitionSpec(self.mesh.axis_names))
        return jax.make_array_from_callback(array.shape, split, array.__getitem__)


@functools.lru_cache(maxsize=64)
def _forward_program(passes: TowerPasses, tower: TowerFunction, settings: Hashable) -> jax.stages.Wrapped:
    """Return `TowerPasses.embed` as a jitted function. It is cached, so that equal towers compile once."""

    def vision_tower(stored: TowerWeights, own: TowerWeights, inputs: Any) -> Array:
        return passes.embed(tower, settings, stored, own, inputs)

    return jax.jit(vision_tower)


@functools.lru_cache(maxsize=64)
def _backward_program(passes: TowerPasses, tower: TowerFunction, settings: Hashable) -> Callable[..., TowerWeights]:
    """Return a jitted function that runs the tower again, and adds its gradient to its last argument."""

    def vision_tower_gradient(
        stored: TowerWeights, own: TowerWeights, inputs: Any, d_outputs: Array, onto: TowerWeights
    ) -> TowerWeights:
        outputs, vjp = jax.vjp(lambda weights: passes.embed(tower, settings, stored, weights, inputs), own)
        (gradient,) = vjp(d_outputs.astype(outputs.dtype))
        return jax.tree.map(jnp.add, onto, gradient)

    assert passes.trained is not None
    shardings = jax.tree.map(lambda weight: sharding(passes.mesh, weight.axes, weight.shape), passes.trained.table)
    return jax.jit(vision_tower_gradient, donate_argnames="onto", out_shardings=shardings)
