"""The mixture-of-experts MLP: applying each token's chosen experts by grouped matmuls.

The mixture is dropless: every token goes through every expert that it chose, however uneven the choices are. With
expert parallelism, the devices along the `expert` mesh axis see each other's tokens, apply the experts that they hold,
and add their results.

Axes: T tokens, A experts chosen per token, E experts, N assignments. An assignment is one token's choice of one expert.
"""

import functools
import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from jaxrl_llm.models.array_ops import add_rows, contract, precision, take_rows, through_forward_rules
from jaxrl_llm.models.sharding import GATHERED, constrain, per_device, sharding
from jaxrl_llm.models.tuning import first_device, is_hopper, platform, tuning

if TYPE_CHECKING:
    from jaxrl_llm.models.architecture import Dimensions
    from jaxrl_llm.models.network import Network

UNROUTED = -1  # In place of a token's replayed choices, this lets the router decide.
GPU_KERNEL = "ragged_dot (Tokamax, Mosaic GPU)"
TILES = "tiles (plain XLA)"
_GPU_MULTIPLE = 64  # The sides of the GPU kernel's matrices must be multiples of this.
_TOKENS_GATHERED = {**GATHERED, "rows": ("data", "fsdp")}  # Under these rules, `expert` does not split the rows.
_HEADROOM = 1.25  # A chunk is this much larger than a device's even share, so that one chunk is usually enough.


class Linear(NamedTuple):
    """One projection of all the experts. The fields also serve as those arrays' partition specs."""

    matrix: Any  # [E, in, out]
    bias: Any = None  # [E, out]
    lora_a: Any = None  # [E, in, rank]
    lora_b: Any = None  # [E, rank, out] already multiplied by the adapter's scale


ExpertWeights = tuple[Linear, ...]  # The gate, up and down projections.
Activation = Callable[[Array, Array], Array]  # It takes the results of the gate and up projections.
_GroupedMlp = Callable[[Array, ExpertWeights, Array], Array]  # This is `grouped_mlp`, with its settings bound.


def route_dtype(dimensions: "Dimensions") -> np.dtype:
    """Return the smallest dtype that holds every expert's number. Routes take more memory than the rest of a batch."""
    return np.min_scalar_type(-dimensions.experts)


def expert_load(routes: np.ndarray, experts: int) -> np.ndarray:
    """Return each expert's share [layers, E] of the choices in `routes` [T, layers, A]."""
    counts = np.stack([np.bincount(layer[layer != UNROUTED], minlength=experts) for layer in routes.swapaxes(0, 1)])
    return (counts / np.maximum(counts.sum(-1, keepdims=True), 1)).astype(np.float32)


