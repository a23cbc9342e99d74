"""The lease by which one run at a time writes to a folder in a bucket.

An object store has no lock that is released when its process dies, and waiting for a lock to expire would delay every
resume. So a newer run writes its token over the older run's token, and each run reads the token before it writes. The
lease also buffers the lines that a run appends to its logs.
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

SEND_EVERY = 30.0  # Seconds for which log lines are buffered, since an upload takes several round trips.
WRITE_GAP = 1.0  # Seconds that the store requires between two writes to one object.
_HELD: dict[PurePath, "Lease"] = {}


class Lease:
    """This process's claim on a run folder in a bucket, with the log lines that it has not uploaded yet."""

    def __init__(self, folder: Remote) -> None:
        self.folder = folder
        self.taken = False
        self.token = f"process {os.getpid()} on {socket.gethostname()}\n{uuid.uuid4().hex}\n".encode()
        self.unsent: dict[Remote, bytes] = defaultdict(bytes)
        self.sent: dict[Remote, float] = defaultdict(lambda: -math.inf)  # The time of each log's last upload.

    def confirm(self) -> None:
        """Raise if another run has taken the folder over. Call this before each write.

        The first call takes the folder. So a command that is refused before it writes does not stop a live run.
        """
        if not self.taken:
            with bucket.writing(self.folder):
                bucket.write(self.folder / ".lock", self.token)
                for name in bucket.listing(self.folder / ".parts"):  # A run that was killed may have left these.
                    bucket.remove(self.folder / ".parts" / name)
            self.taken = True
            return
        token = bucket.read(self.folder / ".lock")
        if token != self.token:
            owner = (token or b"its .lock was removed").decode(errors="replace").partition("\n")[0]
            raise TrainingError(
                f"Another run has taken over {self.folder} ({owner}), so this one stops. "
                "To run both, give each its own output folder."
            )

    def replace(self, log: Remote, content: bytes) -> None:
        """Overwrite a log with `content`."""
        self._await_turn(log)
        with bucket.writing(log):
            bucket.write(log, content)
        self.sent[log] = time.monotonic()

    def append(self, log: Remote, content: bytes) -> None:
        """Buffer `content` for a log, and upload the buffer if the last upload is `SEND_EVERY` seconds old."""
        self.unsent[log] += content
        if time.monotonic() - self.sent[log] >= SEND_EVERY:
            self._send(log)

    def flush(self) -> None:
        """Upload the buffered lines of every log."""
        for log in list(self.unsent):
            self._send(log)

    def _send(self, log: Remote) -> None:
        # After a failure, the lines may or may not have arrived.
        # They are not sent again, because a resume restores them.
        content = self.unsent.pop(log)
        if content:
            self._await_turn(log)
            with bucket.writing(log, TrainingError):
                bucket.extend(log, self.folder / ".parts" / uuid.uuid4().hex, content)
            self.sent[log] = time.monotonic()

    def _await_turn(self, log: Remote) -> None:
        """Wait until the store allows another write to `log`, and confirm the lease."""
        time.sleep(max(0.0, self.sent[log] + WRITE_GAP - time.monotonic()))
        self.confirm()


@contextlib.contextmanager
def hold(folder: Remote) -> Iterator[None]:
    """Hold a lease on `folder` during the block, and upload the buffered log lines at its end."""
    if folder in _HELD:
        raise ConfigError(f"Another run is using {folder}. Wait for it, or choose another output folder.")
    lease = Lease(folder)
    _HELD[folder] = lease
    try:
        yield
        lease.flush()
    finally:
        del _HELD[folder]
        with contextlib.suppress(Error):  # A failure here must not hide the error that ended the run.
            lease.flush()


def held(folder: Remote) -> Lease:
    """Return the lease on a folder that this process holds."""
    return _HELD[folder]


def confirm(path: "Path | Remote") -> None:
    """Raise if `path` is in a folder that this process held and has lost."""
    for folder in (path, *path.parents):
        if lease := _HELD.get(folder):
            lease.confirm()


def flush(folder: "Path | Remote") -> None:
    """Upload the log lines that this process has buffered for a folder."""
    if lease := _HELD.get(folder):
        lease.flush()


def has_unsent(log: "Path | Remote") -> bool:
    """Return whether lines that were appended to a log are still waiting to be uploaded."""
    lease = _HELD.get(log.parent)
    return lease is not None and any(path == log and content for path, content in lease.unsent.items())
