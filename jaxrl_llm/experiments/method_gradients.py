"""Comparing two methods by their gradients on one real batch, and finding the settings that do nothing there.

Every figure comes from a real step of the learner, with one part or one setting changed at a time.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxrl_llm.config.launch import parse_and_connect, prepare
from jaxrl_llm.config.method_config import PARTS, build_method, describe_method
from jaxrl_llm.config.names import forget_files
from jaxrl_llm.config.resume import RunStart
from jaxrl_llm.config.schema import Config, normalised, parse
from jaxrl_llm.config.values import Setting, named
from jaxrl_llm.config.yaml_text import with_values
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.experiments.batch_trials import Trial, first_batch, try_method
from jaxrl_llm.experiments.snapshots import shapes_of
from jaxrl_llm.experiments.stored_run import Keys
from jaxrl_llm.methods.method import Method
from jaxrl_llm.parts import name_of
from jaxrl_llm.rollouts.batch import Batch
from jaxrl_llm.storage.compilation_cache import kept_programs
from jaxrl_llm.training.job import Job
from jaxrl_llm.training.method_validation import check_method

# The parts that act before a batch exists or after its gradient is taken, and so cannot show in that gradient.
_OUTSIDE_THE_GRADIENT = (
    *("prompts", "rollout", "group_size", "reward", "reads", "refill"),
    *("pretraining", "sparsity", "step", "resets", "rater"),
)
_UPDATE_COUNTS = ("passes", "minibatches")
_ROUNDING = 1e-5  # Numbers are taken as equal within this share of the largest coefficient, or of the gradient's norm.
# The batch comes from the starting model at once, and nothing is evaluated or kept.
_ONE_BATCH = {"rollout.lag": 0, "rollout.staleness": 0, "rollout.devices": None, "data.eval": None}
_DROPPED_KEYS = ("output", "eval", "checkpoint", "log", "profile", "callbacks")


@dataclasses.dataclass(frozen=True)
class GradientComparison:
    """How the second of two methods differs from the first on one batch.

    Attributes:
        names: The two methods.
        prompts: The number of prompts in the batch.
        responses: The number of responses.
        tokens: The number of tokens that may be trained on.
        norms: The norm of each method's gradient, which is the mean over the batch's updates.
        cosine: The cosine between the two gradients, or None if one is 0.
        tokens_differing: The share of the tokens whose coefficients differ.
        tokens_differing_beyond_scale: The same, after the best single factor is taken out.
        parts: For each part in which the methods differ, the share of the distance between the gradients that goes
            when the first method takes that part of the second. It is None if the part cannot be changed alone.
        not_compared: The parts that differ, but that no gradient on a fixed batch can show.
        no_effect: For each method, the settings whose other values gave the same coefficients.
        not_tried: For each method, the settings that are in use and could not be tried.
    """

    names: list[str]
    prompts: int
    responses: int
    tokens: int
    norms: list[float]
    cosine: float | None
    tokens_differing: float
    tokens_differing_beyond_scale: float
    parts: dict[str, float | None]
    not_compared: list[str]
    no_effect: list[list[str]]
    not_tried: list[list[str]]

    def text(self) -> str:
        """Return the comparison in words."""
        first, second = self.names
        lines = [f"On one batch of {self.prompts} prompts, {self.responses} responses and {self.tokens:,} tokens:"]
        if self.cosine is None:
            zero = " and ".join(name for name, norm in zip(self.names, self.norms, strict=True) if not norm)
            lines.append(
                f"  The gradient of {zero} is 0. Each group's rewards may be equal, so try a larger batch_size."
            )
        else:
            lines.append(f"  The cosine between the gradients of {first} and {second} is {self.cosine:.4f}.")
            lines.append(f"  The gradient of {second} is {self.norms[1] / self.norms[0]:.4g} times as long.")
        lines.append(
            f"  The coefficient differs at {self.tokens_differing:.0%} of the tokens, and at "
            f"{self.tokens_differing_beyond_scale:.0%} by more than a common factor."
        )
        if self.parts:
            lines += ["", f"If {first} takes one part of {second}, the distance between the gradients:"]
            lines += [f"  {part:<20}{_change_text(share)}" for part, share in self.parts.items()]
        if self.not_compared:
            lines += ["", f"They also differ in {', '.join(self.not_compared)}, which a fixed batch cannot show."]
        for name, idle, untried in zip(self.names, self.no_effect, self.not_tried, strict=True):
            lines += ["", f"Settings of {name} that have no effect on this batch: {', '.join(idle) or 'none'}."]
            if untried:
                lines.append(f"  These could not be tried on a fixed batch: {', '.join(untried)}.")
        return "\n".join(lines)


class _Side(NamedTuple):
    """One of the two methods, with the job that would train it."""

    setting: dict[str, Setting]  # The `method` key.
    job: Job


def compare_methods(first: object, second: object, keys: Keys) -> GradientComparison:
    """Compare two values of the `method` key on the config's first batch."""
    keys = {key: value for key, value in normalised(keys).items() if key not in _DROPPED_KEYS}
    keys = with_values(keys, list(_ONE_BATCH.items()))
    config = parse_and_connect(keys)
    settings = [_with_configured_settings(method, config) for method in (first, second)]
    methods = [build_method(setting, warn=False)[0] for setting in settings]
    sampler = _which_samples(*methods)
    if methods[sampler].needs.rollout.samples and config.rollout.group_size is None:
        keys = with_values(keys, [("rollout.group_size", methods[sampler].group_size)])
    with kept_programs():
        sides = [_side(setting, keys) for setting in settings]
        trained = [shapes_of(side.job.task.model.decoder.abstract_params()) for side in sides]
        if trained[0] != trained[1]:
            raise _incomparable(methods[0], methods[1], "they train different heads")
        return _compared(sides[0], sides[1], first_batch(sides[sampler].job))


