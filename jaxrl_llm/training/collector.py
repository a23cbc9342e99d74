"""Batches in which no response got a score. They make no update, and several in a row stop the run.

From prompts to the batch that a step trains on: roll out, judge, and refill.

The actors' side of a step: sampling and scoring a batch, which with `rollout.lag` is a later step's.
"""

import collections
import contextlib
import dataclasses
import functools
import json
import logging
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxrl_llm.data.examples import Order
from jaxrl_llm.errors import RewardError, TrainingError
from jaxrl_llm.kernels import Origin
from jaxrl_llm.methods.method import Method
from jaxrl_llm.methods.scoring import judge
from jaxrl_llm.models.model import Model
from jaxrl_llm.models.transfers import sent
from jaxrl_llm.parts import spec_of
from jaxrl_llm.rewards.scoring import TrainerState
from jaxrl_llm.rollouts.actor import Actor
from jaxrl_llm.rollouts.batch import Batch, join, room_for
from jaxrl_llm.rollouts.batch_storage import restored, stored
from jaxrl_llm.rollouts.replay import without_replayed
from jaxrl_llm.rollouts.reward_arrays import spread
from jaxrl_llm.runs.state import Frozen, HostState, State
from jaxrl_llm.runtime.hosts import Aside
from jaxrl_llm.sampler.generate import Sampler
from jaxrl_llm.training import reference as resets
from jaxrl_llm.training.job import Job
from jaxrl_llm.training.learner import Learner
from jaxrl_llm.training.metrics import bandwidth_metrics, batch_metrics, state_metrics
from jaxrl_llm.training.reward_model_training import RaterLearner

MOST_IN_A_ROW = 3


def has_no_score(method: Method, batch: Batch) -> bool:
    """Return whether the method learns from rewards and the batch has none. Every host gives the same answer.

    An update on such a batch would still move the weights, by the optimizer's momentum and by any penalty.
    """
    needs = method.needs.rollout
    return bool(needs.scores or needs.own_rewards) and bool(np.isnan(batch.rewards).all())


class UnscoredBatches:
    """Counts the batches without a score since the last that had one.

    The count is not saved, so that a run which it stopped gets a fresh start when it is resumed.
    """

    def __init__(self, method: Method) -> None:
        self.method = method
        self.in_a_row = 0

    def observe(self, batch: Batch, progress: TrainerState) -> None:
        """Raise if this batch is one too many, or if it is the run's last and none has had a score."""
        if not has_no_score(self.method, batch):
            self.in_a_row = 0
            return
        self.in_a_row += 1
        step = progress.global_step + 1
        if self.in_a_row >= MOST_IN_A_ROW or self.in_a_row == step == progress.max_steps:
            steps = f"step {step}" if self.in_a_row == 1 else f"steps {step - self.in_a_row + 1} to {step}"
            raise RewardError(
                f"No response got a score in {steps}, so there is nothing to learn from: {_causes(batch)}. "
                "Fix the reward or its judge, and run the same command again to resume."
            )
        message = "Step %d makes no update, since no response got a score: %s."
        logging.getLogger(__name__).warning(message, step, _causes(batch))


def _causes(batch: Batch) -> str:
    """Say what each reward that gave no score gave instead."""
    causes = []
    for name, scores in batch.scores.items():
        if not (missing := np.isnan(scores)).any():
            continue
        notes = batch.notes[name][missing].tolist() if name in batch.notes else [""]
        note = collections.Counter(notes).most_common(1)[0][0]
        causes.append(f"reward {name} failed with {note!r}" if note else f"reward {name} returned None or NaN")
    return ", and ".join(causes) or "every reward is NaN"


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
        timed = {"progress": actor.progress} if "progress" in spec_of(method.prompts.draw).parameters else {}
        host.prompts, examples = method.prompts.draw(host.prompts, self.order, self.size, **timed)
        host.drawn += len(examples)
        batch = method.rollout(
            actor, examples, **{n: x for n, x in offered.items() if n in spec_of(method.rollout).parameters}
        )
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


class Collected(NamedTuple):
    """A batch to train on, and what is logged of its making."""

    batch: Batch
    metrics: dict[str, Any]
    tokens: int  # of all the responses that were sampled for it

    def text(self) -> str:
        return json.dumps([stored(self.batch), self.metrics, self.tokens], default=str)

    @classmethod
    def of(cls, text: str, job: Job) -> "Collected":
        batch, *rest = json.loads(text)
        return cls(restored(batch, job.examples), *rest)


