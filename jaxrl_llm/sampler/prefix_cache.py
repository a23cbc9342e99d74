"""Prefix caching: the host's record of which page of a replica's KV cache holds which tokens.

Pages form a tree, in which a page's parent holds the preceding tokens. A sequence reuses the longest path that matches
its tokens, so a group's prompt, a tree's trunk and an episode's earlier turns are all found in the same way. Full pages
are shared. A page that matches only in part is copied, because each page has only one writer.

A page that no sequence uses keeps its tokens until its space is needed. The least recently used page is evicted first.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np

from jaxrl_llm.sampler.paged.ragged_batch import SPARE_PAGE

READY = -1  # This is `Page.wave` once the page's keys and values are on the device.


@dataclasses.dataclass(eq=False)
class Page:
    """One page of the KV cache, as a node of the prefix tree."""

    number: int  # This is the page's index in the pool.
    parent: Page | None
    group: int  # This is the index of the prompt whose sequence wrote the page.
    tokens: list[int] = dataclasses.field(default_factory=list)
    routes: list[np.ndarray] = dataclasses.field(default_factory=list)  # Each token has [layers, active experts].
    children: list[Page] = dataclasses.field(default_factory=list)
    users: int = 0  # This is the reference count. Only a page with no users can be evicted.
    wave: int = READY  # Until the page is ready, this is the number of the `replica.Wave` that will fill it.


class Match(NamedTuple):
    """The longest prefix of a sequence that the cache holds."""

    shared: list[Page]  # These pages are full, and match entirely.
    partial: Page | None  # This page starts with some of the tokens that follow the shared pages.
    length: int  # This is the number of matching tokens, including those of the partial page.


class PrefixCache:
    """The allocator and prefix tree of one replica's pages."""

    def __init__(self, pages: int, page_size: int) -> None:
        self.page_size = page_size
        self._root = Page(SPARE_PAGE, None, -1)
        self._free = [number for number in reversed(range(pages)) if number != SPARE_PAGE]
        self._unused: dict[Page, None] = {}  # This ordered set is oldest first. A page precedes its parent.

    @property
    def available(self) -> int:
        """The number of pages that are free or can be evicted."""
        return len(self._free) + len(self._unused)

    def pages_for(self, tokens: int) -> int:
        """Return the number of pages that are needed to hold `tokens` tokens."""
        return -(-tokens // self.page_size)

    def match(self, tokens: Sequence[int], group: int) -> Match:
        """Return the longest cached prefix of `tokens`. Another group's pages count only if full and ready."""
        size = self.page_size
        ends = [self._root]  # Several paths may match, because concurrent sequences can write equal pages.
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
            count = common_prefix_length(page.tokens, wanted)
            if count > common or (count == common > 0 and not page.users):
                partial = page
                common = count
        return Match(_path_to(partial.parent if partial else ends[0]), partial, depth * size + common)

    def acquire(self, pages: Sequence[Page]) -> None:
        """Protect `pages` from eviction until they are released."""
        for page in pages:
            page.users += 1
            self._unused.pop(page, None)

    def release(self, pages: Sequence[Page]) -> None:
        """Release a sequence's pages, given in order. A page that holds tokens can still be matched."""
        for page in reversed(pages):
            page.users -= 1
            if not page.users and page.tokens:
                self._unused[page] = None
            elif not page.users:
                self._forget(page)

    def allocate(self, pages: list[Page], tokens: int, group: int) -> None:
        """Append empty pages to a sequence's `pages` until they can hold `tokens`, evicting if needed."""
        while len(pages) < self.pages_for(tokens):
            if not self._free:
                oldest = next(iter(self._unused))
                del self._unused[oldest]
                self._forget(oldest)
            parent = pages[-1] if pages else self._root
            pages.append(Page(self._free.pop(), parent, group, users=1))
            parent.children.append(pages[-1])

    def forget_all_but(self, groups: Container[int]) -> None:
        """Free the unused pages of other groups than these, except for those that a remaining page continues."""
        for page in list(self._unused):
            if page.group not in groups and not page.children:
                del self._unused[page]
                self._forget(page)

    def _forget(self, page: Page) -> None:
        """Remove a page from the tree, and mark its number as free."""
        if page.parent:
            page.parent.children.remove(page)
        self._free.append(page.number)


def common_prefix_length(first: Sequence[int], second: Sequence[int]) -> int:
    """Return the number of tokens with which both sequences start."""
    pairs = zip(first, second, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


def _path_to(page: Page | None) -> list[Page]:
    """Return the pages from the root to `page`, without the root."""
    path = []
    while page and page.parent:
        path.append(page)
        page = page.parent
    return path[::-1]
