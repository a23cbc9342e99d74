"""Kernels that give each token its own advantage, from a critic, from process rewards, by turn, or in a tree.

They run before a batch's updates, as `Method.advantage` or as a critic's targets. A masked token is skipped, as if it
were not in the response. The few losses and reductions that belong to one of these schemes stand beside it.

In the equations, t counts tokens, V is the critic's value and A the advantage. The package's docstring defines the
axes.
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
    check_group,
    clip_exponent,
    has_reward,
    last_flagged,
    masked_centre,
    masked_mean,
    masked_variance,
    next_flagged,
    response_lengths,
    safe_std,
    tokens_after,
)

# Returns and advantages from token rewards.


@builtin_kernel
def on_last_token(rewards: Array, mask: Array) -> Array:
    """Return token rewards that put each response's reward on its last token, and 0 on the others.

    Shapes: `rewards` [P, G]; `mask` [P, G, T] -> [P, G, T].

    >>> on_last_token(2.0, [1, 1, 0]).tolist()
    [0.0, 2.0, 0.0]
    """
    return jnp.where(mask & (tokens_after(mask) == 0), jnp.nan_to_num(rewards)[..., None], 0.0)


@builtin_kernel
def returns(token_rewards: Array, mask: Array, *, gamma: float = 1.0) -> Array:
    """Return the discounted sum of the rewards from each token to the end of its response.

        return_t = reward_t + gamma * return_(t+1)

    Shapes: `token_rewards`, `mask` [P, G, T] -> [P, G, T].
    """
    return gae(token_rewards, jnp.zeros_like(token_rewards), mask, gamma=gamma, lam=1.0)


@builtin_kernel
def gae(token_rewards: Array, values: Array, mask: Array, *, gamma: float = 1.0, lam: float = 0.95) -> Array:
    """Return the generalised advantage estimate (GAE) of each token. The value after the last token is 0.

        delta_t = reward_t + gamma * V_(t+1) - V_t
        A_t = delta_t + gamma * lam * A_(t+1)

    Shapes: `token_rewards`, `values`, `mask` [P, G, T] -> [P, G, T].

    Reference: Schulman et al. 2016, arXiv:1506.02438.

    >>> gae([0, 0, 1], [0, 0, 0], [1, 0, 1], lam=0.5).tolist()
    [0.5, 0.0, 1.0]
    """
    return _gae(token_rewards, jax.lax.stop_gradient(values), mask, gamma, lam)


@builtin_kernel
def length_adaptive_gae(
    token_rewards: Array, values: Array, mask: Array, *, gamma: float = 1.0, alpha: float = 0.05
) -> Array:
    """Return `gae` with a lambda that grows with the response's length.

        lam = max(1 - 1 / (alpha * length), 0)

    Shapes: `token_rewards`, `values`, `mask` [P, G, T] -> [P, G, T].

    Reference: Yue et al. 2025, arXiv:2504.05118.
    """
    lam = jnp.maximum(1 - 1 / (alpha * response_lengths(mask)[..., 0]), 0.0)
    return gae(token_rewards, values, mask, gamma=gamma, lam=lam)


@builtin_kernel
def gae_targets(token_rewards: Array, values: Array, mask: Array, *, gamma: float = 1.0, lam: float = 0.95) -> Array:
    """Return a critic's regression targets, which are `gae` plus the values. With `lam` 1 they are the returns.

    Shapes: `token_rewards`, `values`, `mask` [P, G, T] -> [P, G, T].
    """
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
    """Return each token's return minus a baseline: the group's mean return at that step, weighted by gradient size.

        W_t = sum over s <= t of (1 - 2 p_s + collision_s)
        baseline_t = sum(W_t * return_t) / sum(W_t),   with sums over the group

    p_s is the probability of the sampled token. Steps count only a response's trained tokens, so tool output does not
    shift them. Once a response has outlasted the rest of its group, it has no baseline. Set `cap` when the method uses
    `truncated_is`: each term of W is then multiplied by the square of the truncated importance weight.

    Shapes: `token_rewards`, `old_logp`, `collision`, `mask`, `sampler_logp` [P, G, T] -> [P, G, T].

    Reference: arXiv:2602.07078.
    """
    check_group(mask, "mask", -2)
    probability = jnp.exp(jnp.minimum(old_logp, 0.0))
    # The squared norm of the logits' gradient is at least (1 - p)^2. Without that floor, rounding makes it negative for
    # a near-certain token, and weights of both signs would cancel.
    squared_norm = jnp.maximum(1 - 2 * probability + jax.lax.stop_gradient(collision), jnp.square(1 - probability))
    if cap is not None and sampler_logp is not None:
        squared_norm *= jnp.square(jnp.minimum(jnp.exp(clip_exponent(old_logp - sampler_logp)), cap))

    # Move each response's trained tokens to the front, so that the group's steps line up.
    order = jnp.argsort(~mask, stable=True)
    token_returns = jnp.take_along_axis(returns(token_rewards, mask), order, -1)
    squared_norm = jnp.take_along_axis(squared_norm, order, -1)
    valid = jnp.take_along_axis(mask, order, -1)

    weights = valid * squared_norm.cumsum(-1)
    baseline = (weights * token_returns).sum(-2, keepdims=True) / (weights.sum(-2, keepdims=True) + 1e-8)
    advantage = valid * (token_returns - jnp.where(valid.sum(-2, keepdims=True) > 1, baseline, 0.0))
    return jnp.take_along_axis(advantage, jnp.argsort(order), -1)


# Advantages from process rewards, which score each reasoning step or each token.


@builtin_kernel
def on_steps(rewards: Array, step_rewards: Array, mask: Array) -> Array:
    """Return token rewards with each step's reward on the step's last token, and the remainder on the response's.

    >>> on_steps(3.0, [0.5, 0.0, 1.5], [1, 1, 1]).tolist()
    [0.5, 0.0, 2.5]
    """
    return step_rewards + on_last_token(_outcome_reward(rewards, step_rewards), mask)


@builtin_kernel
def step_zscores(token_rewards: Array, mask: Array, step_ends: Array | None = None, *, eps: float = 1e-6) -> Array:
    """Standardise the step rewards over all the group's steps, and return each token's sum over the steps to come.

    A step's reward is the sum of its tokens' rewards. A response's last token always ends a step, so without other
    steps this is `zscore`.

    Shapes: `token_rewards`, `mask`, `step_ends` [P, G, T] -> [P, G, T].

    Reference: Shao et al. 2024, arXiv:2402.03300, 4.1.3.

    >>> round(step_zscores([[1, 0, 1], [0, 0, 4]], [[1] * 3] * 2, [[0, 1, 0], [0] * 3])[0, 0].item(), 3)
    -1.155
    """
    check_group(mask, "mask", -2)
    ends = mask & ((tokens_after(mask) == 0) | (False if step_ends is None else step_ends))
    # Rewards on a step's inner tokens, such as KL costs, are moved to the step's last token.
    inner_sum = jnp.where(ends, 0.0, token_rewards).cumsum(-1)
    previous_end = jnp.roll(last_flagged(ends), 1, -1).at[..., 0].set(-1)
    earlier_sum = jnp.where(previous_end < 0, 0.0, jnp.take_along_axis(inner_sum, previous_end, -1))
    step_totals = token_rewards + (inner_sum - earlier_sum)

    group_totals = step_totals.reshape(*mask.shape[:-2], -1)
    group_ends = ends.reshape(*mask.shape[:-2], -1)
    zscores = masked_centre(group_totals, group_ends, -1) / safe_std(masked_variance(group_totals, group_ends, -1), eps)
    return returns(zscores.reshape(mask.shape), mask)


@builtin_kernel
def worst_step_credit(
    rewards: Array, step_rewards: Array, step_ends: Array, mask: Array, max_length: Array, *, temperature: float = 0.1
) -> Array:
    """Return PURE's min-form advantages, in which only a response's worst step counts as `temperature` falls to 0.

    With u the step rewards:

        return_t = sum over s >= t of u_s * softmax(-u / temperature)_s
        A_t = return_t - b + loo(the reward that is not from steps)

    The baseline b is the mean, over the group's other responses, of their returns summed over the tokens and divided by
    `max_length`. A response with no token is in neither baseline, since its step rewards cannot be told from the rest
    of its reward.

    Shapes: `rewards` [P, G]; `step_rewards`, `step_ends`, `mask` [P, G, T]; `max_length` a scalar -> [P, G, T].

    Reference: Cheng et al. 2025, arXiv:2504.15275.
    """
    step_weights = jax.nn.softmax(jnp.where(step_ends & mask, -step_rewards / temperature, -1e30))
    token_returns = returns(step_rewards * step_weights, mask)
    baseline = _mean_of_others(token_returns.sum(-1) / max_length, mask)
    outcome = loo(jnp.where(mask.any(-1), _outcome_reward(rewards, step_rewards), jnp.nan))
    return mask * (token_returns + (outcome - baseline)[..., None])


@builtin_kernel
def implicit_credit(rewards: Array, values: Array, ref_logp: Array, mask: Array, *, beta: float = 0.05) -> Array:
    """Return PRIME's advantages, for which `values` are the log-probs of an implicit process reward model.

        u = beta * (values - ref_logp)
        A_t = sum over s >= t of (u_s - the other responses' mean u) + loo(rewards)

    Shapes: `rewards` [P, G]; `values`, `ref_logp`, `mask` [P, G, T] -> [P, G, T].

    Reference: Cui et al. 2025, arXiv:2502.01456.
    """
    implicit_rewards = beta * (jax.lax.stop_gradient(values) - ref_logp)
    baseline = _mean_of_others(masked_mean(implicit_rewards, mask, -1)[..., 0], mask)
    return returns(implicit_rewards - baseline[..., None], mask) + mask * loo(rewards)[..., None]


@per_response
@builtin_kernel
def implicit_outcome_loss(values: Array, ref_logp: Array, correct: Array, *, beta: float = 0.05) -> Array:
    """Return the loss that trains the implicit process reward model of `implicit_credit` on outcomes.

        loss = cross_entropy(correct, sigmoid(beta * sum(values - ref_logp)))

    Shapes: `values`, `ref_logp` [P, G, T]; `correct` [P, G] -> [P, G, 1].

    Reference: arXiv:2412.01981.
    """
    logit = beta * (values - ref_logp).sum(-1, keepdims=True)
    return jax.nn.softplus(jnp.where(correct[..., None], -logit, logit))


# Advantages for whole turns of an episode, from a critic that reads the state before each token.


@builtin_kernel
def turn_advantage(
    token_rewards: Array, values: Array, turns: Array, mask: Array, *, gamma: float = 0.95, mix: float = 0.0
) -> Array:
    """Return Q(s, a) - V(s) of each turn, for every token of the turn.

    The critic's value at a turn's first token is V(s). Its value at the last token, which only closes the turn, is Q(s,
    a). `mix` moves Q towards its one-step target, which is noisier but relies less on the critic. A turn of one token
    has no position for Q, and uses the target alone.

    Shapes: `token_rewards`, `values`, `turns`, `mask` [P, G, T] -> [P, G, T].

    Reference: Zhou et al. 2024, arXiv:2402.19446.

    >>> turn_advantage([0, 0, 0, 1], [0.25, 0.5, 0.75, 0.5], [0, 0, 1, 1], [1, 1, 1, 1]).tolist()
    [0.25, 0.25, -0.25, -0.25]
    """
    state_value, action_value, target = _turn_values(token_rewards, values, turns, mask, gamma)
    return mask * (action_value + mix * (target - action_value) - state_value)


@builtin_kernel
def turn_targets(token_rewards: Array, values: Array, turns: Array, mask: Array, *, gamma: float = 0.95) -> Array:
    """Return the critic's regression targets for `turn_advantage`.

    At a turn's last token, the target is the turn's reward plus `gamma` times V of the next turn, where V is 0 after
    the last turn. At the turn's other tokens, the target is the turn's Q.

    Shapes: `token_rewards`, `values`, `turns`, `mask` [P, G, T] -> [P, G, T].
    """
    _, action_value, target = _turn_values(token_rewards, values, turns, mask, gamma)
    return mask * jnp.where(_turn_boundaries(turns, mask)[1], target, action_value)


@per_response
@builtin_kernel
def turn_sum(turns: Array, mask: Array) -> Array:
    """Return loss weights that sum over each turn's tokens, and then average over the turns.

    Shapes: `turns`, `mask` [P, G, T] -> [P, G, T].
    """
    return mask / jnp.maximum(_turn_boundaries(turns, mask)[0].sum(), 1)


@per_response
@builtin_kernel
def turn_edges(turns: Array, mask: Array) -> Array:
    """Return the weights of `turn_sum` on only each turn's first and last token, where the critic gives V and Q.

    Shapes: `turns`, `mask` [P, G, T] -> [P, G, T].
    """
    first, last = _turn_boundaries(turns, mask)
    return (first | last) * turn_sum(turns, mask)


# Advantages for responses that share a prefix.


@builtin_kernel
def subtree_centre(rewards: Array, nodes: Array, mask: Array) -> Array:
    """Return each leaf's reward minus the mean reward under an ancestor, averaged over the leaf's ancestors.

    The ancestors are the root, and each of the leaf's `nodes` that another leaf with a reward shares.

    Shapes: `rewards` [P, G]; `nodes`, `mask` [P, G, T] -> [P, G].

    Reference: Li et al. 2025, arXiv:2508.17445.

    >>> subtree_centre([1, 0, 0, 0], [[0, 2], [0, 3], [1, 4], [1, 5]], [[1, 1]] * 4).tolist()
    [0.625, -0.375, -0.125, -0.125]
    """
    deviation = centre(rewards)
    valid = has_reward(rewards)
    positions = jnp.arange(mask.shape[-1])
    previous = jnp.where(positions > 0, jnp.roll(last_flagged(mask), 1, -1), -1)
    starts_node = mask & ((previous < 0) | (nodes != jnp.take_along_axis(nodes, jnp.maximum(previous, 0), -1)))
    shared = starts_node[..., None, :] & mask[..., None, :, :] & (nodes[..., None, :] == nodes[..., None, :, :])
    shared_depth = jnp.where(valid[..., None, :], shared.sum(-1), -1)  # [P, G, G]: how many nodes two leaves share.

    # With the leaves sorted nearest first, every ancestor's subtree is a prefix of that order.
    # `ancestors[..., k - 1]` counts the ancestors whose subtree is exactly the k nearest leaves.
    order = jnp.argsort(-shared_depth, -1)
    sizes = jnp.arange(1, deviation.shape[-1] + 1)
    ancestors = -jnp.diff(jnp.take_along_axis(shared_depth, order, -1), append=-1) * (sizes > 1)
    nearest_first = jnp.take_along_axis(jnp.broadcast_to(deviation[..., None, :], order.shape), order, -1)
    subtree_means = nearest_first.cumsum(-1) / sizes
    total = (ancestors * (deviation[..., None] - subtree_means)).sum(-1)
    return valid * total / jnp.maximum(ancestors.sum(-1), 1)


@builtin_kernel
def value_gains(rewards: Array, prefix_values: Array, step_ends: Array, mask: Array) -> Array:
    """Return, for each token, the value after its reasoning step minus the value before that step.

    The values are the rollout's `prefix_values`, and the value after the last step is the reward.

    Shapes: `rewards` [P, G]; `prefix_values`, `step_ends`, `mask` [P, G, T] -> [P, G, T].

    Reference: Kazemnejad et al. 2024, arXiv:2410.01679.

    >>> value_gains(1.0, [0.5, 0.5, 0.25], [0, 1, 1], [1, 1, 1]).tolist()
    [-0.25, -0.25, 0.75]
    """
    size = mask.shape[-1]

    def next_position(flags: Array) -> Array:
        """Return `next_flagged`, extended by two positions past the end."""
        return jnp.pad(next_flagged(flags), [(0, 0)] * (mask.ndim - 1) + [(0, 2)], constant_values=size)

    next_token = next_position(mask)
    step_end = next_position(mask & step_ends)[..., :size]
    next_step = jnp.take_along_axis(next_token, step_end + 1, -1)
    value_after = jnp.take_along_axis(jnp.concatenate([prefix_values, rewards[..., None]], -1), next_step, -1)
    return jnp.where(mask & has_reward(rewards)[..., None], value_after - prefix_values, 0.0)


@builtin_kernel
def earlier_is_better(correct: Array, rewards: Array) -> Array:
    """Return a reward of 2^(1 - n) for a group's n-th correct response, and 0 for a wrong response.

    Shapes: `correct`, `rewards` [P, G] -> [P, G].

    Reference: Dai et al. 2025, arXiv:2505.07686.

    >>> earlier_is_better([0, 1, 0, 1, 1], [0, 1, 0, 1, 1]).tolist()
    [0.0, 1.0, 0.0, 0.5, 0.25]
    """
    right = correct & has_reward(rewards)
    return jnp.where(has_reward(rewards), right * 0.5 ** (right.cumsum(-1) - 1), jnp.nan)


@per_response
@builtin_kernel
def summed_k3(logp: Array, ref_logp: Array, mask: Array, *, beta: float = 1.0, cap: float = 10.0) -> Array:
    """Return `k3`, capped at `cap` per token, summed over each response and averaged over the responses.

    It includes its own weights, so it goes in `terms`.

    Shapes: `logp`, `ref_logp`, `mask` [P, G, T] -> [P, G, T].
    """
    return beta * response_sum(mask) * jnp.minimum(k3(logp, ref_logp), cap)


@jax.jit  # Otherwise each eager call would compile the scan again.
def _gae(token_rewards: Array, values: Array, mask: Array, gamma: float, lam: float | Array) -> Array:
    """Run GAE's recursion backwards over the tokens. A masked token passes the carry on unchanged."""

    def step(carry: tuple[Array, Array], token: tuple[Array, ...]) -> tuple[tuple[Array, Array], Array]:
        next_value, next_advantage = carry
        reward, value, valid = token
        advantage = reward + gamma * next_value - value + gamma * lam * next_advantage
        carry = (jnp.where(valid, value, next_value), jnp.where(valid, advantage, next_advantage))
        return carry, valid * advantage

    time_major = tuple(jnp.moveaxis(array, -1, 0) for array in (token_rewards, values, mask))
    zero = jnp.zeros(mask.shape[:-1], jnp.float32)
    return jnp.moveaxis(jax.lax.scan(step, (zero, zero), time_major, reverse=True)[1], 0, -1)


def _outcome_reward(rewards: Array, step_rewards: Array) -> Array:
    """Return the rewards [P, G] without their step rewards.

    A remainder that is only rounding error becomes 0, so that standardising cannot turn it into a signal.
    """
    outcome = rewards - step_rewards.sum(-1)
    return jnp.where(jnp.abs(outcome) <= ROUNDING * jnp.abs(step_rewards).sum(-1), 0.0, outcome)


def _mean_of_others(values: Array, mask: Array) -> Array:
    """Return, for each of the values [P, G], the mean over the group's other responses that have a token."""
    valid = mask.any(-1)
    sum_of_others = (values * valid).sum(-1, keepdims=True) - values * valid
    return sum_of_others / jnp.maximum(valid.sum(-1, keepdims=True) - 1, 1)


def _turn_values(rewards: Array, values: Array, turns: Array, mask: Array, gamma: float) -> tuple[Array, Array, Array]:
    """Return V, Q and the one-step target for Q of each token's turn, each [P, G, T]."""
    values = jax.lax.stop_gradient(values)
    first, last = _turn_boundaries(turns, mask)
    start = last_flagged(first)
    end = next_flagged(last)
    cumulative = rewards.cumsum(-1)
    turn_reward = _gather(cumulative, end) - _gather(cumulative, start - 1)
    target = turn_reward + gamma * _gather(values, _gather(next_flagged(first), end + 1, mask.shape[-1]))
    return _gather(values, start), jnp.where(start == end, target, _gather(values, end)), target


def _turn_boundaries(turns: Array, mask: Array) -> tuple[Array, Array]:
    """Return two masks [P, G, T]: the first token of each turn, and the last."""
    positions = jnp.broadcast_to(jnp.arange(mask.shape[-1]), mask.shape)
    previous = _gather(last_flagged(mask), positions - 1, -1)
    following = _gather(next_flagged(mask), positions + 1, -1)
    return mask & (_gather(turns, previous, -1) != turns), mask & (_gather(turns, following, -1) != turns)


def _gather(array: Array, positions: Array, outside: int = 0) -> Array:
    """Return the array at `positions` along its last axis, and `outside` where a position is out of range."""
    in_range = (positions >= 0) & (positions < array.shape[-1])
    return jnp.where(in_range, jnp.take_along_axis(array, positions, -1, mode="clip"), outside)
