"""This module draws the completions of one request from the policy, all at the same time."""

import asyncio
import contextlib
import dataclasses
import hashlib
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple, Self

from jaxrl_llm.data.conversations import REASONING
from jaxrl_llm.sampler.requests import Finish, Policy, Request
from jaxrl_llm.serving.replies import Reply, ReplyReader


@dataclasses.dataclass
class Choice:
    """One completion, as far as it has been drawn. It has a `reply` once it is over."""

    index: int
    tokens: list[int] = dataclasses.field(default_factory=list)
    logp: list[float] = dataclasses.field(default_factory=list)
    finish: Finish | None = None
    reply: Reply | None = None


class Delta(NamedTuple):
    """What a stream has not yet sent of a choice. The choice's last delta has its `reply`."""

    choice: Choice
    reasoning: str
    content: str
    span: slice  # This selects the choice's new tokens.
    reply: Reply | None


@dataclasses.dataclass
class _Sent:
    """What a stream has sent of a choice."""

    reasoning: str = ""
    content: str = ""
    tokens: int = 0
    finished: bool = False


class Generation:
    """The `n` completions of a request, as a context manager.

    Entering starts them, and waits for the first tokens of each, so that a refusal comes before any response. Leaving
    cancels those that are unfinished. `on_end` is called once, with the choices that count: all that have tokens,
    unless the request was refused or was a plain request that its client abandoned.
    """

    def __init__(
        self, policy: Policy, request: Request, n: int, reader: ReplyReader, on_end: Callable[[list[Choice]], None]
    ) -> None:
        self.request = request
        self.choices = [Choice(index) for index in range(n)]
        self._policy = policy
        self._reader = reader
        self._on_end = on_end
        self._tasks: list[asyncio.Task[None]] = []
        self._changed = asyncio.Event()
        self._error: Exception | None = None
        self._ended = False

    async def __aenter__(self) -> Self:
        self._tasks = [asyncio.create_task(self._draw(choice)) for choice in self.choices]
        try:
            await self._until(lambda: all(choice.tokens or choice.finish for choice in self.choices))
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self.end()
        await asyncio.wait(self._tasks)

    async def replies(self) -> list[Reply]:
        """Wait until every completion is over, and return their replies."""
        await self._until(lambda: self._ended)
        return [choice.reply for choice in self.choices if choice.reply]

    async def deltas(self) -> AsyncIterator[Delta]:
        """Yield the new text of each choice as it comes."""
        sent = [_Sent() for _ in self.choices]

        def has_news(choice: Choice) -> bool:
            own = sent[choice.index]
            return not own.finished and (choice.reply is not None or len(choice.tokens) > own.tokens)

        while not all(own.finished for own in sent):
            await self._until(lambda: any(map(has_news, self.choices)))
            for choice in filter(has_news, self.choices):
                yield self._delta(choice, sent[choice.index])

    def end(self) -> None:
        """Cancel the unfinished completions, and report the choices that count. Later calls do nothing."""
        if self._ended:
            return
        self._ended = True
        for task, choice in zip(self._tasks, self.choices, strict=False):
            if not choice.finish:
                task.cancel()
        delivered = self.request.streamed or all(choice.finish for choice in self.choices)
        counted = [choice for choice in self.choices if choice.tokens] if delivered and not self._error else []
        for choice in counted:
            choice.reply = choice.reply or self._reader.finished(choice.tokens)
        self._on_end(counted)

    def token_counts(self) -> tuple[int, int]:
        """Return the number of tokens in the prompt, and in all the completions together."""
        return len(self.request.ids), sum(len(choice.tokens) for choice in self.choices)

    async def _draw(self, choice: Choice) -> None:
        """Fill in a choice from the policy."""
        request = self.request._replace(seed=_choice_seed(self.request.seed, choice.index))
        try:
            async with contextlib.aclosing(self._policy.generate(request)) as source:
                async for draws in source:
                    choice.tokens += draws.tokens
                    choice.logp += draws.logp
                    choice.finish = draws.finish
                    if not draws.finish:
                        self._changed.set()
            if choice.finish is None:
                raise RuntimeError("The policy ended a completion without finishing it.")
            choice.reply = self._reader.finished(choice.tokens)
            if all(each.reply for each in self.choices):
                self.end()  # The session knows the replies before the client does, which may answer at once.
        except Exception as error:  # The request's own task raises it.
            self._error = self._error or error
        self._changed.set()

    async def _until(self, condition: Callable[[], bool]) -> None:
        """Wait for a condition on the choices, and raise the policy's error if there is one."""
        while not self._error and not condition():
            self._changed.clear()
            await self._changed.wait()
        if self._error:
            raise self._error

    def _delta(self, choice: Choice, sent: _Sent) -> Delta:
        """Return what is new in a choice, and add that to `sent`."""
        if choice.reply:
            reasoning = choice.reply.message.get(REASONING, "")
            content = choice.reply.message["content"]
        else:
            reasoning, content = self._reader.so_far(choice.tokens)
        span = slice(sent.tokens, len(choice.tokens))
        delta = Delta(choice, reasoning[len(sent.reasoning) :], content[len(sent.content) :], span, choice.reply)
        sent.reasoning += delta.reasoning
        sent.content += delta.content
        sent.tokens = len(choice.tokens)
        sent.finished = choice.reply is not None
        return delta


def _choice_seed(seed: int | None, index: int) -> int | None:
    """Return the seed of a request's choice. Adding `index` would repeat the choices of the next seed."""
    if seed is None or index == 0:
        return seed
    return int.from_bytes(hashlib.sha256(f"{seed} {index}".encode()).digest()[:4]) >> 1
