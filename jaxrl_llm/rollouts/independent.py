"""The default rollout."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jaxrl_llm.data.examples import Example
    from jaxrl_llm.rollouts.actor import Actor
    from jaxrl_llm.rollouts.batch import Batch


def independent(actor: Actor, examples: list[Example]) -> Batch:
    """A group of independent responses to each prompt, each scored once."""
    return actor.score(actor.generate(examples))
