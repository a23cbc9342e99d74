"""Exporting a multimodal checkpoint whole, although only its language model was loaded.

"Towers" are all the tensors that loading skips, such as a vision encoder and its projector.
An export copies those that were not trained from where they are stored, with the original config.json and the
processor's files.
"""

import contextlib
import dataclasses
import functools
import itertools
import json
import logging
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxrl_llm.errors import ConfigError, summary
from jaxrl_llm.models.architecture import canonical
from jaxrl_llm.models.families import FAMILIES
from jaxrl_llm.models.families.family import Config
from jaxrl_llm.models.files import NOT_SAVED, ModelFiles, small_files, weight_files
from jaxrl_llm.models.fp8 import Dequantised, dequantised, read_fp8, without_quantisation
from jaxrl_llm.models.fused_experts import NamedTensors
from jaxrl_llm.models.heads import KEY as HEADS_KEY
from jaxrl_llm.models.hf_config import read_architecture, read_json, text_config
from jaxrl_llm.models.hub import PROCESSOR_FILES, PROCESSOR_TEMPLATE
from jaxrl_llm.models.stored_tensors import StoredTensor
from jaxrl_llm.models.vision.vision_files import VisionFiles
from jaxrl_llm.models.weights import HEAD, list_tensors, rounded, weight_writers
from jaxrl_llm.storage import Writer

_TEMPLATE = "chat_template.jinja"
# Given a stored tensor and its name, this returns the tensor's trained value in float32, or None if it has none.
TowerChanges = Callable[[str, StoredTensor], np.ndarray | None]


@dataclasses.dataclass(frozen=True)
class Towers:
    """The parts of a multimodal checkpoint that are not loaded, in open files.

    Attributes:
        small: The local folder with the checkpoint's small files.
        config: The checkpoint's config.json, without its quantization_config.
        tensors: The towers' tensors, under their stored names.
        changed_files: The content of each of the processor's JSON files that is to be written anew, and not copied.
    """

    small: Path
    config: dict[str, Any]
    tensors: dict[str, StoredTensor]
    changed_files: Mapping[str, Config] = dataclasses.field(default_factory=dict)

    def export_writers(
        self, files: ModelFiles, text: NamedTensors, dtype: str, changes: TowerChanges | None = None
    ) -> Iterator[Writer]:
        """Yield the writers of the whole model. `text` has the language model's tensors, under their table's names."""
        outermost = {name.partition(".")[0] for name in self.tensors}
        body = FAMILIES[self.config["model_type"]].language_model
        renamed = ((_name_beside_towers(name, outermost, body), tensor) for name, tensor in text)
        yield from weight_writers(itertools.chain(renamed, self._read(dtype, changes)))
        yield files.save_text_settings
        # A processor prefers its own template to the tokenizer's, so that file would hide a template that was changed.
        template = files.tokenizer.chat_template
        is_changed = (template.get("default") if isinstance(template, dict) else template) != self._template()
        names = [name for name in PROCESSOR_FILES if not (is_changed and name == PROCESSOR_TEMPLATE)]
        yield functools.partial(self._copy_files, names)
        yield functools.partial(_write_config, self._exported_config(files, dtype))

    def copy_writers(self) -> Iterator[Writer]:
        """Yield the writers of a folder with only the towers, from which exports can take them as from the original."""
        yield from weight_writers(self._read("float32"))
        yield functools.partial(self._copy_files, PROCESSOR_FILES)
        if template := self._template():
            yield lambda folder: (folder / _TEMPLATE).write_text(template, "utf-8")
        yield functools.partial(_write_config, self.config)

    def _read(self, dtype: str, changes: TowerChanges | None = None) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each tensor as it is stored. One that was trained is in `dtype`, and so is one that was in FP8."""
        for name, tensor in self.tensors.items():
            trained = changes(name, tensor) if changes else None
            if trained is not None:
                yield name, rounded(name, trained, dtype)
                continue
            array = tensor[...]
            yield name, array.astype(jnp.dtype(dtype)) if isinstance(tensor, Dequantised) else array

    def _template(self) -> str | None:
        """Return the default chat template of the checkpoint's tokenizer."""
        if (self.small / _TEMPLATE).exists():
            return (self.small / _TEMPLATE).read_text("utf-8")
        path = self.small / "tokenizer_config.json"
        template = read_json(path).get("chat_template") if path.exists() else None
        if isinstance(template, list):
            return next((entry["template"] for entry in template if entry["name"] == "default"), None)
        return template

    def _copy_files(self, names: Iterable[str], folder: Path) -> None:
        for name in names:
            if name in self.changed_files:
                (folder / name).write_text(json.dumps(self.changed_files[name], indent=2))
            elif (self.small / name).exists():
                shutil.copyfile(self.small / name, folder / name)

    def _exported_config(self, files: ModelFiles, dtype: str) -> dict[str, Any]:
        """Return the original config.json with the export's dtype, and with what training or an adapter has changed."""
        config: dict[str, Any] = _with_dtype(self.config, dtype) | {"dtype": dtype}
        original = text_config(self.config)
        current = text_config(files.config)
        changes = {key: current[key] for key in ("vocab_size", "tie_word_embeddings") if current[key] != original[key]}
        if config["model_type"] == "qwen2_5_vl" and config.get("text_config") is None:
            config |= changes  # The published configs have the language model's keys at the top level.
        elif changes:
            config["text_config"] = (config.get("text_config") or {}) | changes
        config["tie_word_embeddings"] = current["tie_word_embeddings"]  # transformers ties by the outer config's key.
        config.pop(HEADS_KEY, None)
        if HEADS_KEY in files.config:
            config[HEADS_KEY] = files.config[HEADS_KEY]
        return config


