"""The flags with which `jaxrl-llm generate` plays an episode, and the text that it prints for one."""

import json
import textwrap
from typing import Any

from jaxrl_llm.config.yaml_text import parse_override
from jaxrl_llm.data.transcripts import Episode, Observation
from jaxrl_llm.errors import ConfigError, whole_numbers


def episode_keywords(
    environment: str | None, agent: str | None, columns: list[str], max_turns: int | None, tools: list[str]
) -> dict[str, Any]:
    """Return the keywords of `jr.generate` for the flags. A value is read as it is in an override of a config."""
    if (columns or max_turns is not None) and not (environment or agent or tools):
        raise ConfigError("--column and --max-turns are for an episode. Add --tool, --environment or --agent.")
    if agent is not None and (environment is not None or tools):
        raise ConfigError("An agent brings its own tools, so --agent cannot go with --tool or --environment.")
    if max_turns is not None:
        whole_numbers(1, "--", **{"max-turns": max_turns})
    cells = {}
    for column in columns:
        name, equals, text = column.partition("=")
        if not (name and equals):
            raise ConfigError("A --column has no name, or no value. Write KEY=VALUE, such as answer=42.")
        cells[name] = _value("--column", text)
    return {
        "tools": tools,
        "environment": None if environment is None else _value("--environment", environment),
        "agent": None if agent is None else _value("--agent", agent),
        "columns": cells,
        "episode": None if max_turns is None else {"max_turns": max_turns},
    }


def episode_text(episode: Episode) -> str:
    """Return an episode's turns, calls, rewards and failure. All that was written in the episode is indented."""
    lines = []
    for number, turn in enumerate(episode.turns, 1):
        lines += [f"Turn {number}", _indented(turn.text)]
        for call in turn.calls:
            arguments = json.dumps(call.arguments, ensure_ascii=False, default=str)
            lines.append("Failed call" if call.failed else "Call")
            lines.append(_indented(f"{call.name} {arguments} -> {call.result}".lstrip()))
        observed = _observed(turn.observation, has_calls=bool(turn.calls))
        if observed:
            lines += ["Observation", _indented(observed)]
        if turn.reward is not None:
            lines.append(f"Reward {turn.reward:g}")
        lines.append("")
    rewards = [turn.reward for turn in episode.turns if turn.reward is not None]
    total = f"{sum(rewards):g}" if rewards else "none"
    lines.append(f"Turns: {len(episode.turns)}. Calls: {len(episode.calls)}. Reward: {total}.")
    if episode.failure:
        lines.append(f"The episode failed with {episode.failure}")
    return "\n".join(lines)


def _value(flag: str, text: str) -> object:
    return parse_override(f"{flag}={text}")[1]


def _observed(observation: Observation | None, has_calls: bool) -> str:
    """Return an observation's text, without the tools' results if the turn's calls show them."""
    if observation is None or isinstance(observation, str):
        return observation or ""
    shown = [message for message in observation if not (has_calls and message["role"] == "tool")]
    return "\n".join(f"{message['role']}: {message['content']}" for message in shown)


def _indented(text: str) -> str:
    return textwrap.indent(text, "    ")
