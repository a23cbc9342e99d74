"""The keys `tools`, `environment`, `agent` and `episode`, which turn a response into an episode of several turns."""

import dataclasses
import itertools
from collections.abc import Sequence

from jaxrl_llm import environments, rewards, tools
from jaxrl_llm.config.method_config import build_method
from jaxrl_llm.config.names import exports, resolve_part
from jaxrl_llm.config.reward_config import reward_function
from jaxrl_llm.config.schema import Config
from jaxrl_llm.config.values import named
from jaxrl_llm.data.assistant_turns import reply_ids
from jaxrl_llm.data.chat_templates import Chat, Renderer
from jaxrl_llm.data.conversations import tool_parameters
from jaxrl_llm.data.examples import Example
from jaxrl_llm.environments import Environment, SelfCorrection, ToolCalls
from jaxrl_llm.errors import ConfigError, Error, suggest, summary
from jaxrl_llm.methods.method import Method
from jaxrl_llm.parts import Part, bind, name_of, run_check, spec_of, traits_of
from jaxrl_llm.rewards.specification import Reward
from jaxrl_llm.rollouts.environment_pool import Limits, close_environment
from jaxrl_llm.rollouts.episodes import Episodes
from jaxrl_llm.rollouts.tool_calls import read_calls

_BUILT_IN = {
    name: kind
    for name, kind in exports(environments).items()
    if hasattr(kind, "step") and kind not in (Environment, environments.Game, environments.KuhnPoker)
}


def with_episodes(config: Config) -> tuple[Config, Episodes | None]:
    """Return the config, and the rollout that plays the run's episodes if it has any.

    If the environment gives rewards and the run would read them, the returned config lists `turn_rewards`.
    """
    episodes = open_episodes(config.tools, config.environment, config.episode, config.agent)
    if episodes is None or not episodes.rewarded:
        return config, episodes
    method, _ = build_method(config.method)
    names = [named(entry, "reward")[0] for entry in config.reward]
    already_listed = any(name in ("turn_rewards", rewards.turn_rewards) for name in names)
    unread = (method.reward or not method.needs.rollout.scores) and config.data.eval is None
    if unread or already_listed:
        return config, episodes
    return dataclasses.replace(config, reward=(*config.reward, "turn_rewards")), episodes


def in_episodes(method: Method, episodes: Episodes | None) -> Method:
    """Return the method with episodes as its rollout.

    A method that samples nothing is unchanged. Its prompts still offer the tools, and its evaluation can call them.
    """
    if episodes is None or not method.needs.rollout.samples:
        return method
    if not method.needs.rollout.plain_sampling:
        raise ConfigError(
            f"agent, tools or environment is set, but {method.name} samples in a way of its own, "
            f"{name_of(method.rollout)}. Choose a method whose rollout is independent, such as grpo or ppo."
        )
    return method.replace(rollout=episodes) if method.form == "prompts" else method


def open_episodes(
    listed: Sequence[object], environment: object, limits: Limits, agent: object = None
) -> Episodes | None:
    """Return the rollout for the `listed` tools, the environment or the agent, or None if there is none of them.

    One environment is made and closed here, so that a fault in it is reported before any weights load.
    """
    if agent is not None:
        if listed or environment is not None:
            key = "tools" if listed else "environment"
            raise ConfigError(f"agent is set, and so is {key}, but an agent brings its own. Leave one of them out.")
        return _agents(resolve_part(agent, "agent", {}), limits)
    if getattr(limits, "roles", ()):
        raise ConfigError("episode.roles is set, but only an agent has roles. Set agent, or leave episode.roles out.")
    if not listed and environment is None:
        if limits != Limits():
            raise ConfigError(
                "episode is set, but neither tools nor environment nor agent is. Set one, or leave episode out."
            )
        return None
    make = _environment_factory(ToolCalls if environment is None else environment)
    if listed:
        if "tools" not in spec_of(make).parameters:
            raise ConfigError(
                f"tools is set, but the environment {name_of(make)} takes none. Give it a parameter `tools`."
            )
        make = bind(make, tools=[_tool(tool) for tool in listed])
    if missing := spec_of(make).required:
        key = "tools" if missing[0] == "tools" else f"environment.{missing[0]}"
        raise ConfigError(f"The environment {name_of(make)} takes {missing[0]!r}. Set {key}.")
    try:
        instance = make()
        if not isinstance(instance, Environment):
            raise ConfigError(
                f"environment is {name_of(make)}, which made {instance!r}. That must have reset and step."
            )
        episodes = Episodes(make, limits, instance)
        close_environment(instance)
    except Error:
        raise
    except Exception as error:  # The user's code may raise anything.
        raise ConfigError(f"The environment {name_of(make)} could not be made ({summary(error)}).") from error
    for stop in episodes.stop:
        strings = stop if isinstance(stop, tuple | list) and len(stop) == 2 else [stop]
        if not all(isinstance(string, str) and string for string in strings):
            raise ConfigError(f"{name_of(make)}'s stop has {stop!r}. Give non-empty strings, or pairs of them.")
    return episodes


