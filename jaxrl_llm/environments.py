"""This module exports the environments, in which a policy acts for several turns.

An environment is a class with the methods `reset` and `step`. docs/how-to/tools.md describes how to write one, and
docs/how-to/environments.md how to use one that was written for another library.
"""

from jaxrl_llm.data.transcripts import Call, Environment, Episode, Step, Turn
from jaxrl_llm.rollouts.adapters.gymnasium_text import Gymnasium
from jaxrl_llm.rollouts.adapters.isolation import Isolated
from jaxrl_llm.rollouts.adapters.openenv_text import OpenEnv
from jaxrl_llm.rollouts.adapters.trl_classes import TRL
from jaxrl_llm.rollouts.adapters.verifiers_agent import Verifiers
from jaxrl_llm.rollouts.builtin_environments import Game, KuhnPoker, SelfCorrection
from jaxrl_llm.rollouts.tool_calls import InlineCalculator, Tagged, ToolCalls

__all__ = [
    "TRL",
    "Call",
    "Environment",
    "Episode",
    "Game",
    "Gymnasium",
    "InlineCalculator",
    "Isolated",
    "KuhnPoker",
    "OpenEnv",
    "SelfCorrection",
    "Step",
    "Tagged",
    "ToolCalls",
    "Turn",
    "Verifiers",
]
