"""Writing a config and a tokenizer so that transformers 4.57 and 5 read them alike.

Version 5 reads the older spellings. Version 4 passes over the newer ones in silence, and uses its defaults instead.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxrl_llm.models.families import USERS_OWN, text_config


def portable_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a model's config.json in the spellings that both versions read."""
    portable = dict(config)
    if config["model_type"] == USERS_OWN:
        return portable
    resolved = text_config(config)
    portable["tie_word_embeddings"] = resolved["tie_word_embeddings"]
    if config["model_type"] == "qwen3_moe":
        portable.pop("num_local_experts", None)
        portable["num_experts"] = resolved["num_local_experts"]
    if config.get("rope_parameters"):
        portable |= _older_rope(resolved["rope_parameters"])
        sliding = resolved["rope_parameters"].get("sliding_attention", {})
        if sliding.get("rope_type", "default") == "default":  # Version 4 has no spelling for any other.
            del portable["rope_parameters"]
    return portable


def _older_rope(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Return version 4's keys for `rope_parameters`, which in Gemma 3 has an entry for each kind of layer."""
    scaling = dict(parameters.get("full_attention", parameters))
    older = {"rope_theta": scaling.pop("rope_theta")}
    older["rope_scaling"] = None if scaling["rope_type"] == "default" else scaling
    if "sliding_attention" in parameters:
        older["rope_local_base_freq"] = parameters["sliding_attention"]["rope_theta"]
    return older


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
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
    config["model_input_names"] = ["input_ids", "attention_mask"]  # Version 4 would add one that no decoder takes.
    config["padding_side"] = tokenizer.padding_side
    pre_tokenizer = tokenizer.backend_tokenizer.pre_tokenizer
    if hasattr(pre_tokenizer, "add_prefix_space"):  # Version 4 overwrites it with this setting.
        config["add_prefix_space"] = pre_tokenizer.add_prefix_space
    if isinstance(config.get("extra_special_tokens"), list):  # Version 4 expects a mapping under this name.
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    path.write_text(json.dumps(config, indent=2, ensure_ascii=False) + "\n", "utf-8")
