"""Generate the API reference from the docstrings of the names in tests/surface.txt.

`make site` calls `pages` on every build, so the reference is never committed and cannot go stale. The pages are MyST
Markdown that uses Sphinx's Python domain, which puts every name in the site's search index.
"""

import dataclasses
import functools
import inspect
import pkgutil
import re
import textwrap
from pathlib import Path
from typing import Any

SURFACE = Path(__file__).parent.parent / "tests/surface.txt"
SECTION = re.compile(r"(Args|Attributes|Returns|Yields|Raises):\n")
FENCE = ":" * 6  # longer than any fence that a docstring may hold


def public_names() -> dict[str, str]:
    """Return each public name with its signature, which is empty for anything that users do not call."""
    return dict(re.findall(r"^(jaxrl_llm[\w.]+)(.*)", SURFACE.read_text(), re.MULTILINE))


def escape(text: str) -> str:
    """Escape the characters that Markdown would misread in formulas and tags, outside code spans."""
    text = re.sub(r"\[([^\[\]]+)\]\([\w./-]+\.md[\w#-]*\)", r"\1", text)  # links written for the page of config keys
    pieces = re.split(r"(`[^`]*`)", text)
    return "".join(piece if piece.startswith("`") else re.sub(r"([\\*<\[_])", r"\\\1", piece) for piece in pieces)


def section(title: str, body: str) -> str:
    """Convert one Google-style docstring section, such as `Args:`, to Markdown."""
    body = textwrap.dedent(body)
    if title in ("Returns", "Yields"):
        return f"**{title}:** {escape(' '.join(body.split()))}"
    items = []
    for entry in re.split(r"\n(?=\S)", body):
        name, _, meaning = " ".join(entry.split()).partition(": ")
        items.append(f"- `{name}`: {escape(meaning)}" if meaning else f"- {escape(name)}")
    return "\n".join([f"**{title}**", "", *items])


def markdown(docstring: str) -> str:
    """Convert a docstring to Markdown. Doctests and indented formulas become code blocks."""
    converted = []
    for paragraph in re.split(r"\n{2,}", docstring):
        heading = SECTION.match(paragraph)
        if heading:
            converted.append(section(heading[1], paragraph[heading.end() :]))
        elif paragraph.lstrip().startswith(">>>"):
            converted.append(f"```pycon\n{textwrap.dedent(paragraph)}\n```")
        elif paragraph.startswith("    "):
            converted.append(f"```text\n{textwrap.dedent(paragraph)}\n```")
        else:
            converted.append(escape(paragraph))
    return "\n\n".join(converted)


def docstring(value: Any) -> str:
    """Return an object's docstring, unless it is only the signature that `dataclass` writes by default."""
    text = inspect.getdoc(value) or ""
    generated = dataclasses.is_dataclass(value) and text.startswith(f"{value.__name__}(")
    return "" if generated else text


def entry(module: str, name: str, signature: str) -> str:
    """Return the directive that documents one public name of `module`."""
    owner_name, _, short = name.rpartition(".")
    owner = pkgutil.resolve_name(owner_name)
    value = getattr(owner, short, None)  # a dataclass field with no default is not on its class
    if inspect.isclass(owner):
        kind = "method" if inspect.isroutine(value) else "attribute"
    elif inspect.isclass(value):
        kind = "exception" if issubclass(value, Exception) else "class"
    else:
        kind = "function" if callable(value) else "data"
    documented = kind not in ("attribute", "data") or isinstance(value, property | functools.cached_property)
    body = markdown(docstring(value)) if documented else ""
    signature = re.sub(r"^\(self\b(, )?", "(", signature)
    title = name.removeprefix(f"{module}.")
    return f"{FENCE}{{py:{kind}}} {title}{signature}\n:module: {module}\n\n{body}\n{FENCE}\n"


def pages() -> dict[str, str]:
    """Return the text of one page for each public module, by the module's name."""
    names = public_names()
    found: dict[str, str] = {}
    for name, signature in names.items():
        owner = name.rpartition(".")[0]
        module = owner.rpartition(".")[0] if owner in names else owner
        if module not in found:
            found[module] = f"# {module}\n\n{markdown(docstring(pkgutil.resolve_name(module)))}\n"
        found[module] += f"\n{entry(module, name, signature)}"
    return found
