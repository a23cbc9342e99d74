"""Preference methods that sample their own responses, and have a reward or a pairwise judge rank them.

Methods defined by what gives their feedback: a judge, or a reward model that they use in a way of their own.
"""

from typing import Any

from jaxrl_llm import kernels, rewards, rollouts
from jaxrl_llm.methods.method import Method
from jaxrl_llm.methods.presets import choose, kl, preset
from jaxrl_llm.methods.presets.dpo_family import dpo, ipo, una, unpaired
from jaxrl_llm.methods.presets.grpo_family import grpo
from jaxrl_llm.methods.presets.ppo_family import actor_critic, ppo
from jaxrl_llm.methods.records import Rater, Resets
from jaxrl_llm.parts import bind


@preset(dpo)
def online_dpo(*, beta: float = 0.1, loss: str = "dpo") -> Method:
    """Online DPO (Guo et al. 2024, arXiv:2402.04792): `dpo` or `ipo` on the best and worst of the policy's samples."""
    offline = choose("loss", loss, dpo=dpo, ipo=ipo)(beta=beta)
    return offline.replace(form="prompts", rollout=rollouts.independent, select=kernels.mixed_groups, paired=True)


@preset(online_dpo)
def iterative_dpo(*, beta: float = 0.1, rounds: int = 3) -> Method:
    """Iterative DPO: in each round of the steps, the policy as it began that round samples, and is the reference.

    Pairs are sampled as their steps come, so none is stored. The group and `rounds` are Self-Rewarding's.
    """
    return online_dpo(beta=beta).replace(rollout=rollouts.from_round, group_size=4, resets=Resets(rounds=rounds))


@preset(iterative_dpo)
def dno(
    *,
    beta: float = 0.1,
    rounds: int = 3,
    teacher: bool = True,
    margin: float = 1.0,
    teacher_margin: float = 2.0,
    least: float | None = None,
) -> Method:
    """DNO (Rosset et al. 2024, arXiv:2404.03715): iterative DPO on every clear pair, the data's answer taking part.

    The margins are for the paper's scores from 1 to 6, where `least` is 5: fit them to your reward. The paper also
    replays some of the earlier rounds' pairs.
    """
    return iterative_dpo(beta=beta, rounds=rounds).replace(
        form="answers" if teacher else "prompts",
        rollout=rollouts.with_teacher if teacher else rollouts.from_round,
        group_size=5,
        paired=False,
        surrogate=bind(kernels.wide_pair_logistic, margin=margin, teacher_margin=teacher_margin, least=least),
    )


@preset(iterative_dpo)
def sppo(*, scale: float = 1000.0, rounds: int = 3) -> Method:
    """SPPO (Wu et al. 2024, arXiv:2405.00675): regress the log-ratio to `scale` (its eta) * (the win rate - 1/2)."""
    return unpaired(1.0, "prompts", bind(kernels.win_regression, scale=scale)).replace(
        rollout=rollouts.from_round, group_size=5, select=kernels.best_and_worst, resets=Resets(rounds=rounds)
    )


@preset(una)
def online_una(*, beta: float = 0.03, loss: str = "mse") -> Method:
    """Online UNA (Wang et al. 2024, arXiv:2408.15339): `mse` or `bce` against the sigmoid of each sample's reward."""
    surrogate = choose("loss", loss, mse=kernels.point_brier, bce=kernels.point_logistic)
    return unpaired(beta, "prompts", bind(surrogate, squash=True)).replace(rollout=rollouts.independent)


@preset(online_dpo)
def nash_md(*, beta: float = 0.1, mix: float = 0.5) -> Method:
    """Nash-MD (Munos et al. 2023, arXiv:2312.00886): REINFORCE on beating a mixture of the policy and the reference.

    The defaults, and each token paying for its own log-ratio alone, are as TRL had them. The paper favours a `mix` of
    0.125 to 0.375.
    """
    return Method(
        rollout=bind(rollouts.against_blend, mix=mix),
        group_size=1,
        advantage=kernels.preferred,
        adjustments=kl(kernels.minus_kl, beta),
        surrogate=kernels.plain,
        weights=kernels.response_sum,
    )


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
