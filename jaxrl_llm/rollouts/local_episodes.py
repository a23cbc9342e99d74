"""This module runs the coroutines of the episodes that live on this host, and hands their events to the runner."""

import asyncio
import contextlib
import functools
import queue
import threading
import time
from collections.abc import Awaitable, Callable

from jaxrl_llm.data.chat_templates import Prompt
from jaxrl_llm.data.conversations import images_in
from jaxrl_llm.rollouts.batch_storage import outcomes_to_json
from jaxrl_llm.rollouts.episode_links import EpisodeIndex, Event, Link
from jaxrl_llm.rollouts.trajectories import Outcome
from jaxrl_llm.runtime import hosts
from jaxrl_llm.runtime.waiting import waiting_for

_POLL_SECONDS = 0.02  # With several hosts, an idle host asks the others for their events this often.
_QUIET_SECONDS = 1.0  # A longer wait than this may be reported, or be given up when the run is asked to stop.
_MOST_EXTENSIONS = 5  # Events that keep coming prolong a wait to at most this many times its patience.


class LocalEpisodes:
    """This host's episodes.

    Attributes:
        links: The link of each episode that has begun, until the runner removes it.
        expected: The episodes that have just begun or just had a turn, and so may be about to post an event.
    """

    def __init__(self) -> None:
        self.links: dict[EpisodeIndex, Link] = {}
        self.expected: set[EpisodeIndex] = set()
        self._events: queue.SimpleQueue[Event | BaseException] = queue.SimpleQueue()
        self._tasks: dict[asyncio.Task[None], Link] = {}

    def begin(self, index: EpisodeIndex, play: Callable[[Link], Awaitable[list[Outcome]]], prompt: Prompt) -> None:
        """Start an episode of a row's `prompt`. It ends with the event `end`, or with an error that ends the run."""
        link = Link(index, self._events, images_in(prompt))
        self.links[index] = link
        self.expected.add(index)

        async def play_and_report() -> None:
            try:
                outcomes = await play(link)
                for episode in filter(None, (outcome.episode for outcome in outcomes)):
                    link.share(images_in(list(episode.messages)))
                link.post("end", outcomes_to_json(outcomes))
            except Exception as error:
                self._events.put(error)

        def create_task() -> None:
            task = asyncio.create_task(play_and_report())
            self._tasks[task] = link
            task.add_done_callback(self._tasks.pop)

        episode_loop().call_soon_threadsafe(create_task)

    def take_events(self, is_idle: bool, patience: float) -> list[Event]:
        """Return the events that have been posted, or raise an error that an episode posted.

        If the sampler `is_idle`, this waits for one event. It then waits for the expected episodes, until none has
        posted for `patience` seconds. So quick tools rejoin the very next chunk, and are prefilled together.
        """
        events: list[Event] = []

        def take(seconds: float | None) -> None:
            event = self._events.get(timeout=seconds)
            if isinstance(event, BaseException):
                raise event
            events.append(event)
            if event.kind not in ("image", "prompt"):  # Another event follows these at once.
                self.expected.discard(event.episode)

        is_alone = hosts.is_alone()
        with contextlib.suppress(queue.Empty):
            if is_idle:
                take(_QUIET_SECONDS if is_alone else _POLL_SECONDS)
        if is_idle and is_alone and not events:
            with waiting_for("the episodes' environments or agents"):
                take(None)
        deadline = time.monotonic() + _MOST_EXTENSIONS * patience
        with contextlib.suppress(queue.Empty):
            while True:
                take(patience if self.expected and time.monotonic() < deadline else 0)
        self.expected.clear()
        return events

    def close(self) -> None:
        """Stop the unfinished episodes, and wait until their environments are closed."""

        async def cancel_all() -> None:
            for task, link in self._tasks.items():
                if not link.is_closing:
                    task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

        if self.links:
            asyncio.run_coroutine_threadsafe(cancel_all(), episode_loop()).result()
        self.links.clear()


@functools.cache
def episode_loop() -> asyncio.AbstractEventLoop:
    """Return the event loop of the episodes and the chat endpoint. Users' code never runs on it, so cannot block it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="episodes", daemon=True).start()
    return loop
