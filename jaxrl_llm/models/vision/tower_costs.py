"""Estimates of a vision tower's memory and arithmetic. Each is 0 for a network that is given no images."""

import math

import jax
import jax.numpy as jnp

from jaxrl_llm.models.network import Network
from jaxrl_llm.models.vision.tower_layers import PAIRS_AT_ONCE
from jaxrl_llm.models.vision.vision_model import VisionModel
from jaxrl_llm.models.weight_table import Table

_LAYER_COPIES = 24  # A layer at work holds about this many arrays of a piece's hidden states, counting float32 twice.
_SCORE_BYTES = 3 * 4 * 16  # A pair of patches has a float32 score, probability and gradient for each of about 16 heads.


def weight_bytes(network: Network) -> int:
    """Return the bytes of the tower's weights in the dtype of computation, all of which every device holds.

    The copy of a frozen tower stays on the devices. A tower that is trained whole is gathered only while it runs.
    """
    vision = _vision_model(network)
    return _parameters(vision.table()) * jnp.dtype(network.dtype).itemsize if vision else 0


def resident_bytes(network: Network) -> int:
    """Return the bytes per device of the tower's frozen weights."""
    return 0 if network.tower and not network.tower.is_adapter else weight_bytes(network)


def working_bytes(network: Network, tokens: int, backward: bool = False) -> int:
    """Return the bytes per device that the tower adds while it runs on an image of so many tokens."""
    vision = _vision_model(network)
    if vision is None:
        return 0
    size = vision.size(tokens)
    gathered = weight_bytes(network) - resident_bytes(network)
    copies = _LAYER_COPIES
    if backward:  # Each layer's input is kept, and gathered weights have a gradient of their own size.
        copies += _LAYER_COPIES + _depth(vision)
        gathered *= 2
    hidden = size.patches * size.width * jnp.dtype(network.dtype).itemsize
    return gathered + copies * hidden + min(size.patches**2, PAIRS_AT_ONCE) * _SCORE_BYTES


def forward_flops(network: Network, tokens: int) -> float:
    """Return the matmul FLOPs of encoding an image of so many tokens, as if no layer attended only within windows."""
    vision = _vision_model(network)
    if vision is None:
        return 0
    size = vision.size(tokens)
    attention = 4 * _depth(vision) * size.patches * size.width
    return size.pieces * size.patches * (2 * _parameters(vision.table()["layers"]) + attention)


def _vision_model(network: Network) -> VisionModel | None:
    return network.vision.model if network.vision and (network.expects_images or network.tower) else None


def _parameters(table: Table) -> int:
    return sum(math.prod(weight.shape) for weight in jax.tree.leaves(table))


def _depth(vision: VisionModel) -> int:
    return len(next(iter(vision.table()["layers"].values())).layers)
