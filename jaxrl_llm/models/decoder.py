"""The transformer decoder that every model family shares, and the `Compute` settings that say how it runs.

The decoder is a set of pure functions of a plain pytree of weights. The learner calls `Decoder.hidden` and the sampler
calls `Decoder.step`. Both run each layer with the code in `layer.py`.

Axes: R rows, L tokens in a row, V vocabulary, E experts, A experts chosen per token.
"""

import dataclasses
import functools
import logging
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxrl_llm.errors import ConfigError, suggest
from jaxrl_llm.models import costs, experts
from jaxrl_llm.models.architecture import JOINED, Architecture, Dimensions, Table, weight_table
from jaxrl_llm.models.array_ops import soft_cap, take_rows
from jaxrl_llm.models.attention import KERNELS, packed_attention
from jaxrl_llm.models.attention_mask import NO_WINDOW
from jaxrl_llm.models.costs import capacity
from jaxrl_llm.models.freezing import without_gradient
from jaxrl_llm.models.layer import Layer
from jaxrl_llm.models.network import Attend, ForwardResult, Network, Params, Run, run_now
from jaxrl_llm.models.quantization import Quantized, dequantize, is_quantized, quantized_table
from jaxrl_llm.models.sharding import GATHERED, constrain
from jaxrl_llm.models.tuning import default_attention, platform, tuning

