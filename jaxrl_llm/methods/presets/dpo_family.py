"""DPO, and other losses on a chosen and a rejected response against a reference.

Losses on pairs that need no reference.

Methods for ranked lists of responses.

Methods for responses that are labelled or scored one by one.
"""

from jaxrl_llm import kernels, rollouts
from jaxrl_llm.kernels.protocol import check_positive
from jaxrl_llm.methods.method import Method
from jaxrl_llm.methods.presets import choose, chosen_nll, preset
from jaxrl_llm.methods.records import Critic, Resets
from jaxrl_llm.parts import Part, bind


@preset(None)
def dpo(*, beta: float = 0.1, smoothing: float = 0.0, mean: bool = False) -> Method:
    """DPO (Rafailov et al. 2023, arXiv:2305.18290): a Bradley-Terry loss on beta times each response's log-ratio.

    `smoothing` is the share of labels taken to be wrong. `mean` divides by length, as Tulu 3 does with `beta` 5.
    """
    return Method(
        form="pairs",
        rollout=rollouts.given,
        group_size=2,
        score=bind(kernels.implicit_reward, beta=beta, mean=mean),
        surrogate=bind(kernels.logistic, smoothing=smoothing),
        weights=kernels.pair_mean,
    )


@preset(dpo, alias=True)
def token_dpo(*, beta: float = 0.1) -> Method:
    """Token-level DPO (Rafailov et al. 2024, arXiv:2404.12358): DPO, read as each token earning its own log-ratio.

    In a dialogue only the assistant's tokens count, as they do in `dpo`.
    """
    return dpo(beta=beta)


@preset(dpo)
def ipo(*, beta: float = 0.1, mean: bool = False) -> Method:
    """IPO (Azar et al. 2023, arXiv:2310.12036): regress the gap in log-ratios to 1 / (2 beta).

    The paper prints sums, and has no one `beta`. TRL takes means, as it reports the authors did: set `mean`.
    """
    check_positive("beta", beta)
    return dpo(beta=1.0, mean=mean).replace(surrogate=bind(kernels.squared, margin=0.5 / beta))


@preset(dpo)
def gpo(*, beta: float = 0.1, loss: str = "squared") -> Method:
    """GPO (Tang et al. 2024, arXiv:2402.05749): DPO with any classification loss.

    `loss` is `logistic`, `hinge`, `squared`, `exponential`, `truncated_quadratic` or `savage`. The default is ours.
    """
    others = (kernels.hinge, kernels.squared, kernels.exponential, kernels.truncated_quadratic, kernels.savage)
    parent = dpo(beta=beta)
    return parent.replace(surrogate=choose("loss", loss, logistic=parent.surrogate, **{k.__name__: k for k in others}))


@preset(dpo)
def f_dpo(*, beta: float = 0.1, kind: str = "alpha", alpha: float = 0.5) -> Method:
    """f-DPO (Wang et al. 2023, arXiv:2309.16240): DPO under another divergence than the reverse KL.

    `kind` is `alpha`, `forward_kl`, `jensen_shannon` or `reverse_kl`. TRL's coefficient is 1 - `alpha`. The authors
    have no one `beta`.
    """
    return dpo().replace(score=bind(kernels.f_reward, beta=beta, kind=kind, alpha=alpha))


@preset(dpo)
def dpop(*, beta: float = 0.3, weight: float = 50.0) -> Method:
    """DPO-Positive (Pal et al. 2024, arXiv:2402.13228): a penalty if the chosen response grows less likely."""
    return dpo().replace(score=bind(kernels.anchored_reward, beta=beta, weight=weight))


@preset(dpo)
def r_dpo(*, beta: float = 0.1, alpha: float = 0.05) -> Method:
    """R-DPO (Park et al. 2024, arXiv:2403.19159): DPO where each token costs `alpha`. The defaults are unconfirmed."""
    return dpo().replace(score=bind(kernels.length_reward, beta=beta, alpha=alpha))


@preset(dpo)
def ld_dpo(*, beta: float = 0.1, alpha: float = 0.5) -> Method:
    """LD-DPO (Liu et al. 2024, arXiv:2409.06411): the longer response's extra tokens count only `alpha` times."""
    return dpo().replace(score=bind(kernels.shared_length_reward, beta=beta, alpha=alpha))


@preset(dpo)
def sdpo(*, beta: float = 0.1, rounds: int = 2) -> Method:
    """Stepwise DPO (Kim et al. 2024, arXiv:2403.19270): after each round of the steps the policy becomes the reference.

    Over one epoch each round has its own pairs. The paper takes the easiest first: sort them, and turn shuffling off.
    """
    return dpo(beta=beta).replace(resets=Resets(rounds=rounds))


