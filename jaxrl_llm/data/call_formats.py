"""This module reads the tool calls in a turn of the policy, in the format of any supported chat template.

Most templates write a call as a JSON object or as a `<function=name>` tag. `FORMATS` lists the other formats, and the
first call in a turn decides how the whole turn is read. No text is evaluated, and every reader takes linear time.
"""

import bisect
import contextlib
import functools
import json
import re
from collections.abc import Callable, Collection
from typing import NamedTuple

from jaxrl_llm.data.json_scanning import JsonObject, json_objects, object_at
from jaxrl_llm.data.thinking_formats import without_thinking

_JSON_SPELLINGS = {"True": "true", "False": "false", "None": "null"}
_JSON_EXAMPLE = '{"name": "TOOL", "arguments": {"NAME": VALUE}}'


class WrittenCall(NamedTuple):
    """A tool call as the model wrote it. Only Mistral's formats give a call an `id`, which its result repeats."""

    name: str
    arguments: object
    id: str | None = None


class TextArguments(dict[str, str]):
    """Arguments that were parsed from XML, where only the tool's schema tells the number 1 from the text "1"."""

    def typed(self, parameters: JsonObject) -> dict[str, object]:
        """Return the arguments, each parsed as JSON if possible, unless the schema says that it is a string."""
        arguments: dict[str, object] = dict(self)
        for name, text in self.items():
            if parameters["properties"].get(name, {}).get("type") != "string":
                arguments[name] = _json_or_text(text)
        return arguments


# A reader takes a text and a position. It returns a call's arguments, or None, and the position that it reached.
type ArgumentReader = Callable[[str, int], tuple[JsonObject | None, int]]


class CallFormat(NamedTuple):
    """One family's way to write a tool call.

    Attributes:
        marker: Matches where an attempt at a call starts.
        header: Matches from the marker to the arguments. It has the group `name`, and may have the group `id`.
        arguments: Reads the arguments that follow the header.
        example: A call in this format, which the policy is shown after a malformed call.
        closing: Matches what must follow the arguments.
        next_header: Matches the header of a further call under the same marker, if the format allows that.
    """

    marker: re.Pattern[str]
    header: re.Pattern[str]
    arguments: ArgumentReader
    example: str
    closing: re.Pattern[str] = re.compile("")
    next_header: re.Pattern[str] | None = None

    def read(self, text: str) -> list[WrittenCall | None]:
        """Return each call in the text, and None for each attempt that cannot be parsed."""
        calls: list[WrittenCall | None] = []
        position = 0
        while marker := self.marker.search(text, position):
            position = marker.end()
            header = self.header.match(text, marker.start())
            if not header:
                calls.append(None)
            while header:
                arguments, position = self.arguments(text, header.end())
                closing = None if arguments is None else self.closing.match(text, position)
                if not closing:
                    calls.append(None)
                    break
                calls.append(WrittenCall(header["name"], arguments, header.groupdict().get("id")))
                position = closing.end()
                header = self.next_header.match(text, position) if self.next_header else None
        return calls


_NAME = r"(?P<name>[\w.-]++)"
_BAR = "\uff5c"  # DeepSeek's special tokens use the full-width bar.
_DEEPSEEK_BEGIN = f"<{_BAR}tool▁call▁begin{_BAR}>"
_DEEPSEEK_SEPARATOR = f"<{_BAR}tool▁sep{_BAR}>"
_DEEPSEEK_END = f"<{_BAR}tool▁call▁end{_BAR}>"
_DSML = f"{_BAR}DSML{_BAR}"
_GEMMA_QUOTE = '<|"|>'

