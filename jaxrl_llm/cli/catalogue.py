"""Methods in words, for `jaxrl-llm methods` and the manual."""

import inspect
from typing import Any

from jaxrl_llm.config.method_config import build_method, describe_method
from jaxrl_llm.config.names import resolve
from jaxrl_llm.methods import PRESETS
from jaxrl_llm.parts import name_of, traits_of

Entry = dict[str, Any]


def entry(name: str) -> Entry:
    """As plain data."""
    (method, settings), preset = build_method(name), resolve(name, "method", PRESETS)
    about, _, notes = (inspect.getdoc(preset) or "" if callable(preset) else "").partition("\n")
    parts = {key: part for key, part in describe_method(method).items() if key not in ("name", "group_size")}
    parts |= {key: None for key in ("paired", "sparsity") if not parts[key]}
    parts["reads"] = None if method.reads == "response" else method.reads
    lineage = traits_of(preset)
    return {
        "about": about,
        "notes": " ".join(notes.split()),
        "parent": name_of(lineage.parent) if lineage.parent else None,
        "alias": lineage.alias,
        "settings": {key: value for key, value in settings.items() if key not in ("name", "group_size")},
        "group_size": method.group_size,
        "parts": parts,
    }


def listing(entries: dict[str, Entry]) -> str:
    width = max(map(len, entries)) + 2
    return "\n".join(f"{name:<{width}}{entry['about']}{_sameness(entry)}" for name, entry in entries.items())


def _sameness(entry: Entry) -> str:
    return f" It and {entry['parent']} are one method: they give the same update." if entry["alias"] else ""


def comparison(entries: dict[str, Entry]) -> str:
    """One method's settings and parts; or the parts in which several differ, and then those that they share."""
    parts = {name: spelled_parts(entry) for name, entry in entries.items()}
    (first, *others), lines = parts.values(), [listing(entries)]
    keys = [key for key in first if any(own[key] != "none" for own in parts.values())]
    differing = [key for key in keys if any(own[key] != first[key] for own in others)]
    if others:
        lines += ["", "They differ in:" if differing else "They differ in no part."]
    else:
        (only,) = entries.values()
        lines += [*filter(None, [only["notes"]]), "", f"Settings: {spelled(only['settings'])}"]
    width = max(map(len, parts)) + 2
    for key in differing:
        lines += [f"  {'' if n else key:<20}{name:<{width}}{own[key]}" for n, (name, own) in enumerate(parts.items())]
    lines += ["", "They share:" if others else "Parts:"]
    return "\n".join(lines + [f"  {key:<20}{first[key]}" for key in keys if key not in differing])


def spelled_parts(entry: Entry) -> dict[str, str]:
    return {"group_size": str(entry["group_size"])} | {key: spelled(part) for key, part in entry["parts"].items()}


def spelled(part: Any) -> str:
    """A described part, as Python would call it.

    >>> spelled([{"name": "clipped", "high": 0.28}, "k3"]), spelled({"rounds": 10}), spelled([])
    ('clipped(high=0.28), k3', 'rounds=10', 'none')
    """
    if isinstance(part, list):
        return ", ".join(map(spelled, part)) or "none"
    if not isinstance(part, dict):
        return "none" if part is None else str(part)
    settings = ", ".join(f"{key}={spelled(value)}" for key, value in part.items() if key != "name")
    return settings or "none" if "name" not in part else f"{part['name']}({settings})" if settings else part["name"]
