"""The run folder: its layout, its config, its logs, and the lock that keeps other runs out.

A run folder is on a disk or in a bucket. A resume cuts the logs back to its checkpoint's step, with `rewind`.
This file must not import JAX, so that a run folder can be read without loading it.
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

JsonValue = Any  # Whatever `json.loads` may return.
JsonObject = dict[str, JsonValue]  # A line of a log, or a saved config.

FORMAT = 2  # The version of the folder and its checkpoints. docs/how-to/runs.md describes it.
CONFIG = "config.yaml"
LOGS = ("metrics.jsonl", "samples.jsonl")
EVALUATIONS = "evaluations.jsonl"  # A third log, which only some runs have.
# The suffixes that name the ends of a metric's interval. No function's name has a colon, so no reward can clash.
INTERVAL_SUFFIXES = (":low", ":high")
DISCARDED = "discarded"  # The folder for the lines that a resume cuts from the logs.
CHECKSUMS_FILE = "checksums.json"  # The file that is written last in a checkpoint, and so commits it.
DRAFT = ".partial"  # On a disk, the suffix of a checkpoint that is being written or removed.
SPARE = ".spare"  # The suffix of a checkpoint that stands in for its step while the step is saved again.
TOWERS = "towers"  # The folder for the parts of a multimodal model that are not trained.
_EXPORTS = ("tokenizer", "model", "adapter", "rater", "base", TOWERS)
_RUN_FILES = (CONFIG, *LOGS, EVALUATIONS, "checkpoints", *_EXPORTS)
_RECORD_TYPES = {"format": int, "horizon": int, "started": datetime.datetime, "data": str}


def check_format(version: object, run: Location) -> None:
    """Raise `ConfigError` if a later version wrote the folder or checkpoint. Every earlier format can be read."""
    if version not in range(1, FORMAT + 1):
        raise ConfigError(
            f"{run} has format {version}, and this version reads formats 1 to {FORMAT}. Upgrade jaxrl-llm."
        )


def saved_config(run: Location) -> JsonObject | None:
    """Return the config that a run wrote in the folder, or None if it is not a run folder.

    Raise `ConfigError` if the config is damaged and a checkpoint holds a backup of it.
    """
    try:
        config = read_yaml(read(run / CONFIG), str(run / CONFIG))
    except (OSError, NotYaml):
        config = None
    record = config["record"] if isinstance(config, dict) and isinstance(config.get("record"), dict) else None
    if record and isinstance(record.get("format"), int):
        check_format(record["format"], run)
    is_complete = record and all(isinstance(record.get(key), kind) for key, kind in _RECORD_TYPES.items())
    if not (is_complete and isinstance(config.get("model"), dict)):
        for step in reversed(saved_steps(run)):
            backup = run / "checkpoints" / str(step) / CONFIG
            if backup.exists() and (backup.parent / CHECKSUMS_FILE).exists():
                raise ConfigError(f"{run / CONFIG} is damaged, missing or unreadable. Copy {backup} over it.")
    return config if record and "format" in record else None


def saved_steps(run: Location) -> list[int]:
    """Return the steps that have a committed checkpoint, in ascending order."""
    if not isinstance(run, Path):
        named = steps_named(bucket.listing(run / "checkpoints"))
        return sorted(
            {step for name, step in named.items() if CHECKSUMS_FILE in bucket.listing(run / "checkpoints" / name)}
        )
    try:  # A folder that cannot be listed must not be taken for an empty folder.
        return sorted(set(steps_named(os.listdir(run / "checkpoints")).values()))
    except OSError as error:
        if not os.path.isdir(run / "checkpoints"):
            return []
        raise ConfigError(f"{run / 'checkpoints'} cannot be read ({summary(error)}). Check its permissions.") from None


def steps_named(names: Iterable[str]) -> dict[str, int]:
    """Return the step of each name in `checkpoints/` that is a checkpoint's."""
    return {name: int(name.removesuffix(SPARE)) for name in names if name.removesuffix(SPARE).isdecimal()}


def is_exported(run: Location) -> bool:
    """Return whether the folder holds a complete exported model or adapter. A partial upload does not count."""
    return is_published(run / "model") or is_published(run / "adapter")


