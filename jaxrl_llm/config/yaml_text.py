"""Reads a config's text: a YAML file or a shipped config, and then `key=value` overrides."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from jaxrl_llm.config.values import Setting
from jaxrl_llm.data.limits import CONFIG_FILE, DEPTH, TOO_DEEP, read_yaml
from jaxrl_llm.data.readers import read_text
from jaxrl_llm.errors import ConfigError, missing_path, suggest
from jaxrl_llm.redaction import masked, may_name_a_secret

_PACKAGE = Path(__file__).parent.parent
# An installed package holds its configs. In a checkout, they are beside the package.
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_LENGTH_KEYS = ("steps", "epochs")


class _Loader(yaml.SafeLoader):
    """A safe YAML loader for which `1e-6` is a number, while `007`, `no` and `12:30` are text."""

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Refuse a key that is set twice. This runs before `<<` is expanded, so a merged key may be set again."""
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value!r} is set twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return node


for _tag, _pattern in {
    "null": "~|null|Null|NULL|None|",
    "bool": "true|True|TRUE|false|False|FALSE",
    "int": "[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+|\.inf)",
    "merge": "<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"({_pattern})$"), None)


def read_config(name: str, overrides: Sequence[str] = ()) -> dict[str, Setting]:
    """Return the keys of a YAML file or of a shipped config, with each `key=value` override applied in order."""
    path = _find(name)
    if path.stat().st_size > CONFIG_FILE or len(text := read_text(path)) > CONFIG_FILE:
        raise ConfigError(
            f"{path} has over {CONFIG_FILE:,} bytes. Name a config, and keep rows in a file of their own."
        )
    config = read_yaml(text, str(path), _Loader)
    if not isinstance(config, dict):
        raise ConfigError(f"{path} must hold `key: value` lines, such as `model: NAME`.")
    return with_overrides({str(key): value for key, value in config.items()}, overrides)


def with_overrides(config: dict[str, Setting], overrides: Sequence[str]) -> dict[str, Setting]:
    """Return the keys with each `key=value` override applied in order."""
    return with_values(config, [parse_override(override) for override in overrides])


def with_values(config: dict[str, Setting], parsed: Sequence[tuple[str, object]]) -> dict[str, Setting]:
    """Return the keys with each value set at its dotted key, in order. `steps` and `epochs` replace each other."""
    if any(key in _LENGTH_KEYS and value is not None for key, value in parsed):
        config = {key: value for key, value in config.items() if key not in _LENGTH_KEYS}
    for key, value in parsed:
        config = _with_value(config, key.split("."), value, key)
    return config


def _find(name: str) -> Path:
    """Return the path of a config. A file of that name wins over a shipped config."""
    path = Path(name).expanduser()
    shipped = {file.stem: file for file in SHIPPED.glob("*.yaml")}
    if not path.is_file() and name in shipped:
        return shipped[name]
    if path.is_dir():
        raise ConfigError(f"{name} is a folder. Name a YAML file, such as {path / 'config.yaml'}.")
    if path.exists():
        return path
    if path.suffix or len(path.parts) > 1:
        raise missing_path("The config", path)
    raise ConfigError(f"{name!r} is neither a file nor a shipped recipe. {suggest(name, shipped)}")


def parse_override(override: str) -> tuple[str, object]:
    """Return an override's dotted key and its value.

    A list, mapping, quoted string, number, boolean or null is read as YAML. Any other value is text, just as typed.
    """
    key, equals, text = override.partition("=")
    # An error shows only the start of the key, since the rest may be a secret, even a secret with an = in it.
    start = re.split(r"[^\w.-]", key)[0]
    if not equals or not all(key.split(".")) or (start != key and may_name_a_secret(start.split(".")[-1])):
        shown = masked(start, "key") + ("" if start == override else "...")
        raise ConfigError(f"{shown!r} is not an override. Write key=value, such as rollout.group_size=8.")
    if key.count(".") >= DEPTH:
        raise ConfigError(f"The override of {key[:40]}... {TOO_DEEP}. Flatten it.")
    if text.startswith(("[", "{", '"', "'")) or re.fullmatch(r"~|[-+]?[\w.][\w.+-]*|", text):
        return key, read_yaml(text, f"The override of {key}", _Loader)
    return key, text


def _with_value(node: object, path: list[str], value: object, key: str) -> Setting:
    """Return a copy of `node` with the value set at `path`. A bare name along the path becomes `{name: ...}`."""
    if not path:
        return value
    head, *rest = path
    if isinstance(node, list):
        if not head.isdecimal() or int(head) >= len(node):
            raise ConfigError(f"In {key}, {head!r} must be a place in a list, from 0 to {len(node) - 1}.")
        items = list(node)
        items[int(head)] = _with_value(items[int(head)], rest, value, key)
        return items
    if not isinstance(node, dict):
        node = {} if node is None else {"name": node}
    return node | {head: _with_value(node.get(head), rest, value, key)}
