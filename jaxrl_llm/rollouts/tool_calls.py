"""Reading the calls in a turn, and making them.

Environments in which the policy calls tools: through the chat template, or within its own text.
"""

import asyncio
import contextlib
import contextvars
import inspect
import json
import logging
import re
import time
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from jaxrl_llm.data.conversations import arguments_of, schema
from jaxrl_llm.data.transcripts import Call, Step
from jaxrl_llm.errors import ConfigError, Error, summary
from jaxrl_llm.parts import Part, name_of, spec_of, traits
from jaxrl_llm.rewards.calling import event_loop

_MARKERS = re.compile(r"<tool_call>|\[TOOL_CALLS\]|<\|python_tag\|>")
_NAMED = re.compile(r"""\{\s*["']?name["']?\s*:\s*["']?([\w.-]*)""")
_FUNCTION = re.compile(r"<function=([\w.-]+)>(.*?)(</function>|(?=<function=)|\Z)", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([\w.-]+)>\n?(.*?)\n?(</parameter>|\Z)", re.DOTALL)
_TYPES: dict[str, Any] = {"string": str, "integer": int, "number": int | float, "boolean": bool}
_TYPES |= {"array": list, "object": dict, "null": type(None)}
deadline: contextvars.ContextVar[float | None] = contextvars.ContextVar("deadline", default=None)
_warned: set[tuple[str, type]] = set()


class TextArguments(dict[str, str]):
    """Arguments from XML, in which only a tool's schema tells the number 1 from the text "1"."""

    def typed(self, parameters: dict[str, Any]) -> dict[str, Any]:
        arguments: dict[str, Any] = dict(self)
        for name, text in self.items():
            if parameters["properties"].get(name, {}).get("type") != "string":
                with contextlib.suppress(ValueError, RecursionError):
                    arguments[name] = json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
        return arguments


class Toolbox:
    """Functions by name. The model can set only the arguments that their schemas show it."""

    def __init__(self, tools: Sequence[Part]) -> None:
        self.functions = {name_of(tool): tool for tool in tools}
        if len(self.functions) < len(tools):
            twice = max(self.functions, key=list(map(name_of, tools)).count)
            raise ConfigError(f"Two tools are named {twice}, so the model could not tell them apart. Rename one.")
        self.schemas = {name: schema(tool) for name, tool in self.functions.items()}

    def __call__(self, name: str, arguments: Any) -> Call:
        if name not in self.functions:
            return refused(f"there is no tool {name}. The tools are: {', '.join(self.functions)}", name)
        parameters = self.schemas[name]["function"]["parameters"]
        if isinstance(arguments, TextArguments):
            arguments = arguments.typed(parameters)
        if problem := _misfit(parameters, arguments):
            return refused(f"{name} {problem}", name)
        return made(self.functions[name], arguments)


def refused(reason: str, name: str = "") -> Call:
    return Call(name, {}, f"Error: {reason}", True)


def made(tool: Part, arguments: dict[str, Any]) -> Call:
    """What the tool raises is the model's to read, unless it is one of our errors, which are the user's."""
    try:
        result = awaited(tool(**arguments))
        text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
    except Error:
        raise
    except Exception as error:
        text = f"Error: {summary(error)}"
        if (name_of(tool), type(error)) not in _warned:
            _warned.add((name_of(tool), type(error)))
            message = "Tool %s raised %s. The model is told so, and rollout/failed_calls counts these."
            logging.getLogger(__name__).warning(message, name_of(tool), ascii(summary(error)))
    return Call(name_of(tool), arguments, text, text.startswith("Error:"))


def awaited(result: Any) -> Any:
    """A coroutine is cancelled at this thread's `deadline`, so that it lets go of what it holds."""
    if not inspect.iscoroutine(result):
        return result
    seconds = None if deadline.get() is None else (deadline.get() or 0) - time.monotonic()
    return asyncio.run_coroutine_threadsafe(asyncio.wait_for(result, seconds), event_loop()).result()


def read_calls(text: str, names: Collection[str]) -> list[tuple[str, Any] | None]:
    """Each call's name and arguments, or None for an attempt that cannot be read. Thinking holds no calls.

    A call is a JSON object, whatever surrounds it: the templates of Qwen, Llama and Mistral differ only in that.
    Or it is a `<function=name>` with a `<parameter=name>` for each argument, as Qwen3-Coder writes it.

    >>> read_calls('So: {"name": "add", "arguments": {"a": 1}} {"name": "add", "argum', ["add"])
    [('add', {'a': 1}), None]
    """
    text = text.rpartition("</think>")[2].partition("<think>")[0]
    calls: list[tuple[str, Any] | None] = []
    spans = [(start, end) for start, end, found in _objects(text) if found is not None]
    rest = text
    for tag in _FUNCTION.finditer(text):
        if not any(start < tag.start() < end for start, end in spans):  # A call's argument may spell the tag.
            calls.append((tag[1], _tagged_arguments(tag[2])) if tag[3] else None)
            rest = rest.replace(tag[0], "", 1)
    for start, _, found in _objects(rest):
        if found is None:
            calls += [None] if (named := _NAMED.match(rest, start)) and named[1] in names else []
            continue
        found = found["function"] if isinstance(found.get("function"), dict) else found
        name, arguments = found.get("name"), found.get("arguments", found.get("parameters"))
        if isinstance(name, str) and (arguments is not None or name in names):
            with contextlib.suppress(ValueError, RecursionError):  # OpenAI's are JSON within JSON
                arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            calls.append((name, {} if arguments is None else arguments))
    return calls + [None] * (len(_MARKERS.findall(text)) - len(calls))


def _tagged_arguments(body: str) -> dict[str, Any]:
    """Return the arguments inside `<function=name>`: its parameters' tags or, as Llama writes them, a JSON object."""
    if "<parameter=" in body:
        return TextArguments((name, value) for name, value, _ in _PARAMETER.findall(body))
    return next((found for _, _, found in _objects(body) if found is not None), {})


def _objects(text: str) -> Iterator[tuple[int, int, dict[str, Any] | None]]:
    """Yield the outermost, after where each starts and ends. None is for a brace that opens none."""
    decoder, end = json.JSONDecoder(strict=False), 0
    while (start := text.find("{", end)) >= 0:
        try:
            found, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError):
            found, end = None, start + 1
        yield start, end, found


