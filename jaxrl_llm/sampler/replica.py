"""One replica's running sequences, and the decision of what each new sequence reuses, copies and prefills.

Axes: P prompts, G responses to a prompt, T tokens.
"""

import collections
import dataclasses
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxrl_llm.sampler.prefix_cache import READY, Page, PrefixCache, common_prefix_length
from jaxrl_llm.sampler.sizes import Sizes
from jaxrl_llm.sampler.state_cache import SPARE_STATE, Snapshot, StateCache
from jaxrl_llm.sampler.stop_strings import STOPPED


@dataclasses.dataclass(eq=False)
class Sequence:
    """A prompt with its response so far. The newest token is not cached yet, because decoding starts with it."""

    place: tuple[int, int]  # In a batch, this is the sequence's index in [P, G]. Earlier places have priority.
    group: int  # The sequences of a group are decoded on one replica, and share even pages that are not full.
    key: np.ndarray  # This is the data of the response's random key.
    ids: list[int]
    prompt_length: int
    budget: int  # This is the number of tokens that the sequence may still draw.
    drawn: int = 0
    state: int = 0  # This is the stop automaton's state.
    pages: list[Page] = dataclasses.field(default_factory=list)
    state_number: int = SPARE_STATE  # While the sequence runs in a pool that has states, this is its own.
    forks: frozenset[int] = frozenset()  # Other sequences need the state after each of these numbers of its tokens.
    rope_offset: int = 0  # Multimodal RoPE adds this to the position of each token after the last image.
    # Given a chunk's tokens, this returns how many of them complete a stop string that the device does not know of.
    find_stop: Callable[[list[int]], int | None] | None = None

    @property
    def is_over(self) -> bool:
        """Whether the sequence has reached a stop or spent its budget."""
        return self.state == STOPPED or not self.budget

    @property
    def cached(self) -> int:
        """The number of the sequence's tokens that the cache holds while the sequence runs."""
        return len(self.ids) - 1


class Span(NamedTuple):
    """The tokens of a sequence from `start` to `stop`, which must be prefilled."""

    sequence: Sequence
    start: int
    stop: int


class PageCopy(NamedTuple):
    """A pending copy of a page. The first `length` tokens of `source` are also the first tokens of `target`."""

    source: Page
    target: Page
    length: int


@dataclasses.dataclass
class Wave:
    """A round of copies followed by prefills, which reads only the pages and states that earlier rounds wrote.

    For example, one wave prefills a prompt, and the next copies its last page for the prompt's other responses.
    """

    copies: list[PageCopy] = dataclasses.field(default_factory=list)
    state_copies: list[tuple[int, int]] = dataclasses.field(default_factory=list)  # Each has a source and a target.
    spans: list[Span] = dataclasses.field(default_factory=list)


