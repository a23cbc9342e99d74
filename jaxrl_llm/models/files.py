"""A Hugging Face model's small files: its config, its tokenizer and its stop ids.

These files are enough to check a job before any weights load. This module finds them on a disk, in a bucket or on the
hub, and writes them for an export.

An export must mean the same to transformers 4.57 and 5. Version 5 reads the older config keys, but version 4 silently
ignores the newer keys and uses its defaults. So an export uses the older keys.
"""

import dataclasses
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from jaxrl_llm.errors import ConfigError, missing_path
from jaxrl_llm.models import hub
from jaxrl_llm.models.architecture import Dimensions
from jaxrl_llm.models.families import ALIASES, FAMILIES
from jaxrl_llm.models.families.family import Config
from jaxrl_llm.models.fp8 import Fp8, read_fp8, without_quantisation
from jaxrl_llm.models.heads import KEY as HEADS_KEY
from jaxrl_llm.models.heads import Heads, read_heads, with_heads
from jaxrl_llm.models.hf_config import NNX_MODEL_TYPE, read_architecture, read_json, text_config
from jaxrl_llm.models.tokenizer_files import Tokenizer, load_tokenizer, save_tokenizer, with_turn_end
from jaxrl_llm.storage import local_copy, locate

_SMALL_FILE_PATTERNS = ["*.json", "*.jinja", "*.model", "merges.txt", "additional_chat_templates/*.jinja"]
# transformers or PEFT would take any of these files as part of a folder's model, so an export replaces them all.
MODEL_FILES = (
    *("config.json", "generation_config.json", "preprocessor_config.json", "processor_config.json"),
    *("model*.safetensors*", "pytorch_model*.bin*", "adapter_config.json", "adapter_model.*"),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "chat_template.jinja", "chat_template.json"),
    "additional_chat_templates",
    "video_preprocessor_config*.json",  # As a pattern, it stays out of the digests that stored runs have on record.
)
# An export drops these config keys. auto_map names custom code, which did not run and is not copied.
NOT_SAVED = ("torch_dtype", "auto_map")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def portable_config(config: Config) -> dict[str, Any]:
    """Return a model's config.json with keys that transformers 4 and 5 both read."""
    portable = dict(config)
    if config["model_type"] == NNX_MODEL_TYPE:
        return portable
    resolved = text_config(config)
    portable["tie_word_embeddings"] = resolved["tie_word_embeddings"]
    family = FAMILIES[config["model_type"]]
    for newer, older in family.version_4_keys.items():
        portable.pop(newer, None)
        portable[older] = resolved[newer]
    if config.get("rope_parameters") and family.in_version_4:
        portable |= _older_rope(resolved["rope_parameters"])
        older_only = {key: value for key, value in portable.items() if key != "rope_parameters"}
        # The older keys cannot say everything, such as how a sliding layer's RoPE is scaled.
        if read_architecture(text_config(older_only)) == read_architecture(resolved):
            return older_only
    return portable


def _older_rope(parameters: Config) -> dict[str, Any]:
    """Return version 4's keys for `rope_parameters`, which in Gemma 3 has an entry for each kind of layer."""
    scaling = dict(parameters.get("full_attention", parameters))
    older = {"rope_theta": scaling.pop("rope_theta")}
    is_plain = scaling["rope_type"] == "default" and "mrope_section" not in scaling
    older["rope_scaling"] = None if is_plain else scaling
    if "partial_rotary_factor" in scaling:
        older["partial_rotary_factor"] = scaling["partial_rotary_factor"]
    if "sliding_attention" in parameters:
        older["rope_local_base_freq"] = parameters["sliding_attention"]["rope_theta"]
    return older


def looks_local(name: str) -> bool:
    """Return whether a name is meant as a path rather than as a name on the hub."""
    path = Path(name)
    return path.exists() or not _HUB_NAME.fullmatch(name) or (len(path.parts) > 1 and path.parent.is_dir())


class TowerAddress(NamedTuple):
    """Where the towers of a multimodal model are stored, with its original config.json and its processor's files."""

    name: str  # A hub name, or a folder on a disk or in a bucket.
    small: Path | None = None  # The result of `small_files`, if it is known. For a hub model, it fixes the commit.


