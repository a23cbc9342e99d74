"""Comparing a kernel with a dense float32 reference in plain XLA, on one device."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxrl_llm.models.sharding import sharding

Results = dict[str, Array]
# A misplaced key or expert gives an error near 1. Rounding to bfloat16 gives up to 0.03, in the gradient of q.
TOLERANCES = {"float32": 1e-4, "bfloat16": 0.08}


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Two functions that must agree on the same inputs. The reference gets those inputs in float32."""

    kernel: Callable[..., Results]
    reference: Callable[..., Results]
    inputs: tuple[Any, ...]
    tolerance: float
    name: str  # Of the kernel.
    reason: str | None  # Why an accelerator gets the slow kernel.

    def run(self, mesh: Mesh, found: dict[str, Any]) -> bool:
        """Add the kernel's name and errors to `found`, and return whether all errors are within the tolerance."""
        found |= {"kernel": self.name, "slow_because": self.reason, "tolerance": self.tolerance}
        inputs = jax.device_put(self.inputs, sharding(mesh))
        results = jax.device_get(jax.jit(self.kernel)(*inputs))
        with jax.default_matmul_precision("highest"):
            expected = jax.device_get(jax.jit(lambda *xs: self.reference(*jax.tree.map(_widened, xs)))(*inputs))
        errors = {name: worst_error(results[name], expected[name]) for name in expected}
        found["errors"] = errors
        return all(error <= self.tolerance for error in errors.values())


def worst_error(found: Any, expected: Any) -> float:
    """Return the largest relative error of any vector along the last axis, so that one wrong token stands out.

    A vector that is shorter than the root mean square of all is measured against that. NaN gives NaN.

    >>> worst_error([[3.0, 4.0], [0.0, 4.0]], [[3.0, 4.0], [0.0, 5.0]])
    0.2
    """
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    norms = np.linalg.norm(expected, axis=-1)
    scales = np.maximum(norms, np.sqrt(np.mean(norms**2)))
    return float(np.max(np.linalg.norm(found - expected, axis=-1) / scales))


def with_gradients(function: Callable[..., Array], *names: str) -> Callable[..., Results]:
    """Return a function of (cotangent, *arguments) that gives the value and the gradients of the first arguments."""

    def both(cotangent: Array, *arguments: Any) -> Results:
        fixed = arguments[len(names) :]
        value, backward = jax.vjp(lambda *varied: function(*varied, *fixed), *arguments[: len(names)])
        gradients = backward(cotangent.astype(value.dtype))
        return {"value": value} | {f"d_{name}": gradient for name, gradient in zip(names, gradients, strict=True)}

    return both


def normal(random: np.random.Generator, shape: tuple[int, ...], dtype: str, scale: float = 1.0) -> np.ndarray:
    """Draw normal values on the host, rounded to `dtype`."""
    return (scale * random.standard_normal(shape, np.float32)).astype(jnp.dtype(dtype))


def _widened(x: Array) -> Array:
    return x.astype(jnp.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x
