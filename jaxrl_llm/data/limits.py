"""This module limits the size and nesting depth of rows and configs. docs/explanation/trust.md states the limits.

Each check takes time in proportion to the stored size of a value, however often the value refers to its own parts.
"""

from collections.abc import Callable, Collection
from typing import Any

import yaml

from jaxrl_llm.errors import ConfigError, summary

DEPTH = 64  # Lists and mappings may nest this many levels deep.
VALUES = 10_000_000  # A row or a setting may hold this many values.
ROW = 250_000_000  # A row, and a line of a file, may have this many characters.
TEXT = 10_000_000  # This many characters of a row may be tokenised.
TURNS = 5_000  # A conversation may have this many turns.
CONFIG_FILE = 1_000_000  # A config file may have this many bytes. YAML aliases may add as many values and characters.
GZIP_RATIO = 100  # A file that unpacks to more than ROW characters may grow by at most this factor.
TOO_DEEP = f"is nested over {DEPTH} levels deep, or holds itself"


_Container = dict | list | tuple
_NESTED = (dict, list, tuple)


class NotYaml(ConfigError):
    """The error for text that is not valid YAML, as opposed to valid YAML that is over a limit."""


def check_row(row: object, where: str) -> None:
    """Raise `ConfigError` if the row at `where` is too large or too deeply nested."""
    fault = _exceeded_limit(row, _items, DEPTH, VALUES, ROW)
    if fault:
        raise ConfigError(f"{where} {fault}. Shorten that row, or leave it out.")


def check_setting(value: object, key: str) -> None:
    """Raise `ConfigError` if the setting `key` is too large or too deeply nested.

    A list of mappings is skipped. Its items are rows or named entries, and each of them is checked when it is read.
    """

    def children(container: _Container) -> Collection[object]:
        is_list_of_mappings = isinstance(container, list | tuple) and container and isinstance(container[0], dict)
        return () if is_list_of_mappings else _items(container)

    fault = _exceeded_limit(value, children, DEPTH, VALUES, ROW)
    if fault:
        raise ConfigError(f"{key} {fault}. Flatten or shorten it.")


def check_text(characters: int) -> None:
    """Raise `ConfigError` if a row has too much text to tokenise. The caller puts the row's location first."""
    if characters > TEXT:
        raise ConfigError(f"has over {TEXT:,} characters to tokenise. Split it, or leave it out.")


def read_yaml(text: str | bytes, where: str, loader: type[yaml.SafeLoader] = yaml.SafeLoader) -> Any:
    """Return a YAML document as plain data, or raise `ConfigError` if it is invalid or over a limit.

    The node graph is measured before the data is built, because building copies every mapping that a merge key names.
    """
    try:
        reader = loader(text)
        root = reader.get_single_node()
        if root is None:
            return None
        max_size = CONFIG_FILE + len(text)
        # The depth limit is doubled because a run's config.yaml nests settings a few levels deeper than the user did.
        fault = _exceeded_limit([root], _node_values, 2 * DEPTH, max_size, max_size)
        if not fault:
            return reader.construct_document(root)
    except RecursionError:
        fault = TOO_DEEP
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise NotYaml(f"{where}{line} is not valid YAML: {error.problem}.") from None
    except Exception as error:  # A value that does not suit its tag raises whatever its conversion raises.
        raise NotYaml(f"{where} is not valid YAML ({summary(error)}).") from None
    if fault != TOO_DEEP:
        fault = f"has aliases that add over {CONFIG_FILE:,} values or characters"
    raise ConfigError(f"{where} {fault}. Flatten or shorten it.")


def _items(container: _Container) -> Collection[object]:
    return container.values() if isinstance(container, dict) else container


def _node_values(nodes: _Container) -> Collection[object]:
    """Return each YAML node's text or list of children. The children of a mapping are (key, value) pairs of nodes."""
    values = []
    for entry in nodes:
        values += [node.value for node in entry] if isinstance(entry, tuple) else [entry.value]
    return values


def _exceeded_limit(
    root: object,
    children: Callable[[_Container], Collection[object]],
    max_depth: int,
    max_values: int,
    max_characters: int,
) -> str:
    """Return a phrase that names the limit which `root` exceeds, or an empty string if it exceeds none.

    The walk is breadth first. Each level visits a shared container once and multiplies by its number of occurrences.
    """
    if not isinstance(root, _NESTED):
        return ""
    level: dict[int, tuple[_Container, int]] = {id(root): (root, 1)}
    values = 0
    characters = 0
    for _ in range(max_depth):
        next_level: dict[int, tuple[_Container, int]] = {}
        for container, occurrences in level.values():
            items = children(container)
            values += occurrences * len(items)
            if values > max_values:
                return f"has over {max_values:,} values, or holds itself"
            for item in items:
                if isinstance(item, (str, bytes)):
                    characters += occurrences * len(item)
                elif isinstance(item, _NESTED):
                    _, earlier = next_level.get(id(item), (item, 0))
                    next_level[id(item)] = (item, earlier + occurrences)
        if characters > max_characters:
            return f"has over {max_characters:,} characters"
        if not next_level:
            return ""
        level = next_level
    return TOO_DEEP
