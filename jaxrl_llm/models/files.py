"""A Hugging Face model's small files: config, tokenizer and stop ids. Enough to check a job before weights load."""

import dataclasses
import json
import os
import re
from pathlib import Path
from typing import Any

from jaxrl_llm.errors import ConfigError, missing_path, summary
from jaxrl_llm.models import hub
from jaxrl_llm.models.architecture import Dimensions
from jaxrl_llm.models.families import read_architecture, text_config
from jaxrl_llm.models.heads import Heads, read_heads, with_heads
from jaxrl_llm.storage import local_copy, locate

_SMALL = ["*.json", "*.jinja", "*.model", "merges.txt"]
_NOT_SAVED = ("torch_dtype", "auto_map")  # the latter names code, which was not what ran and is not copied
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def looks_local(name: str) -> bool:
    """Whether a name is meant as a path rather than as a name on the hub."""
    path = Path(name)
    return path.exists() or not _HUB_NAME.fullmatch(name) or (len(path.parts) > 1 and path.parent.is_dir())


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"{path} cannot be read ({summary(error)}). Download or save it again.") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{path} does not hold a JSON object. Download or save it again.")
    return content


@dataclasses.dataclass(frozen=True, eq=False)
class ModelFiles:
    name: str  # as the user gave it
    config: dict[str, Any] = dataclasses.field(repr=False)
    generation_config: dict[str, Any] = dataclasses.field(repr=False)
    tokenizer: Any = dataclasses.field(repr=False)
    architecture: Dimensions
    has_vision: bool = False  # whether the files also hold a vision tower, which is left out

    @classmethod
    def open(
        cls, name: str, revision: str | None = None, with_tokenizer: bool = True, folder: Path | None = None
    ) -> "ModelFiles":
        """`folder` is what `small_files` gave, if it has been asked: each time is a call to the hub."""
        folder = folder or small_files(name, revision)
        if not (folder / "config.json").is_file():
            raise ConfigError(f"model {name!r} has no config.json. Name a Hugging Face model or a run folder.")
        config, generation = read_json(folder / "config.json"), folder / "generation_config.json"
        text = text_config(config)
        if vision := text["model_type"] != config["model_type"]:
            if read_heads(config):
                raise ConfigError(f"model {name!r} is a classifier with a vision tower. Use one for text alone.")
            outer = {key: config[key] for key in ("eos_token_id", "dtype", "torch_dtype") if key in config}
            config = text | outer | {"architectures": ["Gemma3ForCausalLM"]}
        generation_config = read_json(generation) if generation.exists() else {}
        files = cls(name, config, generation_config, None, read_architecture(text), vision)
        return files.with_tokenizer(load_tokenizer(name, folder)) if with_tokenizer else files

    def with_tokenizer(self, tokenizer: Any) -> "ModelFiles":
        # Gemma 3's smallest models have no embedding for the image token at the end of their tokenizer.
        size = len(tokenizer) - (tokenizer.convert_ids_to_tokens(len(tokenizer) - 1) == "<image_soft_token>")
        if size > self.architecture.vocab:
            raise ConfigError(
                f"model {self.name!r} has embeddings for {self.architecture.vocab} tokens, but its tokenizer has "
                f"{size}. Resize the embeddings, or restore the model's own tokenizer."
            )
        return dataclasses.replace(self, tokenizer=tokenizer)

    def with_heads(self, heads: Heads | None) -> "ModelFiles":
        own = self.config.get("pad_token_id") if read_heads(self.config) else None
        named = (self.tokenizer.pad_token_id, self.tokenizer.eos_token_id) if self.tokenizer is not None else ()
        pad = next((token for token in (own, *named) if token is not None), None)
        return dataclasses.replace(self, config=with_heads(self.config, heads, pad))

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """Every id that any of the files calls an end. Their sampling defaults, such as top_k, are never used."""
        named = self.tokenizer.eos_token_id, self.config.get("eos_token_id"), self.generation_config.get("eos_token_id")
        ids = [i for value in named for i in (value if isinstance(value, list) else [value]) if i is not None]
        return tuple(dict.fromkeys(ids))

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        config = {key: value for key, value in self.config.items() if key not in _NOT_SAVED} | {"dtype": "float32"}
        (folder / "config.json").write_text(json.dumps(config, indent=2))
        if self.generation_config:
            (folder / "generation_config.json").write_text(json.dumps(self.generation_config, indent=2))
        self.tokenizer.save_pretrained(folder)


def small_files(name: str, revision: str | None) -> Path:
    """Return a local folder with the model's config and tokenizer files, after downloading them if need be."""
    return _own_folder(name, _SMALL) or hub.small_files(name, revision)


def weight_files(name: str, small: Path, file: str = "model.safetensors") -> Path:
    """Return a local folder with the weights in `file`, or in the shards that its index names.

    `small` is what `small_files` returned. A hub model's weights come from the same commit as those files.
    """
    index = f"{file}.index.json"
    if folder := _own_folder(name, [file.replace(".", "*."), index]):
        return folder
    found = hub.first_file(name, small.name, [file, index])
    if found.name == index:
        hub.require_files(name, small.name, shard_names(found))
    return found.parent


def shard_names(index: Path) -> list[str]:
    """Return the files that a safetensors index names, all of which must be inside its folder."""
    homes = read_json(index).get("weight_map")
    if not isinstance(homes, dict):
        raise ConfigError(f"{index} has no weight_map. Download or save it again.")
    names = sorted(set(map(str, homes.values())))
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise ConfigError(f"{index} names {name!r}, which is outside its folder. Download or save it again.")
    return names


def _own_folder(name: str, patterns: list[str]) -> Path | None:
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


def has_tokenizer(folder: Path) -> bool:
    return any((folder / file).exists() for file in ("tokenizer.json", "tokenizer.model", "vocab.json"))


def load_tokenizer(name: str, folder: Path) -> Any:
    if not has_tokenizer(folder):
        raise ConfigError(f"model {name!r} has no tokenizer.json. Save its tokenizer into the same folder.")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # it would warn that PyTorch is missing
    from transformers import AutoTokenizer

    try:
        _check_tokenizer_class(folder)
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises bare Exceptions
        raise ConfigError(f"The tokenizer of {name!r} cannot be loaded ({summary(error)}). Save it again.") from None
    tokenizer.init_kwargs.pop("auto_map", None)  # as for the model's config
    return tokenizer


def _check_tokenizer_class(folder: Path) -> None:
    """transformers loads the folder with whichever of its classes that names, and forgets `trust_remote_code`."""
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase
    from transformers.models.auto.tokenization_auto import get_tokenizer_config, tokenizer_class_from_name

    configs = get_tokenizer_config(folder), PreTrainedConfig.get_config_dict(folder)[0]
    for name in filter(None, (config.get("tokenizer_class") for config in configs)):
        for kind in filter(None, map(tokenizer_class_from_name, (name, name.removesuffix("Fast"), f"{name}Fast"))):
            if not (isinstance(kind, type) and issubclass(kind, PreTrainedTokenizerBase)):
                raise ValueError(f"its tokenizer_class is {name!r}, which is not a tokenizer")
