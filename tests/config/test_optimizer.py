"""The optimizer's defaults, and schedules that would spend the end of a run at 0."""

import datetime

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl_llm as jr
from jaxrl_llm.config.build_job import build_optimizers
from jaxrl_llm.config.optimizer_config import build_optimizer, with_default_rate
from jaxrl_llm.config.resume import RunStart
from jaxrl_llm.config.schema import parse

pytestmark = pytest.mark.quick
LINEAR = {"name": "linear_schedule", "init_value": 0.08, "end_value": 0.0}


@pytest.mark.parametrize(
    ("method", "whole", "adapter"),
    [
        ("grpo", 1e-6, 1e-5),
        ("em_ft", 1e-6, 1e-5),
        ("dpo", 1e-6, 1e-5),
        ("sft", 1e-5, 1e-4),
        ("distill", 1e-5, 1e-4),
        ("reward_model", 1e-5, 1e-4),
    ],
)
def test_the_default_rate_suits_the_method_and_lora(method, whole, adapter):
    rates = [with_default_rate("adamw", jr.methods.PRESETS[method](), lora)["learning_rate"] for lora in (False, True)]
    assert rates == [whole, adapter]


@pytest.mark.parametrize("name", ["prodigy", "dadapt_adamw", "dog", "dowg", "cocob", optax.contrib.prodigy])
def test_an_optimizer_that_finds_its_own_step_size_gets_a_rate_of_one(name):
    assert with_default_rate(name, jr.methods.sft(), True)["learning_rate"] == 1
    assert with_default_rate({"name": name, "learning_rate": 0.5}, jr.methods.sft(), True)["learning_rate"] == 0.5


@pytest.mark.parametrize("name", ["adamw", "adamaxw", "lion", optax.nadamw])
@pytest.mark.parametrize(("settings", "left"), [({}, 1.0), ({"weight_decay": 0.25}, 0.75)])
def test_weights_decay_only_if_that_is_asked_for(name, settings, left):
    params = {"w": jnp.ones(2)}
    optimizer, described = build_optimizer({"name": name, "learning_rate": 1.0} | settings, 1, params)
    moved, _ = optimizer.apply(params, optimizer.init(params), {"w": jnp.zeros(2)}, 0.0, 0.0)
    assert moved["w"].tolist() == [left] * 2
    assert described["weight_decay"] == 1 - left


def rates(model, schedule, first_steps, steps, began_in=2):
    config = parse({"model": "unused", "optimizer": {"learning_rate": schedule}, "steps": steps})
    outset = RunStart(first_steps, datetime.datetime(2001, 2, 3), began_in)
    optimizers = build_optimizers(config, outset, jr.methods.grpo(), model.decoder, None)[0]
    return [float(optimizers.policy.learning_rate(update)) for update in range(steps)]


def test_raising_steps_stretches_a_schedule_that_would_be_at_zero(model, caplog):
    np.testing.assert_allclose(rates(model, LINEAR | {"end_value": 0.04}, 2, 4), [0.08, 0.06, 0.04, 0.04], rtol=1e-5)
    np.testing.assert_allclose(rates(model, LINEAR, 2, 2), [0.08, 0.04], rtol=1e-5)
    assert not caplog.text
    np.testing.assert_allclose(rates(model, LINEAR, 2, 4), [0.08, 0.06, 0.04, 0.02], rtol=1e-5)
    assert "would be 0 after step 2" in caplog.text


@pytest.mark.parametrize("schedule", [LINEAR | {"transition_steps": 2}, optax.cosine_decay_schedule(0.08, 2)])
def test_a_schedule_whose_own_length_ends_too_soon_is_refused(model, schedule):
    for first_steps in (2, 3):
        with pytest.raises(jr.ConfigError, match="falls to 0 before the run ends"):
            rates(model, schedule, first_steps, 3)
    assert rates(model, schedule, 3, 3, began_in=1)[-1] == 0  # a stored run may finish as it began


def test_a_warm_up_from_zero_and_a_rate_that_is_always_zero_are_allowed(model):
    assert rates(model, optax.linear_schedule(0.0, 1.0, 4), 1, 1) == [0]
    assert rates(model, 0.0, 1, 2) == [0, 0]


