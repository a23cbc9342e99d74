"""This module runs environments that have Gymnasium's interface, and whose observations are text or images."""

import dataclasses
import re
import reprlib
from collections.abc import Callable
from typing import Any

import numpy as np
import PIL.Image

from jaxrl_llm.data.chat_templates import Prompt
from jaxrl_llm.data.transcripts import Observation, Step
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.rewards.response_text import answer_part
from jaxrl_llm.rollouts.adapters.extras import import_extra
from jaxrl_llm.rollouts.adapters.own_prompts import OwnPrompts, opening
from jaxrl_llm.rollouts.observations import content_parts, read_observation


@dataclasses.dataclass(kw_only=True)
class Gymnasium(OwnPrompts):
    """An environment with Gymnasium's `reset` and `step`. Its action is the policy's turn, without any thinking.

    Attributes:
        id: The id that `gymnasium.make` takes. `module:Name-v0` first imports the module that registers the id.
        make: A class or function that makes the environment, in place of `id`. It does not need Gymnasium.
        args: The arguments of the environment's constructor.
        columns: The data's columns that `reset` receives in its `options`.
        wrapped: The environment that was made, which rewards receive in `environments`.
    """

    id: str | None = None
    make: Callable[..., Any] | None = None
    args: dict[str, Any] = dataclasses.field(default_factory=dict)
    columns: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if (self.id is None) == (self.make is None):
            raise ConfigError("Gymnasium needs one of environment.id and environment.make. Set exactly one.")
        self.wrapped: Any
        if self.make is not None:
            self.wrapped = self.make(**self.args)
        else:  # The checker would warn of each turn that is not in a `Text` space's small default alphabet.
            self.wrapped = import_extra("gymnasium", "gymnasium").make(self.id, disable_env_checker=True, **self.args)
        self._choices = _choices(getattr(self.wrapped, "action_space", None))

    def reset(self, prompt: Prompt, seed: int, **row: object) -> Prompt:
        """Reset the environment with the group's seed, and add its observation to the row's prompt, if there is one."""
        options = {"options": {name: row[name] for name in self.columns}} if self.columns else {}
        observation, _ = _checked(self.wrapped.reset(seed=seed, **options), "reset", "observation, info")
        return opening(prompt, _shown(observation))

    def step(self, action: str) -> Step:
        """Step the environment. With a `Discrete` action space, the action is the last whole number in the turn."""
        chosen: str | int = answer_part(action)
        if self._choices is not None:
            numbers = re.findall(r"-?(?<!\d)\d{1,18}(?!\d)", answer_part(action))
            if not numbers or int(numbers[-1]) not in self._choices:
                return Step(f"Error: reply with a whole number from {self._choices[0]} to {self._choices[-1]}.")
            chosen = int(numbers[-1])
        returned = _checked(self.wrapped.step(chosen), "step", "observation, reward, terminated, truncated, info")
        observation, reward, terminated, truncated, _ = returned
        return Step(None if terminated or truncated else _shown(observation), float(reward))

    def close(self) -> None:
        """Close the environment, if it can be closed."""
        if hasattr(self.wrapped, "close"):
            self.wrapped.close()


def _choices(space: Any) -> range | None:
    """Return the actions of a `Discrete` space, or None if the actions are text."""
    kinds = {kind.__name__ for kind in type(space).__mro__ if kind.__module__.startswith("gymnasium.spaces")}
    if "Discrete" in kinds:
        return range(int(space.start), int(space.start + space.n))
    if "Text" in kinds or kinds <= {"Space"}:
        return None
    raise ConfigError(
        f"The environment's action space is {space}, but the policy writes text. Give it a Text or Discrete space "
        "with a gymnasium.ActionWrapper."
    )


def _checked(returned: Any, method: str, fields: str) -> tuple[Any, ...]:
    """Return what a method returned, or raise `ConfigError` unless it has the `fields`."""
    if not isinstance(returned, tuple) or len(returned) != len(fields.split(", ")):
        raise ConfigError(f"The environment's {method} returned {reprlib.repr(returned)}. It must return ({fields}).")
    return returned


def _shown(observation: object) -> Observation:
    """Return an observation as text, or as a message with images. A uint8 array [height, width, 3] is an image."""
    if isinstance(observation, np.ndarray) and observation.dtype == np.uint8 and observation.shape[2:] == (3,):
        observation = PIL.Image.fromarray(observation)
    if not isinstance(observation, str) and not content_parts(observation):
        raise ConfigError(
            f"The environment's observation is {reprlib.repr(observation)}, but the policy reads text and RGB images. "
            "Turn it into either with a gymnasium.ObservationWrapper."
        )
    return read_observation(observation)
