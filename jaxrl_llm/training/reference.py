"""The reference's log-probs of responses that the data gives, computed once for each example.

When a method's `resets` fall due, and what they do.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_llm.data.examples import Example, Order
from jaxrl_llm.methods.records import Resets
from jaxrl_llm.models.model import Model
from jaxrl_llm.models.network import Network, Params
from jaxrl_llm.models.sharding import shardings_of
from jaxrl_llm.rollouts.batch import Batch
from jaxrl_llm.runs.state import HostState
from jaxrl_llm.training.learner import Learner


class Remembered:
    """Rounding depends on what shares a row, and a resumed run must get the same bits without storing them. So an
    example is always computed with the same others: those that `order` first gives in the same stretch of `size`.
    """

    def __init__(self, learner: Learner, order: Order, size: int) -> None:
        self.learner, self.order, self.size = learner, order, size
        self.stretches: list[list[Example]] = []
        self.homes: dict[int, int] = {}  # each example's stretch, by its index
        self.logp: dict[int, np.ndarray] = {}  # of its trained tokens

    def __call__(self, reference: Model | None, batch: Batch) -> Batch:
        """With its `ref_logp`, if the method reads that and samples nothing."""
        method = self.learner.method
        read = "ref_logp" in self.learner.networks.named
        if reference is None or not read or method.needs.rollout.samples or method.paired:
            return batch
        result, mask = np.zeros(batch.tokens.shape, np.float32), batch.mask
        for p, example in enumerate(batch.examples):
            if example.index not in self.logp:
                members = self._stretch(example)
                stretch = Batch.given(filled(members, self.size), mask.shape[1:])  # type: ignore[arg-type]
                logp = self.learner.reference_logp(reference, only_first(stretch, len(members)))
                self.logp |= {e.index: x[own] for e, x, own in zip(members, logp, stretch.mask, strict=False)}
            result[p][mask[p]] = self.logp[example.index]
        return batch.replace(ref_logp=result)

    def _stretch(self, example: Example) -> list[Example]:
        while example.index not in self.homes:
            number = len(self.stretches)
            drawn = (self.order[place] for place in range(number * self.size, (number + 1) * self.size))
            self.stretches.append(list({e.index: e for e in drawn if e.index not in self.homes}.values()))
            self.homes |= {member.index: number for member in self.stretches[-1]}
        return self.stretches[self.homes[example.index]]


def filled(examples: list[Example], size: int) -> list[Example]:
    """With the last repeated, so that a short batch needs no program of its own."""
    return examples + examples[-1:] * (size - len(examples))


def only_first(batch: Batch, count: int) -> Batch:
    return batch.replace(keep=batch.keep & (np.arange(len(batch.examples)) < count)[:, None])


def due(resets: Resets, host: HostState, held_out: float | None) -> bool:
    """Note a step's held-out reward, if it has one, and any reset."""
    if held_out is not None and not math.isnan(held_out):
        host.peak = None if host.peak is not None and math.isnan(host.peak) else host.peak
        host.peak, host.stalled = (
            (held_out, 0) if host.peak is None or held_out > host.peak else (host.peak, host.stalled + 1)
        )
    late = resets.every is not None and host.step - host.last_reset >= resets.every
    if not late and not (resets.patience is not None and host.stalled >= resets.patience):
        return False
    host.resets, host.last_reset, host.peak, host.stalled = host.resets + 1, host.step, held_out, 0
    return True


def abstract_snapshot(decoder: Network) -> Params:
    """The policy as a reference: its adapter, or its weights in the dtype of computation."""
    return decoder.abstract_params() if decoder.lora else decoder.abstract_frozen()


def snapshot(decoder: Network, params: Params) -> Params:
    return _copier(decoder)(params)


@functools.lru_cache(maxsize=4)
def _copier(decoder: Network) -> Any:
    like = abstract_snapshot(decoder)
    copy = functools.partial(jax.tree.map, lambda leaf, x: jnp.array(x, leaf.dtype), like)
    return jax.jit(copy, out_shardings=shardings_of(like))
