"""The kernels of the methods that branch, against their papers."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrl_llm as jr
from jaxrl_llm import kernels
from jaxrl_llm.methods import selection_and_shaping

pytestmark = pytest.mark.quick
NAN = float("nan")


def standardised(x, mask):
    x = np.broadcast_to(x, mask.shape)
    return mask * (x - x[mask].mean()) / x[mask].std(ddof=1)


def slope(method, mask, **arrays):
    return jax.jit(jax.grad(lambda logp: method.loss(logp, mask=mask, **arrays)[0]))(np.zeros(mask.shape, np.float32))


def test_treepo_sets_a_leaf_against_the_root_and_its_sibling_and_then_standardises_over_tokens():
    nodes = np.array([[[0, 2, 2], [0, 3, 0], [1, 4, 4], [1, 5, 0]]])
    mask, rewards = np.array([[[1, 1, 1], [1, 1, 0]] * 2], bool), np.array([[1.0, 0, 0, 0]])
    raw = np.array([[0.625, -0.375, -0.125, -0.125]])
    assert_allclose(kernels.subtree_centre(rewards, nodes, mask), raw)
    found = slope(jr.methods.treepo(), mask, rewards=rewards, nodes=nodes)
    assert_allclose(-found, standardised(raw[..., None], mask) / 10, atol=1e-6)


def test_every_ancestor_with_two_scored_leaves_counts_once_in_any_tree():
    random = np.random.default_rng(0)
    turns, lengths = random.integers(0, 2, (20, 6, 4)), random.integers(1, 9, (20, 6))
    nodes = (np.cumsum(turns * 2 ** np.arange(4), -1) + 16 * np.arange(4)).repeat(2, -1)  # two tokens each
    mask, rewards = (
        np.arange(8) < lengths[..., None],
        np.where(random.random((20, 6)) < 0.2, NAN, random.random((20, 6))),
    )
    expected = np.zeros((20, 6))
    for p, g in np.argwhere(~np.isnan(rewards)):
        under = {h: {"root", *nodes[p, h, : lengths[p, h]]} for h in range(6) if not np.isnan(rewards[p, h])}
        families = [[rewards[p, h] for h in under if ancestor in under[h]] for ancestor in under[g]]
        expected[p, g] = np.mean([rewards[p, g] - np.mean(own) for own in families if len(own) > 1] or 0)
    compiled = jax.jit(kernels.subtree_centre)
    assert_allclose(compiled(rewards, nodes, mask), expected, atol=1e-6)
    assert not compiled(0 * rewards + 0.35, nodes, mask).any()


def test_vineppo_credits_each_step_with_its_change_of_value_and_these_sum_to_the_reward_less_the_prompts_value():
    values = np.array([[[0.5, 0.5, 0.5, 0.75, 0.75], [0.5, 9, 0.25, 0.25, 9]]])  # two of the first's steps tie
    ends, mask = np.array([[[0, 1, 1, 0, 1], [1, 0, 0, 1, 0]]], bool), values != 9
    arrays = {"rewards": np.array([[1.0, 0.0]]), "prefix_values": values, "step_ends": ends}
    raw = np.array([[[0, 0, 0.25, 0.25, 0.25], [-0.25, 0, -0.25, -0.25, 0]]])
    gains = jax.jit(kernels.value_gains)(mask=mask, **arrays)
    assert_allclose(gains, raw)
    assert_allclose((gains * ends).sum(-1), [[1 - 0.5, 0 - 0.5]])
    # The KL's slope is 1 - ref / policy, summed over tokens. At a gap of 3 its value, 16, is over the cap.
    reference = np.where(np.arange(5) == 0, 3, np.log(0.5)) * np.ones(mask.shape)
    found = slope(jr.methods.vineppo(beta=0.1), mask, ref_logp=reference, **arrays)
    assert_allclose(found, -standardised(raw, mask) / 8 + 0.1 * mask * (np.arange(5) > 0) * 0.5 / 2, atol=1e-6)


def test_s_grpo_halves_the_reward_of_each_later_correct_answer_and_centres_it():
    method, mask = jr.methods.s_grpo(), np.ones((2, 5, 2), bool)
    rewards = np.array([[0, 1, 0, 1, 1], [1, NAN, 0.2, 0.9, 0]], np.float32)
    arrays = {"rewards": rewards, "mask": mask, "keep": mask[..., 0], "state": {}}
    shaped = jax.jit(
        lambda a: selection_and_shaping.shape_rewards(method, a | selection_and_shaping.select_responses(method, a))[
            "rewards"
        ]
    )(arrays)
    assert_allclose(shaped, [[0, 1, 0, 0.5, 0.25], [1, NAN, 0, 0.5, 0]])
    found = slope(method, mask[:1], rewards=shaped[:1])
    assert_allclose(-found[0, :, 0], (np.array([0, 1, 0, 0.5, 0.25]) - 0.35) / 10, atol=1e-6)
