"""The Completions API, which continues plain text: `POST /v1/completions`."""

import secrets
import time
from typing import Annotated, ClassVar

from pydantic import BeforeValidator, Field

from jaxrl_llm.serving.api_errors import Json, unsupported
from jaxrl_llm.serving.chat_completions import LEAST_LOGPROB, token_text, usage
from jaxrl_llm.serving.generations import Choice
from jaxrl_llm.serving.parameters import MAX_CHOICES, Emit, Parameters, StreamOptions
from jaxrl_llm.serving.sessions import Session

_DEFAULT_MAX_TOKENS = 16  # This is the API's own default.


def _unwrapped(prompt: object) -> object:
    """Return the prompt in a list of one. Harnesses that batch their prompts send a list even then."""
    if isinstance(prompt, list) and (len(prompt) != 1 or not isinstance(prompt[0], str)):
        raise unsupported("prompt", "Send one prompt in each request, as text. Concurrent requests are batched.")
    return prompt[0] if isinstance(prompt, list) else prompt


class _CompletionParameters(Parameters):
    neutral: ClassVar = Parameters.neutral | {"best_of": (1,), "echo": (False,), "suffix": ("",)}

    prompt: Annotated[str, BeforeValidator(_unwrapped)]
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: int = Field(_DEFAULT_MAX_TOKENS, ge=1)
    logprobs: int | None = None
    stream_options: StreamOptions | None = None


async def create_text_completion(session: Session, body: Json, emit: Emit) -> Json | None:
    """Return the completion that a request asks for or, if it asks for a stream, pass each chunk to `emit`."""
    asked = _CompletionParameters.of_body(body)
    if asked.logprobs:
        raise unsupported("logprobs", "Set it to 0, for the log-probs of the sampled tokens alone.")
    head = {
        "id": f"cmpl-{secrets.token_hex(12)}",
        "object": "text_completion",
        "created": int(time.time()),
        "model": asked.model,
    }

    def entry(choice: Choice, text: str, span: slice, is_last: bool) -> Json:
        logprobs = None
        if asked.logprobs is not None:
            logprobs = {
                "tokens": [token_text(session.render.tokenizer, token) for token in choice.tokens[span]],
                "token_logprobs": [max(logp, LEAST_LOGPROB) for logp in choice.logp[span]],
            }
        reason = choice.finish if is_last else None
        return {"index": choice.index, "text": text, "logprobs": logprobs, "finish_reason": reason}

    async with session.complete(asked.prompt, asked.settings(asked.max_tokens), asked.n) as generation:
        if not asked.stream:
            pairs = zip(generation.choices, await generation.replies(), strict=True)
            choices = [entry(choice, reply.message["content"], slice(None), is_last=True) for choice, reply in pairs]
            return head | {"choices": choices, "usage": usage(generation)}
        async for delta in generation.deltas():
            await emit(head | {"choices": [entry(delta.choice, delta.content, delta.span, delta.reply is not None)]})
        if asked.stream_options and asked.stream_options.include_usage:
            await emit(head | {"choices": [], "usage": usage(generation)})
        await emit("[DONE]")
        return None
