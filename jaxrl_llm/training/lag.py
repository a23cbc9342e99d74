"""Asynchronous rollouts: with `rollout.lag`, a step's update runs while a later step's batch is generated.

Step n trains on a batch from the weights of step n - 1 - lag, while the batch of step n + lag is collected.
"""

import dataclasses
import functools
import math
import time

from jaxrl_llm.errors import Error
from jaxrl_llm.models.model import Model
from jaxrl_llm.runs.checkpoint import read_sampler
from jaxrl_llm.runs.recovery import Unfinished
from jaxrl_llm.runs.state import COLLECTION_FIELDS
from jaxrl_llm.runtime import hosts
from jaxrl_llm.runtime.host_link import LinkBroken
from jaxrl_llm.storage import Location
from jaxrl_llm.training.reference import abstract_snapshot
from jaxrl_llm.training.rescue import Rescue, snapshot
from jaxrl_llm.training.step import Collected, Stages, StepResult


class LaggedSteps:
    """Runs a step's stages with the collection ahead of the update.

    Attributes:
        queue: The batches that are collected and not yet trained on, oldest first. Checkpoints store them.
        last_batch: The last step for which a batch is collected. A run with a folder may be extended later, and must
            then go on as if it had never stopped, so it collects past its last step.
    """

    def __init__(self, stages: Stages, queue: list[Collected], rescue: Rescue, output: Location | None) -> None:
        self.stages = stages
        self.queue = queue
        self.rescue = rescue
        self.output = output
        self.host = stages.host
        self.lag = stages.job.rollouts.lag
        self.last_batch = math.inf if output else stages.settings.steps

    def step(self) -> StepResult:
        """Train for one step on the oldest batch in the queue, and meanwhile collect a new batch."""
        stages = self.stages
        start = time.perf_counter()
        step = self.host.step + 1
        policy = stages.models.policy()
        if step + len(self.queue) <= self.last_batch:
            policy = stages.collector.copy_of(policy)
        while len(self.queue) < self.lag and step + len(self.queue) <= self.last_batch:
            self._enqueue(policy, step + len(self.queue))
        collected = self.queue.pop(0)
        if step + self.lag > self.last_batch:
            return stages.report(collected, stages.update(collected.batch), start)

        stages.run.model = policy  # A reward may have kept the run, and the update is about to use up its weights.
        kernels = self.host.kernels
        with hosts.BackgroundTask(
            functools.partial(stages.update, collected.batch), stages.learner.decoder.mesh
        ) as update:
            try:
                self._enqueue(policy, step + self.lag, update)
            except BaseException as error:
                # The weights from before the update are gone, so the step to save is this one.
                if self.output and update.succeeds() and not isinstance(error, LinkBroken):
                    lines = stages.report(collected, update.result(), start).lines
                    self.rescue.mark(dataclasses.replace(lines, kernels=kernels), stages.collector.weights_of(policy))
                raise
            learned = update.result()
        return stages.report(collected, learned, start)

    def collect_missing(self, unfinished: Unfinished) -> None:
        """Collect the batch whose failure ended the last launch, from the weights and the state that it had then."""
        if unfinished.kernels is None or self.output is None:
            return
        host = self.host
        step = host.step
        kernels = host.kernels
        policy = self.stages.models.policy()
        policy = policy.replace(params=read_sampler(self.output, step, abstract_snapshot(policy.decoder)))
        policy = self.stages.collector.copy_of(policy)

        host.step = step - 1
        host.kernels = unfinished.kernels
        self._enqueue(policy, step + self.lag)
        host.step = step
        host.kernels = kernels

    def _enqueue(self, policy: Model, step: int, update: hosts.BackgroundTask | None = None) -> None:
        """Collect the batch of `step`. If that fails, put back what it drew from the prompt source."""
        host = self.host
        steps = self.stages.settings.steps
        before = snapshot({name: getattr(host, name) for name in COLLECTION_FIELDS})
        try:
            self.queue.append(self.stages.collector.collect(policy, step, update))
        except BaseException as error:
            vars(host).update(before())
            if step <= steps or not isinstance(error, Error) or isinstance(error, LinkBroken):
                raise
            # Only a longer run would use this batch, so its failure must not cost this run its last step.
            self.last_batch = steps
            message = "The batch after the last step failed, so a longer run will sample it from newer weights: %s"
            hosts.warn(message, error)
