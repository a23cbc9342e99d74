"""How a part's traits are set, and which of them a wrapper inherits."""

import dataclasses
import functools

import pytest

import jaxrl_llm as jr
from jaxrl_llm.parts import Scope, traits_of


def wrapped(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


@pytest.mark.parametrize(
    ("part", "trait", "default"),
    [
        (jr.rollouts.independent, "plain_sampling", False),
        (jr.rewards.exact_match, "finds_own_text", False),
        (jr.rewards.self_evaluation, "inference_stops", ()),
        (jr.kernels.token_divergence, "needs_teacher", False),
        (jr.kernels.clipped, "multi_update_settings", ()),
    ],
)
def test_a_wrapper_is_not_taken_for_the_function_that_it_wraps(part, trait, default):
    assert getattr(traits_of(part), trait) != default
    assert getattr(traits_of(wrapped(part)), trait) == default
    assert getattr(traits_of(jr.kernels.per_response(wrapped(part))), trait) == default


def test_a_wrapper_keeps_checks_and_promises():
    assert traits_of(wrapped(jr.kernels.clipped)).scope is Scope.RESPONSE
    assert traits_of(wrapped(jr.rewards.repetition)).check is not None


def test_tools_never_replace_a_rollout_that_wraps_the_default_one(job, no_weights):
    method = jr.methods.grpo(beta=0.0).replace(rollout=wrapped(jr.rollouts.independent))
    with pytest.raises(jr.ConfigError, match="samples in a way of its own"):
        jr.train(**job | {"method": method, "tools": ["calculator"]})


@dataclasses.dataclass(frozen=True)
class Frozen:
    def __call__(self, actor, examples):
        return self.collect(actor, examples)

    def collect(self, actor, examples):
        return jr.rollouts.independent(actor, examples)


@pytest.mark.parametrize("rollout", [Frozen(), Frozen().collect], ids=["frozen dataclass", "bound method"])
def test_any_callable_can_be_declared(rollout):
    assert traits_of(jr.rollouts.declare("baseline")(rollout)).gives == ("baseline",)
