"""The arrays that a method makes of those that it is given: rewards by token, advantages, ratios and scores."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.kernels import Origin, on_last_token
from jaxrl_llm.kernels.advantages import win_rates
from jaxrl_llm.kernels.credit_assignment import on_steps
from jaxrl_llm.methods.arrays import apply, array_names, only_scored, per_token, prepare
from jaxrl_llm.parts import Part, name_of

if TYPE_CHECKING:
    from jaxrl_llm.methods.method import Method


def derive(method: Method, arrays: Mapping[str, Any]) -> dict[str, Any]:
    """All that the loss's kernels may read: the given arrays, and those that the method makes of them."""
    known = prepare(arrays)
    known.setdefault("state", method.init())
    for name, source in (("old_logp", "logp"), ("sampler_logp", "old_logp"), ("old_values", "values")):
        if source in known:
            known.setdefault(name, jax.lax.stop_gradient(known[source]))
    if "origin" in known and "old_logp" in known:  # no sampler gave a demonstration its log-probs
        given = known["origin"] == Origin.DEMONSTRATION
        known["sampler_logp"] = jnp.where(given, known["old_logp"], known["sampler_logp"])
    if "rewards" in known and "correct" not in known:
        known["correct"] = jnp.asarray(apply(method.correct, known), bool)
    if "rewards" in known and "win_rate" not in known and any("win_rate" in array_names(k) for k in method.kernels):
        known["win_rate"] = win_rates(known["rewards"])
    if method.advantage is None:  # the surrogate reads the rewards itself, if at all
        known = _charged(method, only_scored(known)) | {name: known[name] for name in ("values",) if name in known}
    aim = method.critic.targets if method.critic and "values" in known and "targets" not in known else None
    if aim or (method.advantage and "advantage" not in known):
        charged = _charged(method, only_scored(known)) if method.advantage else known
        if aim:
            targets = per_token("the critic's targets", apply(aim, charged), known["mask"])
            known["targets"] = jax.lax.stop_gradient(jnp.broadcast_to(targets, known["mask"].shape))
        if method.advantage and "advantage" not in known:
            known["advantage"] = jax.lax.stop_gradient(_advantage(method, method.advantage, charged))
    if "logp" in known:
        known["log_ratio"] = per_token("ratio", apply(method.ratio, known), known["mask"])
        if method.score and "score" not in known:
            known["score"] = per_token("score", apply(method.score, known), known["mask"][..., :1])[..., 0]
    return known


def credit(method: Method, arrays: Mapping[str, Any]) -> dict[str, Array]:
    """Those that stay fixed through a batch's updates."""
    known = derive(method, arrays)
    return {name: known[name] for name in ("advantage", "targets") if name in known}


def _charged(method: Method, known: dict[str, Any]) -> dict[str, Any]:
    """As the advantage sees the arrays: the rewards less the costs, and the critic as it was."""
    known = known | ({"values": known["old_values"]} if "old_values" in known else {})
    if "rewards" in known and "step_rewards" in known:
        known.setdefault("token_rewards", on_steps(known["rewards"], known["step_rewards"], known["mask"]))
    elif "rewards" in known:
        known.setdefault("token_rewards", on_last_token(known["rewards"], known["mask"]))
    for cost in method.costs if "token_rewards" in known else ():
        charge = jnp.where(known["mask"], per_token(name_of(cost), apply(cost, known), known["mask"]), 0.0)
        if "rewards" in known:
            known["rewards"] -= charge.sum(-1)
        known["token_rewards"] -= charge
    return known


def _advantage(method: Method, first: Part, known: dict[str, Any]) -> Array:
    mask = known["mask"]
    for part in (first, *method.adjustments):
        advantage = per_token(name_of(part), apply(part, known), mask)
        live = mask if advantage.shape == mask.shape else mask.any(-1, keepdims=True)
        known = known | {"advantage": jnp.where(live, advantage, 0.0)}
    return known["advantage"]
