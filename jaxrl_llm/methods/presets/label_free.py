"""Methods in which one policy plays several parts, and so makes its own rewards. The run's only evaluate.

Methods that learn from the policy's own agreement or confidence. All but one need no answers.
"""

from typing import Any

from jaxrl_llm import kernels, rewards, rollouts
from jaxrl_llm.methods.method import Method
from jaxrl_llm.methods.presets import choose, preset
from jaxrl_llm.methods.presets.grpo_family import dr_grpo, grpo
from jaxrl_llm.methods.presets.reinforce_family import reinforce, reinforce_pp, rloo
from jaxrl_llm.parts import bind


@preset(reinforce_pp)
def absolute_zero(
    *,
    language: Any = None,
    samples: int = 8,
    references: int = 6,
    fill: int = 4,
    beta: float = 0.0,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
) -> Method:
    """Absolute Zero (Zhao et al. 2025, arXiv:2505.03335): propose tasks about programs, and solve them, with TRR++.

    A row's prompt is only the proposer's topic, and one row is enough. `language` is by default Python, in the sandbox.
    Each response counts once in its role's mean and deviation, where the authors' code counts its tokens.
    """
    rollout = bind(rollouts.propose_and_solve, language=language, samples=samples, references=references, fill=fill)
    parent = reinforce_pp(beta=beta, clip_low=clip_low, clip_high=clip_high)
    return parent.replace(rollout=rollout, advantage=kernels.role_zscore, adjustments=())


@preset(reinforce)
def spiral(*, game: Any = None, decay: float = 0.95, max_turns: int = 50, max_turn_tokens: int | None = None) -> Method:
    """SPIRAL (Liu et al. 2025, arXiv:2506.24119): REINFORCE on both sides of a game, against each side's running mean.

    `game` is by default Kuhn poker. A side's moves are one response, where the authors' code trains each move apart;
    that code also gives -1.5 for an unreadable move, and 0.5 to the opponent. Keep to one update per batch.
    """
    rollout = bind(rollouts.both_sides, game=game, max_turns=max_turns, max_turn_tokens=max_turn_tokens)
    return reinforce().replace(rollout=rollout, advantage=kernels.RoleBaseline(decay=decay))


@preset(spiral)
def debate(
    *,
    column: str = "answers",
    speeches: int = 2,
    speech_tokens: int | None = None,
    reasoning: bool = False,
    decay: float = 0.95,
) -> Method:
    """Debate (Irving et al. 2018, arXiv:1805.00899): each side defends one of two answers, and the `judge` picks one.

    The paper trains no language model, so the loss is `spiral`'s, and the reward is ours: 2 Pr(picked) - 1.
    """
    settings = {"speeches": speeches, "speech_tokens": speech_tokens, "reasoning": reasoning}
    return spiral(decay=decay).replace(rollout=bind(rollouts.debating, column=column, **settings), group_size=2)


@preset(grpo)
def ttrl(*, beta: float = 0.001, fraction: float = 0.5) -> Method:
    """TTRL (Zuo et al. 2025, arXiv:2504.16084): GRPO towards the group's majority, on a `fraction` of the voters."""
    return grpo(beta=beta).replace(
        reward=rewards.majority_vote, select=bind(kernels.leading, fraction=fraction), shaping=kernels.only_kept
    )


@preset(ttrl)
def empo(*, beta: float = 0.0, low: float = 0.0, high: float | None = None) -> Method:
    """EMPO (Zhang et al. 2025, arXiv:2504.05812): a response earns the share of its group that agrees with it.

    A group is kept if the entropy of those shares is between `low` and `high`, which is by default log G. The
    authors' code gives the others zero rewards, and keeps them in the mean.
    """
    undecided = bind(kernels.undecided_groups, low=low, high=high)
    return grpo(beta=beta).replace(reward=rewards.cluster_share, select=undecided, group_size=7)


@preset(dr_grpo)
def seed_grpo(*, beta: float = 0.0, alpha: float = 0.02) -> Method:
    """SEED-GRPO (Chen et al. 2025, arXiv:2505.12346): Dr. GRPO, with smaller steps where the answers disagree."""
    return dr_grpo(beta=beta).replace(
        rollout=rollouts.by_answer, adjustments=bind(kernels.less_when_unsure, alpha=alpha)
    )


@preset(grpo)
def intuitor(*, beta: float = 0.005) -> Method:
    """INTUITOR (Zhao et al. 2025, arXiv:2505.19590): GRPO on how far the policy's distributions are from uniform."""
    return grpo(beta=beta).replace(rollout=rollouts.unscored, costs=kernels.uncertainty_cost, group_size=7)


@preset(rloo)
def em_rl(*, beta: float = 0.001, level: str = "token") -> Method:
    """EM-RL (Agarwal et al. 2025, arXiv:2505.15134): RLOO on minus the entropy, of each `token` or the `sequence`."""
    parent, cost = rloo(beta=beta), choose("level", level, token=kernels.token_entropy, sequence=kernels.surprisal_cost)
    return parent.replace(rollout=rollouts.unscored, costs=(cost, *parent.costs))


@preset(em_rl)
def em_ft() -> Method:
    """EM-FT (Agarwal et al. 2025, arXiv:2505.15134): descend the summed entropy along the policy's own samples."""
    return Method(
        rollout=rollouts.unscored, group_size=1, surrogate=kernels.token_entropy, weights=kernels.response_sum
    )
