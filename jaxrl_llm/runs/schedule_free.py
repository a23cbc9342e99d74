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
from jaxrl_llm.storage import Location


def schedule_free_state(state: Any) -> optax.contrib.ScheduleFreeState | None:
    """Return the schedule-free part of an optimizer's state, or None if it has none."""

    def is_schedule_free(node: Any) -> bool:
        return isinstance(node, optax.contrib.ScheduleFreeState)

    return next(filter(is_schedule_free, jax.tree.leaves(state, is_leaf=is_schedule_free)), None)


def averaged(params: Params, state: Any) -> Params:
    """Return the weights to evaluate and export, given the optimizer's state. Most optimizers' are `params` itself."""
    found = schedule_free_state(state)
    return params if found is None else _average(params, found.z, found.b1)


def read_averaged(run: Location, step: int, abstract: Params) -> Params:
    """Return a checkpoint's weights to evaluate and export, with the shapes, dtypes and shardings of `abstract`."""
    from orbax.checkpoint import v1 as ocp  # Orbax takes seconds to import

    from jaxrl_llm.runs.checkpoint import read_params

    home = commits.home(run, step)
    try:
        stored = ocp.checkpointables_metadata(home).metadata.get("optimizer", {})
    except Exception:  # Orbax raises many kinds
        read_params(run, step, abstract)  # which explains a checkpoint that cannot be read
        raise
    prefix = next((name.removesuffix("max_lr") for name in stored if name.endswith("max_lr")), None)
    if prefix is None or f"{prefix}b1" not in stored:
        return read_params(run, step, abstract)

    def stored_name(path: tuple[Any, ...]) -> str:
        return f"{prefix}z-{jax.tree_util.keystr(path, simple=True, separator='-')}"

    exact = jax.tree.map(lambda leaf: leaf.update(dtype="float32"), abstract)
    trained = {name: x for name, x in exact.items() if any(key.startswith(f"{prefix}z-{name}") for key in stored)}
    wanted = {stored_name(path): leaf for path, leaf in jax.tree.leaves_with_path(trained)}
    wanted[f"{prefix}b1"] = jax.ShapeDtypeStruct(
        (), "float32", sharding=jax.NamedSharding(jax.tree.leaves(abstract)[0].sharding.mesh, jax.P())
    )
    context = ocp.Context()
    context.pytree.loading.partial_load = True
    with context:
        found = ocp.load_checkpointables(home, {"optimizer": wanted})["optimizer"]
    iterate = jax.tree.map_with_path(lambda path, _: found[stored_name(path)], trained)
    average = _average(read_params(run, step, exact), iterate, found[f"{prefix}b1"])
    return jax.tree.map(lambda x, leaf: x.astype(leaf.dtype), average, abstract)


@jax.jit
def _average(params: Params, iterate: Params, momentum: jax.Array) -> Params:
    """`iterate` lacks the parameters that no optimizer moves, which stay as they are."""
    iterate, momentum = transfers.to_device((iterate, momentum))
    state: Any = types.SimpleNamespace(z=iterate, b1=momentum)
    average: Any = optax.contrib.schedule_free_eval_params(state, {name: params[name] for name in iterate})
    return params | average
