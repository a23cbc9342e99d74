"""From token rewards [..., T] to one advantage a token. A masked token is skipped, as if it were not there.

Advantages [..., G, T] from a score for each step, or each token.

Credit for whole turns [..., T], from a critic that reads the state before each token.

Its value at a turn's first token is V(s), and at the last, which only closes the turn, Q(s, a).

Credit for responses that share their beginnings.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.kernels.advantages import centre, loo
from jaxrl_llm.kernels.penalties import k3
from jaxrl_llm.kernels.protocol import builtin_kernel, per_response
from jaxrl_llm.kernels.reductions import response_sum
from jaxrl_llm.kernels.statistics import (
    ROUNDING,
    bounded,
    centred,
    check_group,
    divisor,
    last_flagged,
    lengths,
    mean,
    next_flagged,
    scored,
    tokens_after,
    variance,
)


@builtin_kernel
def on_last_token(rewards: Array, mask: Array) -> Array:
    """Token rewards that are 0 but for each response's last token.

    >>> on_last_token(2.0, [1, 1, 0]).tolist()
    [0.0, 2.0, 0.0]
    """
    return jnp.where(mask & (tokens_after(mask) == 0), jnp.nan_to_num(rewards)[..., None], 0.0)


@builtin_kernel
def returns(token_rewards: Array, mask: Array, *, gamma: float = 1.0) -> Array:
    """The discounted sum of the rewards from each token on."""
    return gae(token_rewards, jnp.zeros_like(token_rewards), mask, gamma=gamma, lam=1.0)


@builtin_kernel
def gae(token_rewards: Array, values: Array, mask: Array, *, gamma: float = 1.0, lam: float = 0.95) -> Array:
    """Generalised advantage estimation (Schulman et al. 2016, arXiv:1506.02438). The value after the end is 0.

        delta_t = reward_t + gamma * V_(t+1) - V_t,   A_t = delta_t + gamma * lam * A_(t+1)

    >>> gae([0, 0, 1], [0, 0, 0], [1, 0, 1], lam=0.5).tolist()
    [0.5, 0.0, 1.0]
    """
    return _gae(token_rewards, jax.lax.stop_gradient(values), mask, gamma, lam)


@jax.jit  # or each call outside jit would compile the scan again
def _gae(token_rewards: Array, values: Array, mask: Array, gamma: float, lam: float | Array) -> Array:
    def step(after: tuple[Array, Array], now: tuple[Array, ...]) -> tuple[tuple[Array, Array], Array]:
        (next_value, next_advantage), (reward, value, live) = after, now
        advantage = reward + gamma * next_value - value + gamma * lam * next_advantage
        return (jnp.where(live, value, next_value), jnp.where(live, advantage, next_advantage)), live * advantage

    by_time = tuple(jnp.moveaxis(x, -1, 0) for x in (token_rewards, values, mask))
    zero = jnp.zeros(mask.shape[:-1], jnp.float32)
    return jnp.moveaxis(jax.lax.scan(step, (zero, zero), by_time, reverse=True)[1], 0, -1)


@builtin_kernel
def length_adaptive_gae(
    token_rewards: Array, values: Array, mask: Array, *, gamma: float = 1.0, alpha: float = 0.05
) -> Array:
    """`gae` with lam = 1 - 1 / (alpha * length), and at least 0 (Yue et al. 2025, arXiv:2504.05118)."""
    lam = jnp.maximum(1 - 1 / (alpha * lengths(mask)[..., 0]), 0.0)
    return gae(token_rewards, values, mask, gamma=gamma, lam=lam)


@builtin_kernel
def gae_targets(token_rewards: Array, values: Array, mask: Array, *, gamma: float = 1.0, lam: float = 0.95) -> Array:
    """A critic's targets, `gae` plus the values. With lam = 1 they are the returns."""
    return gae(token_rewards, values, mask, gamma=gamma, lam=lam) + jax.lax.stop_gradient(values)


