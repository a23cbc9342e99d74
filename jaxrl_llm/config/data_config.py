"""The keys of one source of rows, and telling a list of sources from a list of rows.

The `data` key: which rows, and how their prompts are rendered.
"""

import dataclasses
import itertools
import math
import os
from pathlib import Path
from typing import Any, NamedTuple

from jaxrl_llm.config.names import describe, is_function, resolve_part
from jaxrl_llm.config.values import Name, Source, build, convert
from jaxrl_llm.data.columns import Columns
from jaxrl_llm.data.dataset import build_examples
from jaxrl_llm.data.encoding import Encoder
from jaxrl_llm.data.examples import Example, Share
from jaxrl_llm.data.readers import Located, read_text
from jaxrl_llm.data.row_formats import COLUMNS
from jaxrl_llm.data.sources import read_rows
from jaxrl_llm.errors import ConfigError, Error, at_least, missing_path, summary


@dataclasses.dataclass(frozen=True)
class SourceConfig:
    """A [source](data.md#sources) of rows, such as `data.train`. A function's other keys are its arguments.

    Attributes:
        name: A file, a hub dataset, a dataset folder or a function. From Python also a `Dataset`, a `DatasetDict`
            or a list of dicts.
        subset: A hub dataset's configuration.
        split: A split or a slice of one, such as `train[90%:]`. By default `train`, or `test` for `data.eval`. All the
            rows of a file are its split `train`.
        columns: The names of the columns of a table that has no header.
        weight: Its share of a mix. Give every set one, or none to pool their rows.
        rename: Stands in for `data.rename`.
        map: Stands in for `data.map`.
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


def is_mix(value: Any) -> bool:
    """A list of sources, as opposed to one of rows."""

    def is_source(item: Any) -> bool:
        if type(item) is not dict:
            return isinstance(item, str | os.PathLike | list) or callable(item) or hasattr(item, "with_format")
        if "name" not in item or item.keys() <= _SOURCE_KEYS:
            return "name" in item
        return _could_name_rows(item["name"]) and not item.keys() & {"prompt", *COLUMNS}

    return isinstance(value, list) and bool(value) and all(map(is_source, value))


def _could_name_rows(name: Any) -> bool:
    """As opposed to the value of a column `name`, such as a number or a title."""
    if not isinstance(name, str):
        return not isinstance(name, int | float | None)
    return is_function(name) or (("." in name or "/" in name) and (" " not in name or os.path.exists(name)))


@dataclasses.dataclass(frozen=True)
class DataConfig:
    """Which [rows](data.md) are read, and how they are rendered. A bare source stands for `{train: ...}`.

    Attributes:
        train: One source, or a list of them to mix.
        eval: One source, a list of files, or a mapping from each set's name to its source. A number between 0 and 1
            [holds out that share](data.md#held-out-rows) of `train`.
        pretraining: Plain text in a column `text`, for a method that [mixes it in](kernels.md#text-steps-and-resets).
        encoding: Of the text files, such as `cp1252` or `utf-16`. By default UTF-8.
        prompt: The column of prompts.
        rename: `{old: new}` column names, applied first.
        map: A function that gets a row. It returns columns to add, a list of such for several rows, or `None` to drop
            the row.
        shuffle: Whether each epoch has a new order.
        max_prompt_tokens: A row with a longer prompt is dropped and counted. By default the context, less
            `rollout.max_new_tokens` where the method samples.
        max_tokens: Likewise, of its prompt and longest response together. By default the context.
        step_separator: What follows each step of a response.
        chat: Whether a prompt in text becomes a user turn, if the tokenizer has a template and the text is not
            already rendered. TRL leaves text as it is, as `false` does.
        system: A system turn, for prompts without one.
        template: Jinja text or a file of it, in place of the tokenizer's. Exports carry it.
        template_args: Variables for the template, such as `enable_thinking`.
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
    encoding: str | None = None

    def __post_init__(self) -> None:
        at_least(self, max_prompt_tokens=1, max_tokens=2)
        if isinstance(self.eval, int | float) and not 0 < self.eval < 1:
            raise ConfigError(f"eval is {self.eval}. A share of the rows must be between 0 and 1, such as 0.1.")
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise ConfigError(f"encoding is {self.encoding!r}. Name one that Python knows, such as cp1252.") from None

    @property
    def eval_share(self) -> float | None:
        """The share of `train` that is held out, if `eval` is one."""
        return self.eval if isinstance(self.eval, float) else None

    def template_text(self) -> str | None:
        if self.template is None or "{" in self.template:
            return self.template
        if not Path(self.template).expanduser().is_file():
            raise missing_path("data.template", self.template)
        return read_text(Path(self.template).expanduser())

    def eval_sources(self) -> dict[str, Any]:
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

    def sets(self, source: Any, key: str, split: str, wanted: tuple[str, ...] = ()) -> list["Set"]:
        """A source, or each of a mix. They open at once, so that a wrong path is reported before anything slow.

        `wanted` names the columns that rewards read.
        """
        if not is_mix(source):
            return [self._set(source, key, split, wanted)]
        sets = [self._set(each, f"{key}[{number}]", split, wanted) for number, each in enumerate(source)]
        if len({each.weight is None for each in sets}) > 1:
            raise ConfigError(f"Only some sets of {key} have a weight. Give each one, or none to mix them by size.")
        return sets

    def rows(self, source: Any, key: str, split: str) -> Located:
        """Without the run's own `rename` and `map`, which are for its training data."""
        sets = dataclasses.replace(self, rename={}, map=None).sets(source, key, split)
        return itertools.chain(*(each.rows for each in sets))

    def _set(self, source: Any, key: str, split: str, wanted: tuple[str, ...]) -> "Set":
        settings = dict(source) if type(source) is dict else {"name": source}
        if (name := settings.get("name")) is None:
            raise ConfigError(f"{key} names no data. Give a file, a hub name, a Dataset or a list of dicts.")
        if is_function(name):
            ours = {word: settings.pop(word) for word in ("weight", "rename", "map") if word in settings}
            make_rows = resolve_part(settings, key, {})
            try:
                settings = {"name": make_rows()} | ours
            except Error:
                raise
            except Exception as error:  # the user's code
                raise ConfigError(f"{key} is {name!r}, which raised {summary(error)}.") from error
        where = build(SourceConfig, settings, key)
        rename, function = self.rename if where.rename is None else where.rename, settings.get("map", self.map)
        rename = {str(old): str(new) for old, new in rename.items()}  # YAML reads a column 1 as a number
        known = (self.prompt, *wanted, *COLUMNS)
        columns = Columns(known, rename, None if function is None else resolve_part(function, "data.map", {}))
        header = (*rename, *known)
        rows = read_rows(where.name, key, header, where.split, where.subset, where.columns, split, self.encoding)
        return Set(key, itertools.tee(columns(rows), 1)[0], where.weight, rows)

    def examples(self, sets: list["Set"], encoder: Encoder, room: int) -> tuple[list[Example], tuple[Share, ...]]:
        """Those of every set; and, if the sets have weights, their shares."""
        examples: list[Example] = []
        shares, limit = [], min(room, self.max_prompt_tokens or room)
        for key, rows, weight, _ in sets:
            own = build_examples(rows, key, encoder, limit, len(examples))
            examples += own
            shares += [Share(len(own), weight)] if weight and len(sets) > 1 else []
        return examples, tuple(shares)

    def description(self) -> dict[str, Any]:
        def source(value: Any) -> Any:
            if type(value) is dict:
                return {
                    key: source(item) if key == "name" or "name" not in value else describe(item)
                    for key, item in value.items()
                }
            if is_mix(value):
                return list(map(source, value))
            if value is None or callable(value) or isinstance(value, str | os.PathLike | float):
                return describe(value)
            return "<rows in memory>"

        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {
            name: source(v) if name in ("train", "eval", "pretraining") else describe(v) for name, v in fields.items()
        }


class Set(NamedTuple):
    key: str
    rows: Located  # a copy reads ahead without using them up
    weight: float | None
    unread: Located  # what `rows` has yet to draw on, as the source has it