# These are the activation checkpointing policies. Both keep each layer's input. "light" also keeps the results of the
# matmuls and of attention, and recomputes only the cheap operations between them.
REMAT = {
    "light": jax.checkpoint_policies.save_only_these_names("attention", "product"),
    "full": jax.checkpoint_policies.nothing_saveable,
}
_COMPUTE_CHOICES = {"dtype": ("float32", "bfloat16"), "attention": KERNELS, "remat": tuple(REMAT)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Decoder(Network):
    """The built-in transformer. Its weights are stacked over the layers, except while decoding."""

    architecture: Architecture

    def table(self) -> Table:
        """Return the table of the weights and any extra heads. A classifier has no language model head."""
        table = weight_table(self.architecture)
        if self.quantize:
            table = quantized_table(table, self.quantize)
        if self.heads is None:
            return table
        backbone = {name: weight for name, weight in table.items() if not (self.classifies and name == "head")}
        return backbone | self.heads.table(self.architecture)

    def hidden(
        self,
        weights: Params,
        tokens: Array,
        positions: Array,
        end: Array,
        routes: Array | None = None,
        load: Array | None = None,
    ) -> ForwardResult:
        """Run packed rows [R, L] through a scan over the stacked layers, with activation checkpointing."""
        architecture = self.architecture
        attention = packed_attention(positions, end, self.mesh, self.attention, architecture.attention_cap)
        ropes = list(dict.fromkeys(architecture.ropes))
        rotations = [rope.rotation(positions) for rope in ropes]

        def layer(hidden: Array, inputs: tuple) -> tuple[Array, tuple[Array | None, Array | None]]:
            stored, masks, window, rope_index, replay, layer_load = inputs
            stored |= {name: without_gradient(stored[name], mask) for name, mask in masks.items()}

            def attend(q: Array, k: Array, v: Array) -> tuple[Array, None]:
                return attention(q, k, v, window), None

            rotation = None
            if ropes:
                rotation = jax.tree.map(functools.partial(jax.lax.select_n, rope_index), *rotations)
            output = self._layer(self._gather_layer(stored))(hidden, rotation, attend, replay)
            balance = None
            if layer_load is not None and output.router_probabilities is not None:
                balance = architecture.experts * (output.router_probabilities * layer_load).sum(-1)
            return output.hidden, (output.routes, balance)

        windows = None
        if any(architecture.windows):
            windows = np.array([window or NO_WINDOW for window in architecture.windows])
        rope_indices = np.array([ropes.index(rope) for rope in architecture.ropes]) if ropes else None
        replay = None if routes is None else jnp.moveaxis(routes, -2, 0)
        checkpointed = jax.checkpoint(layer, policy=REMAT[costs.remat(self, tokens.shape)], prevent_cse=False)
        hidden = self._embed(weights, tokens, positions, self._look_up_sharded)
        partly_frozen = {path[-1]: mask for path, mask in self.frozen_masks().items() if not mask.all()}
        per_layer = (windows, rope_indices, replay, load)
        for span in architecture.uniform_spans:  # The last span has all the layers with experts.
            inputs = jax.tree.map(operator.itemgetter(slice(span.start, span.stop)), per_layer)
            stacks = self._in_span(weights["layers"], span)
            masks = self._in_span(partly_frozen, span)
            hidden, (chosen, balance) = jax.lax.scan(checkpointed, hidden, (stacks, masks, *inputs))
        if chosen is not None and architecture.dense_layers:
            dense = jnp.full_like(chosen, experts.UNROUTED, shape=(architecture.dense_layers, *chosen.shape[1:]))
            chosen = jnp.concatenate([dense, chosen])
        return ForwardResult(
            hidden=self._final_norm(weights, hidden),
            cache=None,
            routes=None if chosen is None else jnp.moveaxis(chosen, 0, -2),
            balance=None if balance is None else balance.mean(0),
        )

    def step(self, weights: Params, tokens: Array, positions: Array, attends: Sequence[Attend]) -> ForwardResult:
        """Run the sampler's tokens through the unrolled layers, each with its own attention function."""
        ropes = self.architecture.ropes
        rotations = {rope: rope.rotation(positions) for rope in dict.fromkeys(ropes)}
        hidden = self._embed(weights, tokens, positions, self._look_up_gathered)
        caches = []
        routes = []
        for number, (layer, attend) in enumerate(zip(weights["layers"], attends, strict=True)):
            rotation = rotations[ropes[number]] if ropes else None
            output = self._layer(layer)(hidden, rotation, attend, None)
            hidden = output.hidden
            caches.append(output.cache)
            if output.routes is not None:
                routes.append(output.routes)
        return ForwardResult(self._final_norm(weights, hidden), caches, self._stack_routes(routes))

    def head(self, weights: Params) -> Params:
        """Return the output matrix, which is the embedding matrix if the two are tied."""
        name = "head" if "head" in weights else "embed"
        return {"embed": dequantize(weights[name], self.dtype)}

    def logits(self, head: Params, hidden: Array) -> Array:
        """Return float32 logits [..., V] for `hidden` [..., width], with the architecture's scale and soft cap."""
        logits = self.over_vocabulary(head["embed"], hidden)
        if self.architecture.logit_scale != 1:
            logits *= self.architecture.logit_scale
        return soft_cap(logits, self.architecture.logit_cap)

    def decoding_weights(self, weights: Params, run: Run = run_now) -> Params:
        """Return the weights as a list of layers. A loop over stacked layers would copy each out for every token."""
        outer = {name: array for name, array in weights.items() if name != "layers"}
        if self.mesh.size > 1 or self.dtype != "float32":
            outer = run(Decoder._gather_outer, self, outer)
        layers = []
        for span in self.architecture.uniform_spans:
            stacks = {name: weights["layers"][name] for name in self._layer_table(weights["layers"], span.start)}
            layers += [run(Decoder._take_layer, self, stacks, np.int32(number)) for number in span]
        return outer | {"layers": layers}

    def _in_span(self, stacks: Params, span: range) -> Params:
        """Return the part of each stack that covers a uniform span of layers, leaving out the stacks that do not."""
        return {
            name: stacks[name][span.start - weight.first_layer : span.stop - weight.first_layer]
            for name, weight in self._layer_table(stacks, span.start).items()
        }

    def _layer_table(self, stacks: Params, number: int | None = None) -> Table:
        """Return the table of `stacks`, which may include an adapter. With `number`, only of that layer's weights."""
        table = self.table()["layers"] | self.trained_table()["layers"]
        return {name: table[name] for name in stacks if number is None or number in table[name].layers}

    @functools.partial(jax.jit, static_argnums=0)
    def _gather_outer(self, outer: Params) -> Params:
        """Cast and all-gather the weights that belong to no layer."""
        return {name: self.gather(array, self.table()[name]) for name, array in outer.items()}

    @functools.partial(jax.jit, static_argnums=0)
    def _take_layer(self, stacked: Params, number: Array) -> Params:
        """Return one layer's weights for decoding. Without tensor parallelism, they are fused into fewer matmuls."""
        table = self._layer_table(stacked)
        layer = self._gather_layer({name: stacked[name][number - table[name].first_layer] for name in stacked})
        if self.mesh.shape["tensor"] == 1:
            for name, parts in JOINED.items():
                if all(part in layer for part in parts):
                    layer[name] = jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *map(layer.pop, parts))
        return layer

    def _gather_layer(self, stored: Params) -> Params:
        """Cast and all-gather one layer's weights. Those that are quantised stay so, until `_layer` needs them."""
        table = self._layer_table(stored)
        layer = {name: self.gather(array, table[name]) for name, array in stored.items()}
        return {name: array if is_quantized(array) else self._for_matmul(name, array) for name, array in layer.items()}

    def _layer(self, gathered: Params) -> Layer:
        """Return the layer that has these weights, with any that are quantised dequantised."""
        quantized = {name: array for name, array in gathered.items() if is_quantized(array)}
        restored = {name: self._for_matmul(name, dequantize(array, self.dtype)) for name, array in quantized.items()}
        return Layer(self, self.architecture, gathered | restored)

    def _for_matmul(self, name: str, array: Array) -> Array:
        """Return a layer's gathered weight, with experts as [E, in, out], which `ragged_dot` reads without a copy."""
        if not name.startswith("expert_"):
            return array
        _, expert_axis, out_axis, in_axis = self.table()["layers"][name].axes.split()
        return constrain(array.mT, self.mesh, f"{expert_axis} {in_axis} {out_axis}", GATHERED)

    def _embed(
        self, weights: Params, tokens: Array, positions: Array, look_up: Callable[[Array, Array], Array]
    ) -> Array:
        """Return the first layer's input [R, ..., width], with learned position embeddings if the model has them."""
        hidden = look_up(weights["embed"], tokens).astype(self.dtype) * jnp.float32(self.architecture.embed_scale)
        if "positions" in weights:
            hidden += look_up(weights["positions"], positions).astype(self.dtype)
        return constrain(hidden.astype(self.dtype), self.mesh, "rows length")

    def _look_up_gathered(self, table: Array | Quantized, ids: Array) -> Array:
        """Return the embeddings [..., width] of `ids` [...]. Of a quantised table, only those rows are dequantised."""
        return dequantize(table[ids], self.dtype)

    def _look_up_sharded(self, table: Array | Quantized, ids: Array) -> Array:
        """Return the embeddings [R, L, width] of `ids` [R, L] without all-gathering the table.

        Each device looks up its own columns for all the rows. One exchange then gives it all columns of its own rows.
        """
        row_slices = ids.reshape(len(ids) * math.gcd(ids.shape[1], self.mesh.shape["sequence"]), -1)
        # Only a GPU needs `take_rows`. Elsewhere plain indexing is better, because its gradient is added in place.
        look_up = take_rows if platform(self.mesh) == "gpu" else operator.getitem
        embeddings = look_up(dequantize(table, self.dtype), constrain(row_slices, self.mesh, "copies"))
        embeddings = constrain(embeddings.astype(self.dtype), self.mesh, "copies _ embed")
        return constrain(embeddings, self.mesh, "stretches").reshape(*ids.shape, -1)

    def _final_norm(self, weights: Params, hidden: Array) -> Array:
        return Layer(self, self.architecture, weights).norm("norm", hidden)

    def _stack_routes(self, routes: list[Array]) -> Array | None:
        """Return routes [..., layers, A] from the expert layers' own, [..., A] each. A dense layer's are UNROUTED."""
        if not routes:
            return None
        unrouted = jnp.full_like(routes[0], experts.UNROUTED)
        return jnp.stack([unrouted] * self.architecture.dense_layers + routes, -2)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Compute:
    """The settings that change a model's speed, memory and rounding, but not its meaning. None takes the default.

    Attributes:
        dtype: The dtype of computation: `float32`, the default on a CPU, or `bfloat16`, the default elsewhere. See
            [precision](models.md#precision).
        attention: `flash` uses the accelerator's [kernels](accelerator-kernels.md), and is the default on TPUs and
            Hopper GPUs. `blockwise` uses plain XLA, for a GPU's experts too. Both skip what the mask hides.
        remat: The activation checkpointing policy. `light`, the default if it fits, keeps the results of matmuls.
            `full` keeps only each layer's input, and costs a third more arithmetic. See [memory](scale.md#memory).
    """

    dtype: str | None = None
    attention: str | None = None
    remat: str | None = None

    def __post_init__(self) -> None:
        for name, choices in _COMPUTE_CHOICES.items():
            value = getattr(self, name)
            if value not in (None, *choices):
                raise ConfigError(f"{name} is {value!r}, which is not supported. {suggest(value, choices)}")

    def settings(self, dimensions: Dimensions, mesh: Mesh) -> dict[str, Any]:
        """Check the mesh, and return the keyword arguments of a `Network`, with the hardware's defaults filled in."""
        check_mesh(dimensions, mesh, "mesh")
        return {
            "architecture": dimensions,
            "mesh": mesh,
            "capacity": capacity(mesh),
            "dtype": self.dtype or tuning(mesh).dtype,
            "attention": self.attention or default_attention(mesh),
            "remat": self.remat,
        }

    def decoder(self, architecture: Dimensions, mesh: Mesh) -> Decoder:
        """Return a decoder of this architecture that computes on `mesh` with these settings."""
        return Decoder(**self.settings(architecture, mesh))

    def place(self, network: Network, mesh: Mesh) -> Network:
        """Return a loaded model's network on another mesh. Where a setting is None, the network keeps its value."""
        if self.remat and not isinstance(network, Decoder):
            raise ConfigError(
                f"model.remat is {self.remat!r}, but the model is a Flax NNX module, whose own code decides what its "
                "layers recompute. Remove model.remat."
            )
        choices = {name: getattr(self, name) or getattr(network, name) for name in _COMPUTE_CHOICES}
        return dataclasses.replace(network, **self.settings(network.architecture, mesh) | choices)


def check_mesh(dimensions: Dimensions, mesh: Mesh, key: str) -> None:
    """Raise if the mesh cannot split the model's experts, and warn if it cannot split the attention heads.

    `key` is the mesh's config key, for the messages.
    """
    expert_devices = mesh.shape["expert"]
    if not dimensions.experts and expert_devices > 1:
        raise ConfigError(
            f"{key}.expert is {expert_devices}, but the model has no experts to split over devices. "
            f"Set {key}.expert to 1."
        )
    if dimensions.experts % expert_devices:
        raise ConfigError(
            f"{key}.expert is {expert_devices}, but the model has {dimensions.experts} experts, which cannot be split "
            f"evenly over that many devices. Set {key}.expert to a divisor of {dimensions.experts}."
        )
    if dimensions.heads % mesh.shape["tensor"]:
        message = "%s.tensor is %d, which does not divide the model's %d heads, so its devices will repeat attention."
        logging.getLogger(__name__).warning(message, key, mesh.shape["tensor"], dimensions.heads)
