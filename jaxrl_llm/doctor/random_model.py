"""Qwen3 models with random weights and a made-up tokenizer, which need no download."""

import json
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxrl_llm.models.compute import Compute
from jaxrl_llm.models.decoder import Decoder
from jaxrl_llm.models.files import ModelFiles
from jaxrl_llm.models.model import Model

QWEN3_0_6B: dict[str, Any] = {
    "model_type": "qwen3",
    "vocab_size": 151_936,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
    "rope_theta": 1e6,
    "num_hidden_layers": 28,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
_END = "<end>"  # Token 0. Every other token is spelled as its id.


def write_config(folder: Path, config: dict[str, Any]) -> str:
    """Make `folder` a model folder that has a config and no weights, and return its name."""
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def network_of(config: dict[str, Any], mesh: Mesh) -> Decoder:
    """Return the network that a run would build on `mesh`, with the hardware's default dtype and kernels."""
    return Compute().decoder(_files(config).architecture, mesh)


def random_model(config: dict[str, Any], mesh: Mesh) -> Model:
    """Return a model whose weights are in host memory, so that a run's copy is the only one on the devices.

    Norms are 1 and matrices preserve variance. Smaller weights would make every token equally likely, whatever
    attention computed.
    """
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast  # Transformers takes seconds to import.

    random = np.random.default_rng(0)

    def draw(path: Any, leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        if "norm" in jax.tree_util.keystr(path):
            return np.ones(leaf.shape, np.float32)
        return (random.random(leaf.shape, np.float32) - 0.5) * (12 / leaf.shape[-1]) ** 0.5

    vocabulary = {_END: 0} | {str(token): token for token in range(1, config["vocab_size"])}
    words = Tokenizer(models.WordLevel(vocabulary, _END))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    files = _files(config).with_tokenizer(PreTrainedTokenizerFast(tokenizer_object=words, eos_token=_END))
    network = network_of(config, mesh)
    return Model(jax.tree.map_with_path(draw, network.abstract_params()), network, files)


def random_ids(config: dict[str, Any], lengths: Iterable[int]) -> list[list[int]]:
    """Return a sequence of each length, without end tokens. Every call gives the same ones."""
    random = np.random.default_rng(1)
    return [random.integers(1, config["vocab_size"], length).tolist() for length in lengths]


def as_text(ids: list[int]) -> str:
    """Return the text that a random model's tokenizer encodes as `ids`."""
    return " ".join(map(str, ids))


def _files(config: dict[str, Any]) -> ModelFiles:
    with tempfile.TemporaryDirectory() as folder:
        return ModelFiles.open(write_config(Path(folder), config), with_tokenizer=False)
