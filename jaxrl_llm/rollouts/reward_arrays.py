"""This module turns the rewards' verdicts into a batch's arrays, and those arrays into metrics and log fields.

In shapes, `P` is prompts, `G` is responses per prompt and `T` is tokens.
"""

import json
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from jaxrl_llm.data.readers import Tokenizer
from jaxrl_llm.rewards.reporting import numeric_means
from jaxrl_llm.rewards.response_text import step_ends
from jaxrl_llm.rewards.scoring import RewardResults
from jaxrl_llm.rewards.specification import Reward
from jaxrl_llm.rollouts.batch import Batch, turn_ends

type LoggedField = dict[str, dict[str, list[object]]]  # This is {"logged": {name: one value per response}}, or {}.


def with_verdicts(batch: Batch, rewards: Sequence[Reward], verdicts: RewardResults, tokenizer: Tokenizer) -> Batch:
    """Return the batch with each reward's scores and their weighted sum.

    The sum is NaN if no reward applied to the response, or if a failure left the response without a score that it
    should have had. Rewards of weight 0 are ignored in both cases.
    """
    shape = batch.keep.shape
    weights = tuple(reward.weight for reward in rewards)
    scores = {}
    notes = {}
    for reward in rewards:
        scores[reward.name] = np.array([verdict.score for verdict in verdicts[reward.name]], float).reshape(shape)
        notes[reward.name] = np.array([verdict.note for verdict in verdicts[reward.name]], str).reshape(shape)

    weighted = np.stack([weight * score for weight, score in zip(weights, scores.values(), strict=True)])
    counted = [reward.name for reward in rewards if reward.counts]
    failed = np.any([np.isnan(scores[name]) & (notes[name] != "") for name in counted], 0)
    none_applied = np.isnan(weighted[np.array(weights) != 0]).all(0)
    total = np.where(failed | none_applied, np.nan, np.nansum(weighted, 0)).astype(np.float32)

    all_pairwise = all(reward.pairwise for reward in rewards if reward.weight) and sum(weights) > 0
    batch = batch.replace(
        rewards=total,
        scores=scores,
        notes=notes,
        score_weights=weights,
        win_rate=total / np.float32(sum(weights)) if all_pairwise else None,
        logged=_logged_array(verdicts, shape),
    )
    stepwise = [reward for reward in rewards if reward.stepwise and reward.weight]
    return _with_step_rewards(batch, stepwise, verdicts, tokenizer) if stepwise else batch


def response_metrics(batches: list[Batch]) -> dict[str, float]:
    """Return the metrics of rewards and responses that both training and evaluation log."""
    rewards = _flatten(batch.rewards for batch in batches)
    metrics = {"reward": mean(rewards)}
    for name in batches[0].scores:
        metrics[f"reward/{name}"] = mean(_flatten(batch.scores[name] for batch in batches))
    metrics |= _logged_means(batches)
    for name in batches[0].notes:
        counts = Counter(_flatten(batch.notes[name] for batch in batches).tolist())
        metrics |= {f"reward/{name}/{note}": count for note, count in sorted(counts.items()) if note}
    for name in batches[0].metrics:
        metrics[f"rollout/{name}"] = mean(_flatten(batch.metrics[name] for batch in batches).astype(float))
    metrics["unscored"] = int(np.isnan(rewards).sum())
    metrics["completion_length"] = mean(_flatten(batch.lengths for batch in batches))
    metrics["truncated"] = mean(_flatten(batch.truncated for batch in batches))
    return metrics


def mean(values: np.ndarray) -> float:
    """Return the mean of the values that are not NaN, or NaN if there are none."""
    present = values[~np.isnan(values)]
    return float(present.mean(dtype=np.float64)) if present.size else float("nan")


def has_reward_variance(batch: Batch) -> np.ndarray:
    """Return a [P] mask of the groups whose rewards are not all equal, ignoring NaN."""
    return np.fmax.reduce(batch.rewards, -1) > np.fmin.reduce(batch.rewards, -1)


def logged_columns(batch: Batch, group: int) -> LoggedField:
    """Return the field `logged` of a group's line in samples.jsonl, or no field if nothing was reported."""
    return {} if batch.logged is None else logged_field(batch.logged[group].tolist())


def logged_field(texts: Sequence[str]) -> LoggedField:
    """Return the field `logged` for some entries of `Batch.logged`, with a list of values under each name."""
    rows = [json.loads(text or "{}") for text in texts]
    names = dict.fromkeys(name for row in rows for name in row)
    return {"logged": {name: [row.get(name) for row in rows] for name in names}} if names else {}


def _logged_array(verdicts: RewardResults, shape: tuple[int, ...]) -> np.ndarray:
    """Return `Batch.logged` [P, G]: JSON objects with keys LABEL/NAME, or "" where nothing was reported."""
    texts = []
    for response_verdicts in zip(*verdicts.values(), strict=True):
        row: dict[str, object] = {}
        for label, verdict in zip(verdicts, response_verdicts, strict=True):
            row |= {f"{label}/{name}": value for name, value in (verdict.logged or {}).items()}
        texts.append(json.dumps(row, sort_keys=True) if row else "")
    return np.array(texts, str).reshape(shape)


def _logged_means(batches: Sequence[Batch]) -> dict[str, float]:
    """Return the metrics `reward/LABEL/NAME`, for the reported values that are numbers."""
    texts = (text for batch in batches if batch.logged is not None for text in batch.logged.ravel())
    means = numeric_means(json.loads(text) for text in texts if text)
    return {f"reward/{name}": value for name, value in means.items()}


def _flatten(arrays: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate([array.ravel() for array in arrays])


def _with_step_rewards(batch: Batch, rewards: list[Reward], verdicts: RewardResults, tokenizer: Tokenizer) -> Batch:
    """Return the batch with each step's score placed on the step's last token. In an episode, a step is a turn."""
    step_rewards = np.zeros(batch.tokens.shape, np.float32)
    is_step_end = np.zeros(batch.tokens.shape, bool)
    is_turn_end = turn_ends(batch.origin, batch.extras["turns"]) if batch.episodes else None
    for reward in rewards:
        for ((p, g), length), verdict in zip(np.ndenumerate(batch.lengths), verdicts[reward.name], strict=True):
            if not verdict.steps or not length or np.isnan(verdict.score):
                continue
            if is_turn_end is None:
                ids = batch.tokens[p, g, :length].tolist()
                ends = step_ends(tokenizer, ids, batch.responses[p][g], reward.separator)
            else:
                ends = np.flatnonzero(is_turn_end[p, g]).tolist()
            np.add.at(step_rewards[p, g], ends, reward.weight * np.array(verdict.steps))
            is_step_end[p, g, ends] = True
    return batch.replace(step_rewards=step_rewards, step_ends=is_step_end)
