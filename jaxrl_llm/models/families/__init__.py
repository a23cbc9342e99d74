"""The supported model families, with one declaration for each.

A `Family` says how a `model_type` of transformers differs from Llama. To add a family whose layers the parts in
`layers/` can already compute, declare it beside its nearest relative.
"""

from collections.abc import Mapping

from jaxrl_llm.models.families import deepseek, gemma, gpt, llama, qwen
from jaxrl_llm.models.families.family import Family

# The keys are values of `model_type` in a config.json.
FAMILIES: Mapping[str, Family] = llama.FAMILIES | qwen.FAMILIES | gemma.FAMILIES | deepseek.FAMILIES | gpt.FAMILIES
# These model types name code in the model's own repository, which computes the same as a family above.
ALIASES = {"kimi_k2": "deepseek_v3"}
