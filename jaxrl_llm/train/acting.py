"""The actors' side of a step: sampling and scoring a batch, which with `rollout.lag` is a later step's."""

import contextlib
import dataclasses
import functools
import json
import time
from typing import Any, NamedTuple

import jax

from jaxrl_llm.data.examples import Order
from jaxrl_llm.hosts import Aside
from jaxrl_llm.methods import demands
from jaxrl_llm.models.model import Model
from jaxrl_llm.models.transfer import sent
from jaxrl_llm.rewards.scoring import TrainerState
from jaxrl_llm.rollouts.actor import Actor
from jaxrl_llm.rollouts.batch import Batch, room_for
from jaxrl_llm.sampler.generate import Sampler
from jaxrl_llm.train import resets
from jaxrl_llm.train.collect import Collector
from jaxrl_llm.train.job import Job
from jaxrl_llm.train.learner import Learner
from jaxrl_llm.train.metrics import bandwidth_metrics, batch_metrics, state_metrics
from jaxrl_llm.train.rater import RaterLearner
from jaxrl_llm.train.state import Frozen, HostState, State
from jaxrl_llm.train.surplus import restored, stored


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
            if reference and demands.samples_reference(job.method):
                other = self._actor(host, step, reference, jax.random.fold_in(key, 2), routes=False)
            if reference and demands.reference_can_run_early(job.method) and not job.rollouts.lag:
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
        if demands.declared(job.method).samples:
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
