"""What the rewards reported beside their scores, as metrics and as columns of the logs."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrl_llm.rewards.logbook import numeric_means
from jaxrl_llm.rewards.scoring import Verdicts
from jaxrl_llm.rollouts.batch import Batch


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