def offering(chat: Chat, episodes: Episodes | None) -> Chat:
    """Return the chat settings with the environment's tools among the template's variables."""
    if episodes is None or not episodes.tools:
        return chat
    if "tools" in chat.template_args:
        raise ConfigError("tools is set, and so is template_args.tools. Leave template_args.tools out.")
    return dataclasses.replace(chat, template_args=chat.template_args | {"tools": episodes.tools})


def check_template(episodes: Episodes | None, render: Renderer) -> None:
    """Raise `ConfigError` unless the chat template can show a tool's result and writes calls that can be parsed."""
    if episodes is None or not episodes.tools:
        return
    if not render.wraps:
        raise ConfigError(
            "tools are offered through a chat template, which this run lacks. Set data.template and data.chat: true, "
            "or an environment that needs none, such as Tagged."
        )
    reply_ids(render, [{"role": "tool", "name": "probe", "content": "1"}], True)
    probe_call = {"type": "function", "id": "call00000", "function": {"name": "probe", "arguments": {"x": "a"}}}
    turn = {"role": "assistant", "content": "", "tool_calls": [probe_call]}
    text = render.apply([{"role": "user", "content": "?"}, turn])
    if traits_of(episodes.make).parses_tool_calls and ("probe", {"x": "a"}) not in read_calls(text, ["probe"]):
        raise ConfigError(
            "The chat template writes tool calls in a format that cannot be read. Set data.template to a template "
            "that writes them as JSON."
        )


def check_rows(episodes: Episodes | None, all_rewards: Sequence[Reward], sets: Sequence[list[Example]]) -> None:
    """Raise `ConfigError` if a reward does not suit the run's episodes, or a row lacks a column that they read."""
    for reward in all_rewards:
        if episodes is None and "episodes" in reward.spec.required:
            raise ConfigError(
                f"Reward {reward.name} reads episodes, and this run has none. Set tools or environment, or agent."
            )
        if episodes and reward.model and reward.stepwise:
            raise ConfigError(
                f"Reward {reward.name} has steps: each, but an episode's steps are its turns. Set steps to min."
            )
    if episodes is None:
        return
    for column in (*episodes.needs, *episodes.scored_by):
        for example in itertools.chain(*sets):
            if column not in example.row:
                raise ConfigError(
                    f"The {'agent' if _is_agent(episodes) else 'environment'} takes {column!r}, which {example.where} "
                    f"lacks. {suggest(column, example.row)}"
                )


def _agents(function: Part, limits: Limits) -> Episodes:
    """Return the rollout that runs an agent once for each episode."""
    from jaxrl_llm.rollouts.agents import Agents

    run_check(function, {})
    return Agents(function, limits)


def _is_agent(episodes: Episodes) -> bool:
    return type(episodes) is not Episodes


def _environment_factory(value: object) -> Part:
    """Return the class or function that makes an environment, with its settings bound."""
    name, settings = named(value, "environment")
    if isinstance(name, Environment) and not isinstance(name, type):
        raise ConfigError("environment is an instance, but each episode needs its own. Give its class, or a function.")
    if name in ("SelfCorrection", SelfCorrection) and settings.get("reward") is not None:
        settings["reward"] = reward_function(*named(settings["reward"], "environment.reward"), "environment.reward")
    return resolve_part({"name": name} | settings, "environment", _BUILT_IN)


def _tool(value: object) -> Part:
    """Return a tool with its settings bound and checked."""
    tool = resolve_part(value, "tools", exports(tools))
    if unset := [name for name in spec_of(tool).required if name not in tool_parameters(tool)]:
        raise ConfigError(
            f"Tool {name_of(tool)}'s {unset[0]} is keyword-only, so the model cannot pass it. Set it under tools."
        )
    run_check(tool, {})
    return tool