def mix(
    hidden: Array,
    chosen: Array,
    gates: Array,
    weights: ExpertWeights,
    activation: Activation,
    mesh: Mesh,
    gpu_kernel: bool = False,
) -> Array:
    """Return the sum of the `chosen` experts' MLPs on `hidden` [..., width], weighted by `gates` [..., A]."""
    mlp = functools.partial(grouped_mlp, activation=activation, ragged=tuning(mesh).ragged_rows, gpu_kernel=gpu_kernel)
    expert_count = len(weights[0].matrix)

    def mix_on_device(hidden: Array, chosen: Array, gates: Array, *local_weights: Linear) -> Array:
        local_count = len(local_weights[0].matrix)
        has_all_experts = local_count == expert_count
        tokens = hidden.reshape(-1, hidden.shape[-1])
        gates = gates.reshape(-1, gates.shape[-1])
        chosen = chosen.reshape(-1)
        chosen -= 0 if has_all_experts else local_count * jax.lax.axis_index("expert")
        # Assignments to other devices' experts sort last.
        chosen = jnp.where((chosen >= 0) & (chosen < local_count), chosen, local_count)
        order = jnp.argsort(chosen)
        sizes = (chosen[:, None] == jnp.arange(local_count)).sum(0)
        if has_all_experts:
            mixed = _mix_at_once(mlp, tokens, gates, local_weights, order, sizes)
        else:
            chunk_size = int(_HEADROOM * len(order) * local_count / expert_count) // 8 * 8 + 8
            order = jnp.pad(order, (0, -len(order) % chunk_size))
            mixed = _mix_in_chunks(mlp, chunk_size, tokens, gates, local_weights, order, sizes)
        return mixed.astype(hidden.dtype).reshape(1, *hidden.shape)

    if mesh.size == 1:
        return mix_on_device(hidden, chosen, gates, *weights)[0]
    token_spec = sharding(mesh, "rows length", hidden.shape, _TOKENS_GATHERED).spec
    expert_axis, _, mlp_axis = sharding(mesh, "experts _ mlp", weights[0].matrix.shape).spec
    whole = PartitionSpec(expert_axis)
    split_rows = PartitionSpec(expert_axis, mlp_axis)
    split_columns = PartitionSpec(expert_axis, None, mlp_axis)
    up_spec = Linear(matrix=split_columns, bias=split_rows, lora_a=whole, lora_b=split_columns)
    down_spec = Linear(matrix=split_rows, lora_a=split_rows, lora_b=whole)
    # Each device returns a partial sum, and a new first axis stacks the partial sums.
    summed_axes = tuple(axis for axis in (expert_axis, mlp_axis) if axis)
    out_spec = PartitionSpec(summed_axes or None, *token_spec)
    in_specs = (token_spec, token_spec, token_spec, up_spec, up_spec, down_spec)
    inputs = [constrain(array, mesh, "rows length") for array in (hidden, chosen, gates)]
    partial_sums = per_device(mix_on_device, mesh, in_specs, out_spec)(*inputs, *weights)
    return constrain(partial_sums.sum(0), mesh, "rows length")


def grouped_mlp(
    rows: Array,
    weights: ExpertWeights,
    sizes: Array,
    activation: Activation,
    ragged: float,
    gpu_kernel: bool,
) -> Array:
    """Apply each row's expert to `rows` [N, width], which are sorted by expert.

    `sizes` [E] says how many rows each expert has. Any rows after the last expert's give zeros.

    Without the GPU's kernel, up to `ragged` rows go through XLA's `ragged_dot`, and more rows go through batched
    matmuls on tiles. That is because, except on a TPU, `ragged_dot` multiplies every row by every expert.
    """
    in_group = (jnp.arange(len(rows)) < sizes.sum())[:, None]
    gate, up, down = weights

    def mlp(matmul: Callable[[Array, Array], Array], experts: Array, inputs: Array) -> Array:
        """Apply the MLP, given the index of the `experts` for the leading axes of `inputs`."""

        def project(inputs: Array, linear: Linear) -> Array:
            output = matmul(inputs, linear.matrix)
            if linear.bias is not None:
                output += take_rows(linear.bias, experts).astype(output.dtype)
            if linear.lora_a is not None:
                padding = -linear.lora_b.shape[1] % _GPU_MULTIPLE if gpu_kernel else 0
                low_rank = matmul(inputs, jnp.pad(linear.lora_a, ((0, 0), (0, 0), (0, padding))))
                output += matmul(low_rank, jnp.pad(linear.lora_b, ((0, 0), (0, padding), (0, 0))))
            return output

        return project(activation(project(inputs, gate), project(inputs, up)), down)

    def ragged_matmul(inputs: Array, weight: Array) -> Array:
        # Without these masks, the rows in no group would be undefined in both the result and the gradient.
        inputs = jnp.where(in_group, inputs, 0)
        if not gpu_kernel:
            return jnp.where(in_group, jax.lax.ragged_dot(inputs, weight, sizes, precision(weight)), 0)
        from jaxrl_llm.models.experts_gpu import ragged_dot  # Tokamax is optional, and slow to import.

        return jnp.where(in_group, ragged_dot(inputs, weight, sizes), 0)

    if gpu_kernel or len(rows) <= ragged:
        return mlp(ragged_matmul, _expert_of(jnp.arange(len(rows)), sizes), rows)
    tile_experts, slot_rows, row_slots = _tiles(sizes, len(rows))

    def tiled_matmul(inputs: Array, weight: Array) -> Array:
        return contract("tni,tio->tno", inputs, take_rows(weight, tile_experts)).astype(rows.dtype)

    tiled = mlp(tiled_matmul, tile_experts[:, None], take_rows(rows, slot_rows))
    return jnp.where(in_group, take_rows(tiled.reshape(-1, rows.shape[1]), row_slots), 0)