@contextlib.contextmanager
def open_towers(files: ModelFiles, consequence: str, vision: VisionFiles | None = None) -> Iterator[Towers | None]:
    """Open a model's towers for the length of the block, or give None if it has none.

    Towers that cannot be read must not cost the trained weights. They also give None, after a warning that ends with
    `consequence`. `vision` supplies any changes to the image processor's settings.
    """
    with contextlib.ExitStack() as stack:
        towers = None
        if files.towers:
            try:
                towers = _open(files, *files.towers, stack)
                towers = dataclasses.replace(towers, changed_files=vision.changed_files if vision else {})
            except (ConfigError, OSError) as error:
                cause = error if isinstance(error, ConfigError) else summary(error)
                message = "The model's towers cannot be read from %s (%s). %s"
                logging.getLogger(__name__).warning(message, files.towers.name, cause, consequence)
        yield towers


def _open(files: ModelFiles, name: str, small: Path | None, stack: contextlib.ExitStack) -> Towers:
    """Open the towers that are stored at `name`, or raise if they do not belong with the model of `files`."""
    small = small or small_files(name, None)
    published = read_json(small / "config.json")
    config = without_quantisation(published)
    text = text_config(config)
    # An adapter may have resized or untied the embeddings.
    current = text_config(files.config)
    comparable = text | {key: current[key] for key in ("vocab_size", "tie_word_embeddings")}
    if text["model_type"] == config["model_type"] or read_architecture(comparable) != files.architecture:
        raise ConfigError("its config.json now describes another model")

    folder = weight_files(name, small)
    skipped = list_tensors(folder, "model.safetensors", lambda key: None if canonical(key, text) else key, stack)
    if not skipped:
        raise ConfigError("it holds only the language model's tensors")
    return Towers(small, config, dequantised(folder, skipped, read_fp8(published)))


def _name_beside_towers(name: str, outermost: set[str], body: str) -> str:
    """Return the name that a tensor of the language model has in a multimodal checkpoint.

    Checkpoints come in three layouts, which differ in `outermost`, the first parts of the towers' names. A nested one
    has the towers and the language model's body under "model.". Qwen2.5-VL's has "visual." beside the language model's
    usual names. The third has the whole language model, with its head, under "language_model.". Q heads keep their
    names in all three.
    """
    if "visual" in outermost:
        return name
    if "model" in outermost:
        return f"model.{body}.{name.removeprefix('model.')}" if name.startswith("model.") else name
    return f"language_model.{name}" if name.startswith("model.") or name == HEAD else name


def _with_dtype(config: Config, dtype: str) -> dict[str, Any]:
    """Return a copy of a config in which every part that names a dtype names `dtype`."""
    result = {
        key: _with_dtype(value, dtype) if key.endswith("_config") and isinstance(value, Mapping) else value
        for key, value in config.items()
        if key not in NOT_SAVED
    }
    return result | {"dtype": dtype} if "dtype" in config or "torch_dtype" in config else result


def _write_config(config: Config, folder: Path) -> None:
    (folder / "config.json").write_text(json.dumps(config, indent=2))
