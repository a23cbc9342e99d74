"""One layer of a model: a mixer and then a feed-forward part, each added to the residual stream.

The learner and the sampler run the same code, and differ only in the `Context.mix` that they pass.

Axes: R rows.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jaxrl_llm.models.layers.feed_forward import Dense, Experts
from jaxrl_llm.models.layers.gated_delta import GatedDelta
from jaxrl_llm.models.layers.layer_table import LayerTable, Projections, Weights
from jaxrl_llm.models.layers.layer_weights import Context, KeysAndValues, LayerWeights
from jaxrl_llm.models.layers.self_attention import Attention
from jaxrl_llm.models.routing import Routing
from jaxrl_llm.models.sharding import constrain
from jaxrl_llm.models.weight_table import Weight

Mixer = Attention | GatedDelta
FeedForward = Dense | Experts


class LayerOutput(NamedTuple):
    """What a layer returns."""

    hidden: Array  # [R, ..., width]
    routing: Routing | None  # This is None if the layer has no experts.
    shared: KeysAndValues | None  # This is None unless later layers read this layer's keys and values.


@dataclasses.dataclass(frozen=True)
class Layer:
    """The two parts of a layer, without their weights."""

    mixer: Mixer
    feed_forward: FeedForward

    @property
    def kind(self) -> "Layer":
        """Return what this layer has in common with the layers that are stacked and scanned with it."""
        return Layer(self.mixer.kind, self.feed_forward)

    @property
    def has_cache(self) -> bool:
        """Return whether the sampler keeps anything for this layer, which it need not if the layer reads another's."""
        return not isinstance(self.mixer, Attention) or self.mixer.source is None

    def weights(self, table: LayerTable) -> Weights:
        """Return the table of the layer's weights."""
        width = table.width
        weights: Weights = {}
        for name, module in table.names.norms.items():
            weights |= table.norm(name, module, width)
        weights |= self.mixer.weights(table) | self.feed_forward.weights(table)

        input_size = table.architecture.layer_input_size
        if input_size:
            projections: Projections = {
                "input_gate": ((input_size, width), "_ embed"),
                "input_out": ((width, input_size), "embed _"),
            }
            weights |= table.projections(projections)
            weights |= table.norm("input_post_norm", "post_per_layer_input_norm", width)
        if table.architecture.scaled_layers:
            weights["output_scale"] = Weight("layer_scalar", (1,), "_")
        return weights

    def __call__(self, weights: LayerWeights, hidden: Array, context: Context) -> LayerOutput:
        """Run the layer on `hidden` [R, ..., width]."""
        update, shared = self.mixer(weights, weights.norm("attention_norm", hidden), context)
        hidden = _add_residual(weights, "attention", hidden, update)

        update, routing = self.feed_forward(weights, hidden, context.replay)
        hidden = _add_residual(weights, "mlp", hidden, update)

        if context.layer_input is not None:
            gated = weights.activation(weights.saved_linear("input_gate", hidden)) * context.layer_input
            hidden = _add_residual(weights, "input", hidden, weights.linear("input_out", gated))
        if "output_scale" in weights.arrays:
            hidden = (hidden * weights.arrays["output_scale"]).astype(hidden.dtype)
        return LayerOutput(hidden, routing, shared)


def _add_residual(weights: LayerWeights, name: str, residual: Array, update: Array) -> Array:
    update = weights.norm(f"{name}_post_norm", checkpoint_name(update, "product"))
    if weights.architecture.residual_scale != 1:
        update = (update * jnp.float32(weights.architecture.residual_scale)).astype(update.dtype)
    return constrain(residual + update, weights.network.mesh, "rows length")
