"""Reading safetensors files into sharded arrays, and writing sharded arrays to safetensors files."""

import contextlib
import dataclasses
import functools
import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from safetensors import SafetensorError
from safetensors.numpy import save_file

from jaxrl_llm.errors import ConfigError, summary
from jaxrl_llm.models.files import shard_names
from jaxrl_llm.models.fp8 import Fp8, dequantised
from jaxrl_llm.models.freezing import path_names
from jaxrl_llm.models.fused_experts import fuse_experts, split_experts
from jaxrl_llm.models.network import Params
from jaxrl_llm.models.quantization import Quantized, is_quantized, quantize, unquantized_shapes
from jaxrl_llm.models.stored_tensors import FLOATS, StoredTensor, open_tensors
from jaxrl_llm.models.weight_table import Table, Weight
from jaxrl_llm.runtime import hosts
from jaxrl_llm.storage import Writer

INDEX = "model.safetensors.index.json"
SHARD_BYTES = 5 * 10**9
HEAD = "lm_head.weight"
_EXPORT_DTYPES = ("float32", "bfloat16", "float16")


class Overlay(NamedTuple):
    """Tensors in another file that take the place of some of a model's own."""

    file: Path
    names: dict[str, str]  # Maps each tensor's name in that file to its name in the model.
    unties: bool  # Whether a head that was tied to the embeddings becomes a weight of its own.


def read_weights(
    folder: Path,
    table: Table,
    abstract: Params,
    rename: Callable[[str], str | None],
    file: str = "model.safetensors",
    overlay: Overlay | None = None,
    fp8: Fp8 | None = None,
) -> Params:
    """Return the weights in `folder`, with the structure, dtypes and shardings of `abstract`.

    `abstract` may lack some of the table's keys. Each host reads only its own devices' shards. `rename` returns the
    table's name for a stored tensor, or None to skip the tensor. `fp8` says how the weights are quantised, if they are.
    """

    def list_checked_tensors() -> dict[str, StoredTensor]:
        tensors = dequantised(folder, list_tensors(folder, file, rename, stack), fp8)
        if overlay:
            if overlay.unties and table["embed"].stored_as in tensors:
                tensors[HEAD] = tensors[table["embed"].stored_as]
            elif "head" not in table:
                tensors.pop(HEAD, None)  # It duplicates the embeddings, which the overlay may replace.
            tensors |= list_tensors(overlay.file.parent, overlay.file.name, overlay.names.get, stack)
        return _checked(folder, table, split_experts(folder, table, tensors))

    with contextlib.ExitStack() as stack:
        tensors = hosts.agreed(list_checked_tensors)

        def read(weight: Weight, leaf: jax.ShapeDtypeStruct) -> Array:
            def read_shard(index: tuple[slice, ...] | None) -> np.ndarray:
                assert index is not None
                spans = [range(size)[cut] for size, cut in zip(weight.shape, index, strict=True)]
                inner = tuple(slice(span.start, span.stop) for span in spans[weight.stacked :])
                block = np.empty([len(span) for span in spans], leaf.dtype)
                for position in np.ndindex(block.shape[: weight.stacked]):
                    layer_and_expert = [span[offset] for span, offset in zip(spans, position, strict=False)]
                    tensor = tensors[weight.stored_name(*layer_and_expert)]
                    block[position] = tensor[inner[::-1]].T if weight.transposed else tensor[inner]
                return block

            reading = _by_rows(weight, leaf.sharding) if jax.process_count() > 1 else leaf.sharding
            return jax.device_put(
                jax.make_array_from_callback(leaf.shape, reading, read_shard, leaf.dtype), leaf.sharding
            )

        def read_as(weight: Weight, leaf: Any) -> Array | Quantized:
            return _read_quantized(read, weight, leaf) if is_quantized(leaf) else read(weight, leaf)

        return jax.tree.map(read_as, {name: table[name] for name in abstract}, abstract)


