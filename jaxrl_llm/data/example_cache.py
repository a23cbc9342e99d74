"""This module keeps a run's tokenised training data on disk, so that a later launch starts at once.

An entry is a folder that is named by its key. It is written under another name and then renamed, so it is whole or
absent. The entries for one value of `data.train` share a parent folder, in which only the most recently used are kept.
"""

import contextlib
import functools
import importlib.metadata
import os
import pickle
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import rich.console
import rich.progress
import xxhash

from jaxrl_llm.data.dataset import ColumnTypes, mixed_columns
from jaxrl_llm.data.dataset_summary import Summariser, Summary
from jaxrl_llm.data.dropped_rows import RowTally
from jaxrl_llm.data.encoding import Encoder
from jaxrl_llm.data.example_files import ExampleFile, ExampleWriter, StoredExamples
from jaxrl_llm.data.examples import digest
from jaxrl_llm.data.parallel_encoding import encoded_chunks
from jaxrl_llm.data.readers import Located
from jaxrl_llm.data.row_pickles import pickled_rows, unpickled_rows
from jaxrl_llm.data.sources import OpenedSource, file_digest
from jaxrl_llm.errors import ConfigError, summary
from jaxrl_llm.storage.downloads import cache_root

_EXAMPLES = "examples.arrow"
_INDEX = "index.pickle"
_HELD_OUT = "held_out.pickle"
_DRAFT = "draft-"
_ENTRIES_KEPT = 3  # For each value of `data.train`.
_DRAFT_SECONDS = 24 * 3600  # A draft that is older than this was left by a launch that was killed.
_LIBRARIES = ("transformers", "tokenizers", "jinja2", "datasets", "numpy", "pillow")


class SourceCount(NamedTuple):
    """What one source of `data.train` has yielded."""

    key: str  # The source's place in the config.
    examples: int
    tally: RowTally


class _Index(NamedTuple):
    """All that an entry holds beside the examples and the held-out rows."""

    starts: list[int]
    text_columns: list[frozenset[str]]
    summary: Summary
    checksum: str
    sources: list[SourceCount]
    image_stamp: str  # What `_stamp` returned for the summary's image files.


class Entry(NamedTuple):
    """Training data that is on disk."""

    examples: StoredExamples
    sources: list[SourceCount]
    held_out: Located  # The rows that a share in `data.eval` has split off.


def hash_of(*facts: object) -> str:
    """Return a hash of some values, each of which has a `repr` that shows all of it."""
    return xxhash.xxh3_128_hexdigest(ascii(facts).encode())


def encoder_digest(encoder: Encoder) -> str:
    """Return a hash of all that decides how a row is tokenised, including this package's own code."""
    render = encoder.render
    tokenizer = render.tokenizer
    rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
    flags = sorted((name, value) for name, value in tokenizer.init_kwargs.items() if isinstance(value, bool))
    # The renderer has written today's date into any template that prints it.
    templates = [render.template({"tools": tools}).text for tools in (False, True)] if tokenizer.chat_template else []
    chat = (render.settings.chat, render.settings.system, render.settings.template_args, render.stop_ids, render.bos)
    settings = {name: value for name, value in vars(encoder).items() if name != "render"}
    tokens = (type(tokenizer).__name__, rules, flags, tokenizer.special_tokens_map)
    images = render.vision and render.vision.description()
    return hash_of(tokens, templates, chat, settings, images, _code_digest())


def _stamp(files: Sequence[str]) -> str:
    """Return a hash that changes when any of the files is written to."""
    return hash_of([(status.st_size, status.st_mtime_ns) for status in map(os.stat, files)])


@functools.cache
def _code_digest() -> str:
    package = Path(__file__).parents[1]
    files = [file_digest(path) for path in sorted([*package.glob("data/*.py"), *package.glob("models/vision/*.py")])]
    return hash_of(files, [importlib.metadata.version(name) for name in _LIBRARIES])


def cache_folder(source: object) -> Path:
    """Create and return the folder for the entries of `source`, a description of `data.train`."""
    root = cache_root() / "examples"
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder = root / hash_of(source)[:16]
    folder.mkdir(exist_ok=True)
    os.utime(folder)  # This fails if the folder cannot be written.
    return folder


