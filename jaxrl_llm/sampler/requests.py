"""The records by which episodes and the chat endpoint ask the sampler for one completion at a time."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Literal, NamedTuple, Protocol

from jaxrl_llm.sampler.replica import Sequence
from jaxrl_llm.sampler.stop_strings import STOPPED

Finish = Literal["stop", "length"]


class Request(NamedTuple):
    """A request for one completion. A setting that is None is the sampler's own.

    During training the run's temperature, top-k, top-p and seed always apply, because the loss assumes them.

    Attributes:
        ids: The tokens to continue. The caller holds the `Image` of each image token when it makes the request.
        max_tokens: The most tokens to draw.
        stop: Strings that end the completion. The token that completes one is the last token drawn.
        temperature: The temperature. 0 is greedy decoding.
        top_p: The probability that the likeliest tokens must reach together.
        top_k: How many of the likeliest tokens may be drawn.
        seed: Equal requests with the same seed get the same completion.
        role: The model's name in the request, which tells apart the roles of an agent.
        streamed: Whether the caller passes tokens on as they come. If it leaves early, those tokens still count.
    """

    ids: list[int]
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    role: str = ""
    streamed: bool = False


class Draws(NamedTuple):
    """The next tokens of a completion, with their log-probs. The last record of a completion has a `finish`."""

    tokens: list[int]  # An end token is included.
    logp: list[float]
    finish: Finish | None = None


class OverLimit(Exception):
    """A request has more tokens, or its episode has more turns, than the limits allow.

    The message starts as OpenAI's does, with "This model's maximum context length is", since harnesses look for that.
    """


class Overloaded(Exception):
    """Too many requests are waiting, so the caller should try again later."""


class UnusableImage(Exception):
    """The vision tower cannot encode one of a request's images."""


class Policy(Protocol):
    """A source of completions for code that runs on an event loop."""

    def generate(self, request: Request) -> AsyncGenerator[Draws]:
        """Yield a completion's tokens as they are drawn. Closing the generator cancels the request.

        `OverLimit`, `Overloaded` or `UnusableImage` is raised before the first tokens, or not at all.
        """


class Mailbox:
    """Carries one completion from the decoding thread to the event loop on which the mailbox is made."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._items: asyncio.Queue[Draws | Exception] = asyncio.Queue()

    def put(self, item: Draws | Exception) -> None:
        """Deliver the next tokens, or an error for the reader to raise. Any thread may call this."""
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._items.put_nowait, item)

    async def __aiter__(self) -> AsyncGenerator[Draws]:
        while True:
            item = await self._items.get()
            if isinstance(item, Exception):
                raise item
            yield item
            if item.finish:
                return


def finish_of(sequence: Sequence) -> Finish | None:
    """Return why a sequence ended, or None if it goes on."""
    if not sequence.is_over:
        return None
    return "stop" if sequence.state == STOPPED else "length"
