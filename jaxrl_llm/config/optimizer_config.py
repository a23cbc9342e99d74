"""The `optimizer` key: any Optax optimizer, whose learning rate is a number or any Optax schedule.

`schedule` and `warmup` turn a number into one of the usual schedules.
This file also picks the default learning rate, and refuses a schedule that reaches 0 before the run ends.
"""

import dataclasses
import logging
import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import jax
import optax
import optax.contrib

from jaxrl_llm.config.names import Description, describe, functions, resolve
from jaxrl_llm.config.values import Name, Setting, build, checked, convert, named
from jaxrl_llm.errors import ConfigError, suggest, summary
from jaxrl_llm.methods.method import Method
from jaxrl_llm.models.network import Params
from jaxrl_llm.parts import Part, spec_of, unbind
from jaxrl_llm.training.optimizer import NEED_LAYERS_APART, Optimizer, per_layer

KEY = "optimizer.learning_rate"
SUPERVISED_RATE = 1e-5
POLICY_RATE = 1e-6  # For reinforcement learning and preference methods.
LORA_FACTOR = 10  # An adapter's best rate is this many times that of the whole model.
# These optimizers find their own step size, which `learning_rate` only scales or caps. The values are their authors'.
_SELF_TUNING = dict.fromkeys(("adadelta", "cocob", "dadapt_adamw", "dog", "dowg", "momo", "prodigy"), 1.0)
_SELF_TUNING |= {"momo_adam": 0.01}
_LENGTH_SETTINGS = ("decay_steps", "transition_steps")  # The names under which Optax's schedules take their length.

_SCHEDULE_KEYS = ("schedule", "warmup")

Schedule = Callable[[int], Any]

# What each value of `schedule` does after the warm-up, given the peak rate and the number of updates that are left.
_DECAYS: dict[str, Callable[[float, int], Schedule]] = {
    "constant": lambda peak, _: optax.constant_schedule(peak),
    "linear": lambda peak, updates: optax.linear_schedule(peak, 0.0, updates),
    "cosine": optax.cosine_decay_schedule,
}


@dataclasses.dataclass(frozen=True)
class OptimizerConfig:
    """Any other key is an argument of the [optimizer](config.md#optimizer), and has Optax's default.

    Attributes:
        name: Any optimizer of `optax` or `optax.contrib`. From Python it may also be a `GradientTransformation`.
        learning_rate: A number, or any Optax schedule with its arguments. The default
            [depends on the job](config.md#the-default-learning-rate).
        schedule: How a `learning_rate` that is a number [changes](config.md#learning-rate-schedules) after the
            warm-up. It stays `constant`, or decays to 0 by the end of the run along a `linear` or `cosine` curve.
        warmup: The length of a linear warm-up to `learning_rate`: a share of the run, such as 0.1, or a whole number
            of updates.
        weight_decay: The weight decay of an optimizer that has one. This default replaces Optax's.
        max_grad_norm: The gradient is clipped to this norm. `null` turns clipping off, and is the default for a
            `GradientTransformation`.
    """

    name: Name = "adamw"
    learning_rate: Annotated[Any, "number or name"] = None
    schedule: str = "constant"
    warmup: float = 0.0
    weight_decay: float = 0.0
    max_grad_norm: float | None = 1.0

    def __post_init__(self) -> None:
        if self.schedule not in _DECAYS:
            raise ConfigError(f"schedule is {self.schedule!r}. {suggest(self.schedule, _DECAYS)}")
        if not (0 <= self.warmup < 1 or (self.warmup >= 1 and float(self.warmup).is_integer())):
            raise ConfigError(
                f"warmup is {self.warmup:g}. It must be a share of the run below 1, or a whole number of updates."
            )

    def scheduled(self, peak: float, horizon: int) -> Schedule:
        """Return the schedule that warms up to `peak`, and whose decay reaches 0 just after `horizon` updates.

        The warm-up starts one increment above 0, so that the first update is not wasted.
        """
        warmup = int(self.warmup)
        if self.warmup < 1:
            warmup = min(math.ceil(round(self.warmup * horizon, 6)), horizon - 1)  # Unrounded, 0.07 * 100 would be 8.
        decay = _DECAYS[self.schedule](peak, max(horizon - warmup, 1))
        if not warmup:
            return decay
        return optax.join_schedules([optax.linear_schedule(peak / (warmup + 1), peak, warmup), decay], [warmup])


def with_default_rate(value: object, method: Method, lora: bool) -> object:
    """Return the `optimizer` key with a learning rate that suits the job, if the optimizer takes one and has none."""
    name, settings = named(value, "optimizer", default=OptimizerConfig.name)
    factory = _factory(name)
    parameter = spec_of(factory).parameters.get("learning_rate") if callable(factory) else None
    if parameter is None or settings.get("learning_rate") is not None:
        return value
    if "learning_rate" in settings and parameter.default is None:
        return value  # For this optimizer, null means no scaling.
    rate = SUPERVISED_RATE if _is_supervised(method) else POLICY_RATE
    if lora:
        rate = float(f"{rate * LORA_FACTOR:g}")  # Formatting drops the product's rounding error.
    return {"name": name} | settings | {"learning_rate": _self_tuning_rate(factory) or rate}


