"""A log's values, which may be anything, as the page takes them.

Finding the runs that a user means, and naming them.

As many of a run's logged groups as a page can hold.
"""

import itertools
import json
import logging
import os
import re
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from jaxrl_llm.errors import ConfigError, missing_path, printable
from jaxrl_llm.redaction import redacted
from jaxrl_llm.runs.folder import LOGS, saved_config
from jaxrl_llm.storage import Location, bucket, locate

LONGEST_TEXT = 20_000


def shown(value: Any, longest: int = LONGEST_TEXT) -> str:
    """As text, with control characters spelled out. A long one keeps both ends, since an answer comes last.

    >>> shown("abcdefgh", 4), shown([1, None])
    ('ab […4 characters left out…] gh', '[1, null]')
    """
    if not isinstance(value, str):
        plain = value is None or isinstance(value, bool | int | float | list | dict)
        value = json.dumps(value, ensure_ascii=False, default=str) if plain else str(value)
    if (extra := len(value) - longest) > 0:
        value = f"{value[: longest // 2]} […{extra:,} characters left out…] {value[-(longest // 2) :]}"
    return printable(value)


def number(value: Any) -> float | None:
    """To six digits. JSON has no NaN, and what is not a number is None too."""
    if not isinstance(value, int | float) or not abs(value) < 1e300:
        return None
    return float(f"{value:.6g}")


def record(line: bytes) -> dict[str, Any] | None:
    """A log's line, unless it is damaged."""
    try:
        found = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return found if isinstance(found, dict) and type(found.get("step")) is int and 0 <= found["step"] < 2**53 else None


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


MOST_STEPS, MOST_GROUPS = 500, 32  # of a run, and of a step
_STEP = re.compile(rb'\{"step": (\d{1,15}),')  # the log may be gigabytes, so only the lines that are shown are parsed


def read_groups(log: IO[bytes], room: int) -> dict[str, Any]:
    """Steps spread over the run, until their groups take `room` bytes. The first and the last are always there."""
    places: dict[int, list[int]] = {}
    at = damaged = 0
    for line in log:
        if line.endswith(b"\n") and line.strip():  # one without its end is still being written
            start = _STEP.match(line)
            if found := {"step": int(start[1])} if start else record(line):
                places.setdefault(found["step"], []).append(at)
            else:
                damaged += 1
        at += len(line)
    steps, chosen = sorted(places), dict[int, list[dict[str, Any]]]()
    share = room // 4  # what one step may take
    for step in (steps[index] for index in _spread(len(steps))):
        groups, least = [], room - share
        for place in places[step][:MOST_GROUPS]:
            log.seek(place)
            if not (found := record(log.readline())) or not isinstance(found.get("responses"), list):
                damaged += 1
                continue
            groups.append(_group(found))
            if (room := room - len(json.dumps(groups[-1]))) < least:
                break
        if len(chosen) == MOST_STEPS or (room < 0 and len(chosen) >= 2):
            break
        if groups:
            chosen[step] = groups
    return {
        "steps": [{"step": step, "groups": chosen[step]} for step in sorted(chosen)],
        "logged": {"steps": len(steps), "groups": sum(map(len, places.values()))},
        "damaged": damaged,
    }


def _spread(count: int) -> Iterator[int]:
    """Every index, in an order whose every beginning covers the whole range.

    >>> list(_spread(9))
    [8, 0, 4, 2, 6, 1, 3, 5, 7]
    """
    yield from dict.fromkeys((count - 1, 0) if count else ())
    gaps = deque([(0, count - 1)])
    while gaps:
        low, high = gaps.popleft()
        if high - low > 1:
            yield (middle := (low + high) // 2)
            gaps += (low, middle), (middle, high)


def _group(line: dict[str, Any]) -> dict[str, Any]:
    def item(values: Any, index: int) -> Any:
        return values[index] if isinstance(values, list) and index < len(values) else None

    def by_reward(key: str, index: int) -> list[tuple[str, Any]]:
        named = line[key].items() if isinstance(line.get(key), dict) else ()
        return [(shown(name, 200), item(values, index)) for name, values in named]

    responses = [
        {
            "turns": _turns(item(line.get("messages"), index) or text),
            "reward": number(item(line.get("rewards"), index)),
            "advantage": number(item(line.get("advantages"), index)),
            "scores": [(name, number(score)) for name, score in by_reward("scores", index)],
            "notes": [(name, shown(note, 500)) for name, note in by_reward("notes", index) if note],
            "truncated": item(line.get("truncated"), index) is True,
            "kept": item(line.get("kept"), index) is not False,
        }
        for index, text in enumerate(line["responses"])
    ]
    while responses and not line.get("scores") and _is_padding(responses[-1]):  # the data's lists differ in length
        responses.pop()
    return {"prompt": _turns(line.get("prompt", "")), "responses": responses}


def _is_padding(response: dict[str, Any]) -> bool:
    return response["turns"] == [("", "")] and response["reward"] is None


def _turns(value: Any) -> list[tuple[str, str]]:
    """Roles and what they said. Plain text has no role."""
    if not (value and isinstance(value, list) and all(isinstance(message, dict) for message in value)):
        return [("", shown(value))]
    turns = []
    for message in value:
        rest = {key: item for key, item in message.items() if key not in ("role", "content") and item}
        parts = (shown(part) for part in (message.get("content"), rest) if part)
        turns.append((shown(message.get("role", ""), 200), "\n".join(parts)))
    return turns
