"""Continuous batching for a server, whose requests come at any time and each have their own sampling settings.

Axes: D replicas, W slots of a replica.
"""

import dataclasses
import itertools
import queue
import secrets
import threading
from collections.abc import AsyncGenerator
from typing import cast

import jax
import numpy as np

from jaxrl_llm.errors import summary
from jaxrl_llm.models.model import Model
from jaxrl_llm.models.network import Network
from jaxrl_llm.models.sharding import row_shards, sharding
from jaxrl_llm.models.tuning import tuning
from jaxrl_llm.models.vision.images import Image
from jaxrl_llm.runtime import hosts
from jaxrl_llm.sampler.generate import Sampler
from jaxrl_llm.sampler.programs import Samples, Slots
from jaxrl_llm.sampler.replica import Sequence
from jaxrl_llm.sampler.requests import Draws, Mailbox, OverLimit, Overloaded, Request, UnusableImage, finish_of
from jaxrl_llm.sampler.sampling import Sampling
from jaxrl_llm.sampler.scheduler import Scheduler
from jaxrl_llm.sampler.sizes import Demand
from jaxrl_llm.sampler.stop_strings import StopFinder

_CHUNK_SHARE = 4  # A server decodes a quarter of a chunk at a time, so that streams flow and new requests start soon.
_IDLE_SECONDS = 0.1  # An idle queue wakes this often, so that the main thread can handle a signal.


@dataclasses.dataclass(eq=False)
class _Job:
    """A request in progress."""

    request: Request
    mailbox: Mailbox
    images: list[Image]  # The decoding thread may still read these after the caller has left.
    has_arrived: bool = False
    sequence: Sequence | None = None


