"""From prompts to the batch that a step trains on: roll out, judge, and refill."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxrl_llm.data.examples import Order
from jaxrl_llm.errors import TrainingError
from jaxrl_llm.kernels import Origin
from jaxrl_llm.methods.method import Method
from jaxrl_llm.methods.scoring import judge
from jaxrl_llm.parts import parameters
from jaxrl_llm.rollouts.actor import Actor
from jaxrl_llm.rollouts.batch import Batch, join
from jaxrl_llm.rollouts.replay import without_replayed
from jaxrl_llm.train.metrics import spread
from jaxrl_llm.train.state import HostState
from jaxrl_llm.train.surplus import restored, stored
from jaxrl_llm.train.unscored import UnscoredBatches


class Collector:
    def __init__(self, method: Method, order: Order, size: int) -> None:
        self.method, self.order, self.size = method, order, size
        self._judge, self._warned = jax.jit(functools.partial(judge, method)), False
        self._unscored = UnscoredBatches(method)

    def collect(
        self, host: HostState, kernels: dict[str, Any], actor: Actor, reference: Actor | None, key: Array
    ) -> tuple[Batch, Batch]:
        """The batch to train on, and all that was sampled for it. Of `host` it uses only what no update does."""
        batch, sampled = self._refilled(
            host, actor, functools.partial(self._round, host, kernels, actor, reference), key
        )
        self._unscored.observe(sampled, actor.trainer_state)
        return batch.best_and_worst() if self.method.paired else batch, without_replayed(sampled)

    def _refilled(
        self, host: HostState, actor: Actor, draw: Callable[[Array], Batch], key: Array
    ) -> tuple[Batch, Batch]:
        refill, sampled = self.method.refill, draw(key)
        if refill is None:
            return sampled, sampled
        size = len(sampled.examples)
        waiting = [restored(host.surplus, self.order.examples).replace(progress=actor.progress)] if host.surplus else []
        if (
            waiting and waiting[0].logged is None and sampled.logged is not None
        ):  # A checkpoint need not hold the field.
            waiting = [waiting[0].replace(logged=np.full(waiting[0].keep.shape, ""))]
        carried = sum(len(batch.examples) for batch in waiting)
        for number in range(1, refill.rounds):
            if carried + self._useful(sampled).sum() >= refill.share * size:
                break
            sampled = join([sampled, draw(jax.random.fold_in(key, number))])
        pool = sampled.replace(metrics={})  # they are logged from `sampled`, and so are no part of what is stored
        pool = join([*waiting, pool]) if waiting else pool
        useful = self._useful(pool)
        if useful.sum() < refill.share * size and not self._warned:
            logging.getLogger(__name__).warning(
                "Step %d: only %d of %d groups gave a signal, so it trains on fewer than batch_size. The prompts may "
                "be too easy or too hard; method.refill.rounds limits the search. `kept` is logged each step.",
                *(actor.trainer_state.global_step + 1, useful.sum(), len(useful)),
            )
            self._warned = True
        if refill.carry:
            spare = np.flatnonzero(useful)[size:]
            host.surplus = stored(_renumbered(pool.take(spare))) if spare.size else None
            sampled = sampled.replace(metrics=sampled.metrics | {"carried": np.full(len(sampled.examples), carried)})
        return pool.take(np.sort(np.argsort(~useful, kind="stable")[:size])), sampled

    def _useful(self, batch: Batch) -> np.ndarray:
        return batch.keep.any(-1) & (bool(self.method.select) | spread(batch))

    def _round(
        self, host: HostState, kernels: dict[str, Any], actor: Actor, reference: Actor | None, key: Array
    ) -> Batch:
        method = self.method
        offered: dict[str, Any] = {"reference": reference, "memory": host.memory}
        timed = {"progress": actor.progress} if "progress" in parameters(method.prompts.draw) else {}
        host.prompts, examples = method.prompts.draw(host.prompts, self.order, self.size, **timed)
        host.drawn += len(examples)
        batch = method.rollout(actor, examples, **{n: x for n, x in offered.items() if n in parameters(method.rollout)})
        if not np.isfinite(batch.sampler_logp[batch.origin == Origin.SAMPLED]).all():
            raise TrainingError(
                f"The model's log-probs are not finite in step {actor.version + 1}: its weights have diverged. "
                "Start again from an earlier checkpoint, with a lower optimizer.learning_rate."
            )
        batch = batch.replace(progress=actor.progress)
        batch = batch.replace(**jax.device_get(self._judge(batch.arrays() | {"key": key, "state": kernels})))
        host.prompts = method.prompts.observe(host.prompts, without_replayed(batch))
        return batch


def _renumbered(batch: Batch) -> Batch:
    """With baseline ids from 0 again, or they would grow with every carry."""
    ids = np.unique(batch.group_ids, return_inverse=True)[1].reshape(batch.group_ids.shape)
    return batch.replace(group_ids=ids.astype(np.int32))
