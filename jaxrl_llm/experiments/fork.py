"""Forking a run: a new run folder that goes on from one of the run's steps, under other settings.

The fork gets a checkpoint of that step in the form that its own job needs, and a copy of the logs so far. From then on
it is an ordinary run, which is resumed as any other is and needs nothing of its parent's.
"""

import contextlib
import functools
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from jaxrl_llm.config.launch import Prepared, launch, parse_and_connect, prepare, without_warnings, write_first_files
from jaxrl_llm.config.method_config import updates_per_step
from jaxrl_llm.config.names import forget_files
from jaxrl_llm.config.optimizer_config import OptimizerConfig
from jaxrl_llm.config.resume import RunStart
from jaxrl_llm.config.schema import Config
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.experiments.inheritance import Inheritance
from jaxrl_llm.experiments.retraining import check_samples_here, intact_step, snapshot_at
from jaxrl_llm.experiments.stored_run import Changes, Keys, Parent, StoredRun
from jaxrl_llm.models.network import Params
from jaxrl_llm.runs import folder
from jaxrl_llm.runs.checkpoint import SAMPLER, Checkpoints
from jaxrl_llm.runs.recovery import Extras, named_step
from jaxrl_llm.runs.run import Run
from jaxrl_llm.runs.state import State
from jaxrl_llm.runtime import hosts
from jaxrl_llm.storage import Location, bucket, local_copy, locate, publish
from jaxrl_llm.storage.compilation_cache import kept_programs
from jaxrl_llm.training.display import Display
from jaxrl_llm.training.loop import make_learner
from jaxrl_llm.training.reference import abstract_snapshot
from jaxrl_llm.training.run_models import RunModels

_COPIED = ("base", folder.TOWERS)  # The folders of weights that a run keeps once, outside its checkpoints.
_WRITTEN = ("checkpoints", *folder.LOGS, folder.EVALUATIONS, "tokenizer", *_COPIED, folder.CONFIG, ".lock")


class _FirstCheckpoint(NamedTuple):
    state: State
    extras: Extras
    sampler: Params | None  # The weights from which a lagged run's missing batch is to be sampled.


def fork_run(source: str | os.PathLike[str], new: str | os.PathLike[str], changes: Changes) -> Run:
    """Fork `source`, which is RUN or RUN@STEP, into the folder `new` and train it. If it is there, resume it."""
    if any(key == "output" for key, _ in changes):
        raise ConfigError(f"output is set, but a fork is written to the folder that it is given, {new}. Leave it out.")
    changes = [*changes, ("output", os.fspath(new))]
    name, wanted = _split_step(os.fspath(source))
    target = locate(new)
    if _holds_fork(target, locate(name), wanted):
        keys = StoredRun.open(new).keys(changes)
        return launch(parse_and_connect(keys), keys)
    parent = StoredRun.open(name)
    keys = parent.keys(changes)
    config = parse_and_connect(keys)
    _begin(parent, wanted, target, config, keys)
    forget_files()
    return launch(config, keys)


def _split_step(source: str) -> tuple[str, str | None]:
    """Return the run and the step that RUN@STEP names. A run's own name may have an @ in it."""
    name, at, step = source.rpartition("@")
    if not at or "/" in step or folder.saved_config(locate(source)) is not None:
        return source, None
    if not step.isdecimal() and step != "best":
        raise ConfigError(f"{source} names the step {step!r}. After the @, write a step's number or best.")
    return name, step


def _holds_fork(target: Location, parent: Location, wanted: str | None) -> bool:
    """Return whether the folder holds this fork already. Raise `ConfigError` if it holds any other training."""
    saved = folder.saved_config(target)
    if saved is None or not folder.is_used(target):
        return False
    run = StoredRun(target, saved)
    origin = run.parent
    is_other_step = origin and wanted and wanted.isdecimal() and int(wanted) != origin.step
    if origin is None or origin.run != str(parent) or is_other_step:
        held = f"a fork of {origin.run}@{origin.step}" if origin else "another run"
        raise ConfigError(f"{target} holds {held}. Choose another folder for the fork.")
    # A fork that was cut off before its first checkpoint has nothing of its own, and is begun again.
    return bool(folder.saved_steps(target)) or max(run.logged, default=0) > origin.step


@kept_programs()
def _begin(parent: StoredRun, wanted: str | None, target: Location, config: Config, keys: Keys) -> None:
    """Check the fork, work out its first state, and only then write its folder."""
    step = _chosen_step(parent, wanted)
    if not config.epochs:
        _check_length(config, parent, step)
    with without_warnings():
        prepared = prepare(config, keys, _outset(parent, config), parent.record.get("models", {}))
    _check_length(prepared.config, parent, step)
    check_samples_here(prepared.job)
    inheritance = Inheritance(parent, prepared)
    first = _first_checkpoint(inheritance, step, keys)

    prepared.description["record"]["parent"] = Parent(str(parent.path), step)._asdict()
    _write_folder(parent, target, prepared, first)
    heading = f"{target} is a fork of {parent.path} at step {step}."
    Display(config.log, config.steps).say("\n  ".join([heading, *inheritance.changes.values()]))
    for notice in inheritance.notices:
        hosts.warn("%s", notice)
    if _held_out_differs(parent, prepared):
        hosts.warn("The held-out rows have changed, so the scores up to step %d are on other rows.", step)


