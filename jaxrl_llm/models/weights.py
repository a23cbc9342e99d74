"""Between safetensors files and sharded float32 parameters."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from jaxrl_llm.errors import ConfigError, summary
from jaxrl_llm.models.architecture import Architecture, Weight
from jaxrl_llm.models.decoder import Params
from jaxrl_llm.models.files import read_json
from jaxrl_llm.models.sharding import sharding

INDEX = "model.safetensors.index.json"
SHARD_BYTES = 5 * 10**9


def _tree(architecture: Architecture, make: Callable[[list[str], Weight], Any]) -> Params:
    """A pytree like the parameters', from each one's names in safetensors and its stacked shape."""
    count = architecture.layers
    layers = {
        name: make(
            [weight.stored_as.format(layer) for layer in range(count)],
            weight._replace(shape=(count, *weight.shape), axes=f"_ {weight.axes}"),
        )
        for name, weight in architecture.layer_weights().items()
    }
    return {name: make([w.stored_as], w) for name, w in architecture.outer_weights().items()} | {"layers": layers}


def abstract_params(architecture: Architecture, mesh: Mesh) -> Params:
    """The parameters' shapes and shardings."""
    return _tree(
        architecture, lambda _, w: jax.ShapeDtypeStruct(w.shape, jnp.float32, sharding=sharding(mesh, w.axes, w.shape))
    )


def read_weights(folder: Path, architecture: Architecture, mesh: Mesh) -> Params:
    """Load one parameter at a time, so that the host never holds the whole model."""
    homes = _list_tensors(folder)
    expected = {w.stored_as: w.shape for w in architecture.outer_weights().values()} | {
        w.stored_as.format(layer): w.shape
        for w in architecture.layer_weights().values()
        for layer in range(architecture.layers)
    }
    for name, shape in expected.items():
        if name not in homes or homes[name][1] != shape:
            found = f"has shape {homes[name][1]}" if name in homes else "is missing"
            raise ConfigError(f"In {folder}, {name} {found}, but config.json implies {shape}. Use matching files.")
    if extra := sorted(name for name in homes.keys() - expected.keys() - {"lm_head.weight"} if "rotary" not in name):
        raise ConfigError(f"{folder} holds {extra[0]}, for which config.json has no place. Use matching files.")

    def tensor(name: str) -> np.ndarray:
        with safe_open(homes[name][0], "numpy") as file:
            return file.get_tensor(name)

    def read(names: list[str], weight: Weight) -> jax.Array:
        stacked = np.stack([tensor(name) for name in names], dtype=np.float32).reshape(weight.shape)
        return jax.device_put(stacked, sharding(mesh, weight.axes, weight.shape))

    stray_head = architecture.tied and "lm_head.weight" in homes
    if stray_head and not np.array_equal(tensor("lm_head.weight"), tensor("model.embed_tokens.weight")):
        raise ConfigError(
            f"In {folder}, lm_head.weight differs from the embeddings that config.json ties it to. "
            "Set tie_word_embeddings to false there."
        )
    return _tree(architecture, read)


def _list_tensors(folder: Path) -> dict[str, tuple[Path, tuple[int, ...]]]:
    """Each tensor's file and shape."""
    indexed = (folder / INDEX).exists() and not (folder / "model.safetensors").exists()
    homes: dict[str, tuple[Path, tuple[int, ...]]] = {}
    for name in set(read_json(folder / INDEX).get("weight_map", {}).values()) if indexed else ["model.safetensors"]:
        try:
            with safe_open(folder / name, "numpy") as file:
                homes |= {key: (folder / name, tuple(file.get_slice(key).get_shape())) for key in file.offset_keys()}
        except (OSError, SafetensorError) as error:
            raise ConfigError(
                f"{folder / name} cannot be read ({summary(error)}). Download it again, or save the model "
                "as safetensors with transformers."
            ) from None
    return homes


def write_weights(folder: Path, architecture: Architecture, params: Params) -> None:
    """Write float32, since bfloat16 would round a short run's changes away."""

    def tensors() -> Iterator[tuple[str, np.ndarray]]:
        for name, weight in architecture.outer_weights().items():
            yield weight.stored_as, np.asarray(params[name])
        for name, weight in architecture.layer_weights().items():
            for layer, array in enumerate(np.asarray(params["layers"][name])):
                yield weight.stored_as.format(layer), array

    def shards() -> Iterator[dict[str, np.ndarray]]:
        shard: dict[str, np.ndarray] = {}
        for name, array in tensors():
            if shard and array.nbytes + sum(held.nbytes for held in shard.values()) > SHARD_BYTES:
                yield shard
                shard = {}
            shard[name] = np.ascontiguousarray(array)  # safetensors ignores strides
        yield shard

    homes: dict[str, str] = {}
    total = sum(leaf.nbytes for leaf in jax.tree.leaves(params))
    for number, shard in enumerate(shards(), 1):
        file = "model.safetensors" if total <= SHARD_BYTES else f"model-{number:05}.safetensors"
        save_file(shard, folder / file, metadata={"format": "pt"})
        homes |= dict.fromkeys(shard, file)
    if total > SHARD_BYTES:
        (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": homes}, indent=2))


@jax.jit
def fingerprint(params: Params) -> jax.Array:
    """A checksum of the weights' bits. Integer sums wrap, so it is the same on any mesh."""
    sums = [jax.lax.bitcast_convert_type(leaf, jnp.uint32).sum() for leaf in jax.tree.leaves(params)]
    return jnp.stack(sums).sum()
