"""The common subset of the Responses API: `POST /v1/responses`."""

import secrets
import time
from typing import Annotated, ClassVar

from pydantic import BeforeValidator, Field

from jaxrl_llm.data.conversations import REASONING, Message
from jaxrl_llm.serving.api_errors import ApiError, Json, unsupported
from jaxrl_llm.serving.generations import Generation
from jaxrl_llm.serving.parameters import (
    MAX_MESSAGES,
    Checked,
    ConversationParameters,
    Emit,
    Function,
    Parameters,
    check_function_type,
)
from jaxrl_llm.serving.response_items import Output, messages_of
from jaxrl_llm.serving.sessions import Session
from jaxrl_llm.serving.stored_conversations import StoredConversation


def _as_items(value: object) -> object:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class _Reasoning(Checked):
    effort: str | None = None


class _Text(Checked):
    format: Json | None = None
    verbosity: str = "medium"


class _ResponseParameters(ConversationParameters):
    neutral: ClassVar = Parameters.neutral | {"background": (False,), "truncation": ("disabled",)}

    input: Annotated[list[Json], BeforeValidator(_as_items)] = Field(default_factory=list, max_length=MAX_MESSAGES)
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    reasoning: _Reasoning | None = None
    text: _Text | None = None
    include: list[str] = Field(default_factory=list)
    metadata: Json | None = None

    def check_supported(self) -> None:
        """Refuse the nested settings that are not implemented."""
        if self.text and self.text.format not in (None, {"type": "text"}):
            raise unsupported("text.format")
        if self.text and self.text.verbosity != "medium":
            raise unsupported("text.verbosity")
        if "message.output_text.logprobs" in self.include:
            raise unsupported("include", "For log-probs, use /v1/chat/completions.")


async def create_response(session: Session, body: Json, emit: Emit) -> Json | None:
    """Return the response that a request asks for or, if it asks for a stream, pass each event to `emit`."""
    asked = _ResponseParameters.of_body(body)
    asked.check_supported()
    conversation = _earlier_messages(session, asked.previous_response_id) + messages_of(asked.input)
    if not conversation:
        raise ApiError("input is missing or empty. Give it some text, or a list of items.", "input")
    for number, tool in enumerate(asked.tools):
        check_function_type(tool, number)
        Function.read(tool, "tools", number)
    functions = [{key: value for key, value in tool.items() if key != "type"} for tool in asked.tools]
    conversation = await session.images.decoded(conversation, "input")
    instructions = [{"role": "system", "content": asked.instructions}] if asked.instructions else []
    prompt = asked.prompt(instructions + conversation, functions, asked.reasoning.effort if asked.reasoning else None)
    response = _started(asked)
    output = Output(emit if asked.stream else None)

    async with session.chat(prompt, asked.settings(asked.max_output_tokens)) as generation:
        await output.event("created", response=response)
        await output.event("in_progress", response=response)
        if asked.stream:
            async for delta in generation.deltas():
                await output.write(delta.reasoning, delta.content)
        [reply] = await generation.replies()
    if not asked.stream:
        await output.write(reply.message.get(REASONING, ""), reply.message["content"])

    stored = StoredConversation.of([*conversation, reply.message])  # As in OpenAI's API, it has no instructions.
    session.responses.put(response["id"], stored, stored.size)
    is_cut = generation.choices[0].finish == "length"
    status = "incomplete" if is_cut else "completed"
    await output.finish(reply.message.get("tool_calls", []), status)
    response |= {
        "status": status,
        "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
        "output": output.items,
        "usage": _usage(generation),
    }
    await output.event(status, response=response)
    return None if asked.stream else response


def _earlier_messages(session: Session, response_id: str | None) -> list[Message]:
    """Return the conversation through one of the session's responses."""
    if response_id is None:
        return []
    stored = session.responses.get(response_id)
    if stored is None:
        message = "previous_response_id names no response that this key still has. Send the conversation as input."
        raise ApiError(message, "previous_response_id", code="previous_response_not_found")
    return stored.messages()


def _started(asked: _ResponseParameters) -> Json:
    """Return a response that has no output yet."""
    echoed = ("model", "instructions", "previous_response_id", "max_output_tokens", "temperature", "top_p", "tools")
    return {name: getattr(asked, name) for name in (*echoed, "tool_choice", "parallel_tool_calls", "metadata")} | {
        "id": f"resp_{secrets.token_hex(24)}",
        "object": "response",
        "created_at": int(time.time()),
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "output": [],
        "usage": None,
    }


def _usage(generation: Generation) -> Json:
    """Return the numbers of tokens. Clients require the details, which this server does not count."""
    prompt, completion = generation.token_counts()
    return {
        "input_tokens": prompt,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": completion,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": prompt + completion,
    }
