"""This module converts between the items of the Responses API and messages.

One assistant message is several items: its reasoning, its text, and each of its calls.
"""

import secrets
from typing import Literal

from pydantic import Field

from jaxrl_llm.data.conversations import REASONING, Message
from jaxrl_llm.serving.api_errors import Json, unsupported
from jaxrl_llm.serving.parameters import Checked, Content, Emit, arguments_text, message_of, read_call


class _MessageItem(Checked):
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class _ReasoningItem(Checked):
    content: Content = Field(default_factory=list)


class _CallItem(Checked):
    call_id: str
    name: str
    arguments: str = ""


class _ResultItem(Checked):
    call_id: str
    output: Content


def messages_of(items: list[Json]) -> list[Message]:
    """Return the normalised messages that a request's input items make."""
    messages: list[Message] = []
    for number, item in enumerate(items):
        message = _as_message(item, number)
        if messages and _is_same_turn(messages[-1], message):
            messages[-1]["content"] += message["content"]
            if "tool_calls" in message:
                messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])
        else:
            messages.append(message)
    return messages


def _as_message(item: Json, number: int) -> Message:
    """Return one input item as a message of its own."""
    param = f"input[{number}]"
    match item.get("type") or "message":
        case "message":
            said = _MessageItem.read(item, "input", number)
            return message_of(said.role, said.content, f"{param}.content")
        case "reasoning":
            parts = _ReasoningItem.read(item, "input", number).content
            thought = message_of("assistant", parts, f"{param}.content")["content"]
            return {"role": "assistant", "content": ""} | ({REASONING: thought} if thought else {})
        case "function_call":
            call = _CallItem.read(item, "input", number)
            calls = [read_call(call.call_id, call.name, call.arguments, f"{param}.arguments")]
            return {"role": "assistant", "content": "", "tool_calls": calls}
        case "function_call_output":
            result = _ResultItem.read(item, "input", number)
            return message_of("tool", result.output, f"{param}.output") | {"tool_call_id": result.call_id}
    raise unsupported(f"{param}.type", "Use message, reasoning, function_call or function_call_output.")


def _is_same_turn(turn: Message, item: Message) -> bool:
    """Return whether an item continues an assistant turn, which has at most one reasoning and one text."""
    is_assistant = turn["role"] == item["role"] == "assistant"
    return is_assistant and REASONING not in item and not (turn["content"] and item["content"])


class Output:
    """The items of a response, which are written one after another. Each step is also an event, if there is `emit`."""

    def __init__(self, emit: Emit | None) -> None:
        self.items: list[Json] = []
        self._emit = emit
        self._events = 0
        self._part: Json | None = None  # This is the text of the last item, while that item is open.

    async def event(self, name: str, /, **fields: object) -> None:
        """Send the event `response.<name>`."""
        if self._emit:
            await self._emit({"type": f"response.{name}", "sequence_number": self._events} | fields)
            self._events += 1

    async def write(self, reasoning: str, content: str) -> None:
        """Add to the reasoning, and then to the text."""
        for kind, text in (("reasoning_text", reasoning), ("output_text", content)):
            if text:
                part = self._part if self._part and self._part["type"] == kind else await self._open(kind)
                part["text"] += text
                await self._text_event("delta", delta=text)

    async def finish(self, calls: list[Message], status: str) -> None:
        """Close the text with the response's `status`, and add the calls. An empty turn is an empty message."""
        if not self.items and not calls:
            await self._open("output_text")
        await self._close(status)
        for call in calls:
            name = call["function"]["name"]
            arguments = arguments_text(call)
            await self._add("fc", {"type": "function_call", "call_id": call["id"], "name": name, "arguments": ""})
            await self.event("function_call_arguments.delta", **self._place(), delta=arguments)
            await self.event("function_call_arguments.done", **self._place(), name=name, arguments=arguments)
            self.items[-1]["arguments"] = arguments
            await self._done("completed")

    async def _open(self, kind: str) -> Json:
        """Start an item whose one part has the type `kind`, and return that part."""
        await self._close("completed")
        part: Json = {"type": kind, "text": ""}
        if kind == "reasoning_text":
            await self._add("rs", {"type": "reasoning", "summary": [], "content": []})
        else:
            part["annotations"] = []
            await self._add("msg", {"type": "message", "role": "assistant", "content": []})
        await self.event("content_part.added", **self._place(), content_index=0, part=part)
        self.items[-1]["content"].append(part)
        self._part = part
        return part

    async def _close(self, status: str) -> None:
        if self._part:
            await self._text_event("done", text=self._part["text"])
            await self.event("content_part.done", **self._place(), content_index=0, part=self._part)
            await self._done(status)
            self._part = None

    async def _add(self, prefix: str, item: Json) -> None:
        self.items.append({"id": f"{prefix}_{secrets.token_hex(12)}", "status": "in_progress"} | item)
        await self.event("output_item.added", output_index=len(self.items) - 1, item=self.items[-1])

    async def _done(self, status: str) -> None:
        self.items[-1]["status"] = status
        await self.event("output_item.done", output_index=len(self.items) - 1, item=self.items[-1])

    async def _text_event(self, stage: str, **fields: object) -> None:
        assert self._part is not None
        if self._part["type"] == "output_text":
            fields["logprobs"] = []
        await self.event(f"{self._part['type']}.{stage}", **self._place(), content_index=0, **fields)

    def _place(self) -> Json:
        return {"item_id": self.items[-1]["id"], "output_index": len(self.items) - 1}
