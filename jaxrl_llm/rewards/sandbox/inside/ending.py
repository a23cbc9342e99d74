"""The exit statuses by which a sandboxed process says why it ended.

Generated code can exit with any of these statuses, so its own status never earns it a reward.
"""

import enum
import errno
import os
import sys
from typing import NoReturn


class Ending(enum.IntEnum):
    """An exit status. Its name is the note that a run counts for the response.

    `wrong` means that a test failed, and `untestable` that the test could not judge the code. The statuses from
    `timeout` to `output` each name a limit that the job exceeded.
    """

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
    """Return the limit that caused an exception, or `Ending.error` if no limit did."""
    if isinstance(error, MemoryError):
        return Ending.memory
    if isinstance(error, RuntimeError) and "can't start new thread" in str(error):
        return Ending.processes
    if isinstance(error, OSError):
        return _ERRNOS.get(error.errno or 0, Ending.error)
    return Ending.error


def end(ending: Ending, error: BaseException | None = None) -> NoReturn:
    """Print any error and exit at once, so that no `except` or `finally` on the stack can change the status."""
    try:
        if error is not None:
            print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
    finally:
        os._exit(ending)
