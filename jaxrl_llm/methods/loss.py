"""How well a model's scores agree with the labels, whatever the loss.

A method's loss and its next state, from arrays of which it may read only some. The loop offers all that it has.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.kernels import k3, token_mean
from jaxrl_llm.kernels.statistics import gaps, mean, ordered_pairs
from jaxrl_llm.methods.arrays import apply, is_stateful, only_scored, per_token
from jaxrl_llm.methods.derived import derive
from jaxrl_llm.models.heads import Heads
from jaxrl_llm.parts import Part, name_of


def preference_metrics(known: dict[str, Any], heads: Heads | None) -> dict[str, Array]:
    return {name: (x * n).sum() / jnp.maximum(n.sum(), 1) for name, (x, n) in preferences_by_row(known, heads).items()}


def preferences_by_row(known: dict[str, Any], heads: Heads | None) -> dict[str, tuple[Array, Array]]:
    """Each metric's value in each group [P], and the group's weight in its mean, which is 0 if it has no value.

    `accuracy` is the share of pairs that are ranked rightly or, in a batch of single responses, of right signs.
    A tie counts a half. Without rewards, a group is taken to be in order, best first.
    """

    def over(x: Array, live: Array) -> tuple[Array, Array]:
        axes = tuple(range(1, live.ndim))
        return mean(x, live, axes).ravel(), live.sum(axes)

    if heads and heads.rates == "step" and "token_rewards" in known:
        logits = known["q"] if "q" in known else known["values"]
        return {"accuracy": over(_right(logits, known["token_rewards"] > 0.5), known["mask"])}
    if "score" not in known:
        return {}
    score, live = known["score"], known["mask"].any(-1)
    metrics = {"score": over(score, live)}
    if score.shape[-1] > 1:
        pairs = ordered_pairs(known.get("rewards", -jnp.arange(score.shape[-1])), live)
        right, count = over(_right(gaps(score), True), pairs)
        metrics |= {"accuracy": (right, jnp.minimum(count, 1)), "margin": over(gaps(score), pairs)}
    elif "correct" in known:
        metrics["accuracy"] = over(_right(score, known["correct"]), live)
    return metrics


def _right(score: Array, positive: Any) -> Array:
    return jnp.heaviside(jnp.where(positive, score, -score), 0.5)


if TYPE_CHECKING:
    from jaxrl_llm.methods.method import Method


def loss_of(method: Method, arrays: Mapping[str, Any]) -> tuple[Array, dict[str, Array]]:
    """Return the loss and its metrics, as `Method.loss` does."""
    known = derive(method, arrays)
    mask, scored = known["mask"], only_scored(known)
    weights = per_token("weights", apply(method.weights, known), mask)

    def total(part: Part, seen: dict[str, Any], weights: Any) -> Array:
        return jnp.where(seen["mask"], weights * per_token(name_of(part), apply(part, seen), mask), 0.0).sum()

    corrected = weights
    for part in method.corrections:
        corrected *= jax.lax.stop_gradient(per_token(name_of(part), apply(part, scored), mask))
    metrics = {"loss/surrogate": total(method.surrogate, scored, corrected)}
    if method.penalties:
        metrics["loss/penalties"] = jnp.stack([total(part, known, weights) for part in method.penalties]).sum()
    if method.terms:
        metrics["loss/terms"] = jnp.stack([total(part, known, 1.0) for part in method.terms]).sum()
    if method.critic and method.critic.loss and "values" in known:
        own_weights = per_token("the critic's weights", apply(method.critic.weights, scored), mask)
        metrics["loss/critic"] = method.critic.weight * total(method.critic.loss, scored, own_weights)
    loss = jnp.stack(list(metrics.values())).sum()
    if "ref_logp" in known and method.form == "prompts":  # it is a KL only on the policy's own samples
        metrics["kl"] = (token_mean(mask) * k3(known["logp"], known["ref_logp"])).sum()
    return loss, jax.lax.stop_gradient(metrics | preference_metrics(known, method.heads))


def next_state(method: Method, arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Return the stateful kernels' next state, as `Method.update` does."""
    known = derive(method, arrays)
    scoring = (*method.select, *method.shaping)
    learning = (part for part in method.kernels if is_stateful(part) and part not in scoring)
    return known["state"] | {name_of(part): apply(part, known, renew=True) for part in learning}
