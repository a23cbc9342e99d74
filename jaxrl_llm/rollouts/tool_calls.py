"""This module holds the environments in which the policy calls tools, and runs those calls.

`ToolCalls` uses the chat template's format for calls, which `call_formats` reads. `Tagged` and `InlineCalculator` find
calls inside the policy's own text. The model reads the error texts of failed calls, so rewording one changes what a run
trains on.
"""

import asyncio
import contextvars
import inspect
import json
import logging
import re
import time
import types
from collections.abc import Collection, Sequence
from typing import Any

from jaxrl_llm.data.call_formats import TextArguments, written_calls
from jaxrl_llm.data.conversations import schema, tool_parameters
from jaxrl_llm.data.transcripts import Call, Step
from jaxrl_llm.errors import ConfigError, Error, summary
from jaxrl_llm.parts import Part, name_of, spec_of, traits
from jaxrl_llm.rewards.calling import event_loop
from jaxrl_llm.rollouts.observations import ResultWithImages, tool_result

type JsonSchema = dict[str, Any]
type ParsedCall = tuple[str, object]  # This is a tool's name, and the arguments that the model wrote.

_CODE_FENCE = re.compile(r"\A```\w*\n(.*?)\n?```\Z", re.DOTALL)
_JSON_TYPES: dict[str, type | types.UnionType] = {
    "string": str,
    "integer": int,
    "number": int | float,
    "boolean": bool,
    "array": list,
    "object": dict,
    "null": type(None),
}

# This is the `time.monotonic()` at which `awaited` cancels a coroutine that the current thread waits for.
deadline: contextvars.ContextVar[float | None] = contextvars.ContextVar("deadline", default=None)
_warned_of: set[tuple[str, type]] = set()  # Each entry is a tool's name and the type of an exception that it raised.


@traits(parses_tool_calls=True)
class ToolCalls:
    """An environment in which the chat template offers the tools, and each result is a message.

    A turn without a call ends the episode.
    """

    rewarded = False

    def __init__(self, tools: Sequence[Part]) -> None:
        self.box = Toolbox(tools)
        self.tools = list(self.box.schemas.values())

    def reset(self) -> None:
        """Start an episode from the dataset's prompt."""

    def step(self, action: str) -> Step:
        """Run every call in the turn, and return one message with each result."""
        attempts, example = written_calls(action, self.box.functions)
        calls = []
        results = []
        for attempt in attempts:
            call = self.box(attempt.name, attempt.arguments) if attempt else _failed_call(f"write a call as {example}")
            call_id = {"tool_call_id": attempt.id} if attempt and attempt.id else {}
            calls.append(call)
            content = call.result.parts if isinstance(call.result, ResultWithImages) else call.result
            results.append({"role": "tool", "name": call.name, "content": content} | call_id)
        return Step(results or None, calls=calls)


class Tagged:
    """An environment that passes the text between `call` tags to a single tool, and replies between `result` tags.

    The defaults are those of Search-R1 (Jin et al. 2025, arXiv:2503.09516), where only an `answer` block ends the
    episode. If `answer` is None, any turn without a call ends it. The prompt must explain the tags. A result that has
    an image is a user's turn, since a template puts no image into the policy's own message.
    """

    rewarded = False

    def __init__(
        self, tools: Sequence[Part], *, call: str = "search", result: str = "information", answer: str | None = "answer"
    ) -> None:
        tags = [call, result] if answer is None else [call, result, answer]
        for tag in tags:
            if not re.fullmatch(r"[\w.-]+", tag):
                raise ConfigError(
                    f"Tagged has the tag {tag!r}, but a tag has only letters, digits, '_', '.' and '-'. "
                    "Give a bare name, such as search."
                )
        self.tool = _SingleTool("Tagged", tools)
        self.call = call
        self.result = result
        self.answer = answer
        self.stop = [f"</{tag}>" for tag in (call, answer) if tag]

    def reset(self) -> None:
        """Start an episode from the dataset's prompt."""

    def step(self, action: str) -> Step:
        """Run the turn's call, end the episode, or remind the policy of the tags."""
        argument = _between_tags(action, self.call)
        if argument is not None:
            call = self.tool(_CODE_FENCE.sub(r"\1", argument.strip()))
        elif self._is_final(action):
            return Step()
        else:
            ending = f", or the answer between <{self.answer}> and </{self.answer}>" if self.answer else ""
            call = _failed_call(f"write a call between <{self.call}> and </{self.call}>{ending}")
        if isinstance(call.result, ResultWithImages):
            parts = [f"<{self.result}>", *call.result.parts, f"</{self.result}>"]
            return Step([{"role": "user", "content": parts}], calls=[call])
        return Step(f"\n<{self.result}>{call.result}</{self.result}>\n", inline=True, calls=[call])

    def _is_final(self, action: str) -> bool:
        """Return whether a turn that has no complete call ends the episode."""
        if self.answer:
            return _between_tags(action, self.answer) is not None
        return not re.search(f"</?{self.call}>", action)


