"""The defaults of any mapping in config.yaml, for a run that is older than one of its keys."""

import contextlib
import dataclasses
import inspect
import sys
from collections.abc import Iterator
from typing import Any

from jaxrl_llm import environments, kernels, methods, prompts, rewards, rollouts, tools
from jaxrl_llm.config import entries, judge
from jaxrl_llm.config.method import PARTS
from jaxrl_llm.config.names import describe
from jaxrl_llm.config.optimizer import OptimizerConfig
from jaxrl_llm.config.schema import Config, ModelConfig
from jaxrl_llm.judges import Endpoint
from jaxrl_llm.methods.method import Method
from jaxrl_llm.methods.records import RECORDS
from jaxrl_llm.models.lora import Lora
from jaxrl_llm.parts import parameters
from jaxrl_llm.rewards.entries import Gate

_BY_KEY = {"model": ModelConfig, "reference": ModelConfig, "lora": Lora, "gate": Gate} | RECORDS
_BY_KEY |= {"optimizer": OptimizerConfig}
_PACKAGES = (environments, kernels, methods, prompts, rewards, rollouts, tools)


def defaults_of(path: tuple[Any, ...], section: dict[Any, Any]) -> dict[str, Any]:
    """For the described `section` at a path of keys. Nothing is imported on its word."""
    return {name: value for maker in _makers(path, section) for name, value in _defaults(maker).items()}


def _makers(path: tuple[Any, ...], section: dict[Any, Any]) -> Iterator[Any]:
    """The classes and functions whose arguments the section may spell out."""
    name = str(section.get("name"))
    if not path:
        yield Config
    elif path == ("method",):
        yield Method if set(PARTS) <= section.keys() else methods.PRESETS.get(name) or _loaded(name)
    elif path[-1] == "judge" and ":" not in name.partition("://")[0]:
        yield Endpoint if "url" in section else judge.PolicyJudge if name == "policy" else judge.ModelJudge
    else:
        yield from (getattr(package, name) for package in _PACKAGES if name in package.__all__)
        yield _loaded(name)
        yield entries.Use if path[:-1] == ("reward",) else _BY_KEY.get(path[-1])
        yield from (field.default_factory for field in dataclasses.fields(Config) if path == (field.name,))


def _loaded(name: str) -> Any:
    module, _, attribute = name.rpartition(":")
    return getattr(sys.modules.get(module), attribute, None)


def _defaults(maker: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    with contextlib.suppress(TypeError, ValueError):  # it has no signature
        found = {name: p.default for name, p in parameters(maker).items() if p.default is not inspect.Parameter.empty}
    if dataclasses.is_dataclass(maker):
        found |= {f.name: f.default_factory() for f in dataclasses.fields(maker) if callable(f.default_factory)}
    return describe(found)
