"""Responses that grow a chunk at a time and can be forked at any token, for tree rollouts and tree search.

Forks share a KV cache, so prefix caching saves computing their common tokens again.

Axes: P prompts, W paths of a prompt, T tokens of a response, S tokens of a prompt.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jax import Array

from jaxrl_llm.models.experts import UNROUTED
from jaxrl_llm.sampler.stop_strings import STOPPED

if TYPE_CHECKING:
    from jaxrl_llm.sampler.generate import KVCache, Sampler


class Trail(NamedTuple):
    """What the host records about each token of each path.

    A field is an array [P, W, T], or a scalar that stands for every token. The defaults lie past a path's end.
    """

    tokens: Any = 0
    logp: Any = 0.0
    entropy: Any = 0.0
    drawn: Any = False  # This is true for a sampled token, and false for an inserted token.
    nodes: Any = 0  # This is the number of the chunk that added the token. Forks share the numbers of their prefix.
    states: Any = 0  # This is the stop automaton's state after the token.
    routes: Any = UNROUTED  # [P, W, T, layers, active experts], or None if routes are not recorded.


@dataclasses.dataclass
class Paths:
    """W partial responses to each of P prompts. Each path has room for T tokens."""

    sampler: Sampler
    cache: KVCache  # All forks share this cache.
    trail: Trail
    lengths: np.ndarray  # [P, W]
    next_node: int = 0  # This is the first unused number for `trail.nodes`.

    @classmethod
    def start(cls, sampler: Sampler, cache: KVCache) -> Paths:
        """Return one empty path for each of the cache's prompts."""
        shape = (len(cache.prompts), 1, cache.room)
        dtypes = np.int32, np.float32, np.float32, bool, np.int32, np.int32
        blank = sampler.blank_route()
        routes = None if blank is None else np.tile(blank, (*shape, 1, 1))
        trail = Trail._make([*(np.zeros(shape, dtype) for dtype in dtypes), routes])
        return cls(sampler, cache, trail, np.zeros(shape[:2], np.int32))

    @property
    def prompt_routes(self) -> np.ndarray | None:
        """The prompts' routes [P, S, layers, active experts], if they are recorded and a path has grown."""
        return None if self.cache.scheduler is None else self.cache.scheduler.prompt_routes

    @property
    def room(self) -> int:
        """The most tokens that a path can hold, T."""
        return self.trail.tokens.shape[-1]

    @property
    def stopped(self) -> np.ndarray:
        """Whether each path [P, W] ends with a stop token or a stop string."""
        return _last_values(self.trail.states, self.lengths) == STOPPED

    @property
    def ended(self) -> np.ndarray:
        """Whether each path [P, W] has stopped or is full."""
        return self.stopped | (self.lengths == self.room)

    def fork(self, parents: np.ndarray, lengths: np.ndarray | None = None) -> Paths:
        """Return new paths that start as prefixes of these paths, which are left unchanged.

        `parents` [P, W'] names a path of the same prompt for each new path. `lengths` [P, W'] says how many of the
        parent's tokens to keep, by default all.
        """
        index = np.arange(len(parents))[:, None], parents
        lengths = np.minimum(self.lengths[index], self.room if lengths is None else lengths).astype(np.int32)
        past_end = np.arange(self.room) >= lengths[..., None]
        trail = Trail._make(None if field is None else field[index] for field in self.trail)
        for array, blank in zip(trail, Trail(), strict=True):
            if array is not None:
                array[past_end] = blank
        return dataclasses.replace(self, trail=trail, lengths=lengths)

    def branch(self, plans: Sequence[Sequence[tuple[int, int]]], width: int) -> tuple[Paths, np.ndarray]:
        """Fork by one list of (parent, length) pairs per prompt, with each list padded to `width`.

        Return the new paths, and a mask [P, width] that is false for the padding.
        """
        pairs = np.zeros((len(plans), width, 2), np.int32)
        for row, plan in zip(pairs, plans, strict=True):
            row[: len(plan)] = np.reshape(plan, (-1, 2))
        requested = np.arange(width) < np.array([[len(plan)] for plan in plans])
        return self.fork(pairs[..., 0], pairs[..., 1]), requested

    def grow(self, keys: Array, budgets: np.ndarray | int | None = None, pause: str | None = None) -> None:
        """Continue each unfinished path until it stops, spends its budget or writes the string `pause`.

        `keys` is [P, W], and `budgets` is [P, W] or one number of tokens for all paths.
        """
        budgets = np.where(self.ended, 0, self.room if budgets is None else budgets)
        sampler = self.sampler.pausing(pause) if pause else self.sampler
        new = sampler.extend(self.cache, self.trail.tokens, self.lengths, keys, budgets)
        if self.trail.routes is not None:
            np.copyto(self.trail.routes, new.given_routes, where=self.trail.routes == UNROUTED)  # Inserted tokens.
        self._append(Trail(new.tokens, new.logp, new.entropy, True, routes=new.routes), new.lengths)

    def insert(self, tokens: np.ndarray, counts: np.ndarray) -> None:
        """Append the first `counts` [P, W] of `tokens` [P, W, N]. A stop among inserted tokens ends no path."""
        self._append(Trail(tokens), counts)

    def _append(self, new: Trail, counts: np.ndarray) -> None:
        """Append the first `counts` [P, W] tokens of `new`, cutting sampled tokens at the first stop.

        Each call of `Sampler.extend` restarts the stop automaton, so a stop string that spans two calls is found here.
        """
        state = _last_values(self.trail.states, self.lengths)
        states = np.zeros(new.tokens.shape, np.int32)
        for step in range(counts.max()):
            state = self.sampler.stops[np.maximum(state, 0), new.tokens[..., step]]
            states[..., step] = state
            if new.drawn:
                counts = np.where(state == STOPPED, np.minimum(counts, step + 1), counts)
        p, w, t = np.nonzero(np.arange(states.shape[-1]) < counts[..., None])
        nodes = np.broadcast_to(self.next_node + np.arange(counts.shape[1])[:, None], states.shape)
        new = new._replace(nodes=nodes, states=states if new.drawn else np.maximum(states, 0))
        for array, values in zip(self.trail, new, strict=True):
            if array is not None:
                array[p, w, self.lengths[p, w] + t] = values[p, w, t] if np.ndim(values) else values
        self.lengths = (self.lengths + counts).astype(np.int32)
        self.next_node += counts.shape[1]


def _last_values(values: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the entry of `values` [P, W, T] at each path's last token, or 0 for an empty path."""
    return np.where(lengths > 0, np.take_along_axis(values, lengths[..., None] - 1, -1)[..., 0], 0)
