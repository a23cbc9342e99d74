"""From the rewards' verdicts to a batch's arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrl_llm.rewards.entries import Reward
from jaxrl_llm.rewards.scoring import Verdicts
from jaxrl_llm.rewards.steps import step_ends
from jaxrl_llm.rollouts.batch import Batch, turn_ends
from jaxrl_llm.rollouts.logged import logged_array


def with_verdicts(batch: Batch, rewards: Sequence[Reward], found: Verdicts, tokenizer: Any) -> Batch:
    """Return the batch with its scores and their weighted sum.

    A response has no reward if none applied to it, or if a failure left it without a score that it should have had.
    A reward of weight 0 has no say in either.
    """
    shape, weights = batch.keep.shape, tuple(reward.weight for reward in rewards)
    scores = {r.name: np.array([v.score for v in found[r.name]], float).reshape(shape) for r in rewards}
    notes = {r.name: np.array([v.note for v in found[r.name]], str).reshape(shape) for r in rewards}
    weighted = np.stack([weight * own for weight, own in zip(weights, scores.values(), strict=True)])
    failed = np.any([np.isnan(scores[r.name]) & (notes[r.name] != "") for r in rewards if r.counts], 0)
    none = failed | np.isnan(weighted[np.array(weights) != 0]).all(0)
    total = np.where(none, np.nan, np.nansum(weighted, 0)).astype(np.float32)
    judged = all(reward.pairwise for reward in rewards if reward.weight) and sum(weights) > 0
    win_rate = total / np.float32(sum(weights)) if judged else None
    batch = batch.replace(rewards=total, scores=scores, notes=notes, score_weights=weights, win_rate=win_rate)
    batch = batch.replace(logged=logged_array(found, shape))
    stepwise = [reward for reward in rewards if reward.stepwise and reward.weight]
    return _with_steps(batch, stepwise, found, tokenizer) if stepwise else batch


def _with_steps(batch: Batch, rewards: list[Reward], found: Verdicts, tokenizer: Any) -> Batch:
    placed, ends = np.zeros(batch.tokens.shape, np.float32), np.zeros(batch.tokens.shape, bool)
    of_turns = turn_ends(batch.origin, batch.extras["turns"]) if batch.episodes else None
    for reward in rewards:
        for ((p, g), length), (score, _, steps, _) in zip(
            np.ndenumerate(batch.lengths), found[reward.name], strict=True
        ):
            if steps and length and not np.isnan(score):
                if of_turns is None:
                    ids = batch.tokens[p, g, :length].tolist()
                    places = step_ends(tokenizer, ids, batch.responses[p][g], reward.separator)
                else:
                    places = np.flatnonzero(of_turns[p, g]).tolist()
                np.add.at(placed[p, g], places, reward.weight * np.array(steps))
                ends[p, g, places] = True
    return batch.replace(step_rewards=placed, step_ends=ends)
