"""Which arrays a method's loss reads, so that one which it would ignore can be refused."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from jaxrl_llm.errors import ConfigError, suggest
from jaxrl_llm.kernels.protocol import VOCABULARY
from jaxrl_llm.methods.needs import arrays_named
from jaxrl_llm.parts import name_of

if TYPE_CHECKING:
    from jaxrl_llm.methods.method import Method

_ADVICE = {
    "group_ids": "Its baseline is over the G axis: reshape the arrays so that each group is one row of [P, G].",
    "log_ratio": "The method's `ratio` always makes it: pass old_logp in its place.",
    "sampler_logp": "To correct for the sampler, add truncated_is to the method's corrections.",
    "old_logp": "It has no importance ratio, so it is right only for the policy that sampled.",
}


def check_inputs(method: Method, arrays: Mapping[str, Any]) -> None:
    """Refuse an array that the loss would ignore."""
    read = method.needs.loss_arrays
    for name in (name for name, array in arrays.items() if array is not None and name not in read):
        if name not in VOCABULARY:
            raise ConfigError(f"{name!r} is not an array that a method can read. {suggest(name, VOCABULARY)}")
        raise ConfigError(
            f"No part of {method.name}'s loss reads {name!r}, so it would be ignored. "
            f"{_advice(method, name)}Leave it out, or pass method.only_read(arrays)."
        )


def _advice(method: Method, name: str) -> str:
    scoring = [part for part in (*method.select, *method.shaping) if name in arrays_named([part])]
    if name == "rewards" and method.score:
        return "It takes each group to be in order, with the preferred response first. "
    if scoring:
        return f"{name_of(scoring[0])} does, but that belongs to scoring, which comes before the loss. "
    return f"{_ADVICE[name]} " if name in _ADVICE else ""
