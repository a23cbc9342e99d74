"""This module reads rows from JSON, JSONL, CSV, TSV and text files, and cuts pretraining text into sequences.

The standard library's `json` and `csv` do the parsing. The code around them finds a table's header and delimiter,
enforces size limits, and reports the line of each row. `datasets` is not used for these formats, because it infers
column types: `007` in a CSV would become 7, and a date in JSON would become a timestamp. Its rows also have no line
numbers for error messages. `csv.Sniffer` is not used because it cannot find a header below title lines.
"""

import collections
import contextlib
import csv
import dataclasses
import gzip
import itertools
import json
import re
import reprlib
import sys
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxrl_llm.data import limits
from jaxrl_llm.data.limits import TOO_DEEP, check_text
from jaxrl_llm.errors import ConfigError, suggest, summary

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

type Tokenizer = PreTrainedTokenizerBase
Row = dict[str, Any]
Located = Iterator[tuple[str, Any]]  # Each item is a location, such as "a.jsonl, line 3", and the row found there.

_BYTE_ORDER_MARK = "\ufeff"  # Concatenated files keep theirs, so any line may start with this.
_SINGLE_DOCUMENT = re.compile(r"\s*(\[|\{[ \t]*[\r\n])")  # This starts a list, or an object of several lines.
_DELIMITERS = ",;\t|"
_TITLE_LINES = 20  # A table's header must be within this many lines of the top.
_TEXT_COLUMN = "text"


def read_text(path: Path, encoding: str | None = None, setting: str | None = None) -> str:
    """Return a file's text, decoded as `encoding` or else UTF-8. Errors name `setting` as the key for the encoding."""
    return "".join(TextFile(path, encoding, setting, newline=""))


@dataclasses.dataclass(frozen=True)
class TextFile:
    """A text file, which may be compressed. Iterating over it reads its lines, and holds only one at a time.

    Attributes:
        path: The file.
        encoding: Its encoding. The default is UTF-8.
        setting: The key that sets the encoding, for error messages.
        newline: As for `open`. By default, every kind of line end becomes a line feed.
    """

    path: Path
    encoding: str | None = None
    setting: str | None = None
    newline: str | None = None

    def __iter__(self) -> Iterator[str]:
        """Yield each line with its end, and raise `ConfigError` as soon as a size limit is passed."""
        path = self.path
        is_gzip = path.suffix.lower() == ".gz"
        # A .json file may list all its rows on one line, so its lines have no length limit.
        is_json = path.name.lower().removesuffix(".gz").endswith(".json")
        opener = gzip.open if is_gzip else open
        number = 0
        try:
            room = max(limits.ROW, limits.GZIP_RATIO * path.stat().st_size) if is_gzip else sys.maxsize - 2
            longest = room if is_json else limits.ROW
            with opener(path, "rt", encoding=self._codec, errors="surrogateescape", newline=self.newline) as file:
                while line := file.readline(longest + 2):
                    number += 1
                    room -= len(line)
                    if len(line) > longest and not is_json and len(line.rstrip("\r\n")) > longest:
                        raise ConfigError(
                            f"{path}, line {number} has over {longest:,} characters. Shorten that row or, if the line "
                            "is a list of rows, end the file's name in .json."
                        )
                    if room < 0:
                        raise ConfigError(
                            f"{path} unpacks to over {limits.GZIP_RATIO} times its size. If that is right, unpack it "
                            "first."
                        )
                    if not line.isascii():
                        line.encode()  # This fails on a byte that could not be decoded.
                    if "\0" in line:
                        raise ConfigError(f"{path} holds NUL bytes, so it is not text in {self._codec}. {self._advice}")
                    yield line.removeprefix(_BYTE_ORDER_MARK) if number == 1 else line
        except UnicodeError:
            raise ConfigError(f"{path}, line {max(number, 1)} is not valid {self._codec}. {self._advice}") from None
        except (OSError, EOFError, zlib.error) as error:
            raise ConfigError(f"{path} cannot be read ({summary(error)}).") from None

    @property
    def _codec(self) -> str:
        return self.encoding or "UTF-8"

    @property
    def _advice(self) -> str:
        if self.setting is None:
            return "Save it as UTF-8."
        return f"Save it as UTF-8, or set {self.setting} to its encoding, such as cp1252 or utf-16."


