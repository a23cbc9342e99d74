"""The interface that the training loop and the sampler use to run a model.

The built-in `Decoder` implements it, and so does the wrapper around a user's Flax NNX module. A network holds no
weights. Its table describes them, and its methods take them as a plain pytree.

Axes: R rows, L tokens in a row, V vocabulary, E experts, A experts chosen per token.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from jaxrl_llm.models.architecture import Dimensions
from jaxrl_llm.models.array_ops import MatmulLayout
from jaxrl_llm.models.freezing import Masks, frozen_masks, path_names
from jaxrl_llm.models.heads import NAMES, Heads
from jaxrl_llm.models.layers.layer_weights import Mix
from jaxrl_llm.models.lora import Lora
from jaxrl_llm.models.quantization import Quantized, abstract_quantized
from jaxrl_llm.models.sharding import GATHERED, STORED, Rules, constrain, sharding, shardings_of
from jaxrl_llm.models.truncation import EXCLUDED
from jaxrl_llm.models.vision.image_inputs import ImageInputs
from jaxrl_llm.models.vision.tower_table import TOWER, TrainedTower
from jaxrl_llm.models.weight_table import Table, Weight
from jaxrl_llm.runtime import hosts

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from jaxrl_llm.models.vision.image_encoder import ImageEncoder
    from jaxrl_llm.models.vision.vision_files import VisionFiles

Params = dict[str, Any]  # A plain pytree of arrays, with the structure of the network's table.
# Called as run(jitted, *arguments). `run_now` runs the function, while the `plan` command only compiles it.
Run = Callable[..., Params]


def run_now(function: Callable[..., Params], *arguments: object) -> Params:
    """Return `function(*arguments)`. This is the default `Run`."""
    return function(*arguments)


class ForwardResult(NamedTuple):
    """The result of a forward pass. A compiled program does not compute the fields that it does not read."""

    hidden: Array  # [..., width] after the last norm
    routes: Array | None = None  # [..., layers, A] the chosen experts
    balance: Array | None = None  # [...] each token's share of the load-balancing loss


@dataclasses.dataclass(frozen=True, kw_only=True)
class Network(abc.ABC):
    """A model without its weights. It holds everything that a compiled program depends on, and is hashable."""

    architecture: Dimensions
    dtype: str  # the dtype of computation
    mesh: Mesh
    attention: str  # the attention kernel, "flash" or "blockwise"
    capacity: int | None  # one device's memory in bytes, or None on a CPU
    remat: str | None = None  # the activation checkpointing policy, or None to choose by the row's length
    lora: Lora | None = None
    heads: Heads | None = None
    quantize: str | None = None  # the form in which LoRA's base is held: "int8", "nf4" or None
    freeze: tuple[str, ...] = ()  # the patterns of the weights that are not trained
    exact_in: str = "float32"  # the lowest precision that is known to hold the model's own weights without rounding
    tokens: int | None = None  # the number of the tokenizer's ids, if the model's vocabulary is padded beyond them
    tower: TrainedTower | None = None  # what the weights hold of the vision tower, if that is trained
    # The vision tower, if the checkpoint has one. It runs apart, so no compiled program depends on it.
    image_encoder: "ImageEncoder | None" = dataclasses.field(default=None, compare=False, repr=False)
    expects_images: bool = False  # whether rows without images get `ImageInputs` too, so that one program serves all

    @property
    def vision(self) -> "VisionFiles | None":
        """The files that say how the model sees, or None if it has no vision tower."""
        return self.image_encoder.vision if self.image_encoder else None

    def seeing_with(self, weights: Params) -> Self:
        """Return a copy whose `image_encoder` is the tower that `weights` hold, or this network if they hold none.

        The copy keeps the weights alive, so it must not be given to a jitted function, whose cache would keep it.
        """
        if self.tower is None or self.image_encoder is None:
            return self
        return dataclasses.replace(self, image_encoder=self.image_encoder.trained_as(self, weights.get(TOWER, {})))

    def without_adapter(self) -> Self:
        """Return the network of LoRA's base model."""
        return dataclasses.replace(self, lora=None, tower=None if self.lora else self.tower)

    @abc.abstractmethod
    def table(self) -> Table:
        """Return the shapes and logical axes of the model's own weights, without any adapter."""

    @abc.abstractmethod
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
        """Run the learner's packed rows, whose `tokens`, `positions` and `end` are each [R, L].

        A model with experts replays `routes` [R, L, layers, A], and computes the balance loss from `load` [layers, E].
        An adapter applies its dropout only if it is given `dropout_keys` [R, L, 2]. Image tokens need `images`.
        """

    @abc.abstractmethod
    def step(
        self, weights: Params, tokens: Array, positions: Array, mixes: Sequence[Mix], images: ImageInputs | None = None
    ) -> ForwardResult:
        """Run the sampler's tokens [replicas, tokens] with `decoding_weights`.

        `mixes` has a function for each layer that has a cache, in order.
        """

    @abc.abstractmethod
    def head(self, weights: Params) -> Params:
        """Return the weights that `logits` reads."""

    @abc.abstractmethod
    def logits(self, head: Params, hidden: Array) -> Array:
        """Return logits [..., V] for `hidden` [..., width], always in float32: bfloat16 cannot tell 20.0 from 20.06."""

    @abc.abstractmethod
    def decoding_weights(self, weights: Params, run: Run = run_now) -> Params:
        """Return the weights as `step` reads them, so that they are cast and gathered once and not for every token."""

    def decoding_logits(self, weights: Params, hidden: Array) -> Array:
        """Return the logits [..., V] that a token is sampled from.

        With Q heads, this follows ILQL's rule of adding a multiple of Q - V. The softmax cancels V, so it is left out.
        """
        logits = self.logits(self.head(weights), hidden)
        if self.heads and self.heads.steer:
            logits += self.heads.steer * self.target_q(weights, hidden)
        return self.known(logits)

    def known(self, logits: Array) -> Array:
        """Return `logits` [..., V] with the ids that the tokenizer does not know masked out."""
        if self.tokens is None:
            return logits
        return jnp.where(jnp.arange(logits.shape[-1]) < self.tokens, logits, EXCLUDED)

    def for_tokenizer(self, tokenizer: "PreTrainedTokenizerBase") -> Self:
        """Return a copy that gives no probability to ids beyond the tokenizer's last."""
        tokens = max(len(tokenizer), 1 + max(tokenizer.added_tokens_decoder, default=0))
        return dataclasses.replace(self, tokens=tokens if tokens < self.architecture.vocab else None)

    def over_vocabulary(self, weight: Array, hidden: Array) -> Array:
        """Return the float32 product [..., V] of `hidden` [..., width] and `weight` [V, width]."""
        layout = MatmulLayout.of(hidden, self.mesh, self.dtype)
        return layout.restore(layout.matmul(weight, layout.flatten(hidden)))

    def target_q(self, weights: Params, hidden: Array) -> Array:
        """Return the minimum [..., V] over the target Q heads, with no gradient."""
        names = [name for name in ("target_q", "target_twin_q") if name in weights]
        values = [self.over_vocabulary(weights[name], hidden) for name in names]
        return jax.lax.stop_gradient(functools.reduce(jnp.minimum, values))

    @property
    def classifies(self) -> bool:
        """Whether the network is a reward model, which gives scores and has no logits."""
        return self.heads is not None and self.heads.classifies

    def on(self, mesh: Mesh) -> Self:
        """Return a copy that computes on `mesh`, which is another arrangement of the same devices."""
        return dataclasses.replace(self, mesh=mesh)

    def moved(self, weights: Params, home: Mesh, run: Run = run_now) -> Params:
        """Return weights that are stored on `home`, cast and resharded for this network's mesh.

        This is the only program that sees both meshes. If the meshes are equal, the weights are returned unchanged.
        """
        hosts.await_turn(sharding(home))  # This is a sampler's first use of its devices.
        return weights if home == self.mesh else run(_resharding_program(self, home), weights)

    def trained_table(self) -> Table:
        """Return the table of the trained weights: the whole model or, with LoRA, the adapter and the extra heads."""
        if self.lora:
            return self.lora.table(self.table()) | self.head_table() | self.tower_table()
        return self.table()

    def frozen_masks(self) -> Masks:
        """Return which parts of the trained table's weights are frozen."""
        return frozen_masks(self.trained_table(), self.freeze)

    def stop_frozen(self, params: Params) -> Params:
        """Return `params` with no gradient for any weight that is frozen whole. `hidden` sees to the partly frozen."""
        stopped = {path for path, mask in self.frozen_masks().items() if mask.all()}

        def stop(keys: jax.tree_util.KeyPath, array: Array) -> Array:
            return jax.lax.stop_gradient(array) if path_names(keys) in stopped else array

        return jax.tree.map_with_path(stop, params)

    def head_table(self) -> Table:
        """Return the extra heads' part of the table. These weights are trained in full even with LoRA."""
        return {name: weight for name, weight in self.table().items() if self.heads and name in NAMES}

    def tower_table(self) -> Table:
        """Return the vision tower's part of the trained table, which is empty if the tower is frozen."""
        return {TOWER: self.tower.table} if self.tower else {}

    def abstract_params(self) -> Params:
        """Return the shapes, dtypes and shardings of the trained weights."""
        return self._abstract(self.trained_table(), "float32", STORED)

    def abstract_frozen(self) -> Params:
        """Return the shapes, dtypes and shardings of a frozen copy of the model, such as the reference model."""
        return self._abstract(self.table(), self.dtype, STORED)

    def abstract_base(self) -> Params:
        """Return the shapes, dtypes and shardings of LoRA's base model.

        Exports are made from the base, so it is kept in lower precision only where that loses nothing.
        """
        table = {name: weight for name, weight in self.table().items() if name not in self.head_table()}
        return self._abstract(table, self.dtype if self.dtype == self.exact_in else "float32", STORED)

    def abstract_gathered(self) -> Params:
        """Return the shapes, dtypes and shardings that the language model's weights have after `gather`."""
        return self._abstract(without_tower(self.table()), self.dtype, GATHERED)

    def gather[Stored: (Array, Quantized)](self, stored: Stored, weight: Weight) -> Stored:
        """Cast and all-gather a stored weight, or one layer of it. The cast comes first, to halve the traffic.

        A quantised weight stays quantised.
        """

        def all_gather(array: Array) -> Array:
            axes = weight.last_axes(array.ndim)
            return constrain(constrain(array, self.mesh, axes), self.mesh, axes, GATHERED)

        if not isinstance(stored, Quantized):
            stored = stored.astype(self.dtype if weight.is_matrix else "float32")
        return stored if self.mesh.size == 1 else jax.tree.map(all_gather, stored)

    def _abstract(self, table: Table, matrix_dtype: str, rules: Rules) -> Params:
        def describe(weight: Weight) -> jax.ShapeDtypeStruct | Quantized:
            if weight.quantize:
                return abstract_quantized(weight, self.mesh, rules)
            dtype = jnp.dtype(matrix_dtype if weight.is_matrix else "float32")
            layout = sharding(self.mesh, weight.axes, weight.shape, rules)
            return jax.ShapeDtypeStruct(weight.shape, dtype, sharding=layout)

        return jax.tree.map(describe, table)


