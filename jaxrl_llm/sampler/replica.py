"""The sequences that one replica of the model is decoding: admitting them, finding them pages, and evicting them."""

import collections
import dataclasses
from typing import NamedTuple

import numpy as np

from jaxrl_llm.sampler.prefixes import READY, Page, PrefixCache
from jaxrl_llm.sampler.sizes import Sizes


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
