"""This module opens a data source and yields its rows. It is the first stage of loading.

A source is a file, a glob of files, a folder, a hub dataset, a `datasets` object or a list of dicts. `datasets` loads
hub datasets and folders, and parses split slices such as `train[90%:]` or `train[:100]+test`. The module `readers`
parses text files. Rows are read as they are needed, and a source can be read any number of times.
"""

import copy
import dataclasses
import functools
import glob
import hashlib
import itertools
import os
import random
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from jaxrl_llm.data.columns import Columns
from jaxrl_llm.data.conversations import is_message
from jaxrl_llm.data.dropped_rows import RowTally
from jaxrl_llm.data.limits import check_row
from jaxrl_llm.data.readers import Located, Row, TextFile, parse_json, parse_lines, parse_table
from jaxrl_llm.data.row_pickles import pickled_row
from jaxrl_llm.errors import ConfigError, Error, missing_path, suggest, summary
from jaxrl_llm.models.files import looks_local

ONLY_SPLIT = "train"  # `datasets` gives this split name to all the rows of a file.
_FORMATS = (".jsonl", ".json", ".csv", ".tsv", ".txt", ".parquet")
_TABLES = (".csv", ".tsv", ".txt")
_RENDERED_COLUMNS = ("tools", "functions", "chat_template_kwargs")  # The chat template reads these columns.
_BATCH_ROWS = 1000  # Arrow data is converted or hashed this many rows at a time.


@dataclasses.dataclass(frozen=True)
class _Files:
    """One file, or the shards that a glob matches, with the settings for reading them."""

    paths: tuple[Path, ...]
    known: tuple[str, ...]
    names: tuple[str, ...]
    encoding: str | None
    setting: str | None

    def rows(self, generator: random.Random | None) -> Located:
        """Yield the rows of each file. With a `generator`, the files come in a random order."""
        for path in generator.sample(self.paths, len(self.paths)) if generator else self.paths:
            yield from _size_checked(self._rows_of(path))

    def _rows_of(self, path: Path) -> Located:
        suffix = _suffix(path)
        file = TextFile(path, self.encoding, self.setting)
        if suffix == ".parquet":
            return _parquet_rows(path)
        if self.names or suffix in (".csv", ".tsv"):
            return parse_table(file, self.known, self.names)
        return parse_lines(file) if suffix == ".txt" else parse_json(file)


@dataclasses.dataclass(frozen=True)
class RawSource:
    """The rows of a source before `data.rename` and `data.map`.

    Attributes:
        key: The setting or the dataset's name, for error messages.
        splits: By each split's name, its files, its `datasets` object or any other iterable of rows.
        split: The splits or slices to take.
    """

    key: str
    splits: Mapping[str, Any]
    split: str

    def __post_init__(self) -> None:
        for name in self._taken:
            if name not in self.splits:
                message = f"{self.key} has no split {name!r}. {suggest(name, self.splits)}"
                if list(self.splits) == [ONLY_SPLIT]:
                    message += " All its rows are in that split, and 'train[90%:]' takes a share of them."
                raise ConfigError(message)

    @property
    def is_stream(self) -> bool:
        """Return whether the source is an `IterableDataset`."""
        return any(_is_arrow(self.splits[name]) and not isinstance(self.splits[name], Sized) for name in self._taken)

    @property
    def is_generator(self) -> bool:
        """Return whether the source can be read only once."""
        return any(isinstance(self.splits[name], Iterator) for name in self._taken)

    def rows(self, generator: random.Random | None = None) -> Located:
        """Return the rows with their locations. With a `generator`, the shards of a whole split are shuffled."""
        parts = [self._sliced(part) if "[" in part else self._split_rows(part, generator) for part in self._parts]
        return itertools.chain(*parts)

    def content_digest(self) -> str | None:
        """Return a hash of everything that decides the rows, or None if the source must be read whole to know them."""
        checksum = xxhash.xxh3_128(ascii((self.key, self.split)).encode())
        for name in dict.fromkeys(self._taken):
            for content in _contents(self.splits[name]):
                if content is None:
                    return None
                checksum.update(content)
        return checksum.hexdigest()

    @property
    def _parts(self) -> list[str]:
        return [part.strip() for part in self.split.split("+")]

    @property
    def _taken(self) -> list[str]:
        return [part.partition("[")[0] for part in self._parts]

    def _split_rows(self, name: str, generator: random.Random | None = None) -> Located:
        split = self.splits[name]
        return split.rows(generator) if isinstance(split, _Files) else _listed_rows(split, self.key)

    def _sliced(self, part: str) -> Located:
        """Return the rows of one sliced split, such as `train[:100]`."""
        import datasets

        name, _, bounds = part.partition("[")
        try:
            instruction = datasets.ReadInstruction.from_spec(part)
        except ValueError as error:
            raise ConfigError(
                f"{self.key} has the split {part!r}, which cannot be read ({summary(error)}). Write it as "
                f"'{name}[:100]' or '{name}[90%:]'."
            ) from None
        split = self.splits[name]
        if isinstance(split, Sized):
            size = len(split)
        else:  # Only a bound that is a share, or that counts from the end, needs the rows to be counted.
            size = sum(1 for _ in self._split_rows(name)) if "%" in bounds or "-" in bounds else sys.maxsize
        (absolute,) = instruction.to_absolute({name: size})
        return itertools.islice(self._split_rows(name), absolute.from_, absolute.to)