@builtin_kernel
def optimal_token_baseline(
    token_rewards: Array,
    old_logp: Array,
    collision: Array,
    mask: Array,
    sampler_logp: Array | None = None,
    *,
    cap: float | None = None,
) -> Array:
    """The return, less the group's mean return at that step weighted by gradient size (arXiv:2602.07078).

        W_t = sum over s <= t of (1 - 2 p_s + sum of p^2),   baseline_t = sum(W_t * return_t) / sum(W_t)

    Steps count a response's own tokens, so tool output shifts nothing. A response that has outlasted the rest of its
    group has no baseline. Set `cap` beside `truncated_is`, whose squared weight then scales each term of W.

    Args:
        token_rewards: [..., G, T], as are the other arrays.
    """
    check_group(mask, "mask", -2)
    # At least (1 - p)^2. Rounding takes it below 0 for a certain token, and weights of both signs would cancel.
    chance = jnp.exp(jnp.minimum(old_logp, 0.0))
    energy = jnp.maximum(1 - 2 * chance + jax.lax.stop_gradient(collision), jnp.square(1 - chance))
    if cap is not None and sampler_logp is not None:
        energy *= jnp.square(jnp.minimum(jnp.exp(bounded(old_logp - sampler_logp)), cap))
    order = jnp.argsort(~mask, stable=True)
    gains, energy, live = (jnp.take_along_axis(x, order, -1) for x in (returns(token_rewards, mask), energy, mask))
    weights = live * energy.cumsum(-1)
    baseline = (weights * gains).sum(-2, keepdims=True) / (weights.sum(-2, keepdims=True) + 1e-8)
    advantage = live * (gains - jnp.where(live.sum(-2, keepdims=True) > 1, baseline, 0.0))
    return jnp.take_along_axis(advantage, jnp.argsort(order), -1)


@builtin_kernel
def on_steps(rewards: Array, step_rewards: Array, mask: Array) -> Array:
    """Token rewards with each step's on its own last token, and what else the reward holds on the response's.

    >>> on_steps(3.0, [0.5, 0.0, 1.5], [1, 1, 1]).tolist()
    [0.5, 0.0, 2.5]
    """
    return step_rewards + on_last_token(_outcome(rewards, step_rewards), mask)


@builtin_kernel
def step_zscores(token_rewards: Array, mask: Array, step_ends: Array | None = None, *, eps: float = 1e-6) -> Array:
    """The sum of the steps to come, standardised over all the group's (Shao et al. 2024, arXiv:2402.03300, 4.1.3).

    A response's last token ends a step, so with no others this is `zscore`. A step has all its tokens' rewards.

    >>> round(step_zscores([[1, 0, 1], [0, 0, 4]], [[1] * 3] * 2, [[0, 1, 0], [0] * 3])[0, 0].item(), 3)
    -1.155
    """
    check_group(mask, "mask", -2)
    ends = mask & ((tokens_after(mask) == 0) | (False if step_ends is None else step_ends))
    inside = jnp.where(ends, 0.0, token_rewards).cumsum(-1)  # such as costs, which go to their step
    before = jnp.roll(last_flagged(ends), 1, -1).at[..., 0].set(-1)
    totals = token_rewards + (inside - jnp.where(before < 0, 0.0, jnp.take_along_axis(inside, before, -1)))
    flat, live = (x.reshape(*mask.shape[:-2], -1) for x in (totals, ends))
    return returns((centred(flat, live, -1) / divisor(variance(flat, live, -1), eps)).reshape(mask.shape), mask)


@builtin_kernel
def worst_step_credit(
    rewards: Array, step_rewards: Array, step_ends: Array, mask: Array, max_length: Array, *, temperature: float = 0.1
) -> Array:
    """Returns in which only the worst step counts, as `temperature` falls (Cheng et al. 2025, arXiv:2504.15275).

        R_t = sum over s >= t of u_s * softmax(-u / temperature)_s,   A_t = R_t - b + `loo` of the rest of the reward

    b is the mean over the group's other responses of their R, summed over the tokens and divided by `max_length`.
    A response with no token is in neither baseline, since its steps cannot be told from the rest of its reward.
    """
    shares = jax.nn.softmax(jnp.where(step_ends & mask, -step_rewards / temperature, -1e30))
    gains = returns(step_rewards * shares, mask)
    baseline = _of_others(gains.sum(-1) / max_length, mask)
    outcome = loo(jnp.where(mask.any(-1), _outcome(rewards, step_rewards), jnp.nan))
    return mask * (gains + (outcome - baseline)[..., None])


