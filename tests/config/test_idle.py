"""A setting that can have no effect in a run is named at its start."""

import re

import numpy as np
import pytest

import jaxrl_llm as jr
from jaxrl_llm.config.build_job import build_job
from jaxrl_llm.config.idle_settings import warn_of_idle_settings
from jaxrl_llm.config.method_config import build_method, update_counts
from jaxrl_llm.config.resume import RunStart
from jaxrl_llm.config.schema import parse

pytestmark = pytest.mark.quick


def named(caplog, **keys):
    config = parse({"model": "unused"} | keys)
    method = build_method(config.method)[0]
    caplog.clear()
    warn_of_idle_settings(config, method, update_counts(config, method))
    return [key for message in caplog.messages for key in re.match("(.*) can have no effect", message)[1].split(", ")]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"method": {"name": "grpo", "clip_high": 0.28, "beta": 0.1}}, ["method.clip_high"]),
        ({"method": {"name": "grpo", "clip_high": 0.28}, "passes": 2}, []),
        ({"method": "dapo", "batch_size": 1}, ["method.clip_low", "method.clip_high", "method.dual"]),
        ({"method": "sapo", "minibatches": 1}, ["method.tau_positive", "method.tau_negative"]),
        ({"method": "ppo", "passes": 1}, ["method.clip_low", "method.clip_high", "method.value_clip"]),
        ({"method": {"name": "scalerl", "cap": 2}}, []),  # its ratio is against the sampler
        ({"method": jr.methods.grpo(clip_high=0.28)}, ["clipped's low", "clipped's high"]),
        ({"method": {"name": "grpo", "surrogate": {"name": "capped", "cap": 2}}}, ["capped's cap"]),
        ({"method": {"name": "dpo_nll", "nll_weight": 0, "reduction": "token_mean"}}, ["method.reduction"]),
        ({"method": "sft", "rollout": {"temperature": 0.7}}, ["rollout.temperature"]),
        ({"eval": {"limit": 5}, "checkpoint": {"keep": 5}}, ["eval.limit", "checkpoint.keep"]),
        ({"rollout": {"correction": False}}, ["rollout.correction"]),
    ],
)
def test_idle_settings_are_named_and_no_others(keys, expected, caplog):
    assert named(caplog, **keys) == expected


def test_no_preset_has_an_idle_setting_to_name_at_its_defaults(caplog):
    for name in jr.methods.PRESETS:
        assert not named(caplog, method=name), name


@pytest.mark.parametrize("name", ["dapo", "cispo", "sapo", "gmpo", "kl_cov", "token_dro", "mdpo"])
def test_what_is_called_idle_leaves_the_gradient_as_it_is(name, caplog):
    preset = jr.methods.PRESETS[name]
    logp = -np.arange(1.0, 7).reshape(1, 2, 3)
    arrays = {"mask": logp < 0, "rewards": np.array([[1.0, 0.0]])}
    keys = [key.removeprefix("method.") for key in named(caplog, method=name, minibatches=1)]
    halved = {key: preset.__wrapped__.__kwdefaults__[key] / 2 for key in keys}
    assert halved
    found, expected = (jr.gradient_coefficient(method, logp, **arrays) for method in (preset(**halved), preset()))
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_a_run_names_them_before_its_weights_load(job, no_weights, caplog):
    config = parse(job | {"method": {"name": "grpo", "clip_high": 0.28}})
    build_job(config, RunStart.of(config))
    assert "method.clip_high can have no effect in this run" in caplog.text
