"""How large and how deep a row or a config may be. docs/explanation/trust.md states these limits.

Each check takes time in proportion to what is stored, however often that refers to itself.
"""

from collections.abc import Callable, Collection
from typing import Any

import yaml

from jaxrl_llm.errors import ConfigError, summary

DEPTH = 64  # of lists and mappings, one inside another
VALUES = 10_000_000  # in a row or a setting
ROW = 250_000_000  # characters of a row, and bytes of a file's line
TEXT = 10_000_000  # characters of a row that are tokenised
TURNS = 5_000  # of a conversation
CONFIG_FILE = 1_000_000  # bytes; also the values, and the characters, that YAML's aliases may add
GZIP_RATIO = 100  # beyond the first ROW bytes
TOO_DEEP = f"is nested over {DEPTH} levels deep, or holds itself"

_NESTED = (dict, list, tuple)


class NotYaml(ConfigError):
    """As opposed to YAML that is over a limit."""


def check_row(row: Any, where: str) -> None:
    if isinstance(row, _NESTED) and (fault := _excess(row, _items, DEPTH, VALUES, ROW)):
        raise ConfigError(f"{where} {fault}. Shorten that row, or leave it out.")


def check_setting(value: Any, key: str) -> None:
    """A list of mappings is not entered. Those are rows or named entries, and each is checked when it is read."""

    def inside(each: Any) -> Collection[Any]:
        return () if isinstance(each, (list, tuple)) and each and isinstance(each[0], dict) else _items(each)

    if isinstance(value, _NESTED) and (fault := _excess(value, inside, DEPTH, VALUES, ROW)):
        raise ConfigError(f"{key} {fault}. Flatten or shorten it.")


def check_text(characters: int) -> None:
    """The message follows the row's place in its file."""
    if characters > TEXT:
        raise ConfigError(f"has over {TEXT:,} characters to tokenise. Split it, or leave it out.")


def read_yaml(text: str | bytes, where: str, loader: type[yaml.SafeLoader] = yaml.SafeLoader) -> Any:
    """Plain data, which is measured before it is built, since that copies what a merge key names."""
    try:
        reader = loader(text)
        if (root := reader.get_single_node()) is None:
            return None
        most = CONFIG_FILE + len(text)
        # A run's config.yaml spells its settings out, and so is a few levels deeper than they were.
        if not (fault := _excess([root], _nodes, 2 * DEPTH, most, most)):
            return reader.construct_document(root)
    except RecursionError:
        fault = TOO_DEEP
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise NotYaml(f"{where}{line} is not valid YAML: {error.problem}.") from None
    except Exception as error:  # a value that does not suit its tag raises whatever the conversion does
        raise NotYaml(f"{where} is not valid YAML ({summary(error)}).") from None
    fault = fault if fault == TOO_DEEP else f"has aliases that add over {CONFIG_FILE:,} values or characters"
    raise ConfigError(f"{where} {fault}. Flatten or shorten it.")


def _items(container: Any) -> Collection[Any]:
    return container.values() if isinstance(container, dict) else container


def _nodes(nodes: Any) -> Collection[Any]:
    """Each node's text, or its list of nodes. A mapping's is one of pairs."""
    return [node.value for entry in nodes for node in (entry if isinstance(entry, tuple) else [entry])]


def _excess(root: Any, inside: Callable[[Any], Collection[Any]], depth: int, values: int, characters: int) -> str:
    """The limit that it passes, if any. Each level holds a container once, with how often it occurs there."""
    level, counted, written = {id(root): (root, 1)}, 0, 0
    for _ in range(depth):
        below: dict[int, tuple[Any, int]] = {}
        for container, times in level.values():
            if (counted := counted + times * len(items := inside(container))) > values:
                return f"has over {values:,} values, or holds itself"
            for item in items:
                if isinstance(item, (str, bytes)):
                    written += times * len(item)
                elif isinstance(item, _NESTED):
                    below[id(item)] = item, times + below.get(id(item), (None, 0))[1]
        if written > characters:
            return f"has over {characters:,} characters"
        if not (level := below):
            return ""
    return TOO_DEEP
