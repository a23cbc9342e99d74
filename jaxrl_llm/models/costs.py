"""The arithmetic that a model needs, and the most that a device can do.

What the update needs of a device's memory, by arithmetic, and so how much a microbatch may hold.

It reads the device's capacity and not what is free, so that a resumed run splits its batches alike.
"""

import dataclasses
import math
import re
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh

from jaxrl_llm.models.architecture import Table
from jaxrl_llm.models.experts import TILES, experts_choice
from jaxrl_llm.models.network import Network
from jaxrl_llm.models.sharding import device_bytes, row_shards
from jaxrl_llm.models.tuning import tuning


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


_HOST_MICROBATCH = 2**30  # bytes of activations on a CPU, where a larger microbatch is no faster
_HOST_LIMIT = 2**33  # and above which layers are computed again
COPIES = 5  # of what is trained: itself, two moments, the gradient, and the optimizer's temporaries
_MARGIN = 0.8  # for what the compiler adds
_LONGEST_ROW = 16_384
_SHORT_ROW = 2048  # below this, gathering the weights takes longer than computing a layer twice


def capacity(mesh: Mesh) -> int | None:
    """A device's memory, rounded down so that devices of one kind agree."""
    if isinstance(mesh, AbstractMesh) or (first := mesh.devices.flat[0]).platform == "cpu":
        return None
    if first.client.runtime_type == "compile_only_runtime":
        return first.device_memory_bytes_limit
    limit = (mesh.local_devices[0].memory_stats() or {}).get("bytes_limit")
    return limit and limit - limit % 2**24


def bytes_in_use(mesh: Mesh) -> int:
    """Return what this process's fullest device holds now."""
    return max((device.memory_stats() or {}).get("bytes_in_use", 0) for device in mesh.local_devices)


def token_bytes(network: Network, remat: str) -> int:
    """What one token adds on a device: what the backward pass keeps of every layer, and one layer at work."""
    a, (attention, mlp) = network.architecture, _widths(network)
    kept = 2 * a.width + attention + (0 if a.experts else mlp) if remat == "light" else a.width
    return a.layers * kept * jnp.dtype(network.dtype).itemsize + working_bytes(network)


def working_bytes(network: Network) -> int:
    """What one layer's passes need for a token."""
    a, mesh, (attention, mlp) = network.architecture, network.mesh.shape, _widths(network)
    routed = 2 * mesh["expert"] * a.width + a.active_experts * (2 * a.width + mlp) if a.experts else mlp
    floats = 3 * (2 * a.width + attention + routed) + 4 * mesh["sequence"] * a.kv_heads * a.head_size
    return floats * jnp.dtype(network.dtype).itemsize


def _widths(network: Network) -> tuple[int, int]:
    """A device's share of what attention and the MLP hold for a token."""
    a, tensor = network.architecture, network.mesh.shape["tensor"]
    return 2 * (a.heads + a.kv_heads) * a.head_size // tensor, 2 * a.mlp // tensor


def scratch_bytes(network: Network) -> int:
    """Return what the update needs whatever the row's length: the larger of the head's loop and a gathered layer.

    For each matrix over the vocabulary, the head's loop holds a chunk of logits with its softmax and gradient, the
    gathered matrix, one chunk's gradient of it, and the float32 sum of those gradients if the matrix is trained.
    """
    a, gathered = network.architecture, network.abstract_gathered()
    vocab = a.vocab // network.mesh.shape["tensor"]
    size = jnp.dtype(network.dtype).itemsize
    q_heads = sum(weight.shape == (a.vocab, a.width) for weight in network.head_table().values())
    trained = q_heads + (network.lora is None)
    per_matrix = 3 * 4 * tuning(network.mesh).head_chunk + 2 * size * a.width
    head = vocab * ((1 + q_heads) * per_matrix + trained * 4 * a.width)
    copies = 7 if experts_choice(network)[0] == TILES else 3  # tiles repeat their experts
    return max(head, copies * device_bytes(gathered.get("layers", gathered)) // a.layers)


def remat(network: Network, shape: tuple[int, ...]) -> str:
    """For rows of this shape: the user's choice, or else the least recomputation that fits."""
    tokens = math.prod(shape) // min(shape[0], row_shards(network.mesh)) // network.mesh.shape["sequence"]
    return network.remat or ("light" if tokens * token_bytes(network, "light") <= _budget(network) else "full")


def microbatch_tokens(network: Network) -> int:
    """Tokens per device whose activations fit in the memory that the weights leave."""
    budget = _budget(network) if network.capacity else _HOST_MICROBATCH
    light, full = (min(budget // token_bytes(network, kind), _LONGEST_ROW) for kind in ("light", "full"))
    if network.remat or not network.capacity or light >= _SHORT_ROW:
        return max(1, full if network.remat == "full" else light)
    return max(1, min(full, 4 * _SHORT_ROW))


def most_tokens(network: Network, optimizer_bytes: int) -> int | None:
    """Return the tokens per device that no update could exceed: it leaves no margin, and recomputes all that it may."""
    if not network.capacity:
        return None
    held = 2 * device_bytes(network.abstract_params()) + optimizer_bytes  # The weights and their gradient.
    held += device_bytes(network.abstract_base()) if network.lora else 0
    return max(network.capacity - held, 0) // token_bytes(network, network.remat or "full")


def beside_trained(network: Network, other: Network | None, gradients: int = 0, reserved: int = 0) -> Network:
    """`network`, with the memory left by training `other` too, more copies of its gradient, and `reserved` bytes."""
    if not network.capacity or not (other or gradients or reserved):
        return network
    taken = reserved + gradients * device_bytes(network.abstract_params())
    taken += COPIES * device_bytes(other.abstract_params()) if other else 0
    return dataclasses.replace(network, capacity=max(network.capacity - taken, 1))


def _budget(network: Network) -> int:
    if not network.capacity:
        return _HOST_LIMIT
    frozen = network.abstract_base() if network.lora else network.abstract_frozen()
    resident = COPIES * device_bytes(network.abstract_params()) + device_bytes(frozen)
    return int(_MARGIN * (network.capacity - resident - scratch_bytes(network)))
