"""What the loop and the sampler ask of a model. The decoder and a user's Flax NNX module both answer it."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from jaxrl_llm.models.architecture import Dimensions, Table, Weight
from jaxrl_llm.models.array_ops import Tokens
from jaxrl_llm.models.heads import NAMES, Heads
from jaxrl_llm.models.lora import Lora
from jaxrl_llm.models.sharding import GATHERED, STORED, Rules, constrain, sharding, shardings_of
from jaxrl_llm.models.truncation import EXCLUDED
from jaxrl_llm.runtime import hosts

Params = dict[str, Any]  # a plain pytree of arrays, laid out as the network's table says
Attend = Callable[[Array, Array, Array], tuple[Array, Any]]  # (q, k, v), `grouped` -> (attended, whatever it caches)
Run = Callable[..., Any]  # (a jitted function, *arguments) -> its result; a plan compiles it instead


def run_now(function: Any, *arguments: Any) -> Any:
    return function(*arguments)


class Pass(NamedTuple):
    """What a forward pass gives. Whatever a program does not read is not computed."""

    hidden: Array  # [..., width] after the last norm
    cache: Any  # of `step`, what each layer's attention cached
    routes: Array | None = None  # [..., layers, active experts]
    balance: Array | None = None  # [...] each token's share of the balance loss


@dataclasses.dataclass(frozen=True, kw_only=True)
class Network(abc.ABC):
    """A model without its weights: all that a compiled program depends on."""

    architecture: Dimensions
    dtype: str
    mesh: Mesh
    attention: str  # the kernel
    capacity: int | None  # a device's memory in bytes; None on a CPU
    remat: str | None = None  # None picks by the row's length
    lora: Lora | None = None
    heads: Heads | None = None
    exact_in: str = "float32"  # the narrowest dtype that is known to hold the model's own weights without rounding
    tokens: int | None = None  # The tokenizer's ids, if the model's vocabulary is padded beyond them.

    @abc.abstractmethod
    def table(self) -> Table:
        """The model's own weights, without any adapter."""

    @abc.abstractmethod
    def hidden(
        self,
        weights: Params,
        tokens: Array,
        positions: Array,
        end: Array,
        routes: Array | None = None,
        load: Array | None = None,
    ) -> Pass:
        """Run packed rows [R, L]. With experts, `routes` are replayed and `load` [layers, E] gives the balance."""

    @abc.abstractmethod
    def step(self, weights: Params, tokens: Array, positions: Array, attends: Sequence[Attend]) -> Pass:
        """Run tokens [D, T] with `decoding_weights`, each layer attending as the sampler says."""

    @abc.abstractmethod
    def head(self, weights: Params) -> Params:
        """The weights that `logits` reads."""

    @abc.abstractmethod
    def logits(self, head: Params, hidden: Array) -> Array:
        """Float32 whatever the precision: bfloat16 cannot tell 20.0 from 20.06."""

    @abc.abstractmethod
    def decoding_weights(self, weights: Params, run: Run = run_now) -> Params:
        """The stored weights as `step` reads them: cast and gathered, once a step and not once a token."""

    def decoding_logits(self, weights: Params, hidden: Array) -> Array:
        """What a token is drawn from. With Q heads that is ILQL's rule, from which the state's value cancels."""
        logits = self.logits(self.head(weights), hidden)
        if self.heads and self.heads.steer:
            logits += self.heads.steer * self.target_q(weights, hidden)
        return self.known(logits)

    def known(self, logits: Array) -> Array:
        """Return logits [..., V] that exclude the ids which the tokenizer lacks."""
        if self.tokens is None:
            return logits
        return jnp.where(jnp.arange(logits.shape[-1]) < self.tokens, logits, EXCLUDED)

    def for_tokenizer(self, tokenizer: Any) -> Self:
        """Return the network that gives no probability to ids beyond the tokenizer's last."""
        tokens = max(len(tokenizer), 1 + max(tokenizer.added_tokens_decoder, default=0))
        return dataclasses.replace(self, tokens=tokens if tokens < self.architecture.vocab else None)

    def over_vocabulary(self, weight: Array, hidden: Array) -> Array:
        """The product with a matrix [vocab, width], in float32."""
        tokens = Tokens.of(hidden, self.mesh, self.dtype)
        return tokens.restore(tokens.product(weight, tokens.flatten(hidden)))

    def target_q(self, weights: Params, hidden: Array) -> Array:
        copies = [self.over_vocabulary(weights[n], hidden) for n in ("target_q", "target_twin_q") if n in weights]
        return jax.lax.stop_gradient(functools.reduce(jnp.minimum, copies))

    @property
    def classifies(self) -> bool:
        """Whether it is a reward model, which has no logits."""
        return self.heads is not None and self.heads.classifies

    def on(self, mesh: Mesh) -> Self:
        """Computing on another arrangement of the same devices."""
        return dataclasses.replace(self, mesh=mesh)

    def moved(self, weights: Params, home: Mesh, run: Run = run_now) -> Params:
        """Weights that are stored on `home`, cast and stored on this mesh. No other program sees both."""
        hosts.await_turn(sharding(home))  # a sampler's first use of its devices
        return weights if home == self.mesh else run(_mover(self, home), weights)

    def trained_table(self) -> Table:
        return self.lora.table(self.table()) | self.head_table() if self.lora else self.table()

    def head_table(self) -> Table:
        """The heads' part of the table, which is trained beside an adapter too."""
        return {name: weight for name, weight in self.table().items() if self.heads and name in NAMES}

    def abstract_params(self) -> Params:
        """The shapes and shardings of what is trained."""
        return self._abstract(self.trained_table(), "float32", STORED)

    def abstract_frozen(self) -> Params:
        """Those of weights that are only computed with, such as a reference's."""
        return self._abstract(self.table(), self.dtype, STORED)

    def abstract_base(self) -> Params:
        """Those of LoRA's base. Exports are made from it, so it is narrow only where that loses nothing."""
        table = {name: weight for name, weight in self.table().items() if name not in self.head_table()}
        return self._abstract(table, self.dtype if self.dtype == self.exact_in else "float32", STORED)

    def abstract_gathered(self) -> Params:
        return self._abstract(self.table(), self.dtype, GATHERED)

    def gather(self, array: Array, weight: Weight) -> Array:
        """A stored weight, or one layer of it, as a product reads it. The cast comes first, to halve the traffic."""
        dtype, axes = (
            self.dtype if weight.is_matrix else "float32",
            weight.last_axes(array.ndim),
        )
        if self.mesh.size == 1:
            return array.astype(dtype)
        return constrain(constrain(array.astype(dtype), self.mesh, axes), self.mesh, axes, GATHERED)

    def _abstract(self, table: Table, dtype: str, rules: Rules) -> Params:
        def leaf(w: Weight) -> jax.ShapeDtypeStruct:
            where = sharding(self.mesh, w.axes, w.shape, rules)
            return jax.ShapeDtypeStruct(w.shape, jnp.dtype(dtype if w.is_matrix else "float32"), sharding=where)

        return jax.tree.map(leaf, table)


def joined(params: Params, base: Params | None) -> Params:
    """All the weights: an adapter's beside those of its frozen base."""
    if base is None:
        return params
    return beside(params, jax.tree.map(lambda x: jax.lax.stop_gradient(x) if isinstance(x, Array) else x, base))


def beside(adapter: Params, base: Params) -> Params:
    return base | adapter | {"layers": base["layers"] | adapter["layers"]}


@functools.lru_cache(maxsize=16)
def _mover(network: Network, home: Mesh) -> Any:
    table = beside(network.trained_table(), network.table()) if network.lora else network.table()
    target = network._abstract(table, network.dtype, STORED)

    def move(weights: Params) -> Params:
        return jax.tree.map(move_one, weights, table, target)

    def move_one(array: Array, weight: Weight, leaf: jax.ShapeDtypeStruct) -> Array:
        def across(part: Array) -> Array:
            axes = weight.last_axes(part.ndim)
            return constrain(constrain(part.astype(leaf.dtype), home, axes), network.mesh, axes)

        # Between some layouts the compiler gathers a whole array on every device, so it gets one layer at a time.
        return jax.lax.map(across, array) if weight.stacked else across(array)

    return jax.jit(move, out_shardings=shardings_of(target))
