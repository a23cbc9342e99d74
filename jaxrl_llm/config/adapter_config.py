"""Chooses the adapter for an environment that was written for another library, and reads the data that it supplies."""

import dataclasses
import sys
from collections.abc import Callable

from jaxrl_llm.config.data_config import DataConfig
from jaxrl_llm.data.transcripts import Environment
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.parts import spec_of
from jaxrl_llm.rollouts.adapters.gymnasium_text import Gymnasium
from jaxrl_llm.rollouts.adapters.openenv_text import OpenEnv
from jaxrl_llm.rollouts.adapters.own_prompts import OwnPrompts, placeholder_rows
from jaxrl_llm.rollouts.adapters.trl_classes import TRL, follows_trl
from jaxrl_llm.rollouts.adapters.verifiers_agent import Verifiers
from jaxrl_llm.rollouts.agents import Agents
from jaxrl_llm.rollouts.environment_pool import Limits
from jaxrl_llm.rollouts.episodes import Episodes

_OWN_EVALUATION = "environment"  # This value of `data.eval` means a verifiers environment's evaluation dataset.


class AdaptedEpisodes(Episodes):
    """Episodes of an adapter, which can supply their prompts.

    Attributes:
        has_get_reward: Whether the environment has TRL's `get_reward`.
    """

    def __init__(self, make: Callable[[], Environment], limits: Limits, prototype: Environment) -> None:
        super().__init__(make, limits, prototype)
        self.has_get_reward = isinstance(prototype, TRL) and hasattr(prototype.wrapped, "get_reward")


def adapter_for(instance: object) -> type[OwnPrompts] | None:
    """Return the adapter that an object needs in order to be an environment, or None if it needs none."""
    # A library that has not been imported cannot have made the object, and importing it would take seconds.
    if "gymnasium" in sys.modules and isinstance(instance, sys.modules["gymnasium"].Env):
        return Gymnasium
    if "openenv.core" in sys.modules and isinstance(instance, sys.modules["openenv.core"].Environment):
        return OpenEnv
    return TRL if follows_trl(instance) else None


def has_own_prompts(episodes: Episodes | None) -> bool:
    """Return whether the episodes can do without a prompt in each row."""
    if isinstance(episodes, Agents):
        return "prompt" not in spec_of(episodes.make).parameters
    return isinstance(episodes, AdaptedEpisodes)


def with_own_rows(data: DataConfig, episodes: Episodes | None, training: bool) -> DataConfig:
    """Return the `data` key with the rows that the environment supplies, if it supplies any."""
    reads_train = training or data.eval_share is not None
    if episodes is not None and isinstance(episodes.make, Verifiers):
        if data.train is not None or not (data.eval in (None, _OWN_EVALUATION) or data.eval_share):
            raise ConfigError(
                "A verifiers environment brings its own data. Leave data.train out, and set data.eval, if at all, to "
                f"a share such as 0.1, or to `{_OWN_EVALUATION}` for its own evaluation dataset."
            )
        train = episodes.make.rows("train", data.prompt) if reads_train else None
        held_out = episodes.make.rows("eval", data.prompt) if data.eval == _OWN_EVALUATION else data.eval
        return dataclasses.replace(data, train=train, eval=held_out)
    if episodes is None or data.train is not None or not reads_train or not has_own_prompts(episodes):
        return data
    if columns := [*episodes.needs, *episodes.scored_by]:
        owner = "agent" if isinstance(episodes, Agents) else "environment"
        raise ConfigError(f"data.train is not set, but the {owner} takes {columns[0]!r}. Give rows with that column.")
    return dataclasses.replace(data, train=placeholder_rows(data.prompt))