@preset(dpo)
def beta_dpo(*, beta: float = 0.1, alpha: float = 0.6, fraction: float = 0.8) -> Method:
    """beta-DPO (Wu et al. 2024, arXiv:2407.08639): drop outlying pairs, and set beta for each batch by its gaps."""
    check_positive("beta", beta)
    return dpo(beta=1.0).replace(surrogate=kernels.DynamicLogistic(beta=beta, alpha=alpha, fraction=fraction))


@preset(dpo)
def rpo(*, beta: float = 0.1, scale: float = 1.0) -> Method:
    """Reward-aware preference optimization (Adler et al. 2024, arXiv:2406.11704): match the gap between two scores.

    `beta` is DPO's; the authors' sample config has 0.2.
    """
    return dpo(beta=beta).replace(form="scored_pairs", surrogate=bind(kernels.reward_aware, scale=scale))


@preset(dpo)
def dpo_nll(*, beta: float = 0.1, nll_weight: float = 1.0, reduction: str = "response_mean") -> Method:
    """Iterative RPO's loss (Pang et al. 2024, arXiv:2404.19733): DPO, plus imitation of the chosen response.

    TRL's `reduction` is `token_mean`.
    """
    return dpo(beta=beta).replace(terms=chosen_nll(nll_weight, reduction))


@preset(dpo)
def tdpo(*, beta: float = 0.1, alpha: float = 0.5, detach: bool = True) -> Method:
    """TDPO (Zeng et al. 2024, arXiv:2404.11999): DPO that also balances the two responses' exact KL to the reference.

    This is the paper's second form. Its first is `alpha` 1 without `detach`.
    """
    return dpo().replace(score=bind(kernels.divergence_reward, beta=beta, alpha=alpha, detach=detach))


@preset(dpo)
def robust_dpo(*, beta: float = 0.1, smoothing: float = 0.1) -> Method:
    """Robust DPO (Chowdhury et al. 2024, arXiv:2403.00409): unbiased if a share `smoothing` of labels are flipped."""
    return dpo(beta=beta).replace(surrogate=bind(kernels.unbiased_logistic, smoothing=smoothing))


@preset(dpo)
def udpo(*, beta: float = 0.1, smoothing: float = 4 / 9) -> Method:
    """UDPO (Wang et al. 2026, arXiv:2607.03248): the likelihood of labels that are flipped with chance `smoothing`."""
    return dpo(beta=beta).replace(surrogate=bind(kernels.noisy_logistic, smoothing=smoothing))


@preset(dpo)
def exo(*, beta: float = 0.1, smoothing: float = 1e-3) -> Method:
    """EXO (Ji et al. 2024, arXiv:2402.00856): the KL between the model's preference and the label's, reversed."""
    return dpo(beta=beta).replace(surrogate=bind(kernels.reverse_logistic, smoothing=smoothing))


@preset(dpo)
def nca(*, beta: float = 0.01) -> Method:
    """NCA (Chen et al. 2024, arXiv:2402.05369): a contrastive loss that also holds each response's own score."""
    return dpo(beta=beta).replace(surrogate=kernels.noise_contrastive)


@preset(dpo)
def bco(*, beta: float = 0.01) -> Method:
    """BCO on pairs (Jung et al. 2024, arXiv:2404.04656): classify each response by its score, with no reward shift."""
    return dpo(beta=beta).replace(surrogate=kernels.classified)


@preset(dpo)
def mpo(*, beta: float = 0.1, weight: float = 0.2, nll_weight: float = 1.0) -> Method:
    """MPO (Wang et al. 2024, arXiv:2411.10442), as TRL has it: 1 - `weight` of DPO, `weight` of BCO, and imitation."""
    return dpo_nll(beta=beta, nll_weight=nll_weight, reduction="token_mean").replace(
        surrogate=bind(kernels.logistic, weight=1 - weight),
        penalties=bind(kernels.classified, weight=weight),
    )


@preset(dpo)
def aot(*, beta: float = 0.01, smoothing: float = 0.0, by_pair: bool = True) -> Method:
    """AOT (Melnyk et al. 2024, arXiv:2406.05882): DPO between equal quantiles of a batch, and not within each pair."""
    loss = bind(kernels.quantile_logistic, beta=beta, smoothing=smoothing, by_pair=by_pair)
    return dpo(beta=beta).replace(surrogate=loss)


