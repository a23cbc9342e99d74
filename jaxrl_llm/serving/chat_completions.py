"""The Chat Completions API: `POST /v1/chat/completions`."""

import secrets
import time
from typing import ClassVar, Literal

from pydantic import Field

from jaxrl_llm.data.conversations import REASONING, Message
from jaxrl_llm.data.readers import Tokenizer
from jaxrl_llm.serving.api_errors import ApiError, Json, unsupported
from jaxrl_llm.serving.generations import Choice, Delta, Generation
from jaxrl_llm.serving.parameters import (
    MAX_CHOICES,
    MAX_MESSAGES,
    Checked,
    Content,
    ConversationParameters,
    Emit,
    Function,
    Parameters,
    StreamOptions,
    arguments_text,
    check_function_type,
    message_of,
    read_call,
)
from jaxrl_llm.serving.replies import Reply
from jaxrl_llm.serving.sessions import Session

LEAST_LOGPROB = -9999.0  # JSON has no infinity, so the API gives this in its place.


class _CalledFunction(Checked):
    name: str
    arguments: str = ""


class _Call(Checked):
    id: str
    function: _CalledFunction


class _Message(Checked):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = Field(default_factory=list)
    name: str = ""
    reasoning_content: str = ""
    reasoning: str = ""  # Some harnesses send the reasoning back under this name.
    tool_calls: list[_Call] = Field(default_factory=list)
    tool_call_id: str = ""
    function_call: Json | None = None

    def normalised(self, param: str) -> Message:
        """Return the message in the form that chat templates take. `param` is its path in the request."""
        if self.function_call is not None:
            raise unsupported(f"{param}.function_call", "Use tool_calls.")
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ApiError(f"{param}.content is missing. Only an assistant's message may lack it.", f"{param}.content")
        fields: Message = {"name": self.name}
        if self.role == "tool":
            fields["tool_call_id"] = self.tool_call_id
        if self.role == "assistant":
            fields[REASONING] = self.reasoning_content or self.reasoning
            fields["tool_calls"] = [
                read_call(call.id, call.function.name, call.function.arguments, f"{param}.tool_calls[{number}]")
                for number, call in enumerate(self.tool_calls)
            ]
        message = message_of(self.role, self.content, f"{param}.content")
        return message | {name: value for name, value in fields.items() if value}


class _ChatParameters(ConversationParameters):
    neutral: ClassVar = Parameters.neutral | {
        "modalities": (["text"],),
        "response_format": ({"type": "text"},),
        "verbosity": ("medium",),
    }

    messages: list[_Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    reasoning_effort: str | None = None
    stream_options: StreamOptions | None = None


async def create_chat_completion(session: Session, body: Json, emit: Emit) -> Json | None:
    """Return the completion that a request asks for or, if it asks for a stream, pass each chunk to `emit`."""
    asked = _ChatParameters.of_body(body)
    messages = [message.normalised(f"messages[{number}]") for number, message in enumerate(asked.messages)]
    for number, tool in enumerate(asked.tools):
        check_function_type(tool, number)
        Function.read(tool.get("function"), "tools", number, "function")
    messages = await session.images.decoded(messages, "messages")
    prompt = asked.prompt(messages, [tool["function"] for tool in asked.tools], asked.reasoning_effort)
    settings = asked.settings(asked.max_completion_tokens or asked.max_tokens)
    head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": asked.model}

    def logprobs(choice: Choice, span: slice) -> Json | None:
        return _logprobs(session.render.tokenizer, choice, span) if asked.logprobs else None

    async with session.chat(prompt, settings, asked.n) as generation:
        if not asked.stream:
            choices = [
                {
                    "index": choice.index,
                    "message": _message(reply),
                    "logprobs": logprobs(choice, slice(None)),
                    "finish_reason": _finish_reason(choice, reply),
                }
                for choice, reply in zip(generation.choices, await generation.replies(), strict=True)
            ]
            return head | {"object": "chat.completion", "choices": choices, "usage": usage(generation)}

        head["object"] = "chat.completion.chunk"

        async def send(choice: Choice, fields: Json, scores: Json | None = None, reason: str | None = None) -> None:
            chunk = {"index": choice.index, "delta": fields, "logprobs": scores, "finish_reason": reason}
            await emit(head | {"choices": [chunk]})

        for choice in generation.choices:
            await send(choice, {"role": "assistant", "content": ""})
        async for delta in generation.deltas():
            fields = _delta_fields(delta)
            if fields or asked.logprobs:
                await send(delta.choice, fields, logprobs(delta.choice, delta.span))
            if delta.reply:
                await send(delta.choice, {}, reason=_finish_reason(delta.choice, delta.reply))
        if asked.stream_options and asked.stream_options.include_usage:
            await emit(head | {"choices": [], "usage": usage(generation)})
        await emit("[DONE]")
        return None


def usage(generation: Generation) -> Json:
    """Return the numbers of tokens that a request read and drew."""
    prompt, completion = generation.token_counts()
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def _message(reply: Reply) -> Json:
    """Return a reply as the client gets it. A reply that has only calls has null as its content."""
    calls = _calls(reply)
    if not calls:
        return reply.message
    return reply.message | {"content": reply.message["content"] or None, "tool_calls": calls}


def _calls(reply: Reply) -> list[Json]:
    calls = reply.message.get("tool_calls", ())
    return [call | {"function": call["function"] | {"arguments": arguments_text(call)}} for call in calls]


def _delta_fields(delta: Delta) -> Json:
    """Return the fields of a chunk's delta. Each call is sent whole, once the turn is known to be well formed."""
    calls = [{"index": number} | call for number, call in enumerate(_calls(delta.reply))] if delta.reply else []
    fields = {REASONING: delta.reasoning, "content": delta.content, "tool_calls": calls}
    return {name: value for name, value in fields.items() if value}


def _finish_reason(choice: Choice, reply: Reply) -> str | None:
    return "tool_calls" if choice.finish == "stop" and "tool_calls" in reply.message else choice.finish


def _logprobs(tokenizer: Tokenizer, choice: Choice, span: slice) -> Json:
    """Return the log-probs of some of a choice's tokens. A token that is only part of a character has no `bytes`."""
    entries = []
    for token, logp in zip(choice.tokens[span], choice.logp[span], strict=True):
        text = token_text(tokenizer, token)
        spelling = None if "\ufffd" in text else list(text.encode())
        entries.append({"token": text, "logprob": max(logp, LEAST_LOGPROB), "bytes": spelling, "top_logprobs": []})
    return {"content": entries, "refusal": None}


def token_text(tokenizer: Tokenizer, token: int) -> str:
    """Return the text that a token adds. It is decoded after itself, since a first token may lose its space."""
    once, twice = (tokenizer.decode([token] * count, clean_up_tokenization_spaces=False) for count in (1, 2))
    return once if "\ufffd" in once else twice[len(once) :]