def _read_quantized(
    read: Callable[[Weight, jax.ShapeDtypeStruct], Array], weight: Weight, like: Quantized
) -> Quantized:
    """Return a weight in the form of the abstract `like`, with only one layer of it unquantised at a time.

    A whole stack of experts in float32 can be larger than the whole quantised model.
    """
    if len(weight.layers) <= 1:
        return jax.block_until_ready(quantize(read(weight, unquantized_shapes(like)), like))
    one_layer = jax.tree.map(lambda leaf: leaf.update(shape=(1, *leaf.shape[1:])), like)
    layers = [dataclasses.replace(weight, shape=(1, *weight.shape[1:]), layers=(number,)) for number in weight.layers]
    parts = [_read_quantized(read, layer, one_layer) for layer in layers]
    return jax.tree.map(lambda leaf, *arrays: jax.device_put(jnp.concatenate(arrays), leaf.sharding), like, *parts)


def _by_rows(weight: Weight, target: NamedSharding) -> NamedSharding:
    """Return a sharding with shards as large as `target`'s, but made of whole rows of the stored matrix, if it can.

    A host that read some columns of every row would touch every page of the file.
    """
    spec = [(axes,) if isinstance(axes, str) else axes or () for axes in target.spec]
    if len(spec) != weight.stacked + 2:
        return target
    rows = -1 if weight.transposed else -2
    columns = -2 if weight.transposed else -1
    spec[rows] = spec[rows] + spec[columns]
    spec[columns] = ()
    parts = math.prod(target.mesh.shape[axis] for axis in spec[rows])
    return target if weight.shape[rows] % parts else NamedSharding(target.mesh, PartitionSpec(*spec))


def stored_names(table: Table) -> set[str]:
    """Return the name of every tensor that the table's weights are stored as."""
    return {name for weight in jax.tree.leaves(table) for name, _ in _stored(weight)}


def _stored(weight: Weight) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Yield the name and shape of each tensor that a weight is stored as."""
    shape = weight.shape[weight.stacked :]
    for position in np.ndindex(weight.shape[: weight.stacked]):
        yield weight.stored_name(*position), shape[::-1] if weight.transposed else shape


def _checked(folder: Path, table: Table, tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Return `tensors`, or raise if their names, shapes or dtypes are not those that the table expects."""
    expected = dict(itertools.chain(*map(_stored, jax.tree.leaves(table))))
    for name, shape in expected.items():
        if name not in tensors or tuple(tensors[name].get_shape()) != shape:
            problem = f"has shape {tuple(tensors[name].get_shape())}" if name in tensors else "is missing"
            raise ConfigError(f"In {folder}, {name} {problem}, but its config implies {shape}. Use matching files.")
        dtype = tensors[name].get_dtype()
        if dtype not in FLOATS:
            raise ConfigError(
                f"In {folder}, {name} is stored as {dtype}, but only {', '.join(FLOATS)} can be loaded, or FP8 "
                "that config.json describes in its quantization_config. Use the model's unquantised weights."
            )
    extra = tensors.keys() - expected.keys()
    if HEAD in extra and "embed" in table:  # Some checkpoints store a tied head as a copy of the embeddings.
        if not np.array_equal(tensors[HEAD][:], tensors[table["embed"].stored_as][:]):
            raise ConfigError(
                f"In {folder}, lm_head.weight differs from the embeddings that config.json ties it to. "
                "Set tie_word_embeddings to false there."
            )
        extra.remove(HEAD)
    if extra:
        raise ConfigError(f"{folder} holds {min(extra)}, for which its config has no place. Use matching files.")
    return tensors


def list_tensors(
    folder: Path, file: str, rename: Callable[[str], str | None], stack: contextlib.ExitStack
) -> dict[str, StoredTensor]:
    """Return each tensor of a checkpoint under its name in the table, unread. `stack` closes the files."""
    index = folder / f"{file}.index.json"
    names = shard_names(index) if index.exists() and not (folder / file).exists() else [file]
    tensors: dict[str, StoredTensor] = {}
    for name in names:
        try:
            for key, tensor in open_tensors(folder / name, stack).items():
                table_name = rename(key)
                if table_name:
                    tensors[table_name] = tensor
        except (OSError, SafetensorError) as error:
            raise ConfigError(
                f"{folder / name} cannot be read ({summary(error)}). Download it again, or save the model "
                "as safetensors with transformers."
            ) from None
    return tensors


def check_export_dtype(dtype: object) -> None:
    """Raise `ConfigError` if `dtype` is not the name of a dtype that an export can have."""
    if not isinstance(dtype, str) or dtype not in _EXPORT_DTYPES:
        raise ConfigError(f"The export's dtype is {dtype!r}. Use one of these names: {', '.join(_EXPORT_DTYPES)}.")


