"""Presets with a reward for each reasoning step or token, and presets whose responses branch from shared prefixes."""

from jaxrl_llm import kernels, rollouts
from jaxrl_llm.kernels.protocol import is_traced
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
    """Step rewards (Shao et al. 2024, arXiv:2402.03300): GRPO that credits a token with the rewards of later steps.

    It needs a reward for each reasoning step, such as a process reward model gives. Any other reward is added to the
    last step's reward.
    """
    return grpo(beta=beta).replace(advantage=kernels.step_zscores)


@preset(cot_ro)
def pure(*, beta: float = 0.001, temperature: float = 0.1) -> Method:
    """PURE (Cheng et al. 2025, arXiv:2504.15275): step rewards in which a response is worth its worst step.

    Adding more steps therefore earns nothing. The authors' code also applies `whiten` to the advantages.
    """
    return cot_ro(beta=beta).replace(advantage=bind(kernels.worst_step_credit, temperature=temperature), group_size=4)


@preset(rloo)
def prime(*, beta: float = 0.05, low: float = 0.2, high: float = 0.8) -> Method:
    """PRIME (Cui et al. 2025, arXiv:2502.01456): token rewards from a second model, which learns from outcomes.

    That implicit process reward model is the method's critic. `beta` scales its log-ratio to the reference, and there
    is no KL term. Only groups with a pass rate from `low` to `high` are kept. The authors' code also rescales the token
    rewards and whitens the advantages.
    """
    if not any(map(is_traced, (beta, low, high))) and (not beta or low > high):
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
    """TreePO (Li et al. 2025, arXiv:2508.17445): DAPO on a tree of responses, with baselines from shared prefixes.

    The token limit is cut into `depth` segments, which have 512 tokens in the paper. From `least` to `most` paths leave
    the root, and by default `most` is half the group. That number is the same for every prompt of a step, whereas the
    paper draws it for each prompt.
    """
    return dapo(beta=beta, dual=dual).replace(
        rollout=bind(rollouts.branching, depth=depth, branches=branches, least=least, most=most),
        advantage=kernels.subtree_centre,
        adjustments=kernels.whiten,
    )


@preset(ppo)
def vineppo(*, beta: float = 1e-4, samples: int = 9, separator: str = "\n", width: int | None = None) -> Method:
    """VinePPO (Kazemnejad et al. 2024, arXiv:2410.01679): PPO with Monte Carlo values in place of a critic.

    A reasoning step ends at `separator`. Its value is the mean reward of `samples` fresh completions, which are drawn
    `width` at a time for each prompt. As in the authors' code, the KL is summed over a response's tokens while the
    surrogate is averaged.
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
    """S-GRPO (Dai et al. 2025, arXiv:2505.07686): GRPO on early exits from one reasoning trace, favouring the earliest.

    A group consists of the answers at the early exits, and the whole response. The wording of `interruption` is this
    package's choice, and so is training on each exit's reasoning together with its answer.
    """
    return grpo(beta=beta).replace(
        rollout=bind(rollouts.with_early_exits, interruption=interruption, closing=closing),
        shaping=kernels.earlier_is_better,
        advantage=kernels.centre,
        group_size=9,
    )
