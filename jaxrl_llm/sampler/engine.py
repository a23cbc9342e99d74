"""The sampler's programs at work on one pool: arrays from the host go in, and arrays for the host come out."""

import dataclasses
import time
from typing import Any

import jax
import numpy as np

from jaxrl_llm.models.network import Network, Params
from jaxrl_llm.models.sharding import sharding
from jaxrl_llm.runtime import hosts
from jaxrl_llm.runtime.compilation import Program, abstract
from jaxrl_llm.sampler import programs
from jaxrl_llm.sampler.kv_cache import PoolLayout, blank_layer, copy_pages
from jaxrl_llm.sampler.paged.ragged_batch import PagedBatch
from jaxrl_llm.sampler.programs import Hook, Samples, Settings, Slots
from jaxrl_llm.sampler.sizes import Sizes


@dataclasses.dataclass
class Usage:
    """What decoding has taken so far. The bytes are the least that one device must read, on average."""

    seconds: float = 0.0
    bytes: float = 0.0


class Engine:
    """It owns the pool, whose memory is free again when the engine is dropped.

    `weights` are the decoder's `decoding_weights`. With `routes`, it returns the experts that tokens chose.
    """

    def __init__(
        self, decoder: Network, weights: Params, layout: PoolLayout, sizes: Sizes, routes: bool, usage: Usage
    ) -> None:
        self.decoder = decoder
        self.weights = weights
        self.layout = layout
        self.sizes = sizes
        self.routes = routes
        self.usage = usage
        self.rows = sharding(layout.mesh, "rows", (sizes.replicas,))
        hosts.await_turn(self.rows)
        self.pool = [blank_layer(layout, sizes.pages) for _ in range(layout.layers)]

    def copy(self, sources: np.ndarray, targets: np.ndarray) -> None:
        """Copy pages, both [D, W]."""
        padding = ((0, 0), (0, -sources.shape[1] % self.sizes.feed_sequences))
        both = np.stack([np.pad(sources, padding), np.pad(targets, padding)])
        for part in np.split(both, both.shape[-1] // self.sizes.feed_sequences, -1):
            if part.any():
                placed = hosts.place(tuple(part), self.rows)
                self.pool = [copy_pages(self.layout, pages, *placed) for pages in self.pool]

    def feed(self, tokens: np.ndarray, batch: PagedBatch) -> np.ndarray | None:
        """Run tokens [D, T] through the model, and return their choices of experts if those are wanted."""
        given = hosts.place((tokens, batch), self.rows)
        self.pool, routes = programs.feed(self.decoder, self.layout, self.weights, self.pool, *given)
        return hosts.fetch(routes) if self.routes else None

    def decode(self, slots: Slots, settings: Settings, hook: Hook | None) -> tuple[Samples, np.ndarray]:
        """Return one chunk's draws [D, W, ...], and the new states of stops. `settings` are on the devices."""
        settings = settings._replace(steps=hosts.place(slots.budgets.max(), sharding(self.layout.mesh)))
        static = (self.decoder, self.layout, self.sizes.chunk)
        placed = hosts.place(slots, self.rows)
        jax.block_until_ready(self.pool)  # The clock must not count the feeds.
        start = time.perf_counter()
        self.pool, drawn, states = programs.decode(*static, self.weights, self.pool, placed, settings, hook)
        samples, states = jax.device_get((drawn.replace(routes=None), states))
        self.usage.seconds += time.perf_counter() - start
        self.usage.bytes += self._bytes_read(slots.cached, samples.lengths)
        return samples.replace(routes=hosts.fetch(drawn.routes) if self.routes else None), states

    def _bytes_read(self, cached: np.ndarray, drawn: np.ndarray) -> float:
        """Count the weights once a step, and each sequence's keys and values once for each token that it drew."""
        seen = cached + (drawn + 1) / 2
        windows = self.decoder.architecture.windows
        tokens = sum((drawn * np.minimum(seen, window or np.inf)).sum() for window in windows) / len(windows)
        weights = sum(x.addressable_data(0).nbytes for x in jax.tree.leaves(self.weights))
        return float(drawn.max(1).mean() * weights + tokens / len(drawn) * self.layout.token_bytes)


def engine_programs(
    decoder: Network, weights: Any, layout: PoolLayout, sizes: Sizes, settings: Settings, hook: Hook | None
) -> list[Program]:
    """Return every program that an `Engine` with these abstract `weights` may run."""
    rows = sharding(layout.mesh, "rows", (sizes.replicas,))

    def ids(*shape: int) -> np.ndarray:
        return np.zeros((sizes.replicas, *shape), np.int32)

    pool = layout.abstract(sizes.pages)
    fed = sizes.feed_sequences
    batch = PagedBatch(ids(fed, sizes.sequence_pages), ids(fed), ids(fed + 1))
    key = jax.eval_shape(lambda: jax.random.key_data(jax.random.key(0)))
    given = abstract((ids(sizes.feed_tokens), batch), rows)
    found = [Program("feed", programs.feed, (decoder, layout, weights, pool, *given))]
    settings = abstract(settings, sharding(layout.mesh))
    for width in sizes.widths:
        slots = abstract(Slots.idle(ids(width, sizes.sequence_pages), key), rows)
        arguments = (decoder, layout, sizes.chunk, weights, pool, slots, settings, hook)
        found.append(Program("decode" if width == sizes.slots else "narrow decode", programs.decode, arguments))
    found.append(Program("pool", blank_layer, (layout, sizes.pages)))
    return [*found, Program("copy", copy_pages, (layout, pool[0], *abstract((ids(fed), ids(fed)), rows)))]