def _with_configured_settings(method: object, config: Config) -> dict[str, Setting]:
    """Return a method as a mapping. A bare name that is the config's own method gets the config's settings."""
    name, settings = named(method, "method")
    configured_name, configured = named(config.method, "method", default="grpo")
    return {"name": name} | (configured if name == configured_name and isinstance(method, str) else settings)


def _which_samples(first: Method, second: Method) -> int:
    """Return which of the methods, 0 or 1, makes a batch that serves both. Raise `ConfigError` if neither does."""
    if first.form != second.form:
        raise _incomparable(first, second, f"the first trains on {first.form} and the second on {second.form}")
    parts = [describe_method(method) for method in (first, second)]
    if parts[0]["reward"] != parts[1]["reward"]:
        raise _incomparable(first, second, "they score responses by different rewards")
    if parts[0]["rollout"] == parts[1]["rollout"]:
        return 0
    is_plain = [method.needs.rollout.plain_sampling for method in (first, second)]
    if any(is_plain) and first.needs.rollout.samples and second.needs.rollout.samples:
        return int(is_plain[0] and not is_plain[1])
    rollouts = f"{name_of(first.rollout)} and {name_of(second.rollout)}"
    raise _incomparable(first, second, f"they make their responses in different ways, by {rollouts}")


def _incomparable(first: Method, second: Method, reason: str) -> ConfigError:
    return ConfigError(
        f"No one batch can compare {first.name} and {second.name}, since {reason}. Choose two methods that are alike "
        "in that, or leave out --on to compare their parts."
    )


def _side(setting: dict[str, Setting], keys: Keys) -> _Side:
    forget_files()
    keys = keys | {"method": setting}
    if not build_method(setting, warn=False)[0].needs.reference:
        keys["reference"] = None
    config = parse(keys)
    return _Side(setting, prepare(config, keys, RunStart.of(config), None).job)


def _compared(first: _Side, second: _Side, batch: Batch) -> GradientComparison:
    sides = (first, second)
    trials = [try_method(side.job, side.job.method, side.job.updates, batch, with_gradient=True) for side in sides]
    norms = [math.sqrt(_dot(trial.gradient, trial.gradient)) for trial in trials]
    cosine = _dot(trials[0].gradient, trials[1].gradient) / math.prod(norms) if all(norms) else None

    output = "values" if first.job.task.model.decoder.classifies else "logp"
    own, other = (trial.slopes[output][batch.mask] for trial in trials)
    factor = own @ other / (own @ own) if own.any() and other.any() else 1.0
    differing = _differing_parts(first.job.method, second.job.method)
    tried = [list(_tried_settings(side, trial, batch)) for side, trial in zip(sides, trials, strict=True)]
    names = [side.job.method.name for side in sides]
    return GradientComparison(
        names=names if names[0] != names[1] else [f"the first {names[0]}", f"the second {names[1]}"],
        prompts=len(batch.examples),
        responses=int(batch.mask.any(-1).sum()),
        tokens=int(batch.mask.sum()),
        norms=norms,
        cosine=cosine,
        tokens_differing=float(_differs(own, other).mean()),
        tokens_differing_beyond_scale=float(_differs(factor * own, other).mean()),
        parts=_distance_by_part(first.job, second.job, trials, batch),
        not_compared=[part for part in differing if part in _OUTSIDE_THE_GRADIENT and part != "group_size"],
        no_effect=[[setting for setting, has_effect in results if has_effect is False] for results in tried],
        not_tried=[[setting for setting, has_effect in results if has_effect is None] for results in tried],
    )