_GLM_KEY = re.compile(r"\s*+<arg_key>([^<]*+)</arg_key>\s*+<arg_value>")
_GLM_VALUE_END = re.compile("</arg_value>")
_DSML_KEY = re.compile(rf'\s*+<{_DSML} ?parameter name="([^"<]*+)" string="(true|false)">')
_DSML_VALUE_END = re.compile(f"</{_DSML} ?parameter>")
# A string that is never closed runs to the end of the text, so that no later call reads the same text again.
_GEMMA_TOKEN = re.compile(
    r'\s*+(?:<\|"\|>(?P<raw>.*?)(?:<\|"\|>|\Z)|(?P<key>[^<{}\[\],:]++):|(?P<word>[^<{}\[\],:]++)'
    r"|(?P<sign>[{}\[\],:]))",
    re.DOTALL,
)
_PYTHON_TOKEN = re.compile(
    r"""\s*+(?:(?P<quote>["'])(?P<escaped>(?:\\.|(?!(?P=quote)).)*+)(?P=quote)?"""
    r"|(?P<key>\w++)\s*+=|(?P<word>[\w.+-]++)|(?P<sign>[(){}\[\],:]))",
    re.DOTALL,
)
_ESCAPE_OR_QUOTE = re.compile(r'\\.|"', re.DOTALL)
_JSON_ESCAPES = {'"': '\\"', "\\'": "'"}
_DEPTH_CHANGES = {"(": 1, "{": 1, "[": 1, ")": -1, "}": -1, "]": -1}


def _glm_arguments(text: str, position: int) -> tuple[JsonObject | None, int]:
    """Read pairs of `<arg_key>` and `<arg_value>` tags."""
    arguments = TextArguments()
    while key := _GLM_KEY.match(text, position):
        end = _GLM_VALUE_END.search(text, key.end())
        if not end:
            return None, len(text)
        arguments[key[1].strip()] = text[key.end() : end.start()]
        position = end.end()
    return arguments, position


def _dsml_arguments(text: str, position: int) -> tuple[JsonObject | None, int]:
    """Read DeepSeek's `parameter` tags, each of which says whether its value is a string or JSON."""
    arguments: JsonObject = {}
    while key := _DSML_KEY.match(text, position):
        end = _DSML_VALUE_END.search(text, key.end())
        if not end:
            return None, len(text)
        value = text[key.end() : end.start()]
        arguments[key[1]] = value if key[2] == "true" else _json_or_text(value)
        position = end.end()
    return arguments, position


def _bracketed_arguments(tokens: re.Pattern[str], text: str, position: int) -> tuple[JsonObject | None, int]:
    """Read from an opening bracket to its closing bracket, by respelling each of the `tokens` as JSON."""
    pieces: list[str] = []
    depth = 0
    while token := tokens.match(text, position):
        position = token.end()
        change = _DEPTH_CHANGES.get(token["sign"], 0)
        depth += change
        if change < 0 and pieces[-1] == ",":  # JSON allows no trailing comma.
            pieces.pop()
        pieces.append(_as_json(token))
        if depth == 0:
            return object_at(" ".join(pieces), 0)[0], position
    return None, position


def _as_json(token: re.Match[str]) -> str:
    """Return the JSON for one token of Gemma's or Python's syntax. A call's parentheses become an object's braces."""
    match token.groupdict():
        case {"raw": str(string)}:
            return json.dumps(string)
        case {"escaped": str(string)}:
            return '"' + _ESCAPE_OR_QUOTE.sub(lambda found: _JSON_ESCAPES.get(found[0], found[0]), string) + '"'
        case {"key": str(key)}:
            return json.dumps(key.strip()) + ":"
        case {"word": str(word)}:
            return _JSON_SPELLINGS.get(word.strip(), word)
    return token["sign"].replace("(", "{").replace(")", "}")


def _json_or_text(text: str) -> object:
    """Return the value that the text spells in JSON, or else the text itself."""
    try:
        return json.loads(_JSON_SPELLINGS.get(text, text))
    except (ValueError, RecursionError):
        return text


