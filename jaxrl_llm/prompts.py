"""This module exports the prompt sources, which choose the prompts that each step trains on.

`PromptSource` is the protocol. `Epochs` walks through the data in order, and the others are curricula.
"""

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
