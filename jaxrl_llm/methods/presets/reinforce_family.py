"""Presets for REINFORCE, its variants with a baseline, and rejection-sampling fine-tuning."""

from jaxrl_llm import kernels, prompts, rollouts
from jaxrl_llm.kernels.protocol import is_traced
from jaxrl_llm.methods.method import Method
from jaxrl_llm.methods.presets import clip, kl, preset
from jaxrl_llm.methods.records import Critic, Refill
from jaxrl_llm.parts import bind


@preset(None)
def reinforce(*, beta: float = 0.0, gamma: float = 1.0) -> Method:
    """REINFORCE (Williams 1992): the policy gradient with each token's return, and no baseline.

    There is no importance ratio, so use one update per batch.
    """
    return Method(
        costs=kl(kernels.kl_cost, beta),
        advantage=bind(kernels.returns, gamma=gamma),
        surrogate=kernels.plain,
        weights=kernels.response_sum,
        group_size=1,
    )


@preset(reinforce)
def mixer(
    *, beta: float = 0.0, column: str = "answer", start: int | None = None, shrink: int = 3, every: int = 5
) -> Method:
    """MIXER (Ranzato et al. 2016, arXiv:1511.06732): imitation of an answer's prefix, and REINFORCE on the rest.

    The prefix is `start` tokens of the data's `column`, by default the token limit minus `shrink`. It loses `shrink`
    tokens every `every` epochs. The baseline is one linear head on the policy's hidden states. The paper has one head
    per position, and does not fit them on the imitated tokens.
    """
    critic = Critic(network="detached", targets=kernels.returns, weights=kernels.response_sum, weight=0.01)
    return reinforce(beta=beta).replace(
        rollout=bind(rollouts.from_prefix, column=column, start=start, shrink=shrink, every=every),
        critic=critic,
        advantage=bind(kernels.gae, lam=1.0),
        adjustments=kernels.imitating,
    )


@preset(reinforce)
def online_rft(*, beta: float = 0.0) -> Method:
    """Online RFT (Shao et al. 2024, arXiv:2402.03300): fine-tuning on the policy's own correct responses."""
    return Method(
        advantage=bind(kernels.signed, wrong=0.0),
        surrogate=kernels.plain,
        penalties=kl(kernels.k3, beta),
        weights=kernels.response_mean,
    )


@preset(online_rft)
def rft(*, beta: float = 0.0) -> Method:
    """RFT (Yuan et al. 2023, arXiv:2308.01825): fine-tuning on the starting model's distinct correct responses.

    A prompt gets the same samples in every epoch. Responses count as distinct if their text differs, whereas the paper
    compares their equations. The data's own answers are not trained on.
    """
    return online_rft(beta=beta).replace(rollout=rollouts.from_reference, group_size=100)


@preset(online_rft)
def raft(*, beta: float = 0.0) -> Method:
    """RAFT (Dong et al. 2023, arXiv:2304.06767): fine-tuning on the best response of each group."""
    imitate = bind(kernels.signed, wrong=1.0)
    return online_rft(beta=beta).replace(select=kernels.best_of_group, advantage=imitate, group_size=32)


@preset(reinforce)
def remax(*, beta: float = 0.05, gamma: float = 1.0) -> Method:
    """ReMax (Li et al. 2023, arXiv:2310.10505): REINFORCE with the reward of a greedy decode as its baseline.

    The authors' code uses a `gamma` of 0.99 and the weights `token_mean`, and clips the advantage to 5.
    """
    discount = (bind(kernels.discounted, gamma=gamma),) if is_traced(gamma) or gamma < 1 else ()
    return reinforce().replace(
        rollout=rollouts.against_greedy,
        advantage=kernels.minus_baseline,
        adjustments=(*discount, *kl(kernels.minus_kl, beta)),
    )


@preset(reinforce)
def rloo(*, beta: float = 0.03) -> Method:
    """RLOO (Ahmadian et al. 2024, arXiv:2402.14740): REINFORCE with a leave-one-out baseline.

    The paper takes two updates per batch. This preset takes one, since it has no importance ratio to correct a second
    update.
    """
    return reinforce(beta=beta).replace(advantage=kernels.loo, group_size=4)


@preset(reinforce)
def opo(*, beta: float = 0.0) -> Method:
    """OPO (Hao et al. 2025, arXiv:2505.23585): REINFORCE with the group's length-weighted mean reward as its baseline.

    The authors' code uses the weights `token_mean`.
    """
    return reinforce(beta=beta).replace(advantage=kernels.length_baseline, group_size=8)


@preset(opo)
def otb(*, beta: float = 0.0) -> Method:
    """Optimal token baseline (Li et al. 2026, arXiv:2602.07078): REINFORCE with a baseline for each position.

    The baseline is the group's mean return at that position, weighted by gradient size.
    """
    return opo(beta=beta).replace(advantage=kernels.optimal_token_baseline)


