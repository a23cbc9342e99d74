"""Running many jobs in sandboxes, on all cores."""

import contextlib
import signal
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from jaxrl_llm.errors import ConfigError
from jaxrl_llm.rewards.pool import cores
from jaxrl_llm.sandbox import box
from jaxrl_llm.sandbox.box import Box, Limits, Result

_MOST_WORKERS = 32


def checked_limits(owner: str, timeout: float, memory: int, packages: tuple[str, ...], sandbox: str) -> Limits:
    """Refuses, in `owner`'s name, unless code really runs under these settings here."""
    try:
        box.check(limits := Limits.of(timeout, memory, packages, sandbox))
    except ConfigError as error:
        raise ConfigError(f"{owner}: {str(error).replace('the reward', owner)}") from error
    return limits


def in_boxes[T](
    work: Callable[..., T], jobs: Sequence[Any], limits: Limits, boxes: int = 1, workers: int | None = None
) -> list[T]:
    """`work(job, stop, *boxes)` for each job. After a failure or Ctrl-C, the event `stop` is set and no more start."""
    results, waiting, stop = dict[int, T](), enumerate(jobs), threading.Event()

    def worker() -> None:
        # The sandboxes inherit this. A scheduler signals the whole job, which has a step to finish.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        try:
            with contextlib.ExitStack() as held:
                own = [held.enter_context(Box(limits)) for _ in range(boxes)]
                for place, job in waiting:
                    if stop.is_set():
                        return
                    results[place] = work(job, stop, *own)
        except BaseException:
            stop.set()
            raise

    count = min(workers or min(cores(), _MOST_WORKERS), len(jobs) or 1)
    with ThreadPoolExecutor(count) as threads:
        try:
            for future in [threads.submit(worker) for _ in range(count)]:
                future.result()
        finally:
            stop.set()
    return [results[place] for place in range(len(jobs))]


def run_all(limits: Limits, sources: Sequence[str]) -> list[Result]:
    """Whole programs, for what they print. Each has a process of its own."""
    return in_boxes(lambda source, _, sandbox: sandbox.run(source), sources, limits)
