"""The transformer decoder that every model family shares, and the `Compute` settings that say how it runs.

The decoder is a set of pure functions of a plain pytree of weights. An optional operation, such as a bias or a norm,
runs if its weight is in the pytree. The learner calls `Decoder.hidden` and the sampler calls `Decoder.step`.

Axes: R rows, L tokens in a row, V vocabulary, E experts, A experts chosen per token.
"""

import dataclasses
import functools
import logging
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh

from jaxrl_llm.errors import ConfigError, suggest
from jaxrl_llm.models import costs, experts
from jaxrl_llm.models.architecture import JOINED, Architecture, Dimensions, Table, weight_table
from jaxrl_llm.models.array_ops import MatmulLayout, contract, soft_cap, take_rows
from jaxrl_llm.models.attention import KERNELS, group_heads, key_heads, packed_attention
from jaxrl_llm.models.attention_mask import NO_WINDOW
from jaxrl_llm.models.costs import capacity
from jaxrl_llm.models.network import Attend, ForwardResult, LayerCache, Network, Params, Run, run_now
from jaxrl_llm.models.rope import Rotation, rotate
from jaxrl_llm.models.sharding import GATHERED, constrain
from jaxrl_llm.models.tuning import default_attention, platform, tuning

# These are the activation checkpointing policies. Both keep each layer's input. "light" also keeps the results of the
# matmuls and of attention, and recomputes only the cheap operations between them.
REMAT = {
    "light": jax.checkpoint_policies.save_only_these_names("attention", "product"),
    "full": jax.checkpoint_policies.nothing_saveable,
}
_ACTIVATIONS = {"silu": jax.nn.silu, "gelu": jax.nn.gelu}
_COMPUTE_CHOICES = {"dtype": ("float32", "bfloat16"), "attention": KERNELS, "remat": tuple(REMAT)}


