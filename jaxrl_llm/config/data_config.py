"""The `data` key: which rows are read, and how their prompts are rendered.

A source is one file, dataset, function or list of rows. A mix is a list of sources.
"""

import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from jaxrl_llm.config.names import Description, describe, is_function, resolve_part
from jaxrl_llm.config.values import Name, Setting, Source, build, convert
from jaxrl_llm.data.columns import Columns
from jaxrl_llm.data.dataset import build_examples
from jaxrl_llm.data.encoding import Encoder
from jaxrl_llm.data.examples import Example, Share
from jaxrl_llm.data.image_urls import with_allowed_urls
from jaxrl_llm.data.readers import Located, Row, read_text
from jaxrl_llm.data.row_formats import COLUMNS
from jaxrl_llm.data.sources import OpenedSource, open_source
from jaxrl_llm.errors import ConfigError, Error, at_least, missing_path, summary


@dataclasses.dataclass(frozen=True)
class SourceConfig:
    """A [source](data.md#sources) of rows, such as `data.train`. For a function, any other keys are its arguments.

    Attributes:
        name: A file, a glob, a hub dataset, a dataset folder or a function. From Python it may also be a `Dataset`, a
            `DatasetDict`, an `IterableDataset` or a list of dicts.
        subset: A hub dataset's configuration.
        split: A split or a slice of one, such as `train[90%:]`. The default is `train`, or `test` for `data.eval`. A
            file has the one split `train`, which holds all its rows.
        columns: The column names of a table that has no header.
        weight: The source's share of a mix. Give every source a weight, or give none to pool their rows.
        rename: Replaces `data.rename` for this source.
        map: Replaces `data.map` for this source.
    """

    name: Name
    subset: str | None = None
    split: str | None = None
    columns: tuple[str, ...] = ()
    weight: float | None = None
    rename: dict[str, str] | None = None
    map: Name = None

    def __post_init__(self) -> None:
        if self.weight is not None and not 0 < self.weight < math.inf:
            raise ConfigError(f"weight is {self.weight}. It must be above 0.")
        if self.rename is not None:
            convert(self.rename, dict[str, str], "rename")


_SOURCE_KEYS = {field.name for field in dataclasses.fields(SourceConfig)}


