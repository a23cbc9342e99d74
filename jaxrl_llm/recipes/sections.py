"""Merging the config of a stage from its three layers: the top level, the script's defaults and the stage's section."""

from collections.abc import Sequence

from jaxrl_llm.config.data_config import is_mix
from jaxrl_llm.config.schema import expand_data
from jaxrl_llm.config.values import Setting

# A mapping of config keys as the user wrote them, before they are parsed.
Section = dict[str, Setting]

# The keys of `model` that select the weights. The other keys say how to load and train them.
WEIGHT_KEYS = ("name", "revision", "checkpoint")


def expand_shorthand(keys: Section) -> Section:
    """Return a copy in which shorthand such as `method: dpo` is written as a mapping, so that it can be merged."""
    expanded = dict(keys)
    for key in ("model", "method", "optimizer"):
        if key in keys and type(keys[key]) is not dict:
            expanded[key] = {"name": keys[key]}
    data = keys.get("data")
    if data is not None and (type(data) is not dict or "name" in data):
        expanded["data"] = expand_data(data)
    return expanded


def merged(*layers: Section) -> Section:
    """Merge the layers recursively, with later layers taking precedence.

    A mapping with a different `name`, such as another method, replaces the earlier mapping entirely.

    >>> merged({"a": {"name": "dpo", "beta": 5}, "b": {"name": "dpo", "beta": 5}}, {"a": {"x": 1}, "b": {"name": "y"}})
    {'a': {'name': 'dpo', 'beta': 5, 'x': 1}, 'b': {'name': 'y'}}
    """
    result: Section = {}
    for layer in layers:
        result = _override(result, expand_shorthand(layer))
    return result


def without(keys: Section, *excluded: str) -> Section:
    """Return a copy of `keys` that lacks the excluded keys."""
    return {key: value for key, value in keys.items() if key not in excluded}


def only(keys: Section, *included: str) -> Section:
    """Return a copy of `keys` that has only the included keys, in their original order."""
    return {key: value for key, value in keys.items() if key in included}


def listed(value: object) -> list[Setting]:
    """Return a list or tuple as a list, None as an empty list, and any other value as a list of one item."""
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def with_stage_files(data: Section | None, files: Sequence[str]) -> Section:
    """Return the `data` section with the files of earlier stages listed before its own training data.

    The section's `rename` and `map` are meant for the user's data, so they are switched off for those files.
    """
    data = data or {}
    if not files:
        return data
    sources: list[Setting] = [{"name": file, "rename": {}, "map": None} for file in files]
    train: Setting = data.get("train")
    if is_mix(train):
        sources.extend(train)
    elif train is not None:
        sources.append(train)
    return data | {"train": sources}


def _override(old: Setting, new: Setting) -> Setting:
    """Return `new` merged into `old` if both are mappings for the same thing, and otherwise `new`."""
    if type(old) is not dict or type(new) is not dict:
        return new
    if "name" in old and "name" in new and old["name"] != new["name"]:
        return new
    return old | {key: _override(old.get(key), value) for key, value in new.items()}
