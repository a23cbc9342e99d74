"""Presets whose advantages come from a learned value function, for each token or for each turn of an episode."""

from jaxrl_llm import kernels
from jaxrl_llm.kernels.protocol import may_be_nonzero
from jaxrl_llm.methods.method import Method
from jaxrl_llm.methods.natural_gradient import trust_region
from jaxrl_llm.methods.presets import clip, preset
from jaxrl_llm.methods.presets.reinforce_family import reinforce
from jaxrl_llm.methods.records import Critic, Pretraining
from jaxrl_llm.parts import bind


@preset(reinforce)
def actor_critic(*, beta: float = 0.0, gamma: float = 1.0, lam: float = 0.95) -> Method:
    """Actor-critic (Konda and Tsitsiklis 1999) with GAE (Schulman et al. 2016, arXiv:1506.02438)."""
    return reinforce(beta=beta).replace(
        critic=Critic(targets=bind(kernels.gae_targets, gamma=gamma, lam=lam)),
        advantage=bind(kernels.gae, gamma=gamma, lam=lam),
    )


@preset(actor_critic)
def trpo(*, beta: float = 0.0, gamma: float = 1.0, lam: float = 0.95, max_kl: float = 0.01) -> Method:
    """TRPO (Schulman et al. 2015, arXiv:1502.05477): a natural-gradient step, with a line search on the exact KL.

    The optimizer trains only the critic. The use of GAE and the solver's constants follow OpenAI's Spinning Up.
    """
    return actor_critic(beta=beta, gamma=gamma, lam=lam).replace(
        adjustments=kernels.whiten,
        surrogate=kernels.unclipped,
        weights=kernels.token_mean,
        step=bind(trust_region, max_kl=max_kl),
    )


@preset(actor_critic)
def ppo(
    *,
    beta: float = 0.0,
    gamma: float = 1.0,
    lam: float = 0.95,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
    value_clip: float | None = 0.2,
) -> Method:
    """PPO (Schulman et al. 2017, arXiv:1707.06347): actor-critic with a clipped ratio, for several passes per batch.

    Advantage whitening, the value clip and a `gamma` of 1 are common practice for language models. The paper has
    neither of the first two, and its `gamma` is 0.99. The 4 `passes` follow Ziegler et al. (2019, arXiv:1909.08593),
    and the paper takes from 3 to 15.
    """
    return actor_critic(beta=beta, gamma=gamma, lam=lam).replace(
        critic={"loss": bind(kernels.value_loss, clip=value_clip)},
        adjustments=kernels.whiten,
        surrogate=clip(clip_low, clip_high),
        weights=kernels.token_mean,
        passes=4,
    )


@preset(ppo)
def rlhf(*, beta: float = 0.02, lam: float = 0.95, pretraining_weight: float = 27.8) -> Method:
    """InstructGPT's PPO (Ouyang et al. 2022, arXiv:2203.02155): PPO with a KL cost and a pretraining loss.

    The pretraining text comes from `data.pretraining`. The paper's critic starts from the reward model, whereas this
    preset's critic starts from the policy.
    """
    pretraining = Pretraining(weight=pretraining_weight) if may_be_nonzero(pretraining_weight) else None
    return ppo(beta=beta, lam=lam).replace(pretraining=pretraining, passes=1, minibatches=8)


@preset(rlhf)
def ppo_max(*, beta: float = 0.05, lam: float = 0.95, pretraining_weight: float = 27.8, warmup: int = 10) -> Method:
    """PPO-Max (Zheng et al. 2023, arXiv:2307.04964): RLHF with running reward normalisation and a critic warm-up.

    The length of the `warmup` is this package's choice. The pretraining weight and the number of minibatches are
    InstructGPT's. As in the authors' scripts, the advantages are not whitened.
    """
    return rlhf(beta=beta, lam=lam, pretraining_weight=pretraining_weight).replace(
        shaping=kernels.RunningZscore(), critic={"warmup": warmup, "learning_rate_scale": 3.3}, adjustments=()
    )


@preset(ppo)
def orz(*, beta: float = 0.0, clip_low: float = 0.2, clip_high: float = 0.2) -> Method:
    """Open-Reasoner-Zero (Hu et al. 2025, arXiv:2503.24290): PPO with lam = 1, and one update per batch.

    In the paper the critic takes 12 minibatches per batch, whereas here it takes as many as the policy. The authors'
    code reduces the loss with `response_mean`.
    """
    parent = ppo(beta=beta, lam=1.0, clip_low=clip_low, clip_high=clip_high)
    return parent.replace(critic={"learning_rate_scale": 5.0}, group_size=64, passes=1)


@preset(ppo)
def vc_ppo(*, beta: float = 0.0, lam: float = 0.95, warmup: int = 50) -> Method:
    """VC-PPO (Yuan et al. 2025, arXiv:2503.01491): PPO whose critic is warmed up first, and fitted to full returns.

    The length of the `warmup`, the critic's learning rate and the number of minibatches are from VAPO.
    """
    critic_settings = {"targets": kernels.returns, "warmup": warmup, "learning_rate_scale": 2.0}
    return ppo(beta=beta, lam=lam).replace(critic=critic_settings, passes=1, minibatches=16)


@preset(vc_ppo)
def vapo(
    *,
    beta: float = 0.0,
    alpha: float = 0.05,
    warmup: int = 50,
    clip_low: float = 0.2,
    clip_high: float = 0.28,
    nll_weight: float = 0.1,
) -> Method:
    """VAPO (Yue et al. 2025, arXiv:2504.05118): VC-PPO with length-adaptive GAE, and imitation of correct responses.

    A response of fewer than 1 / `alpha` tokens gets lam = 0, so its advantages rely wholly on the critic.
    """
    return vc_ppo(beta=beta, warmup=warmup).replace(
        advantage=bind(kernels.length_adaptive_gae, alpha=alpha),
        surrogate=clip(clip_low, clip_high),
        terms=bind(kernels.correct_nll, weight=nll_weight),
        group_size=16,
    )


@preset(actor_critic)
def hierarchical_tools(*, beta: float = 0.0, gamma: float = 0.95, warmup: int = 20, mix: float = 0.0) -> Method:
    """ArCHer (Zhou et al. 2024, arXiv:2402.19446): REINFORCE on tokens, with a critic that values whole turns.

    It needs `tools` or an `environment`. `gamma` is the discount per turn. The paper has two critics with target
    networks, which are fitted on replayed turns. This preset has one critic, which is fitted on the batch with its own
    values before the update as targets, so its Q lags. `mix`, which is this package's addition, moves Q that far
    towards its target in the advantage.
    """
    targets = bind(kernels.turn_targets, gamma=gamma)
    return actor_critic(beta=beta).replace(
        critic={"targets": targets, "weights": kernels.turn_edges, "warmup": warmup},
        advantage=bind(kernels.turn_advantage, gamma=gamma, mix=mix),
        weights=kernels.turn_sum,
    )
