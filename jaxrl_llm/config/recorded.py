"""Resuming a run that began in an older format, with the settings that it had then.

Defaults have changed since, so the config that started the run no longer describes it. Two rules mend that:

1. A setting that is newer than the run gets the value that the older format implied.
2. A setting that the config leaves out gets the value that the run recorded.

Only numbers, flags and nulls are taken from a run folder. Text could name code to import or a server to call.
"""

import copy
import logging
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from jaxrl_llm import kernels
from jaxrl_llm.config.data import DataConfig
from jaxrl_llm.config.defaults import defaults_of
from jaxrl_llm.config.entries import is_model
from jaxrl_llm.config.first_reading import without_ignored_keys
from jaxrl_llm.config.method import build_method
from jaxrl_llm.config.names import by_file, describe
from jaxrl_llm.config.optimizer import optax_weight_decay
from jaxrl_llm.config.resume import MAY_CHANGE
from jaxrl_llm.config.schema import Config, normalised, parse
from jaxrl_llm.config.values import named
from jaxrl_llm.methods.method import Method
from jaxrl_llm.parts import bind, unbind
from jaxrl_llm.train.folder import FORMAT

KeyPath = tuple[str | int, ...]


class Implied(NamedTuple):
    """The value that a setting had in format 1, which did not record it."""

    setting: str
    value: Any
    unless: tuple[str, ...]  # a section that recorded all these keys has settled the matter by them


_NO_DUAL_CLIP = Implied("dual", None, ("surrogate",))
_NO_GROUP_FILTER = Implied("dynamic_sampling", False, ("select", "refill"))
_PRESETS_OF_FORMAT_1 = dict.fromkeys(("dapo", "high_entropy", "treepo"), _NO_DUAL_CLIP)
_PRESETS_OF_FORMAT_1 |= dict.fromkeys(("clip_cov", "kl_cov"), _NO_GROUP_FILTER)
_REWARDS_OF_FORMAT_1 = {"multiple_choice": Implied("numbered_from", 0, ("letters",))}

_MODELS = (("model",), ("reference",))
_ALWAYS_PRESENT = ("data", "rollout", "moe", "episode", "method", "optimizer")


def as_recorded(
    config: Config, keys: Mapping[str, Any], saved: dict[str, Any] | None
) -> tuple[Config, dict[str, Any] | None]:
    """Return the config to resume with, and the run's record to compare it with.

    Args:
        config: What `keys` parse to.
        keys: The config as the user wrote it, which shows what was left out.
        saved: The run's config.yaml, or None for a new run.
    """
    if saved is None or saved["record"]["format"] == FORMAT:
        return config, saved
    saved = _with_implied(saved, config)
    stated: dict[str, Any] = dict.fromkeys(_ALWAYS_PRESENT) | normalised(keys)
    stated["method"] = _earlier_method(config.method, saved.get("method"))
    stated["optimizer"] = config.optimizer
    rewards = stated["reward"] = list(config.reward)
    for place, (entry, recorded) in enumerate(zip(config.reward, saved.get("reward") or (), strict=False)):
        name, settings = named(entry, "reward")
        if is_model(name):
            rewards[place] = _prompted_as_policy({"name": name} | settings, config.data)
            saved["reward"][place] = _prompted_as_policy(recorded, config.data)
    for key in ("train", "eval", "pretraining"):
        if (source := getattr(config.data, key)) is not None:
            source, saved["data"][key] = without_ignored_keys(source, saved["data"].get(key))
            stated["data"] = stated["data"] | {key: source}
    taken: dict[str, Any] = {}
    filled = _filled(stated, saved, (), taken)
    if taken:
        message = "This run began with an earlier release. Where the config is silent, it keeps what it had: %s."
        logging.getLogger(__name__).warning(message, ", ".join(f"{key}={value}" for key, value in taken.items()))
    return parse(filled), saved


