"""Presets for GRPO, and for its variants that keep one importance ratio per token."""

from jaxrl_llm import kernels, prompts, rollouts
from jaxrl_llm.methods.method import Method
from jaxrl_llm.methods.presets import clip, kl, preset
from jaxrl_llm.methods.presets.reinforce_family import rloo
from jaxrl_llm.methods.records import Critic, Refill, Resets
from jaxrl_llm.parts import bind


@preset(rloo)
def grpo(*, beta: float = 0.04, clip_low: float = 0.2, clip_high: float = 0.2) -> Method:
    """GRPO (Shao et al. 2024, arXiv:2402.03300): PPO's clipping, with the group's z-score in place of a critic."""
    return Method(
        advantage=kernels.zscore,
        surrogate=clip(clip_low, clip_high),
        penalties=kl(kernels.k3, beta),
        weights=kernels.response_mean,
        group_size=64,
    )


@preset(grpo)
def dr_grpo(*, beta: float = 0.0, clip_low: float = 0.2, clip_high: float = 0.2) -> Method:
    """Dr. GRPO (Liu et al. 2025, arXiv:2503.20783): GRPO with no division by the rewards' deviation or by length."""
    parent = grpo(beta=beta, clip_low=clip_low, clip_high=clip_high)
    return parent.replace(advantage=kernels.centre, weights=kernels.constant, group_size=8, minibatches=8)


@preset(grpo)
def maxrl(*, beta: float = 0.0, clip_low: float = 0.2, clip_high: float = 0.2) -> Method:
    """MaxRL (Tajwar et al. 2026, arXiv:2602.02710): GRPO that divides by the group's mean reward, not its deviation.

    With rewards of 0 and 1, it follows the gradient of the log of each prompt's pass rate, more closely as groups grow.
    So hard prompts weigh more. The defaults are those of the authors' script for Qwen3, which makes one update a batch.
    """
    parent = grpo(beta=beta, clip_low=clip_low, clip_high=clip_high)
    return parent.replace(advantage=kernels.mean_scaled, weights=kernels.token_mean, group_size=16)


@preset(grpo)
def dapo(
    *, beta: float = 0.0, clip_low: float = 0.2, clip_high: float = 0.28, dual: float | None = 10.0, buffer: float = 0.2
) -> Method:
    """DAPO (Yu et al. 2025, arXiv:2503.14476): GRPO with dynamic sampling, a higher upper clip and a length penalty.

    The length penalty rises to 1 over the last `buffer` of the token limit. The paper's rewards are -1 and 1. The
    `dual` clip is in the authors' script but not in the paper. To drop truncated responses too, add `finished` to
    `select`.
    """
    return grpo(beta=beta).replace(
        select=kernels.mixed_groups,
        refill=Refill(),
        shaping=bind(kernels.soft_overlong, buffer=buffer),
        surrogate=clip(clip_low, clip_high, dual),
        weights=kernels.token_mean,
        group_size=16,
        minibatches=16,
    )


@preset(grpo)
def lite_ppo(*, beta: float = 0.0, clip_low: float = 0.2, clip_high: float = 0.2) -> Method:
    """Lite PPO (Liu et al. 2025, arXiv:2508.08221): GRPO scaled by the batch's deviation, and averaged over tokens."""
    parent = grpo(beta=beta, clip_low=clip_low, clip_high=clip_high)
    return parent.replace(advantage=kernels.batch_scaled, weights=kernels.token_mean, group_size=8)


@preset(grpo)
def prorl(*, beta: float = 1e-4, clip_low: float = 0.2, clip_high: float = 0.4) -> Method:
    """ProRL (Liu et al. 2025, arXiv:2505.24864): GRPO that resets the reference and optimizer when validation stalls.

    The paper samples at temperature 1.2. `beta` is from its follow-up paper. The patience and the longest period
    between resets are this package's choices.
    """
    return grpo(beta=beta, clip_low=clip_low, clip_high=clip_high).replace(
        select=kernels.mixed_groups, refill=Refill(), resets=Resets(every=500, patience=2), group_size=16, minibatches=4
    )


@preset(dapo)
def olmorl(*, beta: float = 0.0, clip_low: float = 0.2, clip_high: float = 0.272, cap: float = 2.0) -> Method:
    """OlmoRL (Olmo Team 2025, arXiv:2512.13961): DAPO with centred rewards and truncated importance sampling.

    Its dynamic sampling, which the paper calls active sampling, wastes no group. Useful groups that do not fit in the
    batch are trained on in the next step.
    """
    return dapo(beta=beta, clip_low=clip_low, clip_high=clip_high, dual=None).replace(
        refill={"carry": True},
        shaping=(),
        advantage=kernels.centre,
        corrections=bind(kernels.truncated_is, cap=cap),
        group_size=8,
        minibatches=1,
    )


@preset(dapo)
def magistral(*, beta: float = 0.0, clip_low: float = 0.2, clip_high: float = 0.28) -> Method:
    """Magistral (Mistral AI 2025, arXiv:2506.10910): DAPO with centred rewards, standardised in each minibatch.

    It has neither DAPO's dynamic sampling nor its length penalty. `clip_low` and the group size are this package's
    choices.
    """
    return dapo(beta=beta, clip_low=clip_low, clip_high=clip_high, dual=None).replace(
        refill=None, shaping=(), advantage=kernels.centre, adjustments=kernels.minibatch_zscore, minibatches=1
    )


