"""The keys of one source of rows, and telling a list of sources from a list of rows."""

import dataclasses
import math
import os
from typing import Any

from jaxrl_llm.config.names import is_function
from jaxrl_llm.config.values import Name, convert
from jaxrl_llm.data.records import COLUMNS
from jaxrl_llm.errors import ConfigError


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