def joined(params: Params, base: Params | None) -> Params:
    """Return all of a model's weights: `params`, and any LoRA `base` with its gradient stopped."""
    if base is None:
        return params
    frozen = jax.tree.map(lambda leaf: jax.lax.stop_gradient(leaf) if isinstance(leaf, Array) else leaf, base)
    return with_adapter(params, frozen)


def without_tower(tree: Params) -> Params:
    """Return a model's weights, or their table, without any of the vision tower's."""
    return {name: part for name, part in tree.items() if name != TOWER}


def with_adapter(adapter: Params, base: Params) -> Params:
    """Return one pytree that holds the leaves of both an adapter and its base model."""
    return base | adapter | {"layers": base["layers"] | adapter["layers"]}


@functools.lru_cache(maxsize=16)
def _resharding_program(network: Network, home: Mesh) -> Callable[[Params], Params]:
    """Return the jitted function that moves weights from `home` to the network's mesh and dtype."""
    table = with_adapter(network.trained_table(), network.table()) if network.lora else network.table()
    targets = network._abstract(table, network.dtype, STORED)

    def move(weights: Params) -> Params:
        return jax.tree.map(move_weight, table, weights, targets)

    def move_weight(weight: Weight, stored: Array | Quantized, target: Any) -> Array | Quantized:
        return jax.tree.map(functools.partial(move_array, weight), stored, target)

    def move_array(weight: Weight, array: Array, target: jax.ShapeDtypeStruct) -> Array:
        def reshard(part: Array) -> Array:
            axes = weight.last_axes(part.ndim)
            return constrain(constrain(part.astype(target.dtype), home, axes), network.mesh, axes)

        # Between some layouts the compiler gathers a whole array on every device, so it gets one layer at a time.
        return jax.lax.map(reshard, array) if weight.stacked else reshard(array)

    return jax.jit(move, out_shardings=shardings_of(targets))
