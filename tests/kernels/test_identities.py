"""Relations that hold for any input, so that no expected value is needed."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxrl_llm import bind, kernels, methods

pytestmark = pytest.mark.quick
P, G, T = SHAPE = (4, 6, 32)
ONE_SEED = pytest.mark.parametrize("rng", [0], indirect=True)  # gradients outside jit are slow


@pytest.fixture(params=range(3))
def rng(request):
    return np.random.default_rng(request.param)


@pytest.fixture
def batch(rng):
    """Off-policy and ragged, with rewards from 0 to 1."""
    logp, mask = -2 - rng.exponential(1, SHAPE), np.arange(T) < rng.integers(1, T + 1, (P, G, 1))
    return {"logp": logp, "old_logp": logp + rng.normal(0, 0.3, SHAPE), "mask": mask, "rewards": rng.random((P, G))}


def close(found, expected):
    assert_allclose(found, expected, rtol=1e-4, atol=5e-6 * max(np.abs(np.asarray(expected)).max(), 0.01))


def differentiate(method, batch):
    return jax.value_and_grad(lambda logp: method.loss(**method.only_read(batch | {"logp": logp}))[0])(batch["logp"])


def test_group_baselines_sum_to_zero_and_ignore_a_shift(batch):
    rewards = batch["rewards"]
    close(kernels.loo(rewards), G / (G - 1) * np.asarray(kernels.centre(rewards)))
    for kernel in (kernels.centre, kernels.loo, kernels.zscore):
        assert_allclose(np.asarray(kernel(rewards)).sum(-1), 0, atol=1e-5)
        close(kernel(rewards + 3), kernel(rewards))
    close(kernels.zscore(1e-4 * rewards, eps=0.0), kernels.zscore(rewards, eps=0.0))


def test_the_length_baseline_sums_to_zero_over_tokens_and_is_centre_at_equal_lengths(batch):
    rewards, mask = batch["rewards"], batch["mask"]
    assert_allclose((mask.sum(-1) * np.asarray(kernels.length_baseline(rewards, mask))).sum(-1), 0, atol=5e-5)
    close(kernels.length_baseline(rewards, np.broadcast_to(mask[:, :1], SHAPE)), kernels.centre(rewards))


@pytest.mark.parametrize(
    ("method", "weights", "same"),
    [
        (methods.dapo().replace(surrogate=kernels.unclipped), kernels.token_mean, True),
        (methods.dapo(), kernels.token_mean, True),
        (methods.cispo(), kernels.token_mean, True),
        (methods.gspo(), kernels.response_mean, True),
        (methods.gmpo(), kernels.response_mean, True),
        (methods.mdpo(), kernels.response_sum, True),
        (methods.gepo(), kernels.response_mean, False),
    ],
    ids=["unclipped", "clipped", "capped", "gspo", "gmpo", "mdpo", "gepo"],
)
@ONE_SEED
def test_on_policy_every_surrogate_but_gepo_has_the_gradient_of_plain(method, weights, same, batch):
    del batch["old_logp"]
    reinforce = methods.Method(advantage=method.advantage, surrogate=kernels.plain, weights=weights)
    (loss, gradient), (plain_loss, plain_gradient) = differentiate(method, batch), differentiate(reinforce, batch)
    assert np.allclose(gradient, plain_gradient, rtol=1e-5, atol=1e-8) == same
    assert np.isclose(loss, plain_loss) == (method.name == "cispo")  # `capped` is `plain` with a weight


@pytest.mark.parametrize(("name", "clip"), [("gspo_token", 0.02), ("gmpo", math.inf)])
@ONE_SEED
def test_gspo_token_and_unclipped_gmpo_are_gspo(name, clip, batch):
    found, expected = (differentiate(methods.PRESETS[n](clip_low=clip, clip_high=clip), batch) for n in (name, "gspo"))
    assert_allclose(found[0], expected[0], atol=1e-6)
    close(found[1], expected[1])


def test_gae_runs_from_the_one_step_error_to_the_return_less_the_value(batch, rng):
    mask, (rewards, values) = batch["mask"], rng.normal(size=(2, *SHAPE)) * batch["mask"]
    returns = rewards @ np.tril(0.9 ** np.subtract.outer(range(T), range(T)))
    delta = rewards + 0.9 * np.pad(values[..., 1:], ((0, 0), (0, 0), (0, 1))) - values
    close(kernels.returns(rewards, mask, gamma=0.9), returns)
    close(kernels.gae(rewards, values, mask, gamma=0.9, lam=1.0), returns - values)
    close(kernels.gae(rewards, values, mask, gamma=0.9, lam=0.0), delta)


@pytest.mark.parametrize("kernel", [bind(kernels.gae, lam=0.7), bind(kernels.length_adaptive_gae, alpha=0.3)])
def test_masked_tokens_between_the_others_change_no_advantage(kernel, batch, rng):
    packed, spread = batch["mask"], rng.permuted(batch["mask"], axis=-1)
    arrays, moved = rng.normal(size=(2, *SHAPE)), np.full((2, *SHAPE), np.nan)
    moved[:, spread] = arrays[:, packed]
    found = np.asarray(kernel(*moved, spread, gamma=0.9))
    close(found[spread], np.asarray(kernel(*arrays, packed, gamma=0.9))[packed])
    assert not found[~spread].any()


def test_at_equal_lengths_the_means_agree_and_at_the_limit_so_does_constant(rng):
    length = rng.integers(1, T)
    mask = np.broadcast_to(np.arange(T) < length, SHAPE)
    constant = bind(kernels.constant, max_length=length)
    for kernel in (kernels.response_mean, kernels.token_mean, kernels.prompt_mean, constant):
        close(kernel(mask), mask / (P * G * length))


def bandit(rng):
    """The logits and payoffs of four arms, every group of three pulls, and the chance of each group."""
    logits, payoff, groups = rng.normal(size=4), rng.random(4), np.array(list(itertools.product(range(4), repeat=3)))
    policy = np.exp(logits) / np.exp(logits).sum()
    return policy, payoff, groups, policy[groups].prod(-1)


def by_logits(policy, arms, coefficients):
    """The sum of the coefficients times the gradient of each arm's log-prob by the logits."""
    return np.tensordot(np.asarray(coefficients), np.eye(4)[arms] - policy, arms.ndim)


