"""The transformer decoder that every model family shares, and the `Compute` settings that say how it runs.

The decoder is a set of pure functions of a plain pytree of weights. The learner calls `Decoder.hidden` and the sampler
calls `Decoder.step`. Both run each layer with the code in `layers/`.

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
from jax.sharding import Mesh

from jaxrl_llm.errors import ConfigError, suggest
from jaxrl_llm.models import costs, experts
from jaxrl_llm.models.architecture import Architecture, Dimensions, weight_table
from jaxrl_llm.models.array_ops import MatmulLayout, soft_cap, take_rows
from jaxrl_llm.models.attention import KERNELS, packed_attention
from jaxrl_llm.models.attention_mask import NO_WINDOW
from jaxrl_llm.models.costs import capacity
from jaxrl_llm.models.delta_forest import packed_recurrence
from jaxrl_llm.models.freezing import without_gradient
from jaxrl_llm.models.layers.layer import Layer
from jaxrl_llm.models.layers.layer_scan import scan_layers
from jaxrl_llm.models.layers.layer_weights import JOINED, Context, KeysAndValues, LayerWeights, Mix
from jaxrl_llm.models.layers.self_attention import Attention
from jaxrl_llm.models.lora import layer_keys
from jaxrl_llm.models.network import ForwardResult, Network, Params, Run, run_now, without_tower
from jaxrl_llm.models.quantization import Quantized, dequantize, is_quantized, quantized_table
from jaxrl_llm.models.rope import Rope, Rotation
from jaxrl_llm.models.routing import Routing
from jaxrl_llm.models.sharding import GATHERED, constrain
from jaxrl_llm.models.tuning import default_attention, platform, tuning
from jaxrl_llm.models.vision.image_inputs import ImageInputs
from jaxrl_llm.models.weight_table import Table, role

# These are the activation checkpointing policies. Both keep each layer's input. "light" also keeps the results of the
# matmuls and of attention, and recomputes only the cheap operations between them.
REMAT = {
    "light": jax.checkpoint_policies.save_only_these_names("attention", "product"),
    "full": jax.checkpoint_policies.nothing_saveable,
}
_EXPERT_MATRIX_AXES = 3
_COMPUTE_CHOICES = {"dtype": ("float32", "bfloat16"), "attention": KERNELS, "remat": tuple(REMAT)}


class _Stacked(NamedTuple):
    """What the learner scans for one kind of layer. Each array's first axis covers the layers of that kind."""

    weights: Params
    frozen: Params  # The masks of the weights that are frozen in part.
    window: np.ndarray | None
    rope: np.ndarray | None  # The index of each layer's RoPE among those of its kind.


class _PerLayer(NamedTuple):
    """The inputs that differ from layer to layer. Each array's first axis covers all the layers."""

    replay: Array | None  # [layers, R, L, A]
    load: Array | None  # [layers, E]
    layer_input: Array | None  # [layers, R, L, size]
    number: Array | None  # [layers], in a pass with dropout or with several levels of image embeddings


