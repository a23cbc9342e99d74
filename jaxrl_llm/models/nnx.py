"""A user's Flax NNX module as a network. docs/reference/models.md says what the module must offer."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxrl_llm.errors import ConfigError, summary
from jaxrl_llm.models.architecture import Dimensions, Table, Weight
from jaxrl_llm.models.attention import grouped, key_heads, packed_attention
from jaxrl_llm.models.network import Attend, Network, Params, Pass, Run, run_now
from jaxrl_llm.models.sharding import constrain


class Blueprint:
    """A module less its parameters. Other variables are constants, and dropout is off."""

    def __init__(self, graph: Any, state: Any, constants: Any) -> None:
        self.graph, self.structure, self.constants = graph, jax.tree.structure(state), constants
        self.table = {name: _weight(name, leaf.shape) for name, leaf in _flat(state).items()}
        self.head: list[str] = []  # the parameters that `logits` reads

    @classmethod
    def of(cls, module: nnx.Module) -> tuple["Blueprint", Params]:
        if not isinstance(module, nnx.Module) or not callable(module) or not hasattr(module, "logits"):
            raise ConfigError(
                f"{type(module).__name__} must be an nnx.Module with __call__(tokens, positions, attend), which "
                "returns hidden states, and logits(hidden). examples/nnx_model.py has one."
            )
        module = nnx.clone(module)
        module.eval()
        graph, state, *constants = nnx.split(module, nnx.Param, ...)
        return cls(graph, state, constants), _flat(state)

    def build(self, params: Params) -> Any:
        """The module. What `params` lacks must go unread."""
        leaves = [params[name] if name in params else jnp.zeros(weight.shape) for name, weight in self.table.items()]
        return nnx.merge(self.graph, jax.tree.unflatten(self.structure, leaves), *self.constants, copy=True)

    def measure(self, params: Params, context: int) -> Dimensions:
        """Run the module once, to learn its sizes and to see that it keeps to the contract."""
        calls: list[tuple] = []

        def run(params: Params, tokens: Array) -> tuple[Array, list[Array]]:
            def alone(q: Array, k: Array, v: Array, *, window: int | None = None) -> Array:
                calls.append((q.shape[2:], k.shape[2:], v.shape[2:], window))
                cached.append(k)
                return v.repeat(q.shape[2] // v.shape[2], 2)

            cached: list[Array] = []
            return self.build(params)(tokens, tokens, alone), cached

        try:  # without attention, a token's result must not depend on its neighbours or on its place in the row
            hidden = np.asarray(jax.jit(run)(params, jnp.array([[0, 1, 2], [2, 0, 1]]))[0], np.float32)
            program = jax.make_jaxpr(lambda p, h: self.build(p).logits(h))(params, hidden)
        except jax.errors.UnexpectedTracerError as error:
            raise ConfigError(
                "The module calls `attend` inside a transformation such as nnx.remat or nnx.scan, from which its keys "
                "and values cannot be cached. Call it outside; what comes before and after it may stay inside."
            ) from error
        except Exception as error:  # the user's code
            raise ConfigError(
                f"The module raised {summary(error)} when called as (tokens, positions, attend)."
            ) from error
        if not np.allclose(np.roll(hidden[0], 1, 0), hidden[1], atol=1e-2 * np.abs(hidden).max()) or not calls:
            raise ConfigError(
                "The module's tokens must meet only through `attend`, and it must take their places from `positions`. "
                "Replace its own attention by attend(q, k, v); recurrence and convolution are not supported."
            )
        (queries, keys, values, _), read = calls[0], {id(v) for step in program.eqns for v in step.invars}
        if any(call[:3] != calls[0][:3] for call in calls) or keys != values or queries[1:] != keys[1:]:
            raise ConfigError(f"The module calls attend with heads of shapes {calls}. Use one size in every layer.")
        self.head = [name for name, v in zip(sorted(params), program.jaxpr.invars, strict=False) if id(v) in read]
        return Dimensions(
            vocab=program.out_avals[0].shape[-1],
            width=hidden.shape[-1],
            mlp=4 * hidden.shape[-1],  # only for estimates of memory
            heads=queries[0],
            kv_heads=keys[0],
            head_size=queries[1],
            context=context,
            windows=tuple(call[3] for call in calls),
        )


def _flat(state: Any) -> Params:
    """By names such as blocks.0.up.kernel, in the order of the state's leaves."""
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path[:-1], simple=True, separator="."): leaf for path, leaf in leaves}


def _weight(name: str, shape: tuple[int, ...]) -> Weight:
    """A matrix is stored split along its longest axis."""
    split = int(np.argmax(shape)) if len(shape) > 1 else None
    return Weight(name, shape, " ".join("embed" if axis == split else "_" for axis in range(len(shape))))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Wrapped(Network):
    blueprint: Blueprint

    def table(self) -> Table:
        return self.blueprint.table

    def hidden(
        self,
        weights: Params,
        tokens: Array,
        positions: Array,
        end: Array,
        routes: Array | None = None,
        load: Array | None = None,
    ) -> Pass:
        attention = packed_attention(positions, end, self.mesh, self.attention, None)

        def attend(window: int | None, q: Array, k: Array, v: Array) -> tuple[Array, Any]:
            return attention(q, k, v, None if window is None else jnp.int32(window)), None

        attends = [functools.partial(attend, window) for window in self.architecture.windows]
        hidden, _ = self._run(self._gathered(weights), tokens, positions, attends, lambda x: x)
        return Pass(constrain(hidden, self.mesh, "rows length"), None)

    def step(self, weights: Params, tokens: Array, positions: Array, attends: Sequence[Attend]) -> Pass:
        rows = (tokens.size, 1)  # the module sees each token as a row

        def by_slot(x: Array) -> Array:
            return x.reshape(*tokens.shape, *x.shape[2:])

        hidden, cache = self._run(weights, tokens.reshape(rows), positions.reshape(rows), attends, by_slot)
        return Pass(by_slot(hidden), cache)

    def head(self, weights: Params) -> Params:
        return {name: weights[name] for name in self.blueprint.head}

    def logits(self, head: Params, hidden: Array) -> Array:
        head, hidden = jax.tree.map(lambda x: x.astype(jnp.float32), (head, hidden))
        return self.blueprint.build(head).logits(hidden).astype(jnp.float32)

    def decoding_weights(self, weights: Params, run: Run = run_now) -> Params:
        return run(Wrapped._gathered, self, weights)

    @functools.partial(jax.jit, static_argnums=0)
    def _gathered(self, weights: Params) -> Params:
        return jax.tree.map(self.gather, weights, self.table())

    def _run(
        self,
        weights: Params,
        tokens: Array,
        positions: Array,
        attends: Sequence[Attend],
        shaped: Callable[[Array], Array],
    ) -> tuple[Array, list[Any]]:
        caches: list[Any] = []

        def attend(q: Array, k: Array, v: Array, *, window: int | None = None) -> Array:
            scaled, k, v = (shaped(x).astype(self.dtype) for x in (q * q.shape[-1] ** -0.5, k, v))
            attended, cache = attends[len(caches)](*grouped(scaled, k, v, key_heads(self.architecture, self.mesh)))
            caches.append(cache)
            return attended.reshape(q.shape).astype(q.dtype)

        return self.blueprint.build(weights)(tokens, positions, attend), caches
