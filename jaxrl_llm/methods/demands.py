"""What the loop asks of a method, so as to supply what it needs and compute no more."""

from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxrl_llm.kernels import VOCABULARY
from jaxrl_llm.methods.arrays import apply, prepare
from jaxrl_llm.methods.method import Method
from jaxrl_llm.parts import Part, parameters, takes_anything, unbind

POLICY_OUTPUTS = ("logp", "entropy", "mean_logit")  # the head's outputs, which change as the policy is updated
MODEL_OUTPUTS = frozenset({*POLICY_OUTPUTS, "old_logp", "ref_logp"})


def named(parts: Iterable[Part]) -> frozenset[str]:
    """The arrays that any of the parts names."""
    return frozenset(name for part in parts for name in parameters(part) if name in VOCABULARY)


def advantage_reads_model(method: Method) -> bool:
    """Whether the advantages must wait for a forward pass."""
    parts = (*method.costs, method.advantage)
    return bool(named(parts) & MODEL_OUTPUTS) or any(map(takes_anything, parts))


def separable(method: Method) -> bool:
    """Whether, given the advantages, each response's gradient can be taken alone."""
    parts = (method.ratio, method.surrogate, *method.penalties, method.weights)
    return all(_promises(part, "per_response") for part in parts)


def idle_without_advantage(method: Method) -> bool:
    """Whether a response whose advantage is 0 adds nothing to the loss or its gradient."""
    return separable(method) and not method.penalties and _promises(method.surrogate, "scales_with_advantage")


def judge(method: Method, arrays: dict[str, Any]) -> dict[str, Array]:
    """Selection and shaping, which end scoring: the final `keep` and `rewards`."""
    known = prepare(arrays)
    for part in method.select:
        known["keep"] = known["keep"] & jnp.asarray(apply(part, known), bool)
    for part in method.shaping:
        known["rewards"] = apply(part, known)
    return {name: known[name] for name in ("keep", "rewards")}


def _promises(part: Part, promise: str) -> bool:
    return getattr(unbind(part)[0], promise, False)
