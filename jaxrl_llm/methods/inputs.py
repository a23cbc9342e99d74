"""Which arrays a method's loss reads, so that one which it would ignore can be refused."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from jaxrl_llm.errors import ConfigError, suggest
from jaxrl_llm.kernels.protocol import VOCABULARY
from jaxrl_llm.methods.arrays import array_names, is_stateful
from jaxrl_llm.parts import Part, name_of, takes_anything

if TYPE_CHECKING:
    from jaxrl_llm.methods.method import Method

_MADE_OF_REWARDS = frozenset({"rewards", "components", "token_rewards", "correct", "win_rate"})
_REWARDS = frozenset({"rewards", "components", "component_weights", "step_rewards"})
_ADVICE = {
    "group_ids": "Its baseline is over the G axis: reshape the arrays so that each group is one row of [P, G].",
    "log_ratio": "The method's `ratio` always makes it: pass old_logp in its place.",
    "sampler_logp": "To correct for the sampler, add truncated_is to the method's corrections.",
    "old_logp": "It has no importance ratio, so it is right only for the policy that sampled.",
}


def named(parts: Iterable[Part]) -> frozenset[str]:
    """Return the arrays that any of the parts names, itself or in its `update`."""
    functions = [f for part in parts for f in ((part, part.update) if is_stateful(part) else (part,))]  # type: ignore[attr-defined]
    return frozenset(name for function in functions for name in array_names(function))


def loss_inputs(method: Method) -> frozenset[str]:
    """Return the arrays that the loss reads, or makes the arrays that it reads from."""
    critic = (method.critic.targets, method.critic.loss, method.critic.weights) if method.critic else ()
    credit = (*method.costs, method.advantage, *method.adjustments, *critic)
    loss = (method.score, method.surrogate, *method.corrections, *method.penalties, method.weights, *method.terms)
    parts = [part for part in (*credit, *loss) if part is not None]
    for made, maker in (("log_ratio", method.ratio), ("correct", method.correct)):
        if made in named(parts):
            parts.append(maker)
    if any(map(takes_anything, parts)):
        return frozenset(VOCABULARY) - {"log_ratio"}
    names = {"logp", "mask", "keep", "state", *named(parts)} - {"log_ratio"}
    if names & _MADE_OF_REWARDS:
        names |= _REWARDS
    if "sampler_logp" in names:  # which stand in for it where it is missing, and on demonstrations
        names |= {"old_logp", "origin"}
    if method.critic or "values" in names:
        names |= {"values", "old_values"}
    if method.form == "prompts":  # for the metric `kl`
        names.add("ref_logp")
    return frozenset(names)


def check_inputs(method: Method, arrays: Mapping[str, Any]) -> None:
    """Refuse an array that the loss would ignore."""
    read = loss_inputs(method)
    for name in (name for name, array in arrays.items() if array is not None and name not in read):
        if name not in VOCABULARY:
            raise ConfigError(f"{name!r} is not an array that a method can read. {suggest(name, VOCABULARY)}")
        raise ConfigError(
            f"No part of {method.name}'s loss reads {name!r}, so it would be ignored. "
            f"{_advice(method, name)}Leave it out, or pass method.only_read(arrays)."
        )


def _advice(method: Method, name: str) -> str:
    scoring = [part for part in (*method.select, *method.shaping) if name in named([part])]
    if name == "rewards" and method.score:
        return "It takes each group to be in order, with the preferred response first. "
    if scoring:
        return f"{name_of(scoring[0])} does, but that belongs to scoring, which comes before the loss. "
    return f"{_ADVICE[name]} " if name in _ADVICE else ""
