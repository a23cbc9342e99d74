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
    """Holds SIGTERM, SIGINT or SIGHUP back until the block ends, and then exits as the signal asks.

    A second SIGTERM or SIGINT raises in `interruptible` work, which leaves time to save the last finished step. It
    never cuts an update or a save short. A third acts as usual. With several hosts the second acts as usual, since one
    host cannot save alone.
    """

    def __init__(self) -> None:
        self.received: int | None = None
        self.previous: dict[int, Any] = {}
        self._second: int | None = None
        self._interruptible = False

    def __enter__(self) -> "StopSignals":
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self.previous[number] = signal.signal(number, self._note)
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
        """Whether any host has had a signal. If so, all act as if they had."""
        heard = [number for number in hosts.gather(self.received) if number is not None]
        if heard:
            self.received = heard[0]
        return bool(heard)

    def _note(self, number: int, _: object) -> None:
        if self.received is None:
            self.received = number
            if jax.process_count() > 1:
                self._let_the_next_act()
            then = "to stop without one" if jax.process_count() > 1 else "to save sooner"
            _say(f"Stopping after this step, with a checkpoint. Signal again {then}.")
        elif number != signal.SIGHUP:  # A closed terminal sends that more than once.
            self._let_the_next_act()
            self._second = number
            _say("Saving as soon as the weights allow. Signal again to stop without a checkpoint.")
            if self._interruptible:
                raise _exit_for(number)

    def _let_the_next_act(self) -> None:
        for number in self.previous.keys() - {signal.SIGHUP}:
            signal.signal(number, self.previous[number])


def _say(message: str) -> None:
    """Write past `sys.stderr`, whose lock the interrupted code may hold."""
    with contextlib.suppress(OSError):
        os.write(2, f"{message}\n".encode())


def _exit_for(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
