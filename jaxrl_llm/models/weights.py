"""Between safetensors files and sharded arrays."""

import contextlib
import functools
import itertools
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from jaxrl_llm.errors import ConfigError, summary
from jaxrl_llm.models.architecture import Table, Weight
from jaxrl_llm.models.files import shard_names
from jaxrl_llm.models.network import Params
from jaxrl_llm.runtime import hosts
from jaxrl_llm.storage import Writer

INDEX = "model.safetensors.index.json"
SHARD_BYTES = 5 * 10**9
_FLOATS = ("F64", "F32", "F16", "BF16")
HEAD = "lm_head.weight"


class Overlay(NamedTuple):
    """Tensors in another file that take the place of some of a model's own."""

    file: Path
    names: dict[str, str]  # from each one's name in that file to its name in the model
    unties: bool  # whether a head that was tied to the embeddings becomes a weight of its own


def read_weights(
    folder: Path,
    table: Table,
    abstract: Params,
    rename: Callable[[str], str | None],
    file: str = "model.safetensors",
    overlay: Overlay | None = None,
) -> Params:
    """Fill `abstract`, which may lack some of the table's keys. A host reads only its own devices' share.

    `rename` gives the table's spelling of a stored name, or None to pass over it.
    """

    def listed() -> dict[str, Any]:
        tensors = _list_tensors(folder, file, rename, stack)
        if overlay:
            if overlay.unties and table["embed"].stored_as in tensors:
                tensors[HEAD] = tensors[table["embed"].stored_as]
            elif "head" not in table:
                tensors.pop(HEAD, None)  # a repeat of the embeddings that may now be replaced
            tensors |= _list_tensors(overlay.file.parent, overlay.file.name, overlay.names.get, stack)
        return _checked(folder, table, tensors)

    with contextlib.ExitStack() as stack:
        tensors = hosts.agreed(listed)

        def read(weight: Weight, leaf: jax.ShapeDtypeStruct) -> Array:
            def share(index: Any) -> np.ndarray:
                spans = [range(size)[cut] for size, cut in zip(weight.shape, index, strict=True)]
                inner = tuple(slice(span.start, span.stop) for span in spans[weight.stacked :])
                block = np.empty([len(span) for span in spans], leaf.dtype)
                for place in np.ndindex(block.shape[: weight.stacked]):
                    tensor = tensors[weight.stored_as.format(*(span[i] for span, i in zip(spans, place, strict=False)))]
                    block[place] = tensor[inner[::-1]].T if weight.transposed else tensor[inner]
                return block

            reading = _by_rows(weight, leaf.sharding) if jax.process_count() > 1 else leaf.sharding
            return jax.device_put(jax.make_array_from_callback(leaf.shape, reading, share, leaf.dtype), leaf.sharding)

        return jax.tree.map(read, {name: table[name] for name in abstract}, abstract)


def _by_rows(weight: Weight, placed: Any) -> NamedSharding:
    """Shares of the same size, but of whole rows of the file: some columns of every row would touch all its pages."""
    spec = [(axes,) if isinstance(axes, str) else axes or () for axes in placed.spec]
    if len(spec) != weight.stacked + 2:
        return placed
    rows, columns = (-1, -2) if weight.transposed else (-2, -1)
    spec[rows], spec[columns] = spec[rows] + spec[columns], ()
    parts = math.prod(placed.mesh.shape[axis] for axis in spec[rows])
    return placed if weight.shape[rows] % parts else NamedSharding(placed.mesh, PartitionSpec(*spec))


def stored_names(table: Table) -> set[str]:
    """Return the name of every tensor that the table's weights are stored as."""
    return {name for weight in jax.tree.leaves(table) for name, _ in _stored(weight)}


def _stored(weight: Weight) -> Iterator[tuple[str, tuple[int, ...]]]:
    """The name and shape of each of its tensors in a file."""
    shape = weight.shape[weight.stacked :]
    for place in np.ndindex(weight.shape[: weight.stacked]):
        yield weight.stored_as.format(*place), shape[::-1] if weight.transposed else shape


