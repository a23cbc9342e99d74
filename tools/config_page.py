"""Write docs/reference/config-keys.md from the config's dataclasses. Each key's meaning is its line under `Attributes:`."""

import dataclasses
import inspect
import json
import re
import types
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from jaxrl_llm.config import data_config, judge_config, optimizer_config, reward_config
from jaxrl_llm.config.schema import Config, ModelConfig
from jaxrl_llm.judges import Endpoint
from jaxrl_llm.methods import Method

# The keys that take more than their annotation says: each section's title, and its class.
FORMS: dict[str, dict[str, type]] = {
    "data.train": {"data.train": data_config.SourceConfig},
    "reward": {"reward": reward_config.Use, "reward: a model": reward_config.ModelReward},
    "judge": {
        "judge: policy": judge_config.PolicyJudge,
        "judge: a model": judge_config.ModelJudge,
        "judge: an endpoint": Endpoint,
    },
    "method": {"method": Method},
    "optimizer": {"optimizer": optimizer_config.OptimizerConfig},
}
WORDS = {int: "integer", float: "number", bool: "boolean", str: "text", dict: "mapping", Any: "any"}
HEAD = """<!-- `make docs` writes this page from the config's dataclasses. Edit their docstrings. -->

# Config reference

Every key of a config, which is also a keyword of `jr.train`. [Configuration](config.md) has the syntax. A key of the
type *name* takes a name, or `{name: ...}` with its settings. A *source* is [one of rows](#datatrain). A list of one may
be given as its item. A key with no default is unset, and its meaning says what happens then.
"""
METHOD = """`method.name` is a [preset](methods.md), whose own settings, such as `beta`, are keys too. Each key below
replaces one of its [parts](kernels.md#parts). P counts prompts, G a group's responses and T their tokens."""


def meanings(kind: type) -> dict[str, str]:
    """With those that it inherits."""
    found = {}
    for owner in reversed(kind.__mro__):
        listed = inspect.cleandoc(vars(owner).get("__doc__") or "").partition("\nAttributes:\n")[2].partition("\n\n")[0]
        found |= {
            key: " ".join(text.split()) for key, text in re.findall(r"^ {4}(\w+): (.*(?:\n {8}.*)*)", listed, re.M)
        }
    return found


def options(hint: Any) -> list[Any]:
    either = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return [option for option in (typing.get_args(hint) if either else [hint]) if option is not type(None)]


def type_of(hint: Any) -> str:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if options(hint) != [hint]:
        return " or ".join(map(type_of, options(hint)))
    if origin is Annotated:
        return arguments[1]
    if origin is tuple:
        return "list of " + re.sub("(name|integer|number)", r"\1s", type_of(arguments[0]))
    return "mapping" if dataclasses.is_dataclass(hint) else WORDS.get(origin or hint, "name")


def default_of(field: dataclasses.Field[Any]) -> str:
    if field.default in (dataclasses.MISSING, None, (), ""):
        return ""
    value = getattr(field.default, "__name__", field.default)
    return f"`{value if isinstance(value, str) and value.isidentifier() else json.dumps(value).replace('e-0', 'e-')}`"


def link(title: str, text: str) -> str:
    return f"[{text}](#{re.sub('[.:]', '', title).replace(' ', '-')})"


def fields(kind: type) -> list[dataclasses.Field[Any]]:
    """A class's own come first. Those of `model` are listed once."""
    inherited = {field.name for field in dataclasses.fields(ModelConfig)} if ModelConfig in kind.__bases__ else set()
    left_out = inherited | ({"name"} if kind is Method else set())
    listed = [field for field in dataclasses.fields(kind) if field.name not in left_out]
    return sorted(listed, key=lambda field: field.name not in inspect.get_annotations(kind))


def sections(title: str, kind: type, written: dict[type, str]) -> Iterator[str]:
    """Its own, and then those of the classes below it. `written` has the title of each that has one."""
    written[kind], prefix = title, f"{title.partition(':')[0]}." * (kind is not Config)
    hints, about, rows, below = typing.get_type_hints(kind, include_extras=True), meanings(kind), [], []
    for field in fields(kind):
        key, hint = prefix + field.name, hints[field.name]
        if field.name not in about:
            raise SystemExit(f"{key} has no meaning. Add it under Attributes: in the docstring of {kind.__name__}.")
        inner = FORMS.get(key) or {written.get(o, key): o for o in options(hint) if dataclasses.is_dataclass(o)}
        below += [text for name, each in inner.items() if each not in written for text in sections(name, each, written)]
        name = link(next(iter(inner)), f"`{key}`") if inner else f"`{key}`"
        default = "the preset's" if kind is Method else default_of(field)
        rows.append(f"| {name} | {type_of(hint)} | {default} | {about[field.name].replace('|', '&#124;')} |")
    lead = METHOD if kind is Method else inspect.cleandoc(kind.__doc__ or "").partition("\n\nAttributes:")[0]
    heading = [] if kind is Config else [f"{'###' if '.' in title else '##'} {title}", "", lead, ""]
    yield "\n".join([*heading, "| Key | Type | Default | Meaning |", "|---|---|---|---|", *rows, ""])
    yield from below


def page() -> str:
    return "\n".join([HEAD, *sections("", Config, {})])


if __name__ == "__main__":
    (Path(__file__).parent.parent / "docs/reference/config-keys.md").write_text(page())
