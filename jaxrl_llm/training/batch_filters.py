"""What happens to groups that give no learning signal.

Dynamic sampling (the method's `refill`) replaces such groups with groups for new prompts. A batch in which no response
got a score makes no update, and several such batches in a row stop the run.
"""

import collections
import logging
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import Array

from jaxrl_llm.data.examples import Example
from jaxrl_llm.errors import RewardError
from jaxrl_llm.methods.method import Method
from jaxrl_llm.rewards.scoring import TrainerState
from jaxrl_llm.rollouts.batch import Batch, join
from jaxrl_llm.rollouts.batch_storage import batch_from_json, batch_to_json
from jaxrl_llm.rollouts.reward_arrays import has_reward_variance
from jaxrl_llm.runs.state import HostState
from jaxrl_llm.training.actors import Actors

MOST_UNSCORED_IN_A_ROW = 3


class DynamicSampling:
    """Samples rounds of prompts until enough groups are useful."""

    def __init__(self, method: Method, examples: Sequence[Example]) -> None:
        self.method = method
        self.examples = examples
        self._warned = False

    def fill(
        self, host: HostState, actors: Actors, sample_round: Callable[[Actors, Array], Batch]
    ) -> tuple[Batch, Batch]:
        """Return the batch to train on, and all that was sampled for it. Without `refill`, both are one round."""
        sampled = sample_round(actors, actors.key)
        refill = self.method.refill
        if refill is None:
            return sampled, sampled

        size = len(sampled.examples)
        wanted = refill.share * size
        carried = self._carried_over(host, sampled, actors.policy.progress)
        carried_groups = len(carried.examples) if carried else 0
        for number in range(1, refill.rounds):
            if carried_groups + self._is_useful(sampled).sum() >= wanted:
                break
            sampled = join([sampled, sample_round(actors, jax.random.fold_in(actors.key, number))])

        candidates = sampled.replace(metrics={})  # Metrics are logged from `sampled`, and are never carried over.
        if carried:
            candidates = join([carried, candidates])
        useful = self._is_useful(candidates)
        if useful.sum() < wanted:
            self._warn_once(actors.policy.trainer_state.global_step + 1, useful)
        if refill.carry:
            spare = np.flatnonzero(useful)[size:]
            host.surplus = batch_to_json(_with_ids_from_zero(candidates.take(spare))) if spare.size else None
            carried_metric = {"carried": np.full(len(sampled.examples), carried_groups)}
            sampled = sampled.replace(metrics=sampled.metrics | carried_metric)

        useful_first = np.argsort(~useful, kind="stable")
        return candidates.take(np.sort(useful_first[:size])), sampled

    def _carried_over(self, host: HostState, sampled: Batch, progress: float) -> Batch | None:
        """Return the useful groups that the last step had no room for, in a form that joins with `sampled`."""
        if not host.surplus:
            return None
        carried = batch_from_json(host.surplus, self.examples).replace(progress=progress)
        if carried.logged is None and sampled.logged is not None:  # A checkpoint need not hold this field.
            carried = carried.replace(logged=np.full(carried.keep.shape, ""))
        return carried

    def _is_useful(self, batch: Batch) -> np.ndarray:
        """Return [P] whether `select` keeps any of each group or, with no `select`, whether its rewards differ."""
        return batch.keep.any(-1) & (bool(self.method.select) | has_reward_variance(batch))

    def _warn_once(self, step: int, useful: np.ndarray) -> None:
        if self._warned:
            return
        self._warned = True
        logging.getLogger(__name__).warning(
            "Step %d: only %d of %d groups gave a signal, so it trains on fewer than batch_size. The prompts may "
            "be too easy or too hard; method.refill.rounds limits the search. `kept` is logged each step.",
            step,
            useful.sum(),
            len(useful),
        )


class UnscoredBatches:
    """Counts the batches without a score since the last batch that had one.

    The count is not saved, so a run that it stopped gets a fresh start when it is resumed.
    """

    def __init__(self, method: Method) -> None:
        self.method = method
        self.in_a_row = 0

    def observe(self, batch: Batch, progress: TrainerState) -> None:
        """Raise `RewardError` if this batch is one too many, or if it is the run's last and none has had a score."""
        if not has_no_score(self.method, batch):
            self.in_a_row = 0
            return
        self.in_a_row += 1
        step = progress.global_step + 1
        if self.in_a_row >= MOST_UNSCORED_IN_A_ROW or self.in_a_row == step == progress.max_steps:
            steps = f"step {step}" if self.in_a_row == 1 else f"steps {step - self.in_a_row + 1} to {step}"
            raise RewardError(
                f"No response got a score in {steps}, so there is nothing to learn from: {_causes(batch)}. "
                "Fix the reward or its judge, and run the same command again to resume."
            )
        message = "Step %d makes no update, since no response got a score: %s."
        logging.getLogger(__name__).warning(message, step, _causes(batch))


def has_no_score(method: Method, batch: Batch) -> bool:
    """Return whether the method learns from rewards and the batch has none. Every host gives the same answer.

    An update on such a batch would still move the weights, by the optimizer's momentum and by any penalty.
    """
    rollout = method.needs.rollout
    return bool(rollout.scores or rollout.own_rewards) and bool(np.isnan(batch.rewards).all())


def _causes(batch: Batch) -> str:
    """Return what each reward that gave no score gave instead."""
    causes = []
    for name, scores in batch.scores.items():
        missing = np.isnan(scores)
        if not missing.any():
            continue
        notes = batch.notes[name][missing].tolist() if name in batch.notes else [""]
        note = collections.Counter(notes).most_common(1)[0][0]
        causes.append(f"reward {name} failed with {note!r}" if note else f"reward {name} returned None or NaN")
    return ", and ".join(causes) or "every reward is NaN"


def _with_ids_from_zero(batch: Batch) -> Batch:
    """Return the batch with its `group_ids` counted from 0 again, since they would grow with every carry."""
    ids = np.unique(batch.group_ids, return_inverse=True)[1].reshape(batch.group_ids.shape)
    return batch.replace(group_ids=ids.astype(np.int32))
