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
    by_host = hosts.gather([_sum_on_this_host(leaf) for leaf in leaves.values()])
    return {
        name: [leaf.dtype.name, sum(parts) % 2**64]
        for (name, leaf), *parts in zip(leaves.items(), *by_host, strict=True)
    }


def _sum_on_this_host(array: jax.Array) -> int:
    shards = (np.asarray(shard.data) for shard in array.addressable_shards if shard.replica_id == 0)
    return sum(int(shard.view(f"u{shard.itemsize}").sum(dtype=np.uint64)) for shard in shards)
