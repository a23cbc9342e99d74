"""Held-out loss and preference accuracy, for a run that has no reward."""

from typing import Any

import jax
import numpy as np

from jaxrl_llm.data.examples import Example, Order
from jaxrl_llm.evaluation.results import Evaluation, Result, summarised
from jaxrl_llm.evaluation.task import Task
from jaxrl_llm.kernels import token_mean
from jaxrl_llm.methods.derived import derive
from jaxrl_llm.methods.loss import preferences_by_row
from jaxrl_llm.models.model import Model
from jaxrl_llm.models.token_outputs import Outputs
from jaxrl_llm.rewards.scoring import TrainerState
from jaxrl_llm.rollouts.actor import Actor
from jaxrl_llm.rollouts.batch import Batch, room_for
from jaxrl_llm.runs.state import Frozen, State
from jaxrl_llm.sampler.generate import Sampler
from jaxrl_llm.training.gradient import kernel_outputs
from jaxrl_llm.training.learner import Learner
from jaxrl_llm.training.reference import Remembered, filled, only_first


class HeldOutLoss:
    """The method's loss is taken over batches of `eval.batch_size`, and the rest row by row."""

    def __init__(self, task: Task, learner: Learner, group_size: int) -> None:
        learner = learner.for_evaluation(max(e.length for examples in task.eval_sets.values() for e in examples))
        self.task, self.learner, self.group_size = task, learner, group_size
        self.size = min(task.settings.eval.batch_size, max(map(len, task.eval_sets.values())))
        self.rooms = {name: room_for(examples) for name, examples in task.eval_sets.items()}
        self.remembered = {n: Remembered(learner, Order(e, False, 0), self.size) for n, e in task.eval_sets.items()}
        self._measure = jax.jit(self._measured, out_shardings=learner.gradient.whole)

    def __call__(self, model: Model, state: State, frozen: Frozen, progress: TrainerState) -> Evaluation:
        task, method, size = self.task, self.learner.method, self.size
        key, sampler = jax.random.fold_in(jax.random.key(task.settings.seed), 0), Sampler(model, task.sampling)
        results: dict[str, list[Result]] = {name: [] for name in task.eval_sets}
        losses: dict[str, list[tuple[dict[str, Any], int]]] = {name: [] for name in task.eval_sets}
        for name, examples in task.eval_sets.items():
            actor = Actor(sampler, task.scorer, self.group_size, key, progress, room=self.rooms[name], chat=task.chat)
            for chunk in (examples[at : at + size] for at in range(0, len(examples), size)):
                batch = only_first(method.rollout(actor, filled(chunk, size)), len(chunk))
                read = self.learner.read(state, frozen, self.remembered[name](frozen.reference, batch), key)
                metrics, by_response, by_row = jax.device_get(self._measure(*read))
                weight = int(batch.mask[: len(chunk)].sum()) if method.weights is token_mean else len(chunk)
                losses[name].append((metrics, weight))
                results[name] += [_result(e, batch, p, by_response, by_row) for p, e in enumerate(chunk)]
        return summarised(task, results, lambda names: _averaged([each for name in names for each in losses[name]]))

    def forget(self) -> None:
        """The reference has changed."""
        for each in self.remembered.values():
            each.logp.clear()

    def _measured(self, view: Outputs, arrays: dict[str, Any]) -> tuple[dict[str, Any], ...]:
        """The batch's metrics, each response's figures, and each row's."""
        method = self.learner.method
        known = derive(method, kernel_outputs(view) | arrays)
        by_response = {} if self.task.model.decoder.classifies else {"logp": known["logp"].sum(-1)}
        by_response |= {"model_scores": known["score"]} if "score" in known else {}
        return self.learner.gradient.measure(view, arrays), by_response, preferences_by_row(known, method.heads)


def _result(example: Example, batch: Batch, p: int, by_response: dict[str, Any], by_row: dict[str, Any]) -> Result:
    kept = np.flatnonzero(batch.keep[p])
    record: dict[str, Any] = {"responses": [batch.responses[p][g] for g in kept]}
    columns = {"rewards": batch.rewards[p], "lengths": batch.mask[p].sum(-1)} | {
        n: x[p] for n, x in by_response.items()
    }
    record |= {name: x[kept].tolist() for name, x in columns.items()}
    own = {name: (float(x[p]), int(counts[p])) for name, (x, counts) in by_row.items()}
    record |= {name: x if count else None for name, (x, count) in own.items() if name != "score"}
    return Result(example, record, {name: (x * count, count) for name, (x, count) in own.items()})


def _averaged(batches: list[tuple[dict[str, Any], int]]) -> dict[str, float]:
    metrics = {}
    for name in dict.fromkeys(name for found, _ in batches for name in found):
        values, weights = zip(
            *((float(found[name]), weight) for found, weight in batches if name in found), strict=True
        )
        metrics[name] = float(np.average(values, weights=weights))
    return metrics
