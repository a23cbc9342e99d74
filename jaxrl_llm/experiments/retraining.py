"""Reaching any step of a stored run again, in memory: from the nearest earlier checkpoint, or from the run's start."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from jaxrl_llm.config.launch import Prepared, prepare, without_warnings
from jaxrl_llm.config.names import forget_files
from jaxrl_llm.config.resume import RunStart
from jaxrl_llm.config.schema import parse
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.experiments.inheritance import Inheritance
from jaxrl_llm.experiments.snapshots import Snapshot
from jaxrl_llm.experiments.stored_run import Keys, Parent, StoredRun
from jaxrl_llm.runs import commits, folder
from jaxrl_llm.runs.recovery import Extras, edited, read_host
from jaxrl_llm.runtime import hosts
from jaxrl_llm.storage import locate
from jaxrl_llm.training.display import Display
from jaxrl_llm.training.job import Job
from jaxrl_llm.training.loop import Loop, in_memory
from jaxrl_llm.training.run_models import RunModels, Start

COMPARED = ("loss", "grad_norm")  # The metrics by which a repeated step is known to be the logged one.
WHY_IT_MAY_DIFFER = (
    "A step is exact only with the same code, rewards that are deterministic, and the same machine, package versions "
    "and device layout."
)


class Retrained(NamedTuple):
    """A run that has been brought to a step in memory."""

    loop: Loop
    first_step: int  # The step of the state that it began from.
    first_mismatch: int | None  # The first repeated step whose loss or gradient norm is not the logged one.


@contextlib.contextmanager
def retrained(run: StoredRun, step: int, keys: Keys) -> Iterator[Retrained]:
    """Yield the run as it was after `step`. `keys` are the run's own. The run folder is only read."""
    prepared = _rebuilt(run, keys)
    with in_memory(prepared.job, _start(run, step, prepared, keys)) as loop:
        first_step = loop.host.step
        if first_step < step:
            Display(prepared.config.log, step).say(f"Training {run.path} again from step {first_step} to {step}.")
        mismatches = []
        while loop.host.step < step:
            metrics = loop.repeat_step().lines.metrics
            if not matches(run.logged.get(loop.host.step, metrics), metrics):
                mismatches.append(loop.host.step)
        yield Retrained(loop, first_step, min(mismatches, default=None))


def snapshot_at(run: StoredRun, step: int, supplier: Keys) -> Snapshot:
    """Return the run's state after `step`. `supplier` has the values that the run's config could not hold."""
    if intact_step(run, step) == step:
        return Snapshot.of_checkpoint(run.path, step)
    if run.parent and step < run.parent.step:
        raise ConfigError(
            f"{run.path} was forked from step {run.parent.step} of {run.parent.run}, so step {step} is that run's. "
            f"Name {run.parent.run}@{step}."
        )
    with retrained(run, step, run.keys_supplied_by(supplier)) as (loop, _, mismatch):
        if mismatch is not None:
            saved = ", ".join(map(str, folder.saved_steps(run.path))) or "none"
            raise ConfigError(
                f"{run.path} has no checkpoint of step {step}, and training it again did not give the logged step "
                f"{mismatch}. {WHY_IT_MAY_DIFFER} The steps that have a checkpoint are: {saved}."
            )
        loop.host.queue = [collected.to_json() for collected in loop.queue]
        return Snapshot.of_state(loop.models.state, run.record.get("code", {}))


def intact_step(run: StoredRun, last: float = math.inf) -> int | None:
    """Return the newest step up to `last` that has an undamaged checkpoint, or None. Every host calls it."""

    def newest() -> int | None:
        for step in reversed([step for step in folder.saved_steps(run.path) if step <= last]):
            damage = commits.damage(run.path, step)
            if not damage:
                return step
            hosts.warn("The checkpoint %s is damaged: %s.", commits.checkpoint_folder(run.path, step), damage)
        return None

    step: int | None = hosts.broadcast(hosts.lead(newest))
    return step


def open_parent(run: StoredRun, parent: Parent) -> StoredRun:
    """Return the run from which `run` was forked."""
    if folder.saved_config(locate(parent.run)) is None:
        saved = folder.saved_steps(run.path)
        raise ConfigError(
            f"{run.path} has no checkpoint that early, and its parent {parent.run} is gone. Put the parent back"
            + (f", or choose a step after {saved[0]}." if saved else ".")
        )
    return StoredRun.open(parent.run)


def matches(logged: Mapping[str, float | None], repeated: Mapping[str, float | None]) -> bool:
    """Return whether two lines of metrics have exactly the same loss and gradient norm."""
    return all(_as_logged(logged.get(name)) == _as_logged(repeated.get(name)) for name in COMPARED)


def check_samples_here(job: Job) -> None:
    """Raise `ConfigError` if some of the job's processes only sample, since those take no part in an experiment."""
    if job.rollouts.on_other_hosts:
        raise ConfigError(
            "rollout.devices gives whole processes to sampling, which only `jaxrl-llm train` can do. Add "
            "rollout.devices=null. A fork can have those devices back when it is resumed."
        )


def _as_logged(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def _rebuilt(run: StoredRun, keys: Keys) -> Prepared:
    """Return the run's own job. Raise `ConfigError` if its settings or its data are no longer the run's."""
    quiet = (keys.get("log") or {}).get("quiet", False)
    keys = keys | {"output": str(run.path), "callbacks": [], "log": {"quiet": quiet}}
    forget_files()
    config = parse(keys)
    with without_warnings():  # The run gave them when it began.
        prepared = prepare(config, keys, RunStart.of(config, run.settings), run.record.get("models", {}))
    check_samples_here(prepared.job)
    changes = list(run.differences(prepared, unrecorded=tuple(run.settings)).values())
    if not changes and not run.has_rows_of(prepared):
        changes = ["data.train: its rows, or their tokens, are not the same"]
    if changes:
        raise ConfigError(
            f"The steps of {run.path} can be repeated only as they were, but these differ:\n  "
            + "\n  ".join(changes)
            + "\nSet them back. To train with other settings, fork the run at a step that has a checkpoint."
        )
    if names := edited(run.record.get("code", {}), prepared.code):
        hosts.warn("The code of %s has been edited since %s ran.", " and ".join(names), run.path)
    return prepared


def _start(run: StoredRun, step: int, prepared: Prepared, keys: Keys) -> Start:
    """Return the run's newest state up to `step` that can be had without taking the run's own steps."""
    saved = intact_step(run, step)
    if saved is not None:
        host, extras = hosts.agreed(lambda: (read_host(run.path, saved), Extras.read(run.path, saved)))
        return Start(run.path, lambda models: models.saved_state(run.path, host), extras.unfinished)
    if run.parent is None:
        return Start(run.path, RunModels.new_state)
    parent = open_parent(run, run.parent)
    return Inheritance(parent, prepared).start(snapshot_at(parent, run.parent.step, keys))
