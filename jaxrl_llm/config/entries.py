"""The keys of one entry of `reward`."""

import dataclasses
import math
import os
from typing import Any

from jaxrl_llm import rewards
from jaxrl_llm.config.names import is_function
from jaxrl_llm.config.schema import ModelConfig
from jaxrl_llm.config.values import Name, build, named
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.models.model import Model
from jaxrl_llm.parts import parameters, unbind
from jaxrl_llm.rewards.entries import Gate
from jaxrl_llm.train.run import Run


@dataclasses.dataclass(frozen=True)
class Use:
    """The keys of an entry that are the run's. The rest are the function's or the model's.

    Attributes:
        weight: The total is the weighted sum of the scores. With 0, a reward is only logged, and can be read by
            other rewards.
        label: It is logged as `reward/LABEL`. By default its name.
        gate: Calls it only where an earlier reward did well enough.
        reads: The part of the text that it is given: `response`, `answer` or `thinking`. By default `method.reads`,
            or for a built-in reward the response.
        threads: Calls at once, each with some whole groups.
        step_separator: What ends a step, for a reward of steps. By default `data.step_separator`, or what a process
            model was trained with.
        judge: One of its own, in place of the run's.
    """

    weight: float = 1.0
    label: str | None = None
    gate: Gate | None = None
    reads: str | None = None
    threads: int | None = None
    step_separator: str | None = None
    judge: Name = None

    def __post_init__(self) -> None:
        if not math.isfinite(self.weight):
            raise ConfigError(f"weight is {self.weight}. It must be a finite number.")


@dataclasses.dataclass(frozen=True)
class ModelReward(ModelConfig):
    """A [reward model](rewards.md#reward-models). It also takes the keys of `model`.

    Attributes:
        chat: Whether to apply its chat template. By default as it was trained, or true if that is not recorded.
        system: Its system turn, or `""` for none. By default as it was trained, or none.
        template_args: Variables for its template. By default as it was trained, or none.
        steps: A process model gives the `min`, `product` or `last` of its steps' chances of being right, or scores
            `each`.
        gold: A column to show it, as a last paragraph of the prompt: `Reference answer: ...`.
    """

    chat: bool | None = None
    system: str | None = None
    template_args: dict[str, Any] | None = None
    steps: str = "min"
    gold: str | None = None


USE = tuple(parameters(Use))


def is_model(name: Any) -> bool:
    """A loaded model or a run; or a folder or hub name, where a function's name would be bare or have a colon."""
    if not isinstance(name, str):
        return isinstance(name, Model | Run | os.PathLike)
    return not is_function(name) and name not in rewards.__all__ and ("/" in name or os.path.isdir(name))


def split_entry(entry: Any) -> tuple[Any, Use, dict[str, Any]]:
    name, settings = named(entry, "reward")
    if "judge" in (bound := unbind(name)[1]):  # a bound judge is opened like any other
        name, settings = unbind(name)[0], bound | settings
    return name, build(Use, {key: settings.pop(key) for key in USE if key in settings}, "reward"), settings