class RequestQueue:
    """A `Policy` that decodes on the thread that calls `run`, for callers on one event loop.

    Args:
        model: The model to sample from.
        sampling: The sizes of the batch and the cache, and the settings that a request does not give.
        max_tokens: The most tokens in a prompt and its completion together.
        max_waiting: The most requests that may wait for a slot.
    """

    def __init__(self, model: Model, sampling: Sampling, max_tokens: int, max_waiting: int) -> None:
        self.max_tokens = max_tokens
        slots = sampling.slots or tuning(model.decoder.mesh).slots
        self.sampler = Sampler(model, sampling, Demand(slots, 1, max_tokens, 1))
        requests = slots * row_shards(self.sampler.network.mesh)
        sizes = self.sampler.sizes(Demand(requests, 1, 1, max_tokens))
        self.engine = self.sampler.engine(sizes)
        self.scheduler = Scheduler(sizes, self.engine, rope_offset=self.sampler.rope_offset)
        # Each replica is one group, so that all its requests share what it has cached.
        self.scheduler.replica_of_group = dict(enumerate(self.scheduler.replicas))
        self.capacity = sizes.replicas * sizes.slots + max_waiting
        self._settings = self.sampler.placed_settings()
        self._arrivals: queue.SimpleQueue[_Job] = queue.SimpleQueue()  # A job that arrives again is cancelled.
        self._jobs: dict[Sequence, _Job] = {}
        self._numbers = itertools.count()
        self._in_progress = 0
        self._stopping = threading.Event()

    async def generate(self, request: Request) -> AsyncGenerator[Draws]:
        """Yield a completion's tokens as they are drawn. Closing the generator frees its slot."""
        if len(request.ids) >= self.max_tokens:
            raise OverLimit(
                f"This model's maximum context length is {self.max_tokens} tokens, but the prompt has "
                f"{len(request.ids)}, which leaves no room for a reply. Shorten the prompt."
            )
        if self._in_progress >= self.capacity:
            raise Overloaded(f"The server already has {self.capacity} requests in progress. Try again later.")
        images = [Image.with_id(token) for token in dict.fromkeys(request.ids) if token < 0]
        job = _Job(request, Mailbox(), images)
        self._in_progress += 1
        self._arrivals.put(job)
        try:
            async for draws in job.mailbox:
                yield draws
        finally:
            self._in_progress -= 1
            self._arrivals.put(job)

    def warm_up(self) -> None:
        """Compile the programs, by decoding a batch of each width."""
        sizes = self.scheduler.sizes
        for width in sizes.widths:
            self.scheduler.waiting = [self._sequence(Request([0, 0, 0], 1), replica=0) for _ in range(width)]
            while len(self.scheduler):
                self.scheduler.advance(self._decode, 1)

    def run(self) -> None:
        """Decode the requests until `stop` is called."""
        steps = max(self.scheduler.sizes.chunk // _CHUNK_SHARE, 1)
        while not self._stopping.is_set():
            self._take_arrivals()
            if not len(self.scheduler):
                continue
            for chunk in self.scheduler.advance(self._decode, self.max_tokens, steps):
                job = self._jobs.pop(chunk.sequence) if chunk.sequence.is_over else self._jobs[chunk.sequence]
                job.mailbox.put(Draws(chunk.tokens.tolist(), chunk.logp.tolist(), finish_of(chunk.sequence)))

    def stop(self) -> None:
        """Make `run` return after the current chunk. Any thread may call this."""
        self._stopping.set()

    def _take_arrivals(self) -> None:
        """Hand new requests to the scheduler, and remove those whose callers have left."""
        while True:
            try:
                job = self._arrivals.get(block=not len(self.scheduler), timeout=_IDLE_SECONDS)
            except queue.Empty:
                return
            if not job.has_arrived:
                job.has_arrived = True
                self._start(job)
            elif job.sequence in self._jobs:
                del self._jobs[job.sequence]
                self.scheduler.cancel(job.sequence)

    def _start(self, job: _Job) -> None:
        """Hand a request to the scheduler. Its images are encoded first, since an error in a prefill ends `run`."""
        network = cast(Network, self.sampler.seeing)
        for image in job.images:
            assert network.image_encoder is not None
            try:
                network.image_encoder.embeddings([image], network.mesh)
            except Exception as error:  # The image processor may raise anything, and the tower may run out of memory.
                message = f"The model cannot encode {image} ({summary(error)}). Resize it, or leave it out."
                job.mailbox.put(UnusableImage(message))
                return
        job.sequence = self._sequence(job.request, self._best_replica(job.request.ids))
        self._jobs[job.sequence] = job
        self.scheduler.waiting.append(job.sequence)

    def _best_replica(self, ids: list[int]) -> int:
        """Return the replica with a free slot that has cached the most of `ids`, or else the least busy."""
        scheduler = self.scheduler

        def merit(number: int) -> tuple[int, int]:
            replica = scheduler.replicas[number]
            load = len(replica.running) + sum(sequence.group == number for sequence in scheduler.waiting)
            cached = len(replica.cache.match(ids, number).shared) if load < scheduler.sizes.slots else -1
            return cached, -load

        return max(range(len(scheduler.replicas)), key=merit)

    def _sequence(self, request: Request, replica: int) -> Sequence:
        seed = secrets.randbits(32) if request.seed is None else request.seed % 2**32
        key = np.asarray(jax.random.key_data(jax.random.key(np.uint32(seed))))
        length = len(request.ids)
        budget = min(request.max_tokens or self.max_tokens, self.max_tokens - length)
        sequence = Sequence((next(self._numbers), 0), replica, key, list(request.ids), length, budget)
        if request.stop:
            sequence.find_stop = StopFinder(self.sampler.model.tokenizer, request.stop)
        return sequence

    def _decode(self, slots: Slots) -> tuple[Samples, np.ndarray]:
        """Decode one chunk, with the settings of each slot's own request."""
        defaults = self.sampler.sampling
        vocab = self.sampler.network.architecture.vocab
        shape = slots.budgets.shape  # [D, W]
        temperature = np.zeros(shape, np.float32)
        top_k = np.zeros(shape, np.int32)
        top_p = np.ones(shape, np.float32)
        for d, replica in enumerate(self.scheduler.replicas):
            for w, sequence in enumerate(replica.running):
                request = self._jobs[sequence].request if sequence in self._jobs else Request([])
                temperature[d, w] = defaults.temperature if request.temperature is None else request.temperature
                top_k[d, w] = min(request.top_k or defaults.top_k or 0, vocab)
                top_p[d, w] = request.top_p or defaults.top_p
        by_slot = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
        placed = hosts.place(by_slot, sharding(self.sampler.network.mesh))
        return self.engine.decode(slots, self._settings._replace(**placed), None)
