"""Finding the runs that a user means, naming them, and listing their settings."""

import itertools
import logging
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxrl_llm.errors import ConfigError, missing_path
from jaxrl_llm.redaction import redacted
from jaxrl_llm.report.run_logs import shown
from jaxrl_llm.runs.folder import LOGS, saved_config
from jaxrl_llm.storage import Location, bucket, locate

_SEARCH_DEPTH = 2  # This reaches a recipe's stages, as in runs/RECIPE/STAGE.
_MOST_SETTINGS = 2000
_DEEPEST_SETTING = 12
_LONGEST_SETTING = 2000  # In characters.


class FoundRun(NamedTuple):
    """A run folder, with its config.yaml."""

    folder: Location
    config: dict[str, Any]
    name_parts: int  # The fewest parts of its path that its name must have.


def find_runs(names: Sequence[str]) -> dict[str, FoundRun]:
    """Return the runs in the named folders, each under the shortest end of its path that tells it from the others.

    A folder that is not a run stands for the runs inside it.
    """
    if not names:
        raise ConfigError("No run was named. Give one or more run folders.")
    runs: dict[str, FoundRun] = {}
    for name in names:
        folder = locate(name)
        inside = sorted(_runs_under(folder, 0), key=lambda run: str(run.config["record"].get("started")))
        if not inside:
            raise _no_run_error(name, folder)
        for run in inside:
            runs.setdefault(str(run.folder), run)

    name_parts = {path: run.name_parts for path, run in runs.items()}
    while True:
        labels = {path: "/".join(path.split("/")[-count:]) for path, count in name_parts.items()}
        uses = Counter(labels.values())
        if len(uses) == len(labels):
            return {labels[path]: run for path, run in runs.items()}
        for path, label in labels.items():
            if uses[label] > 1:
                name_parts[path] += 1


def flat_settings(config: dict[str, Any]) -> dict[str, str]:
    """Return a config's values by dotted key, as overrides name them. It hides secrets, which format 1 stored."""
    return dict(itertools.islice(_flattened(redacted(config), ()), _MOST_SETTINGS))


def _runs_under(folder: Location, depth: int) -> Iterator[FoundRun]:
    try:
        config = saved_config(folder)
    except ConfigError as error:
        if depth == 0:
            raise
        logging.getLogger(__name__).warning("A run is left out. %s", error)
        return
    if config:
        yield FoundRun(folder, config, max(depth, 1))
    elif depth < _SEARCH_DEPTH:
        for name in sorted(_subfolders(folder)):
            if name and not name.startswith("."):
                yield from _runs_under(folder / name, depth + 1)


def _subfolders(folder: Location) -> list[str]:
    """Return the names of the folders in a folder, which are none if it cannot be listed."""
    if isinstance(folder, Path):
        return next(os.walk(folder), ("", [], []))[1]
    return [name.rstrip("/") for name, generation in bucket.listing(folder).items() if generation is None]


def _no_run_error(name: str, folder: Location) -> ConfigError:
    if not folder.exists():
        return missing_path("The run", name)
    if (folder / LOGS[0]).exists():
        return ConfigError(f"{name!r} has logs, but its config.yaml is missing or cannot be read. Restore that file.")
    if saved_config(folder.parent):
        return ConfigError(f"{name!r} is a part of a run. Name the run's folder, {folder.parent}.")
    return ConfigError(f"{name!r} is not a run folder, and holds none. Name the folder that `output` was set to.")


def _flattened(value: object, path: tuple[object, ...]) -> Iterator[tuple[str, str]]:
    """Yield the dotted key and the text of each leaf. A list of plain values is one leaf."""
    children: list[tuple[object, object]] = []
    if isinstance(value, dict):
        children = list(value.items())
    elif isinstance(value, list | tuple) and any(isinstance(item, dict | list | tuple) for item in value):
        children = list(enumerate(value))

    key = shown(".".join(map(str, path)), _LONGEST_SETTING)
    if not children:
        yield key, shown(value, _LONGEST_SETTING)
    elif len(path) == _DEEPEST_SETTING:  # YAML's aliases can make a loop.
        yield key, "…"
    else:
        for name, child in children:
            yield from _flattened(child, (*path, name))
