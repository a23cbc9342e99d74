"""`optimizer.learning_rate`: a number or a schedule, which must not spend the end of a run at 0.

The `optimizer` key: any Optax optimizer, with any Optax schedule as its learning rate.
"""

import dataclasses
import logging
import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import jax
import optax
import optax.contrib

from jaxrl_llm.config.names import describe, functions, resolve
from jaxrl_llm.config.values import Name, checked, convert, named
from jaxrl_llm.errors import ConfigError, summary
from jaxrl_llm.methods.method import Method
from jaxrl_llm.models.network import Params
from jaxrl_llm.parts import spec_of, unbind
from jaxrl_llm.training.optimizer import NEED_LAYERS_APART, Optimizer, per_layer

KEY = "optimizer.learning_rate"
_LENGTHS = ("decay_steps", "transition_steps")

Schedule = Callable[[int], Any]


def build_learning_rate(value: Any, horizon: int) -> float | Schedule:
    """Return the number or the schedule. A schedule whose length is left out spans `horizon` updates."""
    if callable(value):
        return value
    if not isinstance(value, Mapping):
        if not 0 <= (rate := convert(value, float, KEY)) < math.inf:
            raise ConfigError(f"{KEY} is {rate}. It must be 0 or more.")
        return rate
    name, settings = named(value, KEY)
    schedule = resolve(name, KEY, {n: f for n, f in functions(optax.schedules).items() if "inject" not in n})
    lengths = {setting: horizon for setting in _LENGTHS if setting in spec_of(schedule).parameters}
    return schedule(**lengths | checked(schedule, settings, KEY))


def must_stretch(schedule: Schedule | None, horizon: int, updates: int) -> bool:
    """Return whether a run has been lengthened from `horizon` to `updates`, past where its schedule reaches 0."""
    return schedule is not None and updates > horizon and _ends_at_zero(schedule, updates - 1)


def check_reaches_the_end(schedule: Schedule | None, updates: int, per_step: int) -> None:
    """Refuse a schedule that falls to 0 before the last of a run's `updates`."""
    last = updates - 1 - updates // 1000  # in float32, a long cosine rounds to 0 just before its end
    if schedule is not None and _ends_at_zero(schedule, last):
        raise ConfigError(
            f"{KEY} falls to 0 before the run ends, so its last updates would change nothing. The policy takes "
            f"{updates} updates, {per_step} a step. Make the schedule that long, end it above 0, or lower steps. "
            "To train on from a finished run with another schedule, start a new run from its model."
        )


def warn_of_stretching(first_steps: int, steps: int) -> None:
    message = "%s would be 0 after step %d, where this run was first to end. Its schedule now spans all %d steps."
    logging.getLogger(__name__).warning(message, KEY, first_steps, steps)


