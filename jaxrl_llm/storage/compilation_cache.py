"""Choosing the folder of JAX's persistent compilation cache, and keeping that folder healthy.

While the package runs, the cache is in the user's cache folder (`kept_programs`) or in the run folder
(`kept_with_run`). JAX makes the keys and writes the files. This module deletes files that are damaged or that exceed
the size limit. JAX's cache settings belong to the process, so they apply in every thread.
"""

import contextlib
import functools
import glob
import hashlib
import logging
import os
import platform
import re
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from jaxrl_llm.runtime import hosts
from jaxrl_llm.storage import Location, bucket
from jaxrl_llm.storage.downloads import cache_root

_MIN_FILE_BYTES = 2**16  # Each file counts as at least this size, so the size limit also limits the number of files.
_FAILURE = r"Error (reading|writing) persistent compilation cache entry for '(.*?)'"

FOLDER = "programs"  # The cache's name, both in the user's cache folder and in a run folder.
LIMIT = 2**30  # The default size limit of the cache in the user's cache folder, in bytes.
_THRESHOLD = "jax_persistent_cache_min_compile_time_secs"
_CPU_INFO = Path("/proc/cpuinfo")
_CPU_FACTS = re.compile(r"^(?:vendor_id|cpu family|model|model name|flags|Features|CPU \w+)\s*:.*", re.MULTILINE)

_LOCK = threading.RLock()
_OPEN: list[Location | None] = []  # The folder of each open block, in any thread. JAX uses the last folder.
_RESTORE = contextlib.ExitStack()  # This undoes the first block's settings when the last block closes.


@contextlib.contextmanager
def discarding_failures(folders: Callable[[], Sequence[Location]]) -> Iterator[None]:
    """Delete a cache entry when JAX warns that it cannot read or write it, and do not show that warning.

    JAX writes an entry in place and never replaces one. A kill or a full disk would thus leave a truncated file that
    fails at every later launch. JAX compiles the program after a failed read, and then stores it in the freed place.
    """
    show = warnings.showwarning

    def handle(message: Warning | str, *details: Any, **named: Any) -> None:
        failure = re.match(_FAILURE, str(message))
        if not failure:
            show(message, *details, **named)
            return
        for folder in folders():
            with contextlib.suppress(Exception):  # A read-only or unreachable folder only costs a compilation.
                _discard(folder, failure[2], only_newest=failure[1] == "writing")

    warnings.filterwarnings("always", _FAILURE)
    rule = warnings.filters[0]
    warnings.showwarning = handle
    try:
        yield
    finally:  # `catch_warnings` would also undo what libraries that were imported meanwhile have set.
        if warnings.showwarning is handle:
            warnings.showwarning = show
        warnings.filters = [other for other in warnings.filters if other != rule]


def _discard(folder: Location, program: str, only_newest: bool) -> None:
    """Delete a program's cache entries, or only the newest entry.

    JAX's warning names the program and not the file, so a failed read deletes every entry with that name.
    """
    if isinstance(folder, Path):
        paths = sorted(folder.glob(f"{glob.escape(program)}-*"), key=os.path.getmtime)
        for path in paths[-1:] if only_newest else paths:
            path.unlink(missing_ok=True)
    elif not only_newest:  # A failed upload leaves nothing behind.
        for name in bucket.listing(folder):
            if name.startswith(f"{program}-"):
                bucket.remove(folder / name)


@contextlib.contextmanager
def trimmed(root: Path, written: Path, limit: int) -> Iterator[None]:
    """Trim `root` to `limit` bytes after the block, if the block added to the subfolder `written`."""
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
            with contextlib.suppress(OSError):  # Another process may have deleted the file.
                status = (folder / name).stat()
                files.append((max(status.st_atime_ns, status.st_mtime_ns), status.st_size, folder / name))
    for _, size, path in sorted(files, reverse=True):
        limit -= max(size, _MIN_FILE_BYTES)
        if limit < 0:
            with contextlib.suppress(OSError):
                path.unlink()


def _modified(folder: Path) -> int | None:
    """Return a folder's modification time in nanoseconds, or None if it cannot be read."""
    with contextlib.suppress(OSError):
        return folder.stat().st_mtime_ns
    return None


@contextlib.contextmanager
def kept_programs() -> Iterator[None]:
    """Cache the programs that the block compiles in the user's cache folder, unless the user has configured JAX's
    cache.

    Inside another such block, this changes nothing. A run with several processes does not use the user's folder,
    because only the first process would write, and the others could not read its disk.
    """
    with contextlib.ExitStack() as stack:
        with _LOCK:
            if _OPEN:
                stack.enter_context(_using(_OPEN[-1]))
            elif _is_unsafe():
                stack.enter_context(_using(None))
            elif not _chosen_by_user() and not jax.distributed.is_initialized() and (root := _user_folder()):
                stack.enter_context(trimmed(root, root / _processor(), _limit()))
                stack.enter_context(_using(root / _processor()))
        yield


