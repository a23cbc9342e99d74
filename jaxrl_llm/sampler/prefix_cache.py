"""Which page of a replica's pool holds which tokens: the host's side of the KV cache.

Pages form a tree, in which a page's parent holds the tokens before its own. A sequence takes the longest path that
matches its tokens, so a group's prompt, a tree's trunk and an episode's earlier turns are all found in the same way.
Full pages are shared. A partial match is copied, since each page has only one writer.
A page that no sequence uses keeps its tokens until its room is needed, and the least recently used goes first.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxrl_llm.sampler.paged.ragged_batch import SPARE_PAGE

READY = -1  # The wave of a page whose keys and values are on the device.


@dataclasses.dataclass(eq=False)
class Page:
    """One page of the pool."""

    number: int
    parent: Page | None
    group: int  # Of the sequence that wrote it.
    tokens: list[int] = dataclasses.field(default_factory=list)
    routes: list[np.ndarray] = dataclasses.field(default_factory=list)  # The experts that each token chose.
    children: list[Page] = dataclasses.field(default_factory=list)
    users: int = 0
    wave: int = READY  # Otherwise the wave of copies and feeds that will fill it.


class Match(NamedTuple):
    """The longest start of a sequence that the cache holds."""

    shared: list[Page]  # Full pages.
    partial: Page | None  # A page that starts with some of the tokens after those.
    length: int  # In tokens, with those of the partial page.


class PrefixCache:
    """The pages of one replica."""

    def __init__(self, pages: int, page_size: int) -> None:
        self.page_size = page_size
        self._root = Page(SPARE_PAGE, None, -1)
        self._free = [number for number in reversed(range(pages)) if number != SPARE_PAGE]
        self._unused: dict[Page, None] = {}  # Oldest first. A page always comes before its parent.

    @property
    def available(self) -> int:
        """The number of pages that `allocate` can still give."""
        return len(self._free) + len(self._unused)

    def pages_for(self, tokens: int) -> int:
        """Return the number of pages that hold so many tokens."""
        return -(-tokens // self.page_size)

    def match(self, tokens: Sequence[int], group: int) -> Match:
        """Find the longest cached start of `tokens`. Another group's pages count only when they are full and ready."""
        size = self.page_size
        ends = [self._root]  # There may be several, since sequences that run side by side can write equal pages.
        depth = 0
        while len(wanted := tokens[depth * size : (depth + 1) * size]) == size:
            children = (child for end in ends for child in end.children)
            equal = [page for page in children if page.tokens == wanted and (page.wave == READY or page.group == group)]
            if not equal:
                break
            ends = equal
            depth += 1
        partial = None
        common = 0
        for page in (child for end in ends for child in end.children if child.group == group):
            count = _common_length(page.tokens, wanted)
            if count > common or (count == common > 0 and not page.users):
                partial = page
                common = count
        return Match(_path_to(partial.parent if partial else ends[0]), partial, depth * size + common)

    def acquire(self, pages: Sequence[Page]) -> None:
        """Keep these pages from being evicted, until they are released."""
        for page in pages:
            page.users += 1
            self._unused.pop(page, None)

    def release(self, pages: Sequence[Page]) -> None:
        """Give back the pages of a sequence, which are in order. Those that hold tokens can still be matched."""
        for page in reversed(pages):
            page.users -= 1
            if not page.users and page.tokens:
                self._unused[page] = None
            elif not page.users:
                self._forget(page)

    def allocate(self, pages: list[Page], tokens: int, group: int) -> None:
        """Add empty pages to a sequence's until they have room for so many tokens."""
        while len(pages) < self.pages_for(tokens):
            if not self._free:
                oldest = next(iter(self._unused))
                del self._unused[oldest]
                self._forget(oldest)
            parent = pages[-1] if pages else self._root
            pages.append(Page(self._free.pop(), parent, group, users=1))
            parent.children.append(pages[-1])

    def _forget(self, page: Page) -> None:
        if page.parent:
            page.parent.children.remove(page)
        self._free.append(page.number)


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = zip(first, second, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


def _path_to(page: Page | None) -> list[Page]:
    path = []
    while page and page.parent:
        path.append(page)
        page = page.parent
    return path[::-1]
