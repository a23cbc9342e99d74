"""This module turns the policy's turns into OpenEnv's actions, and OpenEnv's observations into text."""

import dataclasses
import functools
import json
import re
from collections.abc import Callable
from typing import Any

from jaxrl_llm.data.chat_templates import Prompt
from jaxrl_llm.data.transcripts import Step
from jaxrl_llm.errors import ConfigError, suggest
from jaxrl_llm.parts import traits
from jaxrl_llm.rewards.response_text import answer_part
from jaxrl_llm.rollouts.adapters.mcp_tools import result_with_images
from jaxrl_llm.rollouts.adapters.openenv_sessions import Json, LocalSession, Outcome, ServerSession, installed_class
from jaxrl_llm.rollouts.adapters.own_prompts import OwnPrompts, opening
from jaxrl_llm.rollouts.tool_calls import DescribedTool, ToolCalls, awaited

_CODE_FENCE = re.compile(r"\A```\w*\n(.*?)\n?```\Z", re.DOTALL)


@traits(parses_tool_calls=True)
@dataclasses.dataclass(kw_only=True)
class OpenEnv(OwnPrompts):
    """An OpenEnv environment. Set one of `url`, `id` and `make`.

    Attributes:
        url: The address of a running server. Each episode has its own session there.
        id: An installed environment's package, such as `echo_env`. The environment runs in this process.
        make: A subclass of OpenEnv's `Environment`, or a function that makes one. It runs in this process.
        args: The arguments of the environment's constructor, for `id` and `make`.
        columns: The data's columns that the environment's `reset` receives, beside `seed`.
        action: The action's field that receives the policy's turn. The default is the only required field. If there
            is no such field, the policy writes the whole action as JSON.
        observation: The observation's fields that the policy sees. The default is all but `metadata`.
        wrapped: The environment or the server's client, which rewards receive in `environments`.
    """

    url: str | None = None
    id: str | None = None
    make: Callable[..., Any] | None = None
    args: dict[str, Any] = dataclasses.field(default_factory=dict)
    columns: tuple[str, ...] = ()
    action: str | None = None
    observation: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if sum(source is not None for source in (self.url, self.id, self.make)) != 1:
            raise ConfigError("OpenEnv needs one of environment.url, environment.id and environment.make. Set one.")
        if self.url is not None and self.args:
            raise ConfigError("environment.args is set, but the server makes the environment. Leave args out.")
        self._session: ServerSession | LocalSession
        if self.url is not None:
            self._session = ServerSession(self.url)
        else:
            make = self.make or installed_class(str(self.id))
            self._session = LocalSession(make(**self.args))
        self.wrapped = self._session.wrapped
        self._schema = _without_metadata(self._session.action_schema)
        self._field = _text_field(self._schema, self.action)
        self._outcomes: list[Outcome] = []  # These are the outcomes of the current turn's tool calls.
        has_tools = {"tool_name", "arguments"} <= self._schema["properties"].keys()
        self._calls = ToolCalls(self._list_tools()) if has_tools else None
        self.tools = self._calls.tools if self._calls else []

    def reset(self, prompt: Prompt, seed: int, **row: object) -> Prompt:
        """Reset the environment with the group's seed, and add its observation to the row's prompt, if there is one."""
        outcome = self._session.reset({"seed": seed} | {name: row[name] for name in self.columns})
        text = self._text(outcome.observation)
        if self._calls is None and self._field is None:
            text = f"{text}\n\nReply with a JSON object that has this schema: {json.dumps(self._schema)}".lstrip()
        return opening(prompt, text)

    def step(self, action: str) -> Step:
        """Take the turn's action, or run its tool calls. A malformed action gets an error, and is not taken."""
        import jsonschema

        if self._calls:
            return self._call_tools(self._calls, action)
        payload = self._payload(answer_part(action))
        error = jsonschema.exceptions.best_match(jsonschema.Draft202012Validator(self._schema).iter_errors(payload))
        if error:
            return Step(f"Error: {error.message}")
        outcome = self._session.step(payload)
        return Step(None if outcome.done else self._text(outcome.observation), outcome.reward)

    def close(self) -> None:
        """End the session."""
        awaited(self._session.close())

    def _payload(self, text: str) -> Any:
        """Return the action that a turn stands for. It may not fit the action's schema."""
        import jsonschema

        if self._field is None:
            return _json_or_text(text)
        as_text = {self._field: text}
        if jsonschema.Draft202012Validator(self._schema).is_valid(as_text):
            return as_text
        return {self._field: _json_or_text(text)}

    def _text(self, observation: Json) -> str:
        """Return the fields that the policy sees. One text field is shown as it is, and more are shown as JSON."""
        for name in self.observation:
            if name not in observation:
                raise ConfigError(
                    f"environment.observation names {name!r}, which the observation lacks. {suggest(name, observation)}"
                )
        names = self.observation or [name for name in observation if name != "metadata"]
        fields = {name: observation[name] for name in names if observation[name] not in (None, "", [], {})}
        values = list(fields.values())
        if len(values) <= 1 and all(isinstance(value, str) for value in values):
            return "".join(values)
        return json.dumps(fields, ensure_ascii=False)

    def _list_tools(self) -> list[DescribedTool]:
        listed = self._session.step({"type": "list_tools"}).observation["tools"]
        return [
            DescribedTool(
                tool["name"], tool["description"], tool["input_schema"], functools.partial(self._call, tool["name"])
            )
            for tool in listed
        ]

    def _call_tools(self, calls: ToolCalls, action: str) -> Step:
        """Run a turn's calls. The turn earns the sum of their rewards."""
        self._outcomes = []
        step = calls.step(action)
        rewards = [outcome.reward for outcome in self._outcomes if outcome.reward is not None]
        done = any(outcome.done for outcome in self._outcomes)
        return Step(None if done else step.observation, sum(rewards) if rewards else None, calls=step.calls)

    def _call(self, name: str, /, **arguments: object) -> str:
        if any(outcome.done for outcome in self._outcomes):  # Otherwise a turn could earn the final reward twice.
            return "Error: the episode is over"
        outcome = self._session.step({"type": "call_tool", "tool_name": name, "arguments": arguments})
        self._outcomes.append(outcome)
        if error := outcome.observation.get("error"):
            return f"Error: {error['message']}"
        result = outcome.observation.get("result")
        if isinstance(result, dict) and "content" in result:
            return result_with_images(result)
        return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)


def _without_metadata(schema: Json) -> Json:
    """Return an action's schema with only what the policy should read and write."""
    properties = {name: field for name, field in schema.get("properties", {}).items() if name != "metadata"}
    kept: Json = {key: schema[key] for key in ("required", "$defs") if key in schema}
    return {"type": "object", "properties": properties, **kept, "additionalProperties": False}


def _text_field(schema: Json, chosen: str | None) -> str | None:
    """Return the action's field that receives the policy's turn, or None if the policy must write JSON."""
    required = schema.get("required", [])
    if chosen is None:
        fields = required or list(schema["properties"])
        return fields[0] if len(fields) == 1 else None
    if chosen not in schema["properties"]:
        raise ConfigError(
            f"environment.action is {chosen!r}, which the action lacks. {suggest(chosen, schema['properties'])}"
        )
    if others := [name for name in required if name != chosen]:
        raise ConfigError(
            f"environment.action is {chosen!r}, but the action also needs {others[0]!r}. Leave environment.action "
            "out, so that the policy writes JSON."
        )
    return chosen


def _json_or_text(text: str) -> object:
    try:
        return json.loads(_CODE_FENCE.sub(r"\1", text))
    except (ValueError, RecursionError):
        return text
