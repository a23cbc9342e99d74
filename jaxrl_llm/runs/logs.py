"""Copies of a run's metrics, for TensorBoard and for Weights & Biases. metrics.jsonl is the record.

Writing a run's logs in the background.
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
from typing import Any, Protocol

from jaxrl_llm.errors import ConfigError, summary
from jaxrl_llm.runs import folder
from jaxrl_llm.runs.folder import saved_config
from jaxrl_llm.runs.settings import Logging
from jaxrl_llm.runtime import hosts
from jaxrl_llm.storage import Location, bucket, lease

Lines = list[dict[str, Any]]
_OURS = ".jaxrl-llm"  # ends our files of events; a callback may write its own beside them


class Tracker(Protocol):
    def write(self, lines: Lines) -> None:
        """The first call brings all the steps so far, and each later one the next."""

    def close(self, failed: bool) -> None: ...


def open_trackers(run: Location, settings: Logging) -> list[Tracker]:
    trackers: list[Tracker] = [TensorBoard(run)] if settings.tensorboard else []
    return [*trackers, WeightsAndBiases(run, settings.wandb)] if settings.wandb else trackers


class TensorBoard:
    """Each launch replaces the event file, so that steps which a resume repeats appear once."""

    def __init__(self, run: Location) -> None:
        self.run, self.started = run, False
        self.path = run / "tensorboard" / f"events.out.tfevents.{time.time_ns()}{_OURS}"

    def write(self, lines: Lines) -> None:
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.proto.summary_pb2 import Summary

        ends = [0.0, *itertools.accumulate(line.get("time/step", 0.0) for line in lines)]
        start = time.time() - ends[-1]  # as if the earlier launches had led straight up to this one
        events = [] if self.started else [Event(wall_time=start, file_version="brain.Event:2")]
        for line, end in zip(lines, ends[1:], strict=True):
            values = [Summary.Value(tag=name, simple_value=value) for name, value in _scalars(line).items()]
            events.append(Event(wall_time=start + end, step=line["step"], summary=Summary(value=values)))
        self._append(b"".join(_record(event.SerializeToString()) for event in events))
        self.started = True

    def _append(self, content: bytes) -> None:
        """tensorboardX's own writer would upload the whole file at each flush, and past the run's lease."""
        if isinstance(self.path, Path):
            self.path.parent.mkdir(exist_ok=True)
            for old in () if self.started else self.path.parent.glob(f"*{_OURS}"):
                old.unlink()
            with self.path.open("ab") as file:
                file.write(content)
        elif self.started:
            lease.held(self.run).append(self.path, content)
        else:
            stale = [name for name in bucket.listing(self.path.parent) if name.endswith(_OURS)]
            lease.held(self.run).replace(self.path, content)
            for name in stale:
                bucket.remove(self.path.parent / name)

    def close(self, failed: bool) -> None:
        """No file is held open."""


class WeightsAndBiases:
    """A resume continues the same run there. The steps that it has already are not sent again."""

    def __init__(self, run: Location, project: str) -> None:
        import wandb

        config, (entity, _, project) = saved_config(run) or {}, project.rpartition("/")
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
                reinit="create_new",  # which leaves any run of the user's own alone
                settings=wandb.Settings(console="off"),
            )
            self.run.config.update(config | {"versions": record["versions"]}, allow_val_change=True)
        except wandb.Error as error:
            raise ConfigError(
                f"log.wandb is set, but Weights & Biases did not start a run ({summary(error)}). Run `wandb login`, "
                "or set WANDB_MODE=offline."
            ) from error
        self.first = self.run.step

    def write(self, lines: Lines) -> None:
        for line in lines:
            if line["step"] >= self.first:
                self.run.log(_scalars(line), step=line["step"], commit=True)

    def close(self, failed: bool) -> None:
        self.run.finish(exit_code=int(failed))


def _scalars(line: dict[str, Any]) -> dict[str, float]:
    """A callback may have added anything."""
    return {name: float(value) for name, value in line.items() if name != "step" and isinstance(value, numbers.Real)}


def _record(data: bytes) -> bytes:
    """TFRecord's framing: the length and the data, each with its checksum."""
    from tensorboardX.record_writer import masked_crc32c

    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in (struct.pack("<Q", len(data)), data))


class Logs:
    """One thread writes, in order.

    After a failure it writes nothing, so a log never has a gap. It keeps the lines for the next checkpoint to carry.
    """

    def __init__(self, run: Location | None, settings: Logging) -> None:
        self.run = run if hosts.is_first() else None
        self._trackers = hosts.agreed(lambda: open_trackers(self.run, settings) if self.run else [])
        self._thread = ThreadPoolExecutor(1, "logs")
        self._last: Future[None] | None = None
        self._failure: Exception | None = None
        self._unwritten: dict[str, list[dict[str, Any]]] = {}  # by log

    def __enter__(self) -> "Logs":
        return self

    def __exit__(self, error: type | None, *_: object) -> None:
        self._thread.shutdown()
        self._track(lambda tracker: tracker.close(failed=error is not None))
        if error is None:
            self.wait()

    def resume(self, history: list[dict[str, Any]]) -> None:
        """Tell the trackers of the steps that the log holds already."""
        self._thread.submit(self._copy, list(map(dict, history)))

    def write(self, metrics: dict[str, Any], samples: list[dict[str, Any]]) -> None:
        def write() -> None:
            for name, records in zip(folder.LOGS, ([line], samples), strict=True):
                self._append(name, records)
            self._copy([line])

        line = dict(metrics)  # a later callback may change `run.metrics`
        self._last = self._thread.submit(write)

    def write_results(self, rows: list[dict[str, Any]]) -> None:
        """An evaluation's."""
        self._last = self._thread.submit(self._append, folder.EVALUATIONS, rows)

    def wait(self) -> None:
        """For the last `write`. It raises any failure."""
        if self._last:
            self._last.result()
        if self._failure:
            raise self._failure

    def flush(self) -> dict[str, list[str]]:
        """Put all that was written on the disk or in the bucket. Any thread may call it.

        Returns:
            For each log, the lines that a failure has kept from it.
        """

        def flush() -> dict[str, list[str]]:
            if self._attempt(lease.flush):
                self._unwritten.clear()
            return {name: list(map(folder.json_line, records)) for name, records in self._unwritten.items()}

        return self._thread.submit(flush).result()

    def _append(self, name: str, records: list[dict[str, Any]]) -> None:
        if self.run is None:
            return
        self._unwritten.setdefault(name, []).extend(records)
        if self._attempt(lambda run: folder.append(run / name, records)) and not lease.has_unsent(self.run / name):
            del self._unwritten[name]

    def _copy(self, lines: list[dict[str, Any]]) -> None:
        self._track(lambda tracker: tracker.write(lines))

    def _track(self, action: Callable[[Tracker], None]) -> None:
        for tracker in list(self._trackers):
            try:
                action(tracker)
            except Exception as error:  # a copy of the log is not worth a run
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
