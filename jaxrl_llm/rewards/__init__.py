"""Built-in rewards. Each is a plain function, like a user's.

What calls any reward is apart from them: `entries` holds one of the config's list, `needs` checks it against the data,
`calling` makes one call, and `scoring` runs all of them over a batch. `text` finds the parts of a response.
"""

from jaxrl_llm.rewards.judges.comparisons import judging_prompts, label_pairs, preference, right_verdict, spoiled
from jaxrl_llm.rewards.judges.grading import fit_rule_weights, rating, rubric, rule_based, self_score, verifier
from jaxrl_llm.rewards.reporting import Noted
from jaxrl_llm.rewards.verifiers.answers import exact_match, math_answer, multiple_choice
from jaxrl_llm.rewards.verifiers.code import io_tests, unit_tests
from jaxrl_llm.rewards.verifiers.format_and_language import (
    language_consistency,
    magistral_reward,
    repetition,
    think_format,
)
from jaxrl_llm.rewards.verifiers.generated_tasks import continuation, gym_answer
from jaxrl_llm.rewards.verifiers.instructions import constraints
from jaxrl_llm.rewards.verifiers.self_assessment import cluster, cluster_share, majority_vote, self_evaluation
from jaxrl_llm.rewards.verifiers.tool_use import cited_sources, tool_cost, turn_rewards

__all__ = [
    "Noted",
    "cited_sources",
    "cluster",
    "cluster_share",
    "constraints",
    "continuation",
    "exact_match",
    "fit_rule_weights",
    "gym_answer",
    "io_tests",
    "judging_prompts",
    "label_pairs",
    "language_consistency",
    "magistral_reward",
    "majority_vote",
    "math_answer",
    "multiple_choice",
    "preference",
    "rating",
    "repetition",
    "right_verdict",
    "rubric",
    "rule_based",
    "self_evaluation",
    "self_score",
    "spoiled",
    "think_format",
    "tool_cost",
    "turn_rewards",
    "unit_tests",
    "verifier",
]
