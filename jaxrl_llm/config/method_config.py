"""The `method` key: a preset with its settings, and any parts to put in place of its own.

How many updates a batch gets: what the config says, or else what the method's authors used.
"""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxrl_llm import environments, kernels, methods, prompts, rollouts
from jaxrl_llm.config.names import describe, exports, resolve, resolve_part
from jaxrl_llm.config.reward_config import reward_function
from jaxrl_llm.config.schema import Config
from jaxrl_llm.config.values import checked, convert, named
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.methods.method import CHAINS, Method
from jaxrl_llm.methods.records import RECORDS
from jaxrl_llm.parts import Part, bind, name_of, spec_of, unbind

PARTS = tuple(field.name for field in dataclasses.fields(Method) if field.name != "name")
KEEP = "preset"  # in a list of kernels, stands for those that the preset has there
_ADDITIVE = ("costs", "corrections", "penalties", "terms")
_NAMED: dict[str, dict[str, Any]] = {
    "game": {"KuhnPoker": environments.KuhnPoker},
    "language": {"PythonTasks": rollouts.PythonTasks},
}
_NEEDED = ("surrogate", "weights")
_PLAIN = {"form": str, "reads": str, "paired": bool, "sparsity": float}
_PLAIN |= dict.fromkeys(("group_size", "passes", "minibatches"), int)


def build_method(value: Any, warn: bool = True) -> tuple[Method, dict[str, Any]]:
    """The method, and its description with every default filled in. `warn` is for parts that the config drops."""
    name, settings = named(value, "method", default="grpo")
    if isinstance(name, str) and ":" not in name and name not in methods.PRESETS and set(_NEEDED) <= set(settings):
        name = Method(name=name, **{key: _part(key, settings.pop(key)) for key in _NEEDED})
    preset = resolve(name, "method", methods.PRESETS)
    if not isinstance(preset, Method) and not callable(preset):
        raise ConfigError(f"method is {name!r}. Give a preset's name, or a Method such as jr.methods.grpo().")
    own = {} if isinstance(preset, Method) else spec_of(preset).parameters
    parts = {key: settings.pop(key) for key in PARTS if key in settings and key not in own}
    if isinstance(preset, Method):
        checked(lambda: None, settings, "method", also=PARTS)
        method = _replaced(preset, parts)
        return _resolved(method), describe_method(method)
    settings = checked(preset, settings, "method", also=PARTS)
    if missing := [key for key in spec_of(preset).required if key not in settings]:
        raise ConfigError(f"method.{missing[0]} has no default. Set it.")
    if not isinstance(whole := preset(**settings), Method):
        raise ConfigError(f"method is {name!r}, which returned {whole!r}. It must return a Method.")
    method = _replaced(whole, parts)
    if parts:
        _check_replacements(preset, settings, whole, method)
    if parts and warn:
        _warn_of_lost_parts(whole, method)
    description = describe({"name": name} | {key: p.default for key, p in own.items()} | settings)
    return _resolved(method), description | {key: part for key, part in describe_method(method).items() if key in parts}


def describe_method(method: Method) -> dict[str, Any]:
    """Part by part, in the form that the `method` key takes."""
    parts = {key: getattr(method, key) for key in PARTS}
    return {"name": method.name} | describe(parts | {key: vars(parts[key]) for key in RECORDS if parts[key]})


def _resolved(method: Method) -> Method:
    """With the game or the task language that one of our rollouts is given by name."""
    function, settings = unbind(method.rollout)
    if function not in (rollouts.both_sides, rollouts.propose_and_solve):
        return method
    names = [name for name in _NAMED if isinstance(settings.get(name), str | Mapping)]
    found = {name: resolve_part(settings[name], f"method.{name}", _NAMED[name]) for name in names}
    return method.replace(rollout=bind(method.rollout, **found)) if found else method


def _replaced(method: Method, parts: dict[str, Any]) -> Method:
    return method.replace(**{key: _part(key, part, getattr(method, key)) for key, part in parts.items()})


def _check_replacements(preset: Part, settings: dict[str, Any], whole: Method, method: Method) -> None:
    """`whole` is the preset as its settings make it, and `method` that with parts replaced."""
    for key in (key for key in settings if key not in spec_of(preset).required):
        without = _pieces(preset(**{other: value for other, value in settings.items() if other != key}))
        made = [piece for piece in _pieces(whole) if piece not in without]
        if made and not any(piece in _pieces(method) for piece in made):
            field = made[0][0]
            fix = f"Write {field}: [{KEEP}, ...] to add to it" if field in CHAINS else "Set it on the new part"
            raise ConfigError(f"method.{key} would do nothing, since method.{field} replaces what it sets. {fix}.")


