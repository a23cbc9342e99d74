"""A thread for users' code, which can be stopped when the code runs over its time."""

import contextlib
import ctypes
import threading
from collections.abc import Callable
from concurrent.futures import Future

_CLEAN_UP_SECONDS = 2.0  # Stopped code has this long for its `finally` blocks before it is interrupted again.


class Stopped(BaseException):
    """Raised inside code that is stopped. It is not an `Exception`, which a retry loop would catch."""


class StoppableThread[T]:
    """Starts `work` in a daemon thread. `future` gets its result, or any exception that it raises.

    Python cannot kill a thread, so `stop` raises `Stopped` inside it. That happens at the thread's next line of Python.
    A thread that is blocked in a system call, such as a sleep, is therefore stopped as soon as that call returns.
    """

    def __init__(self, work: Callable[[], T], name: str) -> None:
        self.future: Future[T] = Future()
        self.future.set_running_or_notify_cancel()
        self._work = work
        self._lock = threading.Lock()  # It keeps a thread that has ended, whose id may be reused, from being stopped.
        self._is_working = True
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Interrupt the work until it ends, without waiting for that."""
        if self._interrupt():
            threading.Thread(target=self._insist, name="stopping", daemon=True).start()

    def _run(self) -> None:
        with contextlib.suppress(Stopped):  # It may arrive just after the work has ended.
            try:
                self.future.set_result(self._work())
            except BaseException as error:  # This includes a call of `sys.exit`.
                if not self.future.done():
                    self.future.set_exception(error)
            finally:
                with self._lock:
                    self._is_working = False

    def _interrupt(self) -> bool:
        """Raise `Stopped` in the thread if it is still at work, and return whether it was."""
        with self._lock:
            is_working = self._is_working and self._thread.is_alive()
            if is_working:
                thread_id = ctypes.c_ulong(self._thread.ident or 0)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread_id, ctypes.py_object(Stopped))
            return is_working

    def _insist(self) -> None:
        self._thread.join(_CLEAN_UP_SECONDS)
        while self._interrupt():
            self._thread.join(_CLEAN_UP_SECONDS)
