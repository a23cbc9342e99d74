"""The record that describes one weight. A table of these says how a model is stored, sharded and exported.

Layers of one kind have the same weights, and each of those is stacked into one array. A stack's key in the table is the
weight's role in a layer, such as "q". If a model has several kinds of layer, the keys of every kind but the first
start with the number of that kind's first layer, as in "layer3_q".
"""

import dataclasses
import re
from typing import Any, Literal

Table = dict[str, Any]  # A pytree with the structure of the parameters, whose leaves are `Weight` records.
# How a checkpoint joins all of a layer's experts in one tensor. `fused_experts.py` describes both ways.
Fusion = Literal["concatenated", "interleaved"]
BUFFERS = ("choice_bias", "output_scale")  # The weights with these roles are stored, but never trained.


@dataclasses.dataclass(frozen=True)
class Weight:
    """One parameter: its name in a checkpoint, its shape and its logical axes.

    The layers, and the experts of a layer, are stacked into one array. Each {} in `stored_as` stands for an index on a
    stacked leading axis: first the layer, then the expert.
    """

    stored_as: str
    shape: tuple[int, ...]
    axes: str  # The logical axes, separated by spaces. `sharding.py` explains each.
    transposed: bool = False  # Whether the checkpoint stores the transpose.
    layers: tuple[int, ...] = ()  # The numbers of the layers that a stack covers.
    quantize: str | None = None  # The form in which the weight is held, if it is part of a quantised base.
    fusion: Fusion | None = None  # This is set for the experts of a family that stores no tensor for a single expert.

    def stored_name(self, *position: int) -> str:
        """Return the checkpoint's name for the tensor at a position on the stacked axes."""
        if not position:
            return self.stored_as
        return self.stored_as.format(self.layers[position[0]], *position[1:])

    @property
    def stacked(self) -> int:
        """Return the number of stacked leading axes."""
        return self.stored_as.count("{}")

    @property
    def is_matrix(self) -> bool:
        """Return whether each stored tensor is a matrix. Vectors stay in float32 at any precision."""
        return len(self.shape) - self.stacked > 1

    def last_axes(self, count: int) -> str:
        """Return the last `count` logical axes, such as those of one layer of a stacked weight."""
        return " ".join(self.axes.split()[len(self.shape) - count :])


def stack_key(name: str, first_layer: int) -> str:
    """Return the table's key for the stack that has the role `name` and starts at `first_layer`."""
    return f"layer{first_layer}_{name}" if first_layer else name


def role(key: str) -> str:
    """Return the name by which a layer knows the weight that has this key in the table.

    >>> role("layer3_q"), role("q")
    ('q', 'q')
    """
    return re.sub(r"^layer\d+_", "", key)