def optax_weight_decay(value: object) -> float | None:
    """Return the weight decay that Optax would give the optimizer unasked, or None if it is not one of Optax's."""
    factory = _factory(named(value, "optimizer", default=OptimizerConfig.name)[0])
    if unbind(factory)[0] not in functions(optax.contrib, optax).values():
        return None
    decay = spec_of(factory).parameters.get("weight_decay")
    return decay.default if decay and isinstance(decay.default, float) else None


def build_optimizer(value: object, horizon: int, params: Params) -> tuple[Optimizer, Description]:
    """Return the optimizer and its description, after tracing an update on the abstract `params`.

    `value` has been through `with_default_rate`. A schedule whose length is left out spans `horizon` updates. A
    `GradientTransformation` is used as it is, with no clipping unless `max_grad_norm` is set.
    """
    name, settings = named(value, "optimizer", default=OptimizerConfig.name)
    factory = _factory(name)
    ready = isinstance(factory, optax.GradientTransformation)
    clip = settings.pop("max_grad_norm", None if ready else OptimizerConfig.max_grad_norm)
    clip = convert(clip, float | None, "optimizer.max_grad_norm")
    if clip is not None and not 0 < clip < math.inf:
        raise ConfigError(f"optimizer.max_grad_norm is {clip}. Set it above 0, or to null for no clipping.")
    if not ready and not callable(factory):
        raise ConfigError(f"optimizer is {name!r}. Give an Optax optimizer or its name, such as adamw.")
    if optax_weight_decay(value):
        settings.setdefault("weight_decay", OptimizerConfig.weight_decay)

    make = (lambda: factory) if ready else factory
    shape = _take_schedule_keys(make, settings)

    description = describe({"name": name} | settings | shape | {"max_grad_norm": clip})
    if ready:
        description["name"] = _describe_transformation(factory)
    if callable(settings.get("learning_rate")):
        description["learning_rate"] = _describe_schedule(settings["learning_rate"])

    if "muon_weight_dimension_numbers" in spec_of(make).parameters:
        has_stacked_layers = "layers" in params.get("network", params)
        settings.setdefault("muon_weight_dimension_numbers", _stacked_matrices if has_stacked_layers else None)
    settings = checked(make, settings, "optimizer", also=("max_grad_norm", *_SCHEDULE_KEYS))
    try:
        schedule = None
        if settings.get("learning_rate") is not None:
            rate = _learning_rate(settings["learning_rate"], horizon)
            if shape and not callable(rate):
                rate = OptimizerConfig(**shape).scheduled(rate, horizon)
            settings["learning_rate"] = rate
            schedule = rate if callable(rate) else lambda _: rate
        transformation = make(**settings)
        if unbind(make)[0] in NEED_LAYERS_APART:
            transformation = per_layer(transformation)
        optimizer = Optimizer(transformation, clip, schedule)
        scalar = jax.ShapeDtypeStruct((), "float32")
        jax.eval_shape(optimizer.apply, params, jax.eval_shape(optimizer.init, params), params, scalar, scalar)
    except ConfigError:
        raise
    except Exception as error:  # Optax checks little, so a wrong setting may raise anything.
        raise ConfigError(f"optimizer {description} cannot be used ({summary(error)}). Check its settings.") from error
    return optimizer, description


def must_extend(schedule: Schedule | None, horizon: int, updates: int) -> bool:
    """Return whether a run has been lengthened from `horizon` to `updates`, past where its schedule reaches 0."""
    return schedule is not None and updates > horizon and _ends_at_zero(schedule, updates - 1)


def check_reaches_the_end(schedule: Schedule | None, updates: int, per_step: int) -> None:
    """Raise `ConfigError` if the schedule falls to 0 before the last of a run's `updates`."""
    last = updates - 1 - updates // 1000  # In float32, a long cosine rounds to 0 just before its end.
    if schedule is not None and _ends_at_zero(schedule, last):
        raise ConfigError(
            f"{KEY} falls to 0 before the run ends, so its last updates would change nothing. The policy takes "
            f"{updates} updates, {per_step} a step. Make the schedule that long, end it above 0, or lower steps. "
            "To train on from a finished run with another schedule, start a new run from its model."
        )


def warn_of_extension(first_steps: int, steps: int) -> None:
    """Warn that the schedule was extended from `first_steps` to `steps`."""
    message = "%s would be 0 after step %d, where this run was first to end. Its schedule now spans all %d steps."
    logging.getLogger(__name__).warning(message, KEY, first_steps, steps)


