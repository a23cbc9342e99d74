"""Methods that steer how long a response is. Their kernels take the reward to hold an outcome of 0 or 1."""

from jaxrl_llm import kernels, rollouts
from jaxrl_llm.methods.method import Method
from jaxrl_llm.methods.presets import choose, preset
from jaxrl_llm.methods.presets.groups import grpo
from jaxrl_llm.parts import bind


@preset(grpo)
def lcpo(
    *, beta: float = 0.001, goal: str = "exact", alpha: float = 3e-4, least: int | None = None, most: int | None = None
) -> Method:
    """LCPO (Aggarwal and Welleck 2025, arXiv:2503.04697): ask for a number of tokens, and reward keeping to it.

    `goal` is `exact`, or `max`, which the paper trains on from the first. Budgets run from `least` to `most`: by
    default from a fortieth of the token limit to all of it, and in the paper from 100 to 4,000, which `alpha` suits.
    """
    return grpo(beta=beta).replace(
        rollout=bind(rollouts.with_budget, least=least, most=most),
        shaping=bind(choose("goal", goal, exact=kernels.exact_length, max=kernels.within_length), alpha=alpha),
        group_size=16,
        minibatches=2,
    )


@preset(grpo)
def grpo_lambda(*, beta: float = 0.0, fraction: float = 0.2, alpha: float = 0.2) -> Method:
    """GRPO-lambda (Dai et al. 2025, arXiv:2505.18086): a length penalty only in the groups that pass most often.

    The defaults are not confirmed from the paper.
    """
    return grpo(beta=beta).replace(
        shaping=bind(kernels.shorter_when_easy, fraction=fraction, alpha=alpha), group_size=16
    )


@preset(grpo)
def grpo_lead(*, beta: float = 0.0, alpha: float = 0.05) -> Method:
    """GRPO-LEAD (Zhang and Zuo 2025, arXiv:2504.09696): prefer short correct responses, and weigh hard prompts more.

    The authors' code leaves the length term out of groups whose shortest responses are under about 4,000 tokens.
    """
    return grpo(beta=beta).replace(
        shaping=bind(kernels.length_decay, alpha=alpha), adjustments=kernels.by_difficulty, group_size=8
    )


@preset(grpo)
def ada_grpo(*, beta: float = 0.001, tags: tuple[str, ...] = ("<ANSWER>", "<COT>", "<CODE>", "<LONG_COT>")) -> Method:
    """Ada-GRPO (Wu et al. 2025, arXiv:2505.20258): early in training, reward the formats that a group uses least.

    A response's format is the first of `tags` in it, or having none, which the authors' reward scores 0.
    Teach the formats by `sft` first.
    """
    return grpo(beta=beta).replace(
        rollout=bind(rollouts.by_format, tags=tuple(tags)), shaping=kernels.rarer_is_better, group_size=8
    )