def _ends_at_zero(schedule: Schedule, update: int) -> bool:
    """A warm-up's first 0 does not count, and nor does a rate that was always 0, which freezes a model on purpose."""
    if float(schedule(update)) > 0 or float(schedule(update + 1)) > 0:
        return False
    return any(float(schedule(2**power // 2)) > 0 for power in range(update.bit_length() + 1))


SUPERVISED_RATE = 1e-5
POLICY_RATE = 1e-6  # for reinforcement learning and preferences
LORA_FACTOR = 10  # by which an adapter's best rate exceeds that of the whole model
# These find their own step size, which `learning_rate` only multiplies or caps. The values are their authors'.
_SELF_TUNING = dict.fromkeys(("adadelta", "cocob", "dadapt_adamw", "dog", "dowg", "momo", "prodigy"), 1.0)
_SELF_TUNING |= {"momo_adam": 0.01}


@dataclasses.dataclass(frozen=True)
class OptimizerConfig:
    """Any other key is an argument of the [optimizer](config.md#optimizer), with Optax's default.

    Attributes:
        name: Any optimizer of `optax` or `optax.contrib`. From Python also a ready `GradientTransformation`.
        learning_rate: A number, or any schedule of Optax's with its arguments. The default
            [suits the job](config.md#the-default-learning-rate).
        weight_decay: For an optimizer that has one, whatever Optax's default is.
        max_grad_norm: The gradient is clipped to this norm. `null`, the default for a ready transformation, turns
            that off.
    """

    name: Name = "adamw"
    learning_rate: Annotated[Any, "number or name"] = None
    weight_decay: float = 0.0
    max_grad_norm: float | None = 1.0


def with_default_rate(value: Any, method: Method, lora: bool) -> Any:
    """Return the `optimizer` key with a learning rate that suits the job, if it takes one and has none."""
    name, settings = named(value, "optimizer", default=OptimizerConfig.name)
    factory = _factory(name)
    if not callable(factory) or (parameter := spec_of(factory).parameters.get("learning_rate")) is None:
        return value
    if settings.get("learning_rate") is not None or ("learning_rate" in settings and parameter.default is None):
        return value  # some optimizers take null for no scaling
    rate = SUPERVISED_RATE if _is_supervised(method) else POLICY_RATE
    rate = float(f"{rate * LORA_FACTOR:g}") if lora else rate
    return {"name": name} | settings | {"learning_rate": own_rate(value) or rate}


def own_rate(value: Any) -> float | None:
    """Return the default learning rate of an optimizer that finds its own step size, or None for any other."""
    function = unbind(_factory(named(value, "optimizer", default=OptimizerConfig.name)[0]))[0]
    known = functions(optax.contrib, optax)
    return next((rate for name, rate in _SELF_TUNING.items() if known.get(name) is function), None)


def _is_supervised(method: Method) -> bool:
    """Return whether the method fits given targets: tokens, a teacher's distribution, or a head's labels."""
    imitates = method.advantage is None and method.score is None
    return method.heads is not None or (imitates and (method.form != "prompts" or method.divergence is not None))


def optax_weight_decay(value: Any) -> float | None:
    """Return the weight decay that Optax would give the optimizer unasked, or None if it is not one of Optax's."""
    factory = _factory(named(value, "optimizer", default=OptimizerConfig.name)[0])
    if unbind(factory)[0] not in functions(optax.contrib, optax).values():
        return None
    decay = spec_of(factory).parameters.get("weight_decay")
    return decay.default if decay and isinstance(decay.default, float) else None


def _factory(name: Any) -> Any:
    known = {n: f for n, f in functions(optax.contrib, optax).items() if "learning_rate" in spec_of(f).parameters}
    return resolve(name, "optimizer", known)


def build_optimizer(value: Any, horizon: int, params: Params) -> tuple[Optimizer, dict[str, Any]]:
    """The optimizer, tried on the abstract `params`, and its description.

    `value` has been through `with_default_rate`. A schedule whose length is left out spans `horizon` updates. A ready
    transformation is used as it is, with no clipping unless that is asked for.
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
    make = (lambda: factory) if ready else factory
    if optax_weight_decay(value):
        settings.setdefault("weight_decay", OptimizerConfig.weight_decay)
    description = describe({"name": name} | settings | {"max_grad_norm": clip})
    if ready:
        description["name"] = _behaviour(factory)
    if callable(schedule := settings.get("learning_rate")):
        description["learning_rate"] = f"<schedule {[f'{float(schedule(10**power // 10)):.4g}' for power in range(7)]}>"
    if "muon_weight_dimension_numbers" in spec_of(make).parameters:
        settings.setdefault(
            "muon_weight_dimension_numbers", _stacked_matrices if "layers" in params.get("network", params) else None
        )
    settings = checked(make, settings, "optimizer", also=("max_grad_norm",))
    try:
        rate = None
        if settings.get("learning_rate") is not None:
            settings["learning_rate"] = rate = build_learning_rate(settings["learning_rate"], horizon)
        transformation = make(**settings)
        if unbind(make)[0] in NEED_LAYERS_APART:
            transformation = per_layer(transformation)
        optimizer = Optimizer(transformation, clip, rate if rate is None or callable(rate) else lambda _: rate)
        scalar = jax.ShapeDtypeStruct((), "float32")
        jax.eval_shape(optimizer.apply, params, jax.eval_shape(optimizer.init, params), params, scalar, scalar)
    except ConfigError:
        raise
    except Exception as error:  # Optax checks little, so a wrong setting may surface as anything
        raise ConfigError(f"optimizer {description} cannot be used ({summary(error)}). Check its settings.") from error
    return optimizer, description


def _behaviour(transformation: optax.GradientTransformation) -> str:
    """A ready transformation hides its settings, so it is known by where a few updates take a small vector."""
    optimizer, params = Optimizer(transformation), {"probe": jax.numpy.array([1.0, -3.0])}
    try:
        state, changes = optimizer.init(params), []
        for size in (0.1, -2.0, 0.5):
            update, state = transformation.update({"probe": size * params["probe"]}, state, params)
            changes.append(f"{update['probe'].sum():.4g}")
    except Exception:  # it may need the model's own tree, as a mask does
        return "<transformation>"
    return f"<transformation with updates {', '.join(changes)}>"


def _stacked_matrices(params: Params) -> Any:
    """Muon is for the layers' matrices. By itself it would take whatever has two axes: embeddings and stacked norms."""
    return jax.tree.map(
        lambda leaf: optax.contrib.MuonDimensionNumbers(leaf.ndim - 1, leaf.ndim - 2) if leaf.ndim > 2 else None, params
    )
