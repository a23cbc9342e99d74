"""What a layer's parts compute with: the layer's gathered weights, and the context of one pass through it.

Axes: R rows, A experts chosen per token.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jaxrl_llm.models.array_ops import MatmulLayout
from jaxrl_llm.models.rope import Rotation
from jaxrl_llm.models.tuning import tuning

if TYPE_CHECKING:
    from jaxrl_llm.models.architecture import Architecture
    from jaxrl_llm.models.network import Network

# These projections can also run as one fused matmul.
JOINED = {"qkv": ("q", "k", "v"), "gate_up": ("gate", "up"), "shared_gate_up": ("shared_gate", "shared_up")}
_ACTIVATIONS = {"silu": jax.nn.silu, "gelu": jax.nn.gelu}

# The one step of a layer in which tokens meet. The learner passes a function over its packed rows, and the sampler a
# function over its cache. Attention calls it as `mix(q, k, v, sinks)`, and a recurrent layer as `mix(DeltaInputs)`.
# The sampler's function also takes `ImageInputs.ahead`, as the keyword `ahead`.
Mix = Callable[..., Array]
KeysAndValues = tuple[Array, Array]  # Each is [R, ..., key heads, head size].


class Context(NamedTuple):
    """The inputs of a layer besides its weights and the hidden states."""

    mix: Mix
    rotation: Rotation | None = None
    shared: KeysAndValues | None = None  # An earlier layer's keys and values, for a layer that has none of its own.
    replay: Array | None = None  # [R, ..., A] a fixed choice of experts
    layer_input: Array | None = None  # [R, ..., size] the tokens' embeddings for this layer


@dataclasses.dataclass(frozen=True)
class LayerWeights:
    """One layer's gathered weights by role, with the norms and projections that use them.

    An optional operation, such as a bias, a norm or an adapter, runs if its weight is present.
    """

    network: "Network"
    architecture: "Architecture"
    arrays: Mapping[str, Array]
    layout: MatmulLayout
    dropout_keys: Array | None = None  # [R, L] each token's key for this layer, in a pass with LoRA's dropout

    @property
    def activation(self) -> Callable[[Array], Array]:
        """Return the model's activation function."""
        return _ACTIVATIONS[self.architecture.activation]

    def norm(self, name: str, hidden: Array, eps: float | None = None, kind: str | None = None) -> Array:
        """Apply the norm `name`, if it exists, to each slice of the last axis that is as long as its scale."""
        if name not in self.arrays:
            return hidden
        kind = kind or self.architecture.norm
        scale = self.arrays[name]
        leading = () if tuning(self.network.mesh).flat else hidden.shape[:-1]
        normed = hidden.astype(jnp.float32).reshape(*leading, -1, len(scale))
        if kind == "layer":
            normed -= normed.mean(-1, keepdims=True)
        normed *= jax.lax.rsqrt(jnp.square(normed).mean(-1, keepdims=True) + (eps or self.architecture.norm_eps))
        normed *= (1 + scale) if kind == "shifted" else scale
        if kind == "layer":
            normed += self.arrays[f"{name}_bias"]
        return normed.astype(self.network.dtype).reshape(hidden.shape)

    def unscaled_norm(self, hidden: Array) -> Array:
        """Apply an RMSNorm that has no weights to the last axis."""
        wide = hidden.astype(jnp.float32)
        normed = wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + self.architecture.norm_eps)
        return normed.astype(self.network.dtype)

    def linear(self, name: str, inputs: Array) -> Array:
        """Apply the linear layer `name` to the features of `inputs` [R, ..., features]."""
        (output,) = self.project(name, self.layout.flatten(inputs))
        return self.layout.restore(output)

    def saved_linear(self, name: str, inputs: Array) -> Array:
        """Apply a linear layer whose result the `light` checkpointing policy keeps for the backward pass."""
        return checkpoint_name(self.linear(name, inputs), "product")

    def project(self, name: str, inputs: Array, sizes: Sequence[int] = ()) -> list[Array]:
        """Apply the linear layer `name`, with its bias and LoRA adapter, to inputs that are in `layout`.

        A fused name such as "qkv" gives one output for each of its parts, whether or not the weights are fused. Those
        outputs have `sizes` features.
        """
        arrays = self.arrays
        layout = self.layout
        lora = self.network.lora

        def add_bias_and_adapter(name: str, output: Array) -> Array:
            if f"{name}_bias" in arrays:
                output += layout.broadcastable(arrays[f"{name}_bias"])
            # The adapter is never merged into the weight here, because bfloat16 would round it away.
            if lora and f"{name}_a" in arrays:
                if self.dropout_keys is None:
                    low_rank = layout.matmul(arrays[f"{name}_a"], inputs)
                else:
                    kept = lora.kept_inputs(self.dropout_keys, name, inputs.shape[layout.feature_axis])
                    dropped = jnp.where(layout.flatten(kept), inputs, 0)
                    low_rank = layout.matmul(arrays[f"{name}_a"], dropped) / (1 - lora.dropout)
                output += lora.scale * layout.matmul(arrays[f"{name}_b"], low_rank)
            return output

        parts = JOINED.get(name, (name,))
        if name in JOINED and name in arrays:
            fused = add_bias_and_adapter(name, layout.matmul(arrays[name], inputs))
            outputs = list(jax.lax.split(fused, sizes, layout.feature_axis % fused.ndim))
        else:
            outputs = [layout.matmul(arrays[part], inputs) for part in parts]
        return [
            add_bias_and_adapter(part, output).astype(self.network.dtype)
            for part, output in zip(parts, outputs, strict=True)
        ]
