"""Presets, mostly variants of GRPO, that steer entropy, response length, the choice of data, or exploration.

The presets that steer length assume that the reward includes an outcome of 0 or 1. The presets that guide exploration
with a demonstration or a rubric are described in docs/how-to/demonstrations.md.
"""

from jaxrl_llm import kernels, prompts, rewards, rollouts
from jaxrl_llm.kernels.protocol import may_be_nonzero
from jaxrl_llm.methods.method import Method
from jaxrl_llm.methods.presets import choose, preset
from jaxrl_llm.methods.presets.grpo_family import dapo, dr_grpo, grpo
from jaxrl_llm.methods.presets.ppo_family import ppo
from jaxrl_llm.methods.records import Refill
from jaxrl_llm.parts import Part, bind

# Steering the policy's entropy.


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
    """Clip-Cov (Cui et al. 2025, arXiv:2505.22617): GRPO that drops a few tokens whose advantage and log-prob covary.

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
    """KL-Cov (Cui et al. 2025, arXiv:2505.22617): GRPO with a KL penalty on the tokens of largest covariance.

    The covariance is between a token's advantage and its log-prob, and the penalty holds the token near the old policy.
    The default `fraction` is the paper's for 7B models. For 32B it is 2e-4.
    """
    parent = clip_cov(beta=beta, dynamic_sampling=dynamic_sampling)
    penalty = bind(kernels.covariance_kl, fraction=fraction, weight=weight)
    return parent.replace(surrogate=kernels.unclipped, corrections=(), penalties=(penalty, *parent.penalties))


@preset(grpo)
def entropy_shaping(*, beta: float = 0.0, alpha: float = 0.4, clip_low: float = 0.2, clip_high: float = 0.28) -> Method:
    """Entropy-shaped advantages (Cheng et al. 2025, arXiv:2506.14758): GRPO with a bonus for uncertain tokens.

    The paper also adds `plus_entropy`, with an `alpha` of 0.1, to PPO with a `lam` of 1. The number of minibatches is
    DAPO's.
    """
    return grpo(beta=beta, clip_low=clip_low, clip_high=clip_high).replace(
        adjustments=bind(kernels.plus_entropy, alpha=alpha), weights=kernels.token_mean, group_size=8, minibatches=16
    )


@preset(grpo)
def magic(*, beta: float = 0.0, target: float = 0.2, rate: float = 1e-4, limit: float = 0.005) -> Method:
    """MAGIC (He et al. 2025, arXiv:2505.22312): GRPO with an entropy bonus that adapts to reach a `target` entropy."""
    parent = grpo(beta=beta)
    bonus = kernels.AdaptiveEntropy(target=target, rate=rate, limit=limit)
    return parent.replace(
        select=kernels.mixed_groups, penalties=(bonus, *parent.penalties), weights=kernels.token_mean, group_size=16
    )


# Steering the length of responses.


@preset(grpo)
def lcpo(
    *, beta: float = 0.001, goal: str = "exact", alpha: float = 3e-4, least: int | None = None, most: int | None = None
) -> Method:
    """LCPO (Aggarwal and Welleck 2025, arXiv:2503.04697): GRPO that rewards keeping to a requested length.

    `goal` is `exact` or `max`. The paper trains its `max` model from its `exact` model. Token budgets run from `least`
    to `most`, by default from a fortieth of the token limit to all of it. The paper's budgets run from 100 to 4,000,
    which the default `alpha` suits.
    """
    length_reward = choose("goal", goal, exact=kernels.exact_length, max=kernels.within_length)
    return grpo(beta=beta).replace(
        rollout=bind(rollouts.with_budget, least=least, most=most),
        shaping=bind(length_reward, alpha=alpha),
        group_size=16,
        minibatches=2,
    )


@preset(grpo)
def grpo_lambda(*, beta: float = 0.0, fraction: float = 0.2, alpha: float = 0.2) -> Method:
    """GRPO-lambda (Dai et al. 2025, arXiv:2505.18086): GRPO with a length penalty only in the easiest groups.

    The easiest groups are the `fraction` with the highest pass rates. The defaults have not been confirmed from the
    paper.
    """
    return grpo(beta=beta).replace(
        shaping=bind(kernels.shorter_when_easy, fraction=fraction, alpha=alpha), group_size=16
    )


@preset(grpo)
def grpo_lead(*, beta: float = 0.0, alpha: float = 0.05) -> Method:
    """GRPO-LEAD (Zhang and Zuo 2025, arXiv:2504.09696): GRPO that favours short correct responses and hard prompts.

    The authors' code leaves the length term out of groups whose shortest responses are under about 4,000 tokens.
    """
    return grpo(beta=beta).replace(
        shaping=bind(kernels.length_decay, alpha=alpha), adjustments=kernels.by_difficulty, group_size=8
    )


@preset(grpo)
def ada_grpo(*, beta: float = 0.001, tags: tuple[str, ...] = ("<ANSWER>", "<COT>", "<CODE>", "<LONG_COT>")) -> Method:
    """Ada-GRPO (Wu et al. 2025, arXiv:2505.20258): GRPO that at first rewards the formats which a group uses least.

    A response's format is the first of `tags` that it contains. Containing no tag also counts as a format, whereas the
    authors' reward scores such a response 0. Teach the formats with `sft` first.
    """
    return grpo(beta=beta).replace(
        rollout=bind(rollouts.by_format, tags=tuple(tags)), shaping=kernels.rarer_is_better, group_size=8
    )


# Choosing the prompts, or which responses to learn from.


@preset(ppo)
def adarft(
    *, beta: float = 0.001, column: str = "difficulty", goal: float = 0.5, rate: float = 50.0, alpha: float = 2.0
) -> Method:
    """AdaRFT (Shi et al. 2025, arXiv:2504.05520): PPO with a curriculum that holds the mean reward at `goal`.

    The authors define a prompt's difficulty as 100 * (1 - a reference model's pass rate). This preset reads it from the
    data's `column`, scaled to run from 0 to 100.
    """
    return ppo(beta=beta).replace(prompts=prompts.NearTarget(column=column, goal=goal, rate=rate, alpha=alpha))


@preset(grpo)
def srpo(*, beta: float = 0.0, clip_low: float = 0.2, clip_high: float = 0.2) -> Method:
    """SRPO (Zhang et al. 2025, arXiv:2504.14286): GRPO whose later epochs skip prompts that were always solved.

    A prompt is skipped once all the responses of its group were correct. A truncated response gets an advantage of 0.
    For the paper's two stages, set `prompts` to `{name: Stages, domains: [math, code], solved: 1}`.
    """
    return grpo(beta=beta, clip_low=clip_low, clip_high=clip_high).replace(
        prompts=prompts.Unsolved(solved=1.0),
        adjustments=kernels.zero_if_truncated,
        weights=kernels.token_mean,
        group_size=32,
    )


@preset(grpo)
def gfpo(*, beta: float = 0.0, fraction: float = 0.5, efficiency: bool = False, adaptive: bool = False) -> Method:
    """GFPO (Shrivastava et al. 2025, arXiv:2508.09726): GRPO that learns from the shortest responses of each group.

    It keeps a `fraction` of the group. With `efficiency`, it keeps the responses with the most reward per token, and
    with `adaptive` it keeps fewer for an easy prompt. The other responses still count in the mean over tokens. `beta`
    is this package's choice.
    """
    if adaptive:
        return gfpo(beta=beta).replace(advantage=kernels.AdaptiveConcise(fraction=fraction, efficiency=efficiency))
    concise = bind(kernels.concise_zscore, fraction=fraction, efficiency=efficiency)
    return grpo(beta=beta).replace(advantage=concise, weights=kernels.token_mean, group_size=16)


@preset(grpo)
def pods(*, beta: float = 0.0, fraction: float = 0.25) -> Method:
    """PODS (Xu et al. 2025, arXiv:2504.13818): GRPO on the `fraction` of each group whose rewards vary most."""
    return grpo(beta=beta).replace(select=bind(kernels.widest_spread, fraction=fraction), shaping=kernels.only_kept)


@preset(grpo)
def repo(*, beta: float = 0.0, strategy: str = "best", replays: int = 8, capacity: int = 16) -> Method:
    """RePO (Li et al. 2025, arXiv:2506.09340): GRPO with a replay buffer of each prompt's earlier responses.

    New and replayed responses are standardised separately. `strategy` is "best", "newest", "widest" or "all". As in the
    authors' code, the loss is one mean over both kinds of response. Their KL term, which is off, covers only the new
    responses, whereas this preset's covers both.
    """
    return grpo(beta=beta).replace(
        rollout=bind(rollouts.with_replay, strategy=strategy, replays=replays, capacity=capacity),
        advantage=kernels.split_zscore,
        ratio=kernels.sampler_ratio,
        group_size=8,
    )


# Guiding exploration with a demonstration or a rubric.


@preset(dr_grpo)
def luffy(
    *,
    beta: float = 0.0,
    column: str | None = None,
    gamma: float = 0.1,
    clip: float | None = None,
    entropy_weight: float = 0.001,
) -> Method:
    """LUFFY (Yan et al. 2025, arXiv:2504.14945): Dr. GRPO with an off-policy demonstration in each group.

    Policy shaping stresses the demonstration's unlikely tokens. As in the authors' script, no ratio is clipped unless
    `clip` is set, and the loss is divided by a constant. That script averages the entropy bonus over tokens, whereas
    here the bonus has the surrogate's weights.
    """
    parent = _guided(dr_grpo(beta=beta), rollouts.with_demonstration, column)
    bonus = (bind(kernels.entropy_bonus, weight=entropy_weight),) if may_be_nonzero(entropy_weight) else ()
    shaped = bind(kernels.policy_shaped, gamma=gamma, clip=clip)
    return parent.replace(surrogate=shaped, penalties=(*parent.penalties, *bonus), minibatches=2)


@preset(luffy)
def srft(*, beta: float = 0.0, column: str | None = None, nll_weight: float = 0.5, good_weight: float = 0.1) -> Method:
    """SRFT (Fu et al. 2025, arXiv:2506.19767): imitation and reinforcement at once, balanced by the policy's entropy.

    The paper does not specify the reduction. This preset adds a mean over demonstration tokens to a mean over sampled
    tokens. It takes one update per batch, since it has no importance ratio.
    """
    return luffy(beta=beta, column=column, entropy_weight=0.0).replace(
        advantage=kernels.zscore,
        surrogate=bind(kernels.entropy_balanced, nll_weight=nll_weight, good_weight=good_weight),
        weights=kernels.origin_means,
        minibatches=1,
    )


@preset(dr_grpo)
def hpt(*, beta: float = 0.0, column: str | None = None, gate: float = 0.0, nll_weight: float = 1.0) -> Method:
    """HPT (Lv et al. 2025, arXiv:2509.04419): SFT on prompts whose pass rate is `gate` or less, Dr. GRPO on the rest.

    A group of 9 is 8 samples and the demonstration. The authors' `gate` is 0 for Qwen and 0.25 for Llama. Their
    script also leaves out the clip, and adds an entropy bonus of 0.001.
    """
    return _guided(dr_grpo(beta=beta), rollouts.with_demonstration, column).replace(
        select=bind(kernels.imitate_if_failing, gate=gate),
        advantage=kernels.sampled_centre,
        weights=kernels.sampled_constant,
        terms=bind(kernels.demonstration_nll, weight=nll_weight),
        group_size=9,
        minibatches=2,
    )


@preset(dr_grpo)
def prefix_rft(
    *, beta: float = 0.0, column: str | None = None, least: float = 0.05, most: float = 0.95, fraction: float = 0.2
) -> Method:
    """Prefix-RFT (Huang et al. 2025, arXiv:2507.01679): Dr. GRPO where one response continues a demonstration.

    The prefix that is given is a share of the demonstration. That share is `most` at first, and by the end of the run
    anything from `least` up. Only the `fraction` of the batch's prefix tokens with the highest entropy are trained on.
    `least` has not been confirmed from the paper.
    """
    parent = _guided(dr_grpo(beta=beta), rollouts.with_prefix, column, least=least, most=most)
    return parent.replace(adjustments=bind(kernels.uncertain_prefix, fraction=fraction))


@preset(grpo)
def bread(*, beta: float = 0.001, column: str | None = None, pieces: int = 10, threshold: float = 0.5) -> Method:
    """BREAD (Zhang et al. 2025, arXiv:2506.17211): GRPO that gives a failing group just enough of a demonstration.

    A response passes if its reward is above `threshold`. The demonstration is cut into `pieces` of equal length, and
    the last piece is never shown. The hint is the first after which some responses pass and some fail. That cut, that
    rule and `beta` are this package's choices.
    """
    return _guided(grpo(beta=beta), rollouts.with_hints, column, pieces=pieces, threshold=threshold)


@preset(grpo)
def ruscarl(*, beta: float = 0.001, midpoint: float = 0.2, steepness: float = 125.0) -> Method:
    """RuscaRL (Zhou et al. 2025, arXiv:2508.16949): GRPO on a `rubric`, parts of which early samples can see.

    Across a group, the share of the criteria that is shown falls from all to none. It also fades away around `midpoint`
    of the run. Training uses the prompt without criteria. The criteria follow the user's turn, in this package's
    wording, whereas the authors put them in a system turn.
    """
    scaffolded = bind(rollouts.with_criteria, midpoint=midpoint, steepness=steepness)
    return grpo(beta=beta).replace(rollout=scaffolded, reward=rewards.rubric, group_size=8)


def _guided(parent: Method, rollout: Part, column: str | None, **settings: object) -> Method:
    """Return `parent` with a rollout that uses demonstrations.

    The demonstration is in the data's `column`. Without a column, it is the row's response, in any of the published
    formats.
    """
    form = "answers" if column is None else "prompts"
    return parent.replace(form=form, rollout=bind(rollout, column=column, **settings), group_size=8)