@pytest.mark.parametrize(
    ("kernel", "k", "share"),
    [(kernels.loo, 1, 3), (kernels.centre, 1, 2), *((bind(kernels.pass_at_k, k=k), k, 1) for k in (1, 2, 3))],
)
def test_over_all_groups_of_a_bandit_the_summed_gradient_is_that_of_the_best_of_k(kernel, k, share, rng):
    policy, payoff, groups, chance = bandit(rng)
    order = np.argsort(payoff)

    def best(logits):
        at_most = (np.exp(logits) / np.exp(logits).sum())[order].cumsum() ** k
        return np.diff(at_most, prepend=0) @ payoff[order]

    true = np.array([best(np.log(policy) + step) - best(np.log(policy) - step) for step in 1e-6 * np.eye(4)]) / 2e-6
    close(by_logits(policy, groups, chance[:, None] * np.asarray(jax.jit(kernel)(payoff[groups]))), share * true)


def test_maxrl_follows_the_log_pass_rates_series_to_one_term_less_than_the_group_has_responses(rng):
    """log p = -sum of (1 - p)^k / k, so two terms have the gradient (1 + (1 - p)) grad p."""
    policy, _, groups, chance = bandit(rng)
    passes = np.array([1.0, 0, 0, 1])
    rate = policy @ passes
    true = (2 - rate) * policy * (passes - rate)
    advantages = np.asarray(kernels.mean_scaled(passes[groups], eps=0.0))
    close(by_logits(policy, groups, chance[:, None] * advantages), 3 * true)