class _LayerOutput(NamedTuple):
    hidden: Array  # [R, ..., width]
    cache: LayerCache
    routes: Array | None = None  # [R, ..., A] the chosen experts
    router_probabilities: Array | None = None  # [R, ..., E]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Decoder(Network):
    """The built-in transformer. Its weights are stacked over the layers, except while decoding."""

    architecture: Architecture

    def table(self) -> Table:
        """Return the table of the weights and any extra heads. A classifier has no language model head."""
        table = weight_table(self.architecture)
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
            stored, window, rope_index, replay, layer_load = inputs

            def attend(q: Array, k: Array, v: Array) -> tuple[Array, None]:
                return attention(q, k, v, window), None

            rotation = None
            if ropes:
                rotation = jax.tree.map(functools.partial(jax.lax.select_n, rope_index), *rotations)
            output = self._layer(self._gather_layer(stored), hidden, rotation, attend, replay)
            balance = None
            if layer_load is not None:
                balance = architecture.experts * (output.router_probabilities * layer_load).sum(-1)
            return output.hidden, (output.routes, balance)

        windows = None
        if any(architecture.windows):
            windows = np.array([window or NO_WINDOW for window in architecture.windows])
        rope_indices = np.array([ropes.index(rope) for rope in architecture.ropes]) if ropes else None
        replay = None if routes is None else jnp.moveaxis(routes, -2, 0)
        checkpointed = jax.checkpoint(layer, policy=REMAT[costs.remat(self, tokens.shape)], prevent_cse=False)
        hidden = self._embed(weights, tokens, positions, self._look_up_sharded)
        per_layer = (weights["layers"], windows, rope_indices, replay, load)
        hidden, (chosen, balance) = jax.lax.scan(checkpointed, hidden, per_layer)
        return ForwardResult(
            hidden=self._norm(weights, "norm", hidden),
            cache=None,
            routes=None if chosen is None else jnp.moveaxis(chosen, 0, -2),
            balance=None if balance is None else balance.mean(0),
        )

    def step(self, weights: Params, tokens: Array, positions: Array, attends: Sequence[Attend]) -> ForwardResult:
        """Run the sampler's tokens through the unrolled layers, each with its own attention function."""
        ropes = self.architecture.ropes
        rotations = {rope: rope.rotation(positions) for rope in dict.fromkeys(ropes)}
        hidden = self._embed(weights, tokens, positions, operator.getitem)
        caches = []
        routes = []
        for number, (layer, attend) in enumerate(zip(weights["layers"], attends, strict=True)):
            rotation = rotations[ropes[number]] if ropes else None
            output = self._layer(layer, hidden, rotation, attend, None)
            hidden = output.hidden
            caches.append(output.cache)
            if output.routes is not None:
                routes.append(output.routes)
        return ForwardResult(self._norm(weights, "norm", hidden), caches, jnp.stack(routes, -2) if routes else None)

    def head(self, weights: Params) -> Params:
        """Return the output matrix, which is the embedding matrix if the two are tied."""
        return {"embed": weights.get("head", weights["embed"])}

    def logits(self, head: Params, hidden: Array) -> Array:
        """Return float32 logits [..., V] for `hidden` [..., width], soft-capped if the architecture says so."""
        return soft_cap(self.over_vocabulary(head["embed"], hidden), self.architecture.logit_cap)

    def decoding_weights(self, weights: Params, run: Run = run_now) -> Params:
        """Return the weights as a list of layers. A loop over stacked layers would copy each out for every token."""
        outer = {name: array for name, array in weights.items() if name != "layers"}
        if self.mesh.size > 1 or self.dtype != "float32":
            outer = run(Decoder._gather_outer, self, outer)
        numbers = np.arange(self.architecture.layers, dtype=np.int32)
        return outer | {"layers": [run(Decoder._take_layer, self, weights["layers"], number) for number in numbers]}

    @functools.partial(jax.jit, static_argnums=0)
    def _gather_outer(self, outer: Params) -> Params:
        """Cast and all-gather the weights that belong to no layer."""
        return {name: self.gather(array, self.table()[name]) for name, array in outer.items()}

    @functools.partial(jax.jit, static_argnums=0)
    def _take_layer(self, stacked: Params, number: Array) -> Params:
        """Return one layer's weights for decoding. Without tensor parallelism, they are fused into fewer matmuls."""
        layer = self._gather_layer({name: array[number] for name, array in stacked.items()})
        if self.mesh.shape["tensor"] == 1:
            for name, parts in JOINED.items():
                if parts[0] in layer:
                    layer[name] = jnp.concatenate([layer.pop(part) for part in parts])
        return layer

    def _gather_layer(self, stored: Params) -> Params:
        """Cast and all-gather one layer's weights."""
        table = self.table()["layers"] | self.trained_table()["layers"]
        layer = {name: self.gather(array, table[name]) for name, array in stored.items()}
        for name in layer:
            if name.startswith("expert_"):  # `ragged_dot` reads the layout [E, in, out] without a copy.
                _, expert_axis, out_axis, in_axis = table[name].axes.split()
                layer[name] = constrain(layer[name].mT, self.mesh, f"{expert_axis} {in_axis} {out_axis}", GATHERED)
        return layer

    def _embed(
        self, weights: Params, tokens: Array, positions: Array, look_up: Callable[[Array, Array], Array]
    ) -> Array:
        """Return the first layer's input [R, ..., width], with learned position embeddings if the model has them."""
        hidden = look_up(weights["embed"], tokens).astype(self.dtype) * jnp.float32(self.architecture.embed_scale)
        if "positions" in weights:
            hidden += look_up(weights["positions"], positions).astype(self.dtype)
        return constrain(hidden.astype(self.dtype), self.mesh, "rows length")

    def _look_up_sharded(self, table: Array, ids: Array) -> Array:
        """Return the embeddings [R, L, width] of `ids` [R, L] without all-gathering the table.

        Each device looks up its own columns for all the rows. One exchange then gives it all columns of its own rows.
        """
        row_slices = ids.reshape(len(ids) * math.gcd(ids.shape[1], self.mesh.shape["sequence"]), -1)
        # Only a GPU needs `take_rows`. Elsewhere plain indexing is better, because its gradient is added in place.
        look_up = take_rows if platform(self.mesh) == "gpu" else operator.getitem
        embeddings = look_up(table, constrain(row_slices, self.mesh, "copies"))
        embeddings = constrain(embeddings.astype(self.dtype), self.mesh, "copies _ embed")
        return constrain(embeddings, self.mesh, "stretches").reshape(*ids.shape, -1)

    def _layer(
        self, weights: Params, hidden: Array, rotation: Rotation | None, attend: Attend, replay: Array | None
    ) -> _LayerOutput:
        """Run one layer on `hidden` [R, ..., width]. The learner and the sampler differ only in `attend`."""
        layout = MatmulLayout.of(hidden, self.mesh, self.dtype)

        def add_residual(name: str, residual: Array, update: Array) -> Array:
            update = self._norm(weights, f"{name}_post_norm", checkpoint_name(update, "product"))
            return constrain(residual + update, self.mesh, "rows length")

        normed = self._norm(weights, "attention_norm", hidden)
        update, cache = self._self_attention(weights, layout, normed, rotation, attend)
        hidden = add_residual("attention", hidden, update)

        normed = self._norm(weights, "mlp_norm", hidden)
        if not self.architecture.experts:
            return _LayerOutput(add_residual("mlp", hidden, self._dense_mlp(weights, layout, normed)), cache)
        update, routes, probabilities = self._expert_mlp(weights, normed, replay)
        return _LayerOutput(add_residual("mlp", hidden, update), cache, routes, probabilities)

    def _self_attention(
        self, weights: Params, layout: MatmulLayout, hidden: Array, rotation: Rotation | None, attend: Attend
    ) -> tuple[Array, LayerCache]:
        """Return the attention sublayer's output [R, ..., width], and what `attend` cached."""
        architecture = self.architecture

        def split_heads(name: str, projected: Array) -> Array:
            normed = self._norm(weights, f"{name}_norm", layout.restore(projected))
            return normed.reshape(*hidden.shape[:-1], -1, architecture.head_size)

        qkv = checkpoint_name(self._project(weights, layout, "qkv", layout.flatten(hidden)), "product")
        q, k, v = map(split_heads, ("q", "k", "v"), qkv)
        if rotation:
            q = rotate(q, rotation)
            k = rotate(k, rotation)
        q = (q * jnp.float32(architecture.attention_scale)).astype(self.dtype)
        k = k.astype(self.dtype)
        attended, cache = attend(*group_heads(q, k, v, key_heads(architecture, self.mesh)))
        (output,) = self._project(weights, layout, "o", layout.flatten(attended))
        return layout.restore(output), cache

    def _dense_mlp(self, weights: Params, layout: MatmulLayout, hidden: Array) -> Array:
        """Return the output [R, ..., width] of an MLP, which is gated if the layer has a gate."""
        activation = _ACTIVATIONS[self.architecture.activation]
        if "gate" in weights or "gate_up" in weights:
            gate, up = checkpoint_name(self._project(weights, layout, "gate_up", layout.flatten(hidden)), "product")
            inner = activation(gate) * up
        else:
            (up,) = checkpoint_name(self._project(weights, layout, "up", layout.flatten(hidden)), "product")
            inner = activation(up)
        (output,) = self._project(weights, layout, "down", inner)
        return layout.restore(output)

    def _expert_mlp(self, weights: Params, hidden: Array, replay: Array | None) -> tuple[Array, Array, Array]:
        """Return the MoE output [R, ..., width], the chosen experts [R, ..., A] and the router's probabilities."""
        architecture = self.architecture
        hidden = constrain(hidden, self.mesh, "rows length")
        logits = constrain(contract("...i,ei->...e", hidden, weights["router"]), self.mesh, "rows length")
        chosen, gates, probabilities = experts.route(
            logits, architecture.active_experts, architecture.normalise_gates, replay
        )
        matrices = (weights["expert_gate"], weights["expert_up"], weights["expert_down"])
        activation = _ACTIVATIONS[architecture.activation]
        kernel, _ = experts.experts_choice(self)
        output = experts.mix(hidden, chosen, gates, matrices, activation, self.mesh, kernel == experts.GPU_KERNEL)
        return output, chosen.astype(experts.route_dtype(architecture)), probabilities

    def _project(self, weights: Params, layout: MatmulLayout, name: str, inputs: Array) -> list[Array]:
        """Apply the linear layer `name`, with its bias and LoRA adapter, to inputs that are in `layout`.

        A fused name such as "qkv" gives one output for each of its parts, whether or not the weights are fused.
        """

        def add_bias_and_adapter(name: str, output: Array) -> Array:
            if f"{name}_bias" in weights:
                output += layout.broadcastable(weights[f"{name}_bias"])
            # The adapter is never merged into the weight here, because bfloat16 would round it away.
            if self.lora and f"{name}_a" in weights:
                low_rank = layout.matmul(weights[f"{name}_a"], inputs)
                output += self.lora.scale * layout.matmul(weights[f"{name}_b"], low_rank)
            return output

        parts = JOINED.get(name, (name,))
        if name in JOINED and name in weights:
            query_size = self.architecture.heads * self.architecture.head_size
            key_size = self.architecture.kv_heads * self.architecture.head_size
            sizes = [query_size, key_size, key_size] if name == "qkv" else [self.architecture.mlp] * 2
            fused = add_bias_and_adapter(name, layout.matmul(weights[name], inputs))
            outputs = list(jax.lax.split(fused, sizes, layout.feature_axis % fused.ndim))
        else:
            outputs = [layout.matmul(weights[part], inputs) for part in parts]
        return [
            add_bias_and_adapter(part, output).astype(self.dtype) for part, output in zip(parts, outputs, strict=True)
        ]

    def _norm(self, weights: Params, name: str, hidden: Array) -> Array:
        """Apply the norm `name`, if it exists, to each slice of the last axis that is as long as its scale."""
        if name not in weights:
            return hidden
        kind = self.architecture.norm
        scale = weights[name]
        leading = () if tuning(self.mesh).flat else hidden.shape[:-1]
        normed = hidden.astype(jnp.float32).reshape(*leading, -1, len(scale))
        if kind == "layer":
            normed -= normed.mean(-1, keepdims=True)
        normed *= jax.lax.rsqrt(jnp.square(normed).mean(-1, keepdims=True) + self.architecture.norm_eps)
        normed *= (1 + scale) if kind == "shifted" else scale
        if kind == "layer":
            normed += weights[f"{name}_bias"]
        return normed.astype(self.dtype).reshape(hidden.shape)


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
