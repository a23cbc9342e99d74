"""Published post-training pipelines, each written as a short script of resumable stages.

docs/how-to/recipes.md is the user's guide. `running.py` runs a script, and `stages.py` holds the `Recipe` that a script
calls to train a model or to generate a dataset. Each paper's script has its own file.

Do not merge these files, and do not move an exported function or anything in `toy.py` and `scripted.py`. When a user
passes a function as an object, run folders and `stage.json` record it as `module:qualname`, so moving the function
would stop those runs from resuming. The scripts themselves name functions by the path that this module exports, such
as `jaxrl_llm.recipes:verified`.
"""

from jaxrl_llm.recipes.qwen3 import follows_flag
from jaxrl_llm.recipes.r1 import is_scored_by
from jaxrl_llm.recipes.rleif import quality_times_worst_step
from jaxrl_llm.recipes.rows import tagged
from jaxrl_llm.recipes.running import run
from jaxrl_llm.recipes.stages import Recipe
from jaxrl_llm.recipes.tulu3 import verified

__all__ = ["Recipe", "follows_flag", "is_scored_by", "quality_times_worst_step", "run", "tagged", "verified"]
