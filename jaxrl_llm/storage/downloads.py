"""Local copies of a bucket's files, shared by the processes of one host.

A copy is named after the generations of its files, so it never changes and is never served once they have.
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

_IN_USE: dict[Path, IO[str]] = {}  # a lock on each copy that this process was given, since it may read it at any time


def cache_root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().resolve() / "jaxrl-llm"


def download(folder: Remote, patterns: Sequence[str]) -> Path:
    files, root = _matching(folder, patterns), cache_root()
    home = root / _digest(str(folder), sorted(patterns))
    copy = home / _digest(files)
    fix = f"Check that there is room, or set XDG_CACHE_HOME to another folder. {bucket.READ_ACCESS}"
    with bucket.explaining(ConfigError, f"{folder} cannot be copied to {root}", fix):
        home.mkdir(parents=True, exist_ok=True)
        with _lock(home, fcntl.LOCK_EX):
            for other in set(home.iterdir()) - {copy, home / ".lock"}:
                _discard(other)
            if not copy.exists():
                (draft := home / "draft").mkdir()
                try:
                    for name in files:
                        bucket.download(folder / name, draft / name)
                    if _matching(folder, patterns) != files:
                        raise ConfigError(f"{folder} changed while it was read. Try again once it has been written.")
                    draft.rename(copy)
                finally:
                    shutil.rmtree(draft, ignore_errors=True)  # it may have filled the disk
            if copy not in _IN_USE:
                _IN_USE[copy] = _lock(copy, fcntl.LOCK_SH)
    return copy


def _discard(copy: Path) -> None:
    """Remove an outdated copy or a killed draft, unless a live process was given it."""
    with contextlib.suppress(BlockingIOError), _lock(copy, fcntl.LOCK_EX | fcntl.LOCK_NB):
        shutil.rmtree(copy.rename(copy.with_suffix(".old")))  # so that half of it cannot pass for all


def _lock(folder: Path, how: int) -> IO[str]:
    """An open file that holds a lock on the folder until it is closed."""
    with contextlib.ExitStack() as on_failure:
        file = on_failure.enter_context((folder / ".lock").open("a+"))
        fcntl.flock(file, how)
        on_failure.pop_all()
    return file


def _matching(folder: Remote, patterns: Sequence[str]) -> dict[str, str | None]:
    """Return the generation of each file that matches a pattern. A pattern may start with the name of a subfolder."""
    listing = bucket.listing(folder)
    for subfolder in {pattern.rpartition("/")[0] for pattern in patterns} & {name.rstrip("/") for name in listing} - {
        ""
    }:
        listing |= {f"{subfolder}/{name}": each for name, each in bucket.listing(folder / subfolder).items()}
    names = {name for pattern in patterns for name in fnmatch.filter(listing, pattern) if listing[name]}
    return {name: listing[name] for name in sorted(names)}


def _digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:24]
