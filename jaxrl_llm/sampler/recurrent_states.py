"""The cache of a recurrent layer, which holds a fixed amount for each sequence, whatever its length.

A sequence's state is the delta rule's matrix for each head, and the last few inputs of the convolution.

Axes: as in `models.delta_rule`, and D replicas, W slots of a replica, S sequences of a prefill call.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from jaxrl_llm.models import delta_rule
from jaxrl_llm.models.delta_rule import CHUNK, DeltaInputs, in_chunks
from jaxrl_llm.models.layers.gated_delta import GatedDelta
from jaxrl_llm.models.sharding import sharding
from jaxrl_llm.sampler.layer_cache import Arrays, LayerCache, Shapes, cache_sharding, on_each_device, shape_bytes
from jaxrl_llm.sampler.paged.ragged_batch import PagedBatch

_PADDING = -1  # This stands for the sequence of a token that belongs to none.


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecurrentCache(LayerCache):
    """The states of one Gated DeltaNet layer: matrices [states, H, Dk, Dv], and tails [states, taps - 1, K, F].

    A tail holds the convolution's inputs with the newest first.
    """

    mixer: GatedDelta
    dtype: str

    @property
    def state_span(self) -> int:
        """One state takes one entry of each array."""
        return 1

    def shapes(self, pages: int, states: int) -> Shapes:
        """Return the shapes of one device's matrices and tails, in a pool with this many states."""
        mixer = self.mixer
        (heads,) = sharding(self.mesh, "heads", (mixer.heads,)).shard_shape((mixer.heads,))
        return (
            jax.ShapeDtypeStruct((states, heads * mixer.group, mixer.key_size, mixer.value_size), jnp.float32),
            jax.ShapeDtypeStruct((states, mixer.taps - 1, heads, mixer.features), self.dtype),
        )

    def bytes_read(self, context: np.ndarray | int) -> int:
        """Return the bytes of one state."""
        return shape_bytes(self.shapes(0, 1))

    def before_decoding(self, arrays: Arrays, state_numbers: Array, lengths: Array) -> Arrays:
        """Return the slots' states in slot order, so that a decode step needs no gather. An empty sequence's is 0."""

        def local(arrays: Arrays, state_numbers: Array, lengths: Array) -> Arrays:
            return tuple(_zero_unless(lengths[0] > 0, array[state_numbers[0]]) for array in arrays)

        cache = cache_sharding(self.mesh).spec
        rows = sharding(self.mesh, "rows", lengths.shape).spec
        return on_each_device(local, self.mesh, (cache, rows, rows), cache)(arrays, state_numbers, lengths)

    def after_decoding(self, arrays: Arrays, updated: Arrays, state_numbers: Array) -> Arrays:
        """Return the cache's arrays with the slots' `updated` states written back."""

        def local(arrays: Arrays, updated: Arrays, state_numbers: Array) -> Arrays:
            return tuple(_store(array, state_numbers[0], new) for array, new in zip(arrays, updated, strict=True))

        cache = cache_sharding(self.mesh).spec
        rows = sharding(self.mesh, "rows", state_numbers.shape).spec
        return on_each_device(local, self.mesh, (cache, cache, rows), cache)(arrays, updated, state_numbers)

    @functools.partial(jax.jit, static_argnums=0)  # Jit saves a trace for each layer.
    def mix(self, arrays: Arrays, batch: PagedBatch, inputs: DeltaInputs) -> tuple[Array, Arrays]:
        """Continue the sequences with their new tokens, and return those tokens' outputs [D, T, K, G, Dv]."""

        def local(arrays: Arrays, batch: PagedBatch, inputs: DeltaInputs) -> tuple[Array, Arrays]:
            shape = inputs.beta.shape
            batch = jax.tree.map(lambda array: array[0], batch)
            inputs = inputs.map_tokens(lambda array: array[0])
            advance = self._decode if batch.starts is None else self._prefill
            outputs, arrays = advance(arrays, batch, inputs)
            return outputs.astype(self.dtype).reshape(*shape, -1), arrays

        cache = cache_sharding(self.mesh).spec
        heads = sharding(self.mesh, "rows _ heads", inputs.features.shape).spec
        specs = (cache, PartitionSpec(heads[0]), DeltaInputs(heads, heads, heads, PartitionSpec(None, heads[2])))
        return on_each_device(local, self.mesh, specs, (heads, cache))(arrays, batch, inputs)

    def _decode(self, arrays: Arrays, batch: PagedBatch, inputs: DeltaInputs) -> tuple[Array, Arrays]:
        """Advance each active slot's state by one token. `arrays` are in slot order."""
        matrices, tails = arrays
        is_active = batch.lengths > 0
        history = jnp.concatenate([inputs.features[:, None], tails], 1)
        qkv = delta_rule.convolve(jnp.unstack(history, axis=1), inputs.filters, self.mixer.key_size, self.mixer.group)
        beta = _zero_unless(is_active, inputs.beta).reshape(len(is_active), -1)
        log_decay = _zero_unless(is_active, inputs.log_decay).reshape(beta.shape)
        outputs, matrices = delta_rule.step(matrices, *qkv, beta, log_decay)
        return outputs, (matrices, jnp.where(is_active[:, None, None, None], history[:, :-1], tails))

    def _prefill(self, arrays: Arrays, batch: PagedBatch, inputs: DeltaInputs) -> tuple[Array, Arrays]:
        """Advance each sequence's state by its new tokens, which lie end to end."""
        matrices, tails = arrays
        count = len(inputs.features)
        sequences, positions = batch.owners(count)
        history = self._history(tails[batch.state_numbers], batch, inputs.features)
        last_tokens = jnp.maximum(batch.starts[1:] - 1, 0)
        tails = _store(tails, batch.state_numbers, history[last_tokens, :-1])

        owners = in_chunks(jnp.where(positions < 0, _PADDING, sequences), _PADDING)
        follows = (owners[:, :, None] == owners[:, None, :]) & jnp.tri(CHUNK, dtype=bool)
        qkv = delta_rule.convolve(jnp.unstack(history, axis=1), inputs.filters, self.mixer.key_size, self.mixer.group)
        chunks, scores = delta_rule.prepare(qkv, inputs, follows)

        def advance(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            """Take the tokens from `first` to the end of their sequence or of their chunk."""
            first, matrices, reads = carry
            sequence = sequences[first]
            number = first // CHUNK
            stop = jnp.minimum(batch.starts[sequence + 1], (number + 1) * CHUNK)
            chunk = jax.tree.map(lambda array: array[number], chunks)
            members = owners[number] == sequence
            entry = jnp.where(positions[first] > 0, matrices[batch.state_numbers[sequence]], 0)
            own_reads = delta_rule.read(chunk.readers, entry, members)
            state = delta_rule.state_after(chunk, own_reads, entry, (stop - 1) % CHUNK, members)
            matrices = jax.lax.dynamic_update_index_in_dim(matrices, state, batch.state_numbers[sequence], 0)
            return stop, matrices, jax.lax.dynamic_update_index_in_dim(reads, reads[number] + own_reads, number, 0)

        start = (jnp.int32(0), matrices, jnp.zeros((*chunks.readers.shape[:-1], self.mixer.value_size)))
        _, matrices, reads = jax.lax.while_loop(lambda carry: carry[0] < batch.starts[-1], advance, start)
        return delta_rule.outputs(chunks, scores, reads, count), (matrices, tails)

    def _history(self, tails: Array, batch: PagedBatch, features: Array) -> Array:
        """Return the features [T, taps, K, F] of each new token and of those before it, given `tails` [S, ...]."""
        count = len(features)
        sequences, positions = batch.owners(count)
        back = jnp.arange(self.mixer.taps)
        indices = jnp.arange(count)[:, None] - back
        before_start = batch.starts[sequences][:, None] - indices  # It is 1 for the newest token of the tail.
        in_tails = count + sequences[:, None] * tails.shape[1] + before_start - 1
        known = jnp.concatenate([features, jax.lax.collapse(tails, 0, 2)])
        return _zero_unless(positions[:, None] >= back, known[jnp.where(before_start > 0, in_tails, indices)])


def _zero_unless(mask: Array, array: Array) -> Array:
    """Return `array` with zeros wherever `mask`, which covers its first axes, is false."""
    return jnp.where(jnp.expand_dims(mask, range(mask.ndim, array.ndim)), array, 0)


def _store(array: Array, state_numbers: Array, states: Array) -> Array:
    """Return `array` with `states` at their numbers. Only the spare state, which nothing reads, can be named twice."""
    return array.at[state_numbers].set(states, mode="promise_in_bounds", unique_indices=True)