@pytest.mark.parametrize("name", ["lamb", "lars", "fromage"])
def test_a_trust_ratio_is_taken_of_each_layer_alone(name):
    rng = np.random.default_rng(0)
    weights, grads = (np.float32(rng.normal(size=(2, 3, 4)) * [[[1]], [[scale]]]) for scale in (50, 0.1))
    params = {"layers": {"up": jnp.asarray(weights)}, "norm": jnp.ones(4)}
    optimizer, _ = build_optimizer({"name": name, "learning_rate": 0.1, "max_grad_norm": None}, 2, params)
    peer, apart = getattr(optax, name)(0.1), list(weights)
    state, peer_state = optimizer.init(params), peer.init(apart)
    for _ in range(2):
        params, state = optimizer.apply(params, state, {"layers": {"up": grads}, "norm": jnp.ones(4)}, 1.0, 0.0)
        updates, peer_state = peer.update(list(grads), peer_state, apart)
        apart = optax.apply_updates(apart, updates)
    np.testing.assert_allclose(params["layers"]["up"], np.stack(apart), rtol=1e-5)


def scheduled(horizon, **keys):
    optimizer, _ = build_optimizer({"name": "sgd", "learning_rate": 2.0} | keys, horizon, {"w": jnp.ones(1)})
    return np.array([float(optimizer.learning_rate(update)) for update in range(horizon)])


@pytest.mark.parametrize(("warmup", "length"), [(0, 0), (0.28, 7), (0.1, 3), (1, 1), (12, 12)])
@pytest.mark.parametrize(
    ("schedule", "decay"),
    [
        ("constant", np.ones_like),
        ("linear", lambda done: 1 - done),
        ("cosine", lambda done: np.cos(np.pi * done) / 2 + 0.5),
    ],
)
def test_a_named_schedule_decays_as_in_transformers_and_wastes_no_update(schedule, decay, warmup, length):
    rates = scheduled(25, schedule=schedule, warmup=warmup)
    np.testing.assert_allclose(rates[:length], 2 * np.arange(1, length + 1) / (length + 1), rtol=1e-5)
    np.testing.assert_allclose(rates[length:], 2 * decay(np.arange(25 - length) / (25 - length)), rtol=1e-4)
    assert rates.min() > 0


def test_a_share_leaves_an_update_at_the_peak_and_a_count_may_outlast_a_trial_run():
    assert scheduled(1, schedule="linear", warmup=0.5).tolist() == [2]
    np.testing.assert_allclose(scheduled(2, schedule="cosine", warmup=9), [0.2, 0.4], rtol=1e-5)


def test_a_named_schedule_spans_the_epochs_and_is_stretched_when_they_are_raised(offline, tmp_path):
    offline.pop("steps")
    offline |= {"optimizer": {"learning_rate": 0.012, "schedule": "linear", "warmup": 0.25}, "output": tmp_path}
    jr.train(**offline, epochs=2)  # Six rows in batches of four come to two steps an epoch.
    rates = [metrics["learning_rate"] for metrics in jr.train(**offline, epochs=3).metrics]
    assert rates == pytest.approx([0.006, 0.012, 0.008, 0.004, 0.006, 0.003])
    with pytest.raises(jr.ConfigError, match=r"optimizer\.warmup: was 0\.25, now 0\.5"):
        jr.train(**offline | {"optimizer": offline["optimizer"] | {"warmup": 0.5}}, epochs=4)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"schedule": "cosin"}, "optimizer.schedule is 'cosin'. Did you mean 'cosine'"),
        ({"warmup": 1.5}, "optimizer.warmup is 1.5. It must be a share"),
        ({"warmup": -0.1}, "optimizer.warmup is -0.1"),
        ({"warmup": 0.1, "learning_rate": LINEAR}, "Leave optimizer.warmup out"),
        ({"shedule": "linear"}, "Did you mean 'schedule'"),
    ],
)
def test_a_schedule_that_cannot_be_made_is_refused(keys, message):
    with pytest.raises(jr.ConfigError, match=message):
        scheduled(4, **keys)


def test_a_users_optimizer_keeps_its_own_argument_named_warmup():
    def mine(learning_rate, warmup):
        return optax.sgd(learning_rate * warmup)

    params = {"w": jnp.zeros(1)}
    optimizer, _ = build_optimizer({"name": mine, "learning_rate": 1.0, "warmup": 2.5}, 4, params)
    assert optimizer.apply(params, optimizer.init(params), {"w": jnp.ones(1)}, 1.0, 0.0)[0]["w"] == -2.5
