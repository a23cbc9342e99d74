"""Heads that are part of a model: a reward model's in place of the logits, or Q-learning's beside them."""

import dataclasses
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.errors import ConfigError, suggest, summary
from jaxrl_llm.kernels.protocol import check_settings
from jaxrl_llm.models.architecture import Architecture, Table, Weight

KEY = "jaxrl_llm_heads"  # in a config file, for what transformers' own keys cannot say
TARGET = "target_"  # before the name of a weight's slow copy
NAMES = tuple(before + name for before in ("", TARGET) for name in ("score", "score_bias", "q", "twin_q"))
_TASKS = {"response": "ForSequenceClassification", "step": "ForTokenClassification", "token": "ForCausalLM"}
_OF_ANOTHER_HEAD = ("num_labels", "problem_type", "token_classification_bias")  # transformers would obey them
_CLASSES = {
    **{"llama": "Llama", "smollm3": "SmolLM3", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"},
    **{"qwen3_moe": "Qwen3Moe", "gemma2": "Gemma2", "gemma3_text": "Gemma3Text", "olmo2": "Olmo2", "gpt2": "GPT2"},
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Heads:
    """Linear heads that the policy's optimizer trains, and that are saved and exported with the model.

    Attributes:
        rates: A "response", at its last token, or each "step" of it: the model then gives `values`, and no text. Or
            each "token" that it might write next: it then gives `q` beside its log-probs.
        twin: Whether there is a second Q head.
        target_rate: With this, each head has a copy that moves so much of the way to it after each update.
        steer: Decoding adds this times the smaller copy's Q to the logits.
    """

    rates: str = "response"
    twin: bool = False
    target_rate: float | None = None
    steer: float = 0.0

    def __post_init__(self) -> None:
        check_settings("heads", vars(self), ConfigError)
        if self.rates not in _TASKS:
            raise ConfigError(f"heads' rates is {self.rates!r}. {suggest(self.rates, _TASKS)}")
        if self.classifies and (self.twin or self.steer):
            raise ConfigError(f"heads' twin and steer are for Q heads, but these rate a {self.rates}. Leave them out.")
        if not self.classifies and not self.target_rate:
            raise ConfigError("Q heads need slow copies to decode with. Set heads' target_rate.")

    @property
    def classifies(self) -> bool:
        return self.rates != "token"

    @property
    def outputs(self) -> tuple[str, ...]:
        """Those of the kernels' vocabulary that it gives."""
        if self.classifies:
            return ("values", "q", *["target_q"] * bool(self.target_rate))
        return ("q", "q_gap", "target_q", "target_max", *["twin_q"] * self.twin)

    def table(self, a: Architecture) -> Table:
        """A step has two logits, wrong and right, as process reward models do in transformers."""
        module = "classifier" if self.rates == "step" and a.family == "gpt2" else "score"
        table = {"score": Weight(f"{module}.weight", (1 + (self.rates == "step"), a.width), "_ _")}
        if self.rates == "step":
            table["score_bias"] = Weight(f"{module}.bias", (2,), "_")
        if self.rates == "token":
            names = ("q", "twin_q")[: 1 + self.twin]
            table = {name: Weight(f"{name}_head.weight", (a.vocab, a.width), "vocab embed") for name in names}
        copies = table.items() if self.target_rate else ()
        return table | {TARGET + name: dataclasses.replace(w, stored_as=TARGET + w.stored_as) for name, w in copies}


def initial_heads(abstract: dict[str, Any], seed: int) -> dict[str, Any]:
    """A score starts at zero. Q heads start near it, each apart from its twin and equal to its copy."""

    def make() -> dict[str, Array]:
        def drawn(name: str, shape: tuple[int, ...]) -> Array:
            key = jax.random.fold_in(jax.random.key(seed), zlib.crc32(name.encode()))
            return jax.random.normal(key, shape) * 0.01 / shape[-1] ** 0.5 if name.endswith("q") else jnp.zeros(shape)

        return {n: drawn(n.removeprefix(TARGET), leaf.shape).astype(leaf.dtype) for n, leaf in abstract.items()}

    return jax.jit(make, out_shardings={name: leaf.sharding for name, leaf in abstract.items()})()


def rating(weights: Mapping[str, Array], hidden: Array, name: str = "score") -> Array:
    """A classifier's number for each hidden state [R, M, width], in float32. A step's is the logit of being right."""
    terms = hidden[..., None, :] * weights[name].astype(jnp.float32)  # one or two columns are no work for a matrix unit
    logits = terms.sum(-1) + weights.get(f"{name}_bias", 0.0)
    return logits[..., 1] - logits[..., 0] if logits.shape[-1] == 2 else logits[..., 0]


def read_heads(config: Mapping[str, Any]) -> Heads | None:
    """From a model's config.json."""
    if config.get(KEY) is not None:
        try:
            return Heads(**config[KEY])
        except TypeError as error:
            raise ConfigError(f"The model's {KEY} is not valid ({summary(error)}). Export it again.") from None
    task, labels = str((config.get("architectures") or [""])[0]), config.get("num_labels") or 2
    labels = len(config["id2label"]) if isinstance(config.get("id2label"), Mapping) else labels
    for rates, expected in (("response", 1), ("step", 2)):
        if task.endswith(_TASKS[rates]):
            if labels != expected:
                raise ConfigError(f"The model is a {task} with {labels} labels. Use one with {expected}.")
            return Heads(rates=rates)
    return None


def with_heads(config: Mapping[str, Any], heads: Heads | None, pad: int | None) -> dict[str, Any]:
    """A config.json that says what the heads are. transformers reads a classifier at the last id that is not `pad`."""
    config = {key: value for key, value in config.items() if key != KEY}
    if heads and heads.classifies:
        labels = ("reward",) if heads.rates == "response" else ("wrong", "right")
        config = {key: value for key, value in config.items() if key not in _OF_ANOTHER_HEAD}
        config |= {
            "architectures": [_CLASSES[config["model_type"]] + _TASKS[heads.rates]],
            "id2label": {str(number): label for number, label in enumerate(labels)},
            "label2id": {label: number for number, label in enumerate(labels)},
            "pad_token_id": pad,
        }
    return config | ({KEY: dataclasses.asdict(heads)} if heads and heads.target_rate else {})
