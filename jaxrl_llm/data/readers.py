"""From a file to its text.

Rows of JSON, JSONL and plain lines.

They bypass Arrow, which would turn a date into a timestamp, and refuse a column of mixed types.

Rows of CSV and its kin. They bypass Arrow, which would turn `007` into 7: every value stays text.

Plain text, as pieces of one length.
"""

import collections
import contextlib
import csv
import gzip
import io
import json
import re
import reprlib
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl_llm.data import limits
from jaxrl_llm.data.limits import TOO_DEEP, check_text
from jaxrl_llm.errors import ConfigError, suggest, summary

_BLOCK = 2**20
_SAVE = "Save it as UTF-8"


def read_text(path: Path, encoding: str | None = None, setting: str | None = None) -> str:
    """Return a file's text, which is UTF-8 unless `encoding` is given. `setting` is the key that would give it."""
    try:
        content = _read_bytes(path)
    except (OSError, EOFError, zlib.error) as error:
        raise ConfigError(f"{path} cannot be read ({summary(error)}).") from None
    advice = f"{_SAVE}, or set {setting} to its encoding, such as cp1252 or utf-16." if setting else f"{_SAVE}."
    try:
        text = content.decode(encoding or "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line} is not valid {encoding or 'UTF-8'}. {advice}") from None
    if "\0" in text:
        raise ConfigError(f"{path} holds NUL bytes, so it is not text in {encoding or 'UTF-8'}. {advice}")
    return text.removeprefix("\ufeff")


def _read_bytes(path: Path) -> bytearray:
    """It stops where a limit is passed. A .json file may be one line that lists every row."""
    packed, listed = path.suffix.lower() == ".gz", path.name.lower().removesuffix(".gz").endswith(".json")
    content, line_start = bytearray(), 0
    with gzip.open(path) if packed else path.open("rb") as file:
        while block := file.read(_BLOCK):
            if (end := max(block.rfind(b"\n"), block.rfind(b"\r"))) >= 0:
                line_start = len(content) + end + 1
            content += block
            if len(content) - line_start > limits.ROW and not listed:
                line = content.count(b"\n", 0, line_start) + 1
                raise ConfigError(
                    f"{path}, line {line} has over {limits.ROW:,} bytes. Shorten that row or, if the line is a list "
                    "of rows, end the file's name in .json."
                )
            if packed and len(content) > max(limits.ROW, limits.GZIP_RATIO * path.stat().st_size):
                raise ConfigError(
                    f"{path} unpacks to over {limits.GZIP_RATIO} times its size. If that is right, unpack it first."
                )
    return content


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


COLUMN = "text"


def cut(rows: Located, key: str, tokenizer: Any, end: tuple[int, ...], length: int) -> np.ndarray:
    """[N, length + 1] ids. Each text is followed by `end`, and a piece starts with the last token of the one before."""
    texts = []
    for where, row in rows:
        if not isinstance(row, Mapping) or COLUMN not in row:
            near = suggest(COLUMN, row) if isinstance(row, Mapping) else ""
            raise ConfigError(f"{where} has no column {COLUMN!r}, from which {key} is read. {near}".rstrip())
        if not isinstance(row[COLUMN], str):
            raise ConfigError(f"{where} has {reprlib.repr(row[COLUMN])} in column {COLUMN!r}. It must be text.")
        try:
            check_text(len(row[COLUMN]))
            texts.append(np.array([*tokenizer.encode(row[COLUMN]), *end] if row[COLUMN].strip() else [], np.int32))
        except ConfigError as error:
            raise ConfigError(f"{where} {error}") from None
        except TypeError as error:  # half a surrogate pair
            raise ConfigError(f"{where} cannot be tokenised: {error}") from None
    ids = np.concatenate([np.zeros(0, np.int32), *texts])
    if len(ids) <= length:
        raise ConfigError(
            f"{key} has {len(ids)} tokens, too few for one piece of {length}. Add text, or lower "
            "method.pretraining.length."
        )
    last = [ids[None, -length - 1 :]] if (len(ids) - 1) % length else []  # it overlaps, so that no token is left out
    return np.concatenate([np.lib.stride_tricks.sliding_window_view(ids, length + 1)[::length], *last])
