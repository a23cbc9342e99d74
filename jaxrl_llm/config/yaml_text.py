"""Reading a config: a YAML file or a shipped recipe, then `key=value` overrides."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from jaxrl_llm.data.limits import CONFIG_FILE, DEPTH, TOO_DEEP, read_yaml
from jaxrl_llm.data.readers import read_text
from jaxrl_llm.errors import ConfigError, missing_path, suggest
from jaxrl_llm.redaction import masked, may_name_a_secret

_PACKAGE = Path(__file__).parent.parent
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"  # or a checkout


class _Loader(yaml.SafeLoader):
    """Reads scalars as people mean them: `1e-6` is a number, while `007`, `no` and `12:30` are text."""

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Before any merge key is expanded, since what that brings in may be set again."""
        node, seen = super().compose_mapping_node(anchor), set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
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


def read_config(name: str, overrides: Sequence[str] = ()) -> dict[str, Any]:
    path, recipes = Path(name).expanduser(), {path.stem: path for path in SHIPPED.glob("*.yaml")}
    if not path.is_file() and name in recipes:
        path = recipes[name]
    elif path.is_dir():
        raise ConfigError(f"{name} is a folder. Name a YAML file, such as {path / 'config.yaml'}.")
    elif not path.exists() and (path.suffix or len(path.parts) > 1):
        raise missing_path("The config", path)
    elif not path.exists():
        raise ConfigError(f"{name!r} is neither a file nor a shipped recipe. {suggest(name, recipes)}")
    if path.stat().st_size > CONFIG_FILE or len(written := read_text(path)) > CONFIG_FILE:
        raise ConfigError(
            f"{path} has over {CONFIG_FILE:,} bytes. Name a config, and keep rows in a file of their own."
        )
    config = read_yaml(written, str(path), _Loader)
    if not isinstance(config, dict):
        raise ConfigError(f"{path} must hold `key: value` lines, such as `model: NAME`.")
    for override in overrides:
        key, equals, text = override.partition("=")
        start = re.split(r"[^\w.-]", key)[0]  # What follows may be a secret, and even one with an = in it.
        if not equals or not all(key.split(".")) or (start != key and may_name_a_secret(start.split(".")[-1])):
            shown = masked(start, "key") + ("" if start == override else "...")
            raise ConfigError(f"{shown!r} is not an override. Write key=value, such as rollout.group_size=8.")
        if key.count(".") >= DEPTH:
            raise ConfigError(f"The override of {key[:40]}... {TOO_DEEP}. Flatten it.")
        config = _set(config, key.split("."), _value(text, key), key)
    return {str(key): value for key, value in config.items()}


def _value(text: str, key: str) -> Any:
    """A list, mapping, quoted string, number, boolean or null. Anything else is text, just as typed."""
    if text.startswith(("[", "{", '"', "'")) or re.fullmatch(r"~|[-+]?[\w.][\w.+-]*|", text):
        return read_yaml(text, f"The override of {key}", _Loader)
    return text


def _set(node: Any, path: list[str], value: Any, key: str) -> Any:
    """A copy of `node` with the value set. A bare name on the way becomes `{name: ...}`."""
    if not path:
        return value
    if isinstance(node, list):
        if not path[0].isdecimal() or int(path[0]) >= len(node):
            raise ConfigError(f"In {key}, {path[0]!r} must be a place in a list, from 0 to {len(node) - 1}.")
        return [_set(item, path[1:], value, key) if i == int(path[0]) else item for i, item in enumerate(node)]
    node = {} if node is None else node if isinstance(node, dict) else {"name": node}
    return node | {path[0]: _set(node.get(path[0]), path[1:], value, key)}