@dataclasses.dataclass(frozen=True, kw_only=True)
class Decoder(Network):
    """The built-in transformer. Its weights are stacked over the layers, except while decoding."""

    architecture: Architecture

    def table(self) -> Table:
        """Return the table of the weights, with any extra heads and trained tower. A classifier has no LM head."""
        table = weight_table(self.architecture)
        if self.quantize:
            table = quantized_table(table, self.quantize)
        if not self.lora:
            table = table | self.tower_table()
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
        dropout_keys: Array | None = None,
        images: ImageInputs | None = None,
    ) -> ForwardResult:
        """Run packed rows [R, L] through scans over the stacked layers, with activation checkpointing."""
        architecture = self.architecture
        rotations = self._rotations(positions, images)
        ahead = None if images is None else images.ahead
        has_levels = images is not None and images.levels > 1
        policy = REMAT[costs.remat(self, tokens.shape)]
        shared: dict[int | None, KeysAndValues] = {}

        def context_of(kind: Layer, stacked: _Stacked, inputs: _PerLayer) -> Context:
            mixer = kind.mixer
            if not isinstance(mixer, Attention):
                recur = packed_recurrence(positions, end, self.mesh, mixer.key_size)
                return Context(recur, replay=inputs.replay, layer_input=inputs.layer_input)
            attend = packed_attention(positions, end, self.mesh, self.attention, mixer.cap, ahead)
            rotation = None
            if stacked.rope is not None:
                choices = [rotations[rope] for rope in self._ropes(kind)]
                rotation = jax.tree.map(functools.partial(jax.lax.select_n, stacked.rope), *choices)
            mix = functools.partial(attend, window=stacked.window)
            return Context(mix, rotation, shared.get(mixer.source), inputs.replay, inputs.layer_input)

        def compute(kind: Layer, hidden: Array, stacked: _Stacked, inputs: _PerLayer) -> tuple:
            partly_frozen = {key: without_gradient(stacked.weights[key], mask) for key, mask in stacked.frozen.items()}
            gathered = self._gather_layer(stacked.weights | partly_frozen)
            own = self._layer_weights(gathered, hidden)
            if dropout_keys is not None and inputs.number is not None:
                own = dataclasses.replace(own, dropout_keys=layer_keys(dropout_keys, inputs.number))
            output = kind(own, hidden, context_of(kind, stacked, inputs))
            if images is not None and has_levels and inputs.number is not None:
                output = output._replace(hidden=images.after_layer(inputs.number, output.hidden))
            balance = None if load is None else jnp.zeros(tokens.shape)
            if inputs.load is not None and output.routing:
                balance = architecture.experts * (output.routing.probabilities * inputs.load).sum(-1)
            return output.hidden, (self._routes(output.routing, tokens.shape), balance), output.shared

        def run(kind: Layer, in_loop: bool, hidden: Array, arrays: tuple[_Stacked, _PerLayer]) -> tuple[Array, tuple]:
            checkpointed = jax.checkpoint(functools.partial(compute, kind), policy=policy, prevent_cse=not in_loop)
            hidden, outputs, keys_and_values = checkpointed(hidden, *arrays)
            if isinstance(kind.mixer, Attention) and keys_and_values:  # Such a layer is of its own kind, so in no scan.
                shared[kind.mixer.shared_as] = keys_and_values
            return hidden, outputs

        hidden = self._embed(weights, tokens, positions, images, self._look_up_sharded)
        per_layer = _PerLayer(
            replay=None if routes is None else jnp.moveaxis(routes, -2, 0),
            load=load,
            layer_input=self._layer_inputs(weights, tokens, hidden, self._look_up_sharded),
            number=jnp.arange(architecture.depth) if dropout_keys is not None or has_levels else None,
        )
        stacks = {kind: self._stacked(weights["layers"], kind) for kind in architecture.kinds}
        kinds = [layer.kind for layer in architecture.layers]
        hidden, (chosen, balance) = scan_layers(run, kinds, hidden, stacks, per_layer)
        return ForwardResult(
            hidden=self._final_norm(weights, hidden),
            routes=None if chosen is None else jnp.moveaxis(chosen, 0, -2),
            balance=None if balance is None else balance.sum(0) / len(architecture.mixtures),
        )

    def step(
        self, weights: Params, tokens: Array, positions: Array, mixes: Sequence[Mix], images: ImageInputs | None = None
    ) -> ForwardResult:
        """Run the sampler's tokens through the unrolled layers, each with its own function over the cache."""
        rotations = self._rotations(positions, images)
        hidden = self._embed(weights, tokens, positions, images, self._look_up_gathered)
        layer_inputs = self._layer_inputs(weights, tokens, hidden, self._look_up_gathered)
        shared: list[KeysAndValues | None] = []
        routes = []
        cached_layers = [number for number, layer in enumerate(self.architecture.layers) if layer.has_cache]
        if images is not None and images.ahead is not None:
            mixes = [functools.partial(mix, ahead=images.ahead) for mix in mixes]
        mix_of = dict(zip(cached_layers, mixes, strict=True))
        for number, layer in enumerate(self.architecture.layers):
            mixer = layer.mixer
            if isinstance(mixer, Attention) and mixer.source is not None:
                context = Context(mix_of[mixer.source], shared=shared[mixer.source])
            else:
                context = Context(mix_of[number])
            if isinstance(mixer, Attention) and mixer.rope:
                context = context._replace(rotation=rotations[mixer.rope])
            if layer_inputs is not None:
                context = context._replace(layer_input=layer_inputs[number])
            output = layer(self._layer_weights(weights["layers"][number], hidden), hidden, context)
            hidden = output.hidden
            if images is not None and number + 1 < images.levels:
                hidden = images.after_layer(number, hidden)
            shared.append(output.shared)
            chosen = self._routes(output.routing, tokens.shape)
            if chosen is not None:
                routes.append(chosen)
        hidden = self._final_norm(weights, hidden)
        return ForwardResult(hidden, jnp.stack(routes, -2) if routes else None)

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
        outer = {name: array for name, array in without_tower(weights).items() if name != "layers"}
        if self.mesh.size > 1 or self.dtype != "float32":
            outer = run(Decoder._gather_outer, self, outer)
        layers = {}
        for kind, numbers in self.architecture.kinds.items():
            stacks = self._of_kind(weights["layers"], kind)
            for index, number in enumerate(numbers):
                layers[number] = run(Decoder._take_layer, self, stacks, np.int32(index))
        return outer | {"layers": [layers[number] for number in range(len(layers))]}

    def _layer_table(self) -> Table:
        """Return the table of the layers' weights, with those of any adapter."""
        return self.table()["layers"] | self.trained_table()["layers"]

    def _of_kind(self, stacks: Params, kind: Layer) -> Params:
        """Return those of the stacks that belong to one kind of layer."""
        table = self._layer_table()
        return {key: stack for key, stack in stacks.items() if table[key].layers == self.architecture.kinds[kind]}

    def _attentions(self, kind: Layer) -> list[Attention]:
        """Return the attention of each layer of one kind. The list is empty for a recurrent kind."""
        mixers = (self.architecture.layers[number].mixer for number in self.architecture.kinds[kind])
        return [mixer for mixer in mixers if isinstance(mixer, Attention)]

    def _ropes(self, kind: Layer) -> list[Rope]:
        """Return the different RoPEs of one kind of layer."""
        return list(dict.fromkeys(attention.rope for attention in self._attentions(kind) if attention.rope))

    def _rotations(self, positions: Array, images: ImageInputs | None) -> dict[Rope, Rotation]:
        """Return what each of the model's RoPEs does at `positions`, which images change for multimodal RoPE."""
        coordinates = None if images is None else positions[..., None] + images.offsets
        ropes = dict.fromkeys(attention.rope for attention in self.architecture.attentions if attention.rope)
        return {rope: rope.rotation(positions, coordinates) for rope in ropes}

    def _stacked(self, stacks: Params, kind: Layer) -> _Stacked:
        """Return what the learner scans for one kind of layer."""
        masks = self.frozen_masks()
        partly_frozen = {path[-1]: masks[path] for path in masks if path[0] == "layers" and not masks[path].all()}
        attentions = self._attentions(kind)
        windows = None
        if any(attention.window for attention in attentions):
            windows = np.array([attention.window or NO_WINDOW for attention in attentions])
        ropes = self._ropes(kind)
        rope_indices = [ropes.index(attention.rope) for attention in attentions if attention.rope]
        return _Stacked(
            weights=self._of_kind(stacks, kind),
            frozen=self._of_kind(partly_frozen, kind),
            window=windows,
            rope=np.array(rope_indices) if ropes else None,
        )

    @functools.partial(jax.jit, static_argnums=0)
    def _gather_outer(self, outer: Params) -> Params:
        """Cast and all-gather the weights that belong to no layer."""
        return {name: self.gather(array, self.table()[name]) for name, array in outer.items()}

    @functools.partial(jax.jit, static_argnums=0)
    def _take_layer(self, stacks: Params, index: Array) -> Params:
        """Return one layer's weights for decoding. Without tensor parallelism, they are fused into fewer matmuls."""
        layer = self._gather_layer({key: stack[index] for key, stack in stacks.items()})
        if self.mesh.shape["tensor"] == 1:
            for name, parts in JOINED.items():
                if all(part in layer for part in parts):
                    layer[name] = jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *map(layer.pop, parts))
        return layer

    def _gather_layer(self, stored: Params) -> Params:
        """Cast and all-gather one layer's weights, and name them by role. Those that are quantised stay so."""
        table = self._layer_table()
        layer = {role(key): self.gather(array, table[key]) for key, array in stored.items()}
        return {name: array if is_quantized(array) else self._for_matmul(name, array) for name, array in layer.items()}

    def _layer_weights(self, gathered: Params, hidden: Array) -> LayerWeights:
        """Return gathered weights, ready to run on `hidden` [R, ..., width]. Any that are quantised are dequantised."""
        quantized = {name: array for name, array in gathered.items() if is_quantized(array)}
        restored = {name: self._for_matmul(name, dequantize(array, self.dtype)) for name, array in quantized.items()}
        layout = MatmulLayout.of(hidden, self.mesh, self.dtype)
        return LayerWeights(self, self.architecture, gathered | restored, layout)

    def _for_matmul(self, name: str, array: Array) -> Array:
        """Return a layer's gathered weight, with experts as [E, in, out], which `ragged_dot` reads without a copy."""
        if not name.startswith("expert_") or array.ndim < _EXPERT_MATRIX_AXES:
            return array
        axes = next(weight.axes for key, weight in self._layer_table().items() if role(key) == name)
        _, expert_axis, out_axis, in_axis = axes.split()
        return constrain(array.mT, self.mesh, f"{expert_axis} {in_axis} {out_axis}", GATHERED)

    def _embed(
        self,
        weights: Params,
        tokens: Array,
        positions: Array,
        images: ImageInputs | None,
        look_up: Callable[[Array, Array], Array],
    ) -> Array:
        """Return the first layer's input [R, ..., width], with learned position embeddings if the model has them."""
        ids = tokens if images is None else jnp.maximum(tokens, 0)
        hidden = look_up(weights["embed"], ids).astype(self.dtype) * jnp.float32(self.architecture.embed_scale)
        if images is not None:
            hidden = images.in_place_of(hidden, tokens)
        if "positions" in weights:
            hidden += look_up(weights["positions"], positions).astype(self.dtype)
        return constrain(hidden.astype(self.dtype), self.mesh, "rows length")

    def _layer_inputs(
        self, weights: Params, tokens: Array, embedded: Array, look_up: Callable[[Array, Array], Array]
    ) -> Array | None:
        """Return the tokens' inputs to each layer [layers, R, ..., size], or None if the model has none.

        Each is the sum of an embedding of its own and a projection of the first layer's input, `embedded`.
        """
        size = self.architecture.layer_input_size
        if not size:
            return None
        table = self.table()
        own = self._layer_weights(
            {name: self.gather(weights[name], table[name]) for name in ("input_projection", "input_norm")}, embedded
        )
        projected = own.linear("input_projection", embedded) * jnp.float32(self.architecture.width**-0.5)
        looked_up = look_up(weights["input_embed"], tokens).astype(self.dtype) * jnp.float32(size**0.5)
        inputs = ((own.norm("input_norm", projected) + looked_up) * 2**-0.5).astype(self.dtype)
        return constrain(jnp.moveaxis(inputs.reshape(*tokens.shape, -1, size), -2, 0), self.mesh, "_ rows length")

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
        row_slices = constrain(row_slices, self.mesh, "copies")
        if isinstance(table, Quantized):  # It is frozen, so it has no gradient.
            embeddings = dequantize(table[row_slices], self.dtype)
        else:
            embeddings = look_up(table, row_slices)
        embeddings = constrain(embeddings.astype(self.dtype), self.mesh, "copies _ embed")
        return constrain(embeddings, self.mesh, "stretches").reshape(*ids.shape, -1)

    def _final_norm(self, weights: Params, hidden: Array) -> Array:
        own: Params = {name: weights[name] for name in ("norm", "norm_bias") if name in weights}
        return self._layer_weights(own, hidden).norm("norm", hidden)

    def _routes(self, routing: Routing | None, token_shape: tuple[int, ...]) -> Array | None:
        """Return one layer's routes [..., A], which for a dense layer are UNROUTED, or None for a dense model."""
        architecture = self.architecture
        if not architecture.experts:
            return None
        dtype = experts.route_dtype(architecture)
        if routing is None:
            return jnp.full((*token_shape, architecture.active_experts), experts.UNROUTED, dtype)
        return routing.chosen.astype(dtype)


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
    heads = math.gcd(*(layer.mixer.heads for layer in dimensions.layers))
    if heads % mesh.shape["tensor"]:
        message = "%s.tensor is %d, which does not divide the model's %d heads, so its devices will repeat attention."
        logging.getLogger(__name__).warning(message, key, mesh.shape["tensor"], heads)
