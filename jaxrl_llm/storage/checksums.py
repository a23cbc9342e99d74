"""The sizes and CRC-32C checksums of files. A bucket records both, so checking its files needs no download."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import google_crc32c

from jaxrl_llm.storage import Location, bucket

Checksum = tuple[int, int | None]  # The size in bytes, and the CRC-32C unless the bucket withholds it.
_BLOCK = 2**22  # The bytes that are read at a time.


def checksums(folder: Location, names: Sequence[str] | None = None) -> dict[str, Checksum]:
    """Return the size and checksum of each file under a folder, by its relative path.

    For a local folder, `names` limits the result to those of the named files that exist.
    """
    if not isinstance(folder, Path):
        return _on_record(folder)
    if names is None:
        names = sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
    with ThreadPoolExecutor(8, "checksums") as pool:
        results = pool.map(_computed, [folder / name for name in names])
        return {name: checksum for name, checksum in zip(names, results, strict=True) if checksum}


def _computed(path: Path) -> Checksum | None:
    """Return the size and checksum of a local file, or None if there is no such file."""
    size = 0
    crc = 0
    try:
        with path.open("rb", buffering=0) as file:
            block = min(os.fstat(file.fileno()).st_size + 1, _BLOCK)
            while content := file.read(block):
                size += len(content)
                crc = google_crc32c.extend(crc, content)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        return None
    return size, crc


def _on_record(folder: bucket.Remote) -> dict[str, Checksum]:
    """Return the sizes and checksums that a bucket has recorded for the files under a folder."""
    return {name: (int(entry["size"]), bucket.recorded_crc(entry)) for name, entry in bucket.files(folder).items()}
