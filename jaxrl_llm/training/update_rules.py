"""How a gradient moves the policy: by the run's optimizer, or by a `step` function that the method brings."""

import dataclasses
import functools
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxrl_llm.methods.method import Method
from jaxrl_llm.models.network import Params, joined
from jaxrl_llm.models.packing import Microbatch, Placement
from jaxrl_llm.models.passes import MinibatchPass, ModelPasses, Trained, total
from jaxrl_llm.models.token_outputs import ComparedModel, Outputs
from jaxrl_llm.parts import Part
from jaxrl_llm.runs.state import State
from jaxrl_llm.runtime import hosts
from jaxrl_llm.runtime.compilation import Program, abstract
from jaxrl_llm.training.gradient import Gradient
from jaxrl_llm.training.minibatches import Arrays
from jaxrl_llm.training.optimizer import Optimizer, Trainee


class UpdateInputs(NamedTuple):
    """A minibatch's gradient, with what it was computed from."""

    net: MinibatchPass  # The policy, at work on the minibatch.
    grads: Params
    norm: Array
    loss: Array
    view: Outputs  # [P, G, T] every network's outputs.
    arrays: Arrays  # The loss's other arguments.


class UpdateRule(Protocol):
    """A way to move the policy, given a gradient.

    Attributes:
        extra_gradients: How many arrays of the policy's size it holds beside the gradient.
        activation_copies: How many times the memory of a plain backward pass its passes need for each token.
    """

    extra_gradients: int
    activation_copies: int

    def optimizer(self, configured: Optimizer) -> Optimizer:
        """Return the optimizer whose state the run keeps, given the one that the config names."""

    def apply(self, state: State, policy: Trainee, gradient: Gradient, inputs: UpdateInputs) -> dict[str, float]:
        """Move the weights in `state`, and return any metrics of its own."""

    def programs(self, state: State, policy: Trainee, gradient: Gradient, net: MinibatchPass) -> list[Program]:
        """Return the programs that `apply` runs, given a `net` with one abstract microbatch of each length."""


def update_rule(method: Method) -> UpdateRule:
    """Return the rule by which a method moves the policy."""
    return OwnStep(method.step) if method.step else OptimizerStep()


class OptimizerStep:
    """The usual rule: the optimizer applies the gradient."""

    extra_gradients = 0
    activation_copies = 1

    def optimizer(self, configured: Optimizer) -> Optimizer:
        return configured

    def apply(self, state: State, policy: Trainee, gradient: Gradient, inputs: UpdateInputs) -> dict[str, float]:
        applied = policy.apply(state.params, state.optimizer, inputs.grads, inputs.norm, inputs.loss)
        state.params, state.optimizer = jax.block_until_ready(applied)
        return {}

    def programs(self, state: State, policy: Trainee, gradient: Gradient, net: MinibatchPass) -> list[Program]:
        scalar = abstract(np.float32(0), gradient.whole)
        return [Program("optimizer", policy.apply, (state.params, state.optimizer, state.params, scalar, scalar))]


class OwnStep:
    """The method's `step` function chooses the new weights, and may measure the loss and the KL around the old ones."""

    extra_gradients = 6  # Conjugate gradient holds this many vectors.
    activation_copies = 2  # A product with the curvature gives each activation a tangent.

    def __init__(self, step: Part) -> None:
        self.step = step

    def optimizer(self, configured: Optimizer) -> Optimizer:
        return Optimizer(optax.identity())

    def apply(self, state: State, policy: Trainee, gradient: Gradient, inputs: UpdateInputs) -> dict[str, float]:
        state.params, metrics = self.step(LocalProblem(gradient, inputs))
        return jax.device_get(metrics)

    def programs(self, state: State, policy: Trainee, gradient: Gradient, net: MinibatchPass) -> list[Program]:
        listed = []
        for microbatch in net.packed:
            labels = microbatch.rows.labels
            shares = jax.ShapeDtypeStruct(labels.shape, np.float32, sharding=labels.sharding)
            arguments = (state.params, net.base, net.with_image_inputs(microbatch), shares, state.params)
            listed.append(Program("curvature", curvature_program(net.model_passes), arguments))
        return listed


class LocalProblem:
    """The `problem` that a method's `step` is given: one minibatch's loss and exact KL, around the current weights.

    Attributes:
        params: The current weights.
        grads: The loss's gradient at those weights.
        loss: The loss at those weights.
        shares: [P, G, T] each trained token's weight in the mean KL.
    """

    def __init__(self, gradient: Gradient, inputs: UpdateInputs) -> None:
        self.gradient = gradient
        self.net = inputs.net
        self.view = inputs.view
        self.arrays = hosts.place(gradient.without_unread(inputs.arrays), gradient.whole)
        self.params = inputs.net.trained.params
        self.grads = inputs.grads
        self.loss = self._loss(inputs.view)
        mask = inputs.arrays["mask"] & inputs.arrays["keep"][..., None]
        self.shares = (mask / max(mask.sum(), 1)).astype(np.float32)

    def curvature(self, direction: Params) -> Params:
        """Return the product of the KL's Hessian with `direction`."""
        program = curvature_program(self.net.model_passes)

        def product(microbatch: Microbatch, placement: Placement) -> Params:
            labels = microbatch.rows.labels
            shares = hosts.place(placement.collect(self.shares, labels.shape), labels.sharding)
            return program(self.params, self.net.base, self.net.with_image_inputs(microbatch), shares, direction)

        products = map(product, self.net.packed, self.net.packed.placements)
        return total(products) or jax.tree.map(lambda leaf: 0 * leaf, direction)

    def measure(self, params: Params) -> tuple[float, float]:
        """Return the loss at other weights, and their KL from the current weights."""
        net = self.net
        current = ComparedModel(net.model_passes.decoder, 0.0, net.model_passes.temperature)
        model_passes = dataclasses.replace(net.model_passes, names=(*net.model_passes.names, "exact_kl"), other=current)
        trained = net.trained._replace(params=params)
        moved = net._replace(model_passes=model_passes, trained=trained, other=joined(self.params, net.base))
        view = moved.forward(self.view | {"exact_kl": self.shares})
        kl = float((self.shares * np.asarray(view.pop("exact_kl"))).sum())
        return self._loss(view), kl

    def _loss(self, view: Outputs) -> float:
        return float(self.gradient.measure(hosts.place(view, self.gradient.whole), self.arrays)["loss"])


@functools.lru_cache(maxsize=8)
def curvature_program(policy: ModelPasses) -> jax.stages.Wrapped:
    """Return the program that multiplies a direction by the Hessian of one microbatch's exact KL.

    It takes a forward-mode derivative of the gradient. The hand-written backward passes allow that only in plain XLA,
    so it uses blockwise attention on any hardware.
    """
    decoder = dataclasses.replace(policy.decoder, attention="blockwise")
    model_passes = ModelPasses(
        decoder, ("exact_kl",), policy.temperature, other=ComparedModel(decoder, 0.0, policy.temperature)
    )

    def product(
        params: Params, base: Params | None, microbatch: Microbatch, shares: Array, direction: Params
    ) -> Params:
        def kl(moved: Params) -> Array:
            inputs = microbatch._replace(other_images=microbatch.images)
            outputs = model_passes.outputs(Trained(moved), base, joined(params, base), inputs)
            return jnp.where(shares > 0, shares * outputs["exact_kl"], 0).sum()

        return jax.jvp(jax.grad(kl), (params,), (direction,))[1]

    return jax.jit(product, out_shardings=model_passes.shardings()[0].params)