class CountedRows(Iterator[tuple[str, Row]]):
    """Rows, with the `count` of those that have been read."""

    def __init__(self, rows: Iterable[tuple[str, Row]]) -> None:
        self.count = 0
        self._rows = iter(rows)

    def __next__(self) -> tuple[str, Row]:
        row = next(self._rows)
        self.count += 1
        return row


class OpenedSource(NamedTuple):
    """An opened source of rows."""

    key: str  # Its place in the config, such as "data.train[1]".
    rows: Located  # The rows after `rename` and `map`. A `copy.copy` reads ahead without consuming them.
    weight: float | None
    unread: CountedRows  # The source's raw rows that `rows` has not read yet.
    left_out: RowTally  # The rows that `map` has dropped so far.
    raw: RawSource
    columns: Columns

    @classmethod
    def of(cls, key: str, raw: RawSource, columns: Columns, weight: float | None = None) -> "OpenedSource":
        """Return a source that is about to yield its first row."""
        unread = CountedRows(raw.rows())
        left_out = RowTally()
        return cls(key, itertools.tee(columns(unread, left_out), 1)[0], weight, unread, left_out, raw, columns)

    def read_ahead(self, count: int) -> None:
        """Pass at least `count` more of the raw rows through `rename` and `map`. They stay in `rows`."""
        end = self.unread.count + count
        for _ in copy.copy(self.rows):
            if self.unread.count >= end:
                break

    def read_again(self, generator: random.Random | None, left_out: RowTally) -> Located:
        """Return the rows from the start. With a `generator`, shards come in a random order."""
        return self.columns(self.raw.rows(generator), left_out)


def read_rows(source: Any, key: str, known: Sequence[str], split: str | None, subset: str | None = None) -> Located:
    """Return each row of a source with its location. The arguments are those of `open_source`."""
    return open_source(source, key, known, split, subset).rows()


def open_source(
    source: Any,
    key: str,
    known: Sequence[str],
    split: str | None = None,
    subset: str | None = None,
    names: Sequence[str] = (),
    usual_split: str = ONLY_SPLIT,
    encoding: str | None = None,
    streaming: bool = False,
) -> RawSource:
    """Find a file, a glob, a hub dataset, a `Dataset` or a list of dicts, without reading its rows.

    Args:
        source: The path, pattern, hub name or object.
        key: The setting that names the source, for error messages.
        known: Column names that the source may have. They are used to find a table's header.
        split: The split or slice to take.
        subset: The configuration of a hub dataset.
        names: The column names of a delimited file that has no header.
        usual_split: The split to take from a source that has several, if `split` is None.
        encoding: The encoding of a text file. The default is UTF-8.
        streaming: Whether a hub dataset or a folder is read in place, and not first converted to Arrow.
    """
    is_named = isinstance(source, str | os.PathLike)
    paths = _files_named(source, key) if is_named else ()
    if subset is not None and (paths or not is_named):
        raise ConfigError(f"{key}.subset is {subset!r}, but only a hub dataset or a folder has subsets. Leave it out.")
    if names and not (paths and all(_suffix(path) in _TABLES for path in paths)):
        raise ConfigError(f"{key}.columns is for a .csv, .tsv or .txt file with no header. Use data.rename.")
    if paths:
        files = _Files(
            paths, tuple(known), tuple(names), encoding, "data.encoding" if key.startswith("data.") else None
        )
        return RawSource(key, {ONLY_SPLIT: files}, split or ONLY_SPLIT)

    if is_named:
        source_name = str(source)
        path = Path(source).expanduser()
        source = _load_dataset(path if path.exists() else source_name, key, subset, streaming)
        key = source_name  # From here on, messages locate a row by the dataset's name.
    if not isinstance(source, Iterable):
        raise ConfigError(f"{key} is {source!r}. Give a file, a hub name, a Dataset or a list of dicts.")
    if isinstance(source, Mapping):
        return RawSource(key, source, split or usual_split)
    if isinstance(source, Iterator) and streaming:
        raise ConfigError(
            f"{key} is a generator, which can be read only once, but a stream is read again for each epoch and each "
            "resume. Give the function that returns the generator."
        )
    if isinstance(source, Iterator) and split:  # A slice may read the rows twice.
        source = list(source)
    return RawSource(key, {ONLY_SPLIT: source}, split or ONLY_SPLIT)


