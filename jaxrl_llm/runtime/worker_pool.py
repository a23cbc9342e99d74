"""Worker processes for verifiers that an adversarial answer could keep busy forever.

`concurrent.futures.ProcessPoolExecutor` does not fit. It cannot stop one running job, and a worker that dies breaks the
whole executor. Here a job that times out or crashes costs only its own worker.
"""

import atexit
import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, cast

from jaxrl_llm.errors import ConfigError


def cores() -> int:
    """Return the number of CPU cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


_WORKERS = min(cores(), 8)
# This limits the jobs of all pools together. Workers that competed for cores would time out on valid answers.
_JOB_SLOTS = threading.Semaphore(_WORKERS)


class Pool:
    """A thread-safe pool of processes that run a script's functions. Workers start on demand and are reused."""

    def __init__(self, script: Path) -> None:
        self.script = script
        self.idle: queue.SimpleQueue[subprocess.Popen[bytes]] = queue.SimpleQueue()
        atexit.register(self.close)

    def map(self, function: str, jobs: Sequence[tuple], timeout: float) -> list[tuple[Any, str]]:
        """Return what `call` returns for each job's arguments. Jobs run in parallel, and equal jobs run once."""
        distinct = list(dict.fromkeys(jobs))
        with ThreadPoolExecutor(_WORKERS) as threads:
            outcomes = threads.map(lambda arguments: self.call(function, arguments, timeout), distinct)
            results = dict(zip(distinct, outcomes, strict=True))
        return [results[job] for job in jobs]

    def call(self, function: str, arguments: Sequence[object], timeout: float) -> tuple[Any, str]:
        """Return (result, ""), or else (None, "timeout") or (None, "crashed"). A `timeout` of 0 means no limit."""
        job = json.dumps([function, arguments, timeout]).encode() + b"\n"
        with _JOB_SLOTS:
            worker = self._worker()
            jobs, replies = cast(tuple[IO[bytes], IO[bytes]], (worker.stdin, worker.stdout))
            try:
                with contextlib.suppress(BrokenPipeError):
                    jobs.write(job)
                    jobs.flush()
                reply = replies.readline()
            except BaseException:  # Ctrl-C does not reach the worker, so it is killed here.
                worker.kill()
                raise
            if reply.endswith(b"\n"):
                self.idle.put(worker)
                return json.loads(reply), ""
            worker.communicate()
            return None, "timeout" if worker.returncode == -signal.SIGALRM else "crashed"

    def close(self) -> None:
        """Kill the idle workers."""
        with contextlib.suppress(queue.Empty):
            while worker := self.idle.get_nowait():
                worker.kill()
                worker.communicate()

    def _worker(self) -> subprocess.Popen[bytes]:
        """Return an idle worker that is still alive, or else start a new worker."""
        with contextlib.suppress(queue.Empty):
            while (worker := self.idle.get_nowait()).poll() is not None:
                worker.communicate()
            return worker
        # The worker is a script, because multiprocessing would run the user's main module again.
        # It has its own session so that it does not receive Ctrl-C.
        worker = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("pool_worker.py"), self.script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
            env=os.environ | {"PYTHONHASHSEED": "0"},  # Sets keep one order on every host and after a resume.
        )
        if not cast(IO[bytes], worker.stdout).readline():
            worker.communicate()
            raise RuntimeError(f"{self.script.name} could not start, and ended with status {worker.returncode}")
        return worker


def check_timeout(timeout: float) -> None:
    """Raise `ConfigError` unless `timeout` is a usable time limit in seconds."""
    if not 0 < timeout <= 86400:
        raise ConfigError(
            f"timeout is {timeout}. Set it to a positive number of seconds, no more than 86400 (one day)."
        )