@dataclasses.dataclass(frozen=True)
class DataConfig:
    """Which [rows](data.md) are read, and how they are rendered. A bare source stands for `{train: ...}`.

    Attributes:
        train: One source, or a list of sources to mix.
        eval: One source, a list of files, or a mapping from each set's name to its source. A number between 0 and 1
            [holds out that share](data.md#held-out-rows) of `train`.
        pretraining: Plain text in a column `text`, for a method that [mixes it in](kernels.md#text-steps-and-resets).
        encoding: The encoding of text files, such as `cp1252` or `utf-16`. The default is UTF-8.
        prompt: The column that holds the prompts.
        rename: Column names to change, as `{old: new}`. Renaming comes before `map`.
        map: A function of a row. It returns a dict of columns to add, a list of such dicts to make several rows, or
            `None` to drop the row.
        shuffle: Whether each epoch has a new order.
        max_prompt_tokens: A row with a longer prompt is dropped and counted. The default is the model's context, less
            `rollout.max_new_tokens` if the method samples.
        max_tokens: A row whose prompt and longest response together are longer is dropped and counted. The default is
            the model's context.
        step_separator: The text that follows each reasoning step of a response.
        chat: Whether a text prompt becomes a user turn, if the tokenizer has a chat template and the text is not
            already rendered. `false` leaves text as it is, which is what TRL does.
        system: A system turn, for prompts without one.
        template: A chat template to use in place of the tokenizer's, as Jinja text or a file. Exports carry it.
        template_args: Variables for the template, such as `enable_thinking`.
        image_processor: Settings that replace those of the model's [image processor](images.md#resolution), such as
            `do_image_splitting` or `size`. Exports carry them.
        fetch_images: Whether a row's [images](images.md#rows-with-images) may be http or https URLs. Each is fetched
            once, into the cache folder. The rows then decide which hosts are called, so set it only for data that you
            trust.
        cache: Whether large training data is [tokenised once and kept on disk](data.md#large-datasets). With `false`,
            every launch tokenises all the rows, and holds them in memory.
        streaming: Whether `train` is [read as the run goes](data.md#streaming). By default only an `IterableDataset`
            is.
        shuffle_buffer: The number of rows among which a stream is shuffled.
    """

    train: Source = None
    eval: Source = None
    pretraining: Source = None
    prompt: str = "prompt"
    rename: dict[str, str] = dataclasses.field(default_factory=dict)
    map: Name = None
    shuffle: bool = True
    max_prompt_tokens: int | None = None
    max_tokens: int | None = None
    step_separator: str = "\n"
    chat: bool = True
    system: str | None = None
    template: str | None = None
    template_args: dict[str, Any] = dataclasses.field(default_factory=dict)
    image_processor: dict[str, Any] = dataclasses.field(default_factory=dict)
    fetch_images: bool = False
    encoding: str | None = None
    cache: bool = True
    streaming: bool | None = None
    shuffle_buffer: int = 10_000

    def __post_init__(self) -> None:
        at_least(self, max_prompt_tokens=1, max_tokens=2, shuffle_buffer=1)
        if isinstance(self.eval, int | float) and not 0 < self.eval < 1:
            raise ConfigError(f"eval is {self.eval}. A share of the rows must be between 0 and 1, such as 0.1.")
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise ConfigError(f"encoding is {self.encoding!r}. Name a Python codec, such as cp1252.") from None

    @property
    def eval_share(self) -> float | None:
        """Return the share of `train` to hold out, or None if `eval` is not a share."""
        return self.eval if isinstance(self.eval, float) else None

    def template_text(self) -> str | None:
        """Return the Jinja text of `template`, reading it from a file if the key names one."""
        if self.template is None or "{" in self.template:
            return self.template
        if not Path(self.template).expanduser().is_file():
            raise missing_path("data.template", self.template)
        return read_text(Path(self.template).expanduser())

    def eval_sources(self) -> dict[str, Source]:
        """Return the source of each held-out set by the set's name. A share of `train` has no source."""
        sets = self.eval
        if sets is None or self.eval_share:
            return {}
        if type(sets) is dict and "name" not in sets:
            return sets
        if isinstance(sets, list) and sets and all(isinstance(source, str | os.PathLike) for source in sets):
            by_name = {Path(source).stem: source for source in sets}
            if len(by_name) < len(sets):
                raise ConfigError(
                    "Two files of data.eval have the same name. Name the sets: {first: ..., second: ...}."
                )
            return by_name
        return {"eval": sets}

    def sets(
        self,
        source: Source,
        key: str,
        split: str,
        wanted: tuple[str, ...] = (),
        finish: Callable[[Row], Row] | None = None,
    ) -> list[OpenedSource]:
        """Open a source, or each source of a mix, right away, so that a wrong path is reported before anything slow.

        `split` is the default split, and `wanted` names the columns that rewards read. `finish` is a last change
        to each row.
        """
        if not is_mix(source):
            return [self._set(source, key, split, wanted, finish)]
        sets = [self._set(item, f"{key}[{number}]", split, wanted, finish) for number, item in enumerate(source)]
        if len({opened.weight is None for opened in sets}) > 1:
            raise ConfigError(f"Only some sets of {key} have a weight. Give all a weight, or none to mix by size.")
        return sets

    def rows(self, source: object, key: str, split: str) -> Located:
        """Return a source's rows without `data.rename` and `data.map`, which are meant for the training data."""
        sets = dataclasses.replace(self, rename={}, map=None).sets(source, key, split)
        return itertools.chain(*(opened.rows for opened in sets))

    def _set(
        self, source: object, key: str, split: str, wanted: tuple[str, ...], finish: Callable[[Row], Row] | None
    ) -> OpenedSource:
        settings = dict(source) if type(source) is dict else {"name": source}
        if settings.get("name") is None:
            raise ConfigError(f"{key} names no data. Give a file, a hub name, a Dataset or a list of dicts.")
        if is_function(settings["name"]):
            settings = _with_generated_rows(settings, key, bool(self.streaming))
        config = build(SourceConfig, settings, key)
        rename = self.rename if config.rename is None else config.rename
        rename = {str(old): str(new) for old, new in rename.items()}  # YAML reads a column named 1 as a number.
        row_map = settings.get("map", self.map)
        expected = (self.prompt, *wanted, *COLUMNS)
        function = None if row_map is None else resolve_part(row_map, "data.map", {})
        raw = open_source(
            config.name,
            key,
            known=(*rename, *expected),
            split=config.split,
            subset=config.subset,
            names=config.columns,
            usual_split=split,
            encoding=self.encoding,
            streaming=bool(self.streaming),
        )
        if self.fetch_images:
            finish = functools.partial(_allowing_urls, finish)
        return OpenedSource.of(key, raw, Columns(expected, rename, function, finish), config.weight)

    def prompt_limit(self, room: int) -> int:
        """Return the most tokens that a prompt may have, where the model's context leaves `room` for it."""
        return min(room, self.max_prompt_tokens or room)

    def examples(
        self, sets: list[OpenedSource], encoder: Encoder, room: int
    ) -> tuple[list[Example], tuple[Share, ...]]:
        """Return the sets' examples, and the shares of a mix with weights. A prompt may have `room` tokens at most."""
        examples: list[Example] = []
        sizes = []
        limit = self.prompt_limit(room)
        for source in sets:
            built = build_examples(source.rows, source.key, encoder, limit, len(examples), source.left_out)
            examples += built
            sizes.append(len(built))
        return examples, shares_of(sets, sizes)

    def description(self) -> Description:
        """Return these keys as plain data."""
        description = {}
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            is_source = field.name in ("train", "eval", "pretraining")
            description[field.name] = _describe_source(value) if is_source else describe(value)
        return description


