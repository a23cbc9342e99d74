"""Writing a set of files to a folder, so that a reader never finds a mixture of old and new files."""

import contextlib
import ctypes
import fnmatch
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from jaxrl_llm.errors import Error
from jaxrl_llm.storage import bucket, disk, lease
from jaxrl_llm.storage.bucket import Remote

Writer = Callable[[Path], object]  # A writer puts files into the local folder that it is given.
MARKERS = ("config.json", "adapter_config.json")  # A folder without one of these does not load, so they arrive last.
_STAGING = ".upload"  # The subfolder of a bucket's folder in which new files wait until all have arrived.
# These are Linux's constants for renameat2.
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


def publish(target: "Path | Remote", writers: Iterable[Writer], replaces: Sequence[str] = ()) -> None:
    """Put what the writers write into `target`, and remove its other entries that match a pattern in `replaces`.

    Nothing in `target` changes until every writer has finished. For a bucket, each writer gets an empty folder, whose
    files are uploaded and deleted before the next writer runs.
    """
    if isinstance(target, Path):
        with disk.writing(target):
            _publish_on_disk(target, writers, replaces)
    else:
        _publish_in_bucket(target, writers, replaces)


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch.fnmatch(name, pattern) for pattern in patterns)


def _publish_on_disk(target: Path, writers: Iterable[Writer], replaces: Sequence[str]) -> None:
    """Write the files to a temporary folder on the same disk, and then move them into `target`."""
    target.parent.mkdir(parents=True, exist_ok=True)
    same_disk = target if target.is_mount() else target.parent
    with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=same_disk) as scratch:
        draft = Path(scratch, "draft")
        draft.mkdir()
        for write in writers:
            write(draft)
        _sync_files(draft)
        new = {path.name for path in draft.iterdir()}
        if not target.exists():
            draft.rename(target)
        elif not replaces:
            for name in new:
                (draft / name).replace(target / name)
        else:
            old = {path.name for path in target.iterdir() if path.name in new or _matches(path.name, replaces)}
            if not _exchange(draft, target, old):
                _move_one_by_one(draft, target, old, new)
        disk.sync(same_disk)


def _sync_files(draft: Path) -> None:
    """Flush the files to the disk, with the permissions that the umask allows. safetensors writes private files."""
    mode = draft.stat().st_mode & 0o666  # The folder was made under the umask.
    for path in draft.rglob("*"):
        if path.is_file():
            with contextlib.suppress(OSError):  # Some mounted file systems have no permissions.
                path.chmod(mode)
            disk.sync(path)


def _exchange(draft: Path, target: Path, old: set[str]) -> bool:
    """Swap the two folders in one system call, keeping the target's other files. Return whether that was possible."""
    kept = [path for path in target.iterdir() if path.name not in old]
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    if renameat2 is None or Path.cwd().is_relative_to(target):
        return False
    try:
        for path in kept:
            os.link(path, draft / path.name, follow_symlinks=False)  # It fails for a subfolder.
        shutil.copymode(target, draft)
    except OSError:
        return False
    return bool(renameat2(_AT_FDCWD, bytes(draft), _AT_FDCWD, bytes(target), _RENAME_EXCHANGE) == 0)


def _move_one_by_one(draft: Path, target: Path, old: set[str], new: set[str]) -> None:
    """Move the old entries out and the new ones in. Meanwhile the folder has no marker, and a failure is undone."""
    removed = draft.with_name("old")
    removed.mkdir()
    moves = [(target / name, removed / name) for name in sorted(old, key=lambda name: name not in MARKERS)]
    moves += [(draft / name, target / name) for name in sorted(new, key=lambda name: name in MARKERS)]
    with contextlib.ExitStack() as undo:
        for source, destination in moves:
            source.rename(destination)
            undo.callback(destination.rename, source)
        undo.pop_all()


def _publish_in_bucket(target: Remote, writers: Iterable[Writer], replaces: Sequence[str]) -> None:
    """Upload the files, and write the markers last.

    A bucket cannot rename. So a model that replaces another is uploaded to a staging folder, and then copied within the
    bucket.
    """
    replacing = bool(replaces) and not bucket.listing(target).keys().isdisjoint(MARKERS)
    upload_folder = target / _STAGING if replacing else target
    try:
        uploaded, markers = _upload(upload_folder, writers)
        with bucket.writing(target):
            lease.confirm(target)
            if replacing:
                for name in MARKERS:
                    bucket.remove(target / name)
                for name in uploaded:
                    bucket.client().cp_file(str(upload_folder / name), str(target / name))
            if replaces:
                for name in bucket.files(target):
                    if name not in uploaded and _matches(name.partition("/")[0], replaces):
                        bucket.remove(target / name)
            for name, content in markers.items():
                bucket.write(target / name, content)
    finally:
        if replacing:
            with contextlib.suppress(Error), bucket.writing(upload_folder):  # The next export removes what is left.
                lease.confirm(target)
                bucket.remove_folder(upload_folder)


def _upload(folder: Remote, writers: Iterable[Writer]) -> tuple[list[str], dict[str, bytes]]:
    """Upload all that the writers write but the markers. Return the uploaded names, and the markers' contents."""
    uploaded: list[str] = []
    markers: dict[str, bytes] = {}
    for write in writers:
        with tempfile.TemporaryDirectory(prefix="jaxrl-llm-upload-") as scratch:
            draft = Path(scratch)
            with disk.writing(draft):
                write(draft)
            with bucket.writing(folder):
                lease.confirm(folder)
                for path in sorted(filter(Path.is_file, draft.rglob("*"))):
                    name = str(path.relative_to(draft))
                    if name in MARKERS:
                        markers[name] = path.read_bytes()
                    else:
                        bucket.upload(path, folder / name)
                        uploaded.append(name)
    return uploaded, markers