@builtin_kernel
def implicit_credit(rewards: Array, values: Array, ref_logp: Array, mask: Array, *, beta: float = 0.05) -> Array:
    """PRIME's (Cui et al. 2025, arXiv:2502.01456), for `values` that are a second model's log-probs.

    u = beta * (values - ref_logp),   A_t = sum over s >= t of (u_s - the others' mean u) + `loo` of the rewards
    """
    u = beta * (jax.lax.stop_gradient(values) - ref_logp)
    return returns(u - _of_others(mean(u, mask, -1)[..., 0], mask)[..., None], mask) + mask * loo(rewards)[..., None]


@per_response
@builtin_kernel
def implicit_outcome_loss(values: Array, ref_logp: Array, correct: Array, *, beta: float = 0.05) -> Array:
    """For that model: cross-entropy of the outcome against sig(sum of u), [..., 1] (arXiv:2412.01981)."""
    logit = beta * (values - ref_logp).sum(-1, keepdims=True)
    return jax.nn.softplus(jnp.where(correct[..., None], -logit, logit))


def _outcome(rewards: Array, step_rewards: Array) -> Array:
    """The reward without its steps'. What rounding leaves must not be standardised into a signal."""
    rest = rewards - step_rewards.sum(-1)
    return jnp.where(jnp.abs(rest) <= ROUNDING * jnp.abs(step_rewards).sum(-1), 0.0, rest)


def _of_others(x: Array, mask: Array) -> Array:
    """For each response, the mean over the others that have a token."""
    live = mask.any(-1)
    return ((x * live).sum(-1, keepdims=True) - x * live) / jnp.maximum(live.sum(-1, keepdims=True) - 1, 1)


@builtin_kernel
def turn_advantage(
    token_rewards: Array, values: Array, turns: Array, mask: Array, *, gamma: float = 0.95, mix: float = 0.0
) -> Array:
    """Q(s, a) - V(s), for every token of the turn (Zhou et al. 2024, arXiv:2402.19446).

    `mix` moves Q towards its target, which is noisier but needs less of the critic. A turn of one token has no place
    for Q, and takes the target alone.

    >>> turn_advantage([0, 0, 0, 1], [0.25, 0.5, 0.75, 0.5], [0, 0, 1, 1], [1, 1, 1, 1]).tolist()
    [0.25, 0.25, -0.25, -0.25]
    """
    v, q, backup = _of_turns(token_rewards, values, turns, mask, gamma)
    return mask * (q + mix * (backup - q) - v)


@builtin_kernel
def turn_targets(token_rewards: Array, values: Array, turns: Array, mask: Array, *, gamma: float = 0.95) -> Array:
    """At a turn's last token, its rewards plus gamma * V of the next turn, or 0 after the last. Before that, Q."""
    _, q, backup = _of_turns(token_rewards, values, turns, mask, gamma)
    return mask * jnp.where(_edges(turns, mask)[1], backup, q)


@per_response
@builtin_kernel
def turn_sum(turns: Array, mask: Array) -> Array:
    """Weights that sum over a turn's tokens, then take the mean over turns."""
    return mask / jnp.maximum(_edges(turns, mask)[0].sum(), 1)


@per_response
@builtin_kernel
def turn_edges(turns: Array, mask: Array) -> Array:
    """`turn_sum` of each turn's first and last token alone, where a critic has V and Q."""
    first, last = _edges(turns, mask)
    return (first | last) * turn_sum(turns, mask)


def _of_turns(rewards: Array, values: Array, turns: Array, mask: Array, gamma: float) -> tuple[Array, Array, Array]:
    """For each token, its turn's V, Q, and target for Q."""
    values, (first, last) = jax.lax.stop_gradient(values), _edges(turns, mask)
    start, end, total = last_flagged(first), next_flagged(last), rewards.cumsum(-1)
    earned = _at(total, end) - _at(total, start - 1)
    backup = earned + gamma * _at(values, _at(next_flagged(first), end + 1, mask.shape[-1]))
    return _at(values, start), jnp.where(start == end, backup, _at(values, end)), backup