def is_used(run: Location) -> bool:
    """Return whether the folder holds any training. A run that failed in its first step may be started again."""
    if saved_steps(run) or is_exported(run):
        return True
    with open_file(run / LOGS[0]) as lines:
        return any(not line.startswith(b'{"step": 0,') for line in lines)


def claim(run: Location) -> contextlib.AbstractContextManager[None]:
    """Return a context that creates the folder and holds it against other runs.

    In a bucket, this run takes the folder over from any other run at its first write.
    """
    if saved_config(run) is None:
        foreign = [name for name in _RUN_FILES if (run / name).exists()]
        if foreign:
            raise ConfigError(
                f"output {run} holds a {foreign[0]} that is not a run's, and training could overwrite it. "
                "Choose another output folder."
            )
    return _lock(run) if isinstance(run, Path) else lease.hold(run)


@contextlib.contextmanager
def _lock(run: Path) -> Iterator[None]:
    """Lock a local run folder and remove its drafts. The lock is released however the process ends."""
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
        except OSError:  # Some network file systems have no locks.
            logging.getLogger(__name__).warning("%s cannot be locked. Make sure that no other run uses it.", run)
        for pattern in (f"checkpoints/*{DRAFT}*", *(f".{name}.*" for name in _EXPORTS)):
            for draft in run.glob(pattern):  # A killed run left these drafts, and they may be what fills the disk.
                shutil.rmtree(draft, ignore_errors=True)
        yield


def write_config(run: Location, config: JsonObject) -> None:
    """Replace the run's config.yaml atomically."""
    content = yaml.safe_dump(config, sort_keys=False, allow_unicode=True).encode()
    if isinstance(run, Path):
        with disk.writing(run / CONFIG):
            draft = run / f".{CONFIG}"
            disk.write(draft, content)
            draft.replace(run / CONFIG)
    else:
        lease.held(run).replace(run / CONFIG, content)


def json_line(record: JsonObject) -> str:
    """Return a record as one line of JSON, with secrets masked and with null for NaN and infinity."""
    return json.dumps(_loggable(record), default=plain)


def plain(value: object) -> JsonValue:
    """Convert a value that JSON cannot hold: an array to lists, and anything else to text with secrets masked."""
    return value.tolist() if hasattr(value, "tolist") else scrubbed(str(value))


def append(path: Location, records: list[JsonObject]) -> None:
    """Append records to a log. They reach the disk or the bucket before any later checkpoint is committed."""
    content = "".join(json_line(record) + "\n" for record in records).encode()
    if isinstance(path, Path):
        with disk.writing(path, TrainingError):
            disk.write(path, content, "ab")
    else:
        lease.held(path.parent).append(path, content)


def measure_logs(run: Location, step: int) -> dict[str, int]:
    """Return how many bytes of each log a resume from `step` keeps. Raise `ConfigError` if that part is damaged."""
    names = (*LOGS, EVALUATIONS) if (run / EVALUATIONS).exists() else LOGS
    sizes = {}
    for name in names:
        with open_file(run / name) as lines:
            sizes[name] = _size_through(step, lines, run / name)
    return sizes


def copy_logs(source: Location, run: Location, step: int) -> None:
    """Replace a run's logs with those of the run in `source`, through `step`."""
    for name, size in measure_logs(source, step).items():
        with open_file(source / name) as log:
            _truncate(run / name, 0, log.read(size))


def _size_through(step: int, lines: Iterable[bytes], log: Location) -> int:
    """Return the byte length of the log through `step`. A crash or a full disk may have corrupted later lines."""
    size = 0
    last_step = -1
    first_cut: tuple[int, bytes] | None = None  # The number and the content of the first line that is not kept.
    for number, line in enumerate(lines, 1):
        line_step = _step_of(line)
        if line_step is not None and line_step <= step:
            if first_cut:
                raise _damaged_line(log, *first_cut)
            size += len(line)
            last_step = line_step
        elif not first_cut and not line.strip():
            size += len(line)
        elif not first_cut:
            first_cut = (number, line)
    if first_cut and last_step < step:
        number, line = first_cut
        if line.endswith(b"\n") and _step_of(line) is None:  # The line may be that of a step that must be kept.
            raise _damaged_line(log, number, line)
    return size


