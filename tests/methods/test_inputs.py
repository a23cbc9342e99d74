"""Whatever a loss or a kernel is given is applied or refused, and a setting is never replaced by an array."""

import dataclasses
import inspect
import types

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrl_llm as jr
from jaxrl_llm import kernels, methods
from jaxrl_llm.methods.loss import loss_of
from jaxrl_llm.parts import spec_of, traits, traits_of

pytestmark = pytest.mark.quick
LOGP = np.array([[[-1.0, -2.0], [-0.5, -0.5]]], np.float32)
MASK, REWARDS = LOGP < 0, np.array([[0.0, 1.0]])


@pytest.mark.parametrize(
    ("method", "name", "array", "advice"),
    [
        (methods.dpo(), "rewards", REWARDS, "preferred response first"),
        (methods.dpo(), "margins", np.ones(1), ""),
        (methods.simpo(), "ref_logp", LOGP, ""),
        (methods.sft(), "advantage", REWARDS, ""),
        (methods.grpo(), "group_ids", np.array([[0, 1]]), "G axis"),
        (methods.grpo(), "sampler_logp", LOGP, "truncated_is"),
        (methods.grpo(), "log_ratio", LOGP, "pass old_logp"),
        (methods.reinforce(), "old_logp", LOGP, "no importance ratio"),
        (methods.dapo(), "max_length", 2, "soft_overlong does, but that belongs to scoring"),
    ],
    ids=lambda x: x.name if isinstance(x, jr.Method) else x if isinstance(x, str) else "",
)
def test_an_array_that_no_part_reads_is_refused(method, name, array, advice):
    calls = [
        lambda: method.loss(LOGP, mask=MASK, **{name: array}),
        lambda: method.update(mask=MASK, **{name: array}),
        lambda: jr.gradient_coefficient(method, LOGP, mask=MASK, **{name: array}),
    ]
    if method.advantage:
        calls.append(lambda: method.advantages(mask=MASK, **{name: array}))
    for call in calls:
        with pytest.raises(jr.ConfigError, match=f"reads '{name}', so it would be ignored.*{advice}"):
            call()
    assert method.only_read({name: array, "mask": MASK, "rewrds": 1}).keys() == {"mask", "rewrds"}


def test_a_kernel_that_names_group_ids_gets_them():
    method = methods.reinforce().replace(advantage=lambda rewards, group_ids: rewards + group_ids)
    assert method.advantages(mask=MASK, rewards=REWARDS, group_ids=[[3, 5]]).ravel().tolist() == [3, 6]


def keyword(logp, *, progress=0.5, entropy=3.0):
    return progress * entropy * logp


def positional(logp, progress=0.5, entropy=3.0):
    return progress * entropy * logp


def with_the_rest(logp, *, progress=0.5, entropy=3.0, **_):
    return progress * entropy * logp


@pytest.mark.parametrize("surrogate", [keyword, positional, with_the_rest, kernels.kernel(keyword)])
def test_a_setting_with_an_arrays_name_keeps_its_value(surrogate):
    offered = {"logp": LOGP, "mask": MASK, "progress": 0.9, "entropy": 0 * LOGP}  # as the loop offers them
    method = jr.Method(surrogate=surrogate, weights=kernels.token_sum)
    assert_allclose(loss_of(method, offered)[0], 0.5 * 3 * -4)
    assert_allclose(loss_of(method.replace(surrogate=jr.bind(surrogate, entropy=2.0)), offered)[0], 0.5 * 2 * -4)
    assert "entropy" not in method.needs.arrays


def test_a_misspelt_optional_array_is_refused():
    with pytest.raises(jr.ConfigError, match=r"'ref_logps'.*always be None.*Did you mean 'ref_logp'"):
        methods.grpo().replace(surrogate=lambda logp, ref_logps=None: logp)
    methods.grpo().replace(surrogate=lambda logp, cap=None, *, margin=None: logp)


def copy_in_another_module(kernel):
    """Return a kernel with the same code and defaults, but with another name and module, and with no traits."""
    function = inspect.unwrap(kernel)
    copy = types.FunctionType(function.__code__, function.__globals__, "renamed", function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    copy.__module__ = "elsewhere"
    copy.__qualname__ = "renamed"
    return kernels.kernel(copy)


def test_the_module_of_a_kernel_decides_nothing():
    def mine(logp, *, alpha):
        return alpha * logp

    mine.__module__ = kernels.mirror_descent.__module__
    assert kernels.kernel(mine)([2.0], alpha=-1.0).tolist() == [-2.0]
    method = methods.gvpo().replace(surrogate=jr.bind(mine, alpha=1.0))
    assert not method.needs.off_policy
    kernels.off_policy(mine).__module__ = "elsewhere"
    assert method.replace().needs.off_policy

    for preset, field in [(methods.grpo, "ratio"), (methods.distill, "surrogate"), (methods.dr_grpo, "surrogate")]:
        original = preset()
        spec = spec_of(getattr(original, field))
        assert spec.function in (kernels.token_ratio, kernels.token_divergence, kernels.clipped)
        copy = copy_in_another_module(spec.function)
        # Until the copy has the original's traits, it gets the safe defaults.
        assert original.replace(**{field: jr.bind(copy, **spec.bound)}).needs != original.needs
        traits(**dataclasses.asdict(spec.traits))(copy)
        assert traits_of(copy) == spec.traits
        assert original.replace(**{field: jr.bind(copy, **spec.bound)}).needs == original.needs
