"""Long waits for users' code and outside services.

A run logs what it is waiting for, and gives up the wait when it has been asked to stop.
"""

import contextlib
import dataclasses
import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future

from jaxrl_llm.errors import TrainingError

FIRST_NOTICE = 60.0  # Seconds before a wait is first reported.
GRACE = 10.0  # Seconds that a wait may last once the run has been asked to stop.
_WAKE_UP = signal.SIGURG  # It is ignored by default, so one that arrives late does no harm.

_longest_finished: dict[str, float] = {}  # The longest finished wait for each thing, in seconds.
_main_thread_waits: list["_Wait"] = []  # The waits that may be abandoned, outermost first.


class Abandoned(TrainingError):
    """The run was asked to stop, and gave up waiting for something."""


class _Interrupt(BaseException):
    """Raised in the main thread to end a wait. It is not an `Exception`, which a reward's retry loop would catch."""


@dataclasses.dataclass(eq=False)
class _Wait:
    """One wait in progress. `what` names the thing that is waited for."""

    what: str
    start: float = dataclasses.field(default_factory=time.monotonic)
    over: threading.Event = dataclasses.field(default_factory=threading.Event)

    @property
    def seconds(self) -> float:
        """Return how long the wait has lasted."""
        return time.monotonic() - self.start

    def report_until_over(self) -> None:
        """Log a warning each time the wait's length doubles.

        If an earlier wait for the same thing was slow, the first warning comes only after twice that time.
        """
        due = max(FIRST_NOTICE, 2 * _longest_finished.get(self.what, 0.0))
        while not self.over.wait(due - self.seconds):
            logging.getLogger(__name__).warning("Still waiting for %s, after %.0f s.", self.what, self.seconds)
            due *= 2


@contextlib.contextmanager
def waiting_for(what: str, *, may_abandon: bool = True) -> Iterator[None]:
    """Warn if the block takes long, naming `what`. On the main thread, `abandon_waits_when` can end the block.

    Pass `may_abandon=False` for work that all hosts do together, which one host must not leave alone.
    """
    wait = _Wait(what)
    threading.Thread(target=wait.report_until_over, name="waiting", daemon=True).start()
    try:
        if may_abandon and threading.current_thread() is threading.main_thread():
            _main_thread_waits.append(wait)
        yield
    except _Interrupt:
        raise Abandoned(f"The run was asked to stop, and gave up on {what} after {wait.seconds:.0f} s.") from None
    finally:
        if wait in _main_thread_waits:
            _main_thread_waits.remove(wait)
        wait.over.set()
    _longest_finished[what] = max(wait.seconds, _longest_finished.get(what, 0.0))


@contextlib.contextmanager
def abandon_waits_when(stopping: Callable[[], bool]) -> Iterator[None]:
    """Make the main thread's waits raise `Abandoned` once `stopping()` is true and they have lasted `GRACE` seconds."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    main_thread = threading.get_ident()
    done = threading.Event()

    def is_overdue() -> bool:
        return stopping() and any(wait.seconds > GRACE for wait in list(_main_thread_waits))

    def interrupt(*_: object) -> None:
        if is_overdue():  # The wait may have ended since the signal was sent.
            raise _Interrupt

    def watch() -> None:
        while not done.wait(GRACE / 20):
            if is_overdue():
                signal.pthread_kill(main_thread, _WAKE_UP)  # Only a signal ends a blocking system call.

    previous = signal.signal(_WAKE_UP, interrupt)
    threading.Thread(target=watch, name="stopping", daemon=True).start()
    try:
        yield
    finally:
        done.set()
        signal.signal(_WAKE_UP, previous or signal.SIG_DFL)


def in_daemon_thread[T](work: Callable[[], T], name: str) -> Future[T]:
    """Start `work` in a thread that, unlike an executor's, does not keep the process alive if it hangs."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return future
