"""A method's loss, its metrics and its next state, as pure functions of a batch's arrays.

Unlike `Method.loss`, these functions ignore an array that the method does not read, so the loop can pass all that it
has. Axes are P prompts, G responses to each prompt and T tokens.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.kernels import k3, token_mean
from jaxrl_llm.kernels.statistics import masked_mean, ordered_pairs, pair_gaps
from jaxrl_llm.methods.arrays import (
    NamedArrays,
    call_per_token,
    call_update,
    is_stateful,
    mask_unrewarded,
    with_metrics,
)
from jaxrl_llm.methods.derived import derive_arrays
from jaxrl_llm.models.heads import Heads
from jaxrl_llm.parts import Part, name_of

if TYPE_CHECKING:
    from jaxrl_llm.methods.method import Method


class GroupMetric(NamedTuple):
    """A metric's value in each group, and each group's weight in the metric's mean."""

    value: Array  # [P]
    weight: Array  # [P], and 0 for a group in which the metric has no value.


def loss_of(method: Method, inputs: NamedArrays) -> tuple[Array, dict[str, Array]]:
    """Return the scalar loss and its scalar metrics, as `Method.loss` does."""
    (loss, metrics), of_kernels = with_metrics(_loss_and_metrics)(method, inputs)
    return loss, metrics | of_kernels


def _loss_and_metrics(method: Method, inputs: NamedArrays) -> tuple[Array, dict[str, Array]]:
    """Return the loss, and the metrics other than those that its kernels return."""
    arrays = derive_arrays(method, inputs)
    # The surrogate and the critic skip a response that has no reward. Penalties and terms still cover it.
    rewarded = mask_unrewarded(arrays)
    weights = call_per_token(method.weights, arrays, "weights")

    corrected_weights = weights
    for correction in method.corrections:
        corrected_weights *= jax.lax.stop_gradient(call_per_token(correction, rewarded))
    losses = {"loss/surrogate": _weighted_sum(method.surrogate, rewarded, corrected_weights)}
    if method.penalties:
        losses["loss/penalties"] = jnp.stack([_weighted_sum(part, arrays, weights) for part in method.penalties]).sum()
    if method.terms:
        losses["loss/terms"] = jnp.stack([_weighted_sum(part, arrays, 1.0) for part in method.terms]).sum()
    if method.critic and method.critic.loss and "values" in arrays:
        critic_weights = call_per_token(method.critic.weights, rewarded, "the critic's weights")
        losses["loss/critic"] = method.critic.weight * _weighted_sum(method.critic.loss, rewarded, critic_weights)
    loss = jnp.stack(list(losses.values())).sum()

    metrics = dict(losses)
    if "ref_logp" in arrays and method.form == "prompts":  # k3 estimates the KL only on the policy's own samples.
        metrics["kl"] = (token_mean(arrays["mask"]) * k3(arrays["logp"], arrays["ref_logp"])).sum()
    for name, metric in preference_metrics_by_group(arrays, method.heads).items():
        metrics[name] = (metric.value * metric.weight).sum() / jnp.maximum(metric.weight.sum(), 1)
    return loss, jax.lax.stop_gradient(metrics)


def next_state(method: Method, inputs: NamedArrays) -> NamedArrays:
    """Return each stateful kernel's next state under the kernel's name, as `Method.update` does."""
    arrays = derive_arrays(method, inputs)
    state = dict(arrays["state"])
    updated_by_scoring = (*method.select, *method.shaping)
    for kernel in method.kernels:
        if is_stateful(kernel) and kernel not in updated_by_scoring:
            state[name_of(kernel)] = call_update(kernel, arrays)
    return state


def preference_metrics_by_group(arrays: NamedArrays, heads: Heads | None) -> dict[str, GroupMetric]:
    """Return the metrics of how well a model's scores agree with the labels, for each group.

    `accuracy` is the share of pairs that are ranked correctly. For single responses, and for a process reward model's
    steps, it is the share of scores with the correct sign. A tie counts as half correct. Without rewards, each group is
    assumed to be in order, best first. A name that ends in `/chosen` or `/rejected` is a mean over the pairs' better or
    worse responses.
    """
    if heads and heads.rates == "step" and "token_rewards" in arrays:
        logits = arrays["q"] if "q" in arrays else arrays["values"]
        return {"accuracy": _group_mean(_sign_accuracy(logits, arrays["token_rewards"] > 0.5), arrays["mask"])}
    if "score" not in arrays:
        return {}

    score = arrays["score"]
    valid = arrays["mask"].any(-1)
    metrics = {"score": _group_mean(score, valid)}
    if score.shape[-1] > 1:
        pairs = ordered_pairs(arrays.get("rewards", -jnp.arange(score.shape[-1])), valid)
        accuracy = _group_mean(_sign_accuracy(pair_gaps(score), True), pairs)
        # Each group counts once in the accuracy, however many pairs it has.
        metrics["accuracy"] = GroupMetric(accuracy.value, jnp.minimum(accuracy.weight, 1))
        metrics["margin"] = _group_mean(pair_gaps(score), pairs)
        by_response = {"score": score}
        if not (heads and heads.classifies):
            by_response["logp"] = arrays["logp"].sum(-1)
        for name, values in by_response.items():
            metrics[f"{name}/chosen"] = _group_mean(jnp.broadcast_to(values[..., :, None], pairs.shape), pairs)
            metrics[f"{name}/rejected"] = _group_mean(jnp.broadcast_to(values[..., None, :], pairs.shape), pairs)
    elif "correct" in arrays:
        metrics["accuracy"] = _group_mean(_sign_accuracy(score, arrays["correct"]), valid)
    return metrics


def token_accuracy_by_group(is_likeliest: Array, mask: Array) -> GroupMetric:
    """Return the share of each group's trained tokens that the model finds the likeliest. Both arrays are [P, G, T]."""
    return _group_mean(is_likeliest, mask)


def _weighted_sum(kernel: Part, arrays: NamedArrays, weights: Array | float) -> Array:
    """Return the sum over the unmasked tokens of a kernel's result times `weights` [P, G, T or 1]."""
    return jnp.where(arrays["mask"], weights * call_per_token(kernel, arrays), 0.0).sum()


def _group_mean(values: Array, valid: Array) -> GroupMetric:
    """Return each group's mean of the valid values [P, ...], weighted by how many there are."""
    axes = tuple(range(1, valid.ndim))
    return GroupMetric(masked_mean(values, valid, axes).ravel(), valid.sum(axes))


def _sign_accuracy(score: Array, positive: Array | bool) -> Array:
    """Return 1 where the score's sign agrees with `positive`, 0 where it does not, and 0.5 where the score is 0."""
    return jnp.heaviside(jnp.where(positive, score, -score), 0.5)
