"""Decides whether a config may continue the run that an output folder holds.

A run's config.yaml holds its settings and, under `record`, digests of its data, models and code. A resume describes
the new config in the same way and compares the two. A key that is newer than the run counts as having had its default.
"""

import contextlib
import dataclasses
import datetime
import importlib.metadata
import json
import math
import platform
import re
import sys
import zlib
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import jax

from jaxrl_llm import environments, kernels, methods, prompts, rewards, rollouts, tools
from jaxrl_llm.config import judge_config, reward_config
from jaxrl_llm.config.method_config import PARTS, updates_per_step
from jaxrl_llm.config.names import Description, describe
from jaxrl_llm.config.optimizer_config import OptimizerConfig
from jaxrl_llm.config.schema import Config, ModelConfig
from jaxrl_llm.data.examples import Example, digest
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.judges import Endpoint
from jaxrl_llm.methods.method import Method
from jaxrl_llm.methods.records import RECORDS
from jaxrl_llm.models.lora import Lora
from jaxrl_llm.parts import spec_of
from jaxrl_llm.redaction import HIDDEN, redacted
from jaxrl_llm.rewards.specification import Gate
from jaxrl_llm.runs import commits
from jaxrl_llm.runs.folder import FORMAT, is_exported, saved_config, saved_steps
from jaxrl_llm.runs.model_pinning import ModelPin
from jaxrl_llm.runs.recovery import EXTRAS, Extras, newest_step_after, warn_of_other_values
from jaxrl_llm.runtime import hosts
from jaxrl_llm.storage import Location
from jaxrl_llm.training.job import Job

# The keys that may differ between a run and its resume.
MAY_CHANGE = (
    *("steps", "epochs", "checkpoint", "eval", "log", "profile", "callbacks", "output"),
    *("mesh", "rollout.mesh", "rollout.devices", "rollout.slots", "rollout.cache_tokens"),
    *("microbatch_tokens", "offload", "model.attention", "model.remat", "reference.attention"),
    *("judge.concurrency", "judge.retries", "judge.timeout", "judge.api_key_env"),
    *("episode.threads", "episode.exact", "episode.timeout", "environment.url", "data.encoding", "data.cache"),
)
_SHARE_ADVICE = "Set output to gs://, or to a file system that every host mounts."
_VERSIONED = ("jaxrl-llm", "jax", "flax", "optax", "orbax-checkpoint", "transformers", "datasets", "grain", "numpy")
_PART_MODULES = (environments, kernels, methods, prompts, rewards, rollouts, tools)
_SECTION_CLASSES = {"model": ModelConfig, "reference": ModelConfig, "lora": Lora, "gate": Gate} | RECORDS
_SECTION_CLASSES |= {"optimizer": OptimizerConfig}

KeyPath = tuple[str | int, ...]  # The keys and list indices that lead to a value in config.yaml.


class RunStart(NamedTuple):
    """What was fixed when a run first started, and holds for every resume."""

    horizon: int  # The number of updates that a schedule spans. With `epochs`, it is 0 until the data is counted.
    started: datetime.datetime  # The time that a chat template sees as now.
    format: int = FORMAT  # The run folder's format when the run started, which decides its defaults.

    @classmethod
    def of(cls, settings: Config, saved: Description | None = None) -> "RunStart":
        """Return what the `saved` config.yaml recorded, or the values for a new run. Every host must call this."""
        reports = hosts.gather([datetime.datetime.now().isoformat(), bool(saved)])
        if len({sees_run for _, sees_run in reports}) > 1:
            raise ConfigError(f"Only some processes see a run in {settings.output}. {_SHARE_ADVICE}")
        if saved:
            if missing := {*cls._fields, "data"} - saved["record"].keys():
                raise ConfigError(
                    f"The config.yaml in {settings.output} is damaged: it lacks record.{min(missing)}. "
                    "Choose another output folder."
                )
            return cls(saved["record"]["horizon"], saved["record"]["started"], saved["record"]["format"])
        now = datetime.datetime.fromisoformat(reports[0][0])
        start = cls(0, now)
        return start if settings.epochs else hosts.agreed(lambda: start.spanning(settings))

    def spanning(self, settings: Config) -> "RunStart":
        """Return these values with a horizon of all the run's steps, unless the run already has a horizon."""
        return self._replace(horizon=self.horizon or settings.steps * updates_per_step(settings))


def record(
    outset: RunStart, job: Job, models: dict[str, ModelPin], code: dict[str, str], mixes: Collection[str] = ()
) -> Description:
    """Return what config.yaml holds beside the settings. `mixes` names the held-out sets that have several sources."""
    versions = {"python": platform.python_version()} | {name: _version(name) for name in _VERSIONED}
    source = job.task.model
    base: Description = {"base": source.address and source.address._asdict()} if source.decoder.lora else {}
    if source.decoder.lora and source.decoder.tower:  # An adapter from PEFT may cover only some of the tower.
        base["tower_modules"] = source.decoder.tower.modules
    data = digest(job.examples) + ("" if job.corpus is None else f"+{zlib.crc32(job.corpus.tobytes()):08x}")
    held_out = {name: _held_out_record(rows, name in mixes) for name, rows in job.task.eval_sets.items()}
    inputs = {"data": data, "held_out": held_out, "models": models, **base, "code": code}
    return outset._asdict() | inputs | {"versions": versions}


