"""The sequences that one replica of the model is decoding: admitting them, finding them pages, and evicting them.

Continuous batching: which sequences have the slots, chunk by chunk.

Sequences take the slots in their order, and one that ends gives up its slot. If the pages run out, the last in that
order waits. It keeps its tokens, and whatever the cache has lost of them is fed again, so no token is drawn twice.
All responses to one prompt are decoded on the same replica, so they share its KV cache.
Every choice follows from the tokens drawn, so all hosts make it alike.

Axes: P groups of G sequences, D replicas, W slots of each, T tokens of a feed.
"""

import collections
import dataclasses
import itertools
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from jaxrl_llm.sampler.paged.ragged_batch import SPARE_PAGE, PagedBatch
from jaxrl_llm.sampler.prefix_cache import READY, Page, PrefixCache
from jaxrl_llm.sampler.programs import Samples, Slots
from jaxrl_llm.sampler.sizes import Sizes
from jaxrl_llm.sampler.stop_strings import STOPPED


@dataclasses.dataclass(eq=False)
class Sequence:
    """A prompt with its response so far. The newest token is not in the cache: decoding starts with it."""

    place: tuple[int, int]  # Its group, and its place in the group. Earlier places have priority.
    ids: list[int]
    prompt_length: int
    budget: int  # The tokens that it may still draw.
    drawn: int = 0
    state: int = 0  # Of the automaton of stops.
    pages: list[Page] = dataclasses.field(default_factory=list)

    @property
    def cached(self) -> int:
        """The number of its tokens that the cache holds while it runs."""
        return len(self.ids) - 1


class Span(NamedTuple):
    """The tokens of a sequence from `start` to `stop`, which must go through the model."""

    sequence: Sequence
    start: int
    stop: int


class Copy(NamedTuple):
    """The first `length` tokens of `source` are also those of `target`."""

    source: Page
    target: Page
    length: int


@dataclasses.dataclass
class Wave:
    """Copies, and then feeds, that read only what earlier waves wrote."""

    copies: list[Copy] = dataclasses.field(default_factory=list)
    spans: list[Span] = dataclasses.field(default_factory=list)