@dataclasses.dataclass(frozen=True, eq=False)
class ModelFiles:
    """A model's config, generation config and tokenizer, with the architecture that the config describes."""

    name: str  # The model's name or path, as the user gave it.
    config: dict[str, Any] = dataclasses.field(repr=False)
    generation_config: dict[str, Any] = dataclasses.field(repr=False)
    tokenizer: Tokenizer = dataclasses.field(repr=False)
    architecture: Dimensions
    language_model: str | None = None  # In a multimodal checkpoint, the name of the module that is the language model.
    stops: tuple[str | int, ...] = ()  # The stop strings and extra stop ids of the run that trained the model.
    fp8: Fp8 | None = None  # How the checkpoint is quantised. `config` describes the dequantised model.
    towers: TowerAddress | None = None  # If it is set, an export is the whole multimodal model.

    @classmethod
    def open(
        cls, name: str, revision: str | None = None, with_tokenizer: bool = True, folder: Path | None = None
    ) -> "ModelFiles":
        """Read a model's small files, after downloading them if need be.

        A caller that already has the result of `small_files` passes it as `folder`, which saves requests to the hub.
        """
        folder = folder or small_files(name, revision)
        if not (folder / "config.json").is_file():
            raise ConfigError(f"model {name!r} has no config.json. Name a Hugging Face model or a run folder.")
        published = read_json(folder / "config.json")
        fp8 = read_fp8(published)
        config = without_quantisation(published)
        if str(config.get("model_type")) in ALIASES:
            config["model_type"] = ALIASES[config["model_type"]]
        text = text_config(config)
        has_vision = text["model_type"] != config["model_type"]
        towers = None
        language_model = None
        if has_vision:
            language_model = FAMILIES[config["model_type"]].language_model
            if _is_classifier(config):
                raise ConfigError(
                    f"model {name!r} is a classifier with a vision tower, which is not supported. "
                    "Use a text-only classifier."
                )
            outer = {key: config[key] for key in ("eos_token_id", "dtype", "torch_dtype", HEADS_KEY) if key in config}
            # The causal class has no "Text" in its name, even where the family's other classes do.
            prefix = FAMILIES[text["model_type"]].class_prefix.removesuffix("Text")
            config = text | outer | {"architectures": [f"{prefix}ForCausalLM"]}
            is_local = Path(name).expanduser().is_dir()
            towers = TowerAddress(str(folder.resolve())) if is_local else TowerAddress(name, folder)
        files = cls(name, config, {}, None, read_architecture(text), language_model, fp8=fp8, towers=towers)
        files = files.with_generation_config_in(folder)
        return files.with_tokenizer(load_tokenizer(name, folder)) if with_tokenizer else files

    def with_generation_config_in(self, folder: Path) -> "ModelFiles":
        """Return a copy with the folder's generation_config.json, if it has one."""
        path = folder / "generation_config.json"
        if not path.exists():
            return self
        generation_config = read_json(path)
        strings = generation_config.pop("stop_strings", None) or ()
        stops = (strings,) if isinstance(strings, str) else tuple(strings)
        return dataclasses.replace(self, generation_config=generation_config, stops=stops)

    def with_stops(self, stops: Iterable[str | int]) -> "ModelFiles":
        """Return a copy whose exports stop at these strings and ids, as well as at `stop_ids`."""
        return dataclasses.replace(self, stops=tuple(dict.fromkeys(stops)))

    def with_tokenizer(self, tokenizer: Tokenizer) -> "ModelFiles":
        """Return a copy that uses `tokenizer`, or raise if some of its tokens have no embedding."""
        # Gemma 3's smallest models have no embedding for the image token at the end of their tokenizer.
        size = len(tokenizer) - (tokenizer.convert_ids_to_tokens(len(tokenizer) - 1) == "<image_soft_token>")
        if size > self.architecture.vocab:
            raise ConfigError(
                f"model {self.name!r} has embeddings for {self.architecture.vocab} tokens, but its tokenizer has "
                f"{size}. Resize the embeddings, or restore the model's own tokenizer."
            )
        return dataclasses.replace(self, tokenizer=tokenizer)

    def with_heads(self, heads: Heads | None) -> "ModelFiles":
        """Return a copy whose config describes `heads`. A model that already has heads keeps its pad token."""
        candidates = [self.config.get("pad_token_id")] if read_heads(self.config) else []
        if self.tokenizer is not None:
            candidates += [self.tokenizer.pad_token_id, self.tokenizer.eos_token_id]
        pad = next((token for token in candidates if token is not None), None)
        return dataclasses.replace(self, config=with_heads(self.config, heads, pad)).with_towers(self.towers)

    def with_towers(self, towers: TowerAddress | None) -> "ModelFiles":
        """Return a copy whose exports take their towers from `towers`. A reward model never has towers."""
        return dataclasses.replace(self, towers=None if _is_classifier(self.config) else towers)

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """Return every end-of-sequence id that the files name, and the id that closes a turn in the chat template."""
        settings = (
            self.tokenizer.eos_token_id,
            self.config.get("eos_token_id"),
            self.generation_config.get("eos_token_id"),
        )
        ids: list[int | None] = []
        for setting in settings:
            ids += setting if isinstance(setting, list) else [setting]
        distinct = dict.fromkeys(token for token in ids if token is not None)
        return with_turn_end(tuple(distinct), self.tokenizer)

    def save(self, folder: Path, dtype: str = "float32") -> None:
        """Write the config, the generation config and the tokenizer for an export whose weights are in `dtype`."""
        folder.mkdir(parents=True, exist_ok=True)
        config = {key: value for key, value in self.config.items() if key not in NOT_SAVED} | {"dtype": dtype}
        (folder / "config.json").write_text(json.dumps(portable_config(config), indent=2))
        self.save_text_settings(folder)

    def save_text_settings(self, folder: Path) -> None:
        """Write the tokenizer with its templates, and a generation_config.json that names every stop."""
        # Without a generation_config.json, transformers would have taken these two from config.json.
        inherited = ("bos_token_id", "pad_token_id")
        settings: dict[str, Any] = {key: self.config[key] for key in inherited if key in self.config}
        settings |= self.generation_config
        settings.pop("_from_model_config", None)  # With it, transformers may go back to config.json's stop ids.
        extra_ids = [stop for stop in self.stops if isinstance(stop, int)]
        ids = list(dict.fromkeys([*self.stop_ids, *extra_ids]))
        if ids:
            settings["eos_token_id"] = ids
        strings = [stop for stop in self.stops if isinstance(stop, str)]
        if strings:
            settings["stop_strings"] = strings
        tokens = max(len(self.tokenizer), 1 + max(self.tokenizer.added_tokens_decoder, default=0))
        padding_ids = range(tokens, self.architecture.vocab)
        if padding_ids:  # The sampler never draws ids that the tokenizer lacks, so transformers should not either.
            settings["suppress_tokens"] = sorted({*(settings.get("suppress_tokens") or ()), *padding_ids})
        (folder / "generation_config.json").write_text(json.dumps(settings, indent=2))
        save_tokenizer(self.tokenizer, folder)


