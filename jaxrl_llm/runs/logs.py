"""Writes a run's logs in the background, and copies its metrics to TensorBoard and Weights & Biases.

metrics.jsonl is the record. A tracker holds only a copy, so a tracker that fails does not stop the run.
"""

import hashlib
import itertools
import logging
import numbers
import struct
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Protocol

from jaxrl_llm.errors import ConfigError, summary
from jaxrl_llm.runs import folder, thumbnails
from jaxrl_llm.runs.folder import JsonObject, saved_config
from jaxrl_llm.runs.settings import Logging
from jaxrl_llm.runtime import hosts
from jaxrl_llm.storage import Location, bucket, lease

_EVENTS_SUFFIX = ".jaxrl-llm"  # Marks our event files, because a callback may write its own in the same folder.


class Logs:
    """The writer of a run's logs. One background thread on the first host writes them in order.

    After a failure it writes nothing more, so a log never has a gap. It keeps the unwritten lines for the next
    checkpoint to carry.
    """

    def __init__(self, run: Location | None, settings: Logging) -> None:
        self.run = run if hosts.is_first() else None
        self._trackers = hosts.agreed(lambda: open_trackers(self.run, settings) if self.run else [])
        self._thread = ThreadPoolExecutor(1, "logs")
        self._last: Future[None] | None = None
        self._failure: Exception | None = None
        self._unwritten: dict[str, list[JsonObject]] = {}  # The lines that are not yet safely stored, by log.
        self._pictured: set[str] | None = None  # The images whose thumbnails samples.jsonl has, once that is read.

    def __enter__(self) -> "Logs":
        return self

    def __exit__(self, error: type | None, *_: object) -> None:
        self._thread.shutdown()
        self._for_each_tracker(lambda tracker: tracker.close(failed=error is not None))
        if error is None:
            self.wait()

    def resume(self, history: list[JsonObject]) -> None:
        """Tell the trackers of the steps that the log holds already."""
        self._thread.submit(self._copy_to_trackers, list(map(dict, history)))

    def write(self, metrics: JsonObject, samples: list[JsonObject]) -> None:
        """Queue one step's line of metrics.jsonl and its lines of samples.jsonl."""
        line = dict(metrics)  # A later callback may change `run.metrics`.

        def write() -> None:
            groups = list(map(self._with_new_thumbnails, samples))
            for name, records in zip(folder.LOGS, ([line], groups), strict=True):
                self._append(name, records)
            self._copy_to_trackers([line])

        self._last = self._thread.submit(write)

    def write_results(self, rows: list[JsonObject]) -> None:
        """Queue an evaluation's lines of evaluations.jsonl."""
        self._last = self._thread.submit(self._append, folder.EVALUATIONS, rows)

    def wait(self) -> None:
        """Wait for the last queued write, and raise the error of any write that failed."""
        if self._last:
            self._last.result()
        if self._failure:
            raise self._failure

    def flush(self) -> dict[str, list[str]]:
        """Wait until every queued line is on the disk or in the bucket. Any thread may call it.

        Returns:
            For each log, the lines that could not be written to it.
        """

        def flush() -> dict[str, list[str]]:
            if self._attempt(lease.flush):
                self._unwritten.clear()
            return {name: list(map(folder.json_line, records)) for name, records in self._unwritten.items()}

        return self._thread.submit(flush).result()

    def _with_new_thumbnails(self, record: JsonObject) -> JsonObject:
        """Return a line of samples.jsonl with the thumbnails that no earlier line has."""
        if self.run is None or not thumbnails.has_images(record):
            return record
        if self._pictured is None:
            self._pictured = set()
            self._attempt(self._read_thumbnail_names)
        record = thumbnails.with_thumbnails(record, self._pictured)
        self._pictured.update(thumbnails.names_in(record))
        return record

    def _read_thumbnail_names(self, run: Location) -> None:
        with folder.open_file(run / "samples.jsonl") as log:
            self._pictured = {name for line in log for name in thumbnails.thumbnails_in(line)}

    def _append(self, name: str, records: list[JsonObject]) -> None:
        """Append records to a log, and remember them until they are known to be stored."""
        if self.run is None:
            return
        self._unwritten.setdefault(name, []).extend(records)
        if self._attempt(lambda run: folder.append(run / name, records)) and not lease.has_unsent(self.run / name):
            del self._unwritten[name]

    def _copy_to_trackers(self, lines: list[JsonObject]) -> None:
        self._for_each_tracker(lambda tracker: tracker.write(lines))

    def _for_each_tracker(self, action: Callable[["Tracker"], None]) -> None:
        """Apply `action` to each tracker. Drop a tracker that fails, with a warning."""
        for tracker in list(self._trackers):
            try:
                action(tracker)
            except Exception as error:  # A copy of the log is not worth losing the run for.
                self._trackers.remove(tracker)
                message = "Logging to %s failed (%s). The run goes on without it, and metrics.jsonl is whole."
                logging.getLogger(__name__).warning(message, type(tracker).__name__, summary(error))

    def _attempt(self, action: Callable[[Location], None]) -> bool:
        """Run `action` unless there has been a failure, and return whether there has still been none."""
        if self.run and not self._failure:
            try:
                action(self.run)
            except Exception as error:
                self._failure = error
        return not self._failure