def step_key(job: Job, step: int) -> jax.Array:
    return jax.random.fold_in(jax.random.key(job.task.settings.seed), step)


def trainer_state(job: Job, host: HostState, finished: int) -> TrainerState:
    return TrainerState(finished, job.task.settings.steps, host.drawn / len(job.examples))


def training_sampler(job: Job, model: Model, routes: bool) -> Sampler:
    """Return the sampler of a step, for the policy or the reference."""
    task = job.task
    rollouts = job.rollouts
    decoder = model.decoder
    narrow = model.replace(decoder=dataclasses.replace(decoder, dtype=rollouts.dtype or decoder.dtype))
    layout = rollouts.decoding if decoder.architecture == task.model.decoder.architecture else None
    reserved = 0 if rollouts.apart else task.reserved
    return Sampler(narrow, task.sampling, rollouts.demand, layout, routes, task.demands, reserved)


class Acting:
    def __init__(self, job: Job, order: Order, learner: Learner, frozen: Frozen, rater: RaterLearner | None) -> None:
        self.job, self.learner, self.frozen, self.rater = job, learner, frozen, rater
        self.collector, self.room = Collector(job.method, order, job.task.settings.batch_size), room_for(job.examples)
        self.base = sent(frozen.base, job.task.model.decoder, job.rollouts.apart) if job.rollouts.apart else frozen.base

    def copied(self, policy: Model) -> Model:
        """On the actors' devices, and safe from an update, which uses up the learner's weights."""
        decoder, apart = policy.decoder, self.job.rollouts.apart
        if apart is None:
            return policy.replace(params=resets.snapshot(decoder, policy.params))
        return policy.replace(params=sent(policy.params, decoder, apart), base=self.base, decoder=decoder.on(apart))

    def collect(self, state: State, policy: Model, step: int, update: Aside | None = None) -> Collected:
        """The batch that `step` trains on. `update` starts as soon as it need not compete for the devices."""
        job, host, start, apart = self.job, state.host, time.perf_counter(), self.job.rollouts.apart
        # With this, all that is read here of what an update changes has been read before one starts.
        kernels = host.state()
        if update and apart:
            update.start()
        with jax.default_device(apart.devices.flat[0]) if apart else contextlib.nullcontext():
            key, reference = step_key(job, step), self.frozen.reference
            actor, other = self._actor(host, step, policy, jax.random.split(key)[0], job.updates.routed), None
            actor.update = None if apart else update
            if reference and job.method.needs.samples_reference:
                other = self._actor(host, step, reference, jax.random.fold_in(key, 2), routes=False)
            if reference and job.method.needs.reference_can_run_early and not job.rollouts.lag:
                actor.ref_logp = functools.partial(self.learner.reference_logp, reference, whole=False)
            batch, sampled = self.collector.collect(host, kernels, actor, other, jax.random.fold_in(key, 3))
            scoring, occasion = actor.seconds_scoring + (other.seconds_scoring if other else 0), actor.occasion()
        usage = actor.sampler.usage
        del actor, other  # the decoding layout's memory goes to the update
        generating = time.perf_counter() - start - scoring - (update.waited if update else 0)
        tokens = int(sampled.lengths.sum())
        metrics: dict[str, Any] = self.rater.step(state.auxiliary["rater"], sampled, occasion) if self.rater else {}
        metrics |= batch_metrics(job.method, batch, sampled) | state_metrics({"prompts": host.prompts})
        metrics |= {"time/generate": generating, "time/score": scoring}
        if job.method.needs.rollout.samples:
            metrics["tokens_per_second/generate"] = tokens / generating
            metrics |= bandwidth_metrics(usage, job.rollouts.decoding, job.task.settings.log.peak_gbps)
        return Collected(batch, metrics, tokens)

    def _actor(self, host: HostState, step: int, model: Model, key: jax.Array, routes: bool) -> Actor:
        job, task, settings = self.job, self.job.task, self.job.task.settings
        return Actor(
            training_sampler(job, model, routes),
            task.training,
            job.group_size,
            key,
            trainer_state(job, host, step - 1),
            settings.seed,
            self.learner.limit,
            self.room,
            task.chat,
            task.judge,
            min((step - 1) / job.horizon, 1.0),
            task.max_prompt_tokens,
            exact=model,
            lag=step - 1 - host.step,
        )
