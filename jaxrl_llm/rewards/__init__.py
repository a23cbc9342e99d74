"""The built-in rewards, and the code that scores responses with any reward.

A built-in reward is a plain function, like a user's. `verifiers` holds the rule-based rewards, `judges` holds those
that ask a language model, and `reward_model` turns a trained reward model into a reward.

In a step, `scoring` runs all of a run's rewards over a batch. `specification` describes each reward and checks it
against the data, `calling` makes one call, `reporting` collects what the call logs, and `failures` decides what a
response gets when a reward fails. `response_text` finds the parts of a response.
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
from jaxrl_llm.rewards.verifiers.objects import box_iou, object_count
from jaxrl_llm.rewards.verifiers.self_assessment import cluster, cluster_share, majority_vote, self_evaluation
from jaxrl_llm.rewards.verifiers.tool_use import cited_sources, tool_cost, turn_rewards

__all__ = [
    "Noted",
    "box_iou",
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
    "object_count",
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