def host_tensors(
    table: Table, layer: Callable[[tuple, int | None], Array], dtype: str = "float32"
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the name of each tensor to export, and its value rounded to `dtype`.

    `layer` returns the weight at a path of the table, or one layer of a stacked weight. At most one layer is held at a
    time. Fetching it is a collective, so every host must iterate to the end.
    """
    return fuse_experts(table, _separate_tensors(table, layer, dtype))


def _separate_tensors(
    table: Table, layer: Callable[[tuple, int | None], Array], dtype: str
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the tensors of `host_tensors` layer by layer, with each expert's by itself."""
    parts = [
        (weight.layers[index] if weight.stacked else -1, path_names(keys), index, weight)
        for keys, weight in jax.tree.leaves_with_path(table)
        for index in range(weight.shape[0] if weight.stacked else 1)
    ]
    for _, path, index, weight in sorted(parts, key=lambda part: part[:2]):
        array = hosts.fetch(layer(path, index if weight.stacked else None)).astype(np.float32, copy=False)
        for position in np.ndindex(weight.shape[1 : weight.stacked]):
            name = weight.stored_name(index, *position) if weight.stacked else weight.stored_as
            tensor = array[position]
            if not np.isfinite(tensor).all():
                raise ConfigError(
                    f"The model's {name} has values that are not finite, so nothing was exported. Its "
                    "training has diverged: export an earlier checkpoint, or train with a lower learning rate."
                )
            yield name, rounded(name, tensor.T if weight.transposed else tensor, dtype)


def rounded(name: str, tensor: np.ndarray, dtype: str) -> np.ndarray:
    """Return a finite float32 tensor as a contiguous array of `dtype`, or raise if a value is too large for that."""
    with np.errstate(over="ignore"):
        result = np.asarray(tensor, jnp.dtype(dtype), order="C")
    if dtype != "float32" and not np.isfinite(result).all():
        raise ConfigError(
            f"The model's {name} has a value of size {np.abs(tensor).max():g}, but the largest {dtype} is "
            f"{float(jnp.finfo(dtype).max):g}, so nothing was exported. Export in a dtype with a wider range."
        )
    return result


def weight_writers(tensors: Iterable[tuple[str, np.ndarray]]) -> Iterator[Writer]:
    """Yield a writer for each file of about `SHARD_BYTES`, and then one for the index if there are several files."""
    weight_map: dict[str, str] = {}

    def writer(shard: dict[str, np.ndarray], number: int) -> Writer:
        file = f"model-{number:05}.safetensors"
        weight_map.update(dict.fromkeys(shard, file))
        return functools.partial(write_tensors, shard, file)

    shard: dict[str, np.ndarray] = {}
    shard_number = 1
    shard_bytes = 0
    total_bytes = 0
    for name, array in tensors:
        if shard and shard_bytes + array.nbytes > SHARD_BYTES:
            yield writer(shard, shard_number)
            shard = {}
            shard_number += 1
            shard_bytes = 0
        shard[name] = array
        shard_bytes += array.nbytes
        total_bytes += array.nbytes
    if shard_number == 1:
        yield functools.partial(write_tensors, shard, "model.safetensors")
        return
    yield writer(shard, shard_number)
    index = json.dumps({"metadata": {"total_size": total_bytes}, "weight_map": weight_map}, indent=2)
    yield lambda folder: (folder / INDEX).write_text(index)


def write_tensors(tensors: dict[str, np.ndarray], file: str, folder: Path, **metadata: str) -> None:
    """Write one safetensors file, marked as PyTorch's format."""
    save_file(tensors, folder / file, metadata={"format": "pt"} | metadata)


@functools.partial(jax.jit, static_argnums=1)
def fingerprint(params: Params, dtype: str = "float32") -> Array:
    """Return a scalar checksum of the weights' bits in `dtype`. Integer sums wrap, so every mesh gives the same.

    A quantised weight counts as the bfloat16 bits that it was made from.
    """

    def bits(leaf: Array | Quantized) -> Array:
        if isinstance(leaf, Quantized):
            return leaf.checksums
        return jax.lax.bitcast_convert_type(leaf.astype(dtype), jnp.uint32 if dtype == "float32" else jnp.uint16)

    leaves = jax.tree.leaves(params, is_leaf=is_quantized)
    return jnp.stack([bits(leaf).sum(dtype=jnp.uint32) for leaf in leaves]).sum()
