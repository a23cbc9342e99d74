"""Reading each held-out row's score from a run's evaluations.jsonl."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxrl_llm.report.run_logs import parse_line, step_of
from jaxrl_llm.runs.folder import EVALUATIONS, JsonObject, open_file
from jaxrl_llm.storage import Location


class Tally(NamedTuple):
    """A row's part in a metric, which is the sum of all the rows' totals over the sum of their weights."""

    total: float
    weight: float


class Row(NamedTuple):
    """One held-out row's results at one step."""

    set_name: str
    cluster: bytes  # Rows with the same prompt have the same cluster, and count as one observation.
    tallies: dict[str, Tally]  # By the metric's name without its "eval/" prefix.


Rows = Mapping[str, Row]  # By a text that identifies the row in every run that was evaluated on it.


def read_rows(run: Location, step: int) -> Rows:
    """Return the results of the rows that a run evaluated at `step`. There are none if it kept no results."""
    rows = {}
    with open_file(run / EVALUATIONS) as log:
        for line in log:
            record = parse_line(line) if step_of(line) == step else None
            if not record or record.get("dropped"):
                continue
            identity = str([record.get(key) for key in ("set", "row", "where")])
            # Each episode has its own seed, so episodes are independent even when their rows share a prompt.
            shared = identity if "messages" in record else record.get("prompt") or identity
            cluster = hashlib.sha256(ascii(shared).encode()).digest()
            rows[identity] = Row(str(record.get("set")), cluster, _tallies(record))
    return rows


def mean_of(rows: Rows, metric: str) -> float:
    """Return the metric over all the rows, or NaN if no row has it."""
    tallies = [row.tallies[metric] for row in rows.values() if metric in row.tallies]
    weight = sum(tally.weight for tally in tallies)
    return sum(tally.total for tally in tallies) / weight if weight else math.nan


def score_table(runs: Sequence[Rows], metric: str) -> np.ndarray | None:
    """Return [runs, clusters] scores on the rows that all the runs have, or None if there are too few such rows.

    A metric is a ratio of sums, in which rows may weigh differently. Each entry is the run's score plus the cluster's
    influence on that score (the delta method). So a run's entries average to its score, and scatter as its rows do.
    """
    shared = [identity for identity in runs[0] if all(identity in rows for rows in runs)]
    clusters, indices = np.unique([runs[0][identity].cluster.hex() for identity in shared], return_inverse=True)
    if len(clusters) < 2:
        return None
    table = []
    for rows in runs:
        tallies = np.array([rows[identity].tallies.get(metric, Tally(0, 0)) for identity in shared])
        totals, weights = (np.bincount(indices, column) for column in tallies.T)
        if not weights.any():
            return None
        score = totals.sum() / weights.sum()
        table.append(score + (totals - score * weights) / weights.mean())
    return np.array(table)


def _tallies(record: JsonObject) -> dict[str, Tally]:
    """Return a row's tallies. Its loss is the negative log-likelihood of its tokens, which is what SFT measures."""
    scores = record["scores"] if isinstance(record.get("scores"), dict) else {}
    tallies = {f"reward/{name}": _tally(values) for name, values in scores.items()}
    tallies["reward"] = _tally(record.get("rewards"))
    tallies["accuracy"] = _tally([record.get("accuracy")])
    tallies["loss"] = Tally(-_tally(record.get("logp")).total, _tally(record.get("lengths")).total)
    return tallies


def _tally(values: object) -> Tally:
    listed = values if isinstance(values, list) else []
    numbers = [value for value in listed if isinstance(value, int | float) and abs(value) < 1e100]
    return Tally(sum(numbers), len(numbers))
