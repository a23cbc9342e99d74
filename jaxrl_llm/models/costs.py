"""Estimates of a model's FLOPs and memory, from which the microbatch size and the checkpointing policy are chosen.

The estimates use a device's total capacity and not its free memory, so that a resumed run splits its batches in the
same way. This file also lists the accelerators' peak speeds, against which utilisation is measured.
"""

import collections
import dataclasses
import math
import re
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh

from jaxrl_llm.models.architecture import Architecture
from jaxrl_llm.models.experts import TILES, experts_choice
from jaxrl_llm.models.network import Network
from jaxrl_llm.models.sharding import device_bytes, row_shards
from jaxrl_llm.models.tuning import tuning
from jaxrl_llm.models.vision import tower_costs
from jaxrl_llm.models.weight_table import Table

TRAINING_COPIES = 5  # Training holds the weights, two optimizer moments, the gradient and the optimizer's temporaries.
_CPU_MICROBATCH_BYTES = (2**30, 2**32)  # On a CPU, the default microbatch's activations take between these many bytes.
_CPU_ACTIVATION_BYTES = 2**33  # On a CPU, layers are recomputed if their activations would take more than this.
_USABLE_FRACTION = 0.8  # The rest of the free memory is left for what the compiler adds.
_LAYER_INPUT_COPIES = 6  # Per-layer inputs are kept with the steps that made them, and have gradients.
_LONGEST_ROW = 16_384
_SHORT_ROW = 2048  # With fewer tokens than this, gathering the weights takes longer than computing a layer twice.


class Peak(NamedTuple):
    """The manufacturer's peak figures for one JAX device. A figure is 0 if it is not known."""

    flops: float = 0  # dense bfloat16 FLOPs per second
    bandwidth: float = 0  # memory bandwidth in bytes per second
    device_kind: str = ""  # a regular expression for the devices that have these figures


PEAKS = {
    "v4": Peak(275e12, 1.23e12, r"TPU v4"),
    "v5e": Peak(197e12, 0.82e12, r"TPU v5( lite|e)"),
    "v5p": Peak(459e12, 2.46e12, r"TPU v5p?"),
    "v6e": Peak(920e12, 1.64e12, r"TPU v6( lite|e)"),
    "tpu7x": Peak(1155e12, 3.7e12, r"TPU ?7x"),
    "a100": Peak(312e12, 2.04e12, r"NVIDIA A100(?!.*MIG).*"),
    "h100": Peak(989e12, 3.35e12, r"NVIDIA H100 80GB HBM3"),  # The PCIe and NVL cards are slower.
    "h200": Peak(989e12, 4.8e12, r"NVIDIA H200"),
    "b200": Peak(2250e12, 7.7e12, r"NVIDIA B200"),
}


class Counts(Protocol):
    """The tokens, targets and visible query-key pairs in some packed rows, without padding. `Packed` has them."""

    @property
    def tokens(self) -> int: ...
    @property
    def targets(self) -> int: ...
    @property
    def pairs(self) -> int: ...


def peak(device_kind: str) -> Peak:
    """Return the peak figures of a kind of device, or zeros if the kind is not listed."""
    for figures in PEAKS.values():
        if re.fullmatch(figures.device_kind, device_kind):
            return figures
    return Peak()


def model_flops(network: Network, rows: Counts, *, logits: bool = True, backward: bool = False) -> float:
    """Return the matmul FLOPs of a forward pass over `rows`, and with `backward` those of the backward pass too.

    Recomputation is not counted. In the backward pass a trained weight costs two matmuls, and a frozen weight one.
    """
    dimensions = network.architecture
    model = 2 * rows.tokens * active_weights(network, network.table())
    if logits:
        model += 2 * rows.targets * dimensions.vocab * dimensions.width
    adapter = 2 * rows.tokens * active_weights(network, network.trained_table()) if network.lora else 0
    attention = sum(layer.mixer.flops(rows.tokens, rows.pairs) for layer in dimensions.layers)
    if not backward:
        return model + adapter + attention
    return (2 if network.lora else 3) * model + 3 * (adapter + attention)


def active_weights(network: Network, table: Table) -> float:
    """Return how many parameters of the table's layers multiply each token. Only a token's chosen experts count."""
    dimensions = network.architecture
    layers = table.get("layers")
    if not layers:  # An NNX module's table is flat, so its embedding and head are recognised by their shapes.
        layers = {name: weight for name, weight in table.items() if dimensions.vocab not in weight.shape}
    active_share = dimensions.active_experts / dimensions.experts if dimensions.experts else 1
    matrices = [weight for weight in jax.tree.leaves(layers) if weight.is_matrix]
    return sum(math.prod(weight.shape) * (active_share if "experts" in weight.axes else 1) for weight in matrices)


def capacity(mesh: Mesh) -> int | None:
    """Return one device's memory in bytes, rounded down so that devices of one kind agree, or None if it is unknown."""
    if isinstance(mesh, AbstractMesh):
        return None
    device = mesh.devices.flat[0]
    if device.platform == "cpu":
        return None
    if device.client.runtime_type == "compile_only_runtime":
        return device.device_memory_bytes_limit
    own_devices = mesh.local_devices or jax.local_devices()  # With `rollout.devices`, a mesh may be on other hosts.
    limit = (own_devices[0].memory_stats() or {}).get("bytes_limit")
    return limit and limit - limit % 2**24


def bytes_in_use(mesh: Mesh) -> int:
    """Return the bytes that are allocated now on this process's fullest device."""
    return max((device.memory_stats() or {}).get("bytes_in_use", 0) for device in mesh.local_devices)


