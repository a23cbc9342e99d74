"""Training a grid of runs in one process, each in a folder of its own under the config's `output`."""

import gc
import hashlib
import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from jaxrl_llm.config.launch import Prepared, check_continues, launch, parse_and_connect, prepare_for, without_warnings
from jaxrl_llm.config.names import Description, forget_files
from jaxrl_llm.config.resume import MAY_CHANGE, changed_settings
from jaxrl_llm.config.schema import parse
from jaxrl_llm.config.yaml_text import parse_override, with_overrides
from jaxrl_llm.errors import ConfigError, Error, summary
from jaxrl_llm.experiments.stored_run import Keys, is_under
from jaxrl_llm.redaction import remember, scrubbed
from jaxrl_llm.rollouts.adapters.services import closing_services
from jaxrl_llm.runs import commits, folder
from jaxrl_llm.runs.recovery import EXTRAS, Extras
from jaxrl_llm.runtime import hosts
from jaxrl_llm.storage import Location, bucket, locate
from jaxrl_llm.training.display import Display

MAX_RUNS = 1000
_MAX_NAME = 60  # The most characters of one key=value in a folder's name.
# A quoted string that starts a value or an item, or else a bracket or a comma.
_PUNCTUATION = re.compile(r"""(?<![^\s,:\[{])(?:"(?:\\.|[^"\\])*"|'(?:''|[^'])*')|[\[\]{},]""")


class Point(NamedTuple):
    """One run of a sweep."""

    overrides: tuple[str, ...]  # A key=value for every key on the command line.
    swept: tuple[str, ...]  # Those of them whose key has several values.

    @property
    def name(self) -> str:
        """Return the name of the run's folder, such as "method.name=grpo,seed=0"."""
        return ",".join(map(_as_file_name, self.swept))


class Outcome(NamedTuple):
    """How a sweep ended."""

    finished: list[Location]
    failures: dict[str, str]  # The reason, by the name of the run's folder.


def run_sweep(config: Keys, overrides: Sequence[str]) -> Outcome:
    """Check every run of the grid, and then train those that are not finished. One failure does not stop the others."""
    points = grid(overrides)
    first = with_overrides(config, points[0].overrides)
    if not first.get("output"):
        raise ConfigError("output is not set, but a sweep keeps each run in a folder under it. Set output.")
    settings = parse_and_connect(first)
    root = locate(str(settings.output))
    if folder.saved_config(root) is not None:
        raise ConfigError(f"output {root} is a run's own folder. Set output to another folder for the sweep.")

    display = Display(settings.log, len(points))
    display.say(f"Checking {len(points)} runs.")
    others = sorted(set(hosts.broadcast(hosts.lead(lambda: _names_in(root)))) - {point.name for point in points})
    planned = [_checked(config, point, root, others) for point in points]

    outcome = Outcome([], {})
    for number, (output, keys, is_finished) in enumerate(planned, 1):
        display.say(f"\nRun {number} of {len(points)}, {output.name}{', is finished' if is_finished else ''}.")
        try:
            if not is_finished:
                forget_files()
                with closing_services():
                    launch(parse(keys), keys)
            outcome.finished.append(output)
        except Exception as error:
            if not hosts.fails_everywhere(error):
                raise
            outcome.failures[output.name] = str(error) if isinstance(error, Error) else summary(error)
            hosts.warn("The run %s failed, and the sweep goes on: %s", output.name, outcome.failures[output.name])
        gc.collect()  # A run's objects refer to each other, and its weights must be freed before the next run loads.
    return outcome