class Replica:
    """`waves` holds the work that must be done on the device before the admitted sequences can decode."""

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self.cache = PrefixCache(sizes.pages, sizes.page_size)
        self.running: list[Sequence] = []
        self.waves: dict[int, Wave] = collections.defaultdict(Wave)
        self._promised = 0  # Pages that the running sequences are expected to take, beyond those that they have.

    def reserve(self, growth: int) -> list[Sequence]:
        """Give each running sequence pages for its next chunk, and return those that had to be evicted for that.

        Each that stays is expected to draw `growth` more tokens, and `admit` leaves room for them.
        """
        evicted = []
        waiting = collections.deque(sorted(self.running, key=lambda sequence: sequence.place))
        self.running = []
        while waiting:
            sequence = waiting[0]
            tokens = self._reach(sequence, 0)
            if self.cache.pages_for(tokens) - len(sequence.pages) <= self.cache.available:
                self.cache.allocate(sequence.pages, tokens, sequence.place[0])
                self.running.append(waiting.popleft())
            else:
                evicted.append(waiting.pop())
                self.release(evicted[-1])
        self._promised = sum(self._expected_pages(each, growth) - len(each.pages) for each in self.running)
        return evicted

    def admit(self, sequence: Sequence, growth: int) -> bool:
        """Start a sequence if there is a slot, and room for it to draw `growth` more tokens. Return whether it did."""
        if len(self.running) == self.sizes.slots:
            return False
        group = sequence.place[0]
        shared, partial, length = self.cache.match(sequence.ids[:-1], group)
        common = length - len(shared) * self.sizes.page_size
        if partial and not partial.users and len(partial.tokens) == common:  # It can go on in that very page.
            shared, partial = [*shared, partial], None
        read = [*shared, partial] if partial else shared
        needed = self._expected_pages(sequence, growth) - len(shared) + sum(not page.users for page in read)
        if self.running and needed + self._promised > self.cache.available:
            return False

        self.cache.acquire(read)
        sequence.pages = list(shared)
        self.cache.allocate(sequence.pages, self._reach(sequence, 0), group)
        self._promised += self._expected_pages(sequence, growth) - len(sequence.pages)
        self.running.append(sequence)
        wave = max((page.wave for page in read), default=READY) + 1
        if partial:
            self.waves[wave].copies.append(Copy(partial, sequence.pages[len(shared)], common))
        if length < sequence.cached:
            self.waves[wave].spans.append(Span(sequence, length, sequence.cached))
        for page in self.record_tokens(sequence, length - common if partial else length):
            page.wave = wave
        return True

    def loaded(self) -> None:
        """Note that all the waves have been done."""
        for wave in self.waves.values():
            for copy in wave.copies:
                copy.target.wave = READY
                self.cache.release([copy.source])
            for span in wave.spans:
                for page in span.sequence.pages:
                    page.wave = READY
        self.waves.clear()

    def record_tokens(self, sequence: Sequence, start: int) -> list[Page]:
        """Note that a sequence's pages hold its tokens from `start` on, and return the pages that changed."""
        size = self.sizes.page_size
        ranks = range(start // size, self.cache.pages_for(sequence.cached)) if start < sequence.cached else ()
        for rank in ranks:
            sequence.pages[rank].tokens = sequence.ids[rank * size : min((rank + 1) * size, sequence.cached)]
        return [sequence.pages[rank] for rank in ranks]

    def record_routes(self, sequence: Sequence, start: int, routes: np.ndarray) -> None:
        """Keep the experts that a sequence's tokens chose from `start` on, for whichever sequence shares them."""
        for position, chosen in enumerate(routes, start):
            sequence.pages[position // self.sizes.page_size].routes.append(chosen)

    def release(self, sequence: Sequence) -> None:
        """Take a sequence's pages from it. It keeps its tokens."""
        self.cache.release(sequence.pages)
        sequence.pages = []

    def _reach(self, sequence: Sequence, growth: int) -> int:
        """Return the tokens that the cache will hold of a sequence after `growth` more, or at least a chunk."""
        return sequence.cached + min(sequence.budget, max(growth, self.sizes.chunk))

    def _expected_pages(self, sequence: Sequence, growth: int) -> int:
        return self.cache.pages_for(self._reach(sequence, growth))


Decode = Callable[[Slots], tuple[Samples, np.ndarray]]  # One chunk's draws [D, W, ...], and the new states of stops.


class Loader(Protocol):
    """What puts given tokens into the pool."""

    def copy(self, sources: np.ndarray, targets: np.ndarray) -> None:
        """Copy pages, both [D, W]."""

    def feed(self, tokens: np.ndarray, batch: PagedBatch) -> np.ndarray | None:
        """Run tokens [D, T] through the model, and return their choices of experts if those are wanted."""


class Scheduler:
    """Continues responses to a fixed list of prompts. What one call leaves in the cache serves the next.

    With `blank_route` [layers, active experts], it records the experts that tokens choose.
    """

    def __init__(
        self, prompts: list[list[int]], sizes: Sizes, loader: Loader, blank_route: np.ndarray | None = None
    ) -> None:
        self.prompts = prompts
        self.sizes = sizes
        self.loader = loader
        self.blank_route = blank_route
        self.prompt_routes = self._blank_routes(len(prompts), max(map(len, prompts)))
        self.replicas = [Replica(sizes) for _ in range(sizes.replicas)]
        self._homes: dict[int, Replica] = {}

    def sample(
        self, tokens: np.ndarray, lengths: np.ndarray, keys: np.ndarray, budgets: np.ndarray, limit: int, decode: Decode
    ) -> Samples:
        """Continue the first `lengths` [P, G] of `tokens` for at most `budgets` more, into arrays [P, G, limit]."""
        shape = (*budgets.shape, limit)
        result = Samples(
            tokens=np.zeros(shape, np.int32),
            logp=np.zeros(shape, np.float32),
            entropy=np.zeros(shape, np.float32),
            lengths=np.zeros(budgets.shape, np.int32),
            stopped=np.zeros(budgets.shape, bool),
            routes=self._blank_routes(*shape),
        )
        waiting = [
            Sequence((p, g), self.prompts[p] + tokens[p, g, : lengths[p, g]].tolist(), len(self.prompts[p]), budget)
            for (p, g), budget in zip(np.argwhere(budgets).tolist(), budgets[budgets != 0].tolist(), strict=True)
        ]
        count = len(waiting)
        while waiting or any(replica.running for replica in self.replicas):
            ended = count - len(waiting) - sum(len(replica.running) for replica in self.replicas)
            growth = _expected_growth(int(result.lengths.sum()), ended, limit)
            waiting += [sequence for replica in self.replicas for sequence in replica.reserve(growth)]
            waiting = self._admit(sorted(waiting, key=lambda sequence: sequence.place), growth)
            self._load()
            self._record(result, *decode(self._slots(keys)))
        return result.replace(prompt_routes=self.prompt_routes)

    def _admit(self, waiting: list[Sequence], growth: int) -> list[Sequence]:
        """Start sequences in order until each replica has refused one, and return those that still wait."""
        willing = list(self.replicas)
        left = []
        for sequence in waiting:
            home = self._homes.get(sequence.place[0])
            while willing and (home is None or home in willing):
                replica = home or min(willing, key=lambda each: len(each.running))
                if replica.admit(sequence, growth):
                    self._homes[sequence.place[0]] = replica
                    break
                willing.remove(replica)
            if not sequence.pages:
                left.append(sequence)
        return left

    def _load(self) -> None:
        """Bring the cache up to date for the sequences that were just admitted."""
        for number in sorted({number for replica in self.replicas for number in replica.waves}):
            waves = [replica.waves[number] for replica in self.replicas]
            if any(wave.copies for wave in waves):
                self._copy([wave.copies for wave in waves])
            for spans in itertools.zip_longest(*(self._in_feeds(wave.spans) for wave in waves), fillvalue=[]):
                self._feed(spans)
        for replica in self.replicas:
            replica.loaded()

    def _copy(self, copies: list[list[Copy]]) -> None:
        sources, targets = np.full((2, len(copies), self.sizes.slots), SPARE_PAGE, np.int32)
        for d, own in enumerate(copies):
            for w, (source, target, length) in enumerate(own):
                sources[d, w] = source.number
                targets[d, w] = target.number
                target.routes = source.routes[:length]
        self.loader.copy(sources, targets)

    def _in_feeds(self, spans: list[Span]) -> list[list[Span]]:
        """Lay spans end to end, and cut them into what one feed takes."""
        feeds: list[list[Span]] = []
        room = 0
        queue = collections.deque(spans)
        while queue:
            if not room or len(feeds[-1]) == self.sizes.feed_sequences:
                feeds.append([])
                room = self.sizes.feed_tokens
            span = queue.popleft()
            stop = min(span.stop, span.start + room)
            feeds[-1].append(span._replace(stop=stop))
            room -= stop - span.start
            if stop < span.stop:
                queue.appendleft(span._replace(start=stop))
        return feeds

    def _feed(self, spans: tuple[list[Span], ...]) -> None:
        sizes = self.sizes
        tokens = np.zeros((sizes.replicas, sizes.feed_tokens), np.int32)
        lengths = np.zeros((sizes.replicas, sizes.feed_sequences), np.int32)
        starts = np.zeros((sizes.replicas, sizes.feed_sequences + 1), np.int32)
        for d, own in enumerate(spans):
            for s, (sequence, start, stop) in enumerate(own):
                starts[d, s + 1 :] += stop - start
                tokens[d, starts[d, s] : starts[d, s + 1]] = sequence.ids[start:stop]
                lengths[d, s] = stop
        table = self._table([[span.sequence for span in own] for own in spans], sizes.feed_sequences)
        routes = self.loader.feed(tokens, PagedBatch(table, lengths, starts))
        if routes is None:
            return
        for d, own in enumerate(spans):
            for s, span in enumerate(own):
                self.replicas[d].record_routes(span.sequence, span.start, routes[d, starts[d, s] : starts[d, s + 1]])

    def _slots(self, keys: np.ndarray) -> Slots:
        """Lay the running sequences out for the narrowest program that holds them."""
        running = [replica.running for replica in self.replicas]
        width = min(width for width in self.sizes.widths if width >= max(map(len, running)))
        slots = Slots.idle(self._table(running, width), keys)
        for d, own in enumerate(running):
            for w, sequence in enumerate(own):
                slots.tokens[d, w] = sequence.ids[-1]
                slots.cached[d, w] = sequence.cached
                slots.keys[d, w] = keys[sequence.place]
                slots.numbers[d, w] = len(sequence.ids) - sequence.prompt_length + 1
                slots.budgets[d, w] = min(sequence.budget, self.sizes.chunk)
                slots.states[d, w] = sequence.state
        return slots

    def _table(self, sequences: list[list[Sequence]], width: int) -> np.ndarray:
        table = np.full((len(sequences), width, self.sizes.sequence_pages), SPARE_PAGE, np.int32)
        for d, own in enumerate(sequences):
            for w, sequence in enumerate(own):
                table[d, w, : len(sequence.pages)] = [page.number for page in sequence.pages]
        return table

    def _record(self, result: Samples, new: Samples, states: np.ndarray) -> None:
        """Add a chunk's draws to the sequences and to `result`, and release the sequences that have ended."""
        for d, replica in enumerate(self.replicas):
            for w, sequence in enumerate(replica.running):
                count = int(new.lengths[d, w])
                start = sequence.cached
                span = (*sequence.place, slice(sequence.drawn, sequence.drawn + count))
                for name in ("tokens", "logp", "entropy"):
                    getattr(result, name)[span] = getattr(new, name)[d, w, :count]
                if result.routes is not None:
                    result.routes[span] = new.routes[d, w, :count]
                    replica.record_routes(sequence, start, result.routes[span])
                    if not sequence.drawn:
                        self._keep_prompt_routes(sequence)
                sequence.ids += new.tokens[d, w, :count].tolist()
                sequence.drawn += count
                sequence.budget -= count
                sequence.state = int(states[d, w])
                replica.record_tokens(sequence, start)
                result.lengths[sequence.place] = sequence.drawn
                result.stopped[sequence.place] = sequence.state == STOPPED
                if sequence.state == STOPPED or not sequence.budget:
                    replica.release(sequence)
            replica.running = [sequence for sequence in replica.running if sequence.pages]

    def _keep_prompt_routes(self, sequence: Sequence) -> None:
        count = sequence.prompt_length - 1
        if count and self.prompt_routes is not None:
            routes = itertools.chain.from_iterable(page.routes for page in sequence.pages)
            self.prompt_routes[sequence.place[0], :count] = list(itertools.islice(routes, count))

    def _blank_routes(self, *shape: int) -> np.ndarray | None:
        return None if self.blank_route is None else np.tile(self.blank_route, (*shape, 1, 1))


def _expected_growth(drawn: int, ended: int, limit: int) -> int:
    """Return the tokens for which a running sequence should have room, given the tokens drawn and sequences ended.

    The mean length is estimated as if a sequence were as likely to end at any token, and starts at half the limit.
    Sequences end at different times and free their pages, so half of that mean is enough.
    """
    return (drawn + limit // 2) // (ended + 1) // 2
