"""Worker processes for checkers that a hostile answer can keep busy for ever."""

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
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


_WORKERS = min(cores(), 8)
_turns = threading.Semaphore(_WORKERS)  # of all callers together: crowded workers would time out on sound answers


class Pool:
    """Runs the functions of a script. Workers start when needed and are kept. Any thread may call it."""

    def __init__(self, script: Path) -> None:
        self.script = script
        self.idle: queue.SimpleQueue[subprocess.Popen[bytes]] = queue.SimpleQueue()
        atexit.register(self.close)

    def map(self, function: str, jobs: Sequence[tuple], timeout: float) -> list[tuple[Any, str]]:
        """`call` for each job. Equal jobs run once."""
        distinct = list(dict.fromkeys(jobs))
        with ThreadPoolExecutor(_WORKERS) as threads:
            results = dict(zip(distinct, threads.map(lambda j: self.call(function, j, timeout), distinct), strict=True))
        return [results[job] for job in jobs]

    def call(self, function: str, arguments: Sequence[Any], timeout: float) -> tuple[Any, str]:
        """The result and "", or else None and "timeout" or "crashed". A `timeout` of 0 is no limit."""
        job = json.dumps([function, arguments, timeout]).encode() + b"\n"
        with _turns:
            worker = self._worker()
            jobs, replies = cast(tuple[IO[bytes], IO[bytes]], (worker.stdin, worker.stdout))
            try:
                with contextlib.suppress(BrokenPipeError):
                    jobs.write(job)
                    jobs.flush()
                reply = replies.readline()
            except BaseException:  # Ctrl-C, which does not reach the worker
                worker.kill()
                raise
            if reply.endswith(b"\n"):
                self.idle.put(worker)
                return json.loads(reply), ""
            worker.communicate()
            return None, "timeout" if worker.returncode == -signal.SIGALRM else "crashed"

    def close(self) -> None:
        with contextlib.suppress(queue.Empty):
            while worker := self.idle.get_nowait():
                worker.kill()
                worker.communicate()

    def _worker(self) -> subprocess.Popen[bytes]:
        with contextlib.suppress(queue.Empty):
            while (worker := self.idle.get_nowait()).poll() is not None:
                worker.communicate()
            return worker
        # A script, since multiprocessing would run the user's main module again. Its own session keeps Ctrl-C away.
        worker = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("pool_worker.py"), self.script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
            env=os.environ | {"PYTHONHASHSEED": "0"},  # sets have one order, on every host and after a resume
        )
        if not cast(IO[bytes], worker.stdout).readline():
            worker.communicate()
            raise RuntimeError(f"{self.script.name} could not start, and ended with status {worker.returncode}")
        return worker


def check_timeout(timeout: float) -> None:
    if not 0 < timeout <= 86400:
        raise ConfigError(f"timeout is {timeout}. Set it to a positive number of seconds, a day's at most.")