def _allowing_urls(finish: Callable[[Row], Row] | None, row: Row) -> Row:
    return with_allowed_urls(finish(row) if finish else row)


def shares_of(sets: list[OpenedSource], sizes: list[int]) -> tuple[Share, ...]:
    """Return the shares of sources with so many examples each. Only a mix with weights has any."""
    weighted = [(size, source.weight) for size, source in zip(sizes, sets, strict=True)]
    return tuple(Share(size, weight) for size, weight in weighted if weight and len(sets) > 1)


def is_mix(value: object) -> bool:
    """Return whether a value is a list of sources, as opposed to a list of rows."""
    return isinstance(value, list) and bool(value) and all(map(_is_source, value))


def _is_source(item: object) -> bool:
    if type(item) is not dict:
        return isinstance(item, str | os.PathLike | list) or callable(item) or hasattr(item, "with_format")
    if "name" not in item:
        return False
    if item.keys() <= _SOURCE_KEYS:
        return True
    return _could_name_source(item["name"]) and not item.keys() & {"prompt", *COLUMNS}


def _could_name_source(name: object) -> bool:
    """Return whether `name` looks like a source, and not like a cell of a column `name`, such as a title."""
    if not isinstance(name, str):
        return not isinstance(name, int | float | None)
    return is_function(name) or (("." in name or "/" in name) and (" " not in name or os.path.exists(name)))


@dataclasses.dataclass(frozen=True)
class _Regenerated:
    """The rows of a function that returns a generator. The function is called again each time that they are read."""

    make_rows: Callable[[], Iterable[Row]]

    def __iter__(self) -> Iterator[Row]:
        return iter(self.make_rows())


def _with_generated_rows(settings: dict[str, Setting], key: str, streaming: bool) -> dict[str, Setting]:
    """Call the function that a source names, and return the source's settings with the rows as its `name`."""
    source_keys = {name: settings[name] for name in ("weight", "rename", "map") if name in settings}
    make_rows = resolve_part({name: value for name, value in settings.items() if name not in source_keys}, key, {})
    try:
        rows = make_rows()
    except Error:
        raise
    except Exception as error:  # The user's code may raise anything.
        raise ConfigError(f"{key} is {settings['name']!r}, which raised {summary(error)}.") from error
    return {"name": _Regenerated(make_rows) if streaming and isinstance(rows, Iterator) else rows} | source_keys


def _describe_source(value: Source) -> Setting:
    """Return a source, a mix or a mapping of named sets as plain data. Rows in memory are not written out."""
    if type(value) is dict:
        are_named_sets = "name" not in value
        return {
            key: _describe_source(item) if key == "name" or are_named_sets else describe(item)
            for key, item in value.items()
        }
    if is_mix(value):
        return [_describe_source(source) for source in value]
    if value is None or callable(value) or isinstance(value, str | os.PathLike | float):
        return describe(value)
    return "<rows in memory>"
