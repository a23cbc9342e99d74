"""`optimizer.learning_rate`: a number or a schedule, which must not spend the end of a run at 0."""

import logging
import math
from collections.abc import Callable, Mapping
from typing import Any

import optax

from jaxrl_llm.config.names import functions, resolve
from jaxrl_llm.config.values import checked, convert, named
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.parts import parameters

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
    lengths = {setting: horizon for setting in _LENGTHS if setting in parameters(schedule)}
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