def _is_classifier(config: Config) -> bool:
    """Return whether a config.json has a score head in place of the language-model head."""
    heads = read_heads(config)
    return heads is not None and heads.classifies


def small_files(name: str, revision: str | None) -> Path:
    """Return a local folder with the model's config and tokenizer files, after downloading them if need be."""
    return _local_folder(name, _SMALL_FILE_PATTERNS) or hub.small_files(name, revision)


def weight_files(name: str, small: Path, file: str = "model.safetensors") -> Path:
    """Return a local folder with the weights in `file`, or in the shards that its index names.

    `small` is what `small_files` returned. A hub model's weights come from the same commit as those files.
    """
    index = f"{file}.index.json"
    if folder := _local_folder(name, [file.replace(".", "*."), index]):
        return folder
    path = hub.first_file(name, small.name, [file, index])
    if path.name == index:
        hub.require_files(name, small.name, shard_names(path))
    return path.parent


def holds_weights(name: str) -> bool:
    """Return whether a name is that of a folder, on a disk or in a bucket, with a whole model's weights in it."""
    folder = locate(name)
    return any((folder / file).exists() for file in ("model.safetensors", "model.safetensors.index.json"))


def shard_names(index: Path) -> list[str]:
    """Return the files that a safetensors index names, all of which must be inside its folder."""
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise ConfigError(f"{index} has no weight_map. Download or save it again.")
    names = sorted(set(map(str, weight_map.values())))
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise ConfigError(f"{index} names {name!r}, which is outside its folder. Download or save it again.")
    return names


def _local_folder(name: str, patterns: list[str]) -> Path | None:
    """Return the model's local folder, or a copy of the matching files in its bucket. A hub name gives None."""
    if "://" in name:
        return local_copy(locate(name), patterns)
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise ConfigError(f"model {name!r} is a file. Name the folder that holds config.json and the weights.")
    if looks_local(name):
        raise missing_path("model", path)
    return None
