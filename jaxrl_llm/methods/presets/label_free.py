"""Presets that make their own rewards, through self-play or from the policy's own agreement or confidence.

In self-play, one policy plays several roles, and the run's rewards are used only for evaluation. Of the presets that
use agreement or confidence, only `seed_grpo` needs the data's answers.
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
    """Absolute Zero (Zhao et al. 2025, arXiv:2505.03335): one policy proposes tasks about programs and solves them.

    The advantage is TRR++, which standardises the rewards within each role. Each response counts once in those
    statistics, whereas the authors' code counts its tokens. A row's prompt is only the proposer's topic, so one row is
    enough. By default `language` is Python, which runs in the sandbox.
    """
    rollout = bind(rollouts.propose_and_solve, language=language, samples=samples, references=references, fill=fill)
    parent = reinforce_pp(beta=beta, clip_low=clip_low, clip_high=clip_high)
    return parent.replace(rollout=rollout, advantage=kernels.role_zscore, adjustments=())


@preset(reinforce)
def spiral(*, game: Any = None, decay: float = 0.95, max_turns: int = 50, max_turn_tokens: int | None = None) -> Method:
    """SPIRAL (Liu et al. 2025, arXiv:2506.24119): self-play REINFORCE in a game, with a running baseline for each side.

    By default `game` is Kuhn poker. All of one side's moves form one response, whereas the authors' code trains on each
    move separately. That code also gives -1.5 for an unreadable move, and 0.5 to the opponent. Use one update per
    batch.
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

    The paper trains no language model, so the loss is that of `spiral`. The reward, 2 Pr(picked) - 1, is this package's
    choice.
    """
    settings = {"speeches": speeches, "speech_tokens": speech_tokens, "reasoning": reasoning}
    return spiral(decay=decay).replace(rollout=bind(rollouts.debating, column=column, **settings), group_size=2)


@preset(grpo)
def ttrl(*, beta: float = 0.001, fraction: float = 0.5) -> Method:
    """TTRL (Zuo et al. 2025, arXiv:2504.16084): GRPO that rewards agreement with the group's majority answer.

    The whole group votes, and a `fraction` of its responses are trained on.
    """
    return grpo(beta=beta).replace(
        reward=rewards.majority_vote, select=bind(kernels.leading, fraction=fraction), shaping=kernels.only_kept
    )


@preset(ttrl)
def empo(*, beta: float = 0.0, low: float = 0.0, high: float | None = None) -> Method:
    """EMPO (Zhang et al. 2025, arXiv:2504.05812): GRPO whose reward is the share of the group with the same answer.

    A group is kept if the entropy of those shares is between `low` and `high`, which by default is the logarithm of the
    group size. The authors' code gives the other groups zero rewards, and keeps them in the mean.
    """
    undecided = bind(kernels.undecided_groups, low=low, high=high)
    return grpo(beta=beta).replace(reward=rewards.cluster_share, select=undecided, group_size=7)


@preset(dr_grpo)
def seed_grpo(*, beta: float = 0.0, alpha: float = 0.02) -> Method:
    """SEED-GRPO (Chen et al. 2025, arXiv:2505.12346): Dr. GRPO with smaller advantages where the answers disagree."""
    return dr_grpo(beta=beta).replace(
        rollout=rollouts.by_answer, adjustments=bind(kernels.less_when_unsure, alpha=alpha)
    )


@preset(grpo)
def intuitor(*, beta: float = 0.005) -> Method:
    """INTUITOR (Zhao et al. 2025, arXiv:2505.19590): GRPO that rewards self-certainty, the KL from uniform."""
    return grpo(beta=beta).replace(rollout=rollouts.unscored, costs=kernels.uncertainty_cost, group_size=7)


@preset(rloo)
def em_rl(*, beta: float = 0.001, level: str = "token") -> Method:
    """EM-RL (Agarwal et al. 2025, arXiv:2505.15134): RLOO whose reward is the negative entropy.

    `level` says whether that is the entropy of each `token` or of the whole `sequence`.
    """
    parent = rloo(beta=beta)
    cost = choose("level", level, token=kernels.token_entropy, sequence=kernels.surprisal_cost)
    return parent.replace(rollout=rollouts.unscored, costs=(cost, *parent.costs))


@preset(em_rl)
def em_ft() -> Method:
    """EM-FT (Agarwal et al. 2025, arXiv:2505.15134): direct minimisation of token entropy on the policy's samples."""
    return Method(
        rollout=rollouts.unscored, group_size=1, surrogate=kernels.token_entropy, weights=kernels.response_sum
    )
