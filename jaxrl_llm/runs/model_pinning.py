"""Exactly which models a run stands on, so that a resume opens the same ones or refuses.

A name can come to mean other weights: a hub's branch moves, a run gains steps, a folder is written again. While a job
is built, every model that is opened is noted here, whatever its role.
"""

import contextlib
import contextvars
import dataclasses
import fnmatch
import functools
import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxrl_llm.errors import ConfigError, summary
from jaxrl_llm.models.files import MODEL_FILES
from jaxrl_llm.models.model import Model
from jaxrl_llm.models.weights import fingerprint
from jaxrl_llm.runs import commits
from jaxrl_llm.runs.folder import SEAL, saved_steps
from jaxrl_llm.runs.recovery import named_step, step_to_load
from jaxrl_llm.runtime import hosts
from jaxrl_llm.storage import Location, locate
from jaxrl_llm.storage.checksums import checksums

Origin = dict[str, Any]  # `commit` on the hub; `step` of a run; digests of the small `files` and of the `weights`

_WEIGHT_FILES = ("model*.safetensors", "adapter_model.safetensors")
_SMALL_FILES = tuple(name for name in MODEL_FILES if "*" not in name)


@dataclasses.dataclass
class Origins:
    """The models that have been opened, by `label`.

    Attributes:
        recorded: What the run that is being resumed recorded, or None for a run with no checkpoint.
        policy: The settings object of the model that is trained. Its starting weights need no digest: a resume reads
            them only as a reference or as LoRA's base, whose fingerprints the checkpoint has.
    """

    recorded: dict[str, Origin] | None = None
    policy: object = None
    _readers: dict[str, Callable[[bool], Origin]] = dataclasses.field(default_factory=dict)
    _other_roles: set[str] = dataclasses.field(default_factory=set)  # the labels that are not only the policy's
    _steps: dict[str, Callable[[], int]] = dataclasses.field(default_factory=dict)
    _in_memory: dict[str, list[Model]] = dataclasses.field(default_factory=dict)  # by the class of their settings

    def revision(self, name: str, revision: str | None) -> str | None:
        """Return the hub revision to open: the recorded commit, if there is one."""
        commit: str | None = self._recorded(label(name, revision)).get("commit", revision)
        return commit

    def note_files(self, name: str, revision: str | None, small: Path, role: object) -> None:
        """Note a hub model or a folder. `small` is the local folder with its small files."""

        def read(with_weights: bool) -> Origin:
            if "://" not in name and not Path(name).expanduser().is_dir():
                return {"commit": small.name}
            weights = {"weights": digest_files(locate(name), _WEIGHT_FILES)} if with_weights else {}
            return {"files": digest_files(locate(name), _SMALL_FILES)} | weights

        self._note(label(name, revision), read, role)

    def note_run(self, name: str, checkpoint: int | str | None, role: object) -> Callable[[], int]:
        """Note a run folder, and return a function that gives the step to load. Every host must call that."""
        key, run = label(name, checkpoint), locate(name)
        pinned: int | None = self._recorded(key).get("step")
        if key not in self._steps:
            chosen = named_step(run, checkpoint) if pinned is None else pinned
            self._steps[key] = functools.cache(functools.partial(_step_to_load, run, chosen, pinned is not None))
        step = self._steps[key]

        def read(with_weights: bool) -> Origin:
            origin: Origin = {"files": digest_files(run / "tokenizer", _SMALL_FILES)}
            if with_weights:
                return origin | {"step": step(), "weights": digest_files(commits.home(run, step()), [SEAL])}
            if self.recorded is None:
                return origin | {"step": step()}
            return origin if pinned is None else origin | {"step": pinned}  # The weights may no longer be needed.

        self._note(key, read, role)
        return step

    def note_in_memory(self, model: Model, role: object) -> None:
        """Note a loaded model. The policy's fingerprint is in its settings already."""
        alike = self._in_memory.setdefault(type(role).__name__, [])
        if role is not self.policy and not any(model is other for other in alike):
            alike.append(model)
            key = f"<{type(role).__name__} {len(alike)} in memory>"
            self._note(key, lambda _: {"weights": f"{int(fingerprint(model.weights)):08x}"}, role)

    def record(self) -> dict[str, Origin]:
        """Return what identifies each model. Every host calls it."""
        return {key: read(key in self._other_roles) for key, read in self._readers.items()}

    def _recorded(self, key: str) -> Origin:
        return (self.recorded or {}).get(key, {})

    def _note(self, key: str, read: Callable[[bool], Origin], role: object) -> None:
        self._readers[key] = read
        if role is not self.policy:
            self._other_roles.add(key)


_ACTIVE = contextvars.ContextVar[Origins | None]("origins", default=None)


@contextlib.contextmanager
def noting(origins: Origins) -> Iterator[None]:
    """Have the models that this block opens noted in `origins`, and opened as it has them on record."""
    token = _ACTIVE.set(origins)
    try:
        yield
    finally:
        _ACTIVE.reset(token)


def active() -> Origins:
    """Return the `Origins` of the job that is being built, or else a blank one."""
    return _ACTIVE.get() or Origins()


def label(name: str, version: int | str | None) -> str:
    """Return a model's key in the record: its name, with any revision or checkpoint that was asked for."""
    return name if version is None else f"{name}@{version}"


def as_opened(saved: dict[str, Any], model: dict[str, Any]) -> dict[str, Any]:
    """Return the name, revision and checkpoint that a model of a run's config.yaml stood for when the run began."""
    version = model["revision"] if model["checkpoint"] is None else model["checkpoint"]
    origin = saved["record"].get("models", {}).get(label(model["name"], version), {})
    revision, checkpoint = origin.get("commit", model["revision"]), origin.get("step", model["checkpoint"])
    return {"name": model["name"], "revision": revision, "checkpoint": checkpoint}


def digest_files(folder: Location, patterns: Sequence[str]) -> str:
    """Return a digest of the folder's files that match a pattern. Every host calls it, and the first reads them."""

    def compute() -> str:
        names = os.listdir(folder) if isinstance(folder, Path) else list(checksums(folder))
        names = sorted({name for pattern in patterns for name in fnmatch.filter(names, pattern)})
        try:
            found = checksums(folder, names)
        except OSError as error:
            raise ConfigError(f"{folder} cannot be read ({summary(error)}). Check its permissions.") from None
        return hashlib.sha256(repr([(name, found.get(name)) for name in names]).encode()).hexdigest()[:16]

    return str(hosts.broadcast(hosts.lead(compute)))


def _step_to_load(run: Location, chosen: int | None, is_pinned: bool) -> int:
    if is_pinned and chosen not in hosts.agreed(lambda: saved_steps(run)):
        raise ConfigError(
            f"This run stands on step {chosen} of {run}, whose checkpoint has since been removed. Put it back, or "
            "choose another output folder."
        )
    return step_to_load(run, chosen)