def experts_choice(network: "Network") -> tuple[str, str | None]:
    """Return the name of the experts' grouped matmul and, if an accelerator gets the slow one, the reason."""
    if not network.architecture.experts:
        return "none", None
    if platform(network.mesh) == "tpu":
        return "ragged_dot (XLA)", None
    if platform(network.mesh) == "cpu":
        return TILES, None
    reason = _why_no_gpu_kernel(network)
    return TILES if reason else GPU_KERNEL, reason


def _why_no_gpu_kernel(network: "Network") -> str | None:
    """Return why a GPU cannot use Tokamax's kernel, or None if it can."""
    dimensions = network.architecture
    mesh = network.mesh
    shape = (dimensions.mixtures[0].size,)
    (local_mlp,) = sharding(mesh, "mlp", shape, GATHERED).shard_shape(shape)
    if not is_hopper(mesh):
        device = first_device(mesh).device_kind
        return f"Tokamax's grouped matmul has a gradient only on Hopper GPUs, and this device is {device}."
    if network.attention == "blockwise":
        return "model.attention is set to blockwise, which keeps the experts in plain XLA too."
    if network.dtype != "bfloat16":
        return f"Tokamax's grouped matmul computes in bfloat16, and the model's dtype is {network.dtype}."
    if dimensions.width % _GPU_MULTIPLE or local_mlp % _GPU_MULTIPLE:
        return (
            f"A device's share of an expert is {dimensions.width} by {local_mlp}, "
            f"and Tokamax's grouped matmul needs multiples of {_GPU_MULTIPLE}."
        )
    # Importing Tokamax adds to the keys of JAX's caches, so it must happen before any program is traced.
    try:
        importlib.import_module("tokamax")
    except ImportError as error:
        return f"The tokamax package cannot be imported ({error}). Run: pip install 'jaxrl-llm[cuda]'"
    return None


