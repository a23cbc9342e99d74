"""Methods whose responses branch from shared prefixes."""

from jaxrl_llm import kernels, rollouts
from jaxrl_llm.methods.method import Method
from jaxrl_llm.methods.presets import kl, preset
from jaxrl_llm.methods.presets.critics import ppo
from jaxrl_llm.methods.presets.groups import dapo, grpo
from jaxrl_llm.parts import bind
from jaxrl_llm.rollouts.trees import INTERRUPTION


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