FORMATS = {
    "mistral": CallFormat(
        marker=re.compile(r"\[TOOL_CALLS\]"),
        header=re.compile(rf"\[TOOL_CALLS\]\s*+{_NAME}\s*+(?:\[CALL_ID\](?P<id>\w*+))?\[ARGS\]\s*+"),
        arguments=object_at,
        example='[TOOL_CALLS]TOOL[ARGS]{"NAME": VALUE}',
    ),
    "glm": CallFormat(
        marker=re.compile("<tool_call>"),
        header=re.compile(rf"<tool_call>\s*+{_NAME}\s*+(?=<arg_key>|</tool_call>)"),
        arguments=_glm_arguments,
        example="<tool_call>TOOL<arg_key>NAME</arg_key><arg_value>VALUE</arg_value></tool_call>",
        closing=re.compile(r"\s*+</tool_call>"),
    ),
    "olmo": CallFormat(
        marker=re.compile("<function_calls>"),
        header=re.compile(rf"<function_calls>\s*+{_NAME}(?=\()"),
        arguments=functools.partial(_bracketed_arguments, _PYTHON_TOKEN),
        example="<function_calls>TOOL(NAME=VALUE)</function_calls>",
        closing=re.compile(r"[\s,]*+(?=</function_calls>|[\w.-]++\()"),
        next_header=re.compile(rf"{_NAME}(?=\()"),
    ),
    "deepseek": CallFormat(  # V3 and R1 write the call's type and a code fence, and V3.1 writes neither.
        marker=re.compile(_DEEPSEEK_BEGIN),
        header=re.compile(
            rf"{_DEEPSEEK_BEGIN}(?:function{_DEEPSEEK_SEPARATOR})?{_NAME}\s*+(?:```(?:json)?|{_DEEPSEEK_SEPARATOR})\s*+"
        ),
        arguments=object_at,
        example=f'{_DEEPSEEK_BEGIN}TOOL{_DEEPSEEK_SEPARATOR}{{"NAME": VALUE}}{_DEEPSEEK_END}',
        closing=re.compile(rf"\s*+(?:```)?\s*+{_DEEPSEEK_END}"),
    ),
    "dsml": CallFormat(  # This is the format of DeepSeek V3.2 and V4.
        marker=re.compile(f"<{_DSML} ?invoke"),
        header=re.compile(f'<{_DSML} ?invoke name="{_NAME}">'),
        arguments=_dsml_arguments,
        example=(
            f'<{_DSML}invoke name="TOOL"><{_DSML}parameter name="NAME" string="true">VALUE</{_DSML}parameter>'
            f"</{_DSML}invoke>"
        ),
        closing=re.compile(rf"\s*+</{_DSML} ?invoke>"),
    ),
    "gemma": CallFormat(
        marker=re.compile(r"<\|tool_call>"),
        header=re.compile(rf"<\|tool_call>\s*+call:{_NAME}(?=\{{)"),
        arguments=functools.partial(_bracketed_arguments, _GEMMA_TOKEN),
        example=f"<|tool_call>call:TOOL{{NAME:{_GEMMA_QUOTE}TEXT{_GEMMA_QUOTE},NAME:NUMBER}}<tool_call|>",
        closing=re.compile(r"\s*+<tool_call\|>"),
    ),
    "harmony": CallFormat(  # A message's header names the recipient, either before or after the channel.
        marker=re.compile(r"\bto=[\w.-]*+[\w ]{0,64}+<\|(?:channel|constrain|message)\|>"),
        header=re.compile(
            rf"\bto=(?:functions\.)?{_NAME}(?:[\w ]|<\|channel\|>|<\|constrain\|>){{0,64}}+<\|message\|>\s*+"
        ),
        arguments=object_at,
        example='<|channel|>commentary to=functions.TOOL<|message|>{"NAME": VALUE}<|call|>',
    ),
}

_CALL_MARKER = re.compile(r"<tool_call>|\[TOOL_CALLS\]|<\|python_tag\|>")
# Each of these opens a list of calls, so a turn that has one and no call has a malformed call.
_LIST_MARKER = re.compile(rf"<\|tool_call\|>|<{_BAR}tool▁calls▁begin{_BAR}>|<{_DSML}")
_CALL_START = re.compile(r"""\{\s*["']?name["']?\s*:\s*["']?([\w.-]*)""")
_FUNCTION_TAG = re.compile(r"<function=([\w.-]+)>(.*?)(</function>|(?=<function=)|\Z)", re.DOTALL)
_PARAMETER_TAG = re.compile(r"<parameter=([\w.-]+)>\n?(.*?)\n?(</parameter>|\Z)", re.DOTALL)