class InlineCalculator:
    """An environment that completes `<<expression=` with a single tool's result and `>>`.

    This is the format of GSM8K (Cobbe et al. 2021, arXiv:2110.14168).
    """

    rewarded = False
    stop = (("<<", "="),)

    def __init__(self, tools: Sequence[Part]) -> None:
        self.tool = _SingleTool("InlineCalculator", tools)

    def reset(self) -> None:
        """Start an episode from the dataset's prompt."""

    def step(self, action: str) -> Step:
        """Insert the result of the turn's expression, or end the episode if there is no expression."""
        expression, equals, after_equals = action.partition("<<")[2].partition("=")
        if not equals:
            return Step()
        call = self.tool(expression.rpartition("<<")[2])
        # "=-" may be a single token, in which case the policy has already written the start of the result.
        return Step(f"{call.result.removeprefix(after_equals)}>>", inline=True, calls=[call])


class DescribedTool:
    """A tool whose schema is given, as an MCP server's is, and is not read from a signature.

    Args:
        parameters: The JSON schema of the arguments, which `function` receives by keyword.
        returns: The JSON schema of the result, which some chat templates show.
    """

    def __init__(
        self, name: str, description: str, parameters: JsonSchema, function: Part, returns: JsonSchema | None = None
    ) -> None:
        self.__name__ = name
        self._function = function
        # JSON Schema may leave out `properties`, and may write `true` for a property that takes any value.
        given = parameters.get("properties", {})
        properties = {key: schema if isinstance(schema, dict) else {} for key, schema in given.items()}
        described = {"name": name, "description": description, "parameters": parameters | {"properties": properties}}
        self.schema: JsonSchema = {"type": "function", "function": described | ({"return": returns} if returns else {})}

    def __call__(self, /, **arguments: object) -> object:
        """Call the tool. The result may be a coroutine."""
        return self._function(**arguments)


class Toolbox:
    """A set of tools that are called by name. The model can set only the arguments that a tool's schema shows."""

    def __init__(self, tools: Sequence[Part]) -> None:
        names = [name_of(tool) for tool in tools]
        self.functions = dict(zip(names, tools, strict=True))
        if len(self.functions) < len(tools):
            duplicate = max(names, key=names.count)
            raise ConfigError(f"Two tools are named {duplicate}, so the model could not tell them apart. Rename one.")
        self.schemas = {
            name: tool.schema if isinstance(tool, DescribedTool) else schema(tool)
            for name, tool in self.functions.items()
        }

    def __call__(self, name: str, arguments: Any) -> Call:
        """Run a call that the model wrote. An unknown tool or invalid arguments give a failed call."""
        if name not in self.functions:
            return _failed_call(f"there is no tool {name}. The tools are: {', '.join(self.functions)}", name)
        parameters = self.schemas[name]["function"]["parameters"]
        if isinstance(arguments, TextArguments):
            arguments = arguments.typed(parameters)
        violation = _schema_violation(parameters, arguments)
        if violation:
            return _failed_call(f"{name} {violation}", name)
        return _run_tool(self.functions[name], arguments)


