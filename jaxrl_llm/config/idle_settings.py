"""Warns at the start of a run about each setting that can have no effect in that run."""

import dataclasses
import logging
from collections.abc import Iterator, Mapping

from jaxrl_llm import methods
from jaxrl_llm.config.method_config import UpdateCounts
from jaxrl_llm.config.names import resolve
from jaxrl_llm.config.schema import Config
from jaxrl_llm.config.values import checked, named
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.methods import Method
from jaxrl_llm.methods.method import CHAINS
from jaxrl_llm.parts import Part, bind, name_of, spec_of, traits_of, unbind

_ONE_UPDATE = "a batch gets one update, so the policy is always compared with itself"


def warn_of_idle_settings(config: Config, method: Method, counts: UpdateCounts) -> None:
    """Log one warning for each reason why some settings can have no effect."""
    by_reason: dict[str, list[str]] = {}
    for key, reason in (*_idle_method_settings(config, method, counts), *_idle_run_settings(config, method)):
        by_reason.setdefault(reason, []).append(key)
    for reason, keys in by_reason.items():
        logging.getLogger(__name__).warning("%s can have no effect in this run: %s.", ", ".join(keys), reason)


def _idle_method_settings(config: Config, method: Method, counts: UpdateCounts) -> Iterator[tuple[str, str]]:
    """Yield the key and the reason for each of the method's settings that changes nothing.

    This covers the settings that the user chose. If the method's own number of updates was cut to one, it covers the
    preset's defaults too. A setting is idle if another value gives the same method, ignoring the parts' idle settings.
    """
    single_update = counts.total == 1 and not method.step
    was_cut = single_update and method.passes * method.minibatches > 1
    one_update_reason = f"{_ONE_UPDATE}. Raise passes" + (" or minibatches" if config.batch_size > 1 else "")
    name, stated = named(config.method, "method", default="grpo")
    preset = resolve(name, "method", methods.PRESETS) if name in methods.PRESETS or ":" in str(name) else name
    parameters = spec_of(preset).parameters if callable(preset) else {}
    chosen = {key: stated[key] for key in parameters if key in stated}
    settings = checked(preset, chosen, "method") if parameters else {}

    for key in parameters if was_cut else settings:
        varied = _varied(preset, settings, key)
        if varied is None:
            continue
        built = preset(**settings)
        if varied == built and key in settings:
            yield f"method.{key}", f"{method.name}'s other settings leave no part that reads it"
        elif single_update and varied != built and _at_one_update(varied) == _at_one_update(built):
            yield f"method.{key}", one_update_reason

    if single_update:  # The kernels that the user added or replaced are left.
        original = preset(**settings) if callable(preset) else methods.PRESETS.get(method.name, lambda: None)()
        covered = original.kernels if original and (callable(preset) or not was_cut) else ()
        for part in method.kernels:
            if part not in covered:
                for key in _idle_at_one_update(method, part):
                    yield f"{name_of(part)}'s {key}", one_update_reason


def _varied(preset: Part, settings: Mapping[str, object], key: str) -> Method | None:
    """Return the preset with another value for one setting, or None if no other valid value is known."""
    default = spec_of(preset).parameters[key].default
    value = settings.get(key, default)
    if value != default and default is not spec_of(preset).parameters[key].empty:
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
    spec = spec_of(part)
    settings = spec.bound
    idle = [key for key in spec.traits.multi_update_settings if key in settings]
    if "old_values" in spec.parameters:  # A critic's loss compares values, whatever the policy's ratio is.
        return [key for key in idle if settings[key] is not None]
    if not traits_of(method.ratio).starts_at_one:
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


def _idle_run_settings(config: Config, method: Method) -> Iterator[tuple[str, str]]:
    """Yield the key and the reason for each changed setting that governs something which this run never does."""
    rollout = config.rollout
    if not method.needs.rollout.samples and not config.reward:
        decodes = config.data.eval is not None and config.eval.generations
        of_decoding = () if decodes else ("slots", "cache_tokens", "cache_dtype", "mesh")
        for key in _changed(config, "rollout", "temperature", "top_k", "top_p", *of_decoding):
            yield key, f"{method.name} samples nothing"
    if not (rollout.lag or rollout.dtype or rollout.cache_dtype):
        for key in _changed(config, "rollout", "correction"):
            yield key, "without a lag or a lower-precision dtype, there is nothing to correct"
    if not rollout.sharpen:
        for key in _changed(config, "rollout", "entropy_floor"):
            yield key, "rollout.sharpen is 0"
    if config.data.eval is None:
        for key in _changed(config, "eval"):
            yield key, "data.eval is not set"
    elif config.eval.generations and (method.form == "prompts" or (method.heads and method.heads.classifies)):
        for key in _changed(config, "eval", "generations"):
            yield key, f"{method.name} does not train a model to write the data's responses"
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
