"""This module exports the environments, in which a policy acts for several turns.

An environment is a class with the methods `reset` and `step`. docs/how-to/tools.md describes how to write one.
"""

from jaxrl_llm.data.transcripts import Call, Environment, Episode, Step, Turn
from jaxrl_llm.rollouts.builtin_environments import Game, KuhnPoker, SelfCorrection
from jaxrl_llm.rollouts.tool_calls import InlineCalculator, Tagged, ToolCalls

__all__ = [
    "Call",
    "Environment",
    "Episode",
    "Game",
    "InlineCalculator",
    "KuhnPoker",
    "SelfCorrection",
    "Step",
    "Tagged",
    "ToolCalls",
    "Turn",
]
