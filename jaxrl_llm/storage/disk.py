"""Writing to a local disk, which may fill up or lose power."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

from jaxrl_llm.errors import Error, summary

_NO_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error and the chain of errors that caused it. Orbax wraps every failure in an error of its own."""
    while error:
        yield error
        error = error.__cause__


def why_full(error: BaseException) -> str | None:
    """Return the system's message for a full disk, quota or file if that caused the error, or else None.

    The messages are compared as text, because TensorStore, safetensors and tokenizers do not pass the errno on.
    """
    messages = " ".join(map(str, causes(error)))
    return next((message for message in map(os.strerror, _NO_SPACE_ERRNOS) if message in messages), None)


@contextlib.contextmanager
def writing(path: Path, kind: type[Error] = Error) -> Iterator[None]:
    """Turn a failure to write `path` into an error of type `kind` that says what to do."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        full = why_full(error)
        if not full and not isinstance(error, OSError):
            raise
        fix = "Free some space" if full else "Check the folder and its permissions"
        raise kind(f"{path} cannot be written ({full or summary(error)}). {fix}, then try again.") from error


def write(path: Path, content: bytes, mode: str = "wb") -> None:
    """Write a file, and return only when its content is on the disk."""
    with path.open(mode) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def sync(path: Path) -> None:
    """Flush a file, or a folder's entries, to the disk, if the file system supports that.

    Some file systems report a lost write only at this point, so a full disk or an I/O error is raised.
    """
    try:
        handle = os.open(path, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)
    except OSError as error:
        if error.errno in (*_NO_SPACE_ERRNOS, errno.EIO):
            raise