def file_digest(path: Path) -> str:
    """Return a hash of a file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]


def _contents(split: object) -> Iterator[bytes | None]:
    """Yield bytes that determine a split's rows. A None says that the rows cannot be known in this way."""
    if isinstance(split, _Files):
        yield ascii((split, [file_digest(path) for path in split.paths])).encode()
    elif isinstance(split, list | tuple):
        yield from map(functools.partial(pickled_row, ""), split)
    elif _is_arrow(split) and isinstance(split, Sized):
        for table in split.with_format("arrow").iter(_BATCH_ROWS):  # type: ignore[attr-defined]
            yield table.schema.serialize()
            yield from (batch.serialize() for batch in table.combine_chunks().to_batches())
    else:
        yield None


def _files_named(source: str | os.PathLike[str], key: str) -> tuple[Path, ...]:
    """Return the file that a source names, or the files that it matches. A folder or a hub name gives none."""
    path = Path(source).expanduser()
    if path.exists():
        paths = [path] if path.is_file() else []
    elif glob.escape(str(path)) != str(path):
        paths = sorted(Path(match) for match in glob.glob(str(path), recursive=True) if os.path.isfile(match))
        if not paths:
            raise ConfigError(f"{key} is {str(source)!r}, which matches no file. Paths start from {Path.cwd()}.")
    elif _suffix(path) in _FORMATS or looks_local(str(source)):
        raise missing_path(key, path)
    else:
        paths = []
    for file in paths:
        if _suffix(file) not in _FORMATS:
            named = f"is {source}" if file == path else f"matches {file}"
            raise ConfigError(f"{key} {named}, whose format is not known. Use one of {', '.join(_FORMATS)}.")
    return tuple(paths)


def _suffix(path: Path) -> str:
    """Return the suffix that tells a file's format."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _is_arrow(source: object) -> bool:
    """Return whether a source is a `Dataset` or an `IterableDataset`, without importing `datasets`."""
    return hasattr(source, "with_format")


def _size_checked(rows: Located) -> Located:
    """Yield the rows, raising `ConfigError` at the first row that is over a size limit."""
    for where, row in rows:
        check_row(row, where)
        yield where, row


def _listed_rows(source: Any, key: str) -> Located:
    """Return the rows of a `Dataset` or any other iterable, each with its row number as its location."""
    if _is_arrow(source):
        return _size_checked(_arrow_rows(source.with_format(None), key))
    return _size_checked((f"{key}, row {number}", row) for number, row in enumerate(source, 1))


def _arrow_rows(rows: Iterable[Mapping[str, object]], key: str) -> Located:
    """Yield rows that `datasets` reads, each with its row number as its location."""
    try:
        for number, row in enumerate(rows, 1):
            yield f"{key}, row {number}", {name: _without_arrow_nulls(name, value) for name, value in row.items()}
    except Error:
        raise
    except Exception as error:  # `datasets` passes on errors from Arrow, the hub client and HTTP.
        raise ConfigError(f"{key} cannot be loaded ({summary(error)}). Check the data, and try again.") from error


def _parquet_rows(path: Path) -> Located:
    """Return the rows of a Parquet file, which `datasets` decodes by the features that the file records."""
    import datasets
    import pyarrow
    import pyarrow.parquet

    def rows() -> Iterator[Mapping[str, object]]:
        with pyarrow.parquet.ParquetFile(path) as file:
            for batch in file.iter_batches(_BATCH_ROWS):
                # A fingerprint is given, since `datasets` would otherwise hash each table.
                yield from datasets.Dataset(pyarrow.Table.from_batches([batch]), fingerprint="batch")

    return _arrow_rows(rows(), str(path))


def _load_dataset(source: Path | str, key: str, subset: str | None, streaming: bool) -> Any:
    """Return a folder or a hub dataset, as loaded by `datasets`."""
    import datasets

    is_saved = isinstance(source, Path) and any(
        (source / name).exists() for name in ("state.json", "dataset_dict.json")
    )
    if is_saved and subset is not None:
        raise ConfigError(f"{key}.subset is {subset!r}, but a saved dataset has no subsets. Leave it out.")
    try:
        if is_saved:
            return datasets.load_from_disk(source)
        return datasets.load_dataset(str(source), subset, streaming=streaming)
    except Exception as error:  # `datasets` passes on errors from Arrow, the hub client and HTTP.
        if isinstance(source, Path):
            advice = f"Check its files, or name them with a pattern such as {source / '*.jsonl'}."
        else:
            advice = "Check the name and `subset`, or name a local file."
        raise ConfigError(f"{key} is {str(source)!r}, which cannot be loaded ({summary(error)}). {advice}") from None


def _without_arrow_nulls(name: str, value: object) -> object:
    """Return the value of an Arrow column without the nulls that a chat template would render.

    Arrow gives every nested object the keys of all the others, filled with nulls. They are removed only from messages
    and from the columns that templates read, because elsewhere a reward may read a key whose value is null.
    """
    if name in _RENDERED_COLUMNS or is_message(value):
        return without_nulls(value)
    if isinstance(value, dict):
        return {key: _without_arrow_nulls(key, item) for key, item in value.items()}
    return [_without_arrow_nulls("", item) for item in value] if isinstance(value, list) else value


def without_nulls(value: object) -> object:
    """Return `value` without the dict entries that are None, at any depth."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value
