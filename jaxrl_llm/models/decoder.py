"""The decoder of every family: pure functions of a plain pytree of weights. A step runs if its weight is there.

How a model is computed: choices that change speed, memory and rounding, and not what it means.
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
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh

from jaxrl_llm.errors import ConfigError, suggest
from jaxrl_llm.models import costs, experts
from jaxrl_llm.models import experts as routing
from jaxrl_llm.models.architecture import JOINED, Architecture, Dimensions, Table, weight_table
from jaxrl_llm.models.array_ops import Tokens, contract, soft_cap, take_rows
from jaxrl_llm.models.attention import KERNELS, grouped, key_heads, packed_attention
from jaxrl_llm.models.blockwise_attention import NO_WINDOW
from jaxrl_llm.models.costs import capacity
from jaxrl_llm.models.experts import GPU_KERNEL, experts_choice
from jaxrl_llm.models.network import Attend, Network, Params, Pass, Run, run_now
from jaxrl_llm.models.rope import Rotation, rotate
from jaxrl_llm.models.sharding import GATHERED, constrain
from jaxrl_llm.models.tuning import default_attention, platform, tuning

# Beside each layer's input, "light" keeps the products' results and recomputes only the cheap steps between them.
REMAT = {
    "light": jax.checkpoint_policies.save_only_these_names("attention", "product"),
    "full": jax.checkpoint_policies.nothing_saveable,
}
_ACTIVATIONS = {"silu": jax.nn.silu, "gelu": jax.nn.gelu}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Decoder(Network):
    architecture: Architecture

    def table(self) -> Table:
        table = weight_table(self.architecture)
        if self.heads is None:
            return table
        own = {name: weight for name, weight in table.items() if not (self.classifies and name == "head")}
        return own | self.heads.table(self.architecture)

    def hidden(
        self,
        weights: Params,
        tokens: Array,
        positions: Array,
        end: Array,
        routes: Array | None = None,
        load: Array | None = None,
    ) -> Pass:
        a = self.architecture
        attention = packed_attention(positions, end, self.mesh, self.attention, a.attention_cap)
        ropes = list(dict.fromkeys(a.ropes))
        rotations = [rope.rotation(positions) for rope in ropes]

        def layer(x: Array, inputs: tuple) -> tuple[Array, Any]:
            stored, window, rope, replay, load = inputs
            rotation = jax.tree.map(lambda *each: jax.lax.select_n(rope, *each), *rotations) if ropes else None
            x, _, chosen, shares = self._layer(
                self._gather_layer(stored), x, rotation, lambda q, k, v: (attention(q, k, v, window), None), replay
            )
            return x, (chosen, None if load is None else a.experts * (shares * load).sum(-1))

        windows = np.array([window or NO_WINDOW for window in a.windows]) if any(a.windows) else None
        which = np.array([ropes.index(rope) for rope in a.ropes]) if ropes else None
        inputs = weights["layers"], windows, which, None if routes is None else jnp.moveaxis(routes, -2, 0), load
        layer = jax.checkpoint(layer, policy=REMAT[costs.remat(self, tokens.shape)], prevent_cse=False)
        x, (chosen, balance) = jax.lax.scan(
            layer, self._embed(weights, tokens, positions, self._look_up_stored), inputs
        )
        return Pass(
            self._norm(weights, "norm", x),
            None,
            None if chosen is None else jnp.moveaxis(chosen, 0, -2),
            None if balance is None else balance.mean(0),
        )

    def step(self, weights: Params, tokens: Array, positions: Array, attends: Sequence[Attend]) -> Pass:
        ropes = self.architecture.ropes
        rotations = {rope: rope.rotation(positions) for rope in dict.fromkeys(ropes)}
        x, caches, routes = self._embed(weights, tokens, positions, operator.getitem), [], []
        for number, (layer, attend) in enumerate(zip(weights["layers"], attends, strict=True)):
            x, cache, chosen, _ = self._layer(layer, x, rotations[ropes[number]] if ropes else None, attend, None)
            caches.append(cache)
            routes.append(chosen)
        return Pass(
            self._norm(weights, "norm", x), caches, jnp.stack(routes, -2) if self.architecture.experts else None
        )

    def head(self, weights: Params) -> Params:
        return {"embed": weights.get("head", weights["embed"])}

    def logits(self, head: Params, hidden: Array) -> Array:
        return soft_cap(self.over_vocabulary(head["embed"], hidden), self.architecture.logit_cap)

    def decoding_weights(self, weights: Params, run: Run = run_now) -> Params:
        """With one array per layer: a loop over stacked layers would copy each out again for every token."""
        outer = {name: array for name, array in weights.items() if name != "layers"}
        if self.mesh.size > 1 or self.dtype != "float32":
            outer = run(Decoder._gather_outer, self, outer)
        numbers = np.arange(self.architecture.layers, dtype=np.int32)
        return outer | {"layers": [run(Decoder._take_layer, self, weights["layers"], number) for number in numbers]}

    @functools.partial(jax.jit, static_argnums=0)
    def _gather_outer(self, outer: Params) -> Params:
        return {name: self.gather(array, self.table()[name]) for name, array in outer.items()}

    @functools.partial(jax.jit, static_argnums=0)
    def _take_layer(self, stacked: Params, number: Array) -> Params:
        layer = self._gather_layer({name: array[number] for name, array in stacked.items()})
        for name, parts in JOINED.items() if self.mesh.shape["tensor"] == 1 else ():  # fewer, larger products
            if parts[0] in layer:
                layer[name] = jnp.concatenate([layer.pop(part) for part in parts])
        return layer

    def _gather_layer(self, stored: Params) -> Params:
        table = self.table()["layers"] | self.trained_table()["layers"]
        layer = {name: self.gather(array, table[name]) for name, array in stored.items()}
        for name in (name for name in layer if name.startswith("expert_")):  # as ragged_dot reads them without a copy
            _, each, outputs, inputs = table[name].axes.split()
            layer[name] = constrain(layer[name].mT, self.mesh, f"{each} {inputs} {outputs}", GATHERED)
        return layer

    def _embed(
        self, weights: Params, tokens: Array, positions: Array, look_up: Callable[[Array, Array], Array]
    ) -> Array:
        x = look_up(weights["embed"], tokens).astype(self.dtype) * jnp.float32(self.architecture.embed_scale)
        x = x + look_up(weights["positions"], positions).astype(self.dtype) if "positions" in weights else x
        return constrain(x.astype(self.dtype), self.mesh, "rows length")

    def _look_up_stored(self, table: Array, ids: Array) -> Array:
        """Each device looks up its columns for all rows, and one exchange then gives it whole rows of its own."""
        stretches = ids.reshape(len(ids) * math.gcd(ids.shape[1], self.mesh.shape["sequence"]), -1)
        look_up = take_rows if platform(self.mesh) == "gpu" else operator.getitem  # whose gradient is added in place
        found = look_up(table, constrain(stretches, self.mesh, "copies"))
        found = constrain(found.astype(self.dtype), self.mesh, "copies _ embed")
        return constrain(found, self.mesh, "stretches").reshape(*ids.shape, -1)

    def _layer(
        self, weights: Params, x: Array, rotation: Rotation | None, attend: Attend, replay: Array | None
    ) -> tuple[Array, Any, Any, Any]:
        """One block on x [R, ..., width]. The learner and the sampler differ only in `attend`."""
        a, tokens = self.architecture, Tokens.of(x, self.mesh, self.dtype)
        project, norm = functools.partial(self._project, weights, tokens), functools.partial(self._norm, weights)

        def heads(name: str, y: Array) -> Array:
            return norm(f"{name}_norm", tokens.restore(y)).reshape(*x.shape[:-1], -1, a.head_size)

        def added(name: str, x: Array, y: Array) -> Array:
            return constrain(x + norm(f"{name}_post_norm", checkpoint_name(y, "product")), self.mesh, "rows length")

        qkv = checkpoint_name(project("qkv", tokens.flatten(norm("attention_norm", x))), "product")
        q, k, v = map(heads, "qkv", qkv)
        q, k = (rotate(q, rotation), rotate(k, rotation)) if rotation else (q, k)
        q, k = (q * jnp.float32(a.attention_scale)).astype(self.dtype), k.astype(self.dtype)
        attended, cache = attend(*grouped(q, k, v, key_heads(a, self.mesh)))
        x = added("attention", x, tokens.restore(*project("o", tokens.flatten(attended))))

        normed, activation, chosen, shares = norm("mlp_norm", x), _ACTIVATIONS[a.activation], None, None
        if a.experts:
            normed = constrain(normed, self.mesh, "rows length")
            logits = constrain(contract("...i,ei->...e", normed, weights["router"]), self.mesh, "rows length")
            chosen, gates, shares = routing.route(logits, a.active_experts, a.normalise_gates, replay)
            matrices = tuple(weights[f"expert_{name}"] for name in ("gate", "up", "down"))
            gpu_kernel = experts_choice(self)[0] == GPU_KERNEL
            y = experts.mix(normed, chosen, gates, matrices, activation, self.mesh, gpu_kernel)
            chosen = chosen.astype(routing.route_dtype(a))
        else:
            gated = "gate" in weights or "gate_up" in weights
            wide, *up = checkpoint_name(project("gate_up" if gated else "up", tokens.flatten(normed)), "product")
            y = tokens.restore(*project("down", activation(wide) * up[0] if gated else activation(wide)))
        return added("mlp", x, y), cache, chosen, shares

    def _project(self, weights: Params, tokens: Tokens, name: str, x: Array) -> list[Array]:
        """The product `name`, or each of those that it joins, with its bias and its adapter."""

        def finished(name: str, y: Array) -> Array:
            if f"{name}_bias" in weights:
                y += tokens.vector(weights[f"{name}_bias"])
            if self.lora and f"{name}_a" in weights:  # never merged here: bfloat16 would round it away
                y += self.lora.scale * tokens.product(weights[f"{name}_b"], tokens.product(weights[f"{name}_a"], x))
            return y

        a, parts = self.architecture, JOINED.get(name, (name,))
        if name in JOINED and name in weights:
            sizes = [a.heads * a.head_size] + [a.kv_heads * a.head_size] * 2 if name == "qkv" else [a.mlp] * 2
            whole = finished(name, tokens.product(weights[name], x))
            ys = list(jax.lax.split(whole, sizes, tokens.features % whole.ndim))
        else:
            ys = [tokens.product(weights[part], x) for part in parts]
        return [finished(part, y).astype(self.dtype) for part, y in zip(parts, ys, strict=True)]

    def _norm(self, weights: Params, name: str, x: Array) -> Array:
        """Over each stretch of the last axis that is as long as the weight. Without that weight it does nothing."""
        if name not in weights:
            return x
        kind, scale = self.architecture.norm, weights[name]
        leading = () if tuning(self.mesh).flat else x.shape[:-1]
        flat = x.astype(jnp.float32).reshape(*leading, -1, len(scale))
        flat = flat - flat.mean(-1, keepdims=True) if kind == "layer" else flat
        flat *= jax.lax.rsqrt(jnp.square(flat).mean(-1, keepdims=True) + self.architecture.norm_eps)
        flat *= 1 + scale if kind == "shifted" else scale
        return (flat + weights[f"{name}_bias"] if kind == "layer" else flat).astype(self.dtype).reshape(x.shape)


_CHOICES = {"dtype": ("float32", "bfloat16"), "attention": KERNELS, "remat": tuple(REMAT)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Compute:
    """How a model computes. None takes the hardware's default.

    Attributes:
        dtype: Of computation: `float32`, the default on a CPU, or `bfloat16`, the default elsewhere. See
            [precision](models.md#precision).
        attention: `flash`, the chip's [kernels](accelerator-kernels.md), the default on TPUs and Hopper GPUs; or
            `blockwise`, plain XLA, for a GPU's experts too. Both skip what the mask hides.
        remat: `light`, the default if it fits, keeps the products' results; `full` keeps each layer's input alone,
            for a third more arithmetic. See [memory](scale.md#memory).
    """

    dtype: str | None = None
    attention: str | None = None
    remat: str | None = None

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in (None, *choices):
                raise ConfigError(f"{name} is {value!r}, which is not supported. {suggest(value, choices)}")

    def settings(self, dimensions: Dimensions, mesh: Mesh) -> dict[str, Any]:
        """A network's fields."""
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
        return Decoder(**self.settings(architecture, mesh))

    def place(self, network: Network, mesh: Mesh) -> Network:
        """A loaded model's network on another mesh. It keeps what is not set here."""
        if self.remat and not isinstance(network, Decoder):
            raise ConfigError("model.remat is set, but a Flax NNX module's layers are its own. Leave it out.")
        kept = {name: getattr(self, name) or getattr(network, name) for name in _CHOICES}
        return dataclasses.replace(network, **self.settings(network.architecture, mesh) | kept)


def check_mesh(dimensions: Dimensions, mesh: Mesh, key: str) -> None:
    experts, tensor = mesh.shape["expert"], mesh.shape["tensor"]
    if (dimensions.experts or 1) % experts:
        raise ConfigError(
            f"{key}.expert is {experts}, but the model has {dimensions.experts or 'no'} experts. "
            f"Set it to {'a divisor of that' if dimensions.experts else 1}."
        )
    if dimensions.heads % tensor:
        message = "%s.tensor is %d, which does not divide the model's %d heads, so its devices will repeat attention."
        logging.getLogger(__name__).warning(message, key, tensor, dimensions.heads)
