"""What a kernel may read, and what it may promise so that the loop can do less work."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

Kernel = TypeVar("Kernel", bound=Callable[..., Any])

# Every array that a kernel may name, with its axes. None leaves the shape open.
VOCABULARY: dict[str, str | None] = {
    "logp": "PGT",  # the policy's log-prob at the sampling temperature; carries the gradient
    "old_logp": "PGT",  # the same before this batch's updates
    "sampler_logp": "PGT",  # the same as the sampler saw it
    "ref_logp": "PGT",  # the same under the reference
    "entropy": "PGT",  # of the policy over the vocabulary; carries the gradient
    "mean_logit": "PGT",  # the mean of the normalised logits; carries the gradient
    "values": "PGT",  # a critic's value of the state before the token
    "token_rewards": "PGT",
    "mask": "PGT",  # tokens that are trained on
    "origin": "PGT",  # 0 padding, 1 sampled, 2 inserted, 3 demonstration
    "version": "PGT",  # steps finished when the token was sampled
    "rewards": "PG",  # NaN where no reward applies
    "correct": "PG",
    "truncated": "PG",
    "keep": "PG",  # a dropped response leaves the loss and its denominators
    "group_ids": "PG",  # responses that share a baseline
    "advantage": None,  # [P, G, 1] or [P, G, T], from the method's `advantage`
    "log_ratio": None,  # [P, G, T] or [P, G, 1], from the method's `ratio`
    "max_length": "",  # the limit on generated tokens
    "state": None,
    "key": None,
}
EXPONENT_LIMIT = 20.0


def per_response(kernel: Kernel) -> Kernel:
    """Promise that a response's result reads no other response's `logp`, `entropy` or `mean_logit`.

    A loss made of such kernels needs one pass however it is split into microbatches. Without the promise
    the result is the same, for one more forward pass.
    """
    kernel.per_response = True  # type: ignore[attr-defined]
    return kernel


def scales_with_advantage(kernel: Kernel) -> Kernel:
    """Promise that a surrogate is 0 wherever the advantage is, so that such responses need not be computed."""
    kernel.scales_with_advantage = True  # type: ignore[attr-defined]
    return kernel


def as_float(array: ArrayLike) -> Array:
    return jnp.asarray(array, jnp.float32)


def bounded(exponent: ArrayLike) -> Array:
    """An exponent that cannot overflow."""
    return jnp.clip(as_float(exponent), -EXPONENT_LIMIT, EXPONENT_LIMIT)
