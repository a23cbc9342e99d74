"""Write tests/surface.txt, the list of all that is public: names, arguments, defaults, flags, keys and metrics."""

import dataclasses
import enum
import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import jaxrl_llm as jr
from jaxrl_llm.cli.main import _parser
from jaxrl_llm.config.names import describe
from jaxrl_llm.config.yaml_text import SHIPPED
from jaxrl_llm.data.examples import Example, Order
from jaxrl_llm.rollouts.actor import Actor
from jaxrl_llm.rollouts.batch import Batch

ROOT = Path(__file__).parent.parent
NAMED_IN_CONFIGS = ("data.arithmetic", "data.tasks", "recipes.scripted", "recipes.toy")  # and not in `jr.__all__`
# Classes that users get and do not construct. Their other attributes are internal.
HANDED_OUT = {
    "Episode": ("calls", "failure", "messages", "turns"),
    "Recipe": ("train", "write"),
    "Model": ("base", "params", "replace", "save", "tokenizer"),
    "Run": ("generate", "metrics", "model", "params", "save", "step"),
}
# What users' rollouts and prompt sources may use of the objects that they are given.
SEEN = {
    Actor: ("generate", "score"),
    Batch: ("correct", "examples", "extras", "replace", "rewards"),
    Example: ("index", "prompt", "row"),
    Order: ("__getitem__", "examples", "seed"),
}
INTERNAL = {"needs"}  # attributes of public classes that only the package reads
SETTINGS = ("Heads",)  # classes that users only construct


def signature(function: Any) -> str:
    """Return a function's signature as text, without annotations, which Python versions print differently."""
    try:
        found = inspect.signature(function)
    except (TypeError, ValueError):  # not a function, or an exception
        return ""

    def plain(parameter: inspect.Parameter) -> inspect.Parameter:
        default = parameter.default if parameter.default is parameter.empty else describe(parameter.default)
        unprintable = repr(parameter.default) == "<factory>" or (isinstance(default, str) and len(default) > 40)
        return parameter.replace(annotation=parameter.empty, default=... if unprintable else default)

    public = [plain(each) for each in found.parameters.values() if each.name[0] != "_"]
    return str(inspect.Signature(public)).replace("=Ellipsis", "=...")


def has(kind: type, name: str) -> bool:
    return hasattr(kind, name) or name in inspect.get_annotations(kind) or name in kind.__init__.__code__.co_names


def members(name: str, kind: type) -> Iterator[str]:
    ours = [base for base in kind.__mro__ if base.__module__.startswith("jaxrl_llm")]
    fields = {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    own = {member for base in ours for member in vars(base) if member[0] != "_" or member == "__call__"}
    for member in HANDED_OUT.get(kind.__name__) or sorted(own - fields - INTERNAL):
        value = None if member in fields else getattr(kind, member)
        yield f"{name}.{member}{signature(value) if inspect.isroutine(value) else ''}"


def exports(module: ModuleType) -> Iterator[str]:
    for short in sorted(module.__all__):
        name, value = f"{module.__name__}.{short}", getattr(module, short)
        if isinstance(value, ModuleType):
            yield from exports(value)
        elif isinstance(value, type):
            constructed = short not in HANDED_OUT and not issubclass(value, enum.Enum | Exception)
            yield name + (signature(value) if constructed and not getattr(value, "_is_protocol", False) else "")
            yield from () if short in SETTINGS else members(name, value)
        else:
            yield name + signature(value)


def manual(pages: str) -> str:
    """Return the text of every page under docs/ whose file name matches the pattern `pages`."""
    return "\n\n".join(page.read_text() for page in (ROOT / "docs").rglob(pages))


def first_column(heading: str, pages: str) -> list[str]:
    """Return the names in the first column of each table whose first column is headed `heading`."""
    rows = "".join(re.findall(rf"^\| {heading} \|.*\n((?:\|.*\n)+)", manual(pages), re.MULTILINE)).splitlines()
    return sorted({name for row in rows for name in re.findall(r"`(.*?)`", row.split("|")[1])})


def lines() -> Iterator[str]:
    for module in (jr, *(importlib.import_module(f"jaxrl_llm.{name}") for name in NAMED_IN_CONFIGS)):
        yield from exports(module)
    for kind, names in SEEN.items():
        yield from (f"attribute {kind.__name__}.{name}" for name in names if has(kind, name))
    yield from (f"array {name} [{axes}]" for name, axes in sorted(jr.kernels.VOCABULARY.items()))
    for command, parser in sorted(_parser()[1].items()):
        yield from (f"command {command} {(each.option_strings or [each.dest])[-1]}" for each in parser._actions[1:])
    yield from sorted(f"config {path.relative_to(SHIPPED).with_suffix('')}" for path in SHIPPED.rglob("*.yaml"))
    yield from (f"key {key}" for key in first_column("Key", "config-keys.md"))
    in_prose = re.findall(r"`((?:eval|reward|rollout)/[\w/]+|NAME:low|NAME:high)`", manual("*.md"))
    yield from (f"metric {name}" for name in sorted({*first_column("Metric", "*.md"), *in_prose}))


if __name__ == "__main__":
    (ROOT / "tests/surface.txt").write_text("".join(f"{line}\n" for line in lines()))
