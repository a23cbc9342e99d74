import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrl_llm as jr

pytestmark = pytest.mark.quick
PRESETS = pytest.mark.parametrize("preset", [jr.methods.grpo, jr.methods.dr_grpo, jr.methods.rloo])
MASK = np.array([[[1, 1, 0], [1, 0, 0]]])
LOGP = np.array([[[-1.0, -2.0, 0.0], [-0.5, 0.0, 0.0]]], np.float32)
ARRAYS = {"mask": MASK, "rewards": np.array([[1.0, 0.0]]), "ref_logp": LOGP - np.log(2), "max_length": 4}
Z, K3 = 0.5**0.5, np.log(2) - 0.5  # the z-score of two rewards; k3 at twice the reference's probability


def value_and_grad(method, logp=LOGP, **arrays):
    return jax.value_and_grad(lambda x: method.loss(x, **method.only_read(ARRAYS) | arrays)[0])(logp)


@pytest.mark.parametrize(
    ("method", "loss", "first", "second"),
    [
        (jr.methods.grpo(beta=0), 0, -Z / 4, Z / 2),
        (jr.methods.grpo(), 0.04 * K3, (-Z + 0.02) / 4, (Z + 0.02) / 2),
        (jr.methods.dr_grpo(), -0.5 / 8, -0.5 / 8, 0.5 / 8),
        (jr.methods.rloo(beta=0), 1.25, -0.5, 0.5),
        # The first response pays for two tokens of KL and the second for one.
        (jr.methods.rloo(), 1.25 * (1 - 0.03 * np.log(2)), -0.5 + 0.015 * np.log(2), 0.5 - 0.015 * np.log(2)),
    ],
)
def test_presets_match_arithmetic_in_value_and_gradient(method, loss, first, second):
    value, gradient = value_and_grad(method)
    assert_allclose(value, loss, atol=1e-5)
    assert_allclose(gradient, [[[first, first, 0], [second, 0, 0]]], atol=1e-5)


def test_clip_settings_reach_the_surrogate():
    old = LOGP - np.log([[[1.25], [0.75]]])
    assert not value_and_grad(jr.methods.dr_grpo(), old_logp=old)[1].any()
    wide = value_and_grad(jr.methods.dr_grpo(clip_low=0.3, clip_high=0.28), old_logp=old)[1]
    assert_allclose(wide[0, :, 0], [-1.25 * 0.5 / 8, 0.75 * 0.5 / 8], rtol=1e-5)
    mine = jr.methods.dr_grpo().replace(surrogate=jr.bind(jr.kernels.clipped, high=0.28))
    assert_allclose(value_and_grad(mine, old_logp=old)[1][0, :, 0], [wide[0, 0, 0], 0], rtol=1e-5)


@PRESETS
def test_loss_works_under_jit_and_vmap(preset):
    def loss(rewards):
        return preset().loss(LOGP, **preset().only_read(ARRAYS) | {"rewards": rewards})[0]

    rewards = jnp.array([[[1.0, 0.0]], [[0.0, 3.0]]])
    assert_allclose(jax.jit(jax.vmap(loss))(rewards), [loss(r) for r in rewards], atol=1e-6)


def test_reward_components_are_summed_and_a_missing_one_adds_nothing():
    parts = {"right": np.array([[1.0, np.nan]]), "short": np.array([[1.0, 1.0]])}
    assert_allclose(value_and_grad(jr.methods.rloo(beta=0), rewards=parts)[0], 1.25)


def test_a_dropped_response_leaves_the_denominator():
    gradient = value_and_grad(jr.methods.rloo(beta=0), keep=np.array([[True, False]]))[1]
    assert_allclose(gradient, [[[-1, -1, 0], [0, 0, 0]]])


@pytest.mark.parametrize(
    ("method", "arrays", "message"),
    [
        (jr.methods.grpo(), {"ref_logp": None}, "needs 'ref_logp'.*beta=0"),
        (jr.methods.dr_grpo(), {"max_length": None}, "needs 'max_length'"),
        (jr.methods.rloo(), {"rewards": None}, "needs 'rewards'"),
        (jr.methods.grpo(), {"reward": 1}, "Did you mean 'rewards'"),
        (jr.methods.grpo(), {"rewards": np.ones(2)}, r"rewards has shape \(2,\).*\(1, 2\)"),
        (jr.methods.grpo(), {"mask": MASK[0]}, r"\[prompts, group, tokens\]"),
        (jr.methods.grpo().replace(surrogate=lambda logp: logp.sum()), {}, r"has shape \(\)"),
    ],
)
def test_a_wrong_call_is_explained(method, arrays, message):
    with pytest.raises(ValueError, match=message):
        method.loss(LOGP, **method.only_read(ARRAYS) | arrays)


def test_a_mistyped_part_or_setting_is_named():
    with pytest.raises(jr.ConfigError, match="Did you mean 'surrogate'"):
        jr.methods.grpo().replace(surogate=jr.kernels.plain)
    with pytest.raises(jr.ConfigError, match="Did you mean 'high'"):
        jr.bind(jr.kernels.clipped, hi=0.3)
    with pytest.raises(jr.ConfigError, match="Did you mean 'advantage'"):
        jr.methods.grpo().replace(surrogate=lambda logp, advantages: logp)


def test_methods_are_values():
    assert len({jr.methods.grpo(), jr.methods.grpo(beta=0.04), jr.methods.grpo(beta=0.1)}) == 2