class _SingleTool:
    """The only tool of an environment that passes it one piece of text."""

    def __init__(self, environment: str, tools: Sequence[Part]) -> None:
        arguments, required = _arguments(tools[0]) if len(tools) == 1 else ([], [])
        if not arguments or len(required) > 1:
            listed = ", ".join(map(name_of, tools)) or "none"
            raise ConfigError(
                f"{environment} needs one tool, of one argument, but tools has {listed}. "
                "List a single such tool, or use another environment."
            )
        self.function = tools[0]
        self.argument = (required or arguments)[0]

    def __call__(self, text: str) -> Call:
        return _run_tool(self.function, {self.argument: text})


def read_calls(text: str, names: Collection[str]) -> list[ParsedCall | None]:
    """Return the name and arguments of each call in a turn, and None for each attempt that cannot be parsed.

    Calls inside a think block are ignored.

    >>> read_calls('So: {"name": "add", "arguments": {"a": 1}} {"name": "add", "argum', ["add"])
    [('add', {'a': 1}), None]
    """
    calls, _ = written_calls(text, names)
    return [(call.name, call.arguments) if call else None for call in calls]


def awaited(result: object) -> Any:
    """Return the result of a call that may be `async`.

    A coroutine is cancelled at this thread's `deadline`, so that it releases what it holds.
    """
    if not inspect.iscoroutine(result):
        return result
    cancel_at = deadline.get()
    seconds = None if cancel_at is None else cancel_at - time.monotonic()
    return asyncio.run_coroutine_threadsafe(asyncio.wait_for(result, seconds), event_loop()).result()


def _arguments(tool: Part) -> tuple[list[str], list[str]]:
    """Return the arguments that the model can pass to a tool, and those that the tool requires."""
    if isinstance(tool, DescribedTool):
        parameters = tool.schema["function"]["parameters"]
        return list(parameters["properties"]), parameters.get("required", [])
    return list(tool_parameters(tool)), spec_of(tool).required


def _run_tool(tool: Part, arguments: dict[str, object]) -> Call:
    """Call a tool. An exception becomes text for the model, except for the package's errors, which are for the user."""
    name = name_of(tool)
    try:
        result = awaited(tool(**arguments))
        text = result if isinstance(result, str) else tool_result(result)
        if text is None:
            text = json.dumps(result, ensure_ascii=False, default=str)
    except Error:
        raise
    except Exception as error:
        text = f"Error: {summary(error)}"
        if (name, type(error)) not in _warned_of:
            _warned_of.add((name, type(error)))
            message = "Tool %s raised %s. The model reads the error, and rollout/failed_calls counts such calls."
            logging.getLogger(__name__).warning(message, name, ascii(summary(error)))
    return Call(name, arguments, text, failed=text.startswith("Error:"))


def _failed_call(reason: str, name: str = "") -> Call:
    return Call(name, {}, f"Error: {reason}", failed=True)


def _schema_violation(parameters: JsonSchema, arguments: object) -> str | None:
    """Return what is wrong with a call's arguments, worded to follow the tool's name, or None if they are valid."""
    properties = parameters["properties"]
    required = set(parameters.get("required", ()))
    if not isinstance(arguments, dict) or not required <= arguments.keys() <= properties.keys():
        return f"takes the arguments: {', '.join(properties) or 'none'}"
    for name, value in arguments.items():
        if value is None and properties[name].get("nullable"):
            continue
        kinds = properties[name].get("type", list(_JSON_TYPES))
        if isinstance(kinds, str):
            kinds = [kinds]
        has_type = any(isinstance(value, _JSON_TYPES.get(kind, object)) for kind in kinds)
        if not has_type or (isinstance(value, bool) and "boolean" not in kinds):
            return f"needs {name} to be of type {' or '.join(kinds)}"
        options = properties[name].get("enum", [value])
        if value not in options:
            return f"needs {name} to be one of: {', '.join(map(str, options))}"
    return None


def _between_tags(text: str, tag: str) -> str | None:
    """Return the text from the first closing tag back to the nearest opening tag. Prose may name the tag earlier."""
    before, closed, _ = text.partition(f"</{tag}>")
    _, opened, inside = before.rpartition(f"<{tag}>")
    return inside if opened and closed else None
