"""The keys of one entry of `reward`.

The `reward` key, and a method's own reward: functions, and reward models.
"""

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jax.sharding import Mesh

from jaxrl_llm import rewards
from jaxrl_llm.config.judge_config import JudgeSource, describe_judge, judge_bytes, open_judge
from jaxrl_llm.config.names import describe, exports, is_function, resolve_part
from jaxrl_llm.config.schema import Config, ModelConfig
from jaxrl_llm.config.values import Name, build, named
from jaxrl_llm.data.chat_templates import Chat
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.kernels import Lagrangian
from jaxrl_llm.methods.method import Method
from jaxrl_llm.models.costs import COPIES
from jaxrl_llm.models.model import Model
from jaxrl_llm.models.sharding import device_bytes
from jaxrl_llm.parts import Part, bind, name_of, spec_of, traits_of, unbind
from jaxrl_llm.rewards.calling import adapted
from jaxrl_llm.rewards.reward_model import RewardModel, trained_prompting
from jaxrl_llm.rewards.specification import Gate, Reward
from jaxrl_llm.runs.model_source import ModelSource
from jaxrl_llm.runs.run import Run


@dataclasses.dataclass(frozen=True)
class Use:
    """The keys of an entry that are the run's. The rest are the function's or the model's.

    Attributes:
        weight: The total is the weighted sum of the scores. With 0, a reward is only logged, and can be read by
            other rewards.
        label: It is logged as `reward/LABEL`. By default its name.
        gate: Calls it only where an earlier reward did well enough.
        reads: The part of the text that it is given: `response`, `answer` or `thinking`. By default `method.reads`,
            or for a built-in reward the response.
        threads: Calls at once, each with some whole groups.
        step_separator: What ends a step, for a reward of steps. By default `data.step_separator`, or what a process
            model was trained with.
        judge: One of its own, in place of the run's.
    """

    weight: float = 1.0
    label: str | None = None
    gate: Gate | None = None
    reads: str | None = None
    threads: int | None = None
    step_separator: str | None = None
    judge: Name = None

    def __post_init__(self) -> None:
        if not math.isfinite(self.weight):
            raise ConfigError(f"weight is {self.weight}. It must be a finite number.")


@dataclasses.dataclass(frozen=True)
class ModelReward(ModelConfig):
    """A [reward model](rewards.md#reward-models). It also takes the keys of `model`.

    Attributes:
        chat: Whether to apply its chat template. By default as it was trained, or true if that is not recorded.
        system: Its system turn, or `""` for none. By default as it was trained, or none.
        template_args: Variables for its template. By default as it was trained, or none.
        steps: A process model gives the `min`, `product` or `last` of its steps' chances of being right, or scores
            `each`.
        gold: A column to show it, as a last paragraph of the prompt: `Reference answer: ...`.
    """

    chat: bool | None = None
    system: str | None = None
    template_args: dict[str, Any] | None = None
    steps: str = "min"
    gold: str | None = None


USE = tuple(spec_of(Use).parameters)


def is_model(name: Any) -> bool:
    """A loaded model or a run; or a folder or hub name, where a function's name would be bare or have a colon."""
    if not isinstance(name, str):
        return isinstance(name, Model | Run | os.PathLike)
    return not is_function(name) and name not in rewards.__all__ and ("/" in name or os.path.isdir(name))


def split_entry(entry: Any) -> tuple[Any, Use, dict[str, Any]]:
    name, settings = named(entry, "reward")
    if "judge" in (bound := unbind(name)[1]):  # a bound judge is opened like any other
        name, settings = unbind(name)[0], bound | settings
    return name, build(Use, {key: settings.pop(key) for key in USE if key in settings}, "reward"), settings


class Rewards(NamedTuple):
    listed: list[Reward]
    own: list[Reward]  # the method's, which training then uses in their place
    judge: JudgeSource | None


_NO_REWARDS = ("Noted", "cluster", "fit_rule_weights", "judging_prompts", "label_pairs", "spoiled")
BUILT_IN = {name: function for name, function in exports(rewards).items() if name not in _NO_REWARDS}


def count_rewards(config: Config, method: Method) -> int:
    """The components that training sees."""
    declared = method.needs.rollout
    return (1 if method.reward else len(config.reward) * declared.scores) + len(declared.own_rewards) or 1


def build_rewards(config: Config, method: Method, chat: Chat, mesh: Mesh) -> Rewards:
    @functools.cache
    def runs_judge() -> JudgeSource:
        return open_judge(config.judge, "judge", config, mesh)

    def judge_of(owner: str, own: Any) -> JudgeSource:
        if own is None and config.judge is None:
            raise ConfigError(
                f"{owner} needs a judge. Set judge to policy, to a model, to {{url: ..., model: ...}} or to "
                "file.py:function."
            )
        return runs_judge() if own is None else open_judge(own, "reward.judge", config, mesh)

    listed, own = (
        _built(entries, config, method, chat, mesh, judge_of) for entries in (config.reward, _own_entries(method))
    )
    judge = judge_of(method.name, None) if method.rater or method.needs.rollout.asks_judge else None
    if config.judge is not None and not runs_judge.cache_info().currsize:
        fix = "Set method.judge to null" if own and own[0].judge else "List a reward that does, such as rating"
        raise ConfigError(f"judge is set, but nothing asks it. {fix}, or leave it out.")
    return Rewards(listed, own, judge)


