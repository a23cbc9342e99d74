"""The `judge` key: the policy itself, another model, an endpoint or a function."""

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jax.sharding import Mesh

from jaxrl_llm.config.names import describe, is_function, resolve_part
from jaxrl_llm.config.schema import Config, ModelConfig
from jaxrl_llm.config.values import build, named
from jaxrl_llm.errors import ConfigError, at_least
from jaxrl_llm.judges import Endpoint, Function, Judge, Local
from jaxrl_llm.models.model import Model
from jaxrl_llm.models.sharding import device_bytes
from jaxrl_llm.parts import name_of, unbind
from jaxrl_llm.runs.run import Run


class JudgeSource(NamedTuple):
    """A judge that has been checked, and whose weights have not been read."""

    on_mesh: bool  # whether all hosts must call it together
    at: Callable[[Model, int], Judge]  # from the policy as it is now, and a seed


@dataclasses.dataclass(frozen=True)
class PolicyJudge:
    """The model in training, as it is at each step.

    Attributes:
        chat: Whether to apply its chat template. By default `data.chat`.
        template_args: Variables for that template, over those of `data.template_args`.
        batch_size: Conversations at once, as for any model.
    """

    chat: bool | None = None
    template_args: dict[str, Any] = dataclasses.field(default_factory=dict)
    batch_size: int | None = None

    def __post_init__(self) -> None:
        at_least(self, batch_size=1)


@dataclasses.dataclass(frozen=True)
class ModelJudge(ModelConfig):
    """A [local judge](judges.md#local-models). It also takes the keys of `model`, but for `lora`.

    Attributes:
        chat: Whether to apply its chat template. Without, it continues the question as plain text.
        template_args: Variables for that template.
        batch_size: Conversations at once. By default 32, or 4 for each device that takes rows if that is more.
            Samples do not depend on it.
    """

    chat: bool = True
    template_args: dict[str, Any] = dataclasses.field(default_factory=dict)
    batch_size: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        at_least(self, batch_size=1)
        if self.lora:
            raise ConfigError("lora is set, but a judge is not trained. Leave it out.")


def open_judge(value: Any, key: str, config: Config, mesh: Mesh) -> JudgeSource:
    """An endpoint is sent a few short requests, so that a wrong key, model or URL fails now."""
    found = _parse(value, key)
    if isinstance(found, PolicyJudge):
        chat = config.data.chat if found.chat is None else found.chat
        arguments = config.data.template_args | found.template_args
        local = functools.partial(Local, chat=chat, template_args=arguments, batch_size=found.batch_size)
        return JudgeSource(True, lambda policy, seed: local(policy, seed=seed))
    if isinstance(found, ModelJudge):
        source = found.open(mesh)
        if source.decoder.classifies:
            raise ConfigError(f"{key} {source.files.name} is a reward model, which cannot write. Name it as `reward`.")
        load = functools.cache(source.frozen)
        local = functools.partial(
            Local, chat=found.chat, template_args=found.template_args, batch_size=found.batch_size
        )
        return JudgeSource(True, lambda policy, seed: local(load(), seed=seed))
    judge = found if isinstance(found, Judge) else _function(found, key)
    if isinstance(judge, Endpoint):
        judge.check()
    return JudgeSource(judge.on_mesh, lambda policy, seed: judge)


def describe_judge(value: Any) -> Any:
    """Plain data that is itself a value of the key. Of an API key it has only the variable's name."""
    if value is None:
        return None
    found = _parse(value, "judge")
    if not isinstance(found, PolicyJudge | ModelJudge | Endpoint):
        return describe(found.function if isinstance(found, Function) else found)
    fields = {field.name: getattr(found, field.name) for field in dataclasses.fields(found)}
    return describe({"name": "policy"} | fields if isinstance(found, PolicyJudge) else fields)


def judge_bytes(value: Any, config: Config, mesh: Mesh) -> int:
    """What its weights take of a device. The policy's are there already."""
    if value is None or not isinstance(found := _parse(value, "judge"), ModelJudge):
        return 0
    decoder = found.open(mesh, config.seed, with_tokenizer=False).decoder
    return device_bytes(decoder.abstract_frozen())


def _parse(value: Any, key: str) -> Any:
    """Settings, a judge, or else the value itself, which names a function."""
    if isinstance(value, Local):
        return ModelJudge(value.model, chat=value.chat, template_args=value.template_args, batch_size=value.batch_size)
    if isinstance(value, Judge):
        return value
    if isinstance(value, Mapping) and ("name" not in value or "url" in value):
        return build(Endpoint, value, key)
    name, settings = named(value, key)
    if isinstance(name, str) and name.lower().startswith(("http:", "https:")):  # not repeated: it may hold a secret
        raise ConfigError(f"{key} is a URL alone. Set {key}.url and {key}.model, and {key}.api_key_env for a key.")
    if isinstance(name, str) and name == "policy":
        return build(PolicyJudge, settings, key)
    if isinstance(name, Model | Run | os.PathLike) or (isinstance(name, str) and not is_function(name)):
        return build(ModelJudge, {"name": name} | settings, key)
    if not is_function(name):
        raise ConfigError(
            f"{key} is of type {type(name).__name__}. Give policy, a model, {{url, model}} or file.py:function."
        )
    return value


def _function(value: Any, key: str) -> Function:
    function = resolve_part(value, key, {})
    plain, settings = unbind(function)
    try:
        inspect.signature(plain).bind([], **settings)
        usable = not inspect.iscoroutinefunction(plain)
    except TypeError:
        usable = False
    if not usable:
        raise ConfigError(f"{key} {name_of(function)} must take a list of conversations, and must not be async.")
    return Function(function)