def _misfit(parameters: dict[str, Any], arguments: Any) -> str | None:
    known = parameters["properties"]
    if not isinstance(arguments, dict) or not set(parameters.get("required", ())) <= arguments.keys() <= known.keys():
        return f"takes the arguments: {', '.join(known) or 'none'}"
    for name, value in arguments.items():
        kinds, options = known[name].get("type", list(_TYPES)), known[name].get("enum", [value])
        kinds = [kinds] if isinstance(kinds, str) else kinds
        if value is None and known[name].get("nullable"):
            continue
        fits = any(isinstance(value, _TYPES.get(kind, object)) for kind in kinds)
        if not fits or (isinstance(value, bool) and "boolean" not in kinds):
            return f"needs {name} to be of type {' or '.join(kinds)}"
        if value not in options:
            return f"needs {name} to be one of: {', '.join(map(str, options))}"
    return None


_FORM = 'write a call as {"name": "TOOL", "arguments": {"NAME": VALUE}}'
_FENCED = re.compile(r"\A```\w*\n(.*?)\n?```\Z", re.DOTALL)


@traits(parses_tool_calls=True)
class ToolCalls:
    """The chat template offers the tools, and each result is a message. A turn with no call ends the episode."""

    rewarded = False

    def __init__(self, tools: Sequence[Part]) -> None:
        self.box = Toolbox(tools)
        self.tools = list(self.box.schemas.values())

    def reset(self) -> None:
        pass

    def step(self, action: str) -> Step:
        calls = [self.box(*asked) if asked else refused(_FORM) for asked in read_calls(action, self.box.functions)]
        results = [{"role": "tool", "name": call.name, "content": call.result} for call in calls]
        return Step(results or None, calls=calls)


class Tagged:
    """The text between `call` tags goes to the one tool, and its result follows between `result` tags.

    The defaults are Search-R1's (Jin et al. 2025, arXiv:2503.09516): only an `answer` block ends the episode. With
    `answer` None, any turn without a call does. The prompt must explain the tags.
    """

    rewarded = False

    def __init__(
        self, tools: Sequence[Part], *, call: str = "search", result: str = "information", answer: str | None = "answer"
    ) -> None:
        for tag in (call, result, *([] if answer is None else [answer])):
            if not re.fullmatch(r"[\w.-]+", tag):
                raise ConfigError(f"Tagged has the tag {tag!r}. Give a bare name, such as search.")
        self.tool, self.call, self.result, self.answer = _OneTool("Tagged", tools), call, result, answer
        self.stop = [f"</{tag}>" for tag in (call, answer) if tag]

    def reset(self) -> None:
        pass

    def step(self, action: str) -> Step:
        if (asked := _between(action, self.call)) is not None:
            call = self.tool(_FENCED.sub(r"\1", asked.strip()))
        elif _between(action, self.answer) is not None if self.answer else not re.search(f"</?{self.call}>", action):
            return Step()
        else:
            ending = f", or the answer between <{self.answer}> and </{self.answer}>" * bool(self.answer)
            call = refused(f"write a call between <{self.call}> and </{self.call}>{ending}")
        return Step(f"\n<{self.result}>{call.result}</{self.result}>\n", inline=True, calls=[call])


class InlineCalculator:
    """After `<<expression=` come the one tool's result and `>>`, as in GSM8K (Cobbe et al. 2021, arXiv:2110.14168)."""

    rewarded, stop = False, (("<<", "="),)

    def __init__(self, tools: Sequence[Part]) -> None:
        self.tool = _OneTool("InlineCalculator", tools)

    def reset(self) -> None:
        pass

    def step(self, action: str) -> Step:
        expression, equals, beyond = action.partition("<<")[2].partition("=")
        if not equals:
            return Step()
        call = self.tool(expression.rpartition("<<")[2])
        return Step(f"{call.result.removeprefix(beyond)}>>", inline=True, calls=[call])  # "=-" may be one token


class _OneTool:
    def __init__(self, owner: str, tools: Sequence[Part]) -> None:
        if len(tools) != 1 or not arguments_of(tools[0]) or len(spec_of(tools[0]).required) > 1:
            listed = ", ".join(map(name_of, tools)) or "none"
            raise ConfigError(f"{owner} needs one tool, of one argument, and tools has {listed}. Change either.")
        self.function, self.argument = tools[0], next(iter(arguments_of(tools[0])))

    def __call__(self, text: str) -> Call:
        return made(self.function, {self.argument: text})


def _between(text: str, tag: str) -> str | None:
    """From the opening nearest to the first close, since prose may name the tag before it is used."""
    before, closed, _ = text.partition(f"</{tag}>")
    _, opened, inside = before.rpartition(f"<{tag}>")
    return inside if opened and closed else None
