"""Cutting a batch into the minibatches that updates take, and putting their results together.

Refusing a batch whose groups the method would not respect.
"""

import dataclasses
import logging
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl_llm.errors import TrainingError
from jaxrl_llm.kernels import VOCABULARY
from jaxrl_llm.methods import Method
from jaxrl_llm.models.bin_packing import Lengths, RowShapes
from jaxrl_llm.models.experts import expert_load, route_dtype
from jaxrl_llm.models.network import Network
from jaxrl_llm.models.packing import Microbatch, Packed, Routes, blank_rows, lay_out
from jaxrl_llm.models.passes import Net
from jaxrl_llm.models.sharding import sharding
from jaxrl_llm.models.truncation import Truncation
from jaxrl_llm.parts import name_of
from jaxrl_llm.rollouts.batch import Batch
from jaxrl_llm.runtime import hosts
from jaxrl_llm.runtime.compilation import abstract

Arrays = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Updates:
    """How a batch is used."""

    passes: int = 1
    minibatches: int = 1
    microbatch_tokens: int | None = None
    temperature: float = 1.0
    replay: bool = False  # the sampler's choices of experts
    balance: float = 0.0  # the weight of the experts' balance loss
    reserved: int = 0  # bytes of a device that other frozen models take, less those that offloading frees
    truncation: Truncation | None = None  # under which a policy gradient's log-probs are taken
    lengths: Lengths | None = None  # by which the rows' lengths are settled; None leaves them to each batch

    @property
    def routed(self) -> bool:
        """Whether the sampler must record its choices of experts."""
        return self.replay or self.balance > 0

    @property
    def count(self) -> int:
        return self.passes * self.minibatches

    def spans(self, groups: int) -> list[slice]:
        size = groups // self.minibatches
        return [slice(start, start + size) for start in range(0, groups, size)]


class Minibatch(NamedTuple):
    span: slice  # of the batch's groups
    packed: Packed


class Packer:
    """Lays minibatches out in the run's row shapes. `limit` is the tokens that a device may hold."""

    def __init__(self, decoder: Network, updates: Updates, limit: int, together: bool = False) -> None:
        self.decoder = decoder
        self.updates = updates
        self.together = together
        self.shapes = RowShapes.up_to(limit, decoder.mesh)
        if updates.lengths:
            self.shapes = RowShapes.settled(updates.lengths, limit, decoder.mesh, together)
        self._warned = False

    def __call__(self, batch: Batch, wanted: np.ndarray, span: slice) -> Minibatch:
        """The `wanted` tokens [P, G, T] of some groups."""
        prompts, wanted = [example.ids for example in batch.examples[span]], wanted[span]
        routes = batch.routes and Routes(batch.routes.prompts[span], batch.routes.responses[span])
        if self.updates.replay and not routes and not self._warned:
            logging.getLogger(__name__).warning("The rollout returned no routes, so moe.replay does nothing.")
            self._warned = True
        replayed, mesh = routes if self.updates.replay else None, self.decoder.mesh
        positions = None if batch.positions is None else batch.positions[span]
        laid = lay_out(prompts, batch.tokens[span], wanted, mesh, self.shapes, replayed, self.together, positions)
        packed = laid.placed(mesh)
        if not self.updates.balance:
            return Minibatch(span, packed)
        if not routes:
            raise TrainingError("moe.balance is set, but the rollout returned no routes. Keep the batch's `routes`.")
        load = expert_load(routes.responses[wanted], self.decoder.architecture.experts)
        return Minibatch(span, packed.with_load(hosts.place(load, sharding(mesh))))

    def abstract(self, shape: tuple[int, ...]) -> Minibatch:
        """Return a minibatch whose view has `shape`, with one abstract microbatch of each length, longest first."""
        mesh = self.decoder.mesh
        a = self.decoder.architecture
        load = np.zeros((a.layers, a.experts), np.float32) if self.updates.balance else None
        microbatches = []
        for length in reversed(self.shapes.lengths):
            rows = blank_rows(mesh, length, self.shapes.target_room(length, 1, mesh))
            if self.updates.replay:
                routes = jax.ShapeDtypeStruct((*rows.end.shape, a.layers, a.active_experts), route_dtype(a))
                rows = rows.replace(routes=routes)
            rows = abstract(rows, sharding(mesh, "rows", rows.counts.shape))
            microbatches.append(Microbatch(rows, abstract(load, sharding(mesh))))
        return Minibatch(slice(None), Packed(microbatches, [], shape))


def forward(nets: Iterable[Net], spans: list[slice], view: Arrays) -> Arrays:
    """One network's outputs over the whole batch, given it at work on each minibatch."""
    pairs = zip(nets, spans, strict=True)
    return concatenated([net.forward({name: view[name][span] for name in net.reader.names}) for net, span in pairs])


def concatenated(parts: list[Arrays]) -> Arrays:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def share_of(arrays: Arrays, span: slice) -> Arrays:
    """One minibatch's groups."""
    whole = ("key", "state", *(name for name, axes in VOCABULARY.items() if axes in ("", "K")))
    return {name: value if name in whole else value[span] for name, value in arrays.items()}


def check_groups(method: Method, batch: Batch) -> None:
    """Refuse `group_ids` that are not the batch's rows, unless a kernel reads them or `roles` says the same."""
    if method.advantage is None or "roles" in batch.extras or method.needs.reads_anything:
        return
    if "group_ids" in method.needs.arrays:
        return
    ids = batch.group_ids
    prompts = {(group, tuple(example.ids)) for group, example in zip(ids[:, 0].tolist(), batch.examples, strict=True)}
    splits_a_row = (ids != ids[:, :1]).any()
    joins_prompts = len(prompts) > len({group for group, _ in prompts})
    if splits_a_row or joins_prompts:
        raise TrainingError(
            f"The rollout's group_ids are not the rows of its batch, but {name_of(method.advantage)} does not read "
            "them. Give each group a row of its own, or write an advantage that takes group_ids."
        )
