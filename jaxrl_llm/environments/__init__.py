"""What a policy acts in, turn by turn: a class with `reset` and `step`. docs/how-to/tools.md is the reference."""

from jaxrl_llm.environments.correction import SelfCorrection
from jaxrl_llm.environments.games import Game, KuhnPoker
from jaxrl_llm.environments.protocol import Call, Environment, Episode, Step, Turn
from jaxrl_llm.environments.tool_use import InlineCalculator, Tagged, ToolCalls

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
