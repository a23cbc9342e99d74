"""Published pipelines, each a short script whose stages hand over and resume. docs/how-to/recipes.md is their reference.

A stage's folder records the functions that it was given, so the scripts name theirs by the paths that they have here.
"""

from jaxrl_llm.recipes.alignment import verified
from jaxrl_llm.recipes.reasoning import follows_flag, is_scored_by
from jaxrl_llm.recipes.rows import tagged
from jaxrl_llm.recipes.running import run
from jaxrl_llm.recipes.self_instruct import quality_times_worst_step
from jaxrl_llm.recipes.stages import Recipe

__all__ = ["Recipe", "follows_flag", "is_scored_by", "quality_times_worst_step", "run", "tagged", "verified"]
