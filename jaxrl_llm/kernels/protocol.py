"""What a kernel may read, and what it may promise so that the loop can do less work."""

import enum
import inspect
from collections.abc import Callable
from typing import Any

# Every array that a kernel may name, with its axes. None leaves the shape open.
VOCABULARY: dict[str, str | None] = {
    "logp": "PGT",  # the policy's log-prob at the sampling temperature; carries the gradient
    "old_logp": "PGT",  # the same before this batch's updates
    "sampler_logp": "PGT",  # the same as the sampler saw it
    "ref_logp": "PGT",  # the same under the reference
    "entropy": "PGT",  # of the policy over the vocabulary; carries the gradient
    "mean_logit": "PGT",  # the mean of the normalised logits of the tokenizer's tokens; carries the gradient
    "collision": "PGT",  # the sum of the policy's squared probabilities; carries the gradient
    "divergence": "PGT",  # between the policy and the reference over the vocabulary; carries the gradient
    "q": "PGT",  # the first Q head's value of the token, or a step head's logit; carries the gradient
    "twin_q": "PGT",  # the second Q head's; carries the gradient
    "q_gap": "PGT",  # logsumexp(Q) - Q of the token, summed over the heads; carries the gradient
    "target_q": "PGT",  # `q` by the heads' slow copies, the smaller of two
    "target_max": "PGT",  # the largest of those over the vocabulary
    "values": "PGT",  # a critic's output (by default of the state before the token) or a reward head's; has a gradient
    "old_values": "PGT",  # the same before this batch's updates
    "targets": "PGT",  # what the critic is fitted to
    "token_rewards": "PGT",  # with the response's reward on its last token, less the method's costs
    "step_rewards": "PGT",  # each step's weighted score on its last token; `rewards` includes their sum
    "step_ends": "PGT",  # those tokens
    "prefix_values": "PGT",  # the rollout's estimate of the reward to come, as the token's step begins
    "nodes": "PGT",  # in a tree, equal for the tokens of a stretch that responses share
    "turns": "PGT",  # which of its episode's turns the token is in, from 0
    "mask": "PGT",  # tokens that are trained on
    "origin": "PGT",  # an `Origin`
    "version": "PGT",  # steps finished when the token was sampled
    "rewards": "PG",  # NaN where no reward applies
    "components": "PGK",  # each reward function's own scores, unweighted
    "component_weights": "K",
    "baseline": "PG",  # a reward to compare with, from the rollout
    "win_rate": "PG",  # the chance of being preferred to a response of the group, itself included
    "clusters": "PG",  # equal where the rollout found responses alike; negative for one that is like no other
    "roles": "PG",  # the part that the policy played, such as a game's side
    "budgets": "P",  # the tokens that the prompt asked for, from the rollout
    "margins": "P",  # by which a pair's chosen response should win
    "mismatched": "PG",  # log pi - log pi_ref, summed over the response of the prompt before, after this prompt
    "score": "PG",  # from the method's `score`; carries the gradient
    "correct": "PG",
    "truncated": "PG",
    "keep": "PG",  # a dropped response leaves the loss and its denominators
    "group_ids": "PG",  # responses that share a baseline
    "advantage": None,  # [P, G, 1] or [P, G, T], from the method's `advantage`
    "log_ratio": None,  # [P, G, T] or [P, G, 1], from the method's `ratio`
    "max_length": "",  # the limit on generated tokens
    "progress": "",  # the share of the run's steps that are finished
    "state": None,  # a stateful part's own numbers, by name
    "key": None,
}
Q_OUTPUTS = ("q", "twin_q", "q_gap", "target_q", "target_max")
POLICY_OUTPUTS = ("logp", "entropy", "mean_logit", "collision", "divergence", *Q_OUTPUTS)  # an update changes them


class Origin(enum.IntEnum):
    """Where a token came from: the values of the array `origin`. Sampled and demonstration tokens are trained on."""

    PADDING = 0
    SAMPLED = 1
    INSERTED = 2  # seen by the model and never trained on, such as a tool's output
    DEMONSTRATION = 3


def is_setting(parameter: inspect.Parameter) -> bool:
    """Return whether a kernel's parameter is a setting, which is never filled with the array of its name.

    A setting has a default. Before the `*`, a default of None marks an optional array instead.
    """
    if parameter.default is parameter.empty:
        return False
    return parameter.kind is parameter.KEYWORD_ONLY or parameter.default is not None


def per_response[Kernel: Callable[..., Any]](kernel: Kernel) -> Kernel:
    """Promise that a response's result reads none of the model's outputs for another response.

    A loss made of such kernels needs one pass however it is split into microbatches. Without the promise
    the result is the same, for one more forward pass.
    """
    kernel.per_response = True  # type: ignore[attr-defined]
    return per_group(kernel)


def per_group[Kernel: Callable[..., Any]](kernel: Kernel) -> Kernel:
    """Promise the same of groups. The loop then keeps each group in one microbatch, if it fits, for one pass."""
    kernel.per_group = True  # type: ignore[attr-defined]
    return kernel


def scales_with_advantage[Kernel: Callable[..., Any]](kernel: Kernel) -> Kernel:
    """Promise that a surrogate is 0 wherever the advantage is, so that such responses need not be computed."""
    kernel.scales_with_advantage = True  # type: ignore[attr-defined]
    return kernel


def per_minibatch[Kernel: Callable[..., Any]](kernel: Kernel) -> Kernel:
    """Ask that the loop compute the advantages for each minibatch apart, and not over the whole batch."""
    kernel.per_minibatch = True  # type: ignore[attr-defined]
    return kernel


def off_policy[Kernel: Callable[..., Any]](kernel: Kernel) -> Kernel:
    """Promise that a surrogate is right on any sampler's responses, so that a lag needs no importance weights."""
    kernel.off_policy = True  # type: ignore[attr-defined]
    return kernel
