"""Files' sizes and CRC-32Cs. A bucket has both on record, so nothing need be downloaded."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import google_crc32c

from jaxrl_llm.storage import Location, bucket

Checksum = tuple[int, int | None]  # a store may keep the second to itself
_BLOCK = 2**22  # bytes


def checksums(folder: Location, names: Sequence[str] | None = None) -> dict[str, Checksum]:
    """Of every file under a folder, by its path from there; or of those of `names` that exist."""
    if not isinstance(folder, Path):
        return _on_record(folder)
    if names is None:
        names = sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
    with ThreadPoolExecutor(8, "checksums") as pool:
        found = pool.map(_computed, [folder / name for name in names])
        return {name: checksum for name, checksum in zip(names, found, strict=True) if checksum}


def _computed(path: Path) -> Checksum | None:
    size = crc = 0
    try:
        with path.open("rb", buffering=0) as file:
            block = min(os.fstat(file.fileno()).st_size + 1, _BLOCK)
            while content := file.read(block):
                size, crc = size + len(content), google_crc32c.extend(crc, content)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        return None
    return size, crc


def _on_record(folder: bucket.Remote) -> dict[str, Checksum]:
    return {name: (int(entry["size"]), bucket.recorded_crc(entry)) for name, entry in bucket.files(folder).items()}
