"""Ending a run with a checkpoint when the process is asked to stop, or its terminal is closed."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

import jax

from jaxrl_llm.runtime import hosts


class StopSignals:
    """A context manager that defers SIGTERM, SIGINT or SIGHUP until its block ends, and then exits as the signal asks.

    A second SIGTERM or SIGINT raises inside `interruptible` work, which leaves time to save the last finished step. It
    never interrupts an update or a save. A third signal goes to the previous handler. With several hosts, the second
    signal already goes to that handler, because one host cannot save alone.
    """

    def __init__(self) -> None:
        self.received: int | None = None
        self.previous: dict[int, Any] = {}  # The handler that each signal had before the block.
        self._second: int | None = None
        self._interruptible = False

    def __enter__(self) -> "StopSignals":
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self.previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, error: type | None, *_: object) -> None:
        for number, handler in self.previous.items():
            signal.signal(number, handler)
        if error is None and self.agree():
            raise _exit_for(self.received or 0)

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """Mark work that can be given up at no cost to a finished step. A second signal ends it, or skips it."""
        self._interruptible = True
        try:
            if self._second is not None:
                raise _exit_for(self._second)
            yield
        finally:
            self._interruptible = False

    def agree(self) -> bool:
        """Return whether any host has received a signal. If so, every host acts as if it had received that signal."""
        signals = [number for number in hosts.gather(self.received) if number is not None]
        if signals:
            self.received = signals[0]
        return bool(signals)

    def _handle(self, number: int, _: object) -> None:
        """Handle a signal: record it, and tell the user what the next signal will do."""
        if self.received is None:
            self.received = number
            if jax.process_count() > 1:
                self._restore_handlers()
            effect = "to stop without one" if jax.process_count() > 1 else "to save sooner"
            _write_to_stderr(f"Stopping after this step, with a checkpoint. Signal again {effect}.")
        elif number != signal.SIGHUP:  # A closed terminal sends SIGHUP more than once.
            self._restore_handlers()
            self._second = number
            _write_to_stderr("Saving as soon as the weights allow. Signal again to stop without a checkpoint.")
            if self._interruptible:
                raise _exit_for(number)

    def _restore_handlers(self) -> None:
        """Restore the previous handlers of SIGTERM and SIGINT."""
        for number in self.previous.keys() - {signal.SIGHUP}:
            signal.signal(number, self.previous[number])


def _write_to_stderr(message: str) -> None:
    """Write directly to file descriptor 2, because the interrupted code may hold the lock of `sys.stderr`."""
    with contextlib.suppress(OSError):
        os.write(2, f"{message}\n".encode())


def _exit_for(number: int) -> BaseException:
    """Return the exception that ends the process as the signal would."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