def _take_schedule_keys(factory: Part, settings: dict[str, Setting]) -> dict[str, Setting]:
    """Remove `schedule` and `warmup` from the settings, and return those of them that are not at their defaults.

    A user's own optimizer that takes an argument of either name keeps it.
    """
    spec = spec_of(factory)
    ours = [key for key in _SCHEDULE_KEYS if key in settings and key not in spec.parameters and not spec.takes_anything]
    config = build(OptimizerConfig, {key: settings.pop(key) for key in ours}, "optimizer")
    shape = {key: getattr(config, key) for key in ours if getattr(config, key) != getattr(OptimizerConfig, key)}
    rate = settings.get("learning_rate")
    if shape and (rate is None or callable(rate) or isinstance(rate, Mapping)):
        key = f"optimizer.{min(shape)}"
        raise ConfigError(f"{key} is set, but it shapes a rate that is one number, and {KEY} is not. Leave {key} out.")
    return shape


def _ends_at_zero(schedule: Schedule, update: int) -> bool:
    """Return whether the schedule has fallen to 0 at `update`.

    The 0 that starts a warm-up does not count. Nor does a rate that was always 0, which freezes a model on purpose.
    """
    if float(schedule(update)) > 0 or float(schedule(update + 1)) > 0:
        return False
    return any(float(schedule(2**power // 2)) > 0 for power in range(update.bit_length() + 1))


def _is_supervised(method: Method) -> bool:
    """Return whether the method fits given targets: tokens, a teacher's distribution, or a head's labels."""
    imitates = method.advantage is None and method.score is None
    return method.heads is not None or (imitates and (method.form != "prompts" or method.divergence is not None))


def _stacked_matrices(params: Params) -> object:
    """Return Muon's axes for the layers' matrices, which are stacked and so have three or more axes.

    By default Muon would take every array with two axes, which here means the embeddings and the stacked norms.
    The experts' biases and a recurrent layer's convolution have three axes or more too, but are no matrices.
    """

    def axes(path: jax.tree_util.KeyPath, leaf: jax.Array) -> optax.contrib.MuonDimensionNumbers | None:
        name = jax.tree_util.keystr(path, simple=True)
        is_stacked = jax.tree_util.DictKey("layers") in path  # A vision tower's convolution is not.
        is_matrix = is_stacked and leaf.ndim > 2 and not name.endswith(("_bias", "_conv"))
        return optax.contrib.MuonDimensionNumbers(leaf.ndim - 1, leaf.ndim - 2) if is_matrix else None

    return jax.tree.map_with_path(axes, params)


def _factory(name: object) -> Setting:
    """Return the function that makes the named optimizer, or a ready `GradientTransformation` as it is."""
    candidates = functions(optax.contrib, optax).items()
    optimizers = {key: function for key, function in candidates if "learning_rate" in spec_of(function).parameters}
    return resolve(name, "optimizer", optimizers)


def _self_tuning_rate(factory: Part) -> float | None:
    """Return the default learning rate of an optimizer that finds its own step size, or None for any other."""
    function, _ = unbind(factory)
    in_optax = functions(optax.contrib, optax)
    return next((rate for name, rate in _SELF_TUNING.items() if in_optax.get(name) is function), None)


def _learning_rate(value: object, horizon: int) -> float | Schedule:
    """Return the number or the schedule. A schedule whose length is left out spans `horizon` updates."""
    if callable(value):
        return value
    if not isinstance(value, Mapping):
        rate = convert(value, float, KEY)
        if not 0 <= rate < math.inf:
            raise ConfigError(f"{KEY} is {rate}. It must be 0 or more.")
        return rate
    name, settings = named(value, KEY)
    schedules = {key: function for key, function in functions(optax.schedules).items() if "inject" not in key}
    schedule = resolve(name, KEY, schedules)
    lengths = {setting: horizon for setting in _LENGTH_SETTINGS if setting in spec_of(schedule).parameters}
    return schedule(**lengths | checked(schedule, settings, KEY))


def _describe_schedule(schedule: Schedule) -> str:
    """Describe a schedule that is a Python function by its values at updates 0, 1, 10, and so on up to 100,000."""
    rates = [f"{float(schedule(10**power // 10)):.4g}" for power in range(7)]
    return f"<schedule {rates}>"


def _describe_transformation(transformation: optax.GradientTransformation) -> str:
    """Describe a `GradientTransformation`, which hides its settings, by three updates of a small vector."""
    params = {"probe": jax.numpy.array([1.0, -3.0])}
    changes = []
    try:
        state = Optimizer(transformation).init(params)
        for size in (0.1, -2.0, 0.5):
            update, state = transformation.update({"probe": size * params["probe"]}, state, params)
            changes.append(f"{update['probe'].sum():.4g}")
    except Exception:  # The transformation may need the model's own tree, as a mask does.
        return "<transformation>"
    return f"<transformation with updates {', '.join(changes)}>"
