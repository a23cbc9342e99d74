"""Methods that guide exploration, by a demonstration or a rubric. docs/how-to/demonstrations.md is their manual."""

from typing import Any

from jaxrl_llm import kernels, rewards, rollouts
from jaxrl_llm.methods.method import Method
from jaxrl_llm.methods.presets import preset
from jaxrl_llm.methods.presets.groups import dr_grpo, grpo
from jaxrl_llm.parts import Part, bind


def _guided(parent: Method, rollout: Part, column: str | None, **settings: Any) -> Method:
    """The demonstration is in `column` or, without one, is the row's response in any published form."""
    form = "answers" if column is None else "prompts"
    return parent.replace(form=form, rollout=bind(rollout, column=column, **settings), group_size=8)


@preset(dr_grpo)
def luffy(
    *,
    beta: float = 0.0,
    column: str | None = None,
    gamma: float = 0.1,
    clip: float | None = None,
    entropy_weight: float = 0.001,
) -> Method:
    """LUFFY (Yan et al. 2025, arXiv:2504.14945): one of each group is a demonstration, learnt most where unlikely.

    As in the authors' script, no ratio is clipped unless `clip` is set, and the divisor is constant. The script
    averages the entropy over tokens; here it has the surrogate's weights.
    """
    parent = _guided(dr_grpo(beta=beta), rollouts.with_demonstration, column)
    bonus = (bind(kernels.entropy_bonus, weight=entropy_weight),) if entropy_weight else ()
    shaped = bind(kernels.policy_shaped, gamma=gamma, clip=clip)
    return parent.replace(surrogate=shaped, penalties=(*parent.penalties, *bonus), minibatches=2)


@preset(luffy)
def srft(*, beta: float = 0.0, column: str | None = None, nll_weight: float = 0.5, good_weight: float = 0.1) -> Method:
    """SRFT (Fu et al. 2025, arXiv:2506.19767): imitation and reinforcement at once, balanced by the policy's entropy.

    The paper leaves the reduction open. Ours is a mean over demonstration tokens plus one over sampled tokens.
    It takes one update a batch, since it has no importance ratio.
    """
    return luffy(beta=beta, column=column, entropy_weight=0.0).replace(
        advantage=kernels.zscore,
        surrogate=bind(kernels.entropy_balanced, nll_weight=nll_weight, good_weight=good_weight),
        weights=kernels.origin_means,
        minibatches=1,
    )


@preset(dr_grpo)
def hpt(*, beta: float = 0.0, column: str | None = None, gate: float = 0.0, nll_weight: float = 1.0) -> Method:
    """HPT (Lv et al. 2025, arXiv:2509.04419): SFT on prompts whose pass rate is `gate` or less, Dr. GRPO on the rest.

    A group of 9 is 8 samples and the demonstration. The authors' `gate` is 0 for Qwen and 0.25 for Llama. Their
    script also leaves out the clip, and adds an entropy bonus of 0.001.
    """
    return _guided(dr_grpo(beta=beta), rollouts.with_demonstration, column).replace(
        select=bind(kernels.imitate_if_failing, gate=gate),
        advantage=kernels.sampled_centre,
        weights=kernels.sampled_constant,
        terms=bind(kernels.demonstration_nll, weight=nll_weight),
        group_size=9,
        minibatches=2,
    )


@preset(dr_grpo)
def prefix_rft(
    *, beta: float = 0.0, column: str | None = None, least: float = 0.05, most: float = 0.95, fraction: float = 0.2
) -> Method:
    """Prefix-RFT (Huang et al. 2025, arXiv:2507.01679): one of each group finishes the start of a demonstration.

    That start is a share of it: `most` at first, and in the end anything from `least` up. Only the `fraction` of the
    batch's prefix tokens with most entropy are trained on. `least` is not confirmed from the paper.
    """
    parent = _guided(dr_grpo(beta=beta), rollouts.with_prefix, column, least=least, most=most)
    return parent.replace(adjustments=bind(kernels.uncertain_prefix, fraction=fraction))


@preset(grpo)
def bread(*, beta: float = 0.001, column: str | None = None, pieces: int = 10, threshold: float = 0.5) -> Method:
    """BREAD (Zhang et al. 2025, arXiv:2506.17211): GRPO that gives a failing group just enough of a demonstration.

    A response passes with a reward above `threshold`. These are ours: `beta`, `pieces` of equal length, of which the
    last is never shown, and taking the first hint after which some responses pass and some fail.
    """
    return _guided(grpo(beta=beta), rollouts.with_hints, column, pieces=pieces, threshold=threshold)


@preset(grpo)
def ruscarl(*, beta: float = 0.001, midpoint: float = 0.2, steepness: float = 125.0) -> Method:
    """RuscaRL (Zhou et al. 2025, arXiv:2508.16949): GRPO on a `rubric`, of which early samples are shown a part.

    The share falls from all to none across a group, and fades when `midpoint` of the run is done. Training is on the
    plain prompt. The criteria follow the user's turn, in our words; the authors' are a system turn.
    """
    scaffolded = bind(rollouts.with_criteria, midpoint=midpoint, steepness=steepness)
    return grpo(beta=beta).replace(rollout=scaffolded, reward=rewards.rubric, group_size=8)
