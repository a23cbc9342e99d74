"""Where a resume cuts a log, and whether the lines that it keeps are whole.

The run folder: its config, its logs, and who may write to it.
"""

import contextlib
import datetime
import fcntl
import io
import itertools
import json
import logging
import math
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import yaml

from jaxrl_llm.data.limits import NotYaml, read_yaml
from jaxrl_llm.errors import ConfigError, TrainingError, summary
from jaxrl_llm.redaction import scrubbed
from jaxrl_llm.storage import Location, bucket, disk, is_published, lease


def size_until(step: int, lines: Iterable[bytes], log: Location) -> int:
    """Of the lines up to `step`. Those after may be in any state, as a crash or a full disk left them."""
    size, last, end = 0, -1, None
    for number, line in enumerate(lines, 1):
        own = step_of(line)
        if own is not None and own <= step:
            if end:
                raise _damaged(log, *end)
            size, last = size + len(line), own
        elif not end and not line.strip():
            size += len(line)
        elif not end:
            end = number, line
    if end and last < step and end[1].endswith(b"\n") and step_of(end[1]) is None:
        raise _damaged(log, *end)
    return size


def step_of(line: bytes) -> int | None:
    """Return the step of a log's line, or None if the line is damaged."""
    with contextlib.suppress(ValueError, RecursionError):
        if line.endswith(b"\n") and isinstance(record := json.loads(line), dict):
            return record["step"] if isinstance(record.get("step"), int) else None
    return None


def _damaged(log: Location, number: int, line: bytes) -> ConfigError:
    return ConfigError(f"Line {number} of {log} is damaged: {line[:60]!r}. Mend or remove it, then resume.")


FORMAT = 2  # of the folder and its checkpoints; docs/how-to/runs.md describes it
CONFIG = "config.yaml"
LOGS = ("metrics.jsonl", "samples.jsonl")
EVALUATIONS = "evaluations.jsonl"  # a third, which only some runs have
ENDS = (":low", ":high")  # of a metric's interval; no function's name has a colon, so no reward is taken for one
DISCARDED = "discarded"  # the folder for the lines that a resume cuts from the logs
SEAL = "checksums.json"  # the last file of a checkpoint
DRAFT = ".partial"  # ends the local name of one that is being written or removed
SPARE = ".spare"  # ends the name of one that stands in for its step while the step is saved again
_PUBLISHED = ("tokenizer", "model", "adapter", "rater", "base")
_OURS = (CONFIG, *LOGS, EVALUATIONS, "checkpoints", *_PUBLISHED)
_RECORD = {"format": int, "horizon": int, "started": datetime.datetime, "data": str}


def check_format(version: Any, run: Location) -> None:
    """Refuse a folder or checkpoint that a later version wrote. Every earlier format is read."""
    if version not in range(1, FORMAT + 1):
        raise ConfigError(
            f"{run} has format {version}, and this version reads formats 1 to {FORMAT}. Upgrade jaxrl-llm."
        )


def saved_config(run: Location) -> dict[str, Any] | None:
    """The config that a run wrote there, or None if it is no run folder."""
    try:
        config = read_yaml(read(run / CONFIG), str(run / CONFIG))
    except (OSError, NotYaml):
        config = None
    record = config["record"] if isinstance(config, dict) and isinstance(config.get("record"), dict) else None
    if record and isinstance(record.get("format"), int):
        check_format(record["format"], run)
    whole = record and all(isinstance(record.get(key), kind) for key, kind in _RECORD.items())
    if not (whole and isinstance(config.get("model"), dict)):
        for step in reversed(saved_steps(run)):
            if (copy := run / "checkpoints" / str(step) / CONFIG).exists() and (copy.parent / SEAL).exists():
                raise ConfigError(f"{run / CONFIG} is damaged, missing or unreadable. Copy {copy} over it.")
    return config if record and "format" in record else None


def saved_steps(run: Location) -> list[int]:
    """Steps with a committed checkpoint."""
    if not isinstance(run, Path):
        named = steps_named(bucket.listing(run / "checkpoints"))
        return sorted({step for name, step in named.items() if SEAL in bucket.listing(run / "checkpoints" / name)})
    try:  # a folder that cannot be listed must not pass for an empty one
        return sorted(set(steps_named(os.listdir(run / "checkpoints")).values()))
    except OSError as error:
        if not os.path.isdir(run / "checkpoints"):
            return []
        raise ConfigError(f"{run / 'checkpoints'} cannot be read ({summary(error)}). Check its permissions.") from None


def steps_named(names: Iterable[str]) -> dict[str, int]:
    """Return the step of each name in `checkpoints/` that is a checkpoint's."""
    return {name: int(step) for name in names if (step := name.removesuffix(SPARE)).isdecimal()}


def is_exported(run: Location) -> bool:
    """Whether it holds a whole model or adapter, as opposed to none or part of an upload."""
    return is_published(run / "model") or is_published(run / "adapter")


def is_used(run: Location) -> bool:
    """Whether it holds any training. A run that failed in its first step may be corrected and started again."""
    if saved_steps(run) or is_exported(run):
        return True
    with open_file(run / LOGS[0]) as lines:
        return any(not line.startswith(b'{"step": 0,') for line in lines)


def claim(run: Location) -> contextlib.AbstractContextManager[None]:
    """Create the folder and hold it against other runs. In a store, it is taken from them at the first write."""
    if saved_config(run) is None and (foreign := [name for name in _OURS if (run / name).exists()]):
        raise ConfigError(f"output {run} holds a {foreign[0]} that is not a run's. Choose another output folder.")
    return _lock(run) if isinstance(run, Path) else lease.hold(run)


