"""The config's keys and their defaults."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from jax.sharding import Mesh

from jaxrl_llm.config.data_config import DataConfig
from jaxrl_llm.config.names import describe
from jaxrl_llm.config.values import Name, build
from jaxrl_llm.errors import ConfigError, at_least
from jaxrl_llm.models.decoder import Compute
from jaxrl_llm.models.lora import Lora
from jaxrl_llm.models.model import Model
from jaxrl_llm.models.sharding import MeshShape
from jaxrl_llm.models.weights import fingerprint
from jaxrl_llm.rollouts.environment_pool import Limits
from jaxrl_llm.runs.model_source import ModelSource, open_model
from jaxrl_llm.runs.run import Run
from jaxrl_llm.runs.settings import Settings
from jaxrl_llm.runtime.hosts import Distributed
from jaxrl_llm.sampler.sampling import Sampling
from jaxrl_llm.sampler.sizes import DecodingShape


@dataclasses.dataclass(frozen=True)
class ModelConfig(Compute):
    """Which model, and how it computes.

    Attributes:
        name: A hub name, or the folder of a [model](models.md), an adapter or a run. From Python also a `Model` or a
            `Run`.
        revision: A hub branch, tag or commit.
        checkpoint: Of a run folder: a step, or `best`. By default the newest.
        lora: Trains an adapter.
    """

    name: Name = None
    revision: str | None = None
    checkpoint: int | str | None = None
    lora: Lora | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        name = self.name.model if isinstance(self.name, Run) else self.name
        if not isinstance(name, str | os.PathLike | Model) or name == "":
            raise ConfigError(f"name is {name!r}. Give a hub name, a folder, a loaded model or a run.")
        object.__setattr__(self, "name", name if isinstance(name, Model) else os.fspath(name))

    def open(self, mesh: Mesh, seed: int = 0, like: Model | None = None, with_tokenizer: bool = True) -> ModelSource:
        source = open_model(self.name, self, mesh, self.revision, self.checkpoint, like, with_tokenizer)
        return source.with_lora(self.lora, seed) if self.lora else source

    def description(self, source: ModelSource) -> dict[str, Any]:
        name, lora = self.name, source.decoder.lora
        if isinstance(name, Model):
            name = f"<model in memory, weights {int(fingerprint(name.weights)):08x}>"
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        resolved = {"name": name, "dtype": source.decoder.dtype, "lora": lora and describe(dataclasses.asdict(lora))}
        return {"name": name} | fields | resolved


@dataclasses.dataclass(frozen=True)
class RolloutConfig(Sampling):
    """How responses are sampled. A model's own sampling defaults are never used.

    Attributes:
        group_size: Responses sampled for each prompt. By default the method's.
        mesh: The layout for [decoding](scale.md#decoding). By default the fastest, by arithmetic.
        lag: Steps to [sample ahead](async-rollouts.md#lag).
        devices: So many only sample and score, and do not train. It needs a lag.
        dtype: Of [decoding](async-rollouts.md#decode-in-lower-precision) in training. By default the model's.
        correction: Whether to [correct](async-rollouts.md#the-correction) the mismatch that a lag or a narrower dtype causes.
    """

    group_size: int | None = None
    mesh: DecodingShape | None = None
    lag: int = 0
    devices: int | None = None
    dtype: str | None = None
    correction: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        at_least(self, group_size=1, lag=0, devices=1)
        Compute(dtype=self.dtype)
        if self.devices and not self.lag:
            raise ConfigError("devices is set, but without a lag they and the rest would take turns. Set rollout.lag.")

    def sampling(self) -> Sampling:
        return Sampling(**{field.name: getattr(self, field.name) for field in dataclasses.fields(Sampling)})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(Settings):
    """The keys of a config, and the keywords of `jr.train`.

    Attributes:
        model: The one to train, or to evaluate.
        reference: Takes `model`'s keys but for `lora` and `remat`. By default the starting model. It is loaded only
            if the method reads it, and is `distill`'s teacher.
        data: The rows to train and evaluate on.
        reward: [Functions and reward models](rewards.md) that score responses.
        judge: `policy`, a model, an endpoint or a function, for the rewards that ask a [judge](judges.md).
        method: A [preset](methods.md) with its settings, and any [parts](kernels.md#parts) to replace.
        tools: Functions that the policy [may call](tools.md), each with its settings.
        environment: What answers the policy's [turns](tools.md), with its settings. With `tools`, by default
            `ToolCalls`.
        episode: Limits, for `tools` or an `environment`.
        rollout: How responses are sampled.
        optimizer: Any of Optax's, with its arguments.
        mesh: How the devices [divide the work](scale.md#the-mesh).
        distributed: For [several hosts](scale.md#several-hosts): `true`, to have JAX find them, or a mapping.
        callbacks: Functions of `(metrics)` or `(metrics, run)`, called after each step. Returning `True` ends the run.
    """

    model: ModelConfig
    reference: ModelConfig | None = None
    data: DataConfig = dataclasses.field(default_factory=DataConfig)
    reward: tuple[Name, ...] = ()
    judge: Name = None
    method: Name = "grpo"
    tools: tuple[Name, ...] = ()
    environment: Name = None
    episode: Limits = dataclasses.field(default_factory=Limits)
    rollout: RolloutConfig = dataclasses.field(default_factory=RolloutConfig)
    optimizer: Name = "adamw"
    mesh: MeshShape = dataclasses.field(default_factory=MeshShape)
    distributed: Distributed | None = None
    callbacks: tuple[Name, ...] = ()


def parse(keys: Mapping[str, Any]) -> Config:
    """Check names and types. Nothing is opened yet."""
    return build(Config, normalised(keys), "")


def normalised(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys with the short forms of `data` and `distributed` written out."""
    keys = {key: value for key, value in keys.items() if key != "record"}  # so that a run's config.yaml is a config
    if isinstance(keys.get("distributed"), bool):
        keys["distributed"] = {} if keys["distributed"] else None
    data = keys.get("data")
    if type(data) is not dict and isinstance(data, Mapping):  # a DatasetDict
        held_out = next((data[split] for split in ("eval", "validation", "test") if split in data), None)
        keys["data"] = {"train": data, "eval": held_out}
    elif data is not None and (type(data) is not dict or "name" in data):
        keys["data"] = expand_data(data)
    return keys | {"model": keys.get("model")}


def expand_data(data: Any) -> dict[str, Any]:
    """A bare source stands for `{train: ...}`. An override of another key has wrapped it as `name`."""
    if type(data) is not dict:
        return {"train": data}
    source = {key: value for key, value in data.items() if key in ("name", "subset", "split", "columns")}
    return {"train": source if len(source) > 1 else data["name"]} | {k: v for k, v in data.items() if k not in source}
