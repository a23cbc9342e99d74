"""Two ways to change the logits while decoding: mixing two models' logits, and lowering the entropy.

Axes: D replicas, W slots of a replica, T new tokens, V vocabulary.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import Mesh

from jaxrl_llm.models.architecture import Dimensions
from jaxrl_llm.models.layers.layer_weights import Mix
from jaxrl_llm.models.network import ForwardResult, Network, Params
from jaxrl_llm.models.token_outputs import entropy
from jaxrl_llm.models.vision.image_inputs import ImageInputs

WeightPair = tuple[Params, Params]
DecodingWeights = Any  # This pytree is a network's `decoding_weights`, or a `WeightPair` of them for a `Blend`.
DecodingImages = Any  # This is None, a network's `ImageInputs`, or a pair of them for a `Blend`.
# This is a logits processor, (logits [D, W, V], hidden [D, W, width]) -> logits, given as a jax.tree_util.Partial.
Hook = Callable[[Array, Array], Array]

# EM-INF's authors use this optimizer. Their code also adds a small KL penalty towards the original logits.
_ADAM = optax.adam(0.1)


@dataclasses.dataclass(frozen=True)
class Blend:
    """Two networks that decode in lockstep, from a mixture of their logits.

    The sampler sees one network, which has the first network's layers and then the second's, and whose hidden state is
    the concatenation of their hidden states.
    """

    first: Network
    second: Network
    mix: float  # This is the weight of the second network's logits.

    @property
    def mesh(self) -> Mesh:
        """The mesh that both networks decode on."""
        return self.first.mesh

    @property
    def architecture(self) -> Dimensions:
        """The first network's dimensions, without its layers, so that no experts are recorded."""
        return dataclasses.replace(self.first.architecture, layers=())

    def step(
        self, weights: WeightPair, tokens: Array, positions: Array, mixes: Sequence[Mix], images: DecodingImages = None
    ) -> ForwardResult:
        """Run `tokens` at `positions`, both [D, T], through both networks."""
        count = len(mixes) // 2
        first_images, second_images = images or (None, None)
        first = self.first.step(weights[0], tokens, positions, mixes[:count], first_images)
        second = self.second.step(weights[1], tokens, positions, mixes[count:], second_images)
        return ForwardResult(jnp.concatenate([first.hidden, second.hidden], -1))

    def decoding_logits(self, weights: WeightPair, hidden: Array) -> Array:
        """Return the mixed logits [..., V] for the concatenated hidden states [..., both widths]."""
        width = self.first.architecture.width
        first = self.first.decoding_logits(weights[0], hidden[..., :width].astype(self.first.dtype))
        second = self.second.decoding_logits(weights[1], hidden[..., width:].astype(self.second.dtype))
        return (1 - self.mix) * first + self.mix * second


DecodingNetwork = Network | Blend


def decoding_images(
    decoder: DecodingNetwork, inputs_of: Callable[[Network], ImageInputs], has_images: bool
) -> DecodingImages:
    """Return the image inputs of a prefill call, which are None unless it has images or the network expects them."""
    if isinstance(decoder, Blend):
        networks = (decoder.first, decoder.second)
        return tuple(decoding_images(network, inputs_of, has_images) for network in networks)
    return inputs_of(decoder) if has_images or decoder.expects_images else None


def sharpened(before: Hook | None, steps: Array, floor: Array, logits: Array, hidden: Array) -> Array:
    """Lower the entropy of `logits` [D, W, V] by Adam steps, as in EM-INF (Agarwal et al. 2025, arXiv:2505.15134).

    No weight is trained. The hook `before` runs first, if there is one. A slot's logits stop changing once their
    entropy is below `floor`.
    """

    def step(_: Array, carry: tuple[Array, optax.OptState]) -> tuple[Array, optax.OptState]:
        logits, state = carry
        log_probs = jnp.maximum(jax.nn.log_softmax(logits), -1e30)
        entropies = entropy(log_probs)[..., None]
        gradient = -jnp.exp(log_probs) * (log_probs + entropies)
        change: Any  # Optax types an update as any pytree.
        change, state = _ADAM.update(gradient, state)
        return jnp.where(entropies < floor, logits, logits + change), state

    logits = before(logits, hidden) if before else logits
    return jax.lax.fori_loop(0, steps, step, (logits, _ADAM.init(logits)))[0]
