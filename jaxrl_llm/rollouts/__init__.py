"""How responses are made and scored.

A rollout is `(actor, examples) -> Batch`. If it names them it also gets `reference`, an actor for the frozen reference,
and `memory`, a dict of JSON that is its own to change and that checkpoints keep. docs/reference/rollouts.md is the reference.
"""

from jaxrl_llm.rollouts.budgets import with_budget
from jaxrl_llm.rollouts.clustered import by_answer, by_format
from jaxrl_llm.rollouts.debates import debating
from jaxrl_llm.rollouts.declarations import declare
from jaxrl_llm.rollouts.generating import generated
from jaxrl_llm.rollouts.guided import with_demonstration, with_hints, with_prefix
from jaxrl_llm.rollouts.independent import (
    against_blend,
    against_greedy,
    against_reference,
    from_reference,
    from_round,
    independent,
)
from jaxrl_llm.rollouts.interruption import with_interruption
from jaxrl_llm.rollouts.matches import both_sides
from jaxrl_llm.rollouts.offline import beside_given, given, given_or_sampled, unscored, with_teacher
from jaxrl_llm.rollouts.prefix import from_prefix
from jaxrl_llm.rollouts.proposed import propose_and_solve
from jaxrl_llm.rollouts.replay import with_replay
from jaxrl_llm.rollouts.scaffolded import with_criteria
from jaxrl_llm.rollouts.task_language import Puzzle, PythonTasks, TaskLanguage
from jaxrl_llm.rollouts.tracked import against_tracked
from jaxrl_llm.rollouts.trees import branching, with_early_exits, with_prefix_values

__all__ = [
    "Puzzle",
    "PythonTasks",
    "TaskLanguage",
    "against_blend",
    "against_greedy",
    "against_reference",
    "against_tracked",
    "beside_given",
    "both_sides",
    "branching",
    "by_answer",
    "by_format",
    "debating",
    "declare",
    "from_prefix",
    "from_reference",
    "from_round",
    "generated",
    "given",
    "given_or_sampled",
    "independent",
    "propose_and_solve",
    "unscored",
    "with_budget",
    "with_criteria",
    "with_demonstration",
    "with_early_exits",
    "with_hints",
    "with_interruption",
    "with_prefix",
    "with_prefix_values",
    "with_replay",
    "with_teacher",
]
