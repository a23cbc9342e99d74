"""Rows of JSON, JSONL and plain lines.

They bypass Arrow, which would turn a date into a timestamp, and refuse a column of mixed types.
"""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxrl_llm.data.decoding import read_text
from jaxrl_llm.data.limits import TOO_DEEP
from jaxrl_llm.errors import ConfigError, summary

Row = dict[str, Any]
Located = Iterator[tuple[str, Any]]  # each row, after where it stands

_JOINED = "\ufeff"  # Files that were joined keep their byte-order marks.
_ONE_DOCUMENT = re.compile(r"\s*(\[|\{[ \t]*[\r\n])")  # A list, or an object that is spread over several lines.


def json_rows(path: Path) -> Located:
    return parse_json(read_text(path), path)


def parse_json(text: str, path: Path) -> Located:
    """Yield the items of a JSON list, or else each line's value, whichever the file's name promises."""
    if not _ONE_DOCUMENT.match(text):
        for number, line in _lines(text):
            yield f"{path}, line {number}", _loaded(line.removeprefix(_JOINED), path, number)
    elif isinstance(document := _loaded(text, path, 1), list):
        yield from ((f"{path}, item {number}", item) for number, item in enumerate(document, 1))
    else:
        yield f"{path}, line 1", document


def parse_lines(text: str, path: Path) -> Located:
    """Yield each line that is not blank, as the column `text`."""
    return ((f"{path}, line {number}", {"text": line}) for number, line in _lines(text))


def folded(name: str) -> str:
    """Return a column's name, whatever its case and spacing."""
    return "_".join(name.lower().split())


def _lines(text: str) -> Iterator[tuple[int, str]]:
    lines = enumerate(io.StringIO(text, newline=None), 1)
    return ((number, line.rstrip("\n")) for number, line in lines if line.strip())


def _loaded(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        place = f"{path}, line {first_line + error.lineno - 1}, column {error.colno}"
        raise ConfigError(
            f"{place} is not valid JSON ({error.msg.removesuffix(' at')}). Save one list of rows, or one row a line."
        ) from None
    except RecursionError:
        raise ConfigError(f"The value that starts at {path}, line {first_line} {TOO_DEEP}. Flatten it.") from None
    except ValueError as error:  # such as a number with too many digits
        raise ConfigError(f"{path}, line {first_line} cannot be read ({summary(error)}). Fix that value.") from None
