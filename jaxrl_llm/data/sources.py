"""Taking a split of a source, in the notation of `datasets`: `train`, `train[90%:]` or `train[:100]+test`.

Rows from wherever the user keeps them.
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

ONLY_SPLIT = "train"  # The name that `datasets` gives to all the rows of a file.


def take_split(split: str, key: str, names: Collection[str], rows_of: Callable[[str], Located]) -> Located:
    """Return the rows that `split` selects from a source whose splits have these `names`."""
    parts = [part.strip() for part in split.split("+")]
    for part in parts:
        name = part.partition("[")[0]
        if name not in names and list(names) == [ONLY_SPLIT]:
            raise ConfigError(
                f"{key} has no split {name!r}. {suggest(name, names)} All its rows are in that split, and "
                "'train[90%:]' takes a share of them."
            )
        if name not in names:
            raise ConfigError(f"{key} has no split {name!r}. {suggest(name, names)}")
    return itertools.chain(*(_sliced(part, key, rows_of) if "[" in part else rows_of(part) for part in parts))


def _sliced(part: str, key: str, rows_of: Callable[[str], Located]) -> Located:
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


_FORMATS = (".jsonl", ".json", ".csv", ".tsv", ".txt", ".parquet")
_RENDERED_COLUMNS = ("tools", "functions", "chat_template_kwargs")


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
    """Return each row of a file, a hub dataset, a `Dataset` or a list of dicts, with where it stands.

    Args:
        source: The path, name or object.
        key: The setting that it came from, for messages.
        known: Columns that it may have, by which a table's header is found.
        split: The split or the slice to take.
        subset: A hub dataset's configuration.
        names: Of the columns of a delimited file that has no header.
        usual_split: The one to take without `split`, of a source that has several.
        encoding: Of a text file. By default UTF-8.
    """
    is_named = isinstance(source, str | os.PathLike)
    path = Path(source).expanduser() if is_named else Path()
    kind = _format(source, path, key) if is_named else None
    if subset is not None and (kind or not is_named):
        raise ConfigError(f"{key}.subset is {subset!r}, but only a hub dataset or a folder has subsets. Leave it out.")
    if names and kind not in (".csv", ".tsv", ".txt"):
        raise ConfigError(f"{key}.columns is for a .csv, .tsv or .txt file with no header. Use data.rename.")

    def text_rows(_: str) -> Located:
        text = read_text(path, encoding, "data.encoding" if key.startswith("data.") else None)
        if names or kind in (".csv", ".tsv"):
            yield from parse_table(text, path, known, names)
        else:
            yield from parse_lines(text, path) if kind == ".txt" else parse_json(text, path)

    if kind and kind != ".parquet":
        return _checked(take_split(split or ONLY_SPLIT, key, [ONLY_SPLIT], text_rows))
    if is_named:
        key, source = str(source), _load_dataset(path if path.exists() else str(source), key, subset)
    if not isinstance(source, Iterable):
        raise ConfigError(f"{key} is {source!r}. Give a file, a hub name, a Dataset or a list of dicts.")
    splits = source if isinstance(source, Mapping) else {ONLY_SPLIT: source}
    split = split or (usual_split if splits is source and not kind else ONLY_SPLIT)
    return take_split(split, key, splits, lambda name: _listed_rows(splits[name], key))


def _format(source: Any, path: Path, key: str) -> str | None:
    """Return the suffix that tells a file's format, or None for a folder or a hub name."""
    kind = Path(path.name.lower().removesuffix(".gz")).suffix
    if not path.exists() and (kind in _FORMATS or looks_local(str(source))):
        raise missing_path(key, path)
    if path.is_file() and kind not in _FORMATS:
        raise ConfigError(f"{key} is {source}, whose format is not known. Use one of {', '.join(_FORMATS)}.")
    return kind if path.is_file() else None


def _checked(rows: Located) -> Located:
    for where, row in rows:
        check_row(row, where)
        yield where, row


def _listed_rows(source: Any, key: str) -> Located:
    is_arrow = hasattr(source, "with_format")
    numbered = enumerate(source.with_format(None) if is_arrow else source, 1)
    rows = _checked((f"{key}, row {number}", row) for number, row in numbered)
    if not is_arrow:
        return rows
    return ((where, {name: _as_written(name, value) for name, value in row.items()}) for where, row in rows)


def _load_dataset(source: Path | str, key: str, subset: str | None) -> Any:
    import datasets

    is_saved = isinstance(source, Path) and any((source / n).exists() for n in ("state.json", "dataset_dict.json"))
    if is_saved and subset is not None:
        raise ConfigError(f"{key}.subset is {subset!r}, but a saved dataset has no subsets. Leave it out.")
    try:
        if isinstance(source, Path) and source.is_file():
            return datasets.load_dataset("parquet", data_files=str(source))
        return datasets.load_from_disk(source) if is_saved else datasets.load_dataset(str(source), subset)
    except Exception as error:  # datasets passes on the errors of Arrow, the hub's client and HTTP
        advice = "Check the file." if isinstance(source, Path) else "Check the name and `subset`, or name a local file."
        raise ConfigError(f"{key} is {str(source)!r}, which cannot be loaded ({summary(error)}). {advice}") from None


def _as_written(name: str, value: Any) -> Any:
    """Return a value of Arrow's without the nulls that a template would render.

    Arrow gives every nested object the keys of all the others, as nulls. Anywhere but in messages and tools they stay,
    since a reward may read a key whose value is null.
    """
    if name in _RENDERED_COLUMNS or is_message(value):
        return without_nulls(value)
    if isinstance(value, dict):
        return {key: _as_written(key, item) for key, item in value.items()}
    return [_as_written("", item) for item in value] if isinstance(value, list) else value


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value
