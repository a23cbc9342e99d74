"""Two models decoded in step, from a mixture of their logits.

EM-INF (Agarwal et al. 2025, arXiv:2505.15134): lowering each token's entropy as it is drawn, with no training.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import Mesh

from jaxrl_llm.models.architecture import Dimensions
from jaxrl_llm.models.network import Attend, Network, Params, Pass
from jaxrl_llm.models.token_outputs import entropy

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


_ADAM = optax.adam(0.1)  # as in the authors' code, which also adds a small KL to the logits as they were


def sharpened(before: Any, steps: Array, floor: Array, logits: Array, hidden: Array) -> Array:
    """A hook, after the one `before` it if any. Each slot's logits stop moving once their entropy is under `floor`."""

    def step(_: Array, carry: tuple[Array, Any]) -> tuple[Array, Any]:
        logits, state = carry
        log_probs = jnp.maximum(jax.nn.log_softmax(logits), -1e30)
        spread = entropy(log_probs)[..., None]
        change: Any
        change, state = _ADAM.update(-jnp.exp(log_probs) * (log_probs + spread), state)
        return jnp.where(spread < floor, logits, logits + change), state

    logits = before(logits, hidden) if before else logits
    return jax.lax.fori_loop(0, steps, step, (logits, _ADAM.init(logits)))[0]