def _with_implied(saved: dict[str, Any], config: Config) -> dict[str, Any]:
    """Return a copy of the record, with the settings that format 1 left out."""
    saved = copy.deepcopy(saved)
    if "method" in saved:  # format 1 named a kernel from a file by its module, which exists once the method is built
        build_method(config.method, warn=False)
        saved["method"] = jax.tree.map(lambda x: by_file(x) if isinstance(x, str) else x, saved["method"])
    sections = [(saved.get("method"), _PRESETS_OF_FORMAT_1)]
    sections += [(entry, _REWARDS_OF_FORMAT_1) for entry in saved.get("reward") or ()]
    for section, table in sections:
        implied = table.get(str(section.get("name"))) if isinstance(section, dict) else None
        if implied and isinstance(section, dict) and not section.keys() >= set(implied.unless):
            section.setdefault(implied.setting, implied.value)
    if isinstance(saved.get("optimizer"), dict) and (decay := optax_weight_decay(config.optimizer)):
        saved["optimizer"].setdefault("weight_decay", decay)
    return saved


def _prompted_as_policy(entry: Mapping[str, Any], data: DataConfig) -> dict[str, Any]:
    """Return a reward model's entry with the policy's prompting, which format 1 gave it by default."""
    chat = data.chat if entry.get("chat") is None else entry["chat"]
    inherited = {
        "chat": chat,
        "system": (chat and data.system) or "",
        "template_args": describe(data.template_args),
        "step_separator": data.step_separator,
    }
    return {**entry} | {key: value for key, value in inherited.items() if entry.get(key) is None}


def _earlier_method(value: Any, recorded: Any) -> Any:
    """Take from a `Method` what its preset has gained since format 1, if the run recorded the parts without it."""
    if isinstance(value, Mapping) and "name" in value:
        return {**value, "name": _earlier_method(value["name"], recorded)}
    if not isinstance(value, Method) or not isinstance(recorded, dict):
        return value
    method = value.replace(passes=1, minibatches=1)
    surrogate, settings = unbind(method.surrogate)
    old = recorded.get("surrogate")
    if surrogate is kernels.clipped and isinstance(old, dict) and "dual" not in old:
        settings.pop("dual", None)
        method = method.replace(surrogate=bind(surrogate, **settings))
    reads_covariance = {kernels.covariance_drop, kernels.covariance_kl}
    if any(unbind(part)[0] is kernel for part in method.kernels for kernel in reads_covariance):
        method = method.replace(
            select=method.select if recorded.get("select") else (),
            refill=method.refill if recorded.get("refill") else None,
        )
    return method


def _filled(stated: Any, recorded: Any, path: KeyPath, taken: dict[str, Any]) -> Any:
    """Return a section of the config with what it leaves out, where today's default is not what was recorded.

    Each such setting is also noted in `taken`.
    """
    if isinstance(stated, list | tuple) and isinstance(recorded, list) and len(stated) == len(recorded):
        pairs = enumerate(zip(stated, recorded, strict=True))
        return [_filled(entry, old, (*path, place), taken) for place, (entry, old) in pairs]
    section = _as_mapping(stated, recorded, path)
    if section is None:
        return stated
    defaults = defaults_of(path, recorded)
    bound = unbind(section["name"])[1] if "name" in section else {}
    added = {}
    for name, value in recorded.items():
        key = ".".join(map(str, (*path, name)))
        if re.sub(r"^reward\.\d+\.(?=judge\.)", "", key) in (*MAY_CHANGE, "record") or name in bound:
            continue
        if name in section:
            if (inner := _filled(section[name], value, (*path, name), taken)) is not section[name]:
                added[name] = inner
        elif isinstance(value, int | float | None) and defaults.get(name, value) != value:
            added[name] = taken[key] = value
    return section | added if added else stated


def _as_mapping(stated: Any, recorded: Any, path: KeyPath) -> dict[str, Any] | None:
    """Return a section as a mapping, or None if it takes no settings or names something other than the run did."""
    if not isinstance(recorded, dict):
        return None
    if stated is None:
        return {} if len(path) == 1 and path[0] in _ALWAYS_PRESENT else None
    section = dict(stated) if isinstance(stated, Mapping) else {"name": stated}
    if "name" not in section or path in _MODELS:
        return section
    name = section["name"]
    return (
        section if recorded.get("name") in (describe(name), describe(unbind(name)[0])) and "name" in recorded else None
    )
