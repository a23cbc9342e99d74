"""Folders that are either on a local disk or in a Google Cloud Storage bucket.

`locate` turns a user's name for a folder into a `Location`, `local_copy` makes its files readable, and `publish` writes
a set of files to it safely.
"""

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
    Location = PurePath  # This is the base class of both types, and saves importing etils.

__all__ = ["Location", "Writer", "is_published", "local_copy", "locate", "publish"]


def locate(name: str | os.PathLike[str]) -> Location:
    """Return the absolute location of a user's path or gs:// name. A bucket must exist and be readable."""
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
    """Return a local folder with the files of `folder` that match a pattern, downloading them from a bucket."""
    if isinstance(folder, Path):
        if not folder.is_dir():
            raise missing_path("The folder", folder)
        return folder
    listing = bucket.listing(folder)
    if not listing:
        raise ConfigError(f"The folder {folder} does not exist. Check its name.")
    if fnmatch.filter(listing, "*.safetensors") and listing.keys().isdisjoint(MARKERS):
        raise ConfigError(f"{folder} has weights but no config.json, as when an upload is unfinished. Export it again.")
    return downloads.download(folder, patterns)


def is_published(folder: Location) -> bool:
    """Return whether a `publish` to the folder has finished."""
    return folder.exists() if isinstance(folder, Path) else not bucket.listing(folder).keys().isdisjoint(MARKERS)
