"""Loading and saving a model's tokenizer, and finding the token with which its chat template ends a turn."""

import functools
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING

from jaxrl_llm.errors import ConfigError, summary
from jaxrl_llm.models import hub
from jaxrl_llm.models.families import FAMILIES
from jaxrl_llm.models.hf_config import read_json

if TYPE_CHECKING:
    import transformers

type Tokenizer = "transformers.PreTrainedTokenizerBase"

_ANSWER = "Zq0qZ"  # A placeholder for the assistant's text, which is easy to find in a rendered conversation.
_EXCHANGE = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _ANSWER}]


def has_tokenizer(folder: Path) -> bool:
    """Return whether a folder holds a tokenizer's vocabulary."""
    return any((folder / file).exists() for file in ("tokenizer.json", "tokenizer.model", "vocab.json"))


def load_tokenizer(name: str, folder: Path) -> Tokenizer:
    """Load the tokenizer in `folder` without running code from the folder. `name` is for error messages."""
    if not has_tokenizer(folder):
        raise ConfigError(f"model {name!r} has no tokenizer.json. Save its tokenizer into the same folder.")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # transformers would warn that PyTorch is missing.
    from transformers import AutoTokenizer

    try:
        _check_tokenizer_class(folder)
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises plain `Exception`.
        raise ConfigError(f"The tokenizer of {name!r} cannot be loaded ({summary(error)}). Save it again.") from None
    tokenizer.init_kwargs.pop("auto_map", None)  # It names custom code, which an export does not copy.
    tokenizer.chat_template = _processor_template(folder) or tokenizer.chat_template
    return tokenizer


def _processor_template(folder: Path) -> str | None:
    """Return the processor's chat template, if the model was trained with that one and its tokenizer's may differ."""
    if not all((folder / file).exists() for file in (hub.PROCESSOR_TEMPLATE, "config.json")):
        return None
    family = FAMILIES.get(str(read_json(folder / "config.json").get("model_type")))
    if not (family and family.processor_template):
        return None
    return read_json(folder / hub.PROCESSOR_TEMPLATE).get("chat_template")


def _check_tokenizer_class(folder: Path) -> None:
    """Raise if the folder's `tokenizer_class` names something in transformers that is not a tokenizer.

    transformers loads the folder with whichever of its classes is named there, and drops `trust_remote_code`.
    """
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase
    from transformers.models.auto.tokenization_auto import get_tokenizer_config, tokenizer_class_from_name

    for config in (get_tokenizer_config(folder), PreTrainedConfig.get_config_dict(folder)[0]):
        name = config.get("tokenizer_class")
        if not name:
            continue
        for spelling in (name, name.removesuffix("Fast"), f"{name}Fast"):
            named_class = tokenizer_class_from_name(spelling)
            if named_class and not (isinstance(named_class, type) and issubclass(named_class, PreTrainedTokenizerBase)):
                raise ValueError(f"its tokenizer_class is {name!r}, which is not a tokenizer")


def save_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    """Save a tokenizer under the class that takes tokenizer.json as it is.

    A family's own class rebuilds parts of the tokenizer, such as the rule that adds a BOS token, from settings whose
    defaults differ between the versions.
    """
    tokenizer.save_pretrained(folder)
    if not (folder / "tokenizer.json").exists():
        return
    path = folder / "tokenizer_config.json"
    config = json.loads(path.read_bytes())
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    config["model_input_names"] = ["input_ids", "attention_mask"]  # Version 4 would add an input that no decoder takes.
    config["padding_side"] = tokenizer.padding_side
    pre_tokenizer = tokenizer.backend_tokenizer.pre_tokenizer
    if hasattr(pre_tokenizer, "add_prefix_space"):  # Version 4 overwrites the attribute with this setting.
        config["add_prefix_space"] = pre_tokenizer.add_prefix_space
    if isinstance(config.get("extra_special_tokens"), list):  # Version 4 expects a mapping under this name.
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    path.write_text(json.dumps(config, indent=2, ensure_ascii=False) + "\n", "utf-8")


def with_turn_end(stop_ids: tuple[int, ...], tokenizer: Tokenizer) -> tuple[int, ...]:
    """Return `stop_ids` with the token that closes the assistant's turn in the chat template.

    A base model's files may not list that token as an end of sequence. If a stop id already closes the turn, nothing is
    added.
    """
    if not tokenizer.chat_template:
        return stop_ids
    closing = _closing_tokens(tokenizer, str(tokenizer.chat_template))
    return stop_ids if set(closing) & set(stop_ids) else (*stop_ids, *closing[:1])


@functools.lru_cache(maxsize=16)
def _closing_tokens(tokenizer: Tokenizer, template: str) -> list[int]:
    """Return the special tokens that follow an answer whether or not the conversation goes on.

    `template` is not read. It is a parameter so that the cache misses when a tokenizer's template changes.
    """
    try:
        ended = tokenizer.apply_chat_template(list(_EXCHANGE), tokenize=False)
        continued = tokenizer.apply_chat_template(_EXCHANGE + _EXCHANGE[:1], tokenize=False)
    except Exception:  # A template may raise anything. The error is reported later, when a row is rendered.
        return []
    after_ended = tokenizer.encode(ended.partition(_ANSWER)[2], add_special_tokens=False)
    after_continued = tokenizer.encode(continued.partition(_ANSWER)[2], add_special_tokens=False)
    added = tokenizer.added_tokens_decoder
    closing = []
    for token, other in zip(after_ended, after_continued, strict=False):
        if token != other:
            break
        if token in added and added[token].special:
            closing.append(token)
    return closing
