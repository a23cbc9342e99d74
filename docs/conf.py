"""Sphinx's settings for `make site`.

The pages are plain Markdown, so that they also read well in a repository's web view. The hooks below add what only
the site needs: the sidebar, the API reference, and links to files outside docs/.
"""

import re
import runpy
import shutil
from pathlib import Path
from typing import Any

DOCS = Path(__file__).parent
ROOT = DOCS.parent
API = DOCS / "reference/api"  # generated on every build, and ignored by git
# Markdown files at the repository's root that the site also shows. They keep their names, beside index.md.
ROOT_PAGES = ("CONTRIBUTING.md", "CHANGELOG.md")

project = "jaxrl-llm"
extensions = ["myst_parser"]
source_suffix = {".md": "markdown", ".myst": "markdown"}
myst_enable_extensions = ["colon_fence"]
myst_heading_anchors = 4
smartquotes = False
maximum_signature_line_length = 100
html_theme = "furo"
html_title = "jaxrl-llm"
html_show_copyright = False
html_copy_source = False
html_show_search_summary = False  # excerpts need fetch(), which browsers refuse for a site that is opened from disk


def navigation(index: str) -> dict[str, list[str]]:
    """Return the sidebar's pages by section: the first link of each table row under each heading of index.md."""
    sections = {}
    for section in re.split(r"^## ", index, flags=re.MULTILINE)[1:]:
        title, _, body = section.partition("\n")
        sections[title] = re.findall(r"^\| \[.*?\]\((\w[\w/-]*\.md)\)", body, re.MULTILINE)
    return {title: pages for title, pages in sections.items() if pages}


def toctree(pages: list[str], *options: str) -> str:
    return "\n".join(["", "```{toctree}", *options, "", *pages, "```", ""])


def write_generated_pages(app: Any) -> None:
    """Write the API reference, and a copy of each of `ROOT_PAGES` whose links start from docs/."""
    shutil.rmtree(API, ignore_errors=True)
    API.mkdir()
    for module, text in runpy.run_path(str(ROOT / "tools/api_page.py"))["pages"]().items():
        (API / f"{module}.myst").write_text(text)
    for name in ROOT_PAGES:
        text = re.sub(r"\]\((?!https?:|#)", "](../", (ROOT / name).read_text()).replace("](../docs/", "](")
        (DOCS / name).with_suffix(".myst").write_text(text)


def adapt_page(app: Any, name: str, source: list[str]) -> None:
    """Add the navigation to a page, and adapt its links that leave docs/."""
    text = source[0]
    if name == "index":
        for title, pages in navigation(text).items():
            text += toctree(pages, ":hidden:", f":caption: {title}")
        text += toctree([Path(page).stem for page in ROOT_PAGES], ":hidden:", ":caption: Project")
    if name == "reference/api":
        text += toctree(sorted(f"api/{page.stem}" for page in API.iterdir()), ":maxdepth: 1")

    def adapt_link(link: re.Match[str]) -> str:
        label, path, anchor = link.groups()
        target = ((DOCS / name).parent / path).resolve()
        if target.is_relative_to(DOCS) or not target.exists():  # Sphinx warns of a missing target
            return link[0]
        if target.parent == ROOT and target.name in ROOT_PAGES:
            return f"[{label}](/{target.stem}.myst{anchor})"
        if target == ROOT / "README.md" or target.is_dir():
            return label
        return f"[{label}]({path})"  # MyST copies any other file into the site, as a download

    source[0] = re.sub(r"\[([^\[\]]*)\]\((\.\./[^)#\s]*)([^)\s]*)\)", adapt_link, text)


def setup(app: Any) -> None:
    app.connect("builder-inited", write_generated_pages)
    app.connect("source-read", adapt_page)
