"""Removing files from a compilation cache: those that are damaged, and those beyond its size limit."""

import contextlib
import glob
import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxrl_llm.storage import Location, bucket

_LEAST = 2**16  # bytes that a file counts for, which bounds their number too
_FAILURE = r"Error (reading|writing) persistent compilation cache entry for '(.*?)'"


@contextlib.contextmanager
def discarding_failures(folders: Callable[[], Sequence[Location]]) -> Iterator[None]:
    """Delete a cache entry when JAX warns that it cannot read or write it, and do not show that warning.

    JAX writes an entry in place and never replaces one. A kill or a full disk would thus leave a truncated file that
    fails at every later launch. JAX compiles the program after a failed read, and then stores it in the freed place.
    """
    show = warnings.showwarning

    def handle(message: Warning | str, *details: Any, **named: Any) -> None:
        if not (failure := re.match(_FAILURE, str(message))):
            show(message, *details, **named)
            return
        for folder in folders():
            with contextlib.suppress(Exception):  # the folder is read-only or out of reach, which costs a compilation
                _discard(folder, failure[2], only_newest=failure[1] == "writing")

    warnings.filterwarnings("always", _FAILURE)
    rule = warnings.filters[0]
    warnings.showwarning = handle
    try:
        yield
    finally:  # `catch_warnings` would also undo what libraries that were imported meanwhile have set
        if warnings.showwarning is handle:
            warnings.showwarning = show
        warnings.filters = [other for other in warnings.filters if other != rule]


def _discard(folder: Location, program: str, only_newest: bool) -> None:
    """The warning names the program and not the file, so a failed read costs every entry of that name."""
    if isinstance(folder, Path):
        paths = sorted(folder.glob(f"{glob.escape(program)}-*"), key=os.path.getmtime)
        for path in paths[-1:] if only_newest else paths:
            path.unlink(missing_ok=True)
    elif not only_newest:  # a failed upload leaves nothing behind
        for name in bucket.listing(folder):
            if name.startswith(f"{program}-"):
                bucket.remove(folder / name)


@contextlib.contextmanager
def trimmed(root: Path, written: Path, limit: int) -> Iterator[None]:
    """If the block adds to the subfolder `written`, cut `root` down to `limit` bytes afterwards."""
    before = _modified(written)
    try:
        yield
    finally:
        if _modified(written) != before:
            trim(root, limit)


def trim(root: Path, limit: int) -> None:
    """Delete the least recently used files, going by the file system's access times, until the rest fit."""
    files = []
    for folder, _, names in root.walk():
        for name in names:
            with contextlib.suppress(OSError):  # another process took it
                status = (folder / name).stat()
                files.append((max(status.st_atime_ns, status.st_mtime_ns), status.st_size, folder / name))
    for _, size, path in sorted(files, reverse=True):
        limit -= max(size, _LEAST)
        if limit < 0:
            with contextlib.suppress(OSError):
                path.unlink()


def _modified(folder: Path) -> int | None:
    with contextlib.suppress(OSError):
        return folder.stat().st_mtime_ns
    return None