def json_rows(path: Path) -> Located:
    """Return the rows of a JSON or JSONL file, each with its location."""
    return parse_json(TextFile(path))


def parse_json(file: TextFile) -> Located:
    """Yield the items of a JSON list, or else the value on each line. The content decides, not the file's suffix."""
    path = file.path
    lines = enumerate(file, 1)
    first = next(((number, line) for number, line in lines if line.strip()), None)
    if first is None:
        return
    if not _SINGLE_DOCUMENT.match(first[1]):
        for number, line in _without_blanks(itertools.chain([first], lines)):
            yield f"{path}, line {number}", _parse_value(line.removeprefix(_BYTE_ORDER_MARK), path, number)
        return
    document = _parse_value("".join(line for _, line in itertools.chain([first], lines)), path, first[0])
    if isinstance(document, list):
        yield from ((f"{path}, item {number}", item) for number, item in enumerate(document, 1))
    else:
        yield f"{path}, line 1", document


def parse_lines(file: TextFile) -> Located:
    """Yield each line that is not blank, as the column `text`."""
    return ((f"{file.path}, line {number}", {"text": line}) for number, line in _without_blanks(enumerate(file, 1)))


def normalised_name(name: str) -> str:
    """Return a column's name in lower case, with underscores in place of spaces."""
    return "_".join(name.lower().split())