class Replica:
    """The running sequences and the prefix cache of one replica of the model.

    `waves` holds the work that must be done on the device before newly admitted sequences can decode.
    """

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self.cache = PrefixCache(sizes.pages, sizes.page_size)
        self.states = StateCache(sizes.states)
        self.running: list[Sequence] = []
        self.waves: dict[int, Wave] = collections.defaultdict(Wave)
        self._promised_pages = 0  # The running sequences are expected to need this many more pages.

    def reserve(self, growth: int) -> list[Sequence]:
        """Give each running sequence pages for its next chunk, and return the sequences preempted for that.

        Each remaining sequence is expected to draw `growth` more tokens, and `admit` leaves room for those tokens.
        """
        preempted = []
        waiting = collections.deque(sorted(self.running, key=lambda sequence: sequence.place))
        self.running = []
        while waiting:
            sequence = waiting[0]
            tokens = self._tokens_after(sequence, 0)
            if self.cache.pages_for(tokens) - len(sequence.pages) <= self.cache.available:
                self.cache.allocate(sequence.pages, tokens, sequence.group)
                self.running.append(waiting.popleft())
            else:
                preempted.append(waiting.pop())
                self.release(preempted[-1])
        self._promised_pages = sum(
            self._expected_pages(sequence, growth) - len(sequence.pages) for sequence in self.running
        )
        return preempted

    def admit(self, sequence: Sequence, growth: int) -> bool:
        """Start a sequence if a slot is free and there is room for `growth` more tokens. Return whether it started."""
        if len(self.running) == self.sizes.slots:
            return False
        group = sequence.group
        reusable = sequence.ids[:-1]
        snapshot = None
        if self.sizes.states:
            snapshot = self._best_snapshot(reusable, group)
            reusable = snapshot.tokens if snapshot else []
            if self.running and not self._has_states_for(sequence, snapshot):
                return False
        shared, partial, length = self.cache.match(reusable, group)
        common = length - len(shared) * self.sizes.page_size
        if partial and not partial.users and len(partial.tokens) == common:
            # The page is unused and all of it matches, so the sequence can continue in it without a copy.
            shared = [*shared, partial]
            partial = None
        read = [*shared, partial] if partial else shared
        needed = self._expected_pages(sequence, growth) - len(shared) + sum(not page.users for page in read)
        if self.running and needed + self._promised_pages > self.cache.available:
            return False

        self.cache.acquire(read)
        sequence.pages = list(shared)
        self.cache.allocate(sequence.pages, self._tokens_after(sequence, 0), group)
        self._promised_pages += self._expected_pages(sequence, growth) - len(sequence.pages)
        self.running.append(sequence)
        wave = max((page.wave for page in read), default=READY) + 1
        if partial:
            self.waves[wave].copies.append(PageCopy(partial, sequence.pages[len(shared)], common))
        if self.sizes.states:
            wave = self._plan_with_states(sequence, snapshot, wave)
        elif length < sequence.cached:
            self.waves[wave].spans.append(Span(sequence, length, sequence.cached))
        for page in self.record_tokens(sequence, length - common if partial else length):
            page.wave = wave
        return True

    def loaded(self) -> None:
        """Record that all waves have run, so their pages are ready."""
        for wave in self.waves.values():
            for copy in wave.copies:
                copy.target.wave = READY
                self.cache.release([copy.source])
            for span in wave.spans:
                for page in span.sequence.pages:
                    page.wave = READY
        self.states.loaded()
        self.waves.clear()

    def record_tokens(self, sequence: Sequence, start: int) -> list[Page]:
        """Record that a sequence's pages hold its tokens from `start` on. Return the changed pages."""
        size = self.sizes.page_size
        ranks = range(start // size, self.cache.pages_for(sequence.cached)) if start < sequence.cached else ()
        for rank in ranks:
            sequence.pages[rank].tokens = sequence.ids[rank * size : min((rank + 1) * size, sequence.cached)]
        return [sequence.pages[rank] for rank in ranks]

    def record_routes(self, sequence: Sequence, start: int, routes: np.ndarray) -> None:
        """Store `routes` [T, layers, active experts] in the pages from `start` on, for prefix reuse."""
        for position, chosen in enumerate(routes, start):
            sequence.pages[position // self.sizes.page_size].routes.append(chosen)

    def release(self, sequence: Sequence, overran: bool = False) -> None:
        """Release a sequence's pages and its state. The sequence keeps its tokens.

        If the device `overran` the sequence's last token, the state stands for other tokens and is of no further use.
        """
        if self.sizes.states and overran:
            self.states.discard(sequence.state_number)
        elif self.sizes.states:
            self.states.release(sequence.state_number, sequence.ids[:-1], sequence.group)
        self.cache.release(sequence.pages)
        sequence.pages = []

    def _best_snapshot(self, tokens: list[int], group: int) -> Snapshot | None:
        """Return the snapshot of the longest prefix of `tokens` whose pages are still cached too."""
        for snapshot in self.states.matches(tokens, group):
            if self.cache.match(snapshot.tokens, group).length == len(snapshot.tokens):
                return snapshot
        return None

    def _has_states_for(self, sequence: Sequence, snapshot: Snapshot | None) -> bool:
        """Return whether there is a state for the sequence, and one for a snapshot if others will need any of it."""
        start = len(snapshot.tokens) if snapshot else 0
        takes_over = snapshot is not None and start not in sequence.forks and self.states.can_take_over(snapshot)
        needed = (not takes_over) + any(fork > start for fork in sequence.forks)
        return self.states.available(snapshot) >= needed

    def _plan_with_states(self, sequence: Sequence, snapshot: Snapshot | None, wave: int) -> int:
        """Give a sequence a state, and plan its prefill from `wave` on. Return the last wave that writes its pages.

        The prefill pauses at each fork, so that the next wave can copy the state to a snapshot.
        """
        start = len(snapshot.tokens) if snapshot else 0
        sequence.state_number = self.states.start(snapshot, others_need_it=start in sequence.forks)
        if snapshot and snapshot.number != sequence.state_number:
            wave = max(wave, snapshot.wave + 1)
            self.waves[wave].state_copies.append((snapshot.number, sequence.state_number))
        forks = sorted(fork for fork in sequence.forks if fork > start)[: self.states.available()]
        last_wave = wave
        for first, stop in itertools.pairwise([start, *forks, sequence.cached]):
            if first < stop:
                self.waves[wave].spans.append(Span(sequence, first, stop))
                last_wave = wave
                wave += 1
            if first < stop and stop in forks:
                target = self.states.plan_snapshot(sequence.ids[:stop], sequence.group, wave)
                self.waves[wave].state_copies.append((sequence.state_number, target.number))
        return last_wave

    def _tokens_after(self, sequence: Sequence, growth: int) -> int:
        """Return a sequence's cached length after `growth` more tokens or one chunk, within its budget."""
        return sequence.cached + min(sequence.budget, max(growth, self.sizes.chunk))

    def _expected_pages(self, sequence: Sequence, growth: int) -> int:
        return self.cache.pages_for(self._tokens_after(sequence, growth))


def mark_forks(group: list[Sequence]) -> None:
    """Record in each of a prompt's sequences where it parts from the others, and where the prompt ends."""
    ordered = sorted(group, key=lambda sequence: sequence.ids[:-1])
    # In this order, what two sequences share is the least that any neighbours between them share.
    shared = [common_prefix_length(first.ids[:-1], second.ids[:-1]) for first, second in itertools.pairwise(ordered)]
    for rank, sequence in enumerate(ordered):
        with_earlier = itertools.accumulate(reversed(shared[:rank]), min)
        with_later = itertools.accumulate(shared[rank:], min)
        sequence.forks = frozenset([sequence.prompt_length - 1, *with_earlier, *with_later])
