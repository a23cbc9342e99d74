"""A dropless mixture of experts: each token meets every expert that it chose, however uneven the choices.

Devices along `expert` see each other's tokens, apply the experts that they hold, and add their results.
Axes: T tokens, A experts chosen per token, E experts. A visit is one token's to one expert.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from jaxrl_llm.models.grouped import Experts, grouped_mlp
from jaxrl_llm.models.products import through_forward_rules
from jaxrl_llm.models.scatter import add_rows
from jaxrl_llm.models.sharding import GATHERED, constrain, per_device, sharding
from jaxrl_llm.models.tuning import tuning

Mlp = Callable[[Array, Experts, Array], Array]  # `grouped_mlp`, with its settings
_VISITING = {**GATHERED, "rows": ("data", "fsdp")}
_HEADROOM = 1.25  # over a device's even share of the visits, so that one turn is usually enough


def mix(
    x: Array,
    chosen: Array,
    gates: Array,
    weights: Experts,
    activation: Callable[[Array], Array],
    mesh: Mesh,
    gpu_kernel: bool = False,
) -> Array:
    """The sum of the chosen experts' MLPs on x [R, ..., width], weighted by `gates` [R, ..., A]."""
    mlp = functools.partial(grouped_mlp, activation=activation, ragged=tuning(mesh).ragged_rows, gpu_kernel=gpu_kernel)

    def local(x: Array, chosen: Array, gates: Array, *held: Array) -> Array:
        count, flat, gates = len(held[0]), x.reshape(-1, x.shape[-1]), gates.reshape(-1, gates.shape[-1])
        chosen = chosen.reshape(-1) - (count * jax.lax.axis_index("expert") if count < len(weights[0]) else 0)
        chosen = jnp.where((chosen >= 0) & (chosen < count), chosen, count)  # other devices' visits sort last
        order, sizes = jnp.argsort(chosen), (chosen[:, None] == jnp.arange(count)).sum(0)
        if count == len(weights[0]):
            mixed = _at_once(mlp, flat, gates, held, order, sizes)
        else:
            size = int(_HEADROOM * len(order) * count / len(weights[0])) // 8 * 8 + 8
            mixed = _in_turns(mlp, size, flat, gates, held, jnp.pad(order, (0, -len(order) % size)), sizes)
        return mixed.astype(x.dtype).reshape(1, *x.shape)

    if mesh.size == 1:
        return local(x, chosen, gates, *weights)[0]
    tokens = sharding(mesh, "rows length", x.shape, _VISITING).spec
    experts, _, inner = widening = sharding(mesh, "experts _ mlp", weights[0].shape).spec
    parts = PartitionSpec(tuple(axis for axis in (experts, inner) if axis) or None, *tokens)
    spread = per_device(local, mesh, (tokens,) * 3 + (widening, widening, PartitionSpec(experts, inner)), parts)
    inputs = (constrain(array, mesh, "rows length") for array in (x, chosen, gates))
    return constrain(spread(*inputs, *weights).sum(0), mesh, "rows length")


def _at_once(mlp: Mlp, x: Array, gates: Array, weights: Experts, order: Array, sizes: Array) -> Array:
    back = jnp.argsort(order)
    rows = mlp(_permute(x.repeat(gates.shape[1], 0), order, back), weights, sizes)
    return (_permute(rows, back, order).reshape(*gates.shape, -1) * gates[..., None]).sum(1)


@jax.custom_vjp
def _permute(rows: Array, order: Array, back: Array) -> Array:
    """With the inverse at hand, the backward pass is a gather too, and not a scatter."""
    return rows.at[order].get(mode="promise_in_bounds")


_permute.defvjp(
    lambda rows, order, back: (_permute.fun(rows, order, back), (order, back)),
    lambda saved, d_rows: (_permute.fun(d_rows, saved[1], saved[0]), None, None),
)


# A device that holds some of the experts could be sent every visit, but room for that would make every layer as
# slow as the worst. So it takes `size` visits a turn, for as many turns as it needs. JAX cannot reverse such a loop.


def _turn(mlp: Mlp, size: int, turn: Array, order: Array, sizes: Array) -> tuple[Array, Callable]:
    """A turn's visits, and the function from their rows and gates, and the weights, to their results."""
    within = jnp.diff(jnp.clip(sizes.cumsum() - turn * size, 0, size), prepend=0)

    def results(rows: Array, gates: Array, weights: Experts) -> Array:
        return gates[:, None] * mlp(rows, weights, within)

    return jax.lax.dynamic_slice_in_dim(order, turn * size, size), results


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _in_turns(mlp: Mlp, size: int, x: Array, gates: Array, weights: Experts, order: Array, sizes: Array) -> Array:
    def step(turn: Array, total: Array) -> Array:
        visits, results = _turn(mlp, size, turn, order, sizes)
        tokens = visits // gates.shape[1]
        return add_rows(total, tokens, through_forward_rules(results, x[tokens], gates.ravel()[visits], weights))

    return jax.lax.fori_loop(0, -(-sizes.sum() // size), step, jnp.zeros(x.shape))


def _backward(mlp: Mlp, size: int, inputs: tuple, d_total: Array) -> tuple:
    x, gates, weights, order, sizes = inputs

    def step(turn: Array, totals: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
        visits, results = _turn(mlp, size, turn, order, sizes)
        tokens = visits // gates.shape[1]
        d_rows, d_gates, d_weights = jax.vjp(results, x[tokens], gates.ravel()[visits], weights)[1](d_total[tokens])
        return (
            add_rows(totals[0], tokens, d_rows),
            add_rows(totals[1], visits, d_gates),
            jax.tree.map(jnp.add, totals[2], d_weights),
        )

    zeros = jnp.zeros(x.shape), jnp.zeros(gates.size), jax.tree.map(jnp.zeros_like, weights)
    d_x, d_gates, d_weights = jax.lax.fori_loop(0, -(-sizes.sum() // size), step, zeros)
    return d_x.astype(x.dtype), d_gates.reshape(gates.shape), d_weights, None, None


_in_turns.defvjp(lambda *inputs: (_in_turns.fun(*inputs), inputs[2:]), _backward)
