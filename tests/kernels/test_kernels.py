import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxrl_llm import bind, kernels

pytestmark = pytest.mark.quick
NAN = float("nan")


@pytest.mark.parametrize(
    ("kernel", "rewards", "expected"),
    [
        (kernels.centre, [1, 0, 0, 0], [0.75, -0.25, -0.25, -0.25]),
        (kernels.loo, [1, 0, 0, 0], [1, -1 / 3, -1 / 3, -1 / 3]),
        (bind(kernels.zscore, eps=0.0), [1, 0, 0, 0], [1.5, -0.5, -0.5, -0.5]),
        (bind(kernels.zscore, eps=0.0, ddof=0), [1, 0, 0, 0], [3**0.5, *[-(3**-0.5)] * 3]),
        (bind(kernels.zscore, eps=0.5), [1, 0, 0, 0], [0.75, -0.25, -0.25, -0.25]),
        (kernels.centre, [1, NAN, 0], [0.5, 0, -0.5]),
        (kernels.loo, [1, NAN, 0], [1, 0, -1]),
        (kernels.zscore, [1, NAN, 0], [0.5**0.5, 0, -(0.5**0.5)]),
    ],
)
def test_advantages_match_worked_examples(kernel, rewards, expected):
    assert_allclose(kernel(np.array([rewards])), [expected], atol=1e-5)
    assert_allclose(jax.jit(kernel)(np.array([rewards])), [expected], atol=1e-5)


@pytest.mark.parametrize("kernel", [kernels.centre, kernels.loo, kernels.zscore, bind(kernels.zscore, eps=0.0)])
@pytest.mark.parametrize("rewards", [[0.35] * 7, [NAN] * 3, [NAN, 0.35, NAN], [0.1, 0.1, NAN, 0.1]])
def test_a_group_without_spread_has_exactly_zero_advantage(kernel, rewards):
    assert jax.jit(kernel)(np.array(rewards)).tolist() == [0.0] * len(rewards)


@pytest.mark.parametrize("kernel", [kernels.centre, kernels.loo, kernels.zscore])
def test_a_group_of_one_is_refused(kernel):
    with pytest.raises(ValueError, match="groups of 2 or more"):
        kernel(np.ones((3, 1)))


@pytest.mark.parametrize(("kernel", "share"), [(kernels.loo, 1), (kernels.centre, 2 / 3)])
def test_over_all_groups_of_a_bandit_loo_is_unbiased_and_centre_is_shrunk(kernel, share):
    logits, payoff = jnp.array([0.3, -0.2, 1.0, 0.0]), jnp.array([1.0, 0.0, 0.4, 2.0])
    groups = np.array(list(itertools.product(range(4), repeat=3)))
    chance = jax.nn.softmax(logits)[groups].prod(-1)

    def expected_loss(z):
        return chance @ kernels.plain(jax.nn.log_softmax(z)[groups], kernel(payoff[groups])).mean(-1)

    true = jax.grad(lambda z: jax.nn.softmax(z) @ payoff)(logits)
    assert_allclose(-jax.grad(expected_loss)(logits), share * true, atol=1e-6)


@pytest.mark.parametrize(
    ("ratio", "advantage", "bounds", "loss", "coefficient"),
    [
        (1.25, 2, {"high": 0.28}, -2.5, 2.5),
        (1.3, 2, {"high": 0.28}, -2.56, 0),
        (1.3, -2, {}, 2.6, -2.6),
        (0.7, -2, {}, 1.6, 0),
        (0.7, -2, {"low": 0.4}, 1.4, -1.4),
        (0.5, 1, {}, -0.5, 0.5),
        (1.0, 1, {"low": 0.0, "high": 0.0}, -1, 1),
    ],
)
def test_clipping_stops_only_moves_that_the_advantage_favours(ratio, advantage, bounds, loss, coefficient):
    value, slope = jax.value_and_grad(kernels.clipped)(np.log(ratio), float(advantage), **bounds)
    assert_allclose([value, -slope], [loss, coefficient], atol=1e-6)


@pytest.mark.parametrize(
    ("kernel", "value", "slope"), [(kernels.k1, 0.6931, 1), (kernels.k2, 0.2402, 0.6931), (kernels.k3, 0.1931, 0.5)]
)
def test_kl_estimators_at_twice_the_reference_probability(kernel, value, slope):
    found, (d_logp, d_ref) = jax.value_and_grad(kernel, (0, 1))(np.log(0.5), np.log(0.25), beta=2.0)
    assert_allclose([found / 2, d_logp / 2, d_ref], [value, slope, 0], atol=1e-4)


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        (kernels.response_mean, 2),
        (kernels.token_mean, 18 / 7),
        (kernels.prompt_mean, 2.5),
        (bind(kernels.constant, max_length=4), 1.125),
        (kernels.response_sum, 4.5),
    ],
)
def test_reductions_match_the_worked_example_and_ignore_empty_responses(kernel, expected):
    losses = np.array([[[1, 3, 9], [2, 9, 9]], [[4, 4, 4], [0, 9, 9]]])
    assert_allclose((kernel(losses != 9) * losses).sum(), expected, rtol=1e-6)
    padded = np.pad(losses, ((0, 1), (0, 2), (0, 3)), constant_values=9)
    assert_allclose((kernel(padded != 9) * padded).sum(), expected, rtol=1e-6)


def test_kernels_compute_in_float32():
    half = jnp.ones((1, 2), jnp.bfloat16)
    results = kernels.zscore(half), kernels.clipped(half, half), kernels.k3(half, half), kernels.plain(half, half)
    assert {result.dtype for result in results} == {np.dtype("float32")}
