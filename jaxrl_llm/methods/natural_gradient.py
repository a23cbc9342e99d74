"""TRPO's update: a natural-gradient step with a line search, which moves the policy in place of the optimizer.

A function in `Method.step` receives a `Problem` for each minibatch, and returns the new weights and its metrics.
"""

import math
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from jaxrl_llm.kernels.protocol import check_settings
from jaxrl_llm.parts import traits

Tree = Any  # A pytree of arrays with the structure of the trained weights.


class Problem(Protocol):
    """The loss and the KL on one minibatch, as functions of the weights.

    The KL is the mean over tokens of the exact KL(current policy || new policy).

    Attributes:
        params: The current weights.
        grads: The loss's gradient at the current weights.
        loss: The loss at the current weights.
    """

    params: Tree
    grads: Tree
    loss: float

    def curvature(self, direction: Tree) -> Tree:
        """Return the KL's Hessian at the current weights, times `direction`."""

    def measure(self, params: Tree) -> tuple[float, float]:
        """Return the loss and the KL at the weights `params`."""


@traits(standard_ranges=True)
def trust_region(
    problem: Problem,
    *,
    max_kl: float = 0.01,
    damping: float = 0.1,
    iterations: int = 10,
    tries: int = 10,
    backoff: float = 0.8,
) -> tuple[Tree, dict[str, float]]:
    """Take the longest natural-gradient step that `max_kl` allows, and return the new weights and metrics.

    At most `iterations` of conjugate gradient solve (Hessian + damping) x = gradient. The step along x is then
    multiplied by `backoff` until the KL is at most `max_kl` and the loss has not risen. If `tries` lengths all fail,
    the weights are unchanged.

    Reference: Schulman et al. 2015, arXiv:1502.05477.
    """
    settings = {"max_kl": max_kl, "damping": damping, "iterations": iterations, "tries": tries, "backoff": backoff}
    check_settings("trust_region", settings)

    def damped_hessian(vector: Tree) -> Tree:
        return _add_scaled(problem.curvature(vector), damping, vector)

    direction, curvature = conjugate_gradient(damped_hessian, problem.grads, iterations)
    if curvature > 0:
        full_length = math.sqrt(2 * max_kl / (curvature + 1e-8))
        for attempt in range(tries):
            share = backoff**attempt
            params = _add_scaled(problem.params, -share * full_length, direction)
            loss, kl = problem.measure(params)
            if kl <= max_kl and loss <= problem.loss:
                return params, {"step/kl": kl, "step/share": share}
    return problem.params, {"step/kl": 0.0, "step/share": 0.0}


def conjugate_gradient(product: Callable[[Tree], Tree], target: Tree, iterations: int) -> tuple[Tree, float]:
    """Solve product(x) = target approximately, and return x and the dot product of x with product(x).

    It stops early once the system is solved, or at a direction whose curvature is not positive. The loop runs in Python
    because `product` is a whole pass over a minibatch's microbatches, which `jax.scipy.sparse.linalg.cg` cannot trace.
    """
    solution = _add_scaled(target, -1.0, target)  # Zeros, laid out on the devices as `target` is.
    residual = target
    direction = target
    initial_squared_norm = float(_dot(target, target))
    squared_norm = initial_squared_norm
    for _ in range(iterations):
        if squared_norm <= 1e-12 * initial_squared_norm:
            break
        image = product(direction)
        curvature = float(_dot(direction, image))
        if not curvature > 0:  # This also stops on NaN.
            break
        step_size = squared_norm / curvature
        solution = _add_scaled(solution, step_size, direction)
        residual = _add_scaled(residual, -step_size, image)
        previous_squared_norm = squared_norm
        squared_norm = float(_dot(residual, residual))
        direction = _add_scaled(residual, squared_norm / previous_squared_norm, direction)
    return solution, float(_dot(solution, target)) - float(_dot(solution, residual))


@jax.jit
def _add_scaled(x: Tree, scale: float, y: Tree) -> Tree:
    """Return x + scale * y."""
    return jax.tree.map(lambda a, b: a + scale * b, x, y)


@jax.jit
def _dot(x: Tree, y: Tree) -> jax.Array:
    return jnp.stack(jax.tree.leaves(jax.tree.map(lambda a, b: (a * b).sum(), x, y))).sum()
