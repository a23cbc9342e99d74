"""Methods with a reward for each step or token.

Methods whose responses branch from shared prefixes.
"""

from jaxrl_llm import kernels, rollouts
from jaxrl_llm.methods.method import Method
from jaxrl_llm.methods.presets import kl, preset
from jaxrl_llm.methods.presets.grpo_family import dapo, grpo
from jaxrl_llm.methods.presets.ppo_family import ppo
from jaxrl_llm.methods.presets.reinforce_family import rloo
from jaxrl_llm.methods.records import Critic, Refill
from jaxrl_llm.parts import bind
from jaxrl_llm.rollouts.trees import INTERRUPTION


@preset(grpo)
def cot_ro(*, beta: float = 0.04) -> Method:
    """Step rewards (Shao et al. 2024, arXiv:2402.03300): GRPO in which a token is credited with the steps after it.

    It needs a reward for each step, such as a process model's. Any other reward is added to the last step's.
    """
    return grpo(beta=beta).replace(advantage=kernels.step_zscores)


@preset(cot_ro)
def pure(*, beta: float = 0.001, temperature: float = 0.1) -> Method:
    """PURE (Cheng et al. 2025, arXiv:2504.15275): a response is worth its worst step, so that padding earns nothing.

    The authors' code also has `whiten`.
    """
    return cot_ro(beta=beta).replace(advantage=bind(kernels.worst_step_credit, temperature=temperature), group_size=4)


@preset(rloo)
def prime(*, beta: float = 0.05, low: float = 0.2, high: float = 0.8) -> Method:
    """PRIME (Cui et al. 2025, arXiv:2502.01456): token rewards from a second model, which learns from outcomes.

    That model is the critic, and `beta` scales its log-ratio to the reference: there is no KL term. Groups pass at a
    rate from `low` to `high`. The authors' code also rescales the token rewards and whitens the advantages.
    """
    if not beta or low > high:
        raise ValueError(f"prime's beta is {beta}, low {low} and high {high}. Set beta above 0, and low at most high.")
    loss = bind(kernels.implicit_outcome_loss, beta=beta)
    return grpo(beta=0).replace(
        select=bind(kernels.pass_rate_within, low=low, high=high),
        refill=Refill(),
        critic=Critic(reads="logp", targets=None, loss=loss, weights=kernels.response_mean, learning_rate_scale=2.0),
        advantage=bind(kernels.implicit_credit, beta=beta),
        weights=kernels.token_mean,
        group_size=4,
    )


@preset(dapo)
def treepo(
    *,
    beta: float = 0.0,
    depth: int = 14,
    branches: int = 2,
    least: int = 2,
    most: int | None = None,
    dual: float | None = 10.0,
) -> Method:
    """TreePO (Li et al. 2025, arXiv:2508.17445): DAPO on a tree's leaves, each set against those that share its start.

    The token limit is cut into `depth` segments, of 512 tokens in the paper. From `least` to `most` paths leave the
    root: by default up to half the group, and as many for every prompt of a step, where the paper draws for each.
    """
    return dapo(beta=beta, dual=dual).replace(
        rollout=bind(rollouts.branching, depth=depth, branches=branches, least=least, most=most),
        advantage=kernels.subtree_centre,
        adjustments=kernels.whiten,
    )


@preset(ppo)
def vineppo(*, beta: float = 1e-4, samples: int = 9, separator: str = "\n", width: int | None = None) -> Method:
    """VinePPO (Kazemnejad et al. 2024, arXiv:2410.01679): PPO whose values are mean rewards of fresh completions.

    Each step, which ends at `separator`, costs `samples` of them, drawn `width` at a time for each prompt. As in the
    authors' code, the KL is summed over a response's tokens while the surrogate is averaged.
    """
    return ppo().replace(
        rollout=bind(rollouts.with_prefix_values, samples=samples, separator=separator, width=width),
        critic=None,
        advantage=kernels.value_gains,
        terms=kl(kernels.summed_k3, beta),
        group_size=8,
        passes=2,
        minibatches=8,
    )


@preset(grpo)
def s_grpo(*, beta: float = 0.0, interruption: str = INTERRUPTION, closing: str = "</think>") -> Method:
    """S-GRPO (Dai et al. 2025, arXiv:2505.07686): answer at several points of one thought, and reward the earliest.

    A group is the early exits and the whole response. The wording of `interruption` is ours, as is training each
    exit's thinking with its answer.
    """
    return grpo(beta=beta).replace(
        rollout=bind(rollouts.with_early_exits, interruption=interruption, closing=closing),
        shaping=kernels.earlier_is_better,
        advantage=kernels.centre,
        group_size=9,
    )
