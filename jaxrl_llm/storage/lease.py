"""A run's hold on a folder in a bucket.

A store has no lock that dies with its process, and waiting for one to expire would delay every resume. So the newer
run writes its token over the older one's, and each run reads the token before it writes.
"""

import contextlib
import math
import os
import socket
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePath

from jaxrl_llm.errors import ConfigError, Error, TrainingError
from jaxrl_llm.storage import bucket
from jaxrl_llm.storage.bucket import Remote

SEND_EVERY = 30.0  # seconds for which lines may gather, since sending them takes several round trips
WRITE_GAP = 1.0  # seconds that the store demands between writes to one name
_HELD: dict[PurePath, "Lease"] = {}


class Lease:
    def __init__(self, folder: Remote) -> None:
        self.folder, self.taken = folder, False
        self.token = f"process {os.getpid()} on {socket.gethostname()}\n{uuid.uuid4().hex}\n".encode()
        self.unsent: dict[Remote, bytes] = defaultdict(bytes)
        self.sent: dict[Remote, float] = defaultdict(lambda: -math.inf)

    def confirm(self) -> None:
        """Call before each write. The first call takes the folder, so a command that is refused stops no live run."""
        if not self.taken:
            with bucket.writing(self.folder):
                bucket.write(self.folder / ".lock", self.token)
                for name in bucket.listing(self.folder / ".parts"):  # from a run that was killed
                    bucket.remove(self.folder / ".parts" / name)
            self.taken = True
        elif (token := bucket.read(self.folder / ".lock")) != self.token:
            owner = (token or b"its .lock was removed").decode(errors="replace").partition("\n")[0]
            raise TrainingError(
                f"Another run has taken over {self.folder} ({owner}), so this one stops. "
                "To run both, give each its own output folder."
            )

    def replace(self, log: Remote, content: bytes) -> None:
        self._await_turn(log)
        with bucket.writing(log):
            bucket.write(log, content)
        self.sent[log] = time.monotonic()

    def append(self, log: Remote, content: bytes) -> None:
        self.unsent[log] += content
        if time.monotonic() - self.sent[log] >= SEND_EVERY:
            self._send(log)

    def flush(self) -> None:
        for log in list(self.unsent):
            self._send(log)

    def _send(self, log: Remote) -> None:
        # After a failure the lines may or may not be there. They are not sent again: a resume restores them.
        if content := self.unsent.pop(log):
            self._await_turn(log)
            with bucket.writing(log, TrainingError):
                bucket.extend(log, self.folder / ".parts" / uuid.uuid4().hex, content)
            self.sent[log] = time.monotonic()

    def _await_turn(self, log: Remote) -> None:
        time.sleep(max(0.0, self.sent[log] + WRITE_GAP - time.monotonic()))
        self.confirm()


@contextlib.contextmanager
def hold(folder: Remote) -> Iterator[None]:
    if folder in _HELD:
        raise ConfigError(f"Another run is using {folder}. Wait for it, or choose another output folder.")
    lease = _HELD[folder] = Lease(folder)
    try:
        yield
        lease.flush()
    finally:
        del _HELD[folder]
        with contextlib.suppress(Error):  # the error that ended the run is the one to report
            lease.flush()


def held(folder: Remote) -> Lease:
    return _HELD[folder]


def confirm(path: "Path | Remote") -> None:
    """Raise if `path` is in a folder that this process held and has lost."""
    for folder in (path, *path.parents):
        if lease := _HELD.get(folder):
            lease.confirm()


def flush(folder: "Path | Remote") -> None:
    """Send the log lines that this process still has for a folder."""
    if lease := _HELD.get(folder):
        lease.flush()


def has_unsent(log: "Path | Remote") -> bool:
    """Return whether lines that were appended to a log are still waiting to be uploaded."""
    lease = _HELD.get(log.parent)
    return lease is not None and any(path == log and content for path, content in lease.unsent.items())
