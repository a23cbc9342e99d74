"""The arithmetic that a model needs, and the most that a device can do."""

import math
import re
from typing import NamedTuple, Protocol

import jax

from jaxrl_llm.models.network import Network
from jaxrl_llm.models.tables import Table


class Peak(NamedTuple):
    """The maker's figures for one JAX device. They are 0 where they are not known."""

    flops: float = 0  # Dense, in bfloat16.
    bandwidth: float = 0  # Of its memory, in bytes a second.
    device_kind: str = ""  # A pattern for the devices that have them.


PEAKS = {
    "v4": Peak(275e12, 1.23e12, r"TPU v4"),
    "v5e": Peak(197e12, 0.82e12, r"TPU v5( lite|e)"),
    "v5p": Peak(459e12, 2.46e12, r"TPU v5p?"),
    "v6e": Peak(920e12, 1.64e12, r"TPU v6( lite|e)"),
    "tpu7x": Peak(1155e12, 3.7e12, r"TPU ?7x"),
    "a100": Peak(312e12, 2.04e12, r"NVIDIA A100(?!.*MIG).*"),
    "h100": Peak(989e12, 3.35e12, r"NVIDIA H100 80GB HBM3"),  # the PCIe and NVL cards are slower
    "h200": Peak(989e12, 4.8e12, r"NVIDIA H200"),
    "b200": Peak(2250e12, 7.7e12, r"NVIDIA B200"),
}


class Counts(Protocol):
    """What some rows hold, without their padding."""

    @property
    def tokens(self) -> int: ...
    @property
    def targets(self) -> int: ...
    @property
    def pairs(self) -> int: ...


def peak(device_kind: str) -> Peak:
    return next((each for each in PEAKS.values() if re.fullmatch(each.device_kind, device_kind)), Peak())


def model_flops(network: Network, rows: Counts, *, logits: bool = True, backward: bool = False) -> float:
    """Of a pass's products, with no recomputation. A frozen weight costs the backward pass one product, and not two."""
    a = network.architecture
    own = 2 * rows.tokens * active_weights(network, network.table()) + 2 * rows.targets * a.vocab * a.width * logits
    adapter = 2 * rows.tokens * active_weights(network, network.trained_table()) if network.lora else 0
    pairs = sum(min(rows.pairs, rows.tokens * window) if window else rows.pairs for window in a.windows)
    attention = 4 * pairs * a.heads * a.head_size
    if not backward:
        return own + adapter + attention
    return (2 if network.lora else 3) * own + 3 * (adapter + attention)


def active_weights(network: Network, table: Table) -> float:
    """Those of the table's layers that multiply each token."""
    a = network.architecture
    layers = table.get("layers") or {name: weight for name, weight in table.items() if a.vocab not in weight.shape}
    matrices = (weight for weight in jax.tree.leaves(layers) if weight.is_matrix)
    return sum(math.prod(w.shape) * (a.active_experts / a.experts if "experts" in w.axes else 1) for w in matrices)
