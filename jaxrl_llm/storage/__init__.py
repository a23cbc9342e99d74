"""Folders that may be local or in an object store."""

import fnmatch
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path, PurePath
from typing import TYPE_CHECKING

from jaxrl_llm.errors import ConfigError, missing_path
from jaxrl_llm.storage import bucket, cache, disk, lease
from jaxrl_llm.storage.bucket import Remote

if TYPE_CHECKING:
    from etils import epath

    type Location = Path | epath.Path
else:
    Location = PurePath  # the base of both, which spares the import

Writer = Callable[[Path], object]  # puts files into the local folder that it is given
MARKERS = ("config.json", "adapter_config.json")  # uploaded last: a folder in a store without one is unfinished


def locate(name: str | os.PathLike[str]) -> Location:
    """The absolute place that a user's name stands for. A bucket is asked whether it exists and may be read."""
    text = os.fspath(name)
    if text.startswith("gs://"):
        return bucket.connect(text)
    if scheme := re.match(r"[A-Za-z][\w+.-]*://", text):
        raise ConfigError(
            f"{text!r} is in {scheme[0]}, which is not supported. Name a local or mounted folder, or gs://."
        )
    if text.startswith("gs:/"):
        raise ConfigError(f"{text!r} lacks a slash, which pathlib drops. Pass gs://{text[4:]} as a string.")
    return Path(text).expanduser().resolve()


def local_copy(folder: Location, patterns: Sequence[str]) -> Path:
    """A local folder that holds those of `folder`'s files that match a pattern."""
    if isinstance(folder, Path):
        if not folder.is_dir():
            raise missing_path("The folder", folder)
        return folder
    if not (listing := bucket.listing(folder)):
        raise ConfigError(f"The folder {folder} does not exist. Check its name.")
    if fnmatch.filter(listing, "*.safetensors") and listing.keys().isdisjoint(MARKERS):
        raise ConfigError(f"{folder} has weights but no config.json, as when an upload is unfinished. Export it again.")
    return cache.download(folder, patterns, listing)


def is_published(folder: Location) -> bool:
    """Whether a `publish` to it has finished."""
    return folder.exists() if isinstance(folder, Path) else not bucket.listing(folder).keys().isdisjoint(MARKERS)


def publish(target: Location, writers: Iterable[Writer], replaces: str = "") -> None:
    """Put what the writers write into `target`, and remove its other files that match the pattern `replaces`.

    For a store, each writer gets an empty folder, whose files are uploaded and deleted before the next one runs.
    """
    if isinstance(target, Path):
        with disk.writing(target):
            _move_in(target, writers, replaces)
    else:
        _upload(target, writers, replaces)


def _upload(target: Remote, writers: Iterable[Writer], replaces: str) -> None:
    old = {name for name, generation in bucket.listing(target).items() if generation}
    written: set[str] = set()
    markers: dict[str, bytes] = {}
    for write in writers:
        with tempfile.TemporaryDirectory(prefix="jaxrl-llm-upload-") as draft:
            with disk.writing(Path(draft)):
                write(Path(draft))
            files = {str(path.relative_to(draft)): path for path in sorted(Path(draft).rglob("*")) if path.is_file()}
            written |= files.keys()
            with bucket.writing(target):
                lease.confirm(target)
                for marker in old.intersection(MARKERS) if files else ():
                    bucket.remove(target / marker)
                    old.remove(marker)
                for name, path in files.items():
                    if name in MARKERS:
                        markers[name] = path.read_bytes()
                    else:
                        bucket.client().put_file(str(path), str(target / name))
    with bucket.writing(target):
        lease.confirm(target)
        for name in fnmatch.filter(old - written, replaces):
            bucket.remove(target / name)
        for name, content in markers.items():
            bucket.write(target / name, content)


def _move_in(target: Path, writers: Iterable[Writer], replaces: str) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as scratch:
        draft = Path(scratch, "draft")
        draft.mkdir()
        for write in writers:
            write(draft)
        if not target.exists():
            draft.rename(target)
            return
        stale = {path.name for path in target.glob(replaces)} if replaces else set()
        for path in list(draft.iterdir()):
            path.replace(target / path.name)
            stale.discard(path.name)
        for name in stale:
            (target / name).unlink()
