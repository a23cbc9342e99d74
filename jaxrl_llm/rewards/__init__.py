"""Built-in rewards. Each is a plain function, like a user's."""

from jaxrl_llm.rewards.answers import exact_match, math_answer

__all__ = ["exact_match", "math_answer"]
