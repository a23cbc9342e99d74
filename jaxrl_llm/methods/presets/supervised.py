"""Supervised training, distillation and reward models.

Offline Q-learning. One network carries every head, so the slow copies are of the heads alone.
"""

from jaxrl_llm import kernels, rollouts
from jaxrl_llm.methods.method import Method
from jaxrl_llm.methods.presets import choose, preset
from jaxrl_llm.methods.records import Critic, Divergence
from jaxrl_llm.models.heads import Heads
from jaxrl_llm.parts import bind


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
def distill(*, mix: float = 0.5, on_policy: float = 0.5, temperature: float = 1.0) -> Method:
    """GKD (Agarwal et al. 2023, arXiv:2306.13649): match the distribution of a teacher, which `reference` names.

    `mix` 0 is the forward KL, 1 the reverse, and between them Jensen-Shannon. A share `on_policy` of the batches are
    the student's own samples; at 1 the data needs only prompts.
    """
    sometimes = bind(rollouts.given_or_sampled, on_policy=on_policy)
    return sft().replace(
        form="prompts" if on_policy == 1 else "demonstrations",
        rollout={0: rollouts.given, 1: rollouts.unscored}.get(on_policy, sometimes),  # type: ignore[call-overload]
        divergence=Divergence(mix=mix, temperature=temperature),
        surrogate=kernels.token_divergence,
    )


@preset(None)
def reward_model(*, loss: str = "bradley_terry", centring: float = 0.0) -> Method:
    """A reward model (Ouyang et al. 2022, arXiv:2203.02155): one number at a response's last token.

    `loss` is `bradley_terry` on pairs, less any `margin` column; `ranking` on lists; or pointwise, `logistic` on
    labels and ratings and `squared` on any scores. `centring` is for pairs, and 0.01 in Eisenstein et al. 2023.
    `soft` reads each pair's `chance`, as distilled RLAIF does; `signed` also fits the signs of a pair's scores, as
    Safe RLHF's cost model does.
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
        penalties=bind(kernels.score_centring, weight=centring) if centring else (),
        weights=weights,
    )


@preset(reward_model)
def process_reward_model() -> Method:
    """A process reward model (Lightman et al. 2023, arXiv:2305.20050): at each step's end, whether it is right."""
    return mle().replace(form="steps", heads=Heads(rates="step"), surrogate=kernels.step_logistic)


@preset(sft)
def cql(
    *, gamma: float = 0.99, alpha: float = 0.1, nll_weight: float = 1.0, target_rate: float = 0.005, steer: float = 8.0
) -> Method:
    """CQL (Kumar et al. 2020, arXiv:2006.04779): Q-learning that holds down the tokens which the data lacks.

    The logits imitate the data meanwhile, and decoding adds `steer` times Q to them. The defaults are those of ILQL's
    baseline, whose code has two heads and no half in the Bellman term.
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

    The defaults are the authors' for toxicity. Their code allows one network; their runs take three, with deeper heads.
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
    """VerifierQ (Qi et al. 2024, arXiv:2410.08048): a process reward model whose steps answer for what follows them.

    The paper's conservative term is left out, since its formula could not be established. The defaults, and fitting
    the last step to its label, are ours.
    """
    fit = bind(kernels.step_expectile, tau=tau)
    return process_reward_model().replace(
        heads={"target_rate": target_rate},
        critic=Critic(network="shared", reads="after", targets=None, loss=fit, learning_rate_scale=1.0),
        surrogate=bind(kernels.step_bellman, gamma=gamma),
    )