def _step_of(line: bytes) -> int | None:
    """Return the step of a log's line, or None if the line is damaged."""
    if not line.endswith(b"\n"):
        return None
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    step = record.get("step") if isinstance(record, dict) else None
    return step if isinstance(step, int) else None


def _damaged_line(log: Location, number: int, line: bytes) -> ConfigError:
    return ConfigError(f"Line {number} of {log} is damaged: {line[:60]!r}. Mend or remove it, then resume.")


def rewind(
    run: Location, step: int, unwritten: Mapping[str, list[str]] | None = None, unfinished: bool = False
) -> list[JsonObject]:
    """Cut the logs back to `step`, since later steps will run again, and return the metrics that are left.

    Args:
        run: The run folder. The lines that are cut are kept in its `DISCARDED` folder.
        step: The checkpoint's step, or -1 if there is no checkpoint.
        unwritten: The lines that the checkpoint carries, because they could not be written to their log.
        unfinished: Whether the lines of `step` itself are about to be written again.
    """
    sizes = measure_logs(run, step)
    for name, size in sizes.items():
        _keep_discarded(run, name, size, step)
    if unfinished:
        step -= 1
    for name in sizes.keys() | (unwritten or {}).keys():
        carried = [line.encode() + b"\n" for line in (unwritten or {}).get(name, ())]
        carried = [line for line in carried if json.loads(line)["step"] <= step]
        size = sizes.get(name, 0)
        if carried or unfinished:
            with open_file(run / name) as lines:
                last_kept = json.loads(carried[0])["step"] - 1 if carried else step
                size = _size_through(last_kept, lines, run / name)
        _truncate(run / name, size, b"".join(carried))
    records = [json.loads(line) for line in read(run / LOGS[0]).splitlines() if line.strip()]
    missing = set(range(1, step + 1)) - {record["step"] for record in records}
    if missing:
        message = "%s lacks %d of its steps, the first being %d. Training goes on without their lines."
        logging.getLogger(__name__).warning(message, run / LOGS[0], len(missing), min(missing))
    return [{name: math.nan if value is None else value for name, value in record.items()} for record in records]


def _truncate(log: Location, size: int, ending: bytes) -> None:
    """Keep the first `size` bytes of a log, and put `ending` after them."""
    if isinstance(log, Path):
        with disk.writing(log), log.open("ab") as file:
            file.truncate(size)
            file.write(ending)
        return
    content = bucket.read(log)
    if content is None or len(content) > size or ending:
        lease.held(log.parent).replace(log, (content or b"")[:size] + ending)


def _keep_discarded(run: Location, name: str, start: int, step: int) -> None:
    """Copy a log from byte `start` on to a new file, if that part holds a step of training."""
    with open_file(run / name) as log:
        log.seek(start)
        tail = log.read()
    if not any(map(_step_of, tail.splitlines(keepends=True))):
        return
    stem = f"{name.removesuffix('.jsonl')}-after-{max(step, 0)}"
    names = (f"{stem}.jsonl" if number == 1 else f"{stem}-{number}.jsonl" for number in itertools.count(1))
    paths = (run / DISCARDED / candidate for candidate in names)
    copy = next(path for path in paths if not path.exists())
    if isinstance(copy, Path):
        with disk.writing(copy):
            copy.parent.mkdir(exist_ok=True)
            disk.write(copy, tail)
    else:
        lease.held(run).replace(copy, tail)


def open_file(path: Location) -> IO[bytes]:
    """Open a file on a disk or in a bucket for reading. A missing file reads as empty."""
    if isinstance(path, Path):
        return path.open("rb") if path.is_file() else io.BytesIO()
    return io.BytesIO(bucket.read(path) or b"")


def read(path: Location) -> bytes:
    """Return the content of a file on a disk or in a bucket. A missing file reads as empty."""
    with open_file(path) as file:
        return file.read()


def _loggable(value: object) -> object:
    """Return the value without NaN, which JSON lacks, and without secrets."""
    if isinstance(value, str):
        return scrubbed(value)
    if isinstance(value, dict):
        return {key: _loggable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_loggable(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