def read_entry(path: Path) -> Entry | None:
    """Return the entry at `path`, or None if it is missing or damaged, or if an image file has changed."""
    try:
        index: _Index = pickle.loads((path / _INDEX).read_bytes())
        examples = StoredExamples(path / _EXAMPLES, index.starts, index.text_columns, index.summary, index.checksum)
        (path / _HELD_OUT).stat()  # Its rows are read later.
        if index.image_stamp != _stamp(index.summary.image_files):
            return None
        os.utime(path)
    except (OSError, EOFError, pickle.UnpicklingError, pa.ArrowException):
        return None
    return Entry(examples, index.sources, _rows_in(path / _HELD_OUT))


@contextlib.contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """Yield an empty folder, which becomes the entry at `path` if the block succeeds."""
    try:
        with tempfile.TemporaryDirectory(prefix=_DRAFT, dir=path.parent) as scratch:
            draft = Path(scratch) / path.name
            draft.mkdir()
            yield draft
            with contextlib.suppress(OSError):  # Another process may have just written the same entry.
                draft.rename(path)
            if read_entry(path) is None:  # A damaged entry is in the way.
                shutil.rmtree(path)
                draft.rename(path)
    except OSError as error:
        raise ConfigError(
            f"The tokenised data cannot be written to {path.parent} ({summary(error)}). Free some space, set "
            "XDG_CACHE_HOME to another folder, or set data.cache to false to hold the rows in memory."
        ) from None
    _remove_old_entries(path.parent)


def spooled(folder: Path, rows: Located) -> Located:
    """Read all the rows now, and return them from a temporary file in `folder`, so that memory holds none."""
    file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
    file.writelines(pickled_rows(rows))
    file.seek(0)
    return unpickled_rows(file)


def write_entry(
    draft: Path,
    sources: Sequence[OpenedSource],
    held_out: Located,
    encoder: Encoder,
    prompt_limit: int,
    *,
    shared: bool,
    quiet: bool,
) -> None:
    """Tokenise the sources into the folder `draft`. With `shared`, all the hosts do so together."""
    text_columns: list[frozenset[str]] = []
    counts = []
    with _progress(quiet) as progress, contextlib.closing(ExampleWriter(draft / _EXAMPLES)) as writer:
        for source in sources:
            bar = progress.add_task(f"Tokenising {source.key}", total=None)
            first_example = writer.starts[-1]
            tally = RowTally()
            types: ColumnTypes = set()
            for chunk in encoded_chunks(source.rows, encoder, prompt_limit, shared):
                writer.write(chunk.examples)
                tally.add(chunk.tally)
                types |= chunk.types
                progress.update(bar, completed=tally.rows)
            tally.add(source.left_out)
            if writer.starts[-1] == first_example:
                raise tally.no_examples_error(source.key, encoder.unit)
            text_columns += [mixed_columns(types)] * (len(writer.starts) - 1 - len(text_columns))
            counts.append(SourceCount(source.key, writer.starts[-1] - first_example, tally))

    summariser = Summariser()
    with _progress(quiet) as progress:
        examples = progress.track(ExampleFile(draft / _EXAMPLES, writer.starts, text_columns), description="Indexing")
        checksum = digest(summariser.passing(examples))
    with (draft / _HELD_OUT).open("wb") as file:
        file.writelines(pickled_rows(held_out))
    summarised = summariser.summary()
    index = _Index(writer.starts, text_columns, summarised, checksum, counts, _stamp(summarised.image_files))
    (draft / _INDEX).write_bytes(pickle.dumps(index))


def _progress(quiet: bool) -> rich.progress.Progress:
    """Return a display of the rows done. Without a terminal, it prints one line at the end."""
    columns = ("{task.description}: {task.completed:,.0f} rows", rich.progress.TimeElapsedColumn())
    return rich.progress.Progress(*columns, console=rich.console.Console(stderr=True, markup=False), disable=quiet)


def _rows_in(path: Path) -> Located:
    yield from unpickled_rows(path.open("rb"))


def _remove_old_entries(folder: Path) -> None:
    """Remove all but the most recently used entries. A run that has opened one of them can go on reading it."""
    with contextlib.suppress(OSError):  # Another process may be removing them too.
        newest_first = sorted(folder.iterdir(), key=os.path.getmtime, reverse=True)
        drafts = [path for path in newest_first if path.name.startswith(_DRAFT)]
        entries = [path for path in newest_first if path not in drafts]
        abandoned = [path for path in drafts if time.time() - path.stat().st_mtime > _DRAFT_SECONDS]
        for path in (*entries[_ENTRIES_KEPT:], *abandoned):
            shutil.rmtree(path, ignore_errors=True)
