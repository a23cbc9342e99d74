"""The keys `tools`, `environment` and `episode`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jaxrl_llm import environments, rewards, tools
from jaxrl_llm.config.method_config import build_method
from jaxrl_llm.config.names import exports, resolve_part
from jaxrl_llm.config.reward_config import reward_function
from jaxrl_llm.config.schema import Config
from jaxrl_llm.config.values import named
from jaxrl_llm.data.assistant_turns import reply_ids
from jaxrl_llm.data.chat_templates import Chat, Renderer
from jaxrl_llm.data.conversations import arguments_of
from jaxrl_llm.data.examples import Example
from jaxrl_llm.environments import Environment, SelfCorrection, ToolCalls
from jaxrl_llm.errors import ConfigError, Error, suggest, summary
from jaxrl_llm.methods.method import Method
from jaxrl_llm.parts import Part, bind, name_of, run_check, spec_of, traits_of
from jaxrl_llm.rewards.specification import Reward
from jaxrl_llm.rollouts.environment_pool import Limits
from jaxrl_llm.rollouts.episodes import Episodes
from jaxrl_llm.rollouts.tool_calls import awaited, read_calls

_BUILT_IN = {
    name: kind
    for name, kind in exports(environments).items()
    if hasattr(kind, "step") and kind not in (Environment, environments.Game, environments.KuhnPoker)
}


def with_episodes(config: Config) -> tuple[Config, Episodes | None]:
    """The run's rollout of episodes, if it has one; and the config with the environment's rewards listed."""
    episodes = open_episodes(config.tools, config.environment, config.episode)
    if episodes is None or not episodes.rewarded:
        return config, episodes
    method, names = build_method(config.method)[0], [named(entry, "reward")[0] for entry in config.reward]
    unread = (method.reward or not method.needs.rollout.scores) and config.data.eval is None
    if unread or any(name in ("turn_rewards", rewards.turn_rewards) for name in names):
        return config, episodes
    return dataclasses.replace(config, reward=(*config.reward, "turn_rewards")), episodes


def in_episodes(method: Method, episodes: Episodes | None) -> Method:
    """One that samples nothing stays as it is. Its prompts offer the tools, and its evaluation can call them."""
    if episodes is None or not method.needs.rollout.samples:
        return method
    if not method.needs.rollout.plain_sampling:
        raise ConfigError(
            f"tools or environment is set, but {method.name} samples in a way of its own, {name_of(method.rollout)}. "
            "Choose a method whose rollout is independent, such as grpo or ppo."
        )
    return method.replace(rollout=episodes) if method.form == "prompts" else method


def open_episodes(listed: Sequence[Any], environment: Any, limits: Limits) -> Episodes | None:
    if not listed and environment is None:
        if limits != Limits():
            raise ConfigError("episode is set, but neither tools nor environment is. Set one, or leave it out.")
        return None
    make = _maker(ToolCalls if environment is None else environment)
    if listed and "tools" not in spec_of(make).parameters:
        raise ConfigError(f"tools is set, but the environment {name_of(make)} takes none. Give it a parameter `tools`.")
    make = bind(make, tools=list(map(_tool, listed))) if listed else make
    if missing := spec_of(make).required:
        key = "tools" if missing[0] == "tools" else f"environment.{missing[0]}"
        raise ConfigError(f"The environment {name_of(make)} takes {missing[0]!r}. Set {key}.")
    try:
        if not isinstance(one := make(), Environment):
            raise ConfigError(f"environment is {name_of(make)}, which made {one!r}. That must have reset and step.")
        episodes = Episodes(make, limits, one)
        awaited(getattr(one, "close", lambda: None)())
    except Error:
        raise
    except Exception as error:  # the user's code
        raise ConfigError(f"The environment {name_of(make)} could not be made ({summary(error)}).") from error
    for stop in episodes.stop:
        strings = stop if isinstance(stop, tuple | list) and len(stop) == 2 else [stop]
        if not all(isinstance(string, str) and string for string in strings):
            raise ConfigError(f"{name_of(make)}'s stop has {stop!r}. Give strings, or pairs of them, none empty.")
    return episodes


def _maker(value: Any) -> Part:
    name, settings = named(value, "environment")
    if isinstance(name, Environment) and not isinstance(name, type):
        raise ConfigError("environment is an instance, but each episode needs its own. Give its class, or a function.")
    if name in ("SelfCorrection", SelfCorrection) and settings.get("reward") is not None:
        settings["reward"] = reward_function(*named(settings["reward"], "environment.reward"), "environment.reward")
    return resolve_part({"name": name} | settings, "environment", _BUILT_IN)


def _tool(value: Any) -> Part:
    tool = resolve_part(value, "tools", exports(tools))
    if unset := [name for name in spec_of(tool).required if name not in arguments_of(tool)]:
        raise ConfigError(
            f"Tool {name_of(tool)}'s {unset[0]} is keyword-only, so it is a setting of the run's. Set it."
        )
    run_check(tool, {})
    return tool


def offering(chat: Chat, episodes: Episodes | None) -> Chat:
    """With the environment's tools for the template."""
    if episodes is None or not episodes.tools:
        return chat
    if "tools" in chat.template_args:
        raise ConfigError("tools is set, and so is template_args.tools. Leave the second out.")
    return dataclasses.replace(chat, template_args=chat.template_args | {"tools": episodes.tools})


def check_template(episodes: Episodes | None, render: Renderer) -> None:
    """It must be able to show a result, and write a call that we can read."""
    if episodes is None or not episodes.tools:
        return
    if not render.wraps:
        raise ConfigError(
            "tools are offered through a chat template, which this run lacks. Set data.template and data.chat: true, "
            "or an environment that needs none, such as Tagged."
        )
    reply_ids(render, [{"role": "tool", "name": "probe", "content": "1"}], True)
    asked = {"type": "function", "id": "call00000", "function": {"name": "probe", "arguments": {"x": "a"}}}
    text = render.apply([{"role": "user", "content": "?"}, {"role": "assistant", "content": "", "tool_calls": [asked]}])
    if traits_of(episodes.make).parses_tool_calls and ("probe", {"x": "a"}) not in read_calls(text, ["probe"]):
        raise ConfigError(
            "The chat template writes calls neither as JSON nor as <function=...>, so they cannot be read. "
            "Set data.template."
        )


def check_rows(episodes: Episodes | None, every: Sequence[Reward], sets: Sequence[list[Example]]) -> None:
    for reward in every:
        if episodes is None and "episodes" in reward.spec.required:
            raise ConfigError(f"Reward {reward.name} reads episodes, and this run has none. Set tools or environment.")
        if episodes and reward.model and reward.stepwise:
            raise ConfigError(f"Reward {reward.name} has steps: each, but an episode's steps are its turns. Set min.")
    for name in (*episodes.needs, *episodes.scored_by) if episodes else ():
        for example in (example for examples in sets for example in examples if name not in example.row):
            raise ConfigError(
                f"The environment takes {name!r}, which {example.where} lacks. {suggest(name, example.row)}"
            )
