"""The engine runs the sampler's compiled programs for the scheduler, and moves arrays to and from the devices.

Axes: D replicas, W slots of a replica, T tokens of a prefill call or a decode chunk, V vocabulary.
"""

import dataclasses
import functools
import time

import jax
import numpy as np

from jaxrl_llm.models.sharding import sharding
from jaxrl_llm.models.vision.image_inputs import TokenSpan, abstract_image_inputs, has_image_tokens, image_inputs
from jaxrl_llm.runtime import hosts
from jaxrl_llm.runtime.compilation import Program, abstract
from jaxrl_llm.sampler import programs
from jaxrl_llm.sampler.kv_cache import PoolLayout, blank_layer, copy_entries
from jaxrl_llm.sampler.layer_cache import cache_sharding
from jaxrl_llm.sampler.logit_processors import DecodingNetwork, DecodingWeights, Hook, decoding_images
from jaxrl_llm.sampler.paged.ragged_batch import PagedBatch
from jaxrl_llm.sampler.programs import Samples, Settings, Slots
from jaxrl_llm.sampler.replica import Span
from jaxrl_llm.sampler.sizes import Sizes


@dataclasses.dataclass
class Usage:
    """What decoding has cost so far.

    Attributes:
        seconds: The time in the decode program.
        bytes: The fewest bytes that an average device had to read in that time.
        tokens: The tokens that were drawn.
        capacity: The tokens that the same decode steps would have drawn with every slot busy.
    """

    seconds: float = 0.0
    bytes: float = 0.0
    tokens: int = 0
    capacity: int = 0


