"""Which prompts a step trains on."""

from jaxrl_llm.rollouts.curricula import Failing, Levels, NearTarget, Uncertain
from jaxrl_llm.rollouts.prompt_sources import Curriculum, Epochs, PromptSource, Retrying, Stages, Unsolved

__all__ = [
    "Curriculum",
    "Epochs",
    "Failing",
    "Levels",
    "NearTarget",
    "PromptSource",
    "Retrying",
    "Stages",
    "Uncertain",
    "Unsolved",
]
