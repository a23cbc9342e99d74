"""A method's critic: a value head, on the policy's hidden states or on a network of its own.

Its weights are a dict with the head under "probe" and, if it has its own network, that under "network".
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_llm.methods.records import Critic
from jaxrl_llm.models.heads import rating
from jaxrl_llm.models.network import Network, Params
from jaxrl_llm.models.passes import ModelPasses, Trained
from jaxrl_llm.models.sharding import sharding
from jaxrl_llm.models.token_outputs import ValueHead
from jaxrl_llm.runtime import hosts
from jaxrl_llm.training.optimizer import Optimizer, TrainedState, Trainee


class CriticLearner:
    """Starts and updates a critic. `own` is its network, or None if its head reads the policy's hidden states."""

    def __init__(
        self, settings: Critic, policy: Network, own: Network | None, optimizer: Optimizer, temperature: float
    ) -> None:
        self.warmup = settings.warmup
        self.probe = _value_head(settings)
        self.network = own or policy
        self.model_passes = None
        if own:
            self.model_passes = ModelPasses(
                own, ("values",), temperature if settings.reads == "logp" else 1.0, self.probe
            )
        frozen = {("network", *path): mask for path, mask in own.frozen_masks().items()} if own else {}
        self.trainee = Trainee(optimizer, abstract_critic(settings, policy, own), policy.mesh, frozen)

    def abstract(self) -> TrainedState:
        """Return the shapes and shardings of the critic's weights and optimizer state."""
        return self.trainee.abstract_state()

    def start(self, network: Params | None, seed: int) -> TrainedState:
        """Return the critic's first state. `network` has the weights that its own network starts from."""
        width = self.network.architecture.width
        replicated = sharding(self.network.mesh)
        new_probe = jax.jit(lambda seed: self.probe.init(width, jax.random.key(seed)), out_shardings=replicated)
        params = {"probe": new_probe(np.uint32(seed))}
        if self.model_passes and network:
            if self.network.classifies and self.probe.layers == 1:  # A reward model's head gives the first values.
                bias = rating(network, jnp.zeros((1, 1, width)))[0, 0]
                weights = rating(network | {"score_bias": jnp.zeros(())}, jnp.eye(width)[None])[0]
                params["probe"] |= hosts.place({"out": weights, "out_bias": bias}, replicated)
            params["network"] = self.model_passes.needed(network)
        return {"params": params, "optimizer": self.trainee.init(params)}

    def own_gradients(self, grads: Trained) -> Params:
        """Return the critic's part of the gradient of the network that gives the values."""
        return {"probe": grads.probe, "network": grads.params} if self.model_passes else {"probe": grads.probe}

    def apply(self, state: TrainedState, grads: Params, norm: Array, loss: Array) -> None:
        """Apply a gradient to the critic's `state`, in place."""
        applied = self.trainee.apply(state["params"], state["optimizer"], grads, norm, loss)
        state["params"], state["optimizer"] = jax.block_until_ready(applied)


def abstract_critic(settings: Critic, policy: Network, own: Network | None) -> Params:
    """Return the shapes and shardings of a critic's weights."""
    head = _value_head(settings)
    shapes = jax.eval_shape(lambda: head.init((own or policy).architecture.width, jax.random.key(0)))
    replicated = sharding(policy.mesh)
    params = {"probe": jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=replicated), shapes)}
    if own:
        params["network"] = ModelPasses(own, ("values",), probe=head).needed(own.abstract_params())
    return params


def _value_head(settings: Critic) -> ValueHead:
    return ValueHead(settings.reads, settings.layers, settings.network == "detached")
