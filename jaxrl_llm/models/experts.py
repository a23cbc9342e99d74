"""Which experts a token goes to. Axes: T tokens, A experts chosen per token, E experts.

Experts' MLPs on rows that are sorted by expert: `sizes` says how many each has. Rows past them all give zeros.

A dropless mixture of experts: each token meets every expert that it chose, however uneven the choices.

Devices along `expert` see each other's tokens, apply the experts that they hold, and add their results.
Axes: T tokens, A experts chosen per token, E experts. A visit is one token's to one expert.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from jaxrl_llm.models.architecture import Dimensions
from jaxrl_llm.models.array_ops import add_rows, contract, precision, take_rows, through_forward_rules
from jaxrl_llm.models.network import Network
from jaxrl_llm.models.sharding import GATHERED, constrain, per_device, sharding
from jaxrl_llm.models.tuning import first_device, is_hopper, platform, tuning

UNROUTED = -1  # in place of a token's choices: the router decides


def route_dtype(dimensions: Dimensions) -> np.dtype:
    """The smallest that holds every expert's number, since a batch's routes outweigh the rest of it."""
    return np.min_scalar_type(-dimensions.experts)


def route(logits: Array, count: int, normalise: bool, replay: Array | None) -> tuple[Array, Array, Array]:
    """The chosen experts [..., A], their gates, and the router's whole distribution [..., E].

    Replay fixes the choices only. The gates are still the router's, which so goes on learning.
    """
    shares = jax.nn.softmax(logits)
    chosen = jax.lax.top_k(jax.lax.stop_gradient(logits), count)[1]
    if replay is not None:
        chosen = jnp.where(replay == UNROUTED, chosen, replay)
    picked = chosen[..., None] == jnp.arange(logits.shape[-1])
    gates = jnp.where(picked, (logits if normalise else shares)[..., None, :], 0).sum(-1)
    return chosen, jax.nn.softmax(gates) if normalise else gates, shares


def expert_load(routes: np.ndarray, experts: int) -> np.ndarray:
    """[layers, E]: each expert's share of the choices in routes [T, layers, A]."""
    counts = np.stack([np.bincount(layer[layer != UNROUTED], minlength=experts) for layer in routes.swapaxes(0, 1)])
    return (counts / np.maximum(counts.sum(-1, keepdims=True), 1)).astype(np.float32)


Experts = tuple[Array, ...]  # gate, up and down, each [experts, in, out]
GPU_KERNEL = "ragged_dot (Tokamax, Mosaic GPU)"
TILES = "tiles (plain XLA)"
_GPU_MULTIPLE = 64  # of which the kernel's matrices must have their sides


def experts_choice(network: Network) -> tuple[str, str | None]:
    """Return the name of the experts' grouped matmul and, if an accelerator gets the slow one, the reason."""
    if not network.architecture.experts:
        return "none", None
    if platform(network.mesh) == "tpu":
        return "ragged_dot (XLA)", None
    if platform(network.mesh) == "cpu":
        return TILES, None
    obstacle = _gpu_obstacle(network)
    return TILES if obstacle else GPU_KERNEL, obstacle


def _gpu_obstacle(network: Network) -> str | None:
    """Return why a GPU cannot use Tokamax's kernel, or None if it can."""
    a, mesh = network.architecture, network.mesh
    (mlp,) = sharding(mesh, "mlp", (a.mlp,), GATHERED).shard_shape((a.mlp,))
    if not is_hopper(mesh):
        kind = first_device(mesh).device_kind
        return f"Tokamax's grouped matmul has a gradient only on Hopper GPUs, and this device is {kind}."
    if network.attention == "blockwise":
        return "model.attention is set to blockwise, which keeps the experts in plain XLA too."
    if network.dtype != "bfloat16":
        return f"Tokamax's grouped matmul computes in bfloat16, and the model's dtype is {network.dtype}."
    if a.width % _GPU_MULTIPLE or mlp % _GPU_MULTIPLE:
        return (
            f"A device's share of an expert is {a.width} by {mlp}, "
            f"and Tokamax's grouped matmul needs multiples of {_GPU_MULTIPLE}."
        )
    try:  # and before any program is traced, since the import adds to the keys of JAX's caches
        importlib.import_module("tokamax")
    except ImportError as error:
        return f"The tokamax package cannot be imported ({error}). Run: pip install 'jaxrl-llm[cuda]'"
    return None


def grouped_mlp(
    rows: Array, weights: Experts, sizes: Array, activation: Callable[[Array], Array], ragged: float, gpu_kernel: bool
) -> Array:
    """Apply each row's expert: by the GPU's kernel, by XLA's `ragged_dot` for up to `ragged` rows, or else in tiles.

    Except on a TPU, XLA computes `ragged_dot` as every row by every expert.
    """
    live = (jnp.arange(len(rows)) < sizes.sum())[:, None]

    def mlp(product: Callable[[Array, Array], Array], x: Array) -> Array:
        return product(activation(product(x, weights[0])) * product(x, weights[1]), weights[2])

    def ragged_product(x: Array, weight: Array) -> Array:
        """Rows in no group would come out undefined, in the backward pass too."""
        x = jnp.where(live, x, 0)
        if not gpu_kernel:
            return jnp.where(live, jax.lax.ragged_dot(x, weight, sizes, precision(weight)), 0)
        from jaxrl_llm.models.experts_gpu import ragged_dot  # Tokamax is optional, and slow to import

        return jnp.where(live, ragged_dot(x, weight, sizes), 0)

    if gpu_kernel or len(rows) <= ragged:
        return mlp(ragged_product, rows)
    owners, sources, places = _tiles(sizes, len(rows))

    def tiled_product(x: Array, weight: Array) -> Array:
        return contract("tni,tio->tno", x, take_rows(weight, owners)).astype(rows.dtype)

    tiled = mlp(tiled_product, take_rows(rows, sources))
    return jnp.where(live, take_rows(tiled.reshape(-1, rows.shape[1]), places), 0)


def _tiles(sizes: Array, count: int) -> tuple[Array, Array, Array]:
    """Pad each expert's rows to whole tiles of the mean size, which at most doubles them, however uneven they are.

    Returns each tile's expert, the row for each place in each tile, and each row's place.
    """
    size = -(-count // (8 * len(sizes))) * 8
    spans, rows = -(-sizes // size), jnp.arange(count)
    shifts = size * (spans.cumsum() - spans) - (sizes.cumsum() - sizes)  # from an expert's rows to their places

    def owner(index: Array, counts: Array) -> Array:
        return (index[:, None] >= counts.cumsum()[:-1]).sum(1)

    owners = owner(jnp.arange(count // size + len(sizes)), spans)
    sources = jnp.arange(len(owners) * size).reshape(-1, size) - shifts[owners, None]
    return owners, jnp.clip(sources, 0, count - 1), jnp.minimum(rows + shifts[owner(rows, sizes)], sources.size - 1)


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
