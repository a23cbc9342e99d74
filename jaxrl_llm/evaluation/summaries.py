"""The file of each row's result, outside a run.

An evaluation in words, for a person.
"""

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
from jaxrl_llm.evaluation.task import MOST_COUNTED
from jaxrl_llm.runs import folder
from jaxrl_llm.runs.folder import ENDS
from jaxrl_llm.storage import Location, bucket, locate


def default_file(model: str) -> str:
    """Outside any run's folder, and of its own even if many evaluations start at once."""
    name = "-".join(re.findall(r"[\w-]+", "/".join(Path(model).parts[-2:])))[-80:]
    return f"evals/{name}_{time.strftime('%Y%m%d-%H%M%S')}_{secrets.token_hex(2)}.jsonl"


def check_file(name: str | os.PathLike[str]) -> Location:
    """It must be new, and its place must take a file. Nothing is left there."""
    if not isinstance(name, str | os.PathLike) or not os.fspath(name).endswith(".jsonl"):
        raise ConfigError(f"into is {name!r}. Name a file that ends in .jsonl.")
    if (path := locate(name)).name in (*folder.LOGS, folder.EVALUATIONS):
        raise ConfigError(f"into is {name}, but a run would take {path.name} for its own log. Choose another name.")
    if path.exists():
        raise ConfigError(f"{name} exists already. Remove it, or name another file for the results.")
    if not isinstance(path, Path):
        with bucket.writing(path):
            bucket.write(probe := path.parent / f".{path.name}.probe", b"")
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
    """If it fails, the error carries the metrics, which may have taken hours."""
    lines = ((folder.json_line(row) + "\n").encode() for row in evaluation.rows)
    try:
        if isinstance(path, Path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as file:
                file.writelines(lines)
        else:
            bucket.write(path, b"".join(lines))
    except Exception as error:  # a bucket's clients share no base class
        metrics = folder.json_line(evaluation.metrics)
        raise Error(f"The results could not be written to {path} ({summary(error)}). The metrics: {metrics}") from error


_CHOICE = re.compile(r"(pass|majority|best)@\d+")
_PLAIN = {"loss": ("loss", ".4g"), "accuracy": ("accuracy", ".1%"), "margin": ("margin", ".4g")}
_PLAIN |= {"win_rate": ("win rate", ".1%"), "ties": ("ties", ".1%")}
_MISSING = {
    "unscored": "Responses with no reward, left out",
    "undecided": "Duels with no verdict, left out",
    "dropped": "Rows dropped as too long or of no use",
    "beyond_limit": "Rows beyond eval.limit",
}


class Figure(NamedTuple):
    label: str
    value: str
    interval: str  # empty if it has none


def figures(metrics: Mapping[str, float], accuracies: Collection[str], prefix: str = "eval/") -> dict[str, Figure]:
    """The main ones, by their names after the prefix. A mean of zeros and ones is called an accuracy."""
    own = {name.removeprefix(prefix): value for name, value in metrics.items() if name.startswith(prefix)}
    word, style = ("accuracy", ".1%") if "reward" in accuracies else ("reward", ".4g")
    parts = [name for name in own if name.startswith("reward/") and name + ENDS[0] in own]

    def wording(name: str) -> tuple[str, str] | None:
        if name in ("reward", "rival_reward"):
            return "rival's " * (name != "reward") + word, style
        if name in parts and (len(parts) > 1 or (name in accuracies) != ("reward" in accuracies)):
            return (f"accuracy by {name[7:]}", ".1%") if name in accuracies else (f"reward by {name[7:]}", ".4g")
        if found := _CHOICE.fullmatch(name):
            return name, ".1%" if found[1] == "pass" else style
        return _PLAIN.get(name)

    def figure(name: str, label: str, style: str) -> Figure:
        value, low, high = (own.get(name + end, math.nan) for end in ("", *ENDS))
        interval = "" if math.isnan(low) else f"{low:{style}} to {high:{style}}"
        return Figure(label, "none" if math.isnan(value) else format(value, style), interval)

    return {name: figure(name, *found) for name in own if (found := wording(name))}


def headlines(metrics: Mapping[str, float], accuracies: Collection[str]) -> list[Figure]:
    """The few that fit on a line. Of pass@k it is that with the largest k."""
    kinds = {name.partition("@")[0]: figure for name, figure in figures(metrics, accuracies).items()}
    return [kinds[k] for k in ("loss", "accuracy", "reward", "pass", "majority", "best", "win_rate") if k in kinds]


def table(evaluation: Evaluation) -> str:
    """Each figure with its interval and its metric's name, and what was left out."""
    metrics, blocks = evaluation.metrics, []
    sets = list(dict.fromkeys(row["set"] for row in evaluation.rows))
    for prefix, names in prefixes(sets).items():
        title = "All sets" if len(names) > 1 else names[0] if len(sets) > 1 else "Held out"
        count = metrics[prefix + "count"]
        cells = [(f"{title}: {count:,} row{'s' * (count != 1)}", "", "95% interval", "metric")]
        for name, figure in figures(metrics, evaluation.accuracies, prefix).items():
            cells.append((f"  {figure.label}", figure.value, figure.interval, prefix + name))
        first, second, third = (max(len(row[column]) for row in cells) for column in range(3))
        lines = [f"{a:<{first}}  {b:>{second}}  {c:<{third}}  {d}" for a, b, c, d in cells]
        if cut := metrics.get(prefix + "truncated"):
            lines.append(f"  Responses cut off before their end: {cut:.1%}")
        for name, what in _MISSING.items():
            if left := metrics.get(prefix + name):
                lines.append(f"  {what}: {left:,}" + " or more" * (name == "beyond_limit" and left >= MOST_COUNTED))
        blocks.append("\n".join(lines))
    return "\n\n".join(blocks)
