"""Watching a step's updates, to find how much of the gradient each token accounts for.

A token's coefficient is minus the loss's derivative with respect to its log-prob. Its contribution is the projection of
its own term of the weight gradient onto the whole gradient, so the contributions of an update sum to that update's
gradient norm. Axes: P prompts, G responses per prompt, T tokens.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import numpy as np
import optax

from jaxrl_llm.models.network import Params
from jaxrl_llm.models.passes import MinibatchPass, Trained
from jaxrl_llm.models.token_outputs import Outputs
from jaxrl_llm.runtime import hosts
from jaxrl_llm.training.gradient import Gradient
from jaxrl_llm.training.learner import Learner
from jaxrl_llm.training.minibatches import Arrays, Updates

# The distance that the weights move for a central difference. In float32, rounding and curvature both stay small.
_DISTANCE = 1e-3

GradientResult = tuple[list[Trained], Outputs, Arrays]
TakeGradient = Callable[[Gradient, list[MinibatchPass], Outputs, Arrays, bool], GradientResult]

_norm = jax.jit(optax.tree.norm)
_moved = jax.jit(optax.tree.add_scale)


class _Intercepted:
    """A `Gradient` whose calls go to another function."""

    def __init__(self, gradient: Gradient, take: TakeGradient) -> None:
        self._gradient = gradient
        self._take = take

    def __call__(self, nets: list[MinibatchPass], view: Outputs, arrays: Arrays, coupled: bool) -> GradientResult:
        return self._take(self._gradient, nets, view, arrays, coupled)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._gradient, name)


def intercept_gradients(learner: Learner, take: TakeGradient) -> None:
    """Have each of the learner's updates get its gradient from `take`, which is given the learner's own `Gradient`."""
    learner.gradient = cast(Gradient, _Intercepted(learner.gradient, take))


def loss_slopes(gradient: Gradient, view: Outputs, arrays: Arrays) -> dict[str, np.ndarray]:
    """Return the loss's derivative [P, G, T] with respect to each of the networks' outputs in `view`."""
    placed = hosts.place((view, gradient.without_unread(arrays)), gradient.whole)
    return dict(jax.device_get(_slopes_program(gradient)(*placed)))


@functools.lru_cache(maxsize=1)
def _slopes_program(gradient: Gradient) -> Callable[[Outputs, Arrays], Outputs]:
    return jax.jit(jax.grad(lambda view, arrays: gradient.measure(view, arrays)["loss"]), out_shardings=gradient.whole)


def over_batch(updates: Updates, by_update: Sequence[np.ndarray]) -> np.ndarray:
    """Return [P, G, T] the mean over a step's updates, given each update's array for its own minibatch."""
    count = updates.minibatches
    passes = [np.concatenate(by_update[start : start + count]) for start in range(0, len(by_update), count)]
    return np.sum(passes, 0) / updates.count


@dataclasses.dataclass(frozen=True)
class Attribution:
    """What each token did to a step's gradient. Each array is [P, G, T].

    Attributes:
        logp: The log-probs before the first update that saw them. They are 0 for a model that gives none.
        coefficients: For each output that the loss depends on, such as "logp", minus the derivative of the step's
            logged loss. That loss is the mean over the step's updates.
        shares: Each token's contribution, as a share of the mean gradient norm of the method's loss. They sum to 1,
            or are all 0 if the policy had no gradient.
    """

    logp: np.ndarray
    coefficients: dict[str, np.ndarray]
    shares: np.ndarray


class Attributor:
    """Watches the updates of the learner's next step, which is number `step`, and changes none of them."""

    def __init__(self, learner: Learner, step: int) -> None:
        self.learner = learner
        self.step = step
        self.logp: list[np.ndarray] = []
        self.slopes: list[dict[str, np.ndarray]] = []
        self.contributions: list[np.ndarray] = []
        self.norms: list[float] = []
        intercept_gradients(learner, self._take)

    def result(self, groups: int) -> Attribution | None:
        """Return the attribution for a batch of so many groups, or None if the step made no update."""
        if not self.slopes:
            return None
        updates = self.learner.updates
        slopes = {name: over_batch(updates, [slopes[name] for slopes in self.slopes]) for name in self.slopes[0]}
        shares = over_batch(updates, self.contributions) / (np.mean(self.norms) or 1)
        return Attribution(
            logp=np.concatenate(self.logp[: updates.minibatches])[:groups],
            coefficients={name: 0.0 - slope[:groups] for name, slope in slopes.items() if slope.any()},
            shares=shares[:groups],
        )

    def _take(
        self, gradient: Gradient, nets: list[MinibatchPass], view: Outputs, arrays: Arrays, coupled: bool
    ) -> GradientResult:
        grads, view, metrics = gradient(nets, view, arrays, coupled)
        slopes = loss_slopes(gradient, view, arrays)
        critic = self.learner.critic
        is_warm_up = critic is not None and self.step <= critic.warmup
        norm = 0.0 if is_warm_up else float(_norm(grads[0].params))
        self.logp.append(np.asarray(view["logp"]))
        self.slopes.append(slopes)
        self.norms.append(norm)
        self.contributions.append(_contributions(nets[0], grads[0].params, norm, slopes))
        return grads, view, metrics


def _contributions(net: MinibatchPass, grads: Params, norm: float, slopes: dict[str, np.ndarray]) -> np.ndarray:
    """Return [P, G, T] each token's slope, times the rate at which its output changes along the gradient.

    The rates are a central difference, which takes two forward passes for all the tokens together. The attention and
    head kernels have no forward-mode derivative.
    """
    contributions = np.zeros(net.packed.shape)
    if not 0 < norm < np.inf:
        return contributions
    passes = net.model_passes
    if passes.decoder.dtype != "float32":
        exact = dataclasses.replace(passes.decoder, dtype="float32", attention="blockwise")
        passes = dataclasses.replace(passes, decoder=exact)

    def outputs(distance: float) -> Outputs:
        trained = net.trained._replace(params=cast(Params, _moved(net.trained.params, distance / norm, grads)))
        with jax.default_matmul_precision("highest"):
            return net._replace(model_passes=passes, trained=trained).forward(
                dict.fromkeys(passes.names, contributions)
            )

    ahead = outputs(_DISTANCE)
    behind = outputs(-_DISTANCE)
    for name in passes.names:
        if not (name == "values" and passes.probe and passes.probe.detached):
            contributions = contributions + slopes[name] * (ahead[name] - behind[name]) / (2 * _DISTANCE)
    return contributions
