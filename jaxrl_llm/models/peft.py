"""Reading and writing LoRA adapters in the format of Hugging Face's PEFT library."""

import contextlib
import dataclasses
import json
import logging
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, TypedDict

import numpy as np
from safetensors import SafetensorError, safe_open

from jaxrl_llm.errors import ConfigError, summary
from jaxrl_llm.models.architecture import Architecture, is_of_a_tower, text_only_name, weight_table
from jaxrl_llm.models.files import ModelFiles
from jaxrl_llm.models.heads import KEY, Heads, read_heads
from jaxrl_llm.models.hf_config import read_architecture, read_json, text_config
from jaxrl_llm.models.lora import EXPERT_TARGETS, Lora
from jaxrl_llm.models.vision.tower_table import PEFT_PREFIX, TrainedTower
from jaxrl_llm.models.vision.vision_files import VisionFiles
from jaxrl_llm.models.weight_table import Table, role
from jaxrl_llm.models.weights import HEAD, Overlay, stored_names, write_tensors
from jaxrl_llm.storage import Writer

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
STEM = "base_model.model."  # PEFT puts this prefix before the name of every tensor.
_TASKS = {"response": "SEQ_CLS", "step": "TOKEN_CLS"}
_BASE = "jaxrl_llm_base"  # The safetensors metadata key that holds the base model's name and fingerprint.
_IMAGE_PROCESSOR = "jaxrl_llm_image_processor"  # The key that holds the changes to the image processor's settings.
_MUST_BE_OFF = (
    *("use_dora", "rank_pattern", "alpha_pattern", "layers_to_transform", "lora_bias"),
    *("layer_replication", "trainable_token_indices", "alora_invocation_tokens"),
)
_REQUIRED_VALUES = {"peft_type": "LORA", "bias": "none"}
# These values of init_lora_weights leave the base model as it is. Other initialisations subtract from its weights.
_KEEPS_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")


class LoraSizes(TypedDict):
    """The keyword arguments of `Lora` that an adapter's config gives."""

    rank: int
    alpha: float
    dropout: float


class Address(NamedTuple):
    """The name and revision by which a model's weights can be opened again."""

    name: str
    revision: str | None = None


def read_config(folder: Path, own_base: Address | None = None) -> tuple[Address, LoraSizes, Heads | None]:
    """Return an adapter's base model, its rank, alpha and dropout, and the heads that were trained with it.

    If `own_base` is given, it replaces the base model that the config names.
    """
    path = folder / CONFIG
    config = read_json(path)
    rates = next((rates for rates, task in _TASKS.items() if task == config.get("task_type")), None)
    heads = read_heads(config) or (Heads(rates=rates) if rates else None)

    unsupported = [key for key in _MUST_BE_OFF if config.get(key)]
    unsupported += [key for key, value in _REQUIRED_VALUES.items() if config.get(key, value) != value]
    if config.get("init_lora_weights", True) not in _KEEPS_THE_BASE:
        unsupported.append("init_lora_weights")
    if unsupported:
        key = unsupported[0]
        raise ConfigError(f"In {path}, {key} is {config[key]!r}, but only plain LoRA is supported. Merge it with PEFT.")

    base, revision = own_base or (config.get("base_model_name_or_path", ""), config.get("revision"))
    rank = config.get("r", "")
    alpha = config.get("lora_alpha", "")
    valid_sizes = type(rank) is int and isinstance(alpha, int | float) and rank > 0 and 0 < alpha < math.inf
    if not (base and isinstance(base, str) and isinstance(revision, str | None) and valid_sizes):
        raise ConfigError(
            f"{path} needs base_model_name_or_path, and r and lora_alpha above 0, but they are {base!r}, {rank!r} and "
            f"{alpha!r}. Set them there."
        )
    dropout = config.get("lora_dropout") or 0.0
    if not (isinstance(dropout, int | float) and 0 <= dropout < 1):
        raise ConfigError(f"In {path}, lora_dropout is {dropout!r}. Set it there to 0 or more, and below 1.")
    if config.get("use_rslora"):  # Rank-stabilised LoRA scales by alpha / sqrt(rank).
        alpha = alpha * rank**0.5
    return Address(base, revision), {"rank": rank, "alpha": alpha, "dropout": dropout}, heads


