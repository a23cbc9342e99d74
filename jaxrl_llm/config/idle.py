"""Naming, at the start of a run, each setting that can have no effect in it."""

import dataclasses
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from jaxrl_llm import kernels, methods
from jaxrl_llm.config.names import resolve
from jaxrl_llm.config.schema import Config
from jaxrl_llm.config.updates import UpdateCounts
from jaxrl_llm.config.values import checked, named
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.methods import Method, demands
from jaxrl_llm.methods.method import CHAINS
from jaxrl_llm.parts import Part, bind, name_of, parameters, unbind

# The ratios that compare the policy with itself before the batch's updates. They are 1 in the first update.
_OWN_RATIOS = (
    kernels.token_ratio,
    kernels.sequence_ratio,
    kernels.geometric_ratio,
    kernels.geometric_token_ratio,
    kernels.clipped_geometric_ratio,
)
# The settings that leave a kernel's gradient as it is while the ratio is 1.
_NEED_A_RATIO: tuple[tuple[Part, tuple[str, ...]], ...] = (
    (kernels.clipped, ("low", "high", "dual")),
    (kernels.capped, ("cap", "least")),
    (kernels.soft_gated, ("tau_positive", "tau_negative")),
    (kernels.divergence_bounded, ("kind", "low", "high", "cap")),
    (kernels.gamma_weighted, ("power_positive", "decay_positive", "power_negative", "decay_negative")),
    (kernels.clipped_geometric_ratio, ("low", "high")),
    (kernels.covariance_drop, ("low", "high")),
    (kernels.covariance_kl, ("fraction", "weight")),
    (kernels.squared_drift, ("weight",)),
    (kernels.mirror_descent, ("beta",)),
    (kernels.trajectory_balance, ("low", "high")),
    (kernels.policy_shaped, ("clip",)),
)
_ONE_UPDATE = "a batch gets one update, so the policy is always compared with itself"


def warn_of_idle_settings(config: Config, method: Method, counts: UpdateCounts) -> None:
    """Give one warning for each reason that some settings cannot act."""
    by_reason: dict[str, list[str]] = {}
    for key, reason in (*_of_method(config, method, counts), *_of_run(config, method)):
        by_reason.setdefault(reason, []).append(key)
    for reason, keys in by_reason.items():
        logging.getLogger(__name__).warning("%s can have no effect in this run: %s.", ", ".join(keys), reason)


def _of_method(config: Config, method: Method, counts: UpdateCounts) -> Iterator[tuple[str, str]]:
    """Yield the settings that the user chose, or that the method was designed around, and that change nothing.

    A preset's setting is idle if another value gives the same method, once the parts' idle settings are set aside.
    """
    single = counts.total == 1 and not method.step
    one_update = f"{_ONE_UPDATE}. Raise passes" + (" or minibatches" if config.batch_size > 1 else "")
    was_cut = single and method.passes * method.minibatches > 1
    name, stated = named(config.method, "method", default="grpo")
    preset = resolve(name, "method", methods.PRESETS) if name in methods.PRESETS or ":" in str(name) else name
    own = parameters(preset) if callable(preset) else {}
    settings = checked(preset, {key: stated[key] for key in own if key in stated}, "method") if own else {}
    for key in own if was_cut else settings:
        if (other := _varied(preset, settings, key)) is None:
            continue
        built = preset(**settings)
        if other == built and key in settings:
            yield f"method.{key}", f"{method.name}'s other settings leave no part that reads it"
        elif single and other != built and _at_one_update(other) == _at_one_update(built):
            yield f"method.{key}", one_update
    if single:
        usual = preset(**settings) if callable(preset) else methods.PRESETS.get(method.name, lambda: None)()
        known = usual.kernels if usual and (callable(preset) or not was_cut) else ()
        for part in (part for part in method.kernels if part not in known):
            yield from ((f"{name_of(part)}'s {key}", one_update) for key in _idle_at_one_update(method, part))


def _varied(preset: Part, settings: Mapping[str, Any], key: str) -> Method | None:
    """Return the preset with another value for one setting, or None if no other valid value is known."""
    default = parameters(preset)[key].default
    value = settings.get(key, default)
    if value != default and default is not parameters(preset)[key].empty:
        other = default
    elif isinstance(value, float):
        other = value / 2 or 0.25
    else:
        return None
    try:
        return preset(**{**settings, key: other})
    except (ConfigError, ValueError):
        return None


def _idle_at_one_update(method: Method, part: Part) -> list[str]:
    """Return the settings bound to a part that need several updates a batch to act."""
    function, settings = unbind(part)
    if function is kernels.value_loss:
        return ["clip"] if settings.get("clip") is not None else []
    idle = [key for kernel, keys in _NEED_A_RATIO if kernel is function for key in keys if key in settings]
    if not idle or unbind(method.ratio)[0] not in _OWN_RATIOS:
        return []
    excludes_one = (settings.get("cap") or 1) < 1 or (settings.get("least") or 0) > 1
    return [] if excludes_one else idle


def _at_one_update(method: Method) -> Method:
    """Return the method without the settings that need several updates a batch to act."""

    def stripped(part: Part) -> Part:
        function, settings = unbind(part)
        idle = _idle_at_one_update(method, part)
        kept = {key: value for key, value in settings.items() if key not in idle and value is not None}
        return bind(function, **kept) if kept else function

    chains = {field: tuple(map(stripped, getattr(method, field))) for field in CHAINS}
    critic = {"loss": stripped(method.critic.loss)} if method.critic and method.critic.loss else method.critic
    return method.replace(ratio=stripped(method.ratio), surrogate=stripped(method.surrogate), critic=critic, **chains)


def _of_run(config: Config, method: Method) -> Iterator[tuple[str, str]]:
    """Yield the keys that are not at their defaults, although what they govern does not happen in this run."""
    rollout, samples = config.rollout, demands.declared(method).samples
    if not samples and not config.reward:
        for key in _changed(
            config, "rollout", "temperature", "top_k", "top_p", "slots", "cache_tokens", "cache_dtype", "mesh"
        ):
            yield key, f"{method.name} samples nothing"
    if not (rollout.lag or rollout.dtype or rollout.cache_dtype):
        for key in _changed(config, "rollout", "correction"):
            yield key, "without a lag or a narrower dtype, there is nothing to correct"
    if not rollout.sharpen:
        for key in _changed(config, "rollout", "entropy_floor"):
            yield key, "rollout.sharpen is 0"
    if config.data.eval is None:
        for key in _changed(config, "eval"):
            yield key, "data.eval is not set"
    if not config.output:
        for key in (*_changed(config, "checkpoint", "keep", "best"), *_changed(config, "log", "samples")):
            yield key, "output is not set, so nothing is kept"
    if method.step and not method.critic and config.optimizer != Config.optimizer:
        yield "optimizer", f"{method.name} takes its own steps"


def _changed(config: Config, section: str, *names: str) -> list[str]:
    """Return the keys of a section that are not at their defaults, among `names` if there are any."""
    values = getattr(config, section)
    fields = (field for field in dataclasses.fields(values) if not names or field.name in names)
    return [f"{section}.{field.name}" for field in fields if getattr(values, field.name) != field.default]