class Engine:
    """The owner of one pool of KV cache pages. Dropping the engine frees the pool's memory.

    `weights` are the decoder's `decoding_weights`. If `routes` is true, the engine also returns the experts that each
    token was routed to. `seeing` is the decoder with the vision tower that encodes the images.
    """

    def __init__(
        self,
        decoder: DecodingNetwork,
        weights: DecodingWeights,
        layout: PoolLayout,
        sizes: Sizes,
        routes: bool,
        usage: Usage,
        seeing: DecodingNetwork,
    ) -> None:
        self.decoder = decoder
        self.seeing = seeing
        self.weights = weights
        self.layout = layout.with_rings(sizes.ring_pages)
        self.sharding = cache_sharding(layout.mesh)
        self.sizes = sizes
        self.routes = routes
        self.usage = usage
        self.rows = sharding(layout.mesh, "rows", (sizes.replicas,))
        hosts.await_turn(self.rows)
        self.pool = [blank_layer(shapes) for shapes in self.layout.abstract(sizes.pages, sizes.states)]

    def copy(self, sources: np.ndarray, targets: np.ndarray) -> None:
        """Copy the pages `sources` [D, W] over the pages `targets` [D, W]."""
        self._copy(sources, targets, of_states=False)

    def copy_states(self, sources: np.ndarray, targets: np.ndarray) -> None:
        """Copy the states `sources` [D, W] over the states `targets` [D, W]."""
        self._copy(sources, targets, of_states=True)

    def _copy(self, sources: np.ndarray, targets: np.ndarray, of_states: bool) -> None:
        """Copy pages or states in the layers that have them, in calls of a fixed width."""
        padding = ((0, 0), (0, -sources.shape[1] % self.sizes.feed_sequences))
        pairs = np.stack([np.pad(sources, padding), np.pad(targets, padding)])
        for part in np.split(pairs, pairs.shape[-1] // self.sizes.feed_sequences, -1):
            if part.any():  # A part that names only the spare page or state, number 0, is all padding.
                placed = hosts.place(tuple(part), self.rows)
                for index, cache in enumerate(self.layout.caches):
                    if bool(cache.state_span) == of_states:
                        self.pool[index] = copy_entries(self.sharding, cache.state_span or 1, self.pool[index], *placed)

    def feed(self, tokens: np.ndarray, batch: PagedBatch, spans: tuple[list[Span], ...]) -> np.ndarray | None:
        """Prefill `tokens` [D, T], which are those of each replica's `spans`.

        Return their routes [D, T, layers, active experts] if routes are recorded.
        """
        rows: list[list[TokenSpan]] = [[] for _ in spans]
        needs_images = any(span.sequence.rope_offset for row in spans for span in row) or has_image_tokens(tokens)
        if needs_images:
            rows = [[TokenSpan.of_sequence(sequence.ids, *bounds) for sequence, *bounds in row] for row in spans]
        inputs_of = functools.partial(image_inputs, rows=rows, length=tokens.shape[1])
        images = decoding_images(self.seeing, inputs_of, needs_images)
        inputs = hosts.place((tokens, batch), self.rows)
        self.pool, routes = programs.feed(self.decoder, self.layout, self.weights, self.pool, *inputs, images)
        return hosts.fetch(routes) if self.routes else None

    def decode(self, slots: Slots, settings: Settings, hook: Hook | None) -> tuple[Samples, np.ndarray]:
        """Decode one chunk, and return its samples [D, W, ...] and the stop automaton's new states [D, W].

        `settings` must already be on the devices.
        """
        settings = settings._replace(steps=hosts.place(slots.budgets.max(), sharding(self.layout.mesh)))
        static = (self.decoder, self.layout, self.sizes.chunk)
        placed = hosts.place(slots, self.rows)
        jax.block_until_ready(self.pool)  # The clock must not count the prefill.
        start = time.perf_counter()
        self.pool, drawn, states = programs.decode(*static, self.weights, self.pool, placed, settings, hook)
        samples, states = jax.device_get((drawn.replace(routes=None), states))
        self.usage.seconds += time.perf_counter() - start
        self.usage.bytes += self._bytes_read(slots.cached, samples.lengths)
        steps = samples.lengths.max() if self.sizes.replicas == 1 else slots.budgets.max()
        self.usage.tokens += int(samples.lengths.sum())
        self.usage.capacity += int(steps) * self.sizes.replicas * self.sizes.slots
        return samples.replace(routes=hosts.fetch(drawn.routes) if self.routes else None), states

    def _bytes_read(self, cached: np.ndarray, drawn: np.ndarray) -> float:
        """Return the bytes that a device read in a chunk, from the cached and drawn token counts [D, W].

        The weights count once per decode step. A sequence's cache counts once per token that it drew.
        """
        mean_context = cached + (drawn + 1) / 2
        cache_bytes = (drawn * self.layout.bytes_read(mean_context)).sum()
        weight_bytes = sum(leaf.addressable_data(0).nbytes for leaf in jax.tree.leaves(self.weights))
        return float(drawn.max(1).mean() * weight_bytes + cache_bytes / len(drawn))


def engine_programs(
    decoder: DecodingNetwork,
    weights: DecodingWeights,
    layout: PoolLayout,
    sizes: Sizes,
    settings: Settings,
    hook: Hook | None,
) -> list[Program]:
    """Return every program that an `Engine` with these abstract `weights` may run, to compile ahead."""
    rows = sharding(layout.mesh, "rows", (sizes.replicas,))

    def zeros(*shape: int) -> np.ndarray:
        return np.zeros((sizes.replicas, *shape), np.int32)

    def state_numbers(count: int) -> np.ndarray | None:
        return zeros(count) if sizes.states else None

    layout = layout.with_rings(sizes.ring_pages)
    pool = layout.abstract(sizes.pages, sizes.states)
    sequences = sizes.feed_sequences
    batch = PagedBatch(
        zeros(sequences, sizes.sequence_pages), zeros(sequences), zeros(sequences + 1), state_numbers(sequences)
    )
    key = jax.eval_shape(lambda: jax.random.key_data(jax.random.key(0)))
    prefill_inputs = abstract((zeros(sizes.feed_tokens), batch), rows)
    inputs_of = functools.partial(abstract_image_inputs, rows=sizes.replicas, length=sizes.feed_tokens)
    images = decoding_images(decoder, inputs_of, has_images=False)
    listed = [Program("feed", programs.feed, (decoder, layout, weights, pool, *prefill_inputs, images))]
    settings = abstract(settings, sharding(layout.mesh))
    for width in sizes.widths:
        slots = abstract(Slots.idle(zeros(width, sizes.sequence_pages), key, state_numbers(width)), rows)
        arguments = (decoder, layout, sizes.chunk, weights, pool, slots, settings, hook)
        listed.append(Program("decode" if width == sizes.slots else "narrow decode", programs.decode, arguments))
    numbers = abstract((zeros(sequences), zeros(sequences)), rows)
    layers = dict.fromkeys((cache.state_span or 1, shapes) for cache, shapes in zip(layout.caches, pool, strict=True))
    for span, shapes in layers:
        listed.append(Program("pool", blank_layer, (shapes,)))
        listed.append(Program("copy", copy_entries, (cache_sharding(layout.mesh), span, shapes, *numbers)))
    return listed
