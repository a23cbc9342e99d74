"""Linear heads that are trained and saved as part of a model.

A reward model has a score head in place of the language-model head. Q-learning adds Q heads beside the language-model
head. In shapes, R is packed rows and M is the positions that are read in a row.
"""

import dataclasses
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_llm.errors import ConfigError, suggest, summary
from jaxrl_llm.kernels.protocol import check_settings
from jaxrl_llm.models.architecture import Architecture
from jaxrl_llm.models.families import FAMILIES
from jaxrl_llm.models.families.family import Config
from jaxrl_llm.models.weight_table import Table, Weight

KEY = "jaxrl_llm_heads"  # The config key for the settings that transformers' own keys cannot express.
TARGET = "target_"  # The prefix of a target network's weights.
NAMES = tuple(prefix + name for prefix in ("", TARGET) for name in ("score", "score_bias", "q", "twin_q"))
_TASKS = {"response": "ForSequenceClassification", "step": "ForTokenClassification", "token": "ForCausalLM"}
# These config keys may describe a head that the model used to have, and transformers would still obey them.
_STALE_HEAD_KEYS = ("num_labels", "problem_type", "token_classification_bias")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Heads:
    """Linear heads that the policy's optimizer trains, and that are saved and exported with the model.

    Attributes:
        rates: What the heads score. With "response" (at its last token) or "step" (each step of a response), the
            model gives `values` and generates no text. With "token" (each possible next token), the model gives `q`
            as well as its log-probs.
        twin: Whether there is a second Q head.
        target_rate: If set, each head has a target network, which moves this fraction of the way to the head after
            each update.
        steer: Decoding adds this multiple of the target network's Q to the logits. With twins, it takes the smaller Q.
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
            raise ConfigError(
                "heads' rates is 'token', but Q heads need target networks to decode with. Set heads' target_rate."
            )

    @property
    def classifies(self) -> bool:
        """Return whether a score head replaces the language-model head."""
        return self.rates != "token"

    @property
    def outputs(self) -> tuple[str, ...]:
        """Return the names of the kernel inputs that these heads supply."""
        if self.classifies:
            return ("values", "q", "target_q") if self.target_rate else ("values", "q")
        names = ("q", "q_gap", "target_q", "target_max")
        return (*names, "twin_q") if self.twin else names

    def table(self, architecture: Architecture) -> Table:
        """Return the table of the heads' weights, with those of their target networks."""
        width = architecture.width
        if self.rates == "response":
            table = {"score": Weight("score.weight", (1, width), "_ _")}
        elif self.rates == "step":  # A step has two logits, wrong and right, like transformers' process reward models.
            module = FAMILIES[architecture.family].weights.token_classifier
            table = {
                "score": Weight(f"{module}.weight", (2, width), "_ _"),
                "score_bias": Weight(f"{module}.bias", (2,), "_"),
            }
        else:
            names = ("q", "twin_q") if self.twin else ("q",)
            table = {name: Weight(f"{name}_head.weight", (architecture.vocab, width), "vocab embed") for name in names}
        if self.target_rate:
            for name, weight in list(table.items()):
                table[TARGET + name] = dataclasses.replace(weight, stored_as=TARGET + weight.stored_as)
        return table


def initial_heads(abstract: Mapping[str, jax.ShapeDtypeStruct], seed: int) -> dict[str, Array]:
    """Return new heads with the shapes and shardings of `abstract`.

    A score head starts at zero. A Q head starts near zero, differs from its twin and equals its target network.
    """

    def initial(name: str, shape: tuple[int, ...], seed: Array) -> Array:
        if not name.endswith("q"):
            return jnp.zeros(shape)
        key = jax.random.fold_in(jax.random.key(seed), zlib.crc32(name.encode()))
        return jax.random.normal(key, shape) * 0.01 / shape[-1] ** 0.5

    def make(seed: Array) -> dict[str, Array]:
        return {
            name: initial(name.removeprefix(TARGET), leaf.shape, seed).astype(leaf.dtype)
            for name, leaf in abstract.items()
        }

    return jax.jit(make, out_shardings={name: leaf.sharding for name, leaf in abstract.items()})(np.uint32(seed))


def rating(weights: Mapping[str, Array], hidden: Array, name: str = "score") -> Array:
    """Return a score head's output [R, M] in float32, for hidden states [R, M, width].

    For a head that scores steps, the output is the log-odds that the step is right.
    """
    # With only one or two outputs, the product is too small to need a matmul.
    terms = hidden[..., None, :] * weights[name].astype(jnp.float32)
    logits = terms.sum(-1) + weights.get(f"{name}_bias", 0.0)
    return logits[..., 1] - logits[..., 0] if logits.shape[-1] == 2 else logits[..., 0]


def read_heads(config: Config) -> Heads | None:
    """Return the heads that a model's config.json describes, or None for a plain language model."""
    if config.get(KEY) is not None:
        try:
            return Heads(**config[KEY])
        except TypeError as error:
            raise ConfigError(f"The model's {KEY} is not valid ({summary(error)}). Export it again.") from None
    task = str((config.get("architectures") or [""])[0])
    labels = config.get("num_labels") or 2
    if isinstance(config.get("id2label"), Mapping):
        labels = len(config["id2label"])
    for rates, expected in (("response", 1), ("step", 2)):
        if task.endswith(_TASKS[rates]):
            if labels != expected:
                raise ConfigError(
                    f"The model is a {task} with {labels} labels. Use one with {expected}, "
                    f"which is how many a model that scores each {rates} has."
                )
            return Heads(rates=rates)
    return None


def with_heads(config: Config, heads: Heads | None, pad: int | None) -> dict[str, Any]:
    """Return a copy of a config.json that describes `heads`.

    A classifier's config needs `pad`, because transformers reads the score at the last token that is not `pad`.
    """
    config = {key: value for key, value in config.items() if key != KEY}
    if heads and heads.classifies:
        labels = ("reward",) if heads.rates == "response" else ("wrong", "right")
        config = {key: value for key, value in config.items() if key not in _STALE_HEAD_KEYS}
        config |= {
            "architectures": [FAMILIES[config["model_type"]].class_prefix + _TASKS[heads.rates]],
            "id2label": {str(number): label for number, label in enumerate(labels)},
            "label2id": {label: number for number, label in enumerate(labels)},
            "pad_token_id": pad,
        }
    if heads and heads.target_rate:
        config[KEY] = dataclasses.asdict(heads)
    return config