class Tracker(Protocol):
    """An experiment tracker, which receives a copy of each step's metrics."""

    def write(self, lines: list[JsonObject]) -> None:
        """Record lines of metrics. The first call brings all the steps so far, and each later call the next step."""

    def close(self, failed: bool) -> None:
        """End this launch's record. `failed` says whether the run ended with an error."""


def open_trackers(run: Location, settings: Logging) -> list[Tracker]:
    """Return the trackers that the `log` settings ask for."""
    trackers: list[Tracker] = []
    if settings.tensorboard:
        trackers.append(TensorBoard(run))
    if settings.wandb:
        trackers.append(WeightsAndBiases(run, settings.wandb))
    return trackers


class TensorBoard:
    """The TensorBoard tracker. Each launch replaces the event file, so steps that a resume repeats appear once."""

    def __init__(self, run: Location) -> None:
        self.run = run
        self.started = False
        self.path = run / "tensorboard" / f"events.out.tfevents.{time.time_ns()}{_EVENTS_SUFFIX}"

    def write(self, lines: list[JsonObject]) -> None:
        """Append an event for each line."""
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.proto.summary_pb2 import Summary

        ends = [0.0, *itertools.accumulate(line.get("time/step", 0.0) for line in lines)]
        start = time.time() - ends[-1]  # Date the steps as if the earlier launches had led straight up to this one.
        events = [] if self.started else [Event(wall_time=start, file_version="brain.Event:2")]
        for line, end in zip(lines, ends[1:], strict=True):
            values = [Summary.Value(tag=name, simple_value=value) for name, value in _scalars(line).items()]
            events.append(Event(wall_time=start + end, step=line["step"], summary=Summary(value=values)))
        self._append(b"".join(_tfrecord(event.SerializeToString()) for event in events))
        self.started = True

    def _append(self, content: bytes) -> None:
        """Append to the event file. The first call also removes the event files of earlier launches.

        tensorboardX's own writer would upload the whole file at each flush, and would bypass the run's lease.
        """
        if isinstance(self.path, Path):
            self.path.parent.mkdir(exist_ok=True)
            if not self.started:
                for old in self.path.parent.glob(f"*{_EVENTS_SUFFIX}"):
                    old.unlink()
            with self.path.open("ab") as file:
                file.write(content)
        elif self.started:
            lease.held(self.run).append(self.path, content)
        else:
            stale = [name for name in bucket.listing(self.path.parent) if name.endswith(_EVENTS_SUFFIX)]
            lease.held(self.run).replace(self.path, content)
            for name in stale:
                bucket.remove(self.path.parent / name)

    def close(self, failed: bool) -> None:
        """Do nothing, because no file is held open."""


class WeightsAndBiases:
    """The Weights & Biases tracker. A resume continues the same W&B run."""

    def __init__(self, run: Location, project: str) -> None:
        import wandb

        config = saved_config(run) or {}
        entity, _, project = project.rpartition("/")
        record = config.pop("record")
        identity = hashlib.sha256(str(record["started"]).encode()).hexdigest()[:16]
        try:
            self.run = wandb.init(
                entity=entity or None,
                project=project,
                id=identity,
                name=wandb.setup().settings.run_name or run.name,
                dir=run if isinstance(run, Path) else None,
                resume="allow",
                reinit="create_new",  # This leaves alone any W&B run that the user has started.
                settings=wandb.Settings(console="off"),
            )
            self.run.config.update(config | {"versions": record["versions"]}, allow_val_change=True)
        except wandb.Error as error:
            raise ConfigError(
                f"log.wandb is set, but Weights & Biases did not start a run ({summary(error)}). Run `wandb login`, "
                "or set WANDB_MODE=offline."
            ) from error
        self.first_new_step = self.run.step

    def write(self, lines: list[JsonObject]) -> None:
        """Send the lines of the steps that the W&B run does not have yet."""
        for line in lines:
            if line["step"] >= self.first_new_step:
                self.run.log(_scalars(line), step=line["step"], commit=True)

    def close(self, failed: bool) -> None:
        """Finish the W&B run."""
        self.run.finish(exit_code=int(failed))


def _scalars(line: JsonObject) -> dict[str, float]:
    """Return the metrics that are numbers. A callback may have added values of any type."""
    return {name: float(value) for name, value in line.items() if name != "step" and isinstance(value, numbers.Real)}


def _tfrecord(data: bytes) -> bytes:
    """Return `data` in TFRecord's framing: the length and the data, each followed by its checksum."""
    from tensorboardX.record_writer import masked_crc32c

    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in (struct.pack("<Q", len(data)), data))
