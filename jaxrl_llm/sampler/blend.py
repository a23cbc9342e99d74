"""Two models decoded in step, from a mixture of their logits."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from jaxrl_llm.models.architecture import Dimensions
from jaxrl_llm.models.network import Attend, Network, Params, Pass

Both = tuple[Params, Params]


@dataclasses.dataclass(frozen=True)
class Blend:
    """One network with the first's layers and then the second's, and their hidden states side by side."""

    first: Network
    second: Network
    mix: float  # the second's share

    @property
    def mesh(self) -> Mesh:
        return self.first.mesh

    @property
    def architecture(self) -> Dimensions:
        a = self.first.architecture
        return dataclasses.replace(a, windows=a.windows + self.second.architecture.windows, experts=0)

    def step(self, weights: Both, tokens: Array, positions: Array, attends: Sequence[Attend]) -> Pass:
        count = self.first.architecture.layers
        ours = self.first.step(weights[0], tokens, positions, attends[:count])
        theirs = self.second.step(weights[1], tokens, positions, attends[count:])
        return Pass(jnp.concatenate([ours.hidden, theirs.hidden], -1), [*ours.cache, *theirs.cache])

    def decoding_logits(self, weights: Both, hidden: Array) -> Array:
        width = self.first.architecture.width
        ours = self.first.decoding_logits(weights[0], hidden[..., :width].astype(self.first.dtype))
        theirs = self.second.decoding_logits(weights[1], hidden[..., width:].astype(self.second.dtype))
        return (1 - self.mix) * ours + self.mix * theirs
