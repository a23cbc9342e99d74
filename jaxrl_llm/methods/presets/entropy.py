"""Methods that steer by the policy's entropy."""

from jaxrl_llm import kernels
from jaxrl_llm.methods.method import Method
from jaxrl_llm.methods.presets import preset
from jaxrl_llm.methods.presets.groups import dapo, grpo
from jaxrl_llm.methods.records import Refill
from jaxrl_llm.parts import bind


@preset(dapo)
def high_entropy(
    *,
    beta: float = 0.0,
    fraction: float = 0.2,
    clip_low: float = 0.2,
    clip_high: float = 0.28,
    dual: float | None = 10.0,
    buffer: float = 0.2,
) -> Method:
    """Beyond 80/20 (Wang et al. 2025, arXiv:2506.01939): DAPO on the `fraction` of tokens with the most entropy."""
    parent = dapo(beta=beta, clip_low=clip_low, clip_high=clip_high, dual=dual, buffer=buffer)
    return parent.replace(weights=bind(kernels.top_entropy_mean, fraction=fraction))


@preset(grpo)
def clip_cov(
    *,
    beta: float = 0.0,
    fraction: float = 2e-4,
    clip_low: float = 1.0,
    clip_high: float = 1.0,
    dynamic_sampling: bool = True,
) -> Method:
    """Clip-Cov (Cui et al. 2025, arXiv:2505.22617): silence a few tokens whose advantage and log-prob covary.

    With `dynamic_sampling`, as in the authors' scripts, new prompts replace the groups whose rewards are all equal.
    """
    return grpo(beta=beta, clip_low=clip_low, clip_high=clip_high).replace(
        select=kernels.mixed_groups if dynamic_sampling else (),
        refill=Refill() if dynamic_sampling else None,
        corrections=bind(kernels.covariance_drop, fraction=fraction, low=clip_low, high=clip_high),
        weights=kernels.token_mean,
        group_size=8,
        minibatches=8,
    )


@preset(clip_cov)
def kl_cov(*, beta: float = 0.0, fraction: float = 2e-3, weight: float = 1.0, dynamic_sampling: bool = True) -> Method:
    """KL-Cov (Cui et al. 2025, arXiv:2505.22617): hold the tokens of largest covariance near the old policy.

    `fraction` is the paper's for 7B; for 32B it is 2e-4.
    """
    parent = clip_cov(beta=beta, dynamic_sampling=dynamic_sampling)
    hold = bind(kernels.covariance_kl, fraction=fraction, weight=weight)
    return parent.replace(surrogate=kernels.unclipped, corrections=(), penalties=(hold, *parent.penalties))


@preset(grpo)
def entropy_shaping(*, beta: float = 0.0, alpha: float = 0.4, clip_low: float = 0.2, clip_high: float = 0.28) -> Method:
    """Entropy-shaped advantages (Cheng et al. 2025, arXiv:2506.14758): a little more credit for uncertain tokens.

    The paper also adds `plus_entropy`, with `alpha` 0.1, to PPO with `lam` 1. The minibatches are DAPO's.
    """
    return grpo(beta=beta, clip_low=clip_low, clip_high=clip_high).replace(
        adjustments=bind(kernels.plus_entropy, alpha=alpha), weights=kernels.token_mean, group_size=8, minibatches=16
    )


@preset(grpo)
def magic(*, beta: float = 0.0, target: float = 0.2, rate: float = 1e-4, limit: float = 0.005) -> Method:
    """MAGIC (He et al. 2025, arXiv:2505.22312): an entropy bonus that grows while the entropy is under `target`."""
    parent, bonus = grpo(beta=beta), kernels.AdaptiveEntropy(target=target, rate=rate, limit=limit)
    return parent.replace(
        select=kernels.mixed_groups, penalties=(bonus, *parent.penalties), weights=kernels.token_mean, group_size=16
    )
