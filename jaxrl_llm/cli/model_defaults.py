"""The settings that a run folder supplies to `generate` and `serve`. Nothing that the folder names is imported."""

from typing import Any, NamedTuple, Self

import jaxrl_llm as jr
from jaxrl_llm.parts import traits_of
from jaxrl_llm.runs.folder import saved_config
from jaxrl_llm.storage import locate


class ModelDefaults(NamedTuple):
    """How a model was prompted in training. Any model that is not a run folder has the default of each setting.

    Attributes:
        chat: Whether a prompt in plain text became a user turn.
        system: The system prompt.
        template_args: The variables for the chat template.
        reward_stops: The stop strings that built-in rewards ask for, to leave out text that only they read.
        had_episodes: Whether the run had tools, an environment or an agent.
    """

    chat: bool
    system: str | None
    template_args: dict[str, Any]
    reward_stops: list[str]
    had_episodes: bool

    @classmethod
    def of(cls, model: str) -> Self:
        """Read the settings of a hub name, a model folder or a run folder."""
        saved = saved_config(locate(model)) or {}
        data = saved.get("data", {})
        names = [reward["name"] for reward in saved.get("reward", ()) if reward["name"] in jr.rewards.__all__]
        return cls(
            chat=data.get("chat", True),
            system=data.get("system"),
            template_args=data.get("template_args") or {},
            reward_stops=[stop for name in names for stop in traits_of(getattr(jr.rewards, name)).inference_stops],
            had_episodes=any(saved.get(key) for key in ("tools", "environment", "agent")),
        )
