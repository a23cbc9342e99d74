"""The reference model during a run: caching its log-probs of fixed responses, and resetting it to the policy."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_llm.data.examples import Example, Order
from jaxrl_llm.data.streaming import Stream
from jaxrl_llm.methods.records import Resets
from jaxrl_llm.models.model import Model
from jaxrl_llm.models.network import Network, Params
from jaxrl_llm.models.sharding import shardings_of
from jaxrl_llm.rollouts.batch import Batch
from jaxrl_llm.runs.state import HostState
from jaxrl_llm.training.learner import Learner
from jaxrl_llm.training.minibatches import keep_first, padded

_MOST_CACHED_TOKENS = 2**25  # These take 128 MiB. Any that are forgotten are computed again, to the same bits.


class ReferenceCache:
    """The reference's log-probs of the responses that the data gives, computed once for each example.

    Rounding depends on which sequences share a packed row, and a resumed run must get the same bits without storing
    them. So an example is always computed with the same others: those that `order` first gives in the same chunk of
    `size` places.
    """

    def __init__(self, learner: Learner, order: Order, size: int) -> None:
        self.learner = learner
        self.order = order
        self.size = size
        self._chunks: list[np.ndarray] = []  # The indices of each chunk's examples.
        self._chunk_numbers = np.full(len(order.examples), -1, np.int32)  # By an example's index.
        self._tokens = 0  # The number of log-probs that are held.
        self._logp: dict[int, np.ndarray] = {}  # By an example's index, of its trained tokens alone.

    def with_ref_logp(self, reference: Model | None, batch: Batch) -> Batch:
        """Return the batch with its `ref_logp`, if the method reads that and takes every response from the data."""
        method = self.learner.method
        if reference is None or "ref_logp" not in method.needs.arrays or method.needs.rollout.samples or method.paired:
            return batch
        if isinstance(self.order, Stream):  # A stream's examples cannot be looked up, and may never come again.
            return batch
        if self._tokens > _MOST_CACHED_TOKENS:
            self.clear()
        mask = batch.mask
        ref_logp = np.zeros(batch.tokens.shape, np.float32)
        for row, example in enumerate(batch.examples):
            if example.index not in self._logp:
                self._compute(reference, self._chunk_of(example), (mask.shape[1], mask.shape[2]))
            ref_logp[row][mask[row]] = self._logp[example.index]
        return batch.replace(ref_logp=ref_logp)

    def clear(self) -> None:
        """Forget the log-probs, since the reference has changed or they take too much memory."""
        self._logp.clear()
        self._tokens = 0

    def _compute(self, reference: Model, chunk: list[Example], room: tuple[int, int]) -> None:
        """Cache the log-probs of a chunk's examples, laid out with room for [G, T] each."""
        batch = Batch.given(padded(chunk, self.size), room)
        logp = self.learner.reference_logp(reference, keep_first(batch, len(chunk)))
        mask = batch.mask
        for row, example in enumerate(chunk):
            self._logp[example.index] = logp[row][mask[row]]
        self._tokens += int(mask.sum())

    def _chunk_of(self, example: Example) -> list[Example]:
        """Return the examples with which this example is computed, itself included."""
        while self._chunk_numbers[example.index] < 0:
            number = len(self._chunks)
            places = range(number * self.size, (number + 1) * self.size)
            indices = np.array(list(dict.fromkeys(map(self.order.index_at, places))))
            new = indices[self._chunk_numbers[indices] < 0]
            self._chunks.append(new)
            self._chunk_numbers[new] = number
        return [self.order.examples[index] for index in self._chunks[self._chunk_numbers[example.index]].tolist()]


def reset_is_due(resets: Resets, host: HostState, held_out_reward: float | None) -> bool:
    """Return whether to reset after this step. Record the step's held-out reward, and any reset, in `host`."""
    if held_out_reward is not None and not math.isnan(held_out_reward):
        if host.peak is None or math.isnan(host.peak) or held_out_reward > host.peak:
            host.peak = held_out_reward
            host.stalled = 0
        else:
            host.stalled += 1

    is_late = resets.every is not None and host.step - host.last_reset >= resets.every
    has_stalled = resets.patience is not None and host.stalled >= resets.patience
    if not is_late and not has_stalled:
        return False
    host.resets += 1
    host.last_reset = host.step
    host.peak = held_out_reward
    host.stalled = 0
    return True


def abstract_snapshot(decoder: Network) -> Params:
    """Return the shapes of a frozen copy of the policy: its adapter, or its weights in the dtype of computation."""
    return decoder.abstract_params() if decoder.lora else decoder.abstract_frozen()


def copy_weights(decoder: Network, params: Params) -> Params:
    """Return a frozen copy of the policy's trained weights, with the shapes that `abstract_snapshot` gives."""
    return _copy_program(decoder)(params)


@functools.lru_cache(maxsize=4)
def _copy_program(decoder: Network) -> Callable[[Params], Params]:
    shapes = abstract_snapshot(decoder)
    copy = functools.partial(jax.tree.map, lambda shape, array: jnp.array(array, shape.dtype), shapes)
    return jax.jit(copy, out_shardings=shardings_of(shapes))