def reward_function(name: Any, settings: dict[str, Any], key: str, also: tuple[str, ...] = ()) -> Part:
    """With the functions that a built-in's settings name."""
    if isinstance(name, str) and name in BUILT_IN:
        hooks = (hook for hook in ("detector", "same") if settings.get(hook) is not None)
        settings = settings | {hook: resolve_part(settings[hook], f"{key}.{hook}", {}) for hook in hooks}
    return resolve_part({"name": name} | settings, key, BUILT_IN, also)


def _own_entries(method: Method) -> list[Any]:
    return [{"name": unbind(method.reward)[0]} | unbind(method.reward)[1]] if method.reward else []


def _built(
    entries: Any, config: Config, method: Method, chat: Chat, mesh: Mesh, judge_of: Callable[[str, Any], JudgeSource]
) -> list[Reward]:
    built: list[Reward] = []
    labels: list[str] = []
    for name, use, settings in map(split_entry, entries):
        separator, model = config.data.step_separator if use.step_separator is None else use.step_separator, None
        if is_model(name):
            own = build(ModelReward, {"name": name} | settings, "reward")
            model = _open(own, method, chat, mesh, use.step_separator, separator)
            separator = model.encoder.separator
            function: Any = model.function
        else:
            function = adapted(reward_function(name, settings, "reward", USE))
        labels.append(label := use.label or ("reward_model" if model else name_of(function).strip("<>")))
        label = f"{label}_{labels.count(label)}" if labels.count(label) > 1 and not use.label else label
        if any(reward.name == label for reward in built):
            raise ConfigError(f"Two rewards have the label {label!r}. Give one another.")
        wanted = spec_of(function).parameters
        asks = "judge" in wanted and (wanted["judge"].default is wanted["judge"].empty or use.judge or config.judge)
        if use.judge is not None and not asks:
            raise ConfigError(f"Reward {label} has a judge, but asks none. Leave it out.")
        if "response_steps" not in wanted and use.step_separator is not None and not model:
            raise ConfigError(f"Reward {label} has a step_separator, but reads no steps. Leave it out.")
        if "response_steps" in wanted and not separator:
            raise ConfigError(f"Reward {label} scores steps, but step_separator is empty. Set it to what ends a step.")
        judge = judge_of(f"Reward {label}", use.judge) if asks else None
        reads = use.reads or (
            "response" if traits_of(function).finds_own_text or "response_steps" in wanted else method.reads
        )
        function = bind(function, judge=wanted["judge"].default) if "judge" in wanted and not asks else function
        built.append(Reward(label, function, use.weight, use.gate, reads, use.threads, separator, judge, model))
    if built and not any(reward.weight for reward in built):
        raise ConfigError("Every reward has weight 0, so their total would always be 0. Give one a weight.")
    costs = [part.index for part in method.shaping if isinstance(part, Lagrangian)]
    is_cost = [place in costs or place - len(built) in costs for place in range(len(built))]
    return [dataclasses.replace(reward, cost=cost) for reward, cost in zip(built, is_cost, strict=True)]


def _open(
    settings: ModelReward, method: Method, chat: Chat, mesh: Mesh, own_separator: str | None, runs_separator: str
) -> RewardModel:
    """Open a reward model, to be prompted as it was trained. The policy's system turn and variables are not its."""
    if settings.lora and not method.rater:
        raise ConfigError(f"A reward model has lora, but {method.name} does not train it. Leave it out.")
    source = settings.open(mesh)
    prompting = trained_prompting(source.files)
    prompting = prompting.overridden(settings.chat, settings.system, settings.template_args, own_separator)
    own = dataclasses.replace(prompting.as_chat(), now=chat.now)
    separator = runs_separator if prompting.step_separator is None else prompting.step_separator
    if settings.steps != "min" and source.decoder.heads and source.decoder.heads.rates == "response":
        raise ConfigError(f"reward.steps is set, but {source.files.name} rates whole responses. Leave it out.")
    return RewardModel(
        prompting.recorded_in(source.files), source.frozen, own, separator, settings.steps, settings.gold
    )


def describe_reward(entry: Any) -> dict[str, Any]:
    name, use, settings = split_entry(entry)
    described = describe(name)
    own = {key: x for key, x in vars(use).items() if x is not None or key == "weight"}
    own |= {"gate": vars(use.gate)} if use.gate else {}
    own |= {"judge": describe_judge(use.judge)} if "judge" in own else {}
    return (described if isinstance(described, dict) else {"name": described}) | own | describe(settings)


def model_sources(config: Config, mesh: Mesh, with_tokenizer: bool) -> Iterator[ModelSource]:
    for name, _, settings in map(split_entry, config.reward):
        if is_model(name):
            yield build(ModelReward, {"name": name} | settings, "reward").open(mesh, config.seed, None, with_tokenizer)


def reward_model_bytes(config: Config, method: Method, mesh: Mesh) -> int:
    """What the weights of reward models and judges take of a device, with the optimizer of one that is trained."""
    decoders = [source.decoder for source in model_sources(config, mesh, with_tokenizer=False)]
    judges = [config.judge, *(split_entry(entry)[1].judge for entry in (*config.reward, *_own_entries(method)))]
    trained = COPIES * device_bytes(decoders[0].abstract_params()) if method.rater and decoders else 0
    frozen = sum(device_bytes(decoder.abstract_frozen()) for decoder in decoders)
    return frozen + trained + sum(judge_bytes(judge, config, mesh) for judge in judges)
