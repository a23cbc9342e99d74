"""Calling Orbax from the processes that hold the arrays, which with `rollout.devices` may not be all of them."""

from collections.abc import Callable

import jax
import numpy as np
import orbax.checkpoint as classic
from orbax.checkpoint import v1 as ocp

from jaxrl_llm.runs.state import PyTree
from jaxrl_llm.runtime import hosts
from jaxrl_llm.storage import Location


def orbax_context() -> ocp.Context:
    """Return the settings with which Orbax reads and writes, on the processes that take part in collectives."""
    context = ocp.Context()
    context.asynchronous.create_directories_asynchronously = False  # Otherwise a failure there is a long wait.
    members = hosts.members()
    if len(members) < jax.process_count():
        context.multiprocessing.active_processes = set(members)
        context.multiprocessing.primary_host = members[0]
        context.multiprocessing.barrier_sync_key_prefix = f"from_process_{members[0]}"
    return context


def start_writing(path: Location, trees: dict[str, PyTree]) -> Callable[[], object]:
    """Start to write named trees of arrays in the background, and return a function that waits for the end."""
    if len(hosts.members()) < jax.process_count():
        return _start_writing_in_a_group(path, trees)
    with orbax_context():
        return ocp.save_checkpointables_async(path, trees).result


def _start_writing_in_a_group(path: Location, trees: dict[str, PyTree]) -> Callable[[], object]:
    """Write through Orbax's older interface, since a save in v1 waits for every process, even an inactive one."""
    if hosts.is_alone():  # Among several processes, Orbax refuses a device array that one of them holds whole.
        trees = jax.tree.map(np.array, trees)
    group = orbax_context().multiprocessing.v0()
    handlers = classic.DefaultCheckpointHandlerRegistry()
    for name in trees:
        handlers.add(name, classic.args.PyTreeSave, classic.PyTreeCheckpointHandler(multiprocessing_options=group))
    options = classic.CompositeOptions(multiprocessing_options=group)
    checkpointer = classic.AsyncCheckpointer(
        classic.CompositeCheckpointHandler(handler_registry=handlers, composite_options=options),
        multiprocessing_options=group,
        async_options=classic.AsyncOptions(create_directories_asynchronously=False),
    )
    checkpointer.save(path, classic.args.Composite(**{name: classic.args.PyTreeSave(trees[name]) for name in trees}))
    return checkpointer.close