@preset(dpo)
def apo(*, beta: float = 0.1, down: bool = False) -> Method:
    """APO (D'Oosterlinck et al. 2024, arXiv:2408.06266): push chosen responses up, or `down` if they are poor."""
    return dpo(beta=beta).replace(surrogate=bind(kernels.anchored, down=down))


@preset(dpo)
def discopop(*, beta: float = 0.05, temperature: float = 0.05) -> Method:
    """DiscoPOP (Lu et al. 2024, arXiv:2406.08414): a blend of the logistic and exponential losses."""
    return dpo(beta=beta).replace(surrogate=bind(kernels.blended, temperature=temperature))


@preset(dpo)
def sppo_hard(*, beta: float = 0.001) -> Method:
    """SPPO on labelled pairs (Wu et al. 2024, arXiv:2405.00675): regress the log-ratios to +-1 / (2 beta)."""
    check_positive("beta", beta)
    return dpo(beta=1.0).replace(surrogate=bind(kernels.opposed, margin=0.5 / beta))


@preset(dpo)
def wpo(*, beta: float = 0.01) -> Method:
    """WPO (Zhou et al. 2024, arXiv:2406.11827): DPO, with each pair weighed by how on-policy it is."""
    return dpo(beta=beta).replace(corrections=kernels.on_policy_weight)


@preset(dpo)
def cpo(*, beta: float = 0.1, nll_weight: float = 1.0, reduction: str = "token_mean") -> Method:
    """CPO (Xu et al. 2024, arXiv:2401.08417): DPO with no reference, plus imitation of the chosen response."""
    return dpo().replace(score=bind(kernels.likelihood, beta=beta), terms=chosen_nll(nll_weight, reduction))


@preset(cpo)
def slic_hf(*, margin: float = 1.0, nll_weight: float = 0.1) -> Method:
    """SLiC-HF (Zhao et al. 2023, arXiv:2305.10425): a hinge on log-probs, plus imitation of the chosen response.

    `nll_weight` is ours. For its sample-rank form, set `form: prompts`, `rollout: from_round` and `paired: true`.
    """
    return cpo(beta=1.0, nll_weight=nll_weight, reduction="response_sum").replace(
        surrogate=bind(kernels.hinge, margin=margin)
    )


@preset(cpo)
def simpo(*, beta: float = 2.0, margin: float = 1.0, smoothing: float = 0.0) -> Method:
    """SimPO (Meng et al. 2024, arXiv:2405.14734): the mean log-prob as the reward. `margin` is the paper's gamma."""
    return dpo().replace(
        score=bind(kernels.likelihood, beta=beta, mean=True),
        surrogate=bind(kernels.logistic, margin=margin, smoothing=smoothing),
    )


@preset(simpo)
def alphapo(*, beta: float = 2.5, margin: float = 0.1, power: float = 0.25) -> Method:
    """AlphaPO (Gupta et al. 2025, arXiv:2501.03884): SimPO with its reward bent by `power`, the paper's alpha."""
    return simpo(margin=margin).replace(score=bind(kernels.likelihood, beta=beta, mean=True, power=power))


@preset(cpo)
def orpo(*, weight: float = 0.1) -> Method:
    """ORPO (Hong et al. 2024, arXiv:2403.07691): imitation of the chosen response, plus `weight` times an odds ratio.

    TRL calls that weight `beta`, and its imitation also covers the prompt.
    """
    return dpo().replace(
        score=kernels.log_odds,
        surrogate=bind(kernels.logistic, weight=weight),
        terms=chosen_nll(1.0, "response_mean"),
    )


@preset(slic_hf)
def rrhf(*, nll_weight: float = 1.0, reduction: str = "response_sum") -> Method:
    """RRHF (Yuan et al. 2023, arXiv:2304.05302): a hinge on each misranked pair, plus imitation of the best response.

    The authors' code takes the mean over that response's tokens.
    """
    return dpo().replace(
        form="lists",
        score=bind(kernels.likelihood, mean=True),
        surrogate=bind(kernels.pair_hinge, margin=0.0),
        terms=chosen_nll(nll_weight, reduction),
    )


@preset(rrhf)
def pro(*, nll_weight: float = 0.05, scaled: bool = True) -> Method:
    """PRO (Song et al. 2023, arXiv:2306.17492): the likelihood of the ranking, plus imitation of the best response.

    For ranks that come with no scores, turn `scaled` off.
    """
    imitate = bind(kernels.best_nll, weight=nll_weight) if nll_weight else ()
    return rrhf(nll_weight=0.0).replace(surrogate=bind(kernels.list_mle, scaled=scaled), penalties=imitate)


