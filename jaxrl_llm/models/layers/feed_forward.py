"""The feed-forward parts of a layer: a dense MLP, and mixtures of experts.

Axes: R rows, E experts, A experts chosen per token.
"""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jaxrl_llm.models import experts
from jaxrl_llm.models.array_ops import contract
from jaxrl_llm.models.layers.layer_table import LayerTable, Projections, Weights
from jaxrl_llm.models.layers.layer_weights import LayerWeights
from jaxrl_llm.models.routing import Router, Routing
from jaxrl_llm.models.sharding import constrain
from jaxrl_llm.models.weight_table import Weight


@dataclasses.dataclass(frozen=True)
class Dense:
    """An MLP that every token takes. It is gated if the family has a gate projection."""

    size: int  # The number of hidden units.
    prefix: str = ""  # The start of its weights' roles.

    def weights(self, table: LayerTable) -> Weights:
        """Return the table of this part's weights."""
        projections = _gated_mlp(table.width, self.size) | {"gate_up": ((2 * self.size, table.width), "mlp embed")}
        return table.projections({self.prefix + name: projection for name, projection in projections.items()})

    def __call__(self, weights: LayerWeights, hidden: Array, replay: Array | None) -> tuple[Array, None]:
        """Return the output [R, ..., width] for hidden states that are not normalised yet. Nothing is routed."""
        return self.apply(weights, weights.norm("mlp_norm", hidden)), None

    def apply(self, weights: LayerWeights, normed: Array) -> Array:
        """Return the output [R, ..., width] for hidden states that are normalised already."""
        prefix = self.prefix
        flat = weights.layout.flatten(normed)
        if f"{prefix}gate" in weights.arrays or f"{prefix}gate_up" in weights.arrays:
            gate, up = checkpoint_name(weights.project(f"{prefix}gate_up", flat, [self.size] * 2), "product")
            inner = weights.activation(gate) * up
        else:
            (up,) = checkpoint_name(weights.project(f"{prefix}up", flat), "product")
            inner = weights.activation(up)
        (output,) = weights.project(f"{prefix}down", inner)
        return weights.layout.restore(output)

    def saved_numbers(self, axes: Mapping[str, int]) -> int:
        """Return how many numbers per token a device keeps for the backward pass, on a mesh with these `axes`."""
        return 2 * self.size // axes["tensor"]

    def working_numbers(self, axes: Mapping[str, int], width: int) -> int:
        """Return how many numbers per token a device holds while this part's forward and backward passes run."""
        return 3 * self.saved_numbers(axes)


