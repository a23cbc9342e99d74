"""Policy-gradient presets. Defaults are the papers'."""

from jaxrl_llm import kernels
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.methods.method import Method
from jaxrl_llm.parts import Part, bind


def _kl(kernel: Part, beta: float) -> tuple[Part, ...]:
    """No part at all when `beta` is 0, so that no reference is loaded."""
    if beta < 0:
        raise ConfigError(f"beta is {beta}, which would reward leaving the reference. Set it to 0 or more.")
    return (bind(kernel, beta=beta),) if beta else ()


def grpo(*, beta: float = 0.04, clip_low: float = 0.2, clip_high: float = 0.2) -> Method:
    """GRPO (Shao et al. 2024, arXiv:2402.03300): PPO's clipping, with the group's z-score in place of a critic."""
    if min(clip_low, clip_high) < 0:
        raise ConfigError(f"clip_low is {clip_low} and clip_high {clip_high}. Each is a distance from 1: 0 or more.")
    return Method(
        name="grpo",
        advantage=kernels.zscore,
        surrogate=bind(kernels.clipped, low=clip_low, high=clip_high),
        weights=kernels.response_mean,
        penalties=_kl(kernels.k3, beta),
        group_size=64,
    )


def dr_grpo(*, beta: float = 0.0, clip_low: float = 0.2, clip_high: float = 0.2) -> Method:
    """Dr. GRPO (Liu et al. 2025, arXiv:2503.20783): GRPO that divides by neither the spread nor the length."""
    parent = grpo(beta=beta, clip_low=clip_low, clip_high=clip_high)
    return parent.replace(name="dr_grpo", advantage=kernels.centre, weights=kernels.constant, group_size=8)


def rloo(*, beta: float = 0.03) -> Method:
    """RLOO (Ahmadian et al. 2024, arXiv:2402.14740): REINFORCE against the mean of the other responses.

    The KL term is taken from the reward. There is no importance ratio, so keep to one update per batch.
    """
    return Method(
        name="rloo",
        costs=_kl(kernels.kl_cost, beta),
        advantage=kernels.loo,
        surrogate=kernels.plain,
        weights=kernels.response_sum,
        group_size=4,
    )