class Header(NamedTuple):
    """The header of an adapter's safetensors file: the shapes of its tensors, and its metadata."""

    file: Path
    shapes: dict[str, list[int]]  # The keys are the tensors' names in the file.
    metadata: dict[str, str]

    @classmethod
    def read(cls, file: Path) -> "Header":
        """Read a file's header, without reading its tensors."""
        try:
            with safe_open(file, "numpy") as opened:
                shapes = {name: opened.get_slice(name).get_shape() for name in opened.offset_keys()}
                return cls(file, shapes, opened.metadata() or {})
        except (OSError, SafetensorError) as error:
            raise ConfigError(f"{file} cannot be read ({summary(error)}). Save it again with PEFT.") from None

    def image_processor(self) -> dict[str, object]:
        """Return the settings of the image processor in which the adapter's run differed from the base model."""
        try:
            return dict(json.loads(self.metadata.get(_IMAGE_PROCESSOR, "{}")))
        except (ValueError, TypeError) as error:
            raise ConfigError(
                f"The adapter's {_IMAGE_PROCESSOR} is not valid ({summary(error)}). Export it again."
            ) from None

    def base_fingerprint(self, base: Address) -> int | None:
        """Return the base model's fingerprint at the export, or None if none was recorded for `base`."""
        with contextlib.suppress(KeyError, ValueError, TypeError):
            name, fingerprint = json.loads(self.metadata[_BASE])
            return int(fingerprint) if name == base.name else None
        return None


def read_whole_modules(folder: Path, header: Header, files: ModelFiles) -> tuple[Overlay | None, ModelFiles]:
    """Return the base's tensors that the adapter replaces (`modules_to_save`), and the base's files to match.

    New embeddings may have another vocabulary size. PEFT trains a copy of each listed module, so listing the
    embeddings or the head unties them, unless `ensure_weight_tying` is set.
    """
    architecture = files.architecture
    assert isinstance(architecture, Architecture)
    table = weight_table(dataclasses.replace(architecture, tied=False))
    replaceable = stored_names(table)
    embed = table["embed"].stored_as
    stored = {canonical(name): name for name in header.shapes if canonical(name) in replaceable}
    if not stored:
        return None, files

    config = read_json(folder / CONFIG)
    copies_embed = any(embed.endswith(f"{module}.weight") for module in config.get("modules_to_save") or ())
    unties = architecture.tied and not config.get("ensure_weight_tying") and (HEAD in stored or copies_embed)
    if architecture.tied and not unties and HEAD in stored:
        stored.setdefault(embed, stored.pop(HEAD))
    changes: dict[str, bool | int] = {"tie_word_embeddings": architecture.tied and not unties}
    if embed in stored:
        changes["vocab_size"] = header.shapes[stored[embed]][0]
    changed = files.config | changes
    files = dataclasses.replace(files, config=changed, architecture=read_architecture(text_config(changed)))
    return Overlay(header.file, {name: table_name for table_name, name in stored.items()}, unties), files


def read_targets(folder: Path, header: Header, base: Table) -> tuple[str, ...]:
    """Return the projections that an adapter targets. The tensors' names decide, as target_modules may be a pattern."""
    stored = {re.sub(r"\.\d+\.", ".{}.", canonical(name)) for name in header.shapes}
    possible = Lora().resolved(base).table(base)["layers"]
    targets = [
        role(key).removesuffix("_a") for key in possible if key.endswith("_a") and possible[key].stored_as in stored
    ]
    if any(".experts.base_layer.lora_A." in name for name in stored):
        targets += EXPERT_TARGETS
    elif any(".experts.lora_A." in name for name in stored):  # Either matrix has this name if it is the only one.
        config = read_json(folder / CONFIG)
        adapts_down = "down_proj" in str(config.get("target_parameters") or config.get("target_modules"))
        targets.append("expert_down" if adapts_down else "expert_gate_up")
    return tuple(dict.fromkeys(targets))


