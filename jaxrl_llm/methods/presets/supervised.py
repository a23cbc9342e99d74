"""Presets for supervised fine-tuning, distillation, reward models and offline Q-learning.

In Q-learning one network carries every head, so only the heads have slowly updated target copies.
"""

from jaxrl_llm import kernels, rollouts
from jaxrl_llm.kernels.protocol import may_be_nonzero
from jaxrl_llm.methods.method import Method
from jaxrl_llm.methods.presets import choose, preset
from jaxrl_llm.methods.records import Critic, Divergence
from jaxrl_llm.models.heads import Heads
from jaxrl_llm.parts import Part, bind


@preset(None)
def mle() -> Method:
    """Maximum likelihood, as in pretraining: the mean negative log-prob of every token, prompts included."""
    return Method(form="text", rollout=rollouts.given, group_size=1, surrogate=kernels.nll, weights=kernels.token_mean)


@preset(mle)
def sft(*, sparsity: float = 0.0) -> Method:
    """Supervised fine-tuning: `mle` on the assistant's turns alone.

    With `sparsity` and LoRA it is the supervised half of PAFT (Pentyala et al. 2024, arXiv:2406.17923).
    """
    return mle().replace(form="demonstrations", sparsity=sparsity)


@preset(sft)
def dft() -> Method:
    """DFT (Wu et al. 2025, arXiv:2508.05629): `sft` that weights each token's loss by the token's own probability.

    A token that the model finds very unlikely is hardly trained on.
    """
    return sft().replace(surrogate=kernels.probability_weighted_nll)


@preset(sft)
def distill(*, mix: float = 0.5, on_policy: float = 0.5, temperature: float = 1.0) -> Method:
    """GKD (Agarwal et al. 2023, arXiv:2306.13649): distillation from a teacher model, which `reference` names.

    `mix` is 0 for the forward KL, 1 for the reverse KL, and between them for a Jensen-Shannon divergence. A share
    `on_policy` of the batches are the student's own samples. If that share is 1, the data needs only prompts.
    """
    rollout: Part = bind(rollouts.given_or_sampled, on_policy=on_policy)
    if on_policy == 0:
        rollout = rollouts.given
    elif on_policy == 1:
        rollout = rollouts.unscored
    return sft().replace(
        form="prompts" if on_policy == 1 else "demonstrations",
        rollout=rollout,
        divergence=Divergence(mix=mix, temperature=temperature),
        surrogate=kernels.token_divergence,
    )


@preset(None)
def reward_model(*, loss: str = "bradley_terry", centring: float = 0.0) -> Method:
    """A reward model (Ouyang et al. 2022, arXiv:2203.02155): a head that scores a response at its last token.

    `loss` is `bradley_terry` for pairs, with the margin of any `margin` column, or `ranking` for lists. For single
    responses it is `logistic` on labels and ratings, or `squared` on any scores. The loss `soft` reads each pair's
    `chance`, as distilled RLAIF does. The loss `signed` also fits the signs of a pair's scores, as Safe RLHF's cost
    model does. `centring` keeps the scores of pairs near 0, and is 0.01 in Eisenstein et al. 2023.
    """
    form, surrogate, weights = choose(
        "loss",
        loss,
        bradley_terry=("pairs", kernels.bradley_terry, kernels.pair_mean),
        soft=("soft_pairs", kernels.soft_bradley_terry, kernels.pair_mean),
        signed=("scored_pairs", kernels.signed_bradley_terry, kernels.pair_mean),
        ranking=("lists", bind(kernels.pair_logistic, mean=True), kernels.pair_mean),
        logistic=("ratings", kernels.point_logistic, kernels.response_mean),
        squared=("rewards", kernels.point_squared, kernels.response_mean),
    )
    return mle().replace(
        form=form,
        heads=Heads(rates="response"),
        score=kernels.last_value,
        surrogate=surrogate,
        penalties=bind(kernels.score_centring, weight=centring) if may_be_nonzero(centring) else (),
        weights=weights,
    )


@preset(reward_model)
def process_reward_model() -> Method:
    """A process reward model (Lightman et al. 2023, arXiv:2305.20050): a head that rates each reasoning step."""
    return mle().replace(form="steps", heads=Heads(rates="step"), surrogate=kernels.step_logistic)


@preset(sft)
def cql(
    *, gamma: float = 0.99, alpha: float = 0.1, nll_weight: float = 1.0, target_rate: float = 0.005, steer: float = 8.0
) -> Method:
    """CQL (Kumar et al. 2020, arXiv:2006.04779): offline Q-learning that lowers Q for tokens that the data lacks.

    The model's logits are trained to imitate the data at the same time, and decoding adds `steer` times Q to them. The
    defaults are those of the CQL baseline in the ILQL paper, whose code has two Q heads and no factor of one half in
    the Bellman term.
    """
    return sft().replace(
        form="rewards",
        heads=Heads(rates="token", target_rate=target_rate, steer=steer),
        surrogate=bind(kernels.greedy_bellman, gamma=gamma),
        penalties=(bind(kernels.conservative, alpha=alpha), bind(kernels.nll, weight=nll_weight)),
    )


@preset(cql)
def ilql(
    *,
    gamma: float = 0.99,
    tau: float = 0.6,
    alpha: float = 0.25,
    nll_weight: float = 1.0,
    target_rate: float = 0.005,
    steer: float = 8.0,
) -> Method:
    """ILQL (Snell et al. 2022, arXiv:2206.11871): `cql` with two Q heads, and an expectile in place of the maximum.

    The defaults are those of the authors' toxicity task. This preset uses one network, which their code allows. Their
    runs use three networks, with deeper heads.
    """
    return cql(alpha=alpha, nll_weight=nll_weight, target_rate=target_rate, steer=steer).replace(
        heads={"twin": True},
        critic=Critic(
            network="shared", targets=None, loss=bind(kernels.expectile_loss, tau=tau), learning_rate_scale=1
        ),
        surrogate=bind(kernels.twin_bellman, gamma=gamma),
    )


@preset(process_reward_model)
def verifier_q(*, gamma: float = 0.99, tau: float = 0.9, target_rate: float = 0.005) -> Method:
    """VerifierQ (Qi et al. 2024, arXiv:2410.08048): a process reward model that is trained by offline Q-learning.

    A step's score therefore reflects the steps that follow it. The paper's conservative term is left out, since its
    formula could not be established. The defaults, and fitting the last step to its label, are this package's choices.
    """
    value_loss = bind(kernels.step_expectile, tau=tau)
    return process_reward_model().replace(
        heads={"target_rate": target_rate},
        critic=Critic(network="shared", reads="after", targets=None, loss=value_loss, learning_rate_scale=1.0),
        surrogate=bind(kernels.step_bellman, gamma=gamma),
    )
