"""A loaded model: weights, with all that is needed to run and export them."""

import functools
import itertools
import operator
import os
from typing import Any

from flax import struct
from jax import Array

from jaxrl_llm.errors import ConfigError
from jaxrl_llm.models.files import MODEL_FILES, ModelFiles
from jaxrl_llm.models.network import Network, Params, joined
from jaxrl_llm.models.peft import Address, adapter_writers
from jaxrl_llm.models.weights import fingerprint, host_tensors, weight_writers
from jaxrl_llm.runtime import hosts
from jaxrl_llm.storage import Location, locate, publish
from jaxrl_llm.storage.compilation_cache import kept_programs


class Model(struct.PyTreeNode):
    """A pytree whose leaves are the weights, so that `jax.grad` takes it as it is.

    With LoRA, `params` is the adapter and `base` the frozen rest, whose gradient is 0. Those two, `tokenizer`,
    `replace(params=...)` and `save` are public. The rest, the constructor included, is the package's own.
    """

    params: Params = struct.field(repr=False)
    decoder: Network = struct.field(pytree_node=False, repr=False)
    files: ModelFiles = struct.field(pytree_node=False)
    base: Params | None = struct.field(default=None, repr=False)
    base_address: Address | None = struct.field(default=None, pytree_node=False, repr=False)

    @property
    def tokenizer(self) -> Any:
        """One of transformers'."""
        return self.files.tokenizer

    @property
    def weights(self) -> Params:
        return joined(self.params, self.base)

    def check_writes(self) -> None:
        if self.decoder.classifies:
            raise ConfigError(
                f"{self.files.name} is a reward model, which has no logits. Use jr.score, or as `reward`."
            )

    @kept_programs()
    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False, adapter: bool = False) -> None:
        """Export in Hugging Face format, with any LoRA adapter merged; or with `adapter`, that alone, for PEFT.

        A model that the folder holds is replaced whole, once every new file is written. With several hosts, all call
        it and the first writes.
        """
        if adapter and not self.decoder.lora:
            raise ConfigError("The model has no adapter to export. Train with model.lora, or export the whole model.")
        target = hosts.agreed(lambda: check_export_folder(folder, overwrite, adapter))
        decoder, table = self.decoder, self.decoder.table()
        if adapter and decoder.lora:
            tensors = host_tensors(decoder.trained_table(), functools.partial(_layer, self.params))
            address, mark = self.base_address, int(fingerprint(self.base, "bfloat16"))
            writers = adapter_writers(decoder.lora, decoder.heads, table, self.files, address, mark, tensors)
        else:
            tensors = host_tensors(table, self.merged)
            writers = itertools.chain(weight_writers(table, tensors), [self.files.save])
        hosts.lead(lambda: publish(target, writers, MODEL_FILES), meanwhile=tensors)

    def merged(self, path: tuple[str, ...], layer: int | Array | None = None) -> Array:
        """The weight at a path of the table, or some layers of it, with its adapter added."""
        weight, lora = _layer(self.weights, path, layer), self.decoder.lora
        if lora and len(path) > 1 and path[1] in lora.targets:
            return lora.merge(weight, *(_layer(self.params, (path[0], f"{path[1]}_{half}"), layer) for half in "ab"))
        return weight


def _layer(tree: Params, path: tuple[str, ...], layer: int | Array | None) -> Array:
    array: Any = functools.reduce(operator.getitem, path, tree)
    return array if layer is None else array[layer]


def check_export_folder(folder: str | os.PathLike[str], overwrite: bool, adapter: bool = False) -> Location:
    target = locate(folder)
    if target.is_file():
        raise ConfigError(f"{folder} is a file. Name a folder to export into.")
    if not overwrite and target.exists() and any(target.iterdir()):
        raise ConfigError(f"{folder} is not empty. Name another folder, or pass --overwrite (overwrite=True).")
    if (target / ("config.json" if adapter else "adapter_config.json")).exists():
        raise ConfigError(f"{folder} holds {'a whole model' if adapter else 'an adapter'}. Name another folder.")
    return target
