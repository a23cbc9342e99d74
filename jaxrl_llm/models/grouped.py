"""Experts' MLPs on rows that are sorted by expert: `sizes` says how many each has. Rows past them all give zeros."""

import importlib
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.models.network import Network
from jaxrl_llm.models.products import contract, precision
from jaxrl_llm.models.scatter import take_rows
from jaxrl_llm.models.sharding import GATHERED, sharding
from jaxrl_llm.models.tuning import first_device, is_hopper, platform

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
        from jaxrl_llm.models.grouped_gpu import ragged_dot  # Tokamax is optional, and slow to import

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
