"""The `optimizer` key: any Optax optimizer, with any Optax schedule as its learning rate."""

import dataclasses
import inspect
import math
from collections.abc import Mapping
from typing import Annotated, Any

import jax
import optax
import optax.contrib

from jaxrl_llm.config.names import describe, resolve
from jaxrl_llm.config.values import Name, checked, convert, named
from jaxrl_llm.errors import ConfigError, summary
from jaxrl_llm.models.network import Params
from jaxrl_llm.parts import parameters, unbind
from jaxrl_llm.train.optimizer import Optimizer

_HORIZONS = ("decay_steps", "transition_steps")


@dataclasses.dataclass(frozen=True)
class OptimizerConfig:
    """Any other key is an argument of the [optimizer](config.md#optimizer), with Optax's default.

    Attributes:
        name: Any optimizer of `optax` or `optax.contrib`. From Python also a ready `GradientTransformation`.
        learning_rate: A number, or any schedule of Optax's with its arguments.
        weight_decay: For an optimizer that has one.
        max_grad_norm: The gradient is clipped to this norm. `null`, the default for a ready transformation, turns
            that off.
    """

    name: Name = "adamw"
    learning_rate: Annotated[Any, "number or name"] = 1e-6
    weight_decay: float = 0.0
    max_grad_norm: float | None = 1.0


def _functions(*modules: Any) -> dict[str, Any]:
    return {name: f for module in modules for name, f in vars(module).items() if inspect.isfunction(f)}


def optax_weight_decay(value: Any) -> float | None:
    """Return the weight decay that Optax would give the optimizer unasked, or None if it is not one of Optax's."""
    factory = _factory(named(value, "optimizer", default=OptimizerConfig.name)[0])
    if unbind(factory)[0] not in _functions(optax.contrib, optax).values():
        return None
    decay = parameters(factory).get("weight_decay")
    return decay.default if decay and isinstance(decay.default, float) else None


def _factory(name: Any) -> Any:
    known = {n: f for n, f in _functions(optax.contrib, optax).items() if "learning_rate" in parameters(f)}
    return resolve(name, "optimizer", known)


def build_optimizer(value: Any, horizon: int, params: Params) -> tuple[Optimizer, dict[str, Any]]:
    """The optimizer, tried on the abstract `params`, and its description.

    A schedule whose length is left out spans `horizon` updates. A ready transformation is used as it is, with no
    clipping unless that is asked for.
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
    if "learning_rate" in parameters(make):
        settings.setdefault("learning_rate", OptimizerConfig.learning_rate)
    description = describe({"name": name} | settings | {"max_grad_norm": clip})
    if ready:
        description["name"] = _behaviour(factory)
    if callable(schedule := settings.get("learning_rate")):
        description["learning_rate"] = f"<schedule {[f'{float(schedule(10**power // 10)):.4g}' for power in range(7)]}>"
    if "muon_weight_dimension_numbers" in parameters(make):
        settings.setdefault(
            "muon_weight_dimension_numbers", _stacked_matrices if "layers" in params.get("network", params) else None
        )
    settings = checked(make, settings, "optimizer", also=("max_grad_norm",))
    try:
        rate = None
        if settings.get("learning_rate") is not None:
            settings["learning_rate"] = rate = _learning_rate(settings["learning_rate"], horizon)
        optimizer = Optimizer(make(**settings), clip, rate if rate is None or callable(rate) else lambda _: rate)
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


def _learning_rate(value: Any, horizon: int) -> Any:
    key = "optimizer.learning_rate"
    if callable(value):
        return value
    if not isinstance(value, Mapping):
        if not 0 <= (rate := convert(value, float, key)) < math.inf:
            raise ConfigError(f"{key} is {rate}. It must be 0 or more.")
        return rate
    name, settings = named(value, key)
    schedule = resolve(name, key, {n: f for n, f in _functions(optax.schedules).items() if "inject" not in n})
    lengths = {setting: horizon for setting in _HORIZONS if setting in parameters(schedule)}
    return schedule(**lengths | checked(schedule, settings, key))
