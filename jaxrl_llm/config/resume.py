"""The defaults of any mapping in config.yaml, for a run that is older than one of its keys.

Whether a config may continue the run that a folder holds.
"""

import contextlib
import dataclasses
import datetime
import importlib.metadata
import inspect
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
from jaxrl_llm.config.names import describe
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
from jaxrl_llm.runs.model_pinning import Origin
from jaxrl_llm.runs.recovery import EXTRAS, Extras, reaches_beyond, warn_of_other_values
from jaxrl_llm.runtime import hosts
from jaxrl_llm.storage import Location
from jaxrl_llm.training.job import Job

_BY_KEY = {"model": ModelConfig, "reference": ModelConfig, "lora": Lora, "gate": Gate} | RECORDS
_BY_KEY |= {"optimizer": OptimizerConfig}
_PACKAGES_DEFAULTS = (environments, kernels, methods, prompts, rewards, rollouts, tools)


def defaults_of(path: tuple[Any, ...], section: dict[Any, Any]) -> dict[str, Any]:
    """For the described `section` at a path of keys. Nothing is imported on its word."""
    return {name: value for maker in _makers(path, section) for name, value in _defaults(maker).items()}


def _makers(path: tuple[Any, ...], section: dict[Any, Any]) -> Iterator[Any]:
    """The classes and functions whose arguments the section may spell out."""
    name = str(section.get("name"))
    if not path:
        yield Config
    elif path == ("method",):
        yield Method if set(PARTS) <= section.keys() else methods.PRESETS.get(name) or _loaded(name)
    elif path[-1] == "judge" and ":" not in name.partition("://")[0]:
        yield (
            Endpoint if "url" in section else judge_config.PolicyJudge if name == "policy" else judge_config.ModelJudge
        )
    else:
        yield from (getattr(package, name) for package in _PACKAGES_DEFAULTS if name in package.__all__)
        yield _loaded(name)
        yield reward_config.Use if path[:-1] == ("reward",) else _BY_KEY.get(path[-1])
        yield from (field.default_factory for field in dataclasses.fields(Config) if path == (field.name,))


def _loaded(name: str) -> Any:
    module, _, attribute = name.rpartition(":")
    return getattr(sys.modules.get(module), attribute, None)