def changed_settings(saved: Description, config: Description) -> dict[str, str]:
    """Return, by its dotted key, a line on each setting that differs from the run's and is not in `MAY_CHANGE`."""
    return dict(_differences(redacted(saved), config, ()))


def check_resume(run: Location, saved: Description, config: Description) -> None:
    """Raise `ConfigError` if the settings or the training data differ from the run's, or if it cannot continue."""
    changes = list(changed_settings(saved, config).values())
    if not changes and saved["record"]["data"] != config["record"]["data"]:
        mixed = " or data.pretraining" if config["data"]["pretraining"] else ""
        changes = [f"data.train{mixed}: its rows, or their tokens, are not the same"]
    if changes:
        raise ConfigError(
            f"{run} holds a run with other settings:\n  " + "\n  ".join(changes) + "\nSet them back to resume it, "
            f"or choose another output folder. These may change: {', '.join(MAY_CHANGE)}. To go on from its "
            "checkpoint with other settings, use `jaxrl-llm fork`."
        )
    if not saved_steps(run) and is_exported(run):
        raise ConfigError(
            f"{run} holds a finished model but no checkpoint, so it cannot be resumed. Choose another output folder; "
            f"to train on from there, set model to {run / 'model'}."
        )
    if reached := newest_step_after(run, config["steps"]):
        if config["epochs"]:
            raise ConfigError(
                f"epochs is {config['epochs']:g}, which comes to {config['steps']} steps, but {run} has reached step "
                f"{reached}. Raise epochs."
            )
        raise ConfigError(
            f"steps is {config['steps']}, but {run} has reached step {reached}. Set steps to that or more."
        )


def check_models_and_held_out(run: Location, saved: Description, config: Description, job: Job) -> None:
    """Raise `ConfigError` if the models or the held-out rows differ from the run's. Format 1 recorded neither."""
    if not saved_steps(run):  # Without a checkpoint the run starts again, so nothing has to match.
        return
    old = saved["record"]
    new = config["record"]
    for name, origin in new["models"].items():
        before = old.get("models", {}).get(name, {})
        for part, what in (("files", "config or tokenizer files"), ("weights", "weights")):
            if part in origin and before.get(part, origin[part]) != origin[part]:
                raise ConfigError(
                    f"The {what} of {name} have changed since the run in {run} began. Put the old ones back, or "
                    "choose another output folder."
                )
    old_limit = _eval_limit(saved)
    limit = _eval_limit(config)
    for name, before in old.get("held_out", {}).items():
        rows = job.task.eval_sets.get(name, [])
        if limit > old_limit:
            is_changed = not _extends(rows, before)
        else:  # Rows that a lower limit has left out cannot be compared.
            is_changed = (limit == old_limit or len(rows) >= before["rows"]) and digest(rows) != before["digest"]
        if is_changed:
            raise ConfigError(
                f"data.eval: the rows of {name!r}, or their tokens, have changed since the run in {run} began, so its "
                "scores could not be compared. Put them back, or choose another output folder. To score the model on "
                "other rows, use `jaxrl-llm eval`."
            )


def _eval_limit(config: Description) -> float:
    return (config.get("eval") or {}).get("limit") or math.inf


def _held_out_record(rows: list[Example], mixed: bool) -> Description:
    """Return the size and digest of a held-out set, and of a mix's parts, since `eval.limit` applies to each."""
    whole: Description = {"rows": len(rows), "digest": digest(rows)}
    return whole | {"parts": [_held_out_record(part, False) for part in _parts(rows)]} if mixed else whole


def _extends(rows: list[Example], before: Description) -> bool:
    """Return whether a held-out set only gained rows: each recorded source is, in order, a prefix of one now."""
    remaining = iter(_parts(rows) if "parts" in before else [rows])
    return all(
        any(digest(part[: old["rows"]]) == old["digest"] for part in remaining) for old in before.get("parts", [before])
    )


def _parts(rows: list[Example]) -> list[list[Example]]:
    """Split a mix's examples by source. A new source starts where the file changes or the row number falls."""
    parts: list[list[Example]] = []
    last_source = None
    last_number = 0
    for example in rows:
        source = example.where.rstrip("0123456789")
        number = int(example.where.removeprefix(source) or 0)
        if source != last_source or number < last_number:
            parts.append([])
        parts[-1].append(example)
        last_source = source
        last_number = number
    return parts