def _distance_by_part(first: Job, second: Job, trials: Sequence[Trial], batch: Batch) -> dict[str, float | None]:
    """Return the share of the distance between the gradients that each part of the second method removes."""
    target = trials[1].gradient
    distance = _distance(trials[0].gradient, target)
    parts = _differing_parts(first.method, second.method)
    parts = [part for part in parts if part not in (*_OUTSIDE_THE_GRADIENT, *_UPDATE_COUNTS)]
    counts = {name: getattr(second.updates, name) for name in _UPDATE_COUNTS}
    parts += [name for name, count in counts.items() if count != getattr(first.updates, name)]
    if distance <= _ROUNDING * math.sqrt(_dot(target, target)):
        return dict.fromkeys(parts, 0.0)

    job = dataclasses.replace(first, reference=first.reference or second.reference)
    shares: dict[str, float | None] = {}
    for part in parts:
        method = first.method if part in counts else _variant(first, {part: getattr(second.method, part)})
        updates = dataclasses.replace(first.updates, **{part: counts[part]}) if part in counts else first.updates
        shares[part] = None
        if method:
            gradient = try_method(job, method, updates, batch, with_gradient=True).gradient
            shares[part] = 1 - _distance(gradient, target) / distance
    return shares


def _tried_settings(side: _Side, trial: Trial, batch: Batch) -> Iterator[tuple[str, bool | None]]:
    """Yield each of the preset's settings that is in use, and whether it has an effect. None means not tried."""
    method, description = build_method(side.setting, warn=False)
    for key, value in description.items():
        if key == "name" or key in PARTS or not value:  # A setting that is 0, false or null is off.
            continue
        has_effect = None
        for other in _other_values(value):
            variant = _with_setting(side, method, key, other)
            if variant and not has_effect:
                slopes = try_method(side.job, variant, side.job.updates, batch, with_gradient=False).slopes
                has_effect = any(_differs(old, slopes.get(name, 0 * old)).any() for name, old in trial.slopes.items())
        yield f"{key}={value}", has_effect


def _other_values(value: object) -> list[object]:
    """Return a lower and a higher value for a setting, or none if it is not a number."""
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [value // 2, value * 2]
    return [value / 2, value * 2] if isinstance(value, float) else []


def _with_setting(side: _Side, method: Method, key: str, value: object) -> Method | None:
    """Return the job's method with another value of a setting, or None if that cannot be tried on a fixed batch."""
    try:
        varied = build_method(side.setting | {key: value}, warn=False)[0]
    except ValueError:  # The value is out of range.
        return None
    parts = _differing_parts(method, varied)
    if not set(parts).isdisjoint((*_OUTSIDE_THE_GRADIENT, *_UPDATE_COUNTS)):
        return None
    return _variant(side.job, {part: getattr(varied, part) for part in parts})


def _variant(job: Job, parts: dict[str, object]) -> Method | None:
    """Return the job's method with some parts replaced, or None if the job could not train that."""
    prompts, responses, tokens = job.minibatch_shape
    try:
        method = job.method.replace(**parts)
        check_method(method, (prompts, max(job.group_size, responses), tokens), job.reward_count)
    except ValueError:
        return None
    networks = [method.critic and method.critic.network for method in (job.method, method)]
    return method if networks[0] == networks[1] and method.heads == job.method.heads else None


def _differing_parts(first: Method, second: Method) -> list[str]:
    own, other = describe_method(first), describe_method(second)
    return [part for part in PARTS if own[part] != other[part]]


def _differs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return where two arrays of coefficients differ by more than rounding."""
    return ~np.isclose(first, second, rtol=0, atol=_ROUNDING * max(np.abs(first).max(), np.abs(second).max()))


def _dot(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> float:
    return sum(float((own * other).sum(dtype=np.float64)) for own, other in zip(first, second, strict=True))


def _distance(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> float:
    squares = (np.square(own - other).sum(dtype=np.float64) for own, other in zip(first, second, strict=True))
    return math.sqrt(sum(squares))


def _change_text(share: float | None) -> str:
    if share is None:
        return "is not known, since this part cannot be changed alone"
    if abs(share) <= _ROUNDING:
        return "stays the same"
    amount = f"{abs(share):.0%}" if abs(share) >= 0.01 else "under 1%"
    return f"{'falls' if share > 0 else 'grows'} by {amount}"
