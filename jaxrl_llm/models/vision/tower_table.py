"""The table of a vision tower's weights, and the part of a tower that a run trains.

A tower's table is a dict of `Weight` records, whose layers are stacked in a dict under "layers". Each key is the name
by which the tower's function knows the weight, such as "mlp.fc1.weight".
"""

import dataclasses
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, Self

import jax
import numpy as np

from jaxrl_llm.models.freezing import path_names
from jaxrl_llm.models.weight_table import Table, Weight

TOWER = "tower"  # The key under which a model's weights hold what is trained of its tower.
TowerWeights = dict[str, Any]  # A plain pytree of arrays, with the structure of a tower's table.
PEFT_PREFIX = "base_model.model.model."  # PEFT puts this before the name of a tower's module.

type _Entries = tuple[tuple[tuple[str, ...], Weight], ...]


def tensor(stored_as: str, *shape: int) -> Weight:
    """Return the record of one stored tensor. FSDP splits it along its first axis, unless it is a vector."""
    axes = ["embed" if len(shape) > 1 else "_", *"_" * (len(shape) - 1)]
    return Weight(stored_as, shape, " ".join(axes))


def module(name: str, *shape: int, bias: bool = True) -> Table:
    """Return the table of a module whose weight has this shape."""
    shapes = {"weight": shape, "bias": shape[:1]} if bias else {"weight": shape}
    return {f"{name}.{part}": tensor(f"{name}.{part}", *shapes[part]) for part in shapes}


def stored_under(prefix: str, table: Table) -> Table:
    """Return a table whose tensors' names start with `prefix`."""
    return jax.tree.map(lambda weight: dataclasses.replace(weight, stored_as=prefix + weight.stored_as), table)


def stacked_layers(prefix: str, depth: int, layer: Table) -> Table:
    """Return the table of `depth` equal layers, which are stored as "{prefix}0.", "{prefix}1." and so on."""
    numbers = tuple(range(depth))
    return {
        "layers": {
            key: Weight(f"{prefix}{{}}.{weight.stored_as}", (depth, *weight.shape), f"_ {weight.axes}", layers=numbers)
            for key, weight in layer.items()
        }
    }


def stacked_weights(table: Table, read: Callable[[str, tuple[int, ...]], np.ndarray]) -> TowerWeights:
    """Return a table's weights on the host. `read` returns the tensor that has a name, given its expected shape."""

    def stack(weight: Weight) -> np.ndarray:
        if not weight.stacked:
            return read(weight.stored_as, weight.shape)
        return np.stack([read(weight.stored_name(index), weight.shape[1:]) for index in range(weight.shape[0])])

    return jax.tree.map(stack, table)


@dataclasses.dataclass(frozen=True)
class TrainedTower:
    """What a model holds of its tower among its own weights: all of the tower, or a LoRA adapter for it.

    Attributes:
        entries: Each weight's path in the table, and its record. Unlike the table, this can be hashed.
        is_adapter: Whether the weights are an adapter's, so that the tower's stored weights are read as well.
    """

    entries: _Entries
    is_adapter: bool

    @classmethod
    def whole(cls, table: Table) -> Self:
        """Return the record of a tower whose weights are all trained."""
        return cls(_entries(table), is_adapter=False)

    @classmethod
    def adapter(cls, table: Table, rank: int, modules: Collection[str] | None = None) -> Self:
        """Return the record of an adapter for every linear layer, or for those that `modules` names."""
        entries = []
        for (*parents, key), weight in _entries(table):
            if not key.endswith(".weight") or len(weight.shape) - weight.stacked != 2:
                continue
            *depth, outputs, inputs = weight.shape
            if modules is not None and weight.stored_as.removesuffix(".weight") not in modules:
                continue
            for letter, shape, axes in (("A", (rank, inputs), "_ embed"), ("B", (outputs, rank), "embed _")):
                name = _factor_name(weight.stored_as, letter)
                factor = Weight(name, (*depth, *shape), "_ " * len(depth) + axes, layers=weight.layers)
                entries.append(((*parents, f"{key.removesuffix('.weight')}.lora_{letter.lower()}"), factor))
        return cls(tuple(entries), is_adapter=True)

    @property
    def table(self) -> Table:
        """The table of the trained weights."""
        table: Table = {}
        for (*parents, key), weight in self.entries:
            (table.setdefault("layers", {}) if parents else table)[key] = weight
        return table

    @property
    def modules(self) -> list[str]:
        """The names in transformers of an adapter's modules, with "{}" for a layer's number."""
        return adapted_modules(weight.stored_as for _, weight in self.entries)

    def exported(self, trained: Mapping[str, np.ndarray], scale: float, name: str, stored: Any) -> np.ndarray | None:
        """Return a tensor of the tower in float32 as training left it, or None if training did not touch it.

        Args:
            trained: The tensors of `table`, by name.
            scale: An adapter's factor on B A.
            name: The tensor's name in the tower's table.
            stored: The tensor as the checkpoint has it, unread.
        """
        if not self.is_adapter:
            return trained.get(name)
        if not name.endswith(".weight") or _factor_name(name, "A") not in trained:
            return None
        change = trained[_factor_name(name, "B")] @ trained[_factor_name(name, "A")]
        return stored[...].astype(np.float32) + np.float32(scale) * change


def adapted_modules(factor_names: Iterable[str]) -> list[str]:
    """Return the modules to which an adapter's tensors belong, with "{}" in place of a layer's number.

    >>> adapted_modules([f"{PEFT_PREFIX}visual.blocks.{number}.attn.qkv.lora_A.weight" for number in (0, 1)])
    ['visual.blocks.{}.attn.qkv']
    """
    modules = (name.removeprefix(PEFT_PREFIX).rpartition(".lora_")[0] for name in factor_names)
    return sorted({re.sub(r"\.(layers|blocks)\.\d+\.", r".\1.{}.", name) for name in modules})


def _entries(table: Table) -> _Entries:
    return tuple((path_names(keys), weight) for keys, weight in jax.tree.leaves_with_path(table))


def _factor_name(weight_name: str, letter: str) -> str:
    """Return PEFT's name for the factor A or B of a linear layer's weight."""
    return f"{PEFT_PREFIX}{weight_name.removesuffix('.weight')}.lora_{letter}.weight"
