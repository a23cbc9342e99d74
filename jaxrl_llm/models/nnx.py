"""Wraps a user's Flax NNX module as a `Network`, so that it can be trained and sampled like a built-in model.

docs/reference/models.md says what the module must offer.

Axes: R rows, L tokens in a row, V vocabulary.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxrl_llm.errors import ConfigError, summary
from jaxrl_llm.models.architecture import Dimensions
from jaxrl_llm.models.attention import packed_attention
from jaxrl_llm.models.layers.feed_forward import Dense
from jaxrl_llm.models.layers.layer import Layer
from jaxrl_llm.models.layers.layer_weights import Mix
from jaxrl_llm.models.layers.self_attention import Attention
from jaxrl_llm.models.network import ForwardResult, Network, Params, Run, run_now
from jaxrl_llm.models.sharding import constrain
from jaxrl_llm.models.vision.image_inputs import ImageInputs
from jaxrl_llm.models.weight_table import Table, Weight


class _AttendCall(NamedTuple):
    """The shapes (heads, head size) and the sliding window with which one layer called `attend`."""

    q: tuple[int, ...]
    k: tuple[int, ...]
    v: tuple[int, ...]
    window: int | None


class Blueprint:
    """An NNX module without its parameters. Its other variables are treated as constants, and dropout is off."""

    def __init__(self, graph: nnx.GraphDef, state: nnx.State, constants: Sequence[nnx.State]) -> None:
        self.graph = graph
        self.structure = jax.tree.structure(state)
        self.constants = constants
        self.table = {name: _table_entry(name, leaf.shape) for name, leaf in _flatten(state).items()}
        self.head: list[str] = []  # The names of the parameters that `logits` reads. `measure` finds them.

    @classmethod
    def of(cls, module: nnx.Module) -> tuple[Self, Params]:
        """Split a copy of `module` into its blueprint and a flat dict of its parameters."""
        if not isinstance(module, nnx.Module) or not callable(module) or not hasattr(module, "logits"):
            raise ConfigError(
                f"{type(module).__name__} must be an nnx.Module with __call__(tokens, positions, attend), which "
                "returns hidden states, and logits(hidden). See examples/nnx_model.py for such a module."
            )
        module = nnx.clone(module)
        module.eval()
        graph, state, *constants = nnx.split(module, nnx.Param, ...)
        return cls(graph, state, constants), _flatten(state)

    def build(self, params: Params) -> Any:
        """Return the user's module with these parameters. Missing parameters are zeros, and must not be read."""
        leaves = [params[name] if name in params else jnp.zeros(weight.shape) for name, weight in self.table.items()]
        return nnx.merge(self.graph, jax.tree.unflatten(self.structure, leaves), *self.constants, copy=True)

    def measure(self, params: Params, context: int) -> Dimensions:
        """Run the module once to find its dimensions, and raise if it would not work on packed rows."""
        calls: list[_AttendCall] = []

        def run(params: Params, tokens: Array) -> tuple[Array, list[Array]]:
            keys: list[Array] = []  # Returning the keys shows whether they can leave the module, as the KV cache needs.

            def attend_to_self(q: Array, k: Array, v: Array, *, window: int | None = None) -> Array:
                calls.append(_AttendCall(q.shape[2:], k.shape[2:], v.shape[2:], window))
                keys.append(k)
                return v.repeat(q.shape[2] // v.shape[2], 2)

            return self.build(params)(tokens, tokens, attend_to_self), keys

        try:
            rotated_rows = jnp.array([[0, 1, 2], [2, 0, 1]])
            hidden = np.asarray(jax.jit(run)(params, rotated_rows)[0], np.float32)
            logits_jaxpr = jax.make_jaxpr(lambda params, hidden: self.build(params).logits(hidden))(params, hidden)
        except jax.errors.UnexpectedTracerError as error:
            raise ConfigError(
                "The module calls `attend` inside a transformation such as nnx.remat or nnx.scan, from which its keys "
                "and values cannot be cached. Call `attend` outside the transformation. The code before and after the "
                "call may stay inside."
            ) from error
        except Exception as error:  # The user's code may raise anything.
            raise ConfigError(
                f"The module raised {summary(error)} when called as (tokens, positions, attend). "
                "See examples/nnx_model.py for a module that works."
            ) from error

        # Without attention, a token's result must not depend on its neighbours or on its index in the row.
        independent = np.allclose(np.roll(hidden[0], 1, 0), hidden[1], atol=1e-2 * np.abs(hidden).max())
        if not independent or not calls:
            raise ConfigError(
                "The module would not work with sequence packing: its tokens must interact only through `attend`, and "
                "it must take their positions from `positions`. Replace its own attention by attend(q, k, v). "
                "Recurrence and convolution are not supported."
            )
        first = calls[0]
        layers_agree = all((call.q, call.k, call.v) == (first.q, first.k, first.v) for call in calls)
        if not layers_agree or first.k != first.v or first.q[1:] != first.k[1:]:
            raise ConfigError(
                f"The module calls attend with heads of shapes {[call[:3] for call in calls]}, listed as q, k and v "
                "for each layer, but the KV cache has one shape. Use the same shapes in every layer, with one head "
                "size and as many value heads as key heads."
            )

        used = {id(variable) for equation in logits_jaxpr.eqns for variable in equation.invars}
        inputs = zip(sorted(params), logits_jaxpr.jaxpr.invars, strict=False)
        self.head = [name for name, variable in inputs if id(variable) in used]
        heads, head_size = first.q
        attention = Attention(heads=heads, kv_heads=first.k[0], head_size=head_size, scale=head_size**-0.5)
        mlp = Dense(4 * hidden.shape[-1])  # This guess is used only to estimate memory.
        return Dimensions(
            vocab=logits_jaxpr.out_avals[0].shape[-1],
            width=hidden.shape[-1],
            context=context,
            layers=tuple(Layer(attention.replace(window=call.window), mlp) for call in calls),
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class NnxNetwork(Network):
    """A network that runs a user's NNX module, and supplies the module's `attend` function."""

    blueprint: Blueprint

    def table(self) -> Table:
        """Return the flat table of the module's parameters."""
        return self.blueprint.table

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
        """Run the module on packed rows [R, L]. It has no experts, adapter or vision tower, so the rest is ignored."""
        attend = packed_attention(positions, end, self.mesh, self.attention, None)
        windows = (attention.window for attention in self.architecture.attentions)
        mixes = [functools.partial(attend, window=None if window is None else jnp.int32(window)) for window in windows]
        hidden = self._run(self._gathered(weights), tokens, positions, mixes, lambda heads: heads)
        return ForwardResult(constrain(hidden, self.mesh, "rows length"))

    def step(
        self, weights: Params, tokens: Array, positions: Array, mixes: Sequence[Mix], images: ImageInputs | None = None
    ) -> ForwardResult:
        """Run the module on the sampler's tokens. The module sees each token as a row of length 1."""
        shape = (tokens.size, 1)

        def to_sampler_layout(array: Array) -> Array:
            return array.reshape(*tokens.shape, *array.shape[2:])

        hidden = self._run(weights, tokens.reshape(shape), positions.reshape(shape), mixes, to_sampler_layout)
        return ForwardResult(to_sampler_layout(hidden))

    def head(self, weights: Params) -> Params:
        """Return the parameters that the module's `logits` reads."""
        return {name: weights[name] for name in self.blueprint.head}

    def logits(self, head: Params, hidden: Array) -> Array:
        """Return the module's logits [..., V] for `hidden` [..., width], with inputs and result in float32."""
        head, hidden = jax.tree.map(lambda array: array.astype(jnp.float32), (head, hidden))
        return self.blueprint.build(head).logits(hidden).astype(jnp.float32)

    def decoding_weights(self, weights: Params, run: Run = run_now) -> Params:
        """Return all the parameters, cast and all-gathered."""
        return run(NnxNetwork._gathered, self, weights)

    @functools.partial(jax.jit, static_argnums=0)
    def _gathered(self, weights: Params) -> Params:
        return jax.tree.map(self.gather, weights, self.table())

    def _run(
        self,
        weights: Params,
        tokens: Array,
        positions: Array,
        mixes: Sequence[Mix],
        reshape: Callable[[Array], Array],
    ) -> Array:
        """Return the module's hidden states. `reshape` lays q, k and v out for `mixes`."""
        layers = zip(self.architecture.attentions, mixes, strict=True)

        def attend(q: Array, k: Array, v: Array, *, window: int | None = None) -> Array:
            attention, mix = next(layers)
            scaled, k, v = (reshape(heads).astype(self.dtype) for heads in (q * attention.scale, k, v))
            return mix(*attention.group_heads(scaled, k, v, self.mesh), None).reshape(q.shape).astype(q.dtype)

        return self.blueprint.build(weights)(tokens, positions, attend)


def _flatten(state: nnx.State) -> Params:
    """Return the state's leaves, in order, under names such as blocks.0.up.kernel."""
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path[:-1], simple=True, separator="."): leaf for path, leaf in leaves}


def _table_entry(name: str, shape: tuple[int, ...]) -> Weight:
    """Describe one parameter. A matrix is sharded along its longest axis, and a vector is replicated."""
    axes = ["_"] * len(shape)
    if len(shape) > 1:
        axes[int(np.argmax(shape))] = "embed"
    return Weight(name, shape, " ".join(axes))
