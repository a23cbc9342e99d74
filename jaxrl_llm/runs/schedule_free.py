"""The averaged point of a schedule-free optimizer (Defazio et al. 2024, arXiv:2405.15682).

Such an optimizer takes gradients at one point, which a run trains and samples with. Its result is another point, the
average of its iterates, which is what a run evaluates and exports.
"""

import types
from typing import Any

import jax
import optax.contrib

from jaxrl_llm.models import transfers
from jaxrl_llm.models.network import Params
from jaxrl_llm.runs import commits
from jaxrl_llm.runs.state import PyTree
from jaxrl_llm.storage import Location


def schedule_free_state(state: PyTree) -> optax.contrib.ScheduleFreeState | None:
    """Return the schedule-free part of an optimizer's state, or None if it has none."""

    def is_schedule_free(node: object) -> bool:
        return isinstance(node, optax.contrib.ScheduleFreeState)

    return next(filter(is_schedule_free, jax.tree.leaves(state, is_leaf=is_schedule_free)), None)


def averaged(params: Params, state: PyTree) -> Params:
    """Return the weights to evaluate and export, given the optimizer's state. With most optimizers that is `params`."""
    schedule_free = schedule_free_state(state)
    return params if schedule_free is None else _average(params, schedule_free.z, schedule_free.b1)


def read_averaged(run: Location, step: int, abstract: Params) -> Params:
    """Return a checkpoint's weights to evaluate and export, with the shapes, dtypes and shardings of `abstract`."""
    from orbax.checkpoint import v1 as ocp  # Orbax takes seconds to import.

    from jaxrl_llm.runs.array_writer import orbax_context
    from jaxrl_llm.runs.checkpoint import read_params

    path = commits.checkpoint_folder(run, step)
    try:
        stored = ocp.checkpointables_metadata(path).metadata.get("optimizer", {})
    except Exception:  # Orbax raises many kinds of error.
        read_params(run, step, abstract)  # This raises an error that explains why the checkpoint cannot be read.
        raise
    # A schedule-free state is recognized by its fields `max_lr` and `b1`. Its field `z` holds the iterate.
    prefix = next((name.removesuffix("max_lr") for name in stored if name.endswith("max_lr")), None)
    if prefix is None or f"{prefix}b1" not in stored:
        return read_params(run, step, abstract)

    def stored_name(keys: tuple[object, ...]) -> str:
        return f"{prefix}z-{jax.tree_util.keystr(keys, simple=True, separator='-')}"

    in_float32 = jax.tree.map(lambda leaf: leaf.update(dtype="float32"), abstract)
    trained = {
        name: array for name, array in in_float32.items() if any(key.startswith(f"{prefix}z-{name}") for key in stored)
    }
    wanted = {stored_name(keys): leaf for keys, leaf in jax.tree.leaves_with_path(trained)}
    wanted[f"{prefix}b1"] = jax.ShapeDtypeStruct(
        (), "float32", sharding=jax.NamedSharding(jax.tree.leaves(abstract)[0].sharding.mesh, jax.P())
    )
    context = orbax_context()
    context.pytree.loading.partial_load = True
    with context:
        loaded = ocp.load_checkpointables(path, {"optimizer": wanted})["optimizer"]
    iterate = jax.tree.map_with_path(lambda keys, _: loaded[stored_name(keys)], trained)
    average = _average(read_params(run, step, in_float32), iterate, loaded[f"{prefix}b1"])
    return jax.tree.map(lambda array, leaf: array.astype(leaf.dtype), average, abstract)


@jax.jit
def _average(params: Params, iterate: Params, momentum: jax.Array) -> Params:
    """Return the averaged weights, given the scalar `momentum`. Parameters that `iterate` lacks are not trained."""
    iterate, momentum = transfers.to_device((iterate, momentum))
    state: Any = types.SimpleNamespace(z=iterate, b1=momentum)
    average: Any = optax.contrib.schedule_free_eval_params(state, {name: params[name] for name in iterate})
    return params | average
