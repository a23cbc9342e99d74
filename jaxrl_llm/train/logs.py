"""Writing a run's logs in the background."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from jaxrl_llm import hosts
from jaxrl_llm.errors import summary
from jaxrl_llm.storage import Location, lease
from jaxrl_llm.train import folder
from jaxrl_llm.train.settings import Logging
from jaxrl_llm.train.trackers import Tracker, open_trackers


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
