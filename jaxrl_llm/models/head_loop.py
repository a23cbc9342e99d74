"""The head's loop over chunks of tokens, inside which no weight or gradient moves between devices.

The heads are gathered once, before the loop. Each device sums its own tokens' gradient of them in float32, and the
devices' sums are reduced and scattered once, after the loop. Only `tensor` talks inside it, a few numbers a token.

Axes: R rows, D devices that split them, M targets in a row, C of them in a chunk.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.models.network import Network, Params
from jaxrl_llm.models.products import through_forward_rules
from jaxrl_llm.models.sharding import GATHERED, constrain, sharding
from jaxrl_llm.models.tables import Weight

Outputs = dict[str, Array]
Heads = dict[str, Params]


@dataclasses.dataclass(frozen=True, eq=False)
class HeadLoop:
    """Runs a function of the heads on rows that are split over devices.

    Attributes:
        chunk: From gathered heads, one device's hidden states [rows, C, width] and its labels, to [rows, C] by name.
        networks: The owner of each head, by the head's name. "own" is the network that is being read.
    """

    chunk: Callable[[Heads, Array, Array], Outputs]
    networks: dict[str, Network]

    def at_once(self, heads: Heads, hidden: Array, labels: Array) -> Outputs:
        """Return the outputs [R, M] with no loop, keeping the logits for the backward pass."""
        return _outputs(self, _gathered(self, heads), hidden, labels)

    def in_chunks(self, size: int, heads: Heads, hidden: Array, labels: Array, turns: Array) -> Outputs:
        """Return the outputs [R, M] of the first `turns` chunks of `size` targets, and zeros after them."""
        return _chunked(self, size, heads, hidden, labels, turns)


def _each_weight(loop: HeadLoop, function: Callable[[Network, Array, Weight], Array], heads: Heads) -> Heads:
    def of_head(network: Network, head: Params) -> Params:
        return {name: function(network, array, network.table()[name]) for name, array in head.items()}

    return {name: of_head(loop.networks[name], head) for name, head in heads.items()}


def _gathered(loop: HeadLoop, heads: Heads) -> Heads:
    return _each_weight(loop, Network.gather, heads)


def _devices(loop: HeadLoop, rows: int) -> tuple[int, Any]:
    """Return D, and the mesh axes that those devices lie along."""
    where = sharding(loop.networks["own"].mesh, "stretches", (rows,))
    return rows // where.shard_shape((rows,))[0], where.spec[0]


def _by_device(loop: HeadLoop, function: Callable[..., Any], *arrays: Any) -> Any:
    """Apply `function` to each device's rows of the arrays [R, ...]. Its results gain a first axis, D, if D > 1."""
    count, axes = _devices(loop, len(arrays[0]))
    if count == 1:
        return function(*arrays)
    shares = jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:]), arrays)
    return jax.vmap(function, spmd_axis_name=axes)(*shares)


def _outputs(loop: HeadLoop, gathered: Heads, hidden: Array, labels: Array) -> Outputs:
    outputs = _by_device(loop, functools.partial(loop.chunk, gathered), hidden, labels)
    return {name: x.reshape(labels.shape) for name, x in outputs.items()}


# Only the chunks that hold a target are computed, so that their number needs no bucket. JAX cannot reverse a
# loop of unknown length, so the backward pass is a second loop, which recomputes each chunk's logits.
# The forward rule calls no function with a custom gradient, so that forward mode can differentiate the gradient.


def _cut(tree: Any, turn: Array | int, size: int) -> Any:
    return jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, turn * size, size, 1), tree)


def _paste(tree: Any, part: Any, turn: Array, size: int) -> Any:
    return jax.tree.map(lambda x, y: jax.lax.dynamic_update_slice_in_dim(x, y, turn * size, 1), tree, part)


def _forward_loop(
    outputs_of: Callable[..., Outputs], size: int, gathered: Heads, hidden: Array, labels: Array, turns: Array
) -> Outputs:
    def step(turn: Array, outputs: Outputs) -> Outputs:
        return _paste(outputs, outputs_of(gathered, *_cut((hidden, labels), turn, size)), turn, size)

    names = jax.eval_shape(outputs_of, gathered, *_cut((hidden, labels), 0, size))
    return jax.lax.fori_loop(0, turns, step, {name: jnp.zeros(labels.shape) for name in names})


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _chunked(loop: HeadLoop, size: int, heads: Heads, hidden: Array, labels: Array, turns: Array) -> Outputs:
    return _forward_loop(functools.partial(_outputs, loop), size, _gathered(loop, heads), hidden, labels, turns)


def _remember(loop: HeadLoop, size: int, heads: Heads, *inputs: Array) -> tuple[Outputs, tuple]:
    outputs_of = functools.partial(_outputs, loop)
    if any(network.dtype != "float32" for network in loop.networks.values()):
        outputs_of = functools.partial(through_forward_rules, outputs_of)
    gathered = _gathered(loop, heads)
    return _forward_loop(outputs_of, size, gathered, *inputs), (heads, gathered, *inputs)


def _backward(loop: HeadLoop, size: int, saved: tuple, d_outputs: Outputs) -> tuple:
    heads, gathered, hidden, labels, turns = saved
    count, _ = _devices(loop, len(hidden))

    def pull(hidden: Array, labels: Array, d_outputs: Outputs) -> tuple[Heads, Array]:
        return jax.vjp(lambda heads, hidden: loop.chunk(heads, hidden, labels), gathered, hidden)[1](d_outputs)

    def on_its_device(network: Network, sums: Array, weight: Weight) -> Array:
        return sums if count == 1 else constrain(sums, network.mesh, f"stretches {weight.axes}", GATHERED)

    def scattered(network: Network, sums: Array, weight: Weight) -> Array:
        return sums if count == 1 else constrain(sums.sum(0), network.mesh, weight.axes)

    def step(turn: Array, totals: tuple[Heads, Array]) -> tuple[Heads, Array]:
        d_heads, d_hidden = _by_device(loop, pull, *_cut((hidden, labels, d_outputs), turn, size))
        sums = _each_weight(loop, on_its_device, jax.tree.map(jnp.add, totals[0], d_heads))
        return sums, _paste(totals[1], d_hidden.reshape(len(hidden), size, -1), turn, size)

    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape if count == 1 else (count, *x.shape)), heads)
    start = _each_weight(loop, on_its_device, zeros), jnp.zeros_like(hidden)
    sums, d_hidden = jax.lax.fori_loop(0, turns, step, start)
    d_heads = jax.tree.map(lambda d, x: d.astype(x.dtype), _each_weight(loop, scattered, sums), heads)
    return d_heads, d_hidden, None, None


_chunked.defvjp(_remember, _backward)
