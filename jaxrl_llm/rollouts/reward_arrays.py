"""What the rewards reported beside their scores, as metrics and as columns of the logs.

From the rewards' verdicts to a batch's arrays.
"""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrl_llm.rewards.reporting import numeric_means
from jaxrl_llm.rewards.response_text import step_ends
from jaxrl_llm.rewards.scoring import Verdicts
from jaxrl_llm.rewards.specification import Reward
from jaxrl_llm.rollouts.batch import Batch, turn_ends


def logged_array(found: Verdicts, shape: tuple[int, ...]) -> np.ndarray:
    """Return `Batch.logged`: for each response a JSON object with keys LABEL/NAME, or "" if nothing was reported."""
    texts = []
    for verdicts in zip(*found.values(), strict=True):
        pairs = zip(found, verdicts, strict=True)
        row = {f"{label}/{name}": x for label, verdict in pairs for name, x in (verdict.logged or {}).items()}
        texts.append(json.dumps(row, sort_keys=True) if row else "")
    return np.array(texts, str).reshape(shape)


def logged_means(batches: Sequence[Batch]) -> dict[str, float]:
    """Return the metrics `reward/LABEL/NAME`, for the values that are numbers."""
    texts = (text for batch in batches if batch.logged is not None for text in batch.logged.ravel())
    return {f"reward/{name}": mean for name, mean in numeric_means(map(json.loads, filter(None, texts))).items()}


def logged_columns(batch: Batch, group: int) -> dict[str, Any]:
    """Return the field `logged` of a group's line in samples.jsonl, or no field if nothing was reported."""
    return {} if batch.logged is None else logged_field(batch.logged[group].tolist())


def logged_field(texts: Sequence[str]) -> dict[str, Any]:
    """Return the field `logged` for some responses: under each name, a list with a value for each response."""
    rows = [json.loads(text or "{}") for text in texts]
    names = dict.fromkeys(name for row in rows for name in row)
    return {"logged": {name: [row.get(name) for row in rows] for name in names}} if names else {}


def mean(values: np.ndarray) -> float:
    """Over those that are not NaN."""
    present = values[~np.isnan(values)]
    return float(present.mean(dtype=np.float64)) if present.size else float("nan")


def response_metrics(batches: list[Batch]) -> dict[str, float]:
    """Those that training and evaluation share."""

    def joined(arrays: Any) -> np.ndarray:
        return np.concatenate([array.ravel() for array in arrays])

    rewards = joined(batch.rewards for batch in batches)
    notes = ((name, joined(batch.notes[name] for batch in batches).tolist()) for name in batches[0].notes)
    return {
        "reward": mean(rewards),
        **{f"reward/{name}": mean(joined(batch.scores[name] for batch in batches)) for name in batches[0].scores},
        **logged_means(batches),
        **{f"reward/{name}/{note}": n for name, own in notes for note, n in sorted(Counter(own).items()) if note},
        **{
            f"rollout/{name}": mean(joined(b.metrics[name] for b in batches).astype(float))
            for name in batches[0].metrics
        },
        "unscored": int(np.isnan(rewards).sum()),
        "completion_length": mean(joined(batch.lengths for batch in batches)),
        "truncated": mean(joined(batch.truncated for batch in batches)),
    }


def spread(batch: Batch) -> np.ndarray:
    """[P] whether a group's rewards differ."""
    return np.fmax.reduce(batch.rewards, -1) > np.fmin.reduce(batch.rewards, -1)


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