def _without_blanks(lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    return ((number, line.rstrip("\n")) for number, line in lines if line.strip())


def _parse_value(text: str, path: Path, first_line: int) -> object:
    """Return the JSON value in `text`, which starts at `first_line` of the file."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        place = f"{path}, line {first_line + error.lineno - 1}, column {error.colno}"
        raise ConfigError(
            f"{place} is not valid JSON ({error.msg.removesuffix(' at')}). Save one list of rows, or one row a line."
        ) from None
    except RecursionError:
        raise ConfigError(f"The value that starts at {path}, line {first_line} {TOO_DEEP}. Flatten it.") from None
    except ValueError as error:  # For example, a number may have too many digits.
        raise ConfigError(f"{path}, line {first_line} cannot be read ({summary(error)}). Fix that value.") from None


def parse_table(file: TextFile, known: Sequence[str], names: Sequence[str] = ()) -> Located:
    """Yield the rows of a delimited table, with every value as text.

    The header is the line with the most `known` column names. If `names` is given, the table has no header.
    """
    path = file.path
    csv.field_size_limit(max(limits.ROW + 1, csv.field_size_limit()))
    remaining = iter(file)
    top = list(itertools.islice(remaining, _TITLE_LINES))
    delimiter, skip = _find_header(top, {normalised_name(name) for name in known}, len(names))
    _check_title(path, top[: skip + 1], delimiter)
    lines: Iterable[str] = itertools.chain(top[skip:], remaining)
    first_line = "".join(top[skip : skip + 1])
    header = list(names)
    # If every line has the same number of tabs, each tab is a delimiter, even one that follows a quotation mark.
    tabs = first_line.count("\t") if delimiter == "\t" else 0
    if tabs and all(line.count("\t") == tabs for line in itertools.islice(file, skip, None) if line.strip()):
        lines = map(_with_bare_quotes_escaped, lines)
    spaced = not names and f"{delimiter} " in first_line  # The header reads "a, b".
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    line = skip + 1
    try:
        for cells in reader:
            where = f"{path}, line {line}"
            line = skip + reader.line_num + 1
            if not any(cell.strip() for cell in cells):
                continue
            if not header:
                header = [cell.strip() for cell in cells]
                repeated = [name for name, count in collections.Counter(header).items() if name and count > 1]
                if repeated:
                    raise ConfigError(f"{where} names the column {repeated[0]!r} twice. Rename one of the two.")
            elif any(cells[len(header) :]) or any(header[len(cells) :]):
                raise ConfigError(
                    f"{where} has {len(cells)} values, but the header has {len(header)}. "
                    f"Give each column a value, and put quotes around any that holds {delimiter!r}."
                )
            elif names or len(header) == 1 or [cell.strip() for cell in cells] != header:
                # The condition skips a repeated header, which concatenated files have.
                yield where, {name: cell for name, cell in zip(header, cells, strict=False) if name}
    except csv.Error as error:
        raise ConfigError(f"{path}, line {line} is not valid CSV ({error}). Check its quotes.") from None


def _check_title(path: Path, lines: list[str], delimiter: str) -> None:
    """Raise `ConfigError` if a line above the header could be a row. The last of `lines` is the header."""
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
    """Return a TSV line as valid CSV. TSV files often quote nothing, so a value may start with a quotation mark."""
    if '"' in line:
        with contextlib.suppress(csv.Error):
            if len(next(csv.reader([line], delimiter="\t", strict=True))) == line.count("\t") + 1:
                return line
        return "\t".join('"' + cell.replace('"', '""') + '"' for cell in line.rstrip("\n").split("\t")) + "\n"
    return line


def _find_header(lines: list[str], known: set[str], columns: int) -> tuple[str, int]:
    """Return the delimiter and the number of lines above the header.

    A nonzero `columns` says that the table has that many columns and no header.
    """
    cells = {
        (delimiter, number): next(csv.reader([line], delimiter=delimiter), [])
        for number, line in enumerate(lines)
        for delimiter in _DELIMITERS
    }
    widths = collections.Counter((delimiter, len(row)) for (delimiter, _), row in cells.items() if len(row) > 1)
    if columns:
        return max(_DELIMITERS[::-1], key=lambda delimiter: widths[delimiter, columns]), 0

    def fitness(candidate: tuple[str, int]) -> tuple[int, int, int]:
        """Prefer more known names, then a width that other lines share (a title's differs), then an earlier line."""
        delimiter, number = candidate
        known_names = len(known & set(map(normalised_name, cells[candidate])))
        return known_names, widths[delimiter, len(cells[candidate])], -number

    return max(cells, key=fitness, default=(",", 0))


def cut(rows: Located, key: str, tokenizer: Tokenizer, end: tuple[int, ...], length: int) -> np.ndarray:
    """Return the rows' texts as `N` sequences of token ids, with shape [N, length + 1].

    The texts are concatenated, each followed by `end`. Each sequence starts with the last token of the previous one.
    """
    texts = []
    for where, row in rows:
        if not isinstance(row, Mapping) or _TEXT_COLUMN not in row:
            near = suggest(_TEXT_COLUMN, row) if isinstance(row, Mapping) else ""
            raise ConfigError(f"{where} has no column {_TEXT_COLUMN!r}, from which {key} is read. {near}".rstrip())
        if not isinstance(row[_TEXT_COLUMN], str):
            raise ConfigError(
                f"{where} has {reprlib.repr(row[_TEXT_COLUMN])} in column {_TEXT_COLUMN!r}. It must be text."
            )
        try:
            check_text(len(row[_TEXT_COLUMN]))
            if row[_TEXT_COLUMN].strip():
                texts.append(np.array([*tokenizer.encode(row[_TEXT_COLUMN]), *end], np.int32))
        except ConfigError as error:
            raise ConfigError(f"{where} {error}") from None
        except TypeError as error:  # The tokenizer raises this for an unpaired surrogate.
            raise ConfigError(f"{where} cannot be tokenised: {error}") from None
    ids = np.concatenate([np.zeros(0, np.int32), *texts])
    if len(ids) <= length:
        raise ConfigError(
            f"{key} has {len(ids)} tokens, too few for one piece of {length}. Add text, or lower "
            "method.pretraining.length."
        )
    # Any remaining tokens go in a last sequence that overlaps the previous one, so that no token is left out.
    last = [ids[None, -length - 1 :]] if (len(ids) - 1) % length else []
    return np.concatenate([np.lib.stride_tricks.sliding_window_view(ids, length + 1)[::length], *last])
