"""Worker processes for math-verify, which a hostile expression can keep busy for ever."""

import atexit
import contextlib
import json
import logging
import os
import queue
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, cast

_MOST_WORKERS = 8
_idle: queue.SimpleQueue[subprocess.Popen[bytes]] = queue.SimpleQueue()


def check_all(pairs: list[tuple[list[str], str]], timeout: float) -> list[float | None]:
    """Score each (gold answers, response). Workers start when needed and are kept for the next call."""
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_WORKERS)) as threads:
        return list(threads.map(lambda pair: _check(pair[0], pair[1], timeout), pairs))


def _check(golds: list[str], response: str, timeout: float) -> float | None:
    try:
        worker = _idle.get_nowait()
    except queue.Empty:
        # A script, since multiprocessing would run the user's main module again. Its own session keeps Ctrl-C away.
        command = [sys.executable, "-P", str(Path(__file__).with_name("math_worker.py"))]
        worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
    jobs, replies = cast(tuple[IO[bytes], IO[bytes]], (worker.stdin, worker.stdout))
    with contextlib.suppress(BrokenPipeError):
        jobs.write(json.dumps([golds, response, timeout]).encode() + b"\n")
        jobs.flush()
    if reply := replies.readline():
        _idle.put(worker)
        return json.loads(reply)
    worker.communicate()
    if worker.returncode != -signal.SIGALRM:
        raise RuntimeError(f"the math-verify worker ended with status {worker.returncode}")
    logging.getLogger(__name__).warning("math_answer gave 0 to an answer that took over %g s to check.", timeout)
    return 0.0


@atexit.register
def _close() -> None:
    while not _idle.empty():
        worker = _idle.get()
        worker.kill()
        worker.communicate()
