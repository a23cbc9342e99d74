"""Records exactly which models a run depends on, so that a resume opens the same models or refuses to start.

A name can come to mean other weights: a hub branch moves, a run gains steps, or a folder is written again. While a job
is built, every model that is opened is noted here, whatever its role. The result is stored in the run's config.yaml.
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
from typing import TypedDict

from jaxrl_llm.errors import ConfigError, summary
from jaxrl_llm.models.files import MODEL_FILES
from jaxrl_llm.models.model import Model
from jaxrl_llm.models.weights import fingerprint
from jaxrl_llm.runs import commits
from jaxrl_llm.runs.folder import CHECKSUMS_FILE, JsonObject, saved_steps
from jaxrl_llm.runs.recovery import named_step, step_to_load
from jaxrl_llm.runtime import hosts
from jaxrl_llm.storage import Location, locate
from jaxrl_llm.storage.checksums import checksums

_WEIGHT_FILES = ("model*.safetensors", "adapter_model.safetensors")
_SMALL_FILES = tuple(name for name in MODEL_FILES if "*" not in name)


class ModelPin(TypedDict, total=False):
    """What identifies one model in config.yaml. Which keys it has depends on where the model comes from."""

    commit: str  # The commit of a hub model.
    step: int  # The step of a run's checkpoint.
    files: str  # A digest of the small files, such as the config and the tokenizer.
    weights: str  # A digest of the weights.


@dataclasses.dataclass
class ModelPins:
    """The models that have been opened, each under its `label`.

    A model's `role` is the settings object with which it was opened.

    Attributes:
        recorded: What the run that is being resumed recorded, or None for a run with no checkpoint.
        policy: The role of the model that is trained. Its starting weights need no digest, because a resume reads them
            only as a reference or as LoRA's base, and the checkpoint has the fingerprints of both.
    """

    recorded: dict[str, ModelPin] | None = None
    policy: object = None
    # For each label, a function that returns the model's record. Its argument says whether to digest the weights.
    _readers: dict[str, Callable[[bool], ModelPin]] = dataclasses.field(default_factory=dict)
    _other_roles: set[str] = dataclasses.field(default_factory=set)  # The labels with a role besides the policy's.
    _steps: dict[str, Callable[[], int]] = dataclasses.field(default_factory=dict)
    _in_memory: dict[str, list[Model]] = dataclasses.field(default_factory=dict)  # By the class name of the role.

    def revision(self, name: str, revision: str | None) -> str | None:
        """Return the hub revision to open: the recorded commit, if there is one."""
        return self._recorded(label(name, revision)).get("commit", revision)

    def note_files(self, name: str, revision: str | None, small: Path, role: object) -> None:
        """Note a hub model or a folder. `small` is the local folder with its small files."""

        def read(with_weights: bool) -> ModelPin:
            if "://" not in name and not Path(name).expanduser().is_dir():
                return {"commit": small.name}
            weights: ModelPin = {"weights": digest_files(locate(name), _WEIGHT_FILES)} if with_weights else {}
            return {"files": digest_files(locate(name), _SMALL_FILES), **weights}

        self._note(label(name, revision), read, role)

    def note_run(self, name: str, checkpoint: int | str | None, role: object) -> Callable[[], int]:
        """Note a run folder, and return a function that gives the step to load. Every host must call that function."""
        key = label(name, checkpoint)
        run = locate(name)
        pinned = self._recorded(key).get("step")
        if key not in self._steps:
            chosen = named_step(run, checkpoint) if pinned is None else pinned
            self._steps[key] = functools.cache(functools.partial(_step_to_load, run, chosen, pinned is not None))
        step = self._steps[key]

        def read(with_weights: bool) -> ModelPin:
            origin: ModelPin = {"files": digest_files(run / "tokenizer", _SMALL_FILES)}
            if with_weights:
                return origin | {
                    "step": step(),
                    "weights": digest_files(commits.checkpoint_folder(run, step()), [CHECKSUMS_FILE]),
                }
            if self.recorded is None:
                return origin | {"step": step()}
            return origin if pinned is None else origin | {"step": pinned}  # The weights may no longer be needed.

        self._note(key, read, role)
        return step

    def note_in_memory(self, model: Model, role: object) -> None:
        """Note a model that is already loaded. The policy is skipped, because its settings hold its fingerprint."""
        models = self._in_memory.setdefault(type(role).__name__, [])
        if role is not self.policy and not any(model is other for other in models):
            models.append(model)
            # config.yaml stores this key, so the classes of the roles must keep their names.
            key = f"<{type(role).__name__} {len(models)} in memory>"
            self._note(key, lambda _: {"weights": f"{int(fingerprint(model.weights)):08x}"}, role)

    def record(self) -> dict[str, ModelPin]:
        """Return what identifies each model. Every host calls it."""
        return {key: read(key in self._other_roles) for key, read in self._readers.items()}

    def _recorded(self, key: str) -> ModelPin:
        return (self.recorded or {}).get(key, {})

    def _note(self, key: str, read: Callable[[bool], ModelPin], role: object) -> None:
        self._readers[key] = read
        if role is not self.policy:
            self._other_roles.add(key)


_ACTIVE = contextvars.ContextVar[ModelPins | None]("origins", default=None)


@contextlib.contextmanager
def noting(origins: ModelPins) -> Iterator[None]:
    """Within this block, note every opened model in `origins`, and open it at the version that is on record."""
    token = _ACTIVE.set(origins)
    try:
        yield
    finally:
        _ACTIVE.reset(token)


def active() -> ModelPins:
    """Return the `ModelPins` of the job that is being built. Outside `noting`, return an empty record."""
    return _ACTIVE.get() or ModelPins()


def label(name: str, version: int | str | None) -> str:
    """Return a model's key in the record: its name, with any revision or checkpoint that was asked for."""
    return name if version is None else f"{name}@{version}"


def as_opened(saved: JsonObject, model: JsonObject) -> JsonObject:
    """Return the name, revision and checkpoint that a model of a run's config.yaml stood for when the run began."""
    version = model["revision"] if model["checkpoint"] is None else model["checkpoint"]
    origin = saved["record"].get("models", {}).get(label(model["name"], version), {})
    revision = origin.get("commit", model["revision"])
    checkpoint = origin.get("step", model["checkpoint"])
    return {"name": model["name"], "revision": revision, "checkpoint": checkpoint}


def digest_files(folder: Location, patterns: Sequence[str]) -> str:
    """Return a digest of the folder's files that match a pattern. Every host calls it, and only the first reads."""

    def compute() -> str:
        names = os.listdir(folder) if isinstance(folder, Path) else list(checksums(folder))
        names = sorted({name for pattern in patterns for name in fnmatch.filter(names, pattern)})
        try:
            file_checksums = checksums(folder, names)
        except OSError as error:
            raise ConfigError(f"{folder} cannot be read ({summary(error)}). Check its permissions.") from None
        return hashlib.sha256(repr([(name, file_checksums.get(name)) for name in names]).encode()).hexdigest()[:16]

    return str(hosts.broadcast(hosts.lead(compute)))


def _step_to_load(run: Location, chosen: int | None, is_pinned: bool) -> int:
    """Return the step to load. Raise `ConfigError` if the step is on record and its checkpoint is gone."""
    if is_pinned and chosen not in hosts.agreed(lambda: saved_steps(run)):
        raise ConfigError(
            f"This run stands on step {chosen} of {run}, whose checkpoint has since been removed. Put it back, or "
            "choose another output folder."
        )
    return step_to_load(run, chosen)
