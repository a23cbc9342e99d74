"""Presents an evaluation: as a table or headline figures for a person, and as a results file outside a run."""

import math
import os
import re
import secrets
import tempfile
import time
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from jaxrl_llm.errors import ConfigError, Error, summary
from jaxrl_llm.evaluation.results import Evaluation, prefixes
from jaxrl_llm.evaluation.task import MAX_ROWS_COUNTED
from jaxrl_llm.runs import folder
from jaxrl_llm.runs.folder import INTERVAL_SUFFIXES
from jaxrl_llm.storage import Location, bucket, locate

_MULTI_SAMPLE_METRIC = re.compile(r"(pass|majority|best)@\d+")
# The label and the number format of each metric whose wording does not depend on the rewards.
_FIXED_WORDING = {
    "loss": ("loss", ".4g"),
    "accuracy": ("accuracy", ".1%"),
    "token_accuracy": ("token accuracy", ".1%"),
    "margin": ("margin", ".4g"),
    "score/chosen": ("chosen score", ".4g"),
    "score/rejected": ("rejected score", ".4g"),
    "logp/chosen": ("chosen log-prob", ".4g"),
    "logp/rejected": ("rejected log-prob", ".4g"),
    "win_rate": ("win rate", ".1%"),
    "ties": ("ties", ".1%"),
}
_HEADLINES = ("loss", "accuracy", "token_accuracy", "reward", "pass", "majority", "best", "rival_reward", "win_rate")
# The label of each metric that counts what an evaluation left out.
_LEFT_OUT = {
    "unscored": "Responses with no reward, left out",
    "undecided": "Duels with no verdict, left out",
    "dropped": "Rows dropped as too long or of no use",
    "beyond_limit": "Rows beyond eval.limit",
}


def default_file(model: str) -> str:
    """Return a name for a results file, outside any run folder. A random suffix keeps concurrent evaluations apart."""
    name = "-".join(re.findall(r"[\w-]+", "/".join(Path(model).parts[-2:])))[-80:]
    return f"evals/{name}_{time.strftime('%Y%m%d-%H%M%S')}_{secrets.token_hex(2)}.jsonl"


def check_file(name: str | os.PathLike[str]) -> Location:
    """Return the location of a results file. Raise `ConfigError` unless the file is new and can be written.

    The trial write leaves nothing behind.
    """
    if not isinstance(name, str | os.PathLike) or not os.fspath(name).endswith(".jsonl"):
        raise ConfigError(f"into is {name!r}. Name a file that ends in .jsonl.")
    path = locate(name)
    if path.name in (*folder.LOGS, folder.EVALUATIONS):
        raise ConfigError(f"into is {name}, but a run would take {path.name} for its own log. Choose another name.")
    if path.exists():
        raise ConfigError(f"{name} exists already. Remove it, or name another file for the results.")
    if not isinstance(path, Path):
        with bucket.writing(path):
            probe = path.parent / f".{path.name}.probe"
            bucket.write(probe, b"")
            bucket.remove(probe)
        return path
    try:
        tempfile.TemporaryFile(dir=next(parent for parent in path.parents if parent.exists())).close()
    except OSError as error:
        raise ConfigError(
            f"{name} cannot be written ({error.strerror}). Name another file for the results, with --into (into=)."
        ) from None
    return path


