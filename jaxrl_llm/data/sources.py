"""This module opens a data source and yields its rows. It is the first stage of loading.

A source is a file, a folder, a hub dataset, a `datasets.Dataset` or a list of dicts. `datasets` loads hub datasets,
folders and Parquet files, and parses split slices such as `train[90%:]` or `train[:100]+test`. The module `readers`
parses text files.
"""

import itertools
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxrl_llm.data.conversations import is_message
from jaxrl_llm.data.limits import check_row
from jaxrl_llm.data.readers import Located, parse_json, parse_lines, parse_table, read_text
from jaxrl_llm.errors import ConfigError, missing_path, suggest, summary
from jaxrl_llm.models.files import looks_local

ONLY_SPLIT = "train"  # `datasets` gives this split name to all the rows of a file.
_FORMATS = (".jsonl", ".json", ".csv", ".tsv", ".txt", ".parquet")
_RENDERED_COLUMNS = ("tools", "functions", "chat_template_kwargs")  # The chat template reads these columns.


def take_split(split: str, key: str, names: Collection[str], rows_of: Callable[[str], Located]) -> Located:
    """Return the rows that `split` selects from a source whose splits have these `names`."""
    parts = [part.strip() for part in split.split("+")]
    for part in parts:
        name = part.partition("[")[0]
        if name not in names:
            message = f"{key} has no split {name!r}. {suggest(name, names)}"
            if list(names) == [ONLY_SPLIT]:
                message += " All its rows are in that split, and 'train[90%:]' takes a share of them."
            raise ConfigError(message)
    return itertools.chain(*(_sliced(part, key, rows_of) if "[" in part else rows_of(part) for part in parts))


def _sliced(part: str, key: str, rows_of: Callable[[str], Located]) -> Located:
    """Return the rows of one sliced split, such as `train[:100]`."""
    import datasets

    name = part.partition("[")[0]
    try:
        instruction = datasets.ReadInstruction.from_spec(part)
    except ValueError as error:
        raise ConfigError(
            f"{key} has the split {part!r}, which cannot be read ({summary(error)}). Write it as '{name}[:100]' or "
            f"'{name}[90%:]'."
        ) from None
    rows = list(rows_of(name))
    (bounds,) = instruction.to_absolute({name: len(rows)})
    return iter(rows[bounds.from_ : bounds.to])


def read_rows(
    source: Any,
    key: str,
    known: Sequence[str],
    split: str | None = None,
    subset: str | None = None,
    names: Sequence[str] = (),
    usual_split: str = ONLY_SPLIT,
    encoding: str | None = None,
) -> Located:
    """Return each row of a file, a hub dataset, a `Dataset` or a list of dicts, with its location.

    Args:
        source: The path, hub name or object.
        key: The setting that names the source, for error messages.
        known: Column names that the source may have. They are used to find a table's header.
        split: The split or slice to take.
        subset: The configuration of a hub dataset.
        names: The column names of a delimited file that has no header.
        usual_split: The split to take from a source that has several, if `split` is None.
        encoding: The encoding of a text file. The default is UTF-8.
    """
    is_named = isinstance(source, str | os.PathLike)
    path = Path(source).expanduser() if is_named else Path()
    suffix = _file_format(source, path, key) if is_named else None
    if subset is not None and (suffix or not is_named):
        raise ConfigError(f"{key}.subset is {subset!r}, but only a hub dataset or a folder has subsets. Leave it out.")
    if names and suffix not in (".csv", ".tsv", ".txt"):
        raise ConfigError(f"{key}.columns is for a .csv, .tsv or .txt file with no header. Use data.rename.")

    def text_rows(_: str) -> Located:
        text = read_text(path, encoding, "data.encoding" if key.startswith("data.") else None)
        if names or suffix in (".csv", ".tsv"):
            yield from parse_table(text, path, known, names)
        elif suffix == ".txt":
            yield from parse_lines(text, path)
        else:
            yield from parse_json(text, path)

    if suffix and suffix != ".parquet":
        return _size_checked(take_split(split or ONLY_SPLIT, key, [ONLY_SPLIT], text_rows))
    if is_named:
        source_name = str(source)
        source = _load_dataset(path if path.exists() else source_name, key, subset)
        key = source_name  # From here on, messages locate a row by the dataset's name.
    if not isinstance(source, Iterable):
        raise ConfigError(f"{key} is {source!r}. Give a file, a hub name, a Dataset or a list of dicts.")
    splits = source if isinstance(source, Mapping) else {ONLY_SPLIT: source}
    split = split or (usual_split if splits is source and not suffix else ONLY_SPLIT)
    return take_split(split, key, splits, lambda name: _listed_rows(splits[name], key))


def _file_format(source: object, path: Path, key: str) -> str | None:
    """Return the suffix that tells a file's format, or None for a folder or a hub name."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if not path.exists() and (suffix in _FORMATS or looks_local(str(source))):
        raise missing_path(key, path)
    if path.is_file() and suffix not in _FORMATS:
        raise ConfigError(f"{key} is {source}, whose format is not known. Use one of {', '.join(_FORMATS)}.")
    return suffix if path.is_file() else None


def _size_checked(rows: Located) -> Located:
    """Yield the rows, raising `ConfigError` at the first row that is over a size limit."""
    for where, row in rows:
        check_row(row, where)
        yield where, row


def _listed_rows(source: Any, key: str) -> Located:
    """Return the rows of a `Dataset` or any other iterable, each with its row number as its location."""
    is_arrow = hasattr(source, "with_format")
    numbered = enumerate(source.with_format(None) if is_arrow else source, 1)
    rows = _size_checked((f"{key}, row {number}", row) for number, row in numbered)
    if not is_arrow:
        return rows
    return ((where, {name: _without_arrow_nulls(name, value) for name, value in row.items()}) for where, row in rows)


def _load_dataset(source: Path | str, key: str, subset: str | None) -> Any:
    """Return a Parquet file, a folder or a hub dataset, as loaded by `datasets`."""
    import datasets

    is_saved = isinstance(source, Path) and any(
        (source / name).exists() for name in ("state.json", "dataset_dict.json")
    )
    if is_saved and subset is not None:
        raise ConfigError(f"{key}.subset is {subset!r}, but a saved dataset has no subsets. Leave it out.")
    try:
        if isinstance(source, Path) and source.is_file():
            return datasets.load_dataset("parquet", data_files=str(source))
        return datasets.load_from_disk(source) if is_saved else datasets.load_dataset(str(source), subset)
    except Exception as error:  # `datasets` passes on errors from Arrow, the hub client and HTTP.
        advice = "Check the file." if isinstance(source, Path) else "Check the name and `subset`, or name a local file."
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