@pytest.mark.parametrize(
    ("name", "direction"), [("k1", None), ("k2", "reverse"), ("k3", "forward"), ("weighted_k3", "reverse")]
)
def test_the_expected_gradient_of_each_kl_estimator(name, direction, rng):
    policy, reference = rng.dirichlet([3] * 4, 2)
    u, fixed = np.log(policy / reference), np.log([policy, reference] if name == "weighted_k3" else [reference])
    values, pull = jax.vjp(lambda logp: getattr(kernels, name)(logp, *fixed), np.log(policy))
    true = {None: 0, "reverse": policy * (u - policy @ u), "forward": policy - reference}[direction]
    assert_allclose(by_logits(policy, np.arange(4), pull(jnp.float32(policy))[0]), true, atol=1e-6)
    assert np.isclose(policy @ np.asarray(values), policy @ u, rtol=1e-4) == (name != "k2")


@pytest.mark.parametrize("k", [2, 4, G])
def test_pass_at_k_on_binary_rewards_counts_the_subsets_that_a_response_saves(k, rng):
    rewards = rng.random((P, G)) < np.array([[0.2], [0.5], [0], [1]])
    saved = [[math.comb(wrong, k - 1) / math.comb(G, k)] for wrong in (~rewards).sum(-1)]
    close(kernels.pass_at_k(rewards, k=k), rewards * np.array(saved))


@pytest.mark.parametrize("passes", [[2, 2, 2, 2], [0, 0, 5, 6], [1, np.nan, np.nan, np.nan]])
def test_bnpo_is_centre_where_the_rates_are_equal_or_too_spread_to_fit(passes, rng):
    rewards = rng.permuted(np.heaviside(np.array(passes)[:, None] - np.arange(G), 0), axis=-1)
    close(kernels.beta_normalised(rewards[..., None], [1.0]), kernels.centre(rewards))


def test_bnpo_at_one_and_a_half_is_the_z_score_times_pi_over_eight(rng):
    # These rates have mean 1/2 and variance 1/16, so that a = b = 1.5.
    rewards = np.full((P, G), np.nan)
    rewards[:3, :4] = rng.permuted(np.arange(4) < np.array([[1], [2], [3]]), axis=-1)
    expected = np.pi / 8 * np.asarray(kernels.zscore(rewards, eps=0.0, ddof=0))
    close(kernels.beta_normalised(rewards[..., None], [1.0]), expected)


@ONE_SEED
def test_gvpo_needs_no_gradient_through_the_mean_and_is_zero_at_its_optimum(batch, rng):
    mask, rewards = batch["mask"], batch["rewards"]
    residual = 0.1 * (mask * (batch["logp"] - batch["old_logp"])).sum(-1) - rewards
    with_mean_fixed = 0.1 * (residual - residual.mean(-1, keepdims=True)) / (P * (G - 1))
    close(differentiate(methods.gvpo(), batch)[1], mask * with_mean_fixed[..., None])
    optimum = batch["old_logp"] + ((rewards + rng.normal(size=(P, 1))) / 0.1 / mask.sum(-1))[..., None]
    assert_allclose(differentiate(methods.gvpo(), batch | {"logp": optimum})[0], 0, atol=1e-10)


@ONE_SEED
def test_w_reinforce_is_a_tenth_of_psr_plus_nsr(batch):
    both, positive, negative = (differentiate(m(), batch)[1] for m in (methods.w_reinforce, methods.psr, methods.nsr))
    close(both, 0.1 * np.asarray(positive) + np.asarray(negative))


def test_entropy_shaping_never_flips_a_sign(rng):
    advantage, entropy = rng.normal(size=(P, G, 1)).round(1), rng.exponential(5, SHAPE)
    assert (np.sign(np.asarray(kernels.plus_entropy(advantage, entropy))) == np.sign(advantage)).all()