def _warn_of_lost_parts(whole: Method, method: Method) -> None:
    for field in (field for field in _ADDITIVE if getattr(method, field)):
        if lost := set(map(name_of, getattr(whole, field))) - set(map(name_of, getattr(method, field))):
            message = "method.%s replaces %s's own %s. To keep that too, write [%s, ...]."
            logging.getLogger(__name__).warning(message, field, whole.name, min(lost), KEEP)


def _pieces(method: Method) -> list[tuple[str, Any]]:
    """Each kernel of a chain, each setting of a record, and each other part, with its field."""
    pieces: list[tuple[str, Any]] = []
    for field, part in ((field, getattr(method, field)) for field in PARTS):
        each = part if field in CHAINS else vars(part).items() if field in RECORDS and part else [part]
        pieces += [(field, piece) for piece in each if piece is not None]
    return pieces


def _part(field: str, value: Any, own: Any = ()) -> Any:
    key = f"method.{field}"
    if field in CHAINS:
        items = value if isinstance(value, list | tuple) else [] if value is None else [value]
        return tuple(part for item in items for part in (own if item == KEEP else [_made(item, key, exports(kernels))]))
    if field in RECORDS:
        return _record(RECORDS[field], value, key)
    if field in _PLAIN:
        return convert(value, _PLAIN[field], key)
    if field in ("advantage", "score") and value is None:
        return None
    if field == "reward":
        return _reward(value, key) if value else None
    if field == "step":
        return _made(value, key, {"trust_region": methods.trust_region}) if value else None
    if field == "prompts":
        return _source(value, key)
    return _made(value, key, exports(rollouts if field == "rollout" else kernels))


def _reward(value: Any, key: str) -> Part:
    """Its judge, if it names one, is opened with the run's rewards."""
    name, settings = named(value, key)
    judge = {"judge": settings.pop("judge")} if "judge" in settings else {}
    function = reward_function(name, settings, key)
    return bind(function, **judge) if judge else function


def _source(value: Any, key: str) -> prompts.PromptSource:
    """An instance, or a class or function that makes one."""

    def is_source(thing: Any) -> bool:
        return isinstance(thing, prompts.PromptSource) and not isinstance(thing, type)

    known = {name: source for name, source in exports(prompts).items() if source is not prompts.PromptSource}
    source: Any = value if is_source(value) else _made(value, key, known)
    if not is_source(source := source if is_source(source) or not callable(source) else source()):
        raise ConfigError(f"{key} is {value!r}. It must name a class with init, draw and observe.")
    return source


def _made(value: Any, key: str, known: Mapping[str, Any]) -> Part:
    """A function with its settings, or an instance of a class with them."""
    part = resolve_part(value, key, known)
    try:
        return part() if isinstance(unbind(part)[0], type) else part
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{key}: {error}") from error


def _record(kind: type, value: Any, key: str) -> Any:
    """A mapping changes some of the preset's settings. True takes them as they are; false and null leave it out."""
    if value is None or value is False or isinstance(value, kind):
        return value or None
    if value is not True and not isinstance(value, Mapping):
        raise ConfigError(
            f"{key} is {value!r}. It must be null, or a mapping with keys from: {', '.join(spec_of(kind).parameters)}."
        )
    settings = checked(kind, {} if value is True else value, key)
    for name in settings.keys() & {"targets", "loss", "weights"}:
        settings[name] = settings[name] and _made(settings[name], f"{key}.{name}", exports(kernels))
    return settings


class UpdateCounts(NamedTuple):
    """The passes over each batch, and the updates in each pass."""

    passes: int
    minibatches: int

    @property
    def total(self) -> int:
        return self.passes * self.minibatches


def update_counts(config: Config, method: Method) -> UpdateCounts:
    """Return the config's counts, falling back to the method's.

    A minibatch takes whole groups, so the method's number is cut to the largest that divides `batch_size`.
    """
    dividing = max(count for count in range(1, method.minibatches + 1) if config.batch_size % count == 0)
    return UpdateCounts(config.passes or method.passes, config.minibatches or dividing)


def updates_per_step(config: Config) -> int:
    """Return the number of updates in each step of the run that the config describes."""
    return update_counts(config, build_method(config.method, warn=False)[0]).total


def warn_if_uncorrected(method: Method, counts: UpdateCounts) -> None:
    """Warn if a policy gradient takes several updates a batch with nothing to correct the later ones."""
    if counts.total == 1 or method.advantage is None or method.needs.off_policy:
        return
    if "old_logp" not in method.needs.loss_arrays:
        message = (
            "%s has no importance ratio, so all but the first of a batch's %d updates are off-policy and uncorrected. "
            "Set passes and minibatches to 1, or choose a surrogate with a ratio, such as clipped."
        )
        logging.getLogger(__name__).warning(message, method.name, counts.total)
