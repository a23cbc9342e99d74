"""Responses that grow a stretch at a time, and can be forked at any of their tokens without computing it again."""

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
    """What the host knows of each token, [P, W, T]. The defaults are what lies past a path's end."""

    tokens: Any = 0
    logp: Any = 0.0
    entropy: Any = 0.0
    drawn: Any = False  # and not inserted
    nodes: Any = 0  # a number for each stretch, which forks share
    states: Any = 0  # of the automaton of stops, after the token
    routes: Any = UNROUTED  # [P, W, T, layers, active experts], or None


@dataclasses.dataclass
class Paths:
    """W paths for each of P prompts, each with room for T tokens."""

    sampler: Sampler
    cache: KVCache  # Which forks share.
    trail: Trail
    lengths: np.ndarray  # [P, W]
    stretches: int = 0

    @classmethod
    def start(cls, sampler: Sampler, cache: KVCache) -> Paths:
        shape = (len(cache.prompts), 1, cache.room)
        kinds = np.int32, np.float32, np.float32, bool, np.int32, np.int32
        blank = sampler.blank_route()
        routes = None if blank is None else np.tile(blank, (*shape, 1, 1))
        trail = Trail._make([*(np.zeros(shape, kind) for kind in kinds), routes])
        return cls(sampler, cache, trail, np.zeros(shape[:2], np.int32))

    @property
    def prompt_routes(self) -> np.ndarray | None:
        """[P, S, layers, active experts] once paths have grown, if the sampler records routes."""
        return self.cache.scheduler.prompt_routes if self.cache.scheduler else None

    @property
    def room(self) -> int:
        return self.trail.tokens.shape[-1]

    @property
    def stopped(self) -> np.ndarray:
        return _newest(self.trail.states, self.lengths) == STOPPED

    @property
    def ended(self) -> np.ndarray:
        return self.stopped | (self.lengths == self.room)

    def fork(self, parents: np.ndarray, lengths: np.ndarray | None = None) -> Paths:
        """New paths [P, W'], each the first `lengths` tokens, by default all, of a path of its group. These stay."""
        at = np.arange(len(parents))[:, None], parents
        lengths = np.minimum(self.lengths[at], self.room if lengths is None else lengths).astype(np.int32)
        past = np.arange(self.room) >= lengths[..., None]
        trail = Trail._make(None if x is None else x[at] for x in self.trail)
        for array, blank in zip(trail, Trail(), strict=True):
            if array is not None:
                array[past] = blank
        return dataclasses.replace(self, trail=trail, lengths=lengths)

    def branch(self, plans: Sequence[Sequence[tuple[int, int]]], width: int) -> tuple[Paths, np.ndarray]:
        """`fork` by each group's list of (parent, length), padded to `width`; and which of the paths were asked for."""
        pairs = np.zeros((len(plans), width, 2), np.int32)
        for own, plan in zip(pairs, plans, strict=True):
            own[: len(plan)] = np.reshape(plan, (-1, 2))
        return self.fork(pairs[..., 0], pairs[..., 1]), np.arange(width) < np.array([[len(plan)] for plan in plans])

    def grow(self, keys: Array, budgets: np.ndarray | int | None = None, pause: str | None = None) -> None:
        """Sample each path that has not ended, for at most its budget, or until it has written `pause`."""
        budgets = np.where(self.ended, 0, self.room if budgets is None else budgets)
        sampler = self.sampler.pausing(pause) if pause else self.sampler
        new = sampler.extend(self.cache, self.trail.tokens, self.lengths, keys, budgets)
        self._append(Trail(new.tokens, new.logp, new.entropy, True, routes=new.routes), new.lengths)

    def insert(self, tokens: np.ndarray, counts: np.ndarray) -> None:
        """Append the first `counts` [P, W] of `tokens` [P, W, N]. They end no path."""
        self._append(Trail(tokens), counts)

    def _append(self, new: Trail, counts: np.ndarray) -> None:
        """Each `extend` looks for stops afresh, so a stop string that spans two stretches is found here."""
        state, states = _newest(self.trail.states, self.lengths), np.zeros(new.tokens.shape, np.int32)
        for turn in range(counts.max()):
            state = states[..., turn] = self.sampler.stops[np.maximum(state, 0), new.tokens[..., turn]]
            if new.drawn:
                counts = np.where(state == STOPPED, np.minimum(counts, turn + 1), counts)
        p, w, t = np.nonzero(np.arange(states.shape[-1]) < counts[..., None])
        nodes = np.broadcast_to(self.stretches + np.arange(counts.shape[1])[:, None], states.shape)
        new = new._replace(nodes=nodes, states=states if new.drawn else np.maximum(states, 0))
        for array, values in zip(self.trail, new, strict=True):
            if array is not None:
                array[p, w, self.lengths[p, w] + t] = values[p, w, t] if np.ndim(values) else values
        self.lengths, self.stretches = (self.lengths + counts).astype(np.int32), self.stretches + counts.shape[1]


def _newest(values: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    return np.where(lengths > 0, np.take_along_axis(values, lengths[..., None] - 1, -1)[..., 0], 0)
