"""Methods defined by what gives their feedback: a judge, or a reward model that they use in a way of their own."""

from typing import Any

from jaxrl_llm import kernels, rewards
from jaxrl_llm.methods.method import Method
from jaxrl_llm.methods.presets import preset
from jaxrl_llm.methods.presets.critics import actor_critic, ppo
from jaxrl_llm.methods.presets.groups import grpo
from jaxrl_llm.methods.presets.online import iterative_dpo, online_dpo
from jaxrl_llm.methods.records import Rater
from jaxrl_llm.parts import bind


@preset(actor_critic)
def rlaif(*, beta: float = 0.05) -> Method:
    """Direct RLAIF (Lee et al. 2023, arXiv:2309.00267): REINFORCE with a value baseline, on the `judge`'s ratings."""
    return actor_critic(beta=beta, lam=1.0).replace(reward=rewards.rating)


@preset(iterative_dpo)
def self_rewarding(*, beta: float = 0.1, rounds: int = 3, samples: int = 3, judge: Any = "policy") -> Method:
    """Self-Rewarding (Yuan et al. 2024, arXiv:2401.10020): iterative DPO in which each round's model judges itself.

    A score is the mean of `samples` judgements. The paper first teaches judging by SFT, and has a model write new
    prompts, where these are the data's. With `judge` null, the run's own judge scores.
    """
    scores = bind(rewards.self_score, samples=samples, **{} if judge is None else {"judge": judge})
    return iterative_dpo(beta=beta, rounds=rounds).replace(reward=scores)


@preset(grpo)
def rlmt(*, beta: float = 0.001) -> Method:
    """RLMT (Bhaskar et al. 2025, arXiv:2509.20357): all tokens are trained, by rewards that never see the thinking.

    Thinking that is never closed leaves an empty answer to score.
    """
    return grpo(beta=beta).replace(reads="answer", group_size=8)


@preset(grpo)
def co_optimized(*, beta: float = 0.001) -> Method:
    """Cooper (Hong et al. 2025, arXiv:2508.05613): GRPO on a reward model that learns too, so as not to be gamed.

    List the model, and then a strict rule with weight 0. Each step, the model learns to prefer a response that the
    rule accepts to the `judge`'s rewrite of it, which the rule rejects. The authors' code rewards the policy with the
    sigmoid of the score.
    """
    return grpo(beta=beta).replace(rater=Rater(), group_size=16)


@preset(online_dpo)
def bilevel_rlhf(*, beta: float = 0.1, weight: float = 1.0) -> Method:
    """SAIL (Ding et al. 2024, arXiv:2406.15567): online DPO whose gradient knows that the policy drew the pair.

    `weight` is 1 by the derivation, and at 0 this is `online_dpo`. The paper's tuned value is not confirmed.
    """
    return online_dpo(beta=beta).replace(surrogate=bind(kernels.drawn_logistic, weight=weight), group_size=2)


@preset(ppo)
def safe_rlhf(*, beta: float = 0.01, threshold: float = 0.0, rate: float = 0.1, cap: float = 5.0) -> Method:
    """Safe RLHF (Dai et al. 2023, arXiv:2310.12773): PPO that holds the mean of a cost at `threshold` or under.

    The cost is the last reward listed; give it weight 0, to keep it out of the logged `reward`. One critic learns the
    combined reward, where the paper has one for each: advantages are linear, so the two agree while k holds still.
    """
    cost = kernels.Lagrangian(threshold=threshold, rate=rate, cap=cap)
    return ppo(beta=beta).replace(shaping=cost, passes=1)