def _chosen_step(parent: StoredRun, wanted: str | None) -> int:
    """Return the step to fork from: the newest checkpoint's, the best one's, or any step that the run has taken."""
    if wanted == "best":
        return hosts.agreed(lambda: named_step(parent.path, wanted)) or 0
    if wanted is None:
        newest = intact_step(parent)
        if newest is None:
            raise ConfigError(f"{parent.path} has no usable checkpoint. Name a logged step, as in {parent.path}@10.")
        return newest
    step = int(wanted)
    reached = max([0, *parent.logged, *folder.saved_steps(parent.path)])
    if step == 0:
        raise ConfigError(f"Step 0 is the start. Use `jaxrl-llm train {parent.path / folder.CONFIG} output=NEW`.")
    if step > reached:
        raise ConfigError(f"{parent.path} has reached only step {reached}. Choose that step or an earlier one.")
    return step


def _check_length(config: Config, parent: StoredRun, step: int) -> None:
    if config.steps <= step:
        raise ConfigError(
            f"The fork begins at step {step} of {parent.path} and would end at step {config.steps}, so it would train "
            f"nothing. Raise {'epochs' if config.epochs else 'steps'}, which counts from the parent's start."
        )


def _outset(parent: StoredRun, config: Config) -> RunStart:
    """Return the parent's date and the span of its schedule. A changed schedule spans the fork's own steps."""
    old = RunStart.of(config, parent.settings)
    schedule = _schedule_keys(config.optimizer)
    is_new_schedule = schedule and schedule != _schedule_keys(parent.settings["optimizer"])
    horizon = 0 if is_new_schedule else old.horizon // parent.updates_per_step * updates_per_step(config)
    # Chat templates must see the parent's date, but trackers tell runs apart by the exact time of their start.
    started = old.started.replace(microsecond=RunStart.of(config).started.microsecond)
    return RunStart(horizon, started)


def _schedule_keys(optimizer: object) -> Keys:
    """Return the settings that give a learning rate its shape. A constant rate has none."""
    settings = dict(optimizer) if isinstance(optimizer, Mapping) else {}
    if isinstance(settings.get("learning_rate"), Mapping):
        return {"learning_rate": settings["learning_rate"]}
    defaults = {"schedule": OptimizerConfig.schedule, "warmup": OptimizerConfig.warmup}
    return {key: settings[key] for key, default in defaults.items() if settings.get(key, default) != default}


def _first_checkpoint(inheritance: Inheritance, step: int, keys: Keys) -> _FirstCheckpoint:
    job = inheritance.job
    snapshot = snapshot_at(inheritance.parent, step, keys)
    start = inheritance.start(snapshot)
    state = RunModels(job, None, make_learner(job), start).state
    sampler = None
    if start.unfinished and start.unfinished.kernels is not None:
        sampler = snapshot.read(SAMPLER, abstract_snapshot(job.task.model.decoder))
    return _FirstCheckpoint(state, Extras(snapshot.extras.code, start.unfinished, snapshot.extras.unwritten), sampler)


def _held_out_differs(parent: StoredRun, prepared: Prepared) -> bool:
    old = parent.record.get("held_out", {})
    new = prepared.description["record"]["held_out"]
    return any(old[name]["digest"] != new[name]["digest"] for name in old.keys() & new.keys())


def _write_folder(parent: StoredRun, target: Location, prepared: Prepared, first: _FirstCheckpoint) -> None:
    """Write the fork's folder. The checkpoint comes last, and so marks the folder as complete."""

    def write_files() -> None:
        held.enter_context(folder.claim(target))
        held.enter_context(_removed_on_failure(target))
        write_first_files(target, prepared.description, prepared.job)
        folder.copy_logs(parent.path, target, first.state.host.step)
        for name in _COPIED:
            if (parent.path / name / "config.json").exists():
                files = local_copy(parent.path / name, ["*"])
                publish(target / name, [functools.partial(shutil.copytree, files, dirs_exist_ok=True)], ["*"])

    with contextlib.ExitStack() as held:
        hosts.lead(write_files)
        with Checkpoints(target, 1, lambda: first.extras.unwritten, first.extras.code) as checkpoints:
            checkpoints.start_from(first.state)
            checkpoints.save(first.state, first.extras.unfinished, first.sampler)


@contextlib.contextmanager
def _removed_on_failure(target: Location) -> Iterator[None]:
    """If the block fails, remove what a fork writes, and the folder too if that leaves it empty."""
    try:
        yield
    except BaseException:
        with contextlib.suppress(Exception):  # The error to report is the one that stopped the fork.
            for path in (target / name for name in _WRITTEN):
                if not isinstance(path, Path):
                    bucket.remove_folder(path)
                    bucket.remove(path)
                elif path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink(missing_ok=True)
            if isinstance(target, Path):
                target.rmdir()
        raise