@preset(rloo)
def pkpo(*, beta: float = 0.0, k: int = 4, anneal: float | None = None) -> Method:
    """PKPO (Walder and Karkhanis 2025, arXiv:2505.15201): RLOO for pass@k, the best reward among `k` responses.

    The paper tries values of `k` from 1 to 8. With `anneal`, k drops to 1 once that share of the run is done, so that
    the run first explores and then raises pass@1.
    """
    advantage = bind(kernels.pass_at_k, k=k) if anneal is None else bind(kernels.annealed_pass_at_k, k=k, share=anneal)
    return rloo(beta=beta).replace(advantage=advantage, weights=kernels.prompt_sum, group_size=16)


@preset(reinforce)
def gpg(*, beta: float = 0.0, share: float = 0.5) -> Method:
    """GPG (Chu et al. 2025, arXiv:2504.02546): REINFORCE on centred rewards, rescaled for groups with no signal.

    The loss is divided by the share of groups whose rewards differ. Dynamic sampling continues until that share is at
    least `share`.
    """
    return Method(
        refill=Refill(share=share),
        advantage=kernels.centre,
        surrogate=kernels.plain,
        penalties=kl(kernels.k3, beta),
        weights=kernels.mixed_token_mean,
    )


@preset(reinforce)
def reinforce_pp(*, beta: float = 0.01, gamma: float = 1.0, clip_low: float = 0.2, clip_high: float = 0.2) -> Method:
    """REINFORCE++ (Hu et al. 2025, arXiv:2501.03262): PPO with no critic, on returns whitened over the batch.

    The weights `token_mean` follow the authors' code. The paper has `response_mean`.
    """
    return reinforce(beta=beta, gamma=gamma).replace(
        adjustments=kernels.whiten, surrogate=clip(clip_low, clip_high), weights=kernels.token_mean
    )


@preset(reinforce_pp)
def reinforce_pp_baseline(*, beta: float = 1e-5, clip_low: float = 0.2, clip_high: float = 0.2) -> Method:
    """REINFORCE++ with a baseline (Hu et al. 2025, arXiv:2501.03262): rewards centred in each group, then whitened."""
    parent = reinforce_pp(beta=0, clip_low=clip_low, clip_high=clip_high)
    return parent.replace(advantage=kernels.centre, penalties=kl(kernels.k2, beta), group_size=8)


@preset(reinforce)
def w_reinforce(*, beta: float = 0.0, right: float = 0.1, clip_low: float = 0.2, clip_high: float = 0.2) -> Method:
    """W-REINFORCE (Zhu et al. 2025, arXiv:2506.01347): advantages of -1 if wrong, and a small `right` if correct.

    The authors' script also has an `entropy_bonus` of 0.001.
    """
    return Method(
        advantage=bind(kernels.signed, right=right),
        surrogate=clip(clip_low, clip_high),
        penalties=kl(kernels.k3, beta),
        weights=kernels.token_mean,
        minibatches=4,
    )


@preset(w_reinforce)
def psr(*, beta: float = 0.0, clip_low: float = 0.2, clip_high: float = 0.2) -> Method:
    """Positive sample reinforcement (Zhu et al. 2025, arXiv:2506.01347): reinforcing correct responses only."""
    parent = w_reinforce(beta=beta, clip_low=clip_low, clip_high=clip_high)
    return parent.replace(advantage=bind(kernels.signed, wrong=0.0))


@preset(w_reinforce)
def nsr(*, beta: float = 0.0, clip_low: float = 0.2, clip_high: float = 0.2) -> Method:
    """Negative sample reinforcement (Zhu et al. 2025, arXiv:2506.01347): penalising wrong responses only."""
    return w_reinforce(beta=beta, right=0.0, clip_low=clip_low, clip_high=clip_high)


@preset(w_reinforce)
def reinforce_rej(*, beta: float = 0.0, clip_low: float = 0.2, clip_high: float = 0.2) -> Method:
    """Reinforce-Rej (Xiong et al. 2025, arXiv:2504.11343): advantages of +1 or -1, in groups with both outcomes.

    The weights `token_mean` follow the authors' code. The paper has `response_mean`.
    """
    parent = w_reinforce(beta=beta, clip_low=clip_low, clip_high=clip_high)
    return parent.replace(advantage=kernels.signed_if_mixed, group_size=4)


@preset(reinforce_pp)
def spo(*, beta: float = 0.0, clip_low: float = 0.2, clip_high: float = 0.28, samples: int = 8) -> Method:
    """SPO (Xu and Ding 2025, arXiv:2509.13232): one response per prompt, with a running value as the baseline.

    Uncertain prompts are drawn more often. A prompt's value is initialised from `samples` responses when the prompt is
    first drawn, whereas the paper samples the whole dataset before training. Checkpoints hold each prompt's last
    response, at 11 bytes per token.
    """
    return reinforce_pp(beta=beta, clip_low=clip_low, clip_high=clip_high).replace(
        prompts=prompts.Uncertain(),
        rollout=bind(rollouts.against_tracked, samples=samples),
        advantage=kernels.minus_baseline,
        adjustments=kernels.batch_zscore,
        minibatches=8,
    )