@preset(dpo)
def lipo(*, beta: float = 0.05, loss: str = "lambda") -> Method:
    """LiPO (Liu et al. 2024, arXiv:2402.01878): a learning-to-rank loss on DPO's implicit rewards.

    `loss` is `pair_hinge`, `pair_logistic` or `list_mle`; or, for scores from 0 to 1, `lambda`, `softmax`, `point_mse`
    or `point_sigmoid`.
    """
    by_order = {"pair_hinge": kernels.pair_hinge, "pair_logistic": kernels.pair_logistic, "list_mle": kernels.list_mle}
    by_point = {"point_mse": kernels.point_squared, "point_sigmoid": kernels.point_logistic}
    by_rating = {"lambda": kernels.lambda_logistic, "softmax": kernels.list_softmax}
    return dpo(beta=beta).replace(
        form="lists" if loss in by_order else "rated_lists",
        surrogate=choose("loss", loss, **by_order, **by_point, **by_rating),
        weights=kernels.list_sum if loss in by_point else kernels.pair_mean,
    )


def unpaired(beta: float, form: str, surrogate: Part) -> Method:
    return dpo(beta=beta).replace(form=form, group_size=1, surrogate=surrogate, weights=kernels.response_mean)


@preset(dpo)
def kto(*, beta: float = 0.1, good_weight: float = 1.0, bad_weight: float = 1.0, centred: bool = True) -> Method:
    """KTO (Ethayarajh et al. 2024, arXiv:2402.01306): push good responses above a reference point, and bad ones below.

    That point takes one more forward pass of each model; without `centred` it is 0, which is unpaired APO. Keep
    `good_weight` times the good rows at 1 to 4/3 of `bad_weight` times the bad.
    """
    loss = bind(kernels.prospect, beta=beta) if centred else kernels.utility
    return unpaired(beta, "labels", bind(loss, good_weight=good_weight, bad_weight=bad_weight))


@preset(kto)
def dro(*, beta: float = 1.0) -> Method:
    """DRO (Richemond et al. 2024, arXiv:2405.19107): regress the reward on a value plus beta * the log-ratio."""
    fit = Critic(targets=None, loss=None, learning_rate_scale=1.0)
    return unpaired(beta, "rewards", bind(kernels.soft_value_error, beta=beta)).replace(critic=fit)


@preset(kto)
def una(*, beta: float = 0.03, loss: str = "mse") -> Method:
    """UNA (Wang et al. 2024, arXiv:2408.15339): fit the sigmoid of the implicit reward to the feedback.

    `loss` is `mse` or `bce` on labels and on scores from 0 to 1, or `pair`, which is DPO. For labels the authors'
    `beta` is 0.01.
    """
    surrogate = choose("loss", loss, mse=kernels.point_brier, bce=kernels.point_logistic, pair=None)
    return unpaired(beta, "ratings", surrogate) if surrogate else dpo(beta=beta)


@preset(una)
def uft(*, beta: float = 0.03) -> Method:
    """UFT (Wang et al. 2024, arXiv:2410.21438): UNA on a mix of scored data and demonstrations, which score 1."""
    return una(beta=beta).replace(form="ratings_or_demonstrations")


@preset(kto)
def npo(*, beta: float = 0.1, retain_weight: float = 0.0) -> Method:
    """NPO (Zhang et al. 2024, arXiv:2404.05868): unlearn responses, with a gradient that fades as they go.

    Rows with no label, or a bad one, are forgotten. With `retain_weight`, those labelled good are imitated.
    """
    forget = unpaired(beta, "negatives", bind(kernels.forgetting, beta=beta))
    retain = bind(kernels.correct_nll, weight=retain_weight)
    return (
        forget.replace(form="labels_or_negatives", weights=kernels.wrong_mean, terms=retain)
        if retain_weight
        else forget
    )


@preset(npo)
def d2o(*, beta: float = 0.1, alpha: float = 0.1) -> Method:
    """D2O (Duan et al. 2024, arXiv:2403.03419): prefer a group of the model's own samples to one bad response.

    One reference scores both, as in the paper's experiments. The samples are new each step.
    """
    return dpo(beta=1.0).replace(
        form="negatives",
        rollout=rollouts.beside_given,
        group_size=11,
        surrogate=bind(kernels.against_last, beta=beta, alpha=alpha),
    )
