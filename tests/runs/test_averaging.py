"""A schedule-free optimizer's result is the average of its iterates, and not the point where it takes gradients."""

import jax
import numpy as np
import optax.contrib
import tiny

import jaxrl_llm as jr
from jaxrl_llm.runs.schedule_free import averaged
from jaxrl_llm.training.optimizer import Optimizer


def test_the_averaged_point_is_the_mean_of_the_iterates():
    optimizer = Optimizer(optax.chain(optax.identity(), optax.contrib.schedule_free_sgd(0.5)))
    params = {"w": jax.numpy.zeros(1)}
    state = optimizer.init(params)
    for _ in range(3):  # with a gradient of 1, the iterates are -0.5, -1 and -1.5
        params, state = optimizer.apply(params, state, {"w": jax.numpy.ones(1)}, 1.0, 0.0)
    np.testing.assert_allclose(averaged(params, state)["w"], [-1.0], rtol=1e-5)
    np.testing.assert_allclose(params["w"], [0.9 * -1.0 + 0.1 * -1.5], rtol=1e-5)


def test_a_run_evaluates_exports_and_loads_the_averaged_point(offline, tmp_path):
    """Its first two gradients are taken where plain SGD takes them, so its average is the mean of SGD's two points."""
    rows = [row | {"completion": "a b"} for row in tiny.ROWS]
    job = offline | {"method": "sft", "data": {"train": rows, "eval": rows[:2]}, "steps": 2}
    points = []
    keep = {"callbacks": lambda _, run: points.append(tiny.flat(run.params))}
    jr.train(**job | keep | {"optimizer": {"name": "sgd", "learning_rate": 0.5}})

    run = jr.train(**job | {"optimizer": {"name": "schedule_free_sgd", "learning_rate": 0.5}}, output=tmp_path)
    exported, checkpoint = (jr.load(path, mesh={"fsdp": 1}) for path in (tmp_path / "model", tmp_path))
    for model in (run, exported, checkpoint):
        np.testing.assert_allclose(tiny.flat(model.params), np.mean(points, 0), atol=1e-5)
    assert np.abs(points[1] - points[0]).max() > 1e-2
    loss = jr.evaluate(**job | {"model": exported})["eval/loss"]
    np.testing.assert_allclose(run.metrics[-1]["eval/loss"], loss, rtol=1e-5)


def test_a_critics_scale_acts_as_a_higher_learning_rate():
    def trained(optimizer):
        params = {"w": jax.numpy.array([1.0, -2.0])}
        state = optimizer.init(params)
        for _ in range(4):
            params, state = optimizer.apply(params, state, params, 1.0, 0.0)
        return params["w"]

    scaled = Optimizer(optax.contrib.schedule_free_sgd(0.01), scale=10.0)
    np.testing.assert_allclose(trained(scaled), trained(Optimizer(optax.contrib.schedule_free_sgd(0.1))), rtol=1e-4)
