"""Batches in which no response got a score. They make no update, and several in a row stop the run."""

import collections
import logging

import numpy as np

from jaxrl_llm.errors import RewardError
from jaxrl_llm.methods.demands import declared
from jaxrl_llm.methods.method import Method
from jaxrl_llm.rewards.scoring import TrainerState
from jaxrl_llm.rollouts.batch import Batch

MOST_IN_A_ROW = 3


def has_no_score(method: Method, batch: Batch) -> bool:
    """Return whether the method learns from rewards and the batch has none. Every host gives the same answer.

    An update on such a batch would still move the weights, by the optimizer's momentum and by any penalty.
    """
    needs = declared(method)
    return bool(needs.scores or needs.rewards) and bool(np.isnan(batch.rewards).all())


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
