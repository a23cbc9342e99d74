"""A user's kernel that reads a column of the dataset, and logs metrics of its own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from observing import change
from pairs import PAIRS

import jaxrl_llm as jr

ROWS = [row | {"trust": n / 4} for n, row in enumerate(PAIRS)]
MASK = np.array([[[1, 1], [1, 0]], [[1, 0], [0, 0]], [[0, 0], [0, 0]]], bool)


def trusted(score, trust):
    return -trust * jax.nn.log_sigmoid(score[:, 0] - score[:, 1]), {"trust": trust}


def test_a_column_is_passed_to_the_loss_by_its_name():
    method = jr.methods.dpo(beta=1).replace(surrogate=trusted)
    assert method.needs.columns == ("trust",)
    zeros = np.zeros((2, 2, 1))
    arrays = {"mask": zeros == 0, "ref_logp": zeros}
    slopes = jr.gradient_coefficient(method, zeros, **arrays, trust=[1, 3], weighted=True)
    np.testing.assert_allclose(slopes[..., 0], [[0.25, -0.25], [0.75, -0.75]])  # trust * sigmoid(0) / two pairs
    with pytest.raises(jr.ConfigError, match=r"pass trust=\.\.\. by keyword"):
        method.loss(zeros, **arrays)
    with pytest.raises(jr.ConfigError, match=r"column trust has shape \(2, 2\)"):
        method.loss(zeros, **arrays, trust=zeros[..., 0])


def test_a_metric_is_a_mean_over_what_is_trained_on_and_takes_no_gradient():
    def noted(logp):
        by_token = jnp.arange(12.0).reshape(3, 2, 2)
        metrics = {"token": by_token, "response": by_token[..., 0], "prompt": by_token[:, 0, 0], "sum": logp.sum()}
        return -logp, metrics

    method = jr.methods.sft().replace(surrogate=noted)
    metrics = method.loss(-np.ones(MASK.shape), mask=MASK)[1]
    expected = {"token": (0 + 1 + 2 + 4) / 4, "response": (0 + 2 + 4) / 3, "prompt": (0 + 4) / 2, "sum": -4}
    assert {name: metrics[f"kernel/noted/{name}"] for name in expected} == expected
    assert not jax.grad(lambda logp: method.loss(logp, mask=MASK)[1]["kernel/noted/sum"])(np.ones(MASK.shape)).any()


@pytest.mark.slow
def test_the_loop_gives_each_minibatch_its_own_rows_values_in_training_and_evaluation(offline, model):
    method = jr.methods.dpo().replace(surrogate=trusted)
    data = {"train": ROWS, "eval": ROWS, "shuffle": False}
    before, first = jr.train(
        **offline | {"method": method, "data": data, "minibatches": 2}, eval={"batch_size": 4}
    ).metrics
    assert before["eval/kernel/trusted/trust"] == pytest.approx(np.arange(6).mean() / 4)
    assert before["eval/loss"] == pytest.approx(np.arange(6).mean() / 4 * np.log(2))
    assert first["kernel/trusted/trust"] == pytest.approx(np.arange(4).mean() / 4)

    # Trusting one row of four times as much as usual, and the others not at all, is training on that row alone.
    only_third = [row | {"trust": 4 * (n == 2)} for n, row in enumerate(PAIRS[:4])]
    weighted = jr.train(**offline | {"method": method, "data": only_third})
    tiny.assert_close(change(model, weighted), change(model, jr.train(**offline | {"data": [PAIRS[2]] * 4})), 1e-4)


@pytest.mark.slow
def test_kernels_that_run_before_the_loss_read_columns_and_log_too(job):
    def bonus(rewards, level):
        return rewards + level[:, None], {"level": level}

    def centred(rewards):
        return rewards - rewards.mean(-1, keepdims=True), {"seen": rewards}

    def sized(logp, size):
        return 0 * logp, {"size": size}

    def easy(level):
        return level[:, None] < 3

    rows = [row | {"level": n + 1, "size": True} for n, row in enumerate(tiny.ROWS[:2])]
    method = jr.methods.grpo(beta=0).replace(select=easy, shaping=bonus, advantage=centred, penalties=sized)
    keys = {"method": method, "data": rows, "passes": 2, "steps": 1, "checkpoint": {"best": "kernel/bonus/level"}}
    (metrics,) = jr.train(**job | keys).metrics
    assert [metrics["kernel/bonus/level"], metrics["kernel/sized/size"], metrics["kept"]] == [1.5, 1, 1]
    assert metrics["kernel/centred/seen"] == pytest.approx(metrics["reward"] + 1.5)


@pytest.mark.parametrize(
    ("value", "message"),
    [({}, "has no 'trust'"), ({"trust": "high"}, "trust is 'high'"), ({"trust": float("inf")}, "trust is inf")],
)
def test_a_row_without_a_number_is_named(offline, no_weights, value, message):
    with pytest.raises(jr.ConfigError, match=f"row 1.* {message}"):
        jr.train(**offline | {"method": {"name": "dpo", "surrogate": trusted}, "data": [PAIRS[0] | value]})


def test_a_column_along_the_wrong_axis_is_refused_even_if_the_sizes_happen_to_agree(offline, no_weights):
    method = jr.methods.dpo().replace(surrogate=lambda score, trust: -trust * score)
    with pytest.raises(jr.ConfigError, match=r"'trust' is read as a column of the data, with shape \[prompts\]"):
        jr.train(**offline | {"method": method, "data": ROWS, "batch_size": 2})


def test_a_misspelt_array_is_refused_before_weights_load(job, no_weights):
    with pytest.raises(jr.ConfigError, match="Did you mean 'log_ratio'"):
        jr.methods.grpo().replace(surrogate=lambda logratio, advantage: -advantage * logratio)
    with pytest.raises(jr.ConfigError, match=r"'ratio' is read as a column.*did you mean 'log_ratio'"):
        jr.train(**job | {"method": {"name": "grpo", "surrogate": lambda ratio, advantage: -advantage * ratio}})
    with pytest.raises(jr.ConfigError, match="cannot log"):
        jr.train(**job | {"method": {"name": "grpo", "select": lambda rewards: (rewards > 0, {"a": 1})}})
