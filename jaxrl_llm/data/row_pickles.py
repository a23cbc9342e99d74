"""This module turns rows into bytes and back, so that they can wait on disk or go to another process."""

import contextlib
import io
import pickle
from collections.abc import Iterator
from typing import IO, Any

from jaxrl_llm.data.readers import Located, Row
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.models.vision.images import AllowedUrl

_DATA_MODULES = {"builtins", "collections", "datetime", "decimal", "fractions", "pathlib", "uuid", "zoneinfo"}
_DATA_MODULES |= {"dateutil", "numpy", "pandas", "pytz"}  # Parquet's timestamps come as these packages' objects.
_DATA_MODULES |= {"PIL"}  # `datasets` decodes its images with Pillow.


class _DataPickler(pickle.Pickler):
    """A pickler that refuses functions and the user's own classes, which another process may be unable to import."""

    def reducer_override(self, value: object) -> Any:
        owner = value if callable(value) else type(value)
        package = str(getattr(owner, "__module__", "builtins")).partition(".")[0]
        if package not in _DATA_MODULES and owner is not AllowedUrl:
            raise pickle.PicklingError
        return NotImplemented


def pickled_row(where: str, row: Row) -> bytes | None:
    """Return a row and its location as bytes, or None if the row holds anything but data."""
    file = io.BytesIO()
    try:
        _DataPickler(file).dump((where, row))
    except (pickle.PicklingError, TypeError):
        return None
    return file.getvalue()


def pickled_rows(rows: Located) -> Iterator[bytes]:
    """Yield each row with its location as bytes, or raise `ConfigError` at a row that holds anything but data."""
    for where, row in rows:
        content = pickled_row(where, row)
        if content is None:
            raise ConfigError(
                f"{where} holds a function or another object that is not data, so it cannot be kept on disk. Remove "
                "that value, or set data.cache to false to hold all the rows in memory."
            )
        yield content


def unpickled_rows(file: IO[bytes]) -> Located:
    """Yield each row of a file that holds what `pickled_rows` yielded, and then close the file."""
    with file, contextlib.suppress(EOFError):
        while True:
            yield pickle.load(file)
