"""Losses that are added to a method's loss, and that have gradients of their own since they do not read the batch."""

from typing import Protocol

import jax
import numpy as np
from jax import Array

from jaxrl_llm.data.examples import Order
from jaxrl_llm.methods.records import Pretraining
from jaxrl_llm.models.lora import adapter_l1_norm
from jaxrl_llm.models.network import Network, Params
from jaxrl_llm.models.packing import pack
from jaxrl_llm.models.passes import MinibatchPass, ModelPasses, Trained
from jaxrl_llm.training.minibatches import Arrays


class ExtraLoss(Protocol):
    """A loss of the policy's weights. It is logged as `loss/NAME`."""

    name: str

    def __call__(
        self, params: Params, base: Params | None, update: int, responses: int
    ) -> tuple[Array | float, Params]:
        """Return the loss and its gradient, for the run's update of this number on so many responses."""


class PretrainingMix:
    """The negative log-likelihood of plain text, as InstructGPT mixes into its updates.

    `pieces` [N, length + 1] are read in a shuffled order, from a place that the update's number decides. `limit` is the
    most tokens of a microbatch.
    """

    name = "pretraining"

    def __init__(self, settings: Pretraining, pieces: np.ndarray, policy: Network, limit: int, seed: int) -> None:
        self.settings = settings
        self.model_passes = ModelPasses(policy, ("logp",))
        self.limit = limit
        self.order = Order(pieces, True, seed)

    def __call__(self, params: Params, base: Params | None, update: int, responses: int) -> tuple[float, Params]:
        count = self.settings.ratio * responses
        pieces = np.stack([self.order[place] for place in range(update * count, (update + 1) * count)])
        prompts = list(pieces[:, :1])
        tokens = pieces[:, None, 1:]
        microbatches = pack(prompts, tokens, np.ones(tokens.shape, bool), self.model_passes.decoder.mesh, self.limit)
        slopes: Arrays = {"logp": np.full(tokens.shape, -self.settings.weight / tokens.size, np.float32)}
        grads, view = MinibatchPass(self.model_passes, Trained(params), base, microbatches).pull(slopes, slopes)
        return float((slopes["logp"] * np.asarray(view["logp"])).sum()), grads.params


class Sparsity:
    """An L1 penalty on what a LoRA adapter adds to the weights."""

    name = "sparsity"

    def __init__(self, weight: float, policy: Network) -> None:
        self._program = jax.jit(jax.value_and_grad(lambda params: weight * adapter_l1_norm(params, policy.lora)))

    def __call__(self, params: Params, base: Params | None, update: int, responses: int) -> tuple[Array, Params]:
        return self._program(params)