def token_bytes(network: Network, remat: str) -> int:
    """Return one token's activation bytes on a device: what every layer saves, and what the running layer needs."""
    dimensions = network.architecture
    axes = network.mesh.shape
    saved = dimensions.depth * dimensions.width
    if remat == "light":
        parts = (part for layer in dimensions.layers for part in (layer.mixer, layer.feed_forward))
        saved = 2 * saved + sum(part.saved_numbers(axes) for part in parts)
    if isinstance(dimensions, Architecture):
        saved += _LAYER_INPUT_COPIES * dimensions.depth * dimensions.layer_input_size
    return saved * jnp.dtype(network.dtype).itemsize + working_bytes(network)


def working_bytes(network: Network) -> int:
    """Return the bytes per token that the largest layer needs on a device while its forward and backward passes run."""
    width = network.architecture.width
    axes = network.mesh.shape
    largest = max(
        kind.mixer.working_numbers(axes) + kind.feed_forward.working_numbers(axes, width)
        for kind in network.architecture.kinds
    )
    return (6 * width + largest) * jnp.dtype(network.dtype).itemsize


def scratch_bytes(network: Network) -> int:
    """Return the bytes that an update needs at any row length: the larger of the head's loop and a gathered layer.

    For each matrix over the vocabulary, the head's loop holds a chunk of logits with its softmax and gradient, the
    gathered matrix, one chunk's gradient of it, and the float32 sum of those gradients if the matrix is trained.
    """
    dimensions = network.architecture
    local_vocab = dimensions.vocab // network.mesh.shape["tensor"]
    itemsize = jnp.dtype(network.dtype).itemsize
    q_heads = sum(weight.shape == (dimensions.vocab, dimensions.width) for weight in network.head_table().values())
    trained_matrices = q_heads + (1 if network.lora is None else 0)
    per_matrix = 3 * 4 * tuning(network.mesh).head_chunk + 2 * itemsize * dimensions.width
    head_loop = local_vocab * ((1 + q_heads) * per_matrix + trained_matrices * 4 * dimensions.width)

    layer_copies = 7 if experts_choice(network)[0] == TILES else 3  # Each tile has a copy of its expert's weights.
    return max(head_loop, int(layer_copies * _largest_layer_bytes(network)))


def remat(network: Network, shape: tuple[int, ...]) -> str:
    """Return the checkpointing policy for `shape` [rows, tokens]: the user's, or else the lightest that fits."""
    if network.remat:
        return network.remat
    tokens = math.prod(shape) // min(shape[0], row_shards(network.mesh)) // network.mesh.shape["sequence"]
    return "light" if tokens * token_bytes(network, "light") <= _activation_budget(network) else "full"


def microbatch_tokens(network: Network) -> int:
    """Return the number of tokens per device whose activations fit in the memory that the weights leave."""
    budget = _activation_budget(network) if network.capacity else _cpu_microbatch_bytes(network)
    light = min(budget // token_bytes(network, "light"), _LONGEST_ROW)
    full = min(budget // token_bytes(network, "full"), _LONGEST_ROW)
    if network.remat == "full":
        return max(1, full)
    if network.remat or not network.capacity or light >= _SHORT_ROW:
        return max(1, light)
    return max(1, min(full, 4 * _SHORT_ROW))


def most_tokens(network: Network, optimizer_bytes: int) -> int | None:
    """Return an upper bound on an update's tokens per device, with no margin and all allowed recomputation."""
    if not network.capacity:
        return None
    resident = 2 * device_bytes(network.abstract_params()) + optimizer_bytes  # The weights have a gradient too.
    if network.lora:
        resident += device_bytes(network.abstract_base())
    return max(network.capacity - resident, 0) // token_bytes(network, network.remat or "full")


def with_remaining_capacity(network: Network, other: Network | None, gradients: int = 0, reserved: int = 0) -> Network:
    """Return `network` with its capacity reduced by whatever else shares its devices.

    Args:
        other: A second network that is trained on the same devices.
        gradients: The number of extra copies of `network`'s gradient.
        reserved: Any further bytes per device.
    """
    if not network.capacity or not (other or gradients or reserved):
        return network
    taken = reserved + gradients * device_bytes(network.abstract_params())
    if other:
        taken += TRAINING_COPIES * device_bytes(other.abstract_params())
    return dataclasses.replace(network, capacity=max(network.capacity - taken, 1))


def _cpu_microbatch_bytes(network: Network) -> int:
    """Return the bytes of activations beyond which a microbatch on a CPU is no faster.

    Each microbatch writes and adds up a whole gradient, so more trained weights call for a larger one.
    """
    least, most = _CPU_MICROBATCH_BYTES
    return min(max(device_bytes(network.abstract_params()) // 2, least), most)


def _largest_layer_bytes(network: Network) -> float:
    """Return the bytes per device of the largest layer's gathered weights."""
    gathered = network.abstract_gathered()
    if "layers" not in gathered:  # An NNX module's table does not say which layer a weight belongs to.
        return device_bytes(gathered) / network.architecture.depth
    stacks = collections.Counter[tuple[int, ...]]()
    for key, weight in network.table()["layers"].items():
        stacks[weight.layers] += device_bytes(gathered["layers"][key])
    return max(size / len(layers) for layers, size in stacks.items())


def _activation_budget(network: Network) -> int:
    """Return the bytes that a device has left for activations, after the training state and one frozen model."""
    if not network.capacity:
        return _CPU_ACTIVATION_BYTES
    frozen = network.abstract_base() if network.lora else network.abstract_frozen()
    resident = TRAINING_COPIES * device_bytes(network.abstract_params()) + device_bytes(frozen)
    resident += tower_costs.resident_bytes(network)
    return int(_USABLE_FRACTION * (network.capacity - resident - scratch_bytes(network)))
