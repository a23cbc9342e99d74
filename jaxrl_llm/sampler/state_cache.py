"""Prefix caching for states: the host's record of which sequence or prefix each state of a replica stands for.

A state is what a recurrent layer, or a sliding layer with a ring of pages, keeps of a sequence. Unlike shared pages, it
cannot be cut back to an earlier token. So a sequence can reuse a prefix only where a snapshot of the state was kept.
Snapshots are taken at the end of each prompt, wherever a call's sequences fork, and wherever a sequence stops.
"""

import collections
import dataclasses
from collections.abc import Iterator, Sequence

from jaxrl_llm.sampler.prefix_cache import READY

SPARE_STATE = 0  # No sequence owns this state, so padding may write anything finite to it.


@dataclasses.dataclass(eq=False)
class Snapshot:
    """A state that no running sequence owns, with the tokens that led to it."""

    number: int  # This is the state's index in the pool.
    group: int  # This is the index of the prompt.
    tokens: list[int]
    wave: int = READY  # Until the state is ready, this is the number of the `replica.Wave` that will write it.


class StateCache:
    """The allocator and the snapshots of one replica's states."""

    def __init__(self, states: int) -> None:
        self._free = [number for number in reversed(range(states)) if number != SPARE_STATE]
        self._snapshots = collections.OrderedDict[Snapshot, None]()  # The first is the next to be evicted.
        self._pending: set[Snapshot] = set()  # A wave that has not run yet reads or writes these.

    def matches(self, tokens: Sequence[int], group: int) -> list[Snapshot]:
        """Return the group's snapshots of prefixes of `tokens`, with the longest first."""
        own = (snapshot for snapshot in self._snapshots if snapshot.group == group)
        found = [snapshot for snapshot in own if snapshot.tokens == tokens[: len(snapshot.tokens)]]
        return sorted(found, key=lambda snapshot: -len(snapshot.tokens))

    def available(self, kept: Snapshot | None = None) -> int:
        """Return the number of states that are free or can be evicted, without evicting `kept`."""
        return len(self._free) + sum(snapshot is not kept for snapshot in self._evictable())

    def can_take_over(self, snapshot: Snapshot) -> bool:
        """Return whether a sequence may continue in a snapshot's own state, which then is no snapshot any more."""
        return snapshot not in self._pending

    def start(self, source: Snapshot | None, others_need_it: bool) -> int:
        """Return the number of a state for a sequence that continues from `source`, or from nothing.

        If that is not the source's own number, the caller must copy the source's state. A source that no other
        sequence of this call needs is kept only while there is room, in case a later call forks there.
        """
        if source is None:
            return self._allocate()
        if not others_need_it and not self._free and self.can_take_over(source):
            del self._snapshots[source]
            return source.number
        self._snapshots.move_to_end(source, last=others_need_it)
        self._pending.add(source)
        return self._allocate()

    def plan_snapshot(self, tokens: list[int], group: int, wave: int) -> Snapshot:
        """Return a new snapshot, into which the caller must copy a state in the given wave."""
        snapshot = Snapshot(self._allocate(), group, tokens, wave)
        self._snapshots[snapshot] = None
        self._pending.add(snapshot)
        return snapshot

    def release(self, number: int, tokens: list[int], group: int) -> None:
        """Keep the state of a sequence that has stopped running as a snapshot."""
        self._snapshots[Snapshot(number, group, tokens)] = None

    def discard(self, number: int) -> None:
        """Free the state of a sequence that has stopped running."""
        self._free.append(number)

    def loaded(self) -> None:
        """Record that all waves have run."""
        for snapshot in self._pending:
            snapshot.wave = READY
        self._pending.clear()

    def _evictable(self) -> Iterator[Snapshot]:
        return (snapshot for snapshot in self._snapshots if snapshot not in self._pending)

    def _allocate(self) -> int:
        if self._free:
            return self._free.pop()
        oldest = next(self._evictable())
        del self._snapshots[oldest]
        return oldest.number