def check_finished_code(run: Location, steps: int, code: dict[str, str]) -> None:
    """Raise `ConfigError` if the run is finished and the user's code has changed, so the result would mislead."""
    if steps not in saved_steps(run) or commits.damage(run, steps, needed=(EXTRAS,)):
        return
    extras = Extras.read(run, steps)
    if extras.unfinished:
        return
    edited = extras.edited(code)
    if edited and not commits.damage(run, steps):
        raise ConfigError(
            f"{run} holds a finished run, but the code of {' and '.join(edited)} has been edited since, or given other "
            "arguments, so its result is not this code's. Choose another output folder to train with it, raise steps "
            "to go on from there, or undo the edit."
        )
    warn_of_other_values(extras.code, code, f"the run in {run} was finished")


def check_hosts(config: Description) -> None:
    """Raise `ConfigError` if hosts differ in settings or data. They would hang, or silently train on a mixture."""
    if jax.process_count() == 1:
        return
    shared = {key: config["record"][key] for key in ("data", "held_out", "models")}
    compared = config | {"record": shared | {"jax": config["record"]["versions"]["jax"]}}
    first, *others = hosts.gather(json.loads(json.dumps(compared, default=str)))
    for process, other in enumerate(others, 1):
        if keys := [key for key in first if other[key] != first[key]]:
            what = "the data, a model's commit or JAX's version" if keys == ["record"] else keys[0]
            raise ConfigError(f"Processes 0 and {process} differ in {what}. Give every host the same config and files.")


def check_shared(run: Location, outset: RunStart) -> None:
    """Raise `ConfigError` unless every host sees the config.yaml that process 0 wrote."""

    def check() -> None:
        if (saved_config(run) or {"record": {}})["record"].get("started") != outset.started:
            raise ConfigError(f"output {run} is not shared with process 0. {_SHARE_ADVICE}")

    if jax.process_count() > 1:
        hosts.agreed(check)


def _differences(old: object, new: object, path: KeyPath) -> Iterator[tuple[str, str]]:
    """Yield each key under `path` that differs and is not in `MAY_CHANGE`, with a line that says how."""
    key = ".".join(map(str, path))
    if re.sub(r"^reward\.\d+\.(?=judge\.)", "", key) in (*MAY_CHANGE, "record"):  # A reward may have its own judge.
        return
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for place, pair in enumerate(zip(old, new, strict=True)):
            yield from _differences(*pair, (*path, place))
    elif isinstance(new, dict) and (isinstance(old, dict) or (isinstance(old, str) and old == new.get("name"))):
        old = _with_new_defaults(old if isinstance(old, dict) else {"name": old}, new, path)
        for name in new | old:
            yield from _differences(old.get(name), new.get(name), (*path, name))
    elif old != new and HIDDEN not in (old, new):  # A secret may change, and only one side may have been redacted.
        yield key, f"{key}: was {old!r}, now {new!r}"


def _with_new_defaults(old: Description, new: Description, path: KeyPath) -> Description:
    """Return a section of the saved config, with the default of each key that is newer than the run."""
    added = new.keys() - old.keys()
    defaults = defaults_of(path, new) if added else {}
    filled = dict(old)
    for name in added & defaults.keys():
        filled[name] = defaults[name]
        if isinstance(filled[name], dict) and isinstance(new[name], dict) and "name" not in new[name]:
            filled[name].pop("name", None)  # `describe` names a section's class, which config.yaml does not.
    return filled


def defaults_of(path: KeyPath, section: Description) -> Description:
    """Return the defaults of the section of config.yaml at `path`. No name in the section causes an import."""
    defaults: Description = {}
    for receiver in _receivers(path, section):
        defaults |= _defaults(receiver)
    return defaults


def _receivers(path: KeyPath, section: Description) -> Iterator[Any]:
    """Yield the classes and functions whose arguments a section may hold. A yielded value may be neither."""
    name = str(section.get("name"))
    if not path:
        yield Config
    elif path == ("method",):
        yield Method if set(PARTS) <= section.keys() else methods.PRESETS.get(name) or _already_imported(name)
    elif path[-1] == "judge" and ":" not in name.partition("://")[0]:
        if "url" in section:
            yield Endpoint
        else:
            yield judge_config.PolicyJudge if name == "policy" else judge_config.ModelJudge
    else:
        yield from (getattr(module, name) for module in _PART_MODULES if name in module.__all__)
        yield _already_imported(name)
        yield reward_config.Use if path[:-1] == ("reward",) else _SECTION_CLASSES.get(str(path[-1]))
        yield from (field.default_factory for field in dataclasses.fields(Config) if path == (field.name,))


def _already_imported(name: str) -> object:
    """Return what `module:attribute` names, or None if that module has not been imported."""
    module, _, attribute = name.rpartition(":")
    return getattr(sys.modules.get(module), attribute, None)


def _defaults(receiver: Any) -> Description:
    """Return the defaults of a function's parameters or of a dataclass's fields, as plain data."""
    defaults = {}
    with contextlib.suppress(TypeError, ValueError):  # The receiver has no signature.
        defaults = spec_of(receiver).defaults
    if dataclasses.is_dataclass(receiver):
        fields = dataclasses.fields(receiver)
        defaults |= {field.name: field.default_factory() for field in fields if callable(field.default_factory)}
    return describe(defaults)


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:  # A checkout that is only on the path has no metadata.
        return None