def written_calls(turn: str, names: Collection[str]) -> tuple[list[WrittenCall | None], str]:
    """Return the calls outside a turn's thinking, and an example of their format. A malformed call is None.

    `names` are the tools' names, which tell a broken call in JSON from other text.
    """
    text = without_thinking(turn)
    own_format = _format_of(text, names)
    if own_format:
        return own_format.read(text), own_format.example
    calls = _common_calls(text, names)
    if calls:
        return calls, _JSON_EXAMPLE
    for call_format in FORMATS.values():
        if call_format.marker.search(text):
            return [None], call_format.example
    return [None] if _LIST_MARKER.search(text) else [], _JSON_EXAMPLE


def _format_of(text: str, names: Collection[str]) -> CallFormat | None:
    """Return the entry of `FORMATS` whose header comes first in the text, or None if no header starts a call."""
    headers = [(header, each) for each in FORMATS.values() if (header := each.header.search(text))]
    if not headers:
        return None
    header, call_format = min(headers, key=lambda pair: pair[0].start())
    if _is_inside_common_call(text, header.start()):
        return None
    if call_format is FORMATS["glm"] and "<arg_key>" not in text:  # Qwen puts its JSON between the same tags.
        return call_format if header["name"] in names and not any(_common_calls(text, names)) else None
    return call_format


def _is_inside_common_call(text: str, position: int) -> bool:
    """Return whether a position is inside JSON or a `<function=name>` tag, whose arguments may spell any format."""
    if any(tag.start() < position < tag.end() for tag in _FUNCTION_TAG.finditer(text)):
        return True
    return any(start < position < end for start, end, parsed in json_objects(text) if parsed is not None)


def _common_calls(text: str, names: Collection[str]) -> list[WrittenCall | None]:
    """Return the calls that are `<function=name>` tags, and then those that are JSON objects in any other text."""
    calls, without_tags = _tagged_calls(text)
    has_ids = "[TOOL_CALLS]" in text
    for start, _, parsed in json_objects(without_tags):
        if parsed is None:
            attempt = _CALL_START.match(without_tags, start)
            if attempt and attempt[1] in names:
                calls.append(None)
            continue
        call = parsed["function"] if isinstance(parsed.get("function"), dict) else parsed
        name = call.get("name")
        arguments = call.get("arguments", call.get("parameters"))
        if isinstance(name, str) and (arguments is not None or name in names):
            if isinstance(arguments, str):  # In OpenAI's format, the arguments are a string of JSON.
                with contextlib.suppress(ValueError, RecursionError):
                    arguments = json.loads(arguments)
            call_id = parsed["id"] if has_ids and isinstance(parsed.get("id"), str) else None
            calls.append(WrittenCall(name, {} if arguments is None else arguments, call_id))
    markers_without_call = len(_CALL_MARKER.findall(text)) - len(calls)
    return calls + [None] * markers_without_call


def _tagged_calls(text: str) -> tuple[list[WrittenCall | None], str]:
    """Return the calls that are `<function=name>` tags, and the text without them."""
    json_edges = [edge for start, end, parsed in json_objects(text) if parsed is not None for edge in (start, end)]
    calls: list[WrittenCall | None] = []
    other_text = []
    position = 0
    for tag in _FUNCTION_TAG.finditer(text):
        if bisect.bisect(json_edges, tag.start()) % 2:  # A JSON call's argument may spell the tag.
            continue
        tool, body, closing_tag = tag.groups()
        calls.append(WrittenCall(tool, _tagged_arguments(body)) if closing_tag else None)
        other_text.append(text[position : tag.start()])
        position = tag.end()
    return calls, "".join(other_text) + text[position:]


def _tagged_arguments(body: str) -> JsonObject:
    """Return the arguments inside `<function=name>`: its parameters' tags or, as Llama writes them, a JSON object."""
    if "<parameter=" in body:
        return TextArguments((name, value) for name, value, _ in _PARAMETER_TAG.findall(body))
    return next((parsed for _, _, parsed in json_objects(body) if parsed is not None), {})
