"""Local copies of a bucket's files, which the processes of one host share.

A copy's name is a digest of its files' generations. So a copy never changes, and is not used once the files in the
bucket have changed.
"""

import contextlib
import fcntl
import fnmatch
import hashlib
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from jaxrl_llm.errors import ConfigError
from jaxrl_llm.storage import bucket
from jaxrl_llm.storage.bucket import Remote

# This process keeps a shared lock on each copy that `download` has returned, since it may read the copy at any time.
_IN_USE: dict[Path, IO[str]] = {}


def cache_root() -> Path:
    """Return this package's folder in the user's cache folder."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().resolve() / "jaxrl-llm"


def download(folder: Remote, patterns: Sequence[str]) -> Path:
    """Return a local folder with the files of `folder` that match a pattern. A current copy is reused."""
    files = _matching(folder, patterns)
    root = cache_root()
    versions = root / _digest(str(folder), sorted(patterns))
    copy = versions / _digest(files)
    fix = f"Check that there is room, or set XDG_CACHE_HOME to another folder. {bucket.READ_ACCESS}"
    with bucket.explaining(ConfigError, f"{folder} cannot be copied to {root}", fix):
        versions.mkdir(parents=True, exist_ok=True)
        with _lock(versions, fcntl.LOCK_EX):
            for other in set(versions.iterdir()) - {copy, versions / ".lock"}:
                _discard(other)
            if not copy.exists():
                draft = versions / "draft"
                draft.mkdir()
                try:
                    for name in files:
                        bucket.download(folder / name, draft / name)
                    if _matching(folder, patterns) != files:
                        raise ConfigError(f"{folder} changed while it was read. Try again once it has been written.")
                    draft.rename(copy)
                finally:
                    shutil.rmtree(draft, ignore_errors=True)  # A failed download may have filled the disk.
            if copy not in _IN_USE:
                _IN_USE[copy] = _lock(copy, fcntl.LOCK_SH)
    return copy


def _discard(copy: Path) -> None:
    """Delete an outdated copy or an unfinished download, unless a live process is using it."""
    with contextlib.suppress(BlockingIOError), _lock(copy, fcntl.LOCK_EX | fcntl.LOCK_NB):
        shutil.rmtree(copy.rename(copy.with_suffix(".old")))  # A half-deleted copy must not keep its name.


def _lock(folder: Path, operation: int) -> IO[str]:
    """Return an open file that holds a lock on the folder until the file is closed."""
    with contextlib.ExitStack() as on_failure:
        file = on_failure.enter_context((folder / ".lock").open("a+"))
        fcntl.flock(file, operation)
        on_failure.pop_all()
    return file


def _matching(folder: Remote, patterns: Sequence[str]) -> dict[str, str | None]:
    """Return the generation of each file that matches a pattern. A pattern may start with the name of a subfolder."""
    listing = bucket.listing(folder)
    wanted_subfolders = {pattern.rpartition("/")[0] for pattern in patterns} - {""}
    for subfolder in wanted_subfolders & {name.rstrip("/") for name in listing}:
        for name, generation in bucket.listing(folder / subfolder).items():
            listing[f"{subfolder}/{name}"] = generation
    names = {name for pattern in patterns for name in fnmatch.filter(listing, pattern) if listing[name]}
    return {name: listing[name] for name in sorted(names)}


def _digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:24]
