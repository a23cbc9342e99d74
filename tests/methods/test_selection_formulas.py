"""The presets that learn from a part of a group, against arithmetic and brute force."""

import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrl_llm as jr
from jaxrl_llm.methods import selection_and_shaping

pytestmark = [pytest.mark.quick, pytest.mark.slow]
NAN, HALF = float("nan"), 0.5**0.5
LENGTHS = np.array([[4, 1, 2, 3]])
MASK, LOGP = np.arange(4) < LENGTHS[..., None], -np.random.default_rng(0).random((1, 4, 4))


def pushes(method, rewards, **arrays):
    """Minus the gradient by each token's log-prob."""
    push = jax.jit(lambda arrays: jr.gradient_coefficient(method, LOGP, mask=MASK, weighted=True, **arrays))
    return np.asarray(push(arrays | {"rewards": np.array([rewards], np.float32)}))


def per_token(*values):
    return MASK * np.array(values)[:, None]


@pytest.mark.parametrize(
    ("settings", "rewards", "advantage"),
    [
        ({}, [9, 0, 1, 5], [0, -HALF, HALF, 0]),
        ({"fraction": 0.75}, [9, 0, 1, 2], [0, -1, 0, 1]),
        ({}, [9, NAN, 1, 0], [0, 0, HALF, -HALF]),
        ({"efficiency": True}, [9, 2, 1, 5], [HALF, -HALF, 0, 0]),
    ],
)
def test_gfpo_standardises_among_the_kept_and_divides_by_every_token(settings, rewards, advantage):
    assert_allclose(pushes(jr.methods.gfpo(**settings), rewards), per_token(*advantage) / 10, atol=1e-6)


def test_gfpo_that_keeps_all_is_grpo_with_a_mean_over_tokens():
    grpo, moved = jr.methods.grpo(beta=0).replace(weights=jr.kernels.token_mean), {"old_logp": LOGP[:, ::-1] / 2}
    expected = pushes(grpo, [1, 0, 3, 1], **moved)
    assert 0 < np.count_nonzero(expected) < MASK.sum()
    assert_allclose(pushes(jr.methods.gfpo(fraction=1), [1, 0, 3, 1], **moved), expected, rtol=1e-6)


def test_adaptive_gfpo_keeps_eight_eight_six_and_four_of_sixteen_by_quartile():
    method, mask = jr.methods.gfpo(adaptive=True), np.broadcast_to(np.tri(16, dtype=bool), (4, 16, 16))
    groups = np.array([[0.2], [0.3], [0.7], [0.8]]) + np.resize([-0.01, 0.01], 16)
    update = jax.jit(lambda state, means: method.update(mask=mask, rewards=means[:, None].repeat(16, 1), state=state))
    kept = jax.jit(lambda state: method.advantages(mask=mask, rewards=groups, state=state)[..., 0] != 0)
    state = method.init()
    for means in (np.arange(16).reshape(4, 4).T + 0.5) / 16:
        assert kept(state).sum(-1).tolist() == [8] * 4
        state = update(state, means)
    assert (kept(state) == (np.arange(16) < np.array([[8], [8], [6], [4]]))).all()


def test_adaptive_gfpo_remembers_only_its_window_of_scored_groups():
    kernel = jr.kernels.AdaptiveConcise(window=3, warmup=0)
    state = jax.jit(kernel.update)(np.array([[0, 0], [1, 0], [NAN, NAN], [1, NAN], [3, 1]]), kernel.init())
    assert (state["count"], state["means"].tolist()) == (3, [0.5, 1, 2])


@pytest.mark.parametrize("count", [2, 3, 5])
def test_pods_finds_the_variance_that_brute_force_does(count):
    random = np.random.default_rng(count)
    rewards = np.concatenate([random.normal(size=(20, 8)) ** 3, random.integers(0, 2, (20, 8))])
    rewards[::3, [1, 6]], rewards[1, 1:] = NAN, NAN
    kept = np.asarray(jax.jit(jr.bind(jr.kernels.widest_spread, fraction=count / 8))(rewards))
    for group, keep in zip(rewards, kept, strict=True):
        size = min(count, len(scored := group[~np.isnan(group)]))
        assert keep.sum() == size
        assert group[keep].var() == pytest.approx(max(map(np.var, itertools.combinations(scored, size))), rel=1e-5)


def test_pods_standardises_and_averages_over_the_kept_alone():
    method = jr.methods.pods(fraction=0.5)
    arrays = {"mask": MASK, "rewards": np.array([[5.0, 1, 0, 2]]), "keep": np.ones((1, 4), bool), "state": {}}
    arrays |= selection_and_shaping.select_responses(method, arrays)
    push = pushes(method, selection_and_shaping.shape_rewards(method, arrays)["rewards"][0], keep=arrays["keep"])
    assert_allclose(push, per_token(HALF / 4, 0, -HALF / 2, 0) / 2, atol=1e-6)


def test_repo_learns_from_mixed_replays_beside_equal_fresh_rewards_by_their_stored_log_probs():
    stored, roles = LOGP - np.log([1, 1, 1.1, 0.9])[:, None], np.array([[0, 0, 1, 1]])
    push = pushes(jr.methods.repo(), [1, 1, 3, 2], roles=roles, sampler_logp=stored)
    assert_allclose(push, per_token(0, 0, 1.1 * HALF / 2, -0.9 * HALF / 3) / 4, atol=1e-6)
    push = pushes(jr.methods.repo(), [0, 1, 3, 2], roles=roles, sampler_logp=LOGP - np.log([1, 1, 1.3, 0.7])[:, None])
    assert_allclose(push, per_token(-HALF / 4, HALF, 0, 0) / 4, atol=1e-6)


def test_srpo_gives_a_truncated_response_no_advantage_but_keeps_its_reward_and_tokens():
    push = pushes(jr.methods.srpo(), [0, 0, 1, 0], truncated=np.array([[True, False, False, False]]))
    assert_allclose(push, per_token(0, -0.5, 1.5, -0.5) / 10, atol=1e-6)


def test_adarft_has_ppos_loss():
    assert jr.methods.adarft().replace(name="ppo", prompts=jr.prompts.Epochs()) == jr.methods.ppo(beta=0.001)