def _tiles(sizes: Array, row_count: int) -> tuple[Array, Array, Array]:
    """Pad each expert's rows to whole tiles of the mean size, which at most doubles the rows however uneven `sizes` is.

    Returns:
        Each tile's expert [tiles], the row in each slot [tiles, tile size], and each row's flattened slot [N].
    """
    tile_size = -(-row_count // (8 * len(sizes))) * 8
    tile_counts = -(-sizes // tile_size)
    rows = jnp.arange(row_count)
    # An expert's offset is the distance from its rows to their slots.
    offsets = tile_size * (tile_counts.cumsum() - tile_counts) - (sizes.cumsum() - sizes)
    tile_experts = _expert_of(jnp.arange(row_count // tile_size + len(sizes)), tile_counts)
    slot_rows = jnp.arange(len(tile_experts) * tile_size).reshape(-1, tile_size) - offsets[tile_experts, None]
    slot_rows = jnp.clip(slot_rows, 0, row_count - 1)
    row_slots = jnp.minimum(rows + offsets[_expert_of(rows, sizes)], slot_rows.size - 1)
    return tile_experts, slot_rows, row_slots


def _expert_of(indices: Array, counts: Array) -> Array:
    """Return the expert [N] that owns each of `indices` [N], if the experts own `counts` [E] indices in order."""
    return (indices[:, None] >= counts.cumsum()[:-1]).sum(1)


def _mix_at_once(
    mlp: _GroupedMlp, tokens: Array, gates: Array, weights: ExpertWeights, order: Array, sizes: Array
) -> Array:
    """Return the mixture [T, width] on a device that holds every expert. `order` [N] sorts assignments by expert."""
    inverse = jnp.argsort(order)
    rows = mlp(_permute(tokens.repeat(gates.shape[1], 0), order, inverse), weights, sizes)
    return (_permute(rows, inverse, order).reshape(*gates.shape, -1) * gates[..., None]).sum(1)


@jax.custom_vjp
def _permute(rows: Array, order: Array, inverse: Array) -> Array:
    """Return `rows[order]`. Given the inverse permutation, the backward pass is a gather too, and not a scatter."""
    return rows.at[order].get(mode="promise_in_bounds")


def _permute_forward(rows: Array, order: Array, inverse: Array) -> tuple[Array, tuple[Array, Array]]:
    return _permute.fun(rows, order, inverse), (order, inverse)


def _permute_backward(residuals: tuple[Array, Array], d_rows: Array) -> tuple[Array, None, None]:
    order, inverse = residuals
    return _permute.fun(d_rows, inverse, order), None, None


_permute.defvjp(_permute_forward, _permute_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _mix_in_chunks(
    mlp: _GroupedMlp, chunk_size: int, tokens: Array, gates: Array, weights: ExpertWeights, order: Array, sizes: Array
) -> Array:
    """Return one device's part [T, width] of the mixture, when the device holds only some of the experts.

    The device could be sent every assignment, but buffers for that would make every layer as slow as the worst case. So
    it takes `chunk_size` assignments at a time, for as many chunks as it needs. JAX cannot differentiate a loop of
    unknown length in reverse mode, so the backward pass is written by hand.
    """

    def step(number: Array, total: Array) -> Array:
        assignments, apply = _chunk(mlp, chunk_size, number, order, sizes)
        token_indices = assignments // gates.shape[1]
        results = through_forward_rules(apply, tokens[token_indices], gates.ravel()[assignments], weights)
        return add_rows(total, token_indices, results)

    return jax.lax.fori_loop(0, -(-sizes.sum() // chunk_size), step, jnp.zeros(tokens.shape))


def _mix_in_chunks_forward(mlp: _GroupedMlp, chunk_size: int, *inputs: Array | ExpertWeights) -> tuple[Array, tuple]:
    return _mix_in_chunks.fun(mlp, chunk_size, *inputs), inputs


def _mix_in_chunks_backward(mlp: _GroupedMlp, chunk_size: int, inputs: tuple, d_total: Array) -> tuple:
    tokens, gates, weights, order, sizes = inputs

    def step(number: Array, totals: tuple[Array, Array, ExpertWeights]) -> tuple[Array, Array, ExpertWeights]:
        assignments, apply = _chunk(mlp, chunk_size, number, order, sizes)
        token_indices = assignments // gates.shape[1]
        _, vjp = jax.vjp(apply, tokens[token_indices], gates.ravel()[assignments], weights)
        d_rows, d_gates, d_weights = vjp(d_total[token_indices])
        return (
            add_rows(totals[0], token_indices, d_rows),
            add_rows(totals[1], assignments, d_gates),
            jax.tree.map(jnp.add, totals[2], d_weights),
        )

    zeros = (jnp.zeros(tokens.shape), jnp.zeros(gates.size), jax.tree.map(jnp.zeros_like, weights))
    d_tokens, d_gates, d_weights = jax.lax.fori_loop(0, -(-sizes.sum() // chunk_size), step, zeros)
    return d_tokens.astype(tokens.dtype), d_gates.reshape(gates.shape), d_weights, None, None


_mix_in_chunks.defvjp(_mix_in_chunks_forward, _mix_in_chunks_backward)


def _chunk(
    mlp: _GroupedMlp, chunk_size: int, number: Array, order: Array, sizes: Array
) -> tuple[Array, Callable[[Array, Array, ExpertWeights], Array]]:
    """Return one chunk's assignments [chunk_size], and the function that computes their gated results."""
    sizes_in_chunk = jnp.diff(jnp.clip(sizes.cumsum() - number * chunk_size, 0, chunk_size), prepend=0)

    def apply(rows: Array, gates: Array, weights: ExpertWeights) -> Array:
        return gates[:, None] * mlp(rows, weights, sizes_in_chunk)

    return jax.lax.dynamic_slice_in_dim(order, number * chunk_size, chunk_size), apply
