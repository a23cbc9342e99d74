"""Folders that may be local or in an object store."""

import fnmatch
import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import TYPE_CHECKING

from jaxrl_llm.errors import ConfigError, missing_path
from jaxrl_llm.storage import bucket, downloads
from jaxrl_llm.storage.publishing import MARKERS, Writer, publish

if TYPE_CHECKING:
    from etils import epath

    type Location = Path | epath.Path
else:
    Location = PurePath  # the base of both, which spares the import

__all__ = ["Location", "Writer", "is_published", "local_copy", "locate", "publish"]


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
    return downloads.download(folder, patterns)


def is_published(folder: Location) -> bool:
    """Whether a `publish` to it has finished."""
    return folder.exists() if isinstance(folder, Path) else not bucket.listing(folder).keys().isdisjoint(MARKERS)
