"""Training the starting model for one step on a fixed batch, under any variant of a method, to see its gradient.

Axes: P prompts, G responses per prompt, T tokens.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import numpy as np

from jaxrl_llm.errors import RewardError
from jaxrl_llm.experiments.attribution import GradientResult, intercept_gradients, loss_slopes, over_batch
from jaxrl_llm.methods.method import Method
from jaxrl_llm.methods.selection_and_shaping import select_responses
from jaxrl_llm.models.passes import MinibatchPass
from jaxrl_llm.models.token_outputs import Outputs
from jaxrl_llm.rollouts.batch import Batch
from jaxrl_llm.runtime import hosts
from jaxrl_llm.training.actors import step_key
from jaxrl_llm.training.batch_filters import has_no_score
from jaxrl_llm.training.gradient import Gradient
from jaxrl_llm.training.job import Job
from jaxrl_llm.training.loop import in_memory, make_learner
from jaxrl_llm.training.minibatches import Arrays, Updates
from jaxrl_llm.training.run_models import RunModels


class Trial(NamedTuple):
    """The means over one step's updates.

    Attributes:
        slopes: The loss's derivative [P, G, T] with respect to each of the networks' outputs.
        gradient: Each array of the policy's gradient, in host memory. It is empty unless it was asked for.
    """

    slopes: dict[str, np.ndarray]
    gradient: list[np.ndarray]


def first_batch(job: Job) -> Batch:
    """Return the scored batch of the job's first step, before its method drops or pairs any response."""
    job = dataclasses.replace(job, method=job.method.replace(select=(), refill=None, paired=False), auxiliary_models=())
    with in_memory(job, None) as loop:
        batch = loop.stages.collector.collect(loop.models.policy(), 1).batch
    if has_no_score(job.method, batch):
        raise RewardError("No response in the batch got a score, so it has no gradient. Fix the reward or its judge.")
    return batch


def try_method(job: Job, method: Method, updates: Updates, batch: Batch, with_gradient: bool) -> Trial:
    """Take a real step on the batch, from the starting model, with `method` and `updates` in place of the job's."""
    reference = (job.reference or job.task.model) if method.needs.reference else None
    job = dataclasses.replace(job, method=method, updates=updates, reference=reference, auxiliary_models=())
    learner = make_learner(job)
    models = RunModels(job, None, learner)
    models.state.host.step = method.critic.warmup if method.critic else 0  # The policy learns only after that.
    slopes_by_update = []
    total: list[np.ndarray] = []

    def take(gradient: Gradient, nets: list[MinibatchPass], view: Outputs, arrays: Arrays, _: bool) -> GradientResult:
        """Take the gradient in two passes, whose programs every variant shares."""
        for net in nets:
            view = net.forward(view)
        slopes = loss_slopes(gradient, view, arrays)
        slopes_by_update.append(slopes)
        is_needed = with_gradient or len(slopes_by_update) < updates.count
        grads = [net.pull(view, slopes)[0] if is_needed else net.zeros() for net in nets]
        if with_gradient:
            leaves = [hosts.fetch(leaf) / updates.count for leaf in jax.tree.leaves(grads[0].params)]
            total[:] = [old + new for old, new in zip(total, leaves, strict=True)] if total else leaves
        return grads, view, gradient.measure(*hosts.place((view, gradient.without_unread(arrays)), gradient.whole))

    intercept_gradients(learner, take)
    key = step_key(job, 1)
    selected, places = _selected(method, batch, {"key": jax.random.fold_in(key, 3), "state": models.state.host.state()})
    learner.step(models.state, models.frozen, selected, jax.random.split(key)[1])

    slopes = {}
    for name in slopes_by_update[0]:
        slopes[name] = np.zeros(batch.tokens.shape)
        of_selected = over_batch(updates, [slopes[name] for slopes in slopes_by_update])
        np.add.at(slopes[name], (np.arange(len(places))[:, None], places), of_selected)
    return Trial(slopes, total)


def _selected(method: Method, batch: Batch, inputs: Arrays) -> tuple[Batch, np.ndarray]:
    """Return the batch as the method would train on it, and [P, G] the place that each response had in its group."""
    flags = jax.jit(functools.partial(select_responses, method))(batch.arrays(method.needs.columns) | inputs)
    batch = batch.replace(**jax.device_get(flags))
    places = np.indices(batch.keep.shape)[1, ...]
    if not method.paired:
        return batch, places
    return batch.best_and_worst(), batch.replace(group_ids=places).best_and_worst().group_ids
