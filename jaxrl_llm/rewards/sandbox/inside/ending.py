"""How a process says why it ended. A candidate can claim any of these, but its own status never earns it anything."""

import enum
import errno
import os
import sys
from typing import NoReturn


class Ending(enum.IntEnum):
    """Exit statuses. The names are the notes that a run counts."""

    ok = 0
    error = 1
    wrong = 100
    syntax = 101
    timeout = 102
    memory = 103
    processes = 104
    disk = 105
    output = 106
    untestable = 107


LIMITS = (Ending.timeout, Ending.memory, Ending.processes, Ending.disk, Ending.output)
_ERRNOS = {errno.ENOMEM: Ending.memory, errno.EAGAIN: Ending.processes, errno.ENOSPC: Ending.disk}


def cause(error: BaseException) -> Ending:
    """The limit that an exception stands for, or else `error`."""
    if isinstance(error, MemoryError):
        return Ending.memory
    if isinstance(error, RuntimeError) and "can't start new thread" in str(error):
        return Ending.processes
    return _ERRNOS.get(error.errno or 0, Ending.error) if isinstance(error, OSError) else Ending.error


def end(ending: Ending, error: BaseException | None = None) -> NoReturn:
    """At once: no `except` or `finally` on the stack has a say."""
    try:
        if error is not None:
            print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
    finally:
        os._exit(ending)
