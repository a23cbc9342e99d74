"""This module describes an agent's calls to the policy as the turns and messages of an `Episode`."""

import itertools
from collections.abc import Sequence

from jaxrl_llm.data.conversations import IMAGES, Message, without_images
from jaxrl_llm.data.readers import Tokenizer
from jaxrl_llm.data.thinking_formats import decode_with_think_tags
from jaxrl_llm.data.transcripts import Call, Turn
from jaxrl_llm.rollouts.episode_links import Reply
from jaxrl_llm.serving.sessions import Exchange


def transcript(
    replies: Sequence[Reply], exchanges: Sequence[Exchange], role: str, tokenizer: Tokenizer
) -> tuple[list[Turn], list[Message]]:
    """Return a turn for each reply that a role received, and the messages that follow its first request.

    A turn's observation is the messages that the role's next request added.
    """
    by_tokens = {(len(exchange.ids), tuple(exchange.tokens)): exchange for exchange in exchanges}
    results = {
        message.get("tool_call_id"): without_images(message)["content"]
        for exchange in exchanges
        for message in exchange.messages
        if message["role"] == "tool"
    }
    turns: list[Turn] = []
    messages: list[Message] = []
    history: list[Message] = []
    for request, tokens in replies:
        if request.role != role or not tokens:
            continue
        exchange = by_tokens.get((len(request.ids), tuple(tokens)))
        if exchange is None:  # The client left before the endpoint had passed all of these tokens on.
            turns.append(Turn(decode_with_think_tags(tokenizer, tokens)))
            messages.append({"role": "assistant", "content": turns[-1].text})
            continue
        added = _added_messages(history, exchange.messages)
        if turns and added:
            turns[-1] = turns[-1]._replace(observation=added)
            messages += added
        calls = [_call(written, results.get(written["id"], "")) for written in exchange.reply.get("tool_calls", ())]
        turns.append(Turn(exchange.text, calls=calls))
        messages.append(exchange.reply)
        history = [*exchange.messages, exchange.reply]
    return turns, messages


def _added_messages(before: list[Message], after: list[Message]) -> list[Message]:
    """Return the messages of `after` from the first that `before` does not have in the same place."""

    def is_same(pair: tuple[Message, Message]) -> bool:
        return all(pair[0].get(key) == pair[1].get(key) for key in ("role", "content", IMAGES))

    return after[sum(1 for _ in itertools.takewhile(is_same, zip(before, after, strict=False))) :]


def _call(written: Message, result: str) -> Call:
    function = written["function"]
    return Call(function["name"], function["arguments"], result, failed=result.startswith("Error:"))
