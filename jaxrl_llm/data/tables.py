"""Rows of CSV and its kin. They bypass Arrow, which would turn `007` into 7: every value stays text."""

import collections
import contextlib
import csv
import io
from collections.abc import Sequence
from pathlib import Path

from jaxrl_llm.data.files import Located, folded
from jaxrl_llm.errors import ConfigError

_DELIMITERS = ",;\t|"
_TITLE_LINES = 20  # how far down a header is looked for


def parse_table(text: str, path: Path, known: Sequence[str], names: Sequence[str] = ()) -> Located:
    """Yield the rows under the line that has most of the `known` columns or, given their `names`, all the rows."""
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    lines = list(io.StringIO(text, newline=None))
    delimiter, skip = _find_header(lines[:_TITLE_LINES], {folded(name) for name in known}, len(names))
    _check_title(path, lines[: skip + 1], delimiter)
    lines, header = lines[skip:], list(names)
    if delimiter == "\t" and len({line.count("\t") for line in lines if line.strip()}) == 1 and "\t" in lines[0]:
        lines = list(map(_with_bare_quotes_escaped, lines))
    spaced = bool(lines) and not names and f"{delimiter} " in lines[0]  # typed as "a, b"
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    line = skip + 1
    try:
        for cells in reader:
            where, line = f"{path}, line {line}", skip + reader.line_num + 1
            if not any(cell.strip() for cell in cells):
                continue
            if not header:
                header = [cell.strip() for cell in cells]
                if twice := [name for name, count in collections.Counter(header).items() if name and count > 1]:
                    raise ConfigError(f"{where} names the column {twice[0]!r} twice. Rename one.")
            elif any(cells[len(header) :]) or any(header[len(cells) :]):
                raise ConfigError(
                    f"{where} has {len(cells)} values, but the header has {len(header)}. "
                    f"Give each column a value, and put quotes around any that holds {delimiter!r}."
                )
            elif names or len(header) == 1 or [cell.strip() for cell in cells] != header:  # Joined files repeat it.
                yield where, {name: cell for name, cell in zip(header, cells, strict=False) if name}
    except csv.Error as error:
        raise ConfigError(f"{path}, line {line} is not valid CSV ({error}). Check its quotes.") from None


def _check_title(path: Path, lines: list[str], delimiter: str) -> None:
    """Refuse a line that could as well be a row as a title. The last of the `lines` is the header."""
    rows = [next(csv.reader([line], delimiter=delimiter), []) for line in lines]
    for number, cells in enumerate(rows[:-1], 1):
        filled = sum(bool(cell.strip()) for cell in cells)
        if len(cells) == len(rows[-1]) and filled >= min(len(cells), 2) and filled:
            raise ConfigError(
                f"{path}, line {len(rows)} looks like the header, but line {number} above it has as many values, so "
                "it could be a row. Delete it if it is a title. If it is the header, name its columns in data.rename. "
                "If there is no header, list the source's `columns`."
            )


def _with_bare_quotes_escaped(line: str) -> str:
    """Tab-separated files often quote nothing, so that a value may simply start with a quotation mark."""
    if '"' in line:
        with contextlib.suppress(csv.Error):
            if len(next(csv.reader([line], delimiter="\t", strict=True))) == line.count("\t") + 1:
                return line
        return "\t".join('"' + cell.replace('"', '""') + '"' for cell in line.rstrip("\n").split("\t")) + "\n"
    return line


def _find_header(lines: list[str], known: set[str], columns: int) -> tuple[str, int]:
    """The delimiter, and how many lines stand above the header. A file of so many `columns` has none."""
    cells = {(d, n): next(csv.reader([line], delimiter=d), []) for n, line in enumerate(lines) for d in _DELIMITERS}
    widths = collections.Counter((d, len(row)) for (d, _), row in cells.items() if len(row) > 1)
    if columns:
        return max(_DELIMITERS[::-1], key=lambda delimiter: widths[delimiter, columns]), 0

    def fitness(place: tuple[str, int]) -> tuple[int, int, int]:
        """Known names; then as many cells as the other lines have, which a title lacks; then the earliest."""
        named = len(known & set(map(folded, cells[place])))
        return named, widths[place[0], len(cells[place])], -place[1]

    return max(cells, key=fitness, default=(",", 0))