class ClampedSwiglu(NamedTuple):
    """The activation of gpt-oss's experts, which bounds both of its inputs."""

    limit: float
    alpha: float  # The slope of the gate's sigmoid.

    def hidden_units(self, gate: Array, up: Array) -> Array:
        """Return the hidden units, given the results of the gate and up projections."""
        gate = jnp.where(gate > self.limit, self.limit, gate)
        up = jnp.where(jnp.abs(up) > self.limit, jnp.sign(up) * self.limit, up)
        return (up + 1) * gate * jax.nn.sigmoid(self.alpha * gate)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Experts:
    """A mixture of experts, each of which is a gated MLP.

    Attributes:
        count: The number of experts.
        active: How many experts each token is routed to.
        size: The number of hidden units in one expert.
        router: How the experts are chosen and weighted.
        shared_size: The number of hidden units in an MLP that every token takes beside its experts, or 0.
        biased: Whether the router and the experts' projections add biases.
        clamped: The experts' activation, if it is not the model's own.
    """

    count: int
    active: int
    size: int
    router: Router
    shared_size: int = 0
    biased: bool = False
    clamped: ClampedSwiglu | None = None

    @property
    def shared(self) -> Dense:
        """Return the MLP that every token takes, which has no hidden units if there is none."""
        return Dense(self.shared_size, "shared_")

    def weights(self, table: LayerTable) -> Weights:
        """Return the table of this part's weights."""
        names = table.names
        weights = {"router": Weight(f"{names.router}.weight", (self.count, table.width), "_ embed")}
        if self.biased:
            weights["router_bias"] = Weight(f"{names.router}.bias", (self.count,), "_")
        if self.router.sigmoid:
            weights["choice_bias"] = Weight(f"{names.router}.e_score_correction_bias", (self.count,), "_")
        projections = _gated_mlp(table.width, self.size)
        for stored, (name, (shape, axes)) in zip(names.expert_projections, projections.items(), strict=True):
            module = f"{names.experts}.{{}}.{stored}"
            matrix = Weight(f"{module}.weight", (self.count, *shape), f"experts {axes}", fusion=names.fusion)
            weights[f"expert_{name}"] = matrix
            if self.biased:
                bias = Weight(f"{module}.bias", (self.count, shape[0]), "_ _", fusion=names.fusion)
                weights[f"expert_{name}_bias"] = bias
        if self.shared_size:
            weights |= self.shared.weights(table)
            weights |= table.projections({"shared_output_gate": ((1, table.width), "_ embed")})
        return weights

    def __call__(self, weights: LayerWeights, hidden: Array, replay: Array | None) -> tuple[Array, Routing]:
        """Return the output [R, ..., width] and the routing, for hidden states that are not normalised yet.

        `replay` [R, ..., A] fixes the choice of experts.
        """
        normed = constrain(weights.norm("mlp_norm", hidden), weights.network.mesh, "rows length")
        routing = self._route(weights, normed, replay)
        output = self._mix(weights, normed, routing)
        if self.shared_size:
            shared = self.shared.apply(weights, normed)
            if "shared_output_gate" in weights.arrays:
                shared *= jax.nn.sigmoid(weights.linear("shared_output_gate", normed))
            output += shared
        return output, routing

    def saved_numbers(self, axes: Mapping[str, int]) -> int:
        """Return how many numbers per token a device keeps for the backward pass. The experts are recomputed."""
        return self.shared.saved_numbers(axes)

    def working_numbers(self, axes: Mapping[str, int], width: int) -> int:
        """Return how many numbers per token a device holds while this part's forward and backward passes run."""
        routed = self.active * (2 * width + 2 * self.size // axes["tensor"])
        return 3 * (2 * axes["expert"] * width + routed + self.saved_numbers(axes))

    def _route(self, weights: LayerWeights, hidden: Array, replay: Array | None) -> Routing:
        logits = contract("...i,ei->...e", hidden, weights.arrays["router"])
        if self.biased:
            logits += weights.arrays["router_bias"]
        logits = constrain(logits, weights.network.mesh, "rows length")
        return self.router.route(logits, self.active, weights.arrays.get("choice_bias"), replay)

    def _mix(self, weights: LayerWeights, hidden: Array, routing: Routing) -> Array:
        """Return the weighted sum [R, ..., width] of the chosen experts' outputs."""
        network = weights.network

        def activation(gate: Array, up: Array) -> Array:
            return self.clamped.hidden_units(gate, up) if self.clamped else weights.activation(gate) * up

        on_gpu = experts.experts_choice(network)[0] == experts.GPU_KERNEL
        linears = self._linears(weights)
        output = experts.mix(hidden, routing.chosen, routing.gates, linears, activation, network.mesh, on_gpu)
        if self.biased:  # This bias is added here because several devices may each hold a part of the projection.
            bias = contract("...e,eo->...o", routing.gates_by_expert(), weights.arrays["expert_down_bias"])
            output += bias.astype(output.dtype)
        return output

    def _linears(self, weights: LayerWeights) -> experts.ExpertWeights:
        """Return the experts' three projections with their adapters. As in PEFT, the gate and up share their A."""
        arrays = weights.arrays
        lora = weights.network.lora
        gate = experts.Linear(arrays["expert_gate"], arrays.get("expert_gate_bias"))
        up = experts.Linear(arrays["expert_up"], arrays.get("expert_up_bias"))
        down = experts.Linear(arrays["expert_down"])
        if lora and "expert_gate_up_a" in arrays:
            gate_b, up_b = jnp.split(lora.scale * arrays["expert_gate_up_b"], 2, -1)
            gate = gate._replace(lora_a=arrays["expert_gate_up_a"], lora_b=gate_b)
            up = up._replace(lora_a=arrays["expert_gate_up_a"], lora_b=up_b)
        if lora and "expert_down_a" in arrays:
            down = down._replace(lora_a=arrays["expert_down_a"], lora_b=lora.scale * arrays["expert_down_b"])
        return gate, up, down


@dataclasses.dataclass(frozen=True, kw_only=True)
class ParallelExperts(Experts):
    """Gemma 4's mixture, in which the router, the experts and the shared MLP each have their own norms."""

    def weights(self, table: LayerTable) -> Weights:
        """Return the table of this part's weights."""
        return {
            **super().weights(table),
            **table.norm("experts_norm", "pre_feedforward_layernorm_2", table.width),
            **table.norm("experts_post_norm", "post_feedforward_layernorm_2", table.width),
            **table.norm("shared_post_norm", "post_feedforward_layernorm_1", table.width),
            "router_norm": Weight("router.scale", (table.width,), "_"),
            "gate_scales": Weight("router.per_expert_scale", (self.count,), "_"),
        }

    def __call__(self, weights: LayerWeights, hidden: Array, replay: Array | None) -> tuple[Array, Routing]:
        """Return the output [R, ..., width] and the routing, for hidden states that are not normalised yet."""
        router_input = weights.norm("router_norm", hidden) * jnp.float32(hidden.shape[-1] ** -0.5)
        routing = self._route(weights, router_input, replay).scaled(weights.arrays["gate_scales"])
        routed = self._mix(weights, weights.norm("experts_norm", hidden), routing)
        shared = self.shared.apply(weights, weights.norm("mlp_norm", hidden))
        return weights.norm("shared_post_norm", shared) + weights.norm("experts_post_norm", routed), routing


def _gated_mlp(width: int, size: int) -> Projections:
    return {
        "gate": ((size, width), "mlp embed"),
        "up": ((size, width), "mlp embed"),
        "down": ((width, size), "embed mlp"),
    }