@preset(dapo)
def cispo(*, beta: float = 0.0, cap: float = 5.0, buffer: float = 0.2) -> Method:
    """CISPO (MiniMax 2025, arXiv:2506.13585): DAPO that caps the importance weight, so that no token is dropped.

    The paper gives no value for `cap`. The default of 5 is among the values that ScaleRL tried.
    """
    return dapo(beta=beta, buffer=buffer).replace(surrogate=bind(kernels.capped, cap=cap))


@preset(cispo)
def scalerl(*, beta: float = 0.0, cap: float = 5.0, solved: float = 0.9) -> Method:
    """ScaleRL (Khatri et al. 2025, arXiv:2510.13786): CISPO with ratios to the sampler, and batch normalisation.

    The centred rewards are standardised over the batch. A prompt is no longer drawn once a share `solved` of its group
    is correct. A response that is still inside `<think>` near the token limit is told that its time is up, and other
    responses are not interrupted.
    """
    return cispo(beta=beta, cap=cap).replace(
        prompts=prompts.Unsolved(solved=solved),
        rollout=rollouts.with_interruption,
        refill=None,
        shaping=(),
        advantage=kernels.centre,
        adjustments=kernels.batch_zscore,
        ratio=kernels.sampler_ratio,
        weights=kernels.prompt_mean,
        minibatches=1,
    )


@preset(grpo)
def sapo(*, beta: float = 0.0, tau_positive: float = 1.0, tau_negative: float = 1.05) -> Method:
    """SAPO (Gao et al. 2025, arXiv:2511.20347): GRPO with a smooth gate in place of the clip."""
    gate = bind(kernels.soft_gated, tau_positive=tau_positive, tau_negative=tau_negative)
    return grpo(beta=beta).replace(surrogate=gate, group_size=16, minibatches=4)


@preset(dr_grpo)
def dppo(*, beta: float = 0.0, kind: str = "tv", limit: float | None = None) -> Method:
    """DPPO (Qi et al. 2026, arXiv:2602.04879): Dr. GRPO that bounds the change in a token's probability, not its ratio.

    `kind` is "tv" or "kl", for which `limit` defaults to 0.15 and 0.05, as in verl's example.
    """
    if limit is None:
        limit = 0.15 if kind == "tv" else 0.05
    return dr_grpo(beta=beta).replace(
        ratio=kernels.sampler_ratio,
        surrogate=bind(kernels.divergence_bounded, kind=kind, low=limit, high=limit),
        weights=kernels.response_sum,
        group_size=16,
    )


@preset(grpo)
def token_dro(*, beta: float = 0.0, weight: float = 0.1) -> Method:
    """verl's DRO loss: GRPO with a squared penalty on each token's log-ratio in place of the clip.

    `weight` and the number of minibatches are this package's choices. With one minibatch, the log-ratio would always be
    0.
    """
    return grpo().replace(
        surrogate=kernels.plain,
        penalties=(bind(kernels.squared_drift, weight=weight), *kl(kernels.k3, beta)),
        weights=kernels.token_mean,
        group_size=8,
        minibatches=4,
    )


@preset(grpo)
def bnpo(*, beta: float = 0.0, clip_low: float = 0.2, clip_high: float = 0.28) -> Method:
    """BNPO (Xiao et al. 2025, arXiv:2506.02864): GRPO for 0 or 1 rewards, scaled by a Beta fit to the pass rates."""
    return grpo(beta=beta).replace(
        advantage=kernels.beta_normalised,
        surrogate=clip(clip_low, clip_high, dual=10.0),
        weights=kernels.response_sum,
        group_size=16,
    )


@preset(grpo)
def gdpo(*, beta: float = 0.0, clip_low: float = 0.2, clip_high: float = 0.2) -> Method:
    """GDPO (Liu et al. 2026, arXiv:2601.05242): GRPO that standardises each reward function separately.

    A reward function with a large variance then cannot drown out the others.
    """
    parent = grpo(beta=beta, clip_low=clip_low, clip_high=clip_high)
    return parent.replace(
        advantage=kernels.component_zscores, adjustments=kernels.batch_zscore, group_size=16, minibatches=4
    )


@preset(grpo)
def aapo(*, beta: float = 0.0, low: float = 0.2, high: float = 0.28) -> Method:
    """AAPO (Xiong et al. 2025, arXiv:2505.14264): GRPO plus each response's reward margin over a reference sample."""
    return grpo(beta=beta).replace(
        rollout=rollouts.against_reference,
        adjustments=bind(kernels.plus_margin, low=low, high=high),
        surrogate=kernels.plain,
        weights=kernels.token_mean,
        group_size=6,
    )


@preset(rloo)
def oreal(*, beta: float = 0.01, weight: float = 0.5, warmup: int = 10) -> Method:
    """OREAL (Lyu et al. 2025, arXiv:2502.06781): one correct and one wrong response, weighted by token-level rewards.

    `weight` is the weight of the wrong response. The token-level reward model is the method's critic. Its head starts
    at zero, so the policy learns only after the critic has begun to.
    """
    scorer = Critic(reads="after", targets=None, loss=kernels.outcome_loss, weights=kernels.response_mean)
    return Method(
        select=(kernels.one_of_each,),
        critic=scorer,
        advantage=kernels.loo,
        adjustments=(kernels.token_credited,),
        surrogate=bind(kernels.clone_or_push, weight=weight),
        weights=kernels.outcome_means,
        terms=kl(kernels.mean_k3, beta),
        group_size=16,
    ).replace(critic={"learning_rate_scale": 4.0, "warmup": warmup})
