"""Methods as values: the `Method` record and its presets."""

from jaxrl_llm.methods.method import Method
from jaxrl_llm.methods.policy_gradient import dr_grpo, grpo, rloo

__all__ = ["Method", "dr_grpo", "grpo", "rloo"]