def write_file(path: Location, evaluation: Evaluation) -> None:
    """Write each row's result. If that fails, the error includes the metrics, which may have taken hours."""
    lines = ((folder.json_line(row) + "\n").encode() for row in evaluation.rows)
    try:
        if isinstance(path, Path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as file:
                file.writelines(lines)
        else:
            bucket.write(path, b"".join(lines))
    except Exception as error:  # The errors of the buckets' clients share no base class.
        metrics = folder.json_line(evaluation.metrics)
        raise Error(f"The results could not be written to {path} ({summary(error)}). The metrics: {metrics}") from error


class Figure(NamedTuple):
    """One metric, formatted for a person."""

    label: str
    value: str
    interval: str  # Empty if the metric has no interval.


def figures(metrics: Mapping[str, float], accuracies: Collection[str], prefix: str = "eval/") -> dict[str, Figure]:
    """Return the main metrics, by their names without the prefix. A mean of zeros and ones is called an accuracy."""
    values = {name.removeprefix(prefix): value for name, value in metrics.items() if name.startswith(prefix)}
    reward_names = [name for name in values if name.startswith("reward/") and name + INTERVAL_SUFFIXES[0] in values]
    shown = {}
    for name, value in values.items():
        wording = _wording(name, reward_names, accuracies)
        if wording:
            label, style = wording
            low, high = (values.get(name + end, math.nan) for end in INTERVAL_SUFFIXES)
            interval = "" if math.isnan(low) else f"{low:{style}} to {high:{style}}"
            shown[name] = Figure(label, "none" if math.isnan(value) else format(value, style), interval)
    return shown


def _wording(name: str, reward_names: list[str], accuracies: Collection[str]) -> tuple[str, str] | None:
    """Return a metric's label and number format, or None if the metric is not shown."""
    total_is_accuracy = "reward" in accuracies
    total_label, total_style = ("accuracy", ".1%") if total_is_accuracy else ("reward", ".4g")
    if name == "reward":
        return total_label, total_style
    if name.startswith("rival_reward"):
        own = _wording(name.removeprefix("rival_"), reward_names, accuracies)
        if own is None:
            return None
        label, style = own
        return f"rival's {label}", style
    # A run's only reward would repeat the total, unless just one of the two is an accuracy.
    if name in reward_names and (len(reward_names) > 1 or (name in accuracies) != total_is_accuracy):
        reward = name.removeprefix("reward/")
        return (f"accuracy by {reward}", ".1%") if name in accuracies else (f"reward by {reward}", ".4g")
    if _MULTI_SAMPLE_METRIC.fullmatch(name):
        return name, ".1%" if name.startswith("pass@") else total_style
    return _FIXED_WORDING.get(name)


def headlines(metrics: Mapping[str, float], accuracies: Collection[str]) -> list[Figure]:
    """Return the few figures that fit on one line. Of pass@k, only the largest k is included."""
    kinds = {name.partition("@")[0]: figure for name, figure in figures(metrics, accuracies).items()}
    return [kinds[kind] for kind in _HEADLINES if kind in kinds]


def table(evaluation: Evaluation) -> str:
    """Return a text table of the figures, with their intervals and metric names, and of what was left out."""
    sets = list(dict.fromkeys(row["set"] for row in evaluation.rows))
    blocks = []
    for prefix, names in prefixes(sets).items():
        if len(sets) == 1:
            title = "Held out"
        elif len(names) > 1:
            title = "All sets"
        else:
            title = names[0]
        blocks.append(_table_block(evaluation, prefix, title))
    return "\n\n".join(blocks)


def _table_block(evaluation: Evaluation, prefix: str, title: str) -> str:
    """Return the part of the table for the metrics under one prefix."""
    metrics = evaluation.metrics
    count = metrics[prefix + "count"]
    cells = [(f"{title}: {count:,} {'row' if count == 1 else 'rows'}", "", "95% interval", "metric")]
    for name, figure in figures(metrics, evaluation.accuracies, prefix).items():
        cells.append((f"  {figure.label}", figure.value, figure.interval, prefix + name))
    widths = [max(len(row[column]) for row in cells) for column in range(3)]
    lines = [
        f"{label:<{widths[0]}}  {value:>{widths[1]}}  {interval:<{widths[2]}}  {metric}"
        for label, value, interval, metric in cells
    ]
    truncated = metrics.get(prefix + "truncated")
    if truncated:
        lines.append(f"  Responses cut off before their end: {truncated:.1%}")
    for name, label in _LEFT_OUT.items():
        left_out = metrics.get(prefix + name)
        if left_out:
            suffix = " or more" if name == "beyond_limit" and left_out >= MAX_ROWS_COUNTED else ""
            lines.append(f"  {label}: {left_out:,}{suffix}")
    return "\n".join(lines)