def tower_names(header: Header, vision: VisionFiles | None) -> dict[str, str]:
    """Return the name in a tower's table of each of the adapter's tensors that belongs to the vision tower."""
    if vision is None:
        return {}
    of_tower = [name for name in header.shapes if is_of_a_tower(name)]
    return {name: PEFT_PREFIX + vision.model.table_name(name.removeprefix(STEM)) for name in of_tower}


def canonical(name: str) -> str:
    """Return the weight table's name for a tensor in an adapter's file."""
    name = text_only_name(name)
    return name if ".lora_" in name else name.removeprefix(STEM)  # A head has the same name as in the model.


def adapter_writers(
    lora: Lora,
    heads: Heads | None,
    tower: TrainedTower | None,
    base: Table,
    files: ModelFiles,
    address: Address | None,
    base_fingerprint: int,
    image_processor: Mapping[str, object],
    tensors: Iterator[tuple[str, np.ndarray]],
) -> Iterator[Writer]:
    """Yield the writers of an adapter's export: its weights, its tokenizer and stop settings, and its config."""
    if address is None:
        message = (
            "No folder holds the weights that this adapter was trained on, so it cannot be loaded until "
            "base_model_name_or_path in its %s names exactly those. The merged export needs no base."
        )
        logging.getLogger(__name__).warning(message, CONFIG)
    inner = f"model.{files.language_model}." if files.language_model and address else "model."
    named = {
        STEM + name.replace(".model.layers.", f".{inner}layers.").removeprefix(STEM): tensor for name, tensor in tensors
    }
    metadata = {_BASE: json.dumps([address.name, base_fingerprint])} if address else {}
    if image_processor:
        metadata[_IMAGE_PROCESSOR] = json.dumps(dict(image_processor))
    yield lambda folder: write_tensors(named, WEIGHTS, folder, **metadata)
    yield files.save_text_settings
    modules, parameters = _target_names(lora, base)
    pattern = rf".*{files.language_model}.*\.({'|'.join(modules)})" if inner != "model." and modules else None
    if tower:  # A list would match the ends of names, and so the tower's q_proj as well as the language model's.
        in_tower = [re.escape(f"model.{name}").replace(r"\{\}", r"\d+") for name in tower.modules]
        in_text = [rf"{re.escape(inner)}layers\.\d+\.{re.escape(name)}" for name in modules]
        pattern = "|".join([*([pattern] if pattern else in_text), *in_tower])
    config: dict[str, object] = {
        "peft_type": "LORA",
        "task_type": _TASKS.get(heads.rates if heads else "", "CAUSAL_LM"),
        "base_model_name_or_path": address and address.name,
        "revision": address and address.revision,
        "r": lora.rank,
        "lora_alpha": lora.scale * lora.rank,
        "lora_dropout": lora.dropout,
        "target_modules": pattern or modules,
        "fan_in_fan_out": any(weight.transposed for weight in base["layers"].values()),
    }
    if parameters:
        config["target_parameters"] = parameters
    if heads and heads.classifies:
        config["modules_to_save"] = [base["score"].stored_as.removesuffix(".weight")]
    if heads and heads.target_rate:
        config[KEY] = dataclasses.asdict(heads)
    yield lambda folder: (folder / CONFIG).write_text(json.dumps(config, indent=2))


def _target_names(lora: Lora, base: Table) -> tuple[list[str], list[str]]:
    """Return an adapter's `target_modules`, and its `target_parameters`, which are the experts' fused matrices."""
    modules = set()
    parameters = set()
    for weight in lora.table(base)["layers"].values():
        within_layer = weight.stored_as.split("{}.", 1)[1].rpartition(".lora_")[0]
        if weight.stacked == 1:
            modules.add(within_layer)
        else:
            parameters.add(within_layer.replace("{}.", ""))
    return sorted(modules), sorted(parameters)
