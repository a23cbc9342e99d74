"""The report's file."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

from jaxrl_llm.errors import ConfigError

FORMAT = "jaxrl-llm doctor 1"
_LARGEST = 2**24  # Bytes. A larger file is no report, and is not read.


def check_destination(path: Path) -> None:
    """Refuse a path that cannot be written, or that holds anything but an earlier report."""
    if not path.parent.is_dir():
        raise ConfigError(f"The folder of {str(path)!r} does not exist. Create it, or pass --into a local file.")
    if not os.access(path.parent, os.W_OK):
        raise ConfigError(f"The folder of {str(path)!r} is not writable. Pass --into a file in another folder.")
    if os.path.lexists(path) and not _is_report(path):
        raise ConfigError(f"{path} exists and is not a doctor's report. Pass --into another file.")


def write_report(path: Path, report: dict[str, Any]) -> None:
    """Replace the file in one step, so that a crash leaves a whole report. NaN and infinities become strings."""
    strict = json.loads(json.dumps(report), parse_constant=str)
    with tempfile.TemporaryDirectory(prefix=".doctor-", dir=path.parent) as folder:
        draft = Path(folder) / path.name
        with draft.open("w") as file:
            file.write(json.dumps(strict, indent=2) + "\n")
            file.flush()
            os.fsync(file.fileno())  # A kernel that hangs a chip may take the host down too.
        draft.replace(path)


def _is_report(path: Path) -> bool:
    if path.is_symlink() or not path.is_file() or path.stat().st_size > _LARGEST:
        return False
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        return False
    return isinstance(content, dict) and content.get("format") == FORMAT
