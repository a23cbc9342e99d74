"""How much a microbatch may hold."""

import math

import jax

from jaxrl_llm.models.decoder import Decoder
from jaxrl_llm.models.weights import abstract_params

_HOST_BUDGET = 2**30  # for activations on a CPU, where a larger microbatch is no faster
_COPIES = 6  # of the weights: their own, two moments, a reference, the gradient and its running sum
_LONGEST_ROW = 16_384


def microbatch_tokens(decoder: Decoder) -> int:
    """Tokens per device whose activations take half of the memory that the weights leave.

    It reads the device's capacity and not what is free, so that a resumed run splits its batches alike.
    """
    capacity = (decoder.mesh.local_devices[0].memory_stats() or {}).get("bytes_limit")
    params = jax.tree.leaves(abstract_params(decoder.architecture, decoder.mesh))
    resident = _COPIES * sum(4 * math.prod(leaf.sharding.shard_shape(leaf.shape)) for leaf in params)
    budget = (capacity - resident) // 2 if capacity else _HOST_BUDGET
    return max(1, min(budget // decoder.activation_bytes(), _LONGEST_ROW))