def _checked(folder: Path, table: Table, tensors: dict[str, Any]) -> dict[str, Any]:
    expected = dict(itertools.chain(*map(_stored, jax.tree.leaves(table))))
    for name, shape in expected.items():
        if name not in tensors or tuple(tensors[name].get_shape()) != shape:
            found = f"has shape {tuple(tensors[name].get_shape())}" if name in tensors else "is missing"
            raise ConfigError(f"In {folder}, {name} {found}, but its config implies {shape}. Use matching files.")
        if (kind := tensors[name].get_dtype()) not in _FLOATS:
            raise ConfigError(f"In {folder}, {name} is stored as {kind}. Use the model's unquantised weights.")
    extra = tensors.keys() - expected.keys()
    if "lm_head.weight" in extra and "embed" in table:  # some files repeat the embeddings that it is tied to
        if not np.array_equal(tensors["lm_head.weight"][:], tensors[table["embed"].stored_as][:]):
            raise ConfigError(
                f"In {folder}, lm_head.weight differs from the embeddings that config.json ties it to. "
                "Set tie_word_embeddings to false there."
            )
        extra.remove("lm_head.weight")
    if extra:
        raise ConfigError(f"{folder} holds {min(extra)}, for which its config has no place. Use matching files.")
    return tensors


def _list_tensors(
    folder: Path, file: str, rename: Callable[[str], str | None], stack: contextlib.ExitStack
) -> dict[str, Any]:
    """Each tensor, unread and ready to be sliced."""
    index = folder / f"{file}.index.json"
    names = shard_names(index) if index.exists() and not (folder / file).exists() else [file]
    tensors: dict[str, Any] = {}
    for name in names:
        try:
            opened = stack.enter_context(safe_open(folder / name, "numpy"))
            tensors |= {ours: opened.get_slice(key) for key in opened.offset_keys() if (ours := rename(key))}
        except (OSError, SafetensorError) as error:
            raise ConfigError(
                f"{folder / name} cannot be read ({summary(error)}). Download it again, or save the model "
                "as safetensors with transformers."
            ) from None
    return tensors


def host_tensors(table: Table, layer: Callable[[tuple, int | None], Array]) -> Iterator[tuple[str, np.ndarray]]:
    """Each stored tensor in float32, since bfloat16 would round a short run's changes away.

    `layer` gives the weight at a path of the table: one layer of it, if it is stacked. Every host must run through
    this, which holds no more than that at a time.
    """
    for path, weight in jax.tree.leaves_with_path(table):
        names = _stored(weight)
        for number in range(weight.shape[0]) if weight.stacked else [None]:
            array = hosts.fetch(layer(tuple(key.key for key in path), number)).astype(np.float32, copy=False)
            if not np.isfinite(array).all():
                raise ConfigError(
                    f"The model's {next(names)[0]} has values that are not finite, so nothing was exported. Its "
                    "training has diverged: export an earlier checkpoint, or train with a lower learning rate."
                )
            for tensor in array if weight.stacked > 1 else [array]:
                yield next(names)[0], np.asarray(tensor.T if weight.transposed else tensor, order="C")


def weight_writers(table: Table, tensors: Iterator[tuple[str, np.ndarray]]) -> Iterator[Writer]:
    """One for each file of `SHARD_BYTES` or so, and then for their index."""
    total = sum(4 * math.prod(weight.shape) for weight in jax.tree.leaves(table))
    shard: dict[str, np.ndarray] = {}
    homes: dict[str, str] = {}

    def writer(number: int) -> Writer:
        file = "model.safetensors" if total <= SHARD_BYTES else f"model-{number:05}.safetensors"
        homes.update(dict.fromkeys(shard, file))
        return functools.partial(write_tensors, shard, file)

    count, size = 1, 0
    for name, array in tensors:
        if shard and size + array.nbytes > SHARD_BYTES:
            yield writer(count)
            shard, count, size = {}, count + 1, 0
        shard[name], size = array, size + array.nbytes
    yield writer(count)
    if total > SHARD_BYTES:
        index = json.dumps({"metadata": {"total_size": total}, "weight_map": homes}, indent=2)
        yield lambda folder: (folder / INDEX).write_text(index)


def write_tensors(tensors: dict[str, np.ndarray], file: str, folder: Path, **metadata: str) -> None:
    save_file(tensors, folder / file, metadata={"format": "pt"} | metadata)


@functools.partial(jax.jit, static_argnums=1)
def fingerprint(params: Params, dtype: str = "float32") -> Array:
    """A checksum of the weights' bits in `dtype`. Integer sums wrap, so it is the same on any mesh."""
    bits = jnp.uint32 if dtype == "float32" else jnp.uint16
    leaves = jax.tree.leaves(params)
    return jnp.stack([jax.lax.bitcast_convert_type(x.astype(dtype), bits).sum(dtype=jnp.uint32) for x in leaves]).sum()