def _edges(turns: Array, mask: Array) -> tuple[Array, Array]:
    """Which tokens are the first of their turn, and which the last."""
    places = jnp.broadcast_to(jnp.arange(mask.shape[-1]), mask.shape)
    before, after = _at(last_flagged(mask), places - 1, -1), _at(next_flagged(mask), places + 1, -1)
    return mask & (_at(turns, before, -1) != turns), mask & (_at(turns, after, -1) != turns)


def _at(x: Array, places: Array, outside: int = 0) -> Array:
    return jnp.where((places >= 0) & (places < x.shape[-1]), jnp.take_along_axis(x, places, -1, mode="clip"), outside)


@builtin_kernel
def subtree_centre(rewards: Array, nodes: Array, mask: Array) -> Array:
    """A leaf's reward minus the mean under each of its ancestors, averaged (Li et al. 2025, arXiv:2508.17445).

    The ancestors are the root, and each of the leaf's `nodes` that another scored leaf shares.

    >>> subtree_centre([1, 0, 0, 0], [[0, 2], [0, 3], [1, 4], [1, 5]], [[1, 1]] * 4).tolist()
    [0.625, -0.375, -0.125, -0.125]
    """
    gap, live, places = centre(rewards), scored(rewards), jnp.arange(mask.shape[-1])
    before = jnp.where(places > 0, jnp.roll(last_flagged(mask), 1, -1), -1)
    opens = mask & ((before < 0) | (nodes != jnp.take_along_axis(nodes, jnp.maximum(before, 0), -1)))
    shared = opens[..., None, :] & mask[..., None, :, :] & (nodes[..., None, :] == nodes[..., None, :, :])
    # [..., G, G] the nodes that two leaves share. A leaf's k nearest are all that lie under `counts[k - 1]` ancestors.
    depths = jnp.where(live[..., None, :], shared.sum(-1), -1)
    order, sizes = jnp.argsort(-depths, -1), jnp.arange(1, gap.shape[-1] + 1)
    counts = -jnp.diff(jnp.take_along_axis(depths, order, -1), append=-1) * (sizes > 1)
    means = jnp.take_along_axis(jnp.broadcast_to(gap[..., None, :], order.shape), order, -1).cumsum(-1) / sizes
    return live * (counts * (gap[..., None] - means)).sum(-1) / jnp.maximum(counts.sum(-1), 1)


@builtin_kernel
def value_gains(rewards: Array, prefix_values: Array, step_ends: Array, mask: Array) -> Array:
    """For each token, the value after its step minus that before (Kazemnejad et al. 2024, arXiv:2410.01679).

    The value after the last step is the reward.

    >>> value_gains(1.0, [0.5, 0.5, 0.25], [0, 1, 1], [1, 1, 1]).tolist()
    [-0.25, -0.25, 0.75]
    """
    size = mask.shape[-1]

    def first(flags: Array) -> Array:
        """The first flagged place at or after each, or else `size`; for two places past the end too."""
        return jnp.pad(next_flagged(flags), [(0, 0)] * (mask.ndim - 1) + [(0, 2)], constant_values=size)

    following = jnp.take_along_axis(first(mask), first(mask & step_ends)[..., :size] + 1, -1)
    after = jnp.take_along_axis(jnp.concatenate([prefix_values, rewards[..., None]], -1), following, -1)
    return jnp.where(mask & scored(rewards)[..., None], after - prefix_values, 0.0)


@builtin_kernel
def earlier_is_better(correct: Array, rewards: Array) -> Array:
    """A group's n-th correct response gets 2^(1 - n), and a wrong one 0 (Dai et al. 2025, arXiv:2505.07686).

    >>> earlier_is_better([0, 1, 0, 1, 1], [0, 1, 0, 1, 1]).tolist()
    [0.0, 1.0, 0.0, 0.5, 0.25]
    """
    right = correct & scored(rewards)
    return jnp.where(scored(rewards), right * 0.5 ** (right.cumsum(-1) - 1), jnp.nan)


@per_response
@builtin_kernel
def summed_k3(logp: Array, ref_logp: Array, mask: Array, *, beta: float = 1.0, cap: float = 10.0) -> Array:
    """For `terms`: `k3`, at most `cap` a token, summed over each response and averaged over the responses."""
    return beta * response_sum(mask) * jnp.minimum(k3(logp, ref_logp), cap)