def grid(overrides: Sequence[str]) -> list[Point]:
    """Return every combination of the values. The last key varies fastest.

    >>> [point.name for point in grid(["method=grpo,dapo", "steps=5", "seed=0,1"])]
    ['method=grpo,seed=0', 'method=grpo,seed=1', 'method=dapo,seed=0', 'method=dapo,seed=1']
    """
    axes: dict[str, list[str]] = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        axis = [f"{key}{equals}{value}" for value in split_values(text)]
        values = [parse_override(choice)[1] for choice in axis]
        for choice in axis:  # A folder's name must not show a secret.
            remember(with_overrides({}, [choice]))
        if key in axes:
            raise ConfigError(f"{key} is given twice. List all its values once, as in seed=0,1,2.")
        if len(axis) > 1 and is_under(key, "output", "distributed"):
            raise ConfigError(f"{key} has several values, but all the runs of a sweep share it. Give one.")
        if len(axis) > 1 and f"{key}=" in axis:
            raise ConfigError(f"{key} has an empty value. Remove the extra comma, or write null.")
        if any(value in values[:place] for place, value in enumerate(values)):
            raise ConfigError(f"{key} has a value twice, which would train the same run twice. Remove one.")
        axes[key] = axis

    swept = [len(axis) > 1 for axis in axes.values()]
    if not any(swept):  # The one run is then named by all its keys.
        swept = [key != "output" for key in axes]
    combinations = list(itertools.islice(itertools.product(*axes.values()), MAX_RUNS + 1))
    if len(combinations) > MAX_RUNS or not any(swept):
        raise ConfigError(f"A sweep has from 1 to {MAX_RUNS:,} runs. List a few values of each key, as in seed=0,1,2.")
    return [Point(choices, tuple(itertools.compress(choices, swept))) for choices in combinations]


def split_values(text: str) -> list[str]:
    """Split a list of values at its commas, except those inside brackets or quotes.

    >>> split_values("a,[1, 2],{b: [3, 4], c: ']'},'d, e',it's,5")
    ['a', '[1, 2]', "{b: [3, 4], c: ']'}", "'d, e'", "it's", '5']
    """
    values = []
    start = 0
    depth = 0
    for match in _PUNCTUATION.finditer(text):
        depth += (match[0] in ("[", "{")) - (match[0] in ("]", "}"))
        if match[0] == "," and depth <= 0:
            values.append(text[start : match.start()].strip())
            start = match.end()
    return [*values, text[start:].strip()] if values else [text]


class _Planned(NamedTuple):
    output: Location
    keys: Keys
    is_finished: bool


def _checked(config: Keys, point: Point, root: Location, others: list[str]) -> _Planned:
    """Make every check of a launch, and choose the run's folder. A folder that is taken is removed from `others`."""
    keys = with_overrides(config, point.overrides)

    def planned(name: str) -> tuple[Keys, Prepared, Description | None]:
        own_keys = keys | {"output": str(root / name)}
        forget_files()
        with closing_services(), without_warnings():
            return own_keys, *prepare_for(root / name, parse(own_keys), own_keys)

    try:
        name = point.name
        own_keys, prepared, saved = planned(name)
        if saved is None and (earlier := _earlier_name(point, prepared, root, others)):
            others.remove(earlier)
            name = earlier
            own_keys, prepared, saved = planned(name)
        if saved is not None:
            hosts.lead(lambda: check_continues(root / name, saved, prepared))
    except ConfigError as error:
        raise ConfigError(f"The sweep has not begun, since the run {point.name} cannot be trained: {error}") from error
    return _Planned(root / name, own_keys, hosts.broadcast(hosts.lead(lambda: _is_finished(root / name, prepared))))


def _earlier_name(point: Point, prepared: Prepared, root: Location, others: list[str]) -> str | None:
    """Return the folder in which a sweep over other keys began this same run, if there is one."""
    parts = set(map(_as_file_name, point.overrides))
    # A resume does not compare these settings, so only a folder's name shows which value it had.
    uncompared = {_as_file_name(choice) for choice in point.swept if is_under(choice.partition("=")[0], *MAY_CHANGE)}
    for name in others:
        saved = folder.saved_config(root / name) if uncompared <= set(name.split(",")) <= parts else None
        if saved and not changed_settings(saved, prepared.description):
            return name
    return None


def _is_finished(run: Location, prepared: Prepared) -> bool:
    """Return whether a launch would have nothing left to do."""
    steps = prepared.config.steps
    if steps not in folder.saved_steps(run) or commits.damage(run, steps, needed=(commits.HOST, EXTRAS)):
        return False
    is_exported = folder.is_exported(run) or not prepared.config.checkpoint.export
    return is_exported and Extras.read(run, steps).unfinished is None


def _names_in(root: Location) -> list[str]:
    if isinstance(root, Path):
        return os.listdir(root) if root.is_dir() else []
    return list(bucket.listing(root))


def _as_file_name(override: str) -> str:
    """Return a key=value as part of a folder's name. If characters must go, a digest keeps it apart from others."""
    name = re.sub(r"[^A-Za-z0-9_.=+-]+", "_", scrubbed(override))[:_MAX_NAME]
    return name if name == override else f"{name}-{hashlib.sha256(os.fsencode(override)).hexdigest()[:6]}"