def _defaults(maker: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    with contextlib.suppress(TypeError, ValueError):  # it has no signature
        found = {
            name: p.default for name, p in spec_of(maker).parameters.items() if p.default is not inspect.Parameter.empty
        }
    if dataclasses.is_dataclass(maker):
        found |= {f.name: f.default_factory() for f in dataclasses.fields(maker) if callable(f.default_factory)}
    return describe(found)


MAY_CHANGE = (
    *("steps", "checkpoint", "eval", "log", "profile", "callbacks", "output"),
    *("mesh", "rollout.mesh", "rollout.devices", "rollout.slots", "rollout.cache_tokens"),
    *("microbatch_tokens", "offload", "model.attention", "model.remat", "reference.attention"),
    *("judge.concurrency", "judge.retries", "judge.timeout", "judge.api_key_env"),
    *("episode.threads", "episode.timeout", "data.encoding"),
)
_SHARE = "Set output to gs://, or to a file system that every host mounts."
_PACKAGES_RESUME = (
    "jaxrl-llm",
    "jax",
    "flax",
    "optax",
    "orbax-checkpoint",
    "transformers",
    "datasets",
    "grain",
    "numpy",
)


class Outset(NamedTuple):
    """What was fixed when a run first started, and holds for every resume."""

    horizon: int  # the updates that a schedule spans
    started: datetime.datetime  # what a chat template takes for the present
    format: int = FORMAT  # of the version that started the run, which tells what its defaults were

    @classmethod
    def of(cls, settings: Config, saved: dict[str, Any] | None = None) -> "Outset":
        reports = hosts.gather([datetime.datetime.now().isoformat(), bool(saved)])
        if len({found for _, found in reports}) > 1:
            raise ConfigError(f"Only some processes see a run in {settings.output}. {_SHARE}")
        if saved:
            if missing := {*cls._fields, "data"} - saved["record"].keys():
                raise ConfigError(
                    f"The config.yaml in {settings.output} is damaged: it lacks record.{min(missing)}. "
                    "Choose another output folder."
                )
            return cls(saved["record"]["horizon"], saved["record"]["started"], saved["record"]["format"])
        now = datetime.datetime.fromisoformat(reports[0][0])
        return cls(settings.steps * hosts.agreed(lambda: updates_per_step(settings)), now)


def record(
    outset: Outset, job: Job, models: dict[str, Origin], code: dict[str, str], mixes: Collection[str] = ()
) -> dict[str, Any]:
    """Return what config.yaml holds beside the settings. `mixes` names the held-out sets that have several sources."""
    versions = {"python": platform.python_version()} | {name: _version(name) for name in _PACKAGES_RESUME}
    source = job.task.model
    base = {"base": source.address and source.address._asdict()} if source.decoder.lora else {}
    data = digest(job.examples) + ("" if job.corpus is None else f"+{zlib.crc32(job.corpus.tobytes()):08x}")
    held_out = {name: _held_out_record(rows, name in mixes) for name, rows in job.task.eval_sets.items()}
    stands_on = {"data": data, "held_out": held_out, "models": models, **base, "code": code}
    return outset._asdict() | stands_on | {"versions": versions}


def check_resume(run: Location, saved: dict[str, Any], config: dict[str, Any]) -> None:
    changes = list(_differences(redacted(saved), config, ()))
    if not changes and saved["record"]["data"] != config["record"]["data"]:
        mixed = " or data.pretraining" if config["data"]["pretraining"] else ""
        changes = [f"data.train{mixed}: its rows, or their tokens, are not the same"]
    if changes:
        raise ConfigError(
            f"{run} holds a run with other settings:\n  " + "\n  ".join(changes) + "\nSet them back to resume it, "
            f"or choose another output folder. These may change: {', '.join(MAY_CHANGE)}."
        )
    if not saved_steps(run) and is_exported(run):
        raise ConfigError(
            f"{run} holds a finished model but no checkpoint, so it cannot be resumed. Choose another output folder; "
            f"to train on from there, set model to {run / 'model'}."
        )
    if reached := reaches_beyond(run, config["steps"]):
        raise ConfigError(
            f"steps is {config['steps']}, but {run} has reached step {reached}. Set steps to that or more."
        )


def check_foundations(run: Location, saved: dict[str, Any], config: dict[str, Any], job: Job) -> None:
    """Refuse a resume on other models or held-out rows than the run recorded. Format 1 recorded neither."""
    if not saved_steps(run):  # It starts again, and mixes nothing.
        return
    old, new = saved["record"], config["record"]
    for name, origin in new["models"].items():
        before = old.get("models", {}).get(name, {})
        for part, what in (("files", "config or tokenizer files"), ("weights", "weights")):
            if part in origin and before.get(part, origin[part]) != origin[part]:
                raise ConfigError(
                    f"The {what} of {name} have changed since the run in {run} began. Put the old ones back, or "
                    "choose another output folder."
                )
    old_limit, limit = ((each.get("eval") or {}).get("limit") or math.inf for each in (saved, config))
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


def _held_out_record(rows: list[Example], mixed: bool) -> dict[str, Any]:
    """Return the size and digest of a held-out set, and of a mix's parts, since `eval.limit` applies to each."""
    whole: dict[str, Any] = {"rows": len(rows), "digest": digest(rows)}
    return whole | {"parts": [_held_out_record(part, False) for part in _parts(rows)]} if mixed else whole


def _extends(rows: list[Example], before: dict[str, Any]) -> bool:
    """Return whether each recorded part of a held-out set is, in order, the beginning of one of its parts now."""
    remaining = iter(_parts(rows) if "parts" in before else [rows])
    return all(
        any(digest(part[: old["rows"]]) == old["digest"] for part in remaining) for old in before.get("parts", [before])
    )


def _parts(rows: list[Example]) -> list[list[Example]]:
    """Split examples where their place, such as "a.jsonl, line 3", names another source or starts one again."""
    parts: list[list[Example]] = []
    last_source, last_number = None, 0
    for example in rows:
        source = example.where.rstrip("0123456789")
        number = int(example.where.removeprefix(source) or 0)
        if source != last_source or number < last_number:
            parts.append([])
        parts[-1].append(example)
        last_source, last_number = source, number
    return parts


def check_finished_code(run: Location, steps: int, code: dict[str, str]) -> None:
    """Refuse to return a finished run's result as that of code which has been edited since."""
    if steps not in saved_steps(run) or commits.damage(run, steps, needed=(EXTRAS,)):
        return
    extras = Extras.read(run, steps)
    if not extras.unfinished and (edited := extras.edited(code)) and not commits.damage(run, steps):
        raise ConfigError(
            f"{run} holds a finished run, but the code of {' and '.join(edited)} has been edited since, or given other "
            "arguments, so its result is not this code's. Choose another output folder to train with it, raise steps "
            "to go on from there, or undo the edit."
        )
    if not extras.unfinished:
        warn_of_other_values(extras.code, code, f"the run in {run} was finished")


def check_hosts(config: dict[str, Any]) -> None:
    """Hosts with different settings or data would hang, or train on a mixture in silence."""
    if jax.process_count() == 1:
        return
    shared = {key: config["record"][key] for key in ("data", "held_out", "models")}
    ours = config | {"record": shared | {"jax": config["record"]["versions"]["jax"]}}
    first, *others = hosts.gather(json.loads(json.dumps(ours, default=str)))
    for process, other in enumerate(others, 1):
        if keys := [key for key in first if other[key] != first[key]]:
            what = "the data, a model's commit or JAX's version" if keys == ["record"] else keys[0]
            raise ConfigError(f"Processes 0 and {process} differ in {what}. Give every host the same config and files.")


def check_shared(run: Location, outset: Outset) -> None:
    def check() -> None:
        if (saved_config(run) or {"record": {}})["record"].get("started") != outset.started:
            raise ConfigError(f"output {run} is not shared with process 0. {_SHARE}")

    if jax.process_count() > 1:
        hosts.agreed(check)


def _differences(old: Any, new: Any, path: tuple[Any, ...]) -> Iterator[str]:
    key = ".".join(map(str, path))
    if re.sub(r"^reward\.\d+\.(?=judge\.)", "", key) in (*MAY_CHANGE, "record"):  # a reward may have its own judge
        return
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for place, pair in enumerate(zip(old, new, strict=True)):
            yield from _differences(*pair, (*path, place))
    elif isinstance(new, dict) and (isinstance(old, dict) or (isinstance(old, str) and old == new.get("name"))):
        old = _filled(old if isinstance(old, dict) else {"name": old}, new, path)
        for name in new | old:
            yield from _differences(old.get(name), new.get(name), (*path, name))
    elif old != new and HIDDEN not in (old, new):  # A secret may be replaced, and may be known for one only now.
        yield f"{key}: was {old!r}, now {new!r}"


def _filled(old: dict[Any, Any], new: dict[Any, Any], path: tuple[Any, ...]) -> dict[Any, Any]:
    """A key that is newer than the run had its default."""
    filled, defaults = dict(old), defaults_of(path, new) if new.keys() - old.keys() else {}
    for name in (new.keys() - old.keys()) & defaults.keys():
        filled[name] = defaults[name]
        if isinstance(filled[name], dict) and isinstance(new[name], dict) and "name" not in new[name]:
            filled[name].pop("name", None)  # of a section's class
    return filled


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:  # such as a checkout that is only on the path
        return None