@contextlib.contextmanager
def _lock(run: Path) -> Iterator[None]:
    """The lock goes with the process, however that ends."""
    try:
        run.mkdir(parents=True, exist_ok=True)
        lock = (run / ".lock").open("w")
    except OSError as error:
        fix = "Free some space, or choose" if disk.why_full(error) else "Choose"
        raise ConfigError(f"output {run} cannot be written ({summary(error)}). {fix} another folder.") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"Another run is using {run}. Wait for it, or choose another output folder.") from None
        except OSError:  # as on some network file systems
            logging.getLogger(__name__).warning("%s cannot be locked. Make sure that no other run uses it.", run)
        for pattern in (f"checkpoints/*{DRAFT}*", *(f".{name}.*" for name in _PUBLISHED)):
            for draft in run.glob(pattern):  # from a run that was killed; they may be what fills the disk
                shutil.rmtree(draft, ignore_errors=True)
        yield


def write_config(run: Location, config: dict[str, Any]) -> None:
    content = yaml.safe_dump(config, sort_keys=False, allow_unicode=True).encode()
    if isinstance(run, Path):
        with disk.writing(run / CONFIG):
            disk.write(draft := run / f".{CONFIG}", content)
            draft.replace(run / CONFIG)
    else:
        lease.held(run).replace(run / CONFIG, content)


def json_line(record: dict[str, Any]) -> str:
    return json.dumps(_loggable(record), default=plain)


def plain(value: Any) -> Any:
    """Return a value that JSON lacks as one that it has."""
    return value.tolist() if hasattr(value, "tolist") else scrubbed(str(value))


def append(path: Location, records: list[dict[str, Any]]) -> None:
    """Add lines to a log. They are on disk, or in the store, before a checkpoint can be."""
    content = "".join(json_line(record) + "\n" for record in records).encode()
    if isinstance(path, Path):
        with disk.writing(path, TrainingError):
            disk.write(path, content, "ab")
    else:
        lease.held(path.parent).append(path, content)


def measure_logs(run: Location, step: int) -> dict[str, int]:
    """The bytes of each log that a resume from `step` keeps. It raises if one is damaged."""
    sizes = {}
    for name in (*LOGS, *[EVALUATIONS] * (run / EVALUATIONS).exists()):
        with open_file(run / name) as lines:
            sizes[name] = size_until(step, lines, run / name)
    return sizes


def rewind(
    run: Location, step: int, unwritten: Mapping[str, list[str]] | None = None, unfinished: bool = False
) -> list[dict[str, Any]]:
    """Cut the logs back to `step`, since later steps will run again, and return the metrics that are left.

    Args:
        run: The run folder. The lines that are cut are kept in its `DISCARDED` folder.
        step: That of the checkpoint, or -1 if there is none.
        unwritten: The lines that the checkpoint carries, because they could not be written to their log.
        unfinished: Whether the lines of `step` itself are about to be written again.
    """
    sizes = measure_logs(run, step)
    for name, size in sizes.items():
        _keep_discarded(run, name, size, step)
    step -= unfinished
    for name in sizes.keys() | (unwritten or {}).keys():
        carried = [line.encode() + b"\n" for line in (unwritten or {}).get(name, ())]
        carried = [line for line in carried if json.loads(line)["step"] <= step]
        size = sizes.get(name, 0)
        if carried or unfinished:
            with open_file(run / name) as lines:
                size = size_until(json.loads(carried[0])["step"] - 1 if carried else step, lines, run / name)
        _cut(run / name, size, b"".join(carried))
    records = [json.loads(line) for line in read(run / LOGS[0]).splitlines() if line.strip()]
    if missing := set(range(1, step + 1)) - {record["step"] for record in records}:
        message = "%s lacks %d of its steps, the first being %d. Training goes on without their lines."
        logging.getLogger(__name__).warning(message, run / LOGS[0], len(missing), min(missing))
    return [{name: math.nan if value is None else value for name, value in record.items()} for record in records]


def _cut(log: Location, size: int, ending: bytes) -> None:
    """Keep the first `size` bytes of a log, and put `ending` after them."""
    if isinstance(log, Path):
        with disk.writing(log), log.open("ab") as file:
            file.truncate(size)
            file.write(ending)
    elif (content := bucket.read(log)) is None or len(content) > size or ending:
        lease.held(log.parent).replace(log, (content or b"")[:size] + ending)


def _keep_discarded(run: Location, name: str, start: int, step: int) -> None:
    """Copy a log from byte `start` on to a new file, if that part holds a step of training."""
    with open_file(run / name) as log:
        log.seek(start)
        tail = log.read()
    if not any(map(step_of, tail.splitlines(keepends=True))):
        return
    stem = f"{name.removesuffix('.jsonl')}-after-{max(step, 0)}"
    names = (f"{stem}.jsonl" if number == 1 else f"{stem}-{number}.jsonl" for number in itertools.count(1))
    copy = next(path for each in names if not (path := run / DISCARDED / each).exists())
    if isinstance(copy, Path):
        with disk.writing(copy):
            copy.parent.mkdir(exist_ok=True)
            disk.write(copy, tail)
    else:
        lease.held(run).replace(copy, tail)


def open_file(path: Location) -> IO[bytes]:
    """For reading. A file that is missing is empty."""
    if isinstance(path, Path):
        return path.open("rb") if path.is_file() else io.BytesIO()
    return io.BytesIO(bucket.read(path) or b"")


def read(path: Location) -> bytes:
    with open_file(path) as file:
        return file.read()


def _loggable(value: Any) -> Any:
    """Return the value without NaN, which JSON lacks, and without secrets."""
    if isinstance(value, str):
        return scrubbed(value)
    if isinstance(value, dict):
        return {key: _loggable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_loggable(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