@contextlib.contextmanager
def kept_with_run(run: Location) -> Iterator[None]:
    """Keep what the block compiles in the run folder, if the run is in a bucket or has several processes.

    Such a run may resume on other machines. Every process must enter this, and only for a run that it trains.
    """
    if _is_unsafe() or (isinstance(run, Path) and jax.process_count() == 1):
        yield
        return
    with _LOCK:
        wanted = bool(_OPEN) or not _chosen_by_user()
    usable = wanted and (not isinstance(run, Path) or _made_private(run / FOLDER))
    if wanted and not usable:
        message = "%s is not yours alone to write, so compiled programs are not kept there. A resume compiles again."
        logging.getLogger(__name__).warning(message, run / FOLDER)
    if not all(hosts.gather(usable)):
        yield
        return
    # The run's own path is in the digest, so that programs that came with a copied folder are not loaded.
    backend = jax.default_backend()
    with _using(run / FOLDER / _digest(str(run), _processor() if backend == "cpu" else backend)):
        yield


@contextlib.contextmanager
def _using(folder: Location | None) -> Iterator[None]:
    """Point JAX at `folder`, or at no cache. Blocks in different threads may close in any order."""
    with _LOCK:
        if not _OPEN:
            _take_over()
        _OPEN.append(folder)
        _point_at(folder)
    try:
        yield
    finally:
        with _LOCK:
            del _OPEN[max(index for index, other in enumerate(_OPEN) if other == folder)]
            if _OPEN:
                _point_at(_OPEN[-1])
            else:
                _RESTORE.close()


def _take_over() -> None:
    """Change JAX's cache settings for the first open block, and register how to restore them."""
    settings: dict[str, int | str] = {
        # JAX's eviction reads the whole folder at every write, so `trimmed` applies the limit instead.
        "jax_compilation_cache_max_size": -1,
        # XLA would keep its autotuning results beside the programs, and cannot write them to a bucket.
        "jax_persistent_cache_enable_xla_caches": "none",
    }
    if jax.config.values[_THRESHOLD] == 1 and _THRESHOLD.upper() not in os.environ:
        settings[_THRESHOLD] = 0  # JAX's default would leave out most of a step's programs.
    for name, value in settings.items():
        _RESTORE.callback(jax.config.update, name, jax.config.values[name])
        jax.config.update(name, value)
    _RESTORE.enter_context(discarding_failures(lambda: list(filter(None, _OPEN[-1:]))))
    _RESTORE.callback(_point_at, jax.config.values["jax_compilation_cache_dir"])


def _point_at(folder: Location | str | None) -> None:
    """Set JAX's cache folder. None turns the cache off."""
    name = None if folder is None else str(folder)
    if jax.config.values["jax_compilation_cache_dir"] != name:
        jax.config.update("jax_compilation_cache_dir", name)
        compilation_cache.reset_cache()  # JAX reads the setting only once.


def _is_unsafe() -> bool:
    """Return whether this is one of several processes on CPUs, where any cache, even the user's, can hang a run.

    There JAX gives each process its own keys, so only the first ever finds a program. A program that one process
    loads and another compiles can then deadlock in its collectives.
    """
    return jax.distributed.is_initialized() and jax.process_count() > 1 and jax.default_backend() == "cpu"


def _chosen_by_user() -> bool:
    """Return whether JAX's cache already has a folder, or has been turned off."""
    settings = jax.config.values
    return settings["jax_compilation_cache_dir"] is not None or not settings["jax_enable_compilation_cache"]


def _limit() -> int:
    """Return the size limit of the user's cache folder in bytes. JAX's own setting overrides the default."""
    limit = jax.config.values["jax_compilation_cache_max_size"]
    return LIMIT if limit < 0 else limit


def _user_folder() -> Path | None:
    """Return the user's cache folder, or None if it cannot be made or another user could put code in it."""
    with contextlib.suppress(RuntimeError):  # The user may have no home folder.
        folder = cache_root() / FOLDER
        if _made_private(folder):
            return folder
    return None


def _made_private(folder: Path) -> bool:
    """Create the folder if need be, and return whether it is this user's and nobody else may write to it."""
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
        return status.st_uid == os.geteuid() and not status.st_mode & 0o022
    return False


@functools.cache
def _processor() -> str:
    """Return a digest of the CPU's model and number of cores, which names a subfolder of the cache.

    Code that was compiled for one model may not run on another, and the number of cores decides how XLA splits a sum.
    """
    try:
        facts = sorted(set(_CPU_FACTS.findall(_CPU_INFO.read_text())))
    except OSError:
        facts = []
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return _digest(facts or platform.node(), cores)


def _digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:12]
