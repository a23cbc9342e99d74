"""Where a resume cuts a log, and whether the lines that it keeps are whole."""

import contextlib
import json
from collections.abc import Iterable

from jaxrl_llm.errors import ConfigError
from jaxrl_llm.storage import Location


def size_until(step: int, lines: Iterable[bytes], log: Location) -> int:
    """Of the lines up to `step`. Those after may be in any state, as a crash or a full disk left them."""
    size, last, end = 0, -1, None
    for number, line in enumerate(lines, 1):
        own = step_of(line)
        if own is not None and own <= step:
            if end:
                raise _damaged(log, *end)
            size, last = size + len(line), own
        elif not end and not line.strip():
            size += len(line)
        elif not end:
            end = number, line
    if end and last < step and end[1].endswith(b"\n") and step_of(end[1]) is None:
        raise _damaged(log, *end)
    return size


def step_of(line: bytes) -> int | None:
    """Return the step of a log's line, or None if the line is damaged."""
    with contextlib.suppress(ValueError, RecursionError):
        if line.endswith(b"\n") and isinstance(record := json.loads(line), dict):
            return record["step"] if isinstance(record.get("step"), int) else None
    return None


def _damaged(log: Location, number: int, line: bytes) -> ConfigError:
    return ConfigError(f"Line {number} of {log} is damaged: {line[:60]!r}. Mend or remove it, then resume.")
