"""The `Model` record, which holds loaded weights and all that is needed to run and export them."""

import functools
import operator
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from flax import struct
from jax import Array

from jaxrl_llm.errors import ConfigError
from jaxrl_llm.models.files import MODEL_FILES, ModelFiles
from jaxrl_llm.models.network import Network, Params, joined, without_tower
from jaxrl_llm.models.peft import Address, adapter_writers
from jaxrl_llm.models.quantization import dequantize
from jaxrl_llm.models.tokenizer_files import Tokenizer
from jaxrl_llm.models.towers import TowerChanges, open_towers
from jaxrl_llm.models.vision.tower_table import TOWER
from jaxrl_llm.models.weights import check_export_dtype, fingerprint, host_tensors, weight_writers
from jaxrl_llm.runtime import hosts
from jaxrl_llm.storage import Location, Writer, locate, publish
from jaxrl_llm.storage.compilation_cache import kept_programs


class Model(struct.PyTreeNode):
    """A loaded model. It is a pytree whose leaves are the weights, so `jax.grad` can differentiate with respect to it.

    With LoRA, `params` is the adapter, and `base` holds the frozen weights, whose gradient is 0. The public interface
    is `params`, `base`, `tokenizer`, `replace(params=...)` and `save`. Everything else is internal, including the
    constructor.
    """

    params: Params = struct.field(repr=False)
    decoder: Network = struct.field(pytree_node=False, repr=False)
    files: ModelFiles = struct.field(pytree_node=False)
    base: Params | None = struct.field(default=None, repr=False)
    base_address: Address | None = struct.field(default=None, pytree_node=False, repr=False)

    @property
    def tokenizer(self) -> Tokenizer:
        """Return the model's transformers tokenizer."""
        return self.files.tokenizer

    @property
    def weights(self) -> Params:
        """Return the trained and the frozen weights as one pytree."""
        return joined(self.params, self.base)

    def check_writes(self) -> None:
        """Raise `ConfigError` if the model is a reward model, which cannot generate text."""
        if self.decoder.classifies:
            raise ConfigError(
                f"{self.files.name} is a reward model, which has no logits. "
                "Use jr.score to run it, or name it as a run's `reward`."
            )

    @kept_programs()
    def save(
        self, folder: str | os.PathLike[str], *, overwrite: bool = False, adapter: bool = False, dtype: str = "float32"
    ) -> None:
        """Export the model in Hugging Face format, with any LoRA adapter merged into the weights.

        With `adapter=True`, export only the adapter, in PEFT's format. A model that is already in the folder is
        replaced whole, once every new file is written. With several hosts, every host must call this, and the first
        host writes. A multimodal model is exported whole, with its towers.

        `dtype` is "float32", "bfloat16" or "float16". The last two halve the size, but they round the weights, which
        can erase the small changes of a short run.
        """
        check_export_dtype(dtype)
        if adapter and not self.decoder.lora:
            raise ConfigError("The model has no adapter to export. Train with model.lora, or export the whole model.")
        target = hosts.agreed(lambda: check_export_folder(folder, overwrite, adapter))
        decoder = self.decoder
        table = without_tower(decoder.table())
        if adapter and decoder.lora:
            tensors = host_tensors(decoder.trained_table(), functools.partial(_layer, self.params), dtype)
            base_fingerprint = int(fingerprint(self.base, "bfloat16"))
            changes = decoder.vision.changes if decoder.vision else {}
            writers = adapter_writers(
                decoder.lora,
                decoder.heads,
                decoder.tower,
                table,
                self.files,
                self.base_address,
                base_fingerprint,
                changes,
                tensors,
            )
        else:
            tensors = host_tensors(table, self.merged, dtype)
            writers = _model_writers(self, tensors, dtype, self._tower_changes())
        hosts.lead(lambda: publish(target, writers, MODEL_FILES), meanwhile=tensors)

    def _tower_changes(self) -> TowerChanges | None:
        """Fetch what is trained of the vision tower, for an export. Every host must call this."""
        tower = self.decoder.tower
        if tower is None or self.decoder.vision is None:
            return None
        table_name = self.decoder.vision.model.table_name
        trained = dict(host_tensors(tower.table, functools.partial(_layer, self.params[TOWER])))
        scale = self.decoder.lora.scale if self.decoder.lora else 1.0
        return lambda name, stored: tower.exported(trained, scale, table_name(name), stored)

    def merged(self, path: tuple[str, ...], layer: int | Array | None = None) -> Array:
        """Return the weight at a path of the table, with its adapter added.

        For a stacked weight, `layer` selects the layers to return.
        """
        weight = dequantize(_layer(self.weights, path, layer), "float32")
        lora = self.decoder.lora
        factors = lora.factors_of(path[1], self.params) if lora and len(path) > 1 else None
        if lora and factors:
            return lora.merge(weight, *(factor if layer is None else factor[layer] for factor in factors))
        return weight


def _model_writers(
    model: Model, tensors: Iterator[tuple[str, np.ndarray]], dtype: str, changes: TowerChanges | None
) -> Iterator[Writer]:
    """Yield the writers of a model's export, with its towers if it has any. Only the host that writes opens those."""
    consequence = "Only the language model is exported. To export the whole model, put them back and export it again."
    if changes:
        consequence = "Its trained vision tower cannot be exported without them."
    files = model.files
    with open_towers(files, consequence, model.decoder.vision) as towers:
        if towers:
            yield from towers.export_writers(files, tensors, dtype, changes)
        elif changes:
            raise ConfigError(f"The towers of {files.name} cannot be read, so nothing was exported. Put them back.")
        else:
            yield from weight_writers(tensors)
            yield functools.partial(files.save, dtype=dtype)


def _layer(tree: Params, path: tuple[str, ...], layer: int | Array | None) -> Array:
    """Return the array at a path of the table, or only the given layers of that array."""
    array: Any = functools.reduce(operator.getitem, path, tree)
    return array if layer is None else array[layer]


def check_export_folder(folder: str | os.PathLike[str], overwrite: bool, adapter: bool = False) -> Location:
    """Return the location of an export's folder, or raise if the export must not be written there."""
    target = locate(folder)
    if target.is_file():
        raise ConfigError(f"{folder} is a file. Name a folder to export into.")
    if not overwrite and target.exists() and any(target.iterdir()):
        raise ConfigError(f"{folder} is not empty. Name another folder, or pass --overwrite (overwrite=True).")
    if (target / ("config.json" if adapter else "adapter_config.json")).exists():
        content = "a whole model" if adapter else "an adapter"
        raise ConfigError(
            f"{folder} holds {content}. Name another folder, since one folder cannot hold both a model and an adapter."
        )
    return target
