"""Finding the runs that a user means, and naming them."""

import itertools
import logging
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxrl_llm.errors import ConfigError, missing_path
from jaxrl_llm.redaction import redacted
from jaxrl_llm.report.text import shown
from jaxrl_llm.storage import Location, bucket, locate
from jaxrl_llm.train.folder import LOGS, saved_config

_DEPTH = 2  # such as runs/RECIPE/STAGE
_MOST_SETTINGS, _DEEPEST_SETTING, _LONGEST_SETTING = 2000, 12, 2000


class Found(NamedTuple):
    folder: Location
    config: dict[str, Any]
    parts: int  # of its path, that its name needs at least


def find_runs(names: Sequence[str]) -> dict[str, Found]:
    """By the shortest ends of their paths that tell them apart. Any other folder stands for the runs in it."""
    if not names:
        raise ConfigError("No run was named. Give one or more run folders.")
    found: dict[str, Found] = {}
    for name in names:
        folder = locate(name)
        inside = sorted(_walk(folder, 0), key=lambda run: str(run.config["record"].get("started")))
        if not inside:
            raise _no_run(name, folder)
        for run in inside:
            found.setdefault(str(run.folder), run)
    parts = {path: run.parts for path, run in found.items()}
    while True:
        labels = {path: "/".join(path.split("/")[-count:]) for path, count in parts.items()}
        uses = Counter(labels.values())
        if len(uses) == len(labels):
            return {labels[path]: run for path, run in found.items()}
        parts = {path: count + (uses[labels[path]] > 1) for path, count in parts.items()}


def settings(config: dict[str, Any]) -> dict[str, str]:
    """By dotted key, as an override would name them. A run of format 1 may have recorded a secret."""
    return dict(itertools.islice(_flat(redacted(config), ()), _MOST_SETTINGS))


def _walk(folder: Location, depth: int) -> Iterator[Found]:
    try:
        config = saved_config(folder)
    except ConfigError as error:
        if not depth:
            raise
        logging.getLogger(__name__).warning("A run is left out. %s", error)
        return
    if config:
        yield Found(folder, config, max(depth, 1))
    elif depth < _DEPTH:
        for name in sorted(name for name in _subfolders(folder) if name and not name.startswith(".")):
            yield from _walk(folder / name, depth + 1)


def _subfolders(folder: Location) -> list[str]:
    if isinstance(folder, Path):
        return next(os.walk(folder), ("", [], []))[1]  # none, if it cannot be listed
    return [name.rstrip("/") for name, generation in bucket.listing(folder).items() if generation is None]


def _no_run(name: str, folder: Location) -> ConfigError:
    if not folder.exists():
        return missing_path("The run", name)
    if (folder / LOGS[0]).exists():
        return ConfigError(f"{name!r} has logs, but its config.yaml is missing or cannot be read. Restore that file.")
    if saved_config(folder.parent):
        return ConfigError(f"{name!r} is a part of a run. Name the run's folder, {folder.parent}.")
    return ConfigError(f"{name!r} is not a run folder, and holds none. Name the folder that `output` was set to.")


def _flat(value: Any, path: tuple[Any, ...]) -> Iterator[tuple[str, str]]:
    nested = isinstance(value, list | tuple) and any(isinstance(item, dict | list | tuple) for item in value)
    if not (nested or (value and isinstance(value, dict))):
        yield shown(".".join(map(str, path)), _LONGEST_SETTING), shown(value, _LONGEST_SETTING)
    elif len(path) == _DEEPEST_SETTING:  # YAML's aliases can make a loop
        yield shown(".".join(map(str, path)), _LONGEST_SETTING), "…"
    else:
        for key, item in enumerate(value) if nested else value.items():
            yield from _flat(item, (*path, key))
