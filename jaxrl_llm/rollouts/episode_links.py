"""This module connects an episode's coroutine with the thread that decodes.

Each episode is a coroutine on one host. It asks for completions through its `Link`, which posts events.
`EpisodeRunner` shares the events among the hosts between decode chunks, so they must be JSON.
"""

import dataclasses
import itertools
import queue
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from jaxrl_llm.data.chat_templates import Renderer
from jaxrl_llm.data.examples import Example
from jaxrl_llm.data.row_formats import Record
from jaxrl_llm.data.transcripts import Stop
from jaxrl_llm.models.vision.images import Image
from jaxrl_llm.rollouts.batch_storage import Json
from jaxrl_llm.rollouts.environment_pool import Limits
from jaxrl_llm.rollouts.trajectories import Group, Outcome
from jaxrl_llm.sampler.requests import Draws, Mailbox, Request

EpisodeIndex = tuple[int, int]  # This is the group's number, and the episode's index in the group.


class Event(NamedTuple):
    """Something that an episode did. Its `kind` is `image`, `prompt`, `ask`, `cancel` or `end`."""

    kind: str
    episode: EpisodeIndex
    arguments: list[Json]


@dataclasses.dataclass(frozen=True)
class EpisodeContext:
    """What episodes need to know of the policy. It holds no weights, since an episode may outlast an update.

    Attributes:
        render: Renders messages with the run's chat settings.
        record: Returns an example's prompt with its row's system prompt and tools.
        stop_ids: The tokens that end a turn.
        stop_strings: The run's own stop strings.
        max_tokens: The most tokens that an episode may add to its prompt.
        max_prompt_tokens: The most tokens in a prompt that an environment gives.
        has_other_rewards: Whether the run scores episodes by anything but what they return.
    """

    render: Renderer
    record: Callable[[Example], Record]
    stop_ids: tuple[int, ...]
    stop_strings: tuple[str, ...]
    max_tokens: int
    max_prompt_tokens: int
    has_other_rewards: bool


class Reply(NamedTuple):
    """The tokens that a caller received for a request."""

    request: Request
    tokens: list[int]


class Link:
    """One episode's `Policy`. Only `deliver` may be called from outside the episodes' event loop.

    Attributes:
        replies: What the episode has received, in the order of its requests.
        idle_since: When the episode last stopped waiting for the policy, or None while it waits.
        environment: The episode's environment, for the rewards that read it.
        is_closing: Whether the episode is over and is closing its environment, which must not be interrupted.
        images: The images that every host holds for the episode, by id. At first they are those of its row.
    """

    def __init__(
        self, index: EpisodeIndex, events: queue.SimpleQueue[Event | BaseException], images: Iterable[Image] = ()
    ) -> None:
        self.index = index
        self.images = {image.id: image for image in images}
        self.replies: list[Reply] = []
        self.idle_since: float | None = time.monotonic()
        self.environment: Any = None
        self.is_closing = False
        self._events = events
        self._serials = itertools.count()
        self._open: dict[int, tuple[Mailbox, Reply]] = {}

    def post(self, kind: str, *arguments: Json) -> None:
        """Tell the runner of an event."""
        self._events.put(Event(kind, self.index, list(arguments)))

    def share(self, images: Iterable[Image]) -> None:
        """Send every host the images that it lacks, so that later events can name them by their ids."""
        for image in images:
            if image.id not in self.images:
                self.images[image.id] = image
                self.post("image", image.id, image.as_text())

    async def generate(self, request: Request, same_turn: bool = False) -> AsyncGenerator[Draws]:
        """Yield a completion's tokens as they are drawn. An episode's requests are decoded one after another.

        The caller must hold the request's images until the first draw. From then on, the episode's group holds them.
        """
        self.share(Image.with_id(token) for token in dict.fromkeys(request.ids) if token < 0)
        serial = next(self._serials)
        mailbox = Mailbox()
        reply = Reply(request, [])
        self._open[serial] = (mailbox, reply)
        self.replies.append(reply)
        self.idle_since = None
        self.post("ask", serial, request, same_turn)
        try:
            async for draws in mailbox:
                reply.tokens.extend(draws.tokens)
                if draws.finish:
                    self._close(serial)
                yield draws
        finally:
            self._abandon(serial)

    def deliver(self, serial: int, item: Draws | Exception) -> None:
        """Pass tokens or an error to a request's caller, if the caller is still there."""
        entry = self._open.get(serial)
        if entry:
            entry[0].put(item)

    def abandon_all(self) -> None:
        """Cancel the requests that are still open."""
        for serial in list(self._open):
            self._abandon(serial)

    def _abandon(self, serial: int) -> None:
        """Cancel a request that is still open. Only the tokens that were streamed to the caller are trained on."""
        if serial in self._open:
            _, reply = self._open[serial]
            if not reply.request.streamed:
                reply.tokens.clear()
            self._close(serial)
            self.post("cancel", serial, len(reply.tokens))

    def _close(self, serial: int) -> None:
        del self._open[serial]
        if not self._open:
            self.idle_since = time.monotonic()


class Player(Protocol):
    """What plays a run's episodes: an environment or an agent.

    Attributes:
        stop: The strings that end a turn.
        writes_prompts: Whether an episode may replace the dataset's prompt.
    """

    limits: Limits
    stop: Sequence[Stop]
    writes_prompts: bool

    async def play_one(self, link: Link, context: EpisodeContext, example: Example, seed: int) -> list[Outcome]:
        """Play one episode, and return its outcome for each role."""

    def finish_group(self, group: Group) -> None:
        """Settle whatever depends on all of a group's outcomes."""
