"""Checks of a checkpoint's arrays: that the weights have not diverged, and that they travelled unchanged."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_llm import hosts
from jaxrl_llm.errors import TrainingError
from jaxrl_llm.train.state import State

MOST_GROWTH = 1e4  # of the largest weight since the launch, or since it was 1 if it was less


def largest_weight(state: State) -> float:
    """Return the largest magnitude in all the trained weights, or infinity if one is not finite."""
    others = [state.auxiliary[name]["params"] for name in ("critic", "rater") if name in state.auxiliary]
    return max(float(_largest(params)) for params in (state.params, *others))


def check_not_diverged(state: State, largest_at_launch: float) -> None:
    largest = largest_weight(state)
    if math.isinf(largest) or largest > MOST_GROWTH * max(largest_at_launch, 1.0):
        found = "some are not finite" if math.isinf(largest) else f"one has grown to {largest:.2g}"
        raise TrainingError(
            f"The weights have diverged by step {state.host.step}: {found}. They were not saved, and any earlier "
            "checkpoints are intact. Start a new run from one, with a lower optimizer.learning_rate."
        )


@jax.jit
def _largest(params: Any) -> jax.Array:
    each = [jnp.where(jnp.isfinite(x), jnp.abs(x), jnp.inf).max(initial=0) for x in jax.tree.leaves(params)]
    return jnp.stack(each).max()


def array_sums(arrays: Any) -> dict[str, list[Any]]:
    """Return each array's dtype and the sum of its bits, which is the same on any mesh. Every host calls it."""
    leaves = {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf
        for path, leaf in jax.tree.leaves_with_path(arrays)
        if not jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    }
    by_host = hosts.gather(_sums_on_this_host(list(leaves.values())))
    return {
        name: [leaf.dtype.name, sum(parts) % 2**32]
        for (name, leaf), *parts in zip(leaves.items(), *by_host, strict=True)
    }


def _sums_on_this_host(arrays: list[jax.Array]) -> list[int]:
    """Sum each shard where it is, with one call for each device, since the arrays may be on several meshes."""
    totals = [0] * len(arrays)
    by_device: dict[Any, list[tuple[int, jax.Array]]] = {}
    for place, array in enumerate(arrays):
        for shard in (shard for shard in array.addressable_shards if shard.replica_id == 0):
            if array.sharding.memory_kind == shard.device.default_memory().kind:
                by_device.setdefault(shard.device, []).append((place, shard.data))
            else:  # It is offloaded, and the device may have no room for it.
                bits = np.asarray(shard.data).reshape(-1).view(_bits_of(array))
                totals[place] += int(bits.sum(dtype=np.uint32))
    groups = list(by_device.values())
    results = jax.device_get([_sums([data for _, data in group]) for group in groups])
    for group, sums in zip(groups, results, strict=True):
        for (place, _), total in zip(group, sums, strict=True):
            totals[place] += int(total)
    return totals


@jax.jit
def _sums(shards: list[jax.Array]) -> jax.Array:
    numbers = [shard.astype(jnp.uint8) if shard.dtype == bool else shard for shard in shards]
    return jnp.stack([jax.lax.bitcast_convert_type(x, _bits_of(x)).sum(dtype=jnp.uint32) for x in numbers])


def _bits_of(array: jax.Array) -> np.dtype[Any]:
    return np.dtype(f"u{min(array.dtype.itemsize, 4)}")
